//! Files in a folder or on S3.

use std::{fs, path::Path, sync::LazyLock, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use object_store::{
    Certificate, ClientOptions, Error, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey, resolve_bucket_region},
    local::LocalFileSystem,
    path::Path as Key,
};
use regex::Regex;

use super::{
    segment::MAX_BYTES,
    storage::{Listed, Stamp},
};
use crate::backup::{Fault, environment::Environment};

const KEY_IDS: [&str; 4] = ["AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY", "MINIO_ROOT_USER", "MINIO_ACCESS_KEY"];
const SECRETS: [&str; 4] = ["AWS_SECRET_ACCESS_KEY", "AWS_SECRET_KEY", "MINIO_ROOT_PASSWORD", "MINIO_SECRET_KEY"];

pub struct Objects {
    store: Box<dyn ObjectStore>,
    root: String,
    pub is_folder: bool,
}

fn variable(environment: &Environment, names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| environment.variables.get(*name)?.to_str().map(String::from))
}

/// False for the ways to log in that only restic knows.
pub fn can_log_in_to_s3(environment: &Environment) -> bool {
    let has = |names: &[&str]| variable(environment, names).is_some();
    // A service has no HOME, and restic then asks the user database.
    let home = variable(environment, &["HOME"]).unwrap_or("/root".into());
    let has_file = has(&["AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE", "MINIO_SHARED_CREDENTIALS_FILE"])
        || [".aws/credentials", ".mc/config.json"].iter().any(|file| Path::new(&home).join(file).exists());
    !has(&["RESTIC_AWS_ASSUME_ROLE_ARN", "RESTIC_TLS_CLIENT_CERT"]) && (has(&KEY_IDS) || !has_file)
}

/// As in `s3.eu-west-1.amazonaws.com`, which other providers follow.
fn region_in(endpoint: &str) -> Option<String> {
    static REGION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"//s3[.-](?:dualstack\.)?([a-z]{2}(?:-[a-z]+)+-\d+)\.").unwrap());
    Some(REGION.captures(endpoint)?[1].into())
}

impl Objects {
    pub fn folder(folder: &Path) -> Result<Self> {
        ensure!(folder.try_exists()?, Fault::NoRepository);
        let store = LocalFileSystem::new_with_prefix(folder)?.with_fsync(true).with_automatic_cleanup(true);
        Ok(Self { store: Box::new(store), root: String::new(), is_folder: true })
    }

    pub async fn s3(environment: &Environment, mut endpoint: String, bucket: &str, root: String) -> Result<Self> {
        let get = |names: &[&str]| variable(environment, names);
        let mut client = ClientOptions::new().with_allow_http(true).with_connect_timeout(Duration::from_secs(3));
        for path in get(&["RESTIC_CACERT"]).iter().flat_map(|paths| paths.split(',')) {
            let bundle = fs::read(path).with_context(|| format!("cannot read {path}"))?;
            client =
                Certificate::from_pem_bundle(&bundle)?.into_iter().fold(client, ClientOptions::with_root_certificate);
        }
        let is_tls = endpoint.starts_with("https");
        if let Some(proxy) = get(if is_tls { &["HTTPS_PROXY", "https_proxy"] } else { &["HTTP_PROXY", "http_proxy"] }) {
            // restic never uses a proxy for loopback.
            let direct = format!("localhost,127.0.0.0/8,::1,{}", get(&["NO_PROXY", "no_proxy"]).unwrap_or_default());
            client = client.with_proxy_url(proxy).with_proxy_excludes(direct);
        }
        let mut region = get(&["AWS_DEFAULT_REGION", "AWS_REGION"]).or(region_in(&endpoint));
        if endpoint == "https://s3.amazonaws.com" {
            let region = region.insert(resolve_bucket_region(bucket, &client).await?);
            endpoint = format!("https://s3.{region}.amazonaws.com");
        }

        let mut s3 =
            AmazonS3Builder::new().with_endpoint(endpoint).with_bucket_name(bucket).with_client_options(client);
        // The variables of a role, for a pod or a machine.
        let of_role = ["AWS_ROLE_", "AWS_WEB_IDENTITY_", "AWS_CONTAINER_", "AWS_SESSION_TOKEN"];
        for name in environment.variables.keys().filter(|name| of_role.iter().any(|it| name.starts_with(it))) {
            if let (Ok(key), Some(value)) = (name.to_lowercase().parse::<AmazonS3ConfigKey>(), get(&[name])) {
                s3 = s3.with_config(key, value);
            }
        }
        if let Some((id, secret)) = get(&KEY_IDS).zip(get(&SECRETS)) {
            s3 = s3.with_access_key_id(id).with_secret_access_key(secret);
        }
        let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
        let store = s3.with_region(region.unwrap_or("us-east-1".into())).with_retry(retry).build()?;
        Ok(Self { store: Box::new(store), root, is_folder: false })
    }

    fn key(&self, path: &str) -> Result<Key> {
        Ok(Key::parse(format!("{}/{path}", self.root))?)
    }

    pub async fn exists(&self, path: &str) -> Result<bool> {
        match self.store.head(&self.key(path)?).await {
            Err(Error::NotFound { .. }) => Ok(false),
            found => Ok(found.map(|_| true)?),
        }
    }

    pub async fn put(&self, path: &str, content: Vec<u8>) -> Result<()> {
        Ok(self.store.put(&self.key(path)?, content.into()).await.map(drop)?)
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let found = match self.store.get(&self.key(path)?).await {
            Err(Error::NotFound { .. }) => return Ok(None),
            found => found?,
        };
        ensure!(found.meta.size <= MAX_BYTES as u64, "{path} is too large for a segment");
        Ok(Some(found.bytes().await?.into()))
    }

    pub async fn list(&self, folder: &str) -> Result<Listed> {
        let listed = self.store.list_with_delimiter(Some(&self.key(folder)?)).await?;
        let files = listed.objects.into_iter().map(|object| {
            let modified = object.last_modified.timestamp_nanos_opt().unwrap_or_default();
            (object.location, Stamp::File { size: object.size, modified })
        });
        let folders = listed.common_prefixes.into_iter().map(|key| (key, Stamp::Folder));
        Ok(files.chain(folders).filter_map(|(key, stamp)| Some((key.filename()?.into(), stamp))).collect())
    }

    pub async fn delete(&self, paths: &[String]) -> Result<()> {
        let keys: Vec<_> = paths.iter().map(|path| self.key(path)).collect::<Result<_>>()?;
        let mut results = self.store.delete_stream(stream::iter(keys).map(Ok).boxed());
        while let Some(result) = results.next().await {
            if !matches!(result, Err(Error::NotFound { .. })) {
                result?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_is_read_from_the_endpoint() {
        for (host, region) in [
            ("s3.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("s3-us-gov-west-1.amazonaws.com", Some("us-gov-west-1")),
            ("s3.us-west-002.backblazeb2.com", Some("us-west-002")),
            ("s3.example.com", None),
        ] {
            assert_eq!(region_in(&format!("https://{host}")).as_deref(), region);
        }
    }
}
