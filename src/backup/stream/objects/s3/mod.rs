//! Files on S3. The bucket is reached as restic reaches it: the same address, region, credentials, CAs and proxy.

mod address;
mod credentials;
mod lifecycle;
mod proxy;
mod request;
mod tls;

use std::{
    collections::BTreeMap,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Result, ensure};
use http::{Method, StatusCode};
use object_store::{
    RetryConfig,
    aws::{AmazonS3, AmazonS3Builder},
    list::{PaginatedListOptions, PaginatedListStore},
    path::Path as Key,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use self::credentials::is_left_to_restic;
use self::{
    address::{Address, FIRST_REGION},
    request::{Answer, Client, Signer},
};
use super::{
    shared,
    stamp::{self, Listed},
};
use crate::{
    backup::{
        Fault,
        environment::Environment,
        stream::location::{CONFIG, Presence},
    },
    base::within,
};

/// For each 1,000 names. A listing as a whole may take any time.
const PAGE: Duration = Duration::from_secs(120);
const ESCAPED_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The region with which each bucket last opened. Trying it first saves two requests.
static LAST_REGIONS: Mutex<BTreeMap<Address, String>> = Mutex::new(BTreeMap::new());

pub struct Bucket {
    url: String,
    /// The repository's folder in the bucket.
    root: String,
    signer: Signer,
    store: AmazonS3,
    /// For a server that cannot delete many files in one request.
    deleting_singly: AmazonS3,
}

impl Bucket {
    pub async fn open(
        environment: &Environment,
        endpoint: String,
        bucket: String,
        root: &str,
        presence: Presence,
    ) -> Result<Self> {
        let (address, client) = (Address { endpoint, bucket }, Client::new(environment)?);
        let credentials = credentials::find(environment, &client).await?;
        let in_region = |region: &str| {
            let signer = Signer {
                client: client.clone(),
                credentials: credentials.clone(),
                service: "s3",
                region: region.into(),
            };
            Self::new(&address, root, signer)
        };
        let last_regions = || LAST_REGIONS.lock().unwrap_or_else(PoisonError::into_inner);
        let given = environment.text(&["AWS_DEFAULT_REGION"]);
        let likely = given.or_else(|| last_regions().get(&address).cloned()).or_else(|| address.region_in_name());
        let likely = likely.or_else(|| environment.text(&["AWS_REGION"]));

        let mut bucket = in_region(likely.as_deref().unwrap_or(FIRST_REGION))?;
        let mut answer = bucket.read_config().await?;
        if !answer.status.is_success() && answer.status != StatusCode::NOT_FOUND {
            let region = match answer.region_hint() {
                Some(region) => region,
                None => in_region(FIRST_REGION)?.ask_region().await?,
            };
            if region != bucket.signer.region {
                bucket = in_region(&region)?;
                answer = bucket.read_config().await?;
            }
        }
        match answer.status {
            StatusCode::NOT_FOUND => ensure!(presence == Presence::Optional, Fault::NoRepository),
            _ => drop(answer.successful()?),
        }
        last_regions().insert(address.clone(), bucket.signer.region.clone());
        Ok(bucket)
    }

    fn new(address: &Address, root: &str, signer: Signer) -> Result<Self> {
        let url = address.url(&signer.region);
        let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
        let builder = AmazonS3Builder::new()
            .with_bucket_name(&address.bucket)
            // This only tells the library that the URL names the bucket already.
            .with_virtual_hosted_style_request(true)
            .with_endpoint(&url)
            .with_region(&signer.region)
            .with_credentials(signer.credentials.clone())
            .with_http_connector(signer.client.clone())
            .with_retry(retry);
        let deleting_singly = builder.clone().with_disable_bulk_delete(true).build()?;
        Ok(Self { url, root: root.into(), signer, store: builder.build()?, deleting_singly })
    }

    fn key(&self, path: &str) -> Result<Key> {
        Ok(Key::parse(format!("{}/{path}", self.root))?)
    }

    fn url_of(&self, path: &str) -> Result<String> {
        Ok(format!("{}/{}", self.url, utf8_percent_encode(self.key(path)?.as_ref(), ESCAPED_IN_PATHS)))
    }

    async fn read_config(&self) -> Result<Answer> {
        self.signer.send(Method::GET, &self.url_of(CONFIG)?, Vec::new()).await
    }

    async fn read_setting(&self, name: &str) -> Result<Answer> {
        self.signer.send(Method::GET, &format!("{}/?{name}", self.url), Vec::new()).await
    }

    /// Credentials that may not ask are often told in the refusal.
    async fn ask_region(&self) -> Result<String> {
        let answer = self.read_setting("location").await?;
        let named =
            if answer.status.is_success() { answer.element("LocationConstraint") } else { answer.region_hint() };
        Ok(match named.as_deref() {
            None => FIRST_REGION.into(),
            Some("EU") => "eu-west-1".into(),
            Some(region) => region.into(),
        })
    }

    /// Not through the library, which cannot send the MD5 checksum that restic sends. Object Lock demands a checksum,
    /// and many servers reject the newer kinds.
    async fn upload(&self, path: &str, content: Vec<u8>) -> Result<Answer> {
        self.signer.send(Method::PUT, &self.url_of(path)?, content).await?.successful()
    }

    pub async fn put(&self, path: &str, content: Vec<u8>) -> Result<()> {
        self.upload(path, content).await.map(drop)
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        shared::get(&self.store, &self.key(path)?).await
    }

    pub async fn download(&self, path: &str, sink: &mut impl std::io::Write) -> Result<bool> {
        shared::download(&self.store, &self.key(path)?, sink).await
    }

    /// With `after`, the server may leave out the names that sort before it.
    pub async fn list(&self, folder: &str, after: Option<&str>) -> Result<Listed> {
        let (prefix, mut listed) = (format!("{}/", self.key(folder)?), Listed::new());
        let offset = after.map(|name| format!("{prefix}{name}"));
        let mut options = PaginatedListOptions { offset, delimiter: Some("/".into()), ..Default::default() };
        loop {
            let page = within(PAGE, self.store.list_paginated(Some(&prefix), options.clone())).await?;
            listed.extend(stamp::of_objects(page.result));
            options.page_token = page.page_token.filter(|token| !token.is_empty());
            if options.page_token.is_none() {
                return Ok(listed);
            }
        }
    }

    pub async fn delete(&self, paths: &[String]) -> Result<()> {
        let keys = paths.iter().map(|path| self.key(path)).collect::<Result<Vec<_>>>()?;
        if keys.is_empty() || (keys.len() > 1 && shared::delete(&self.store, &keys).await.is_ok()) {
            return Ok(());
        }
        // The first goes alone, so that credentials that may not delete cost one request and not one for each file.
        let (first, rest) = keys.split_at(1);
        shared::delete(&self.deleting_singly, first).await?;
        shared::delete(&self.deleting_singly, rest).await
    }

    /// Writes a small file at `path`, since the answer to that tells of versioning whatever the credentials may read.
    pub async fn old_versions(&self, path: &str) -> Result<OldVersions> {
        let written = self.upload(path, b"probe".into()).await?;
        if written.header("x-amz-version-id").is_none_or(|version| version == "null") {
            return Ok(OldVersions::NotKept);
        }
        let rules = self.read_setting("lifecycle").await?;
        ensure!(!rules.status.is_server_error() || rules.status == StatusCode::NOT_IMPLEMENTED, "{rules}");
        Ok(match rules.status {
            StatusCode::OK if lifecycle::expires_old_versions(&rules.text, self.key(path)?.as_ref()) => {
                OldVersions::Expire
            }
            StatusCode::OK | StatusCode::NOT_FOUND => OldVersions::Stay,
            _ => OldVersions::RulesUnreadable,
        })
    }
}

/// What a bucket does with a file that is deleted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OldVersions {
    NotKept,
    Expire,
    Stay,
    RulesUnreadable,
}
