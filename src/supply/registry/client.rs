//! Gets manifests and layers from one repository, through expired tokens, redirects and a busy server.

use std::{io::Write, time::Duration};

use anyhow::{Context, Result, anyhow};
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol},
    errors::{OciDistributionError as Error, OciErrorCode},
    manifest::{
        IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
    },
    secrets::RegistryAuth,
};
use secrecy::ExposeSecret;

use super::servers::{Server, Servers};
use crate::{
    base::{events, secrets, task},
    supply::{Blob, Cache},
};

const MANIFESTS: [&str; 4] =
    [OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE];
const CONNECTING: Duration = Duration::from_secs(20);
const SILENCE: Duration = Duration::from_secs(120);
const TRIES: u32 = 7;
/// Fewer, since a registry may lock an account.
const TRIES_WHEN_DENIED: u32 = 3;
/// It doubles with each try, which makes about a minute in all.
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 1000 });

/// A manifest by its tag or digest, or a layer or a config by its digest.
#[derive(Clone, Copy)]
pub enum Item<'a> {
    Manifest(&'a str),
    Blob(&'a str),
}

impl<'a> Item<'a> {
    fn path(self) -> String {
        match self {
            Self::Manifest(reference) => format!("/manifests/{reference}"),
            Self::Blob(digest) => format!("/blobs/{digest}"),
        }
    }

    /// `None` for a tag.
    fn sha256(self) -> Result<Option<&'a str>> {
        let reference = match self {
            Self::Manifest(tag) if !tag.contains(':') => return Ok(None),
            Self::Manifest(digest) | Self::Blob(digest) => digest,
        };
        let is_valid = |digits: &&str| digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        let digits = reference.strip_prefix("sha256:").filter(is_valid);
        digits.map(Some).with_context(|| format!("`{}` is not a SHA-256 digest", reference.escape_debug()))
    }
}

/// What another try can do about an error.
#[derive(Clone, Copy, PartialEq)]
enum Failure {
    /// A new token may help.
    Denied,
    Temporary,
    Untrusted,
    Permanent,
}

impl Failure {
    fn of(error: &anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(Error::UnauthorizedError { .. } | Error::AuthenticationFailure(_)) => Self::Denied,
            Some(Error::ServerError { code: 408 | 429 | 500.., .. } | Error::DigestError(_)) => Self::Temporary,
            Some(Error::RegistryError { envelope, .. })
                if envelope.errors.iter().any(|it| it.code == OciErrorCode::Toomanyrequests) =>
            {
                Self::Temporary
            }
            Some(Error::RequestError(_)) if format!("{error:#}").contains("invalid peer certificate") => {
                Self::Untrusted
            }
            Some(Error::RequestError(_)) => Self::Temporary,
            _ => Self::Permanent,
        }
    }

    fn tries(self) -> u32 {
        match self {
            Self::Denied => TRIES_WHEN_DENIED,
            Self::Temporary => TRIES,
            Self::Untrusted | Self::Permanent => 1,
        }
    }
}

/// One line. A server's answer may be a whole page, and a redirect's address may be signed.
fn summary(error: &anyhow::Error) -> String {
    secrets::scrub(&format!("{error:#}")).lines().next().unwrap_or_default().chars().take(400).collect()
}

pub struct Repository<'a> {
    servers: &'a Servers<'a>,
    cache: &'a Cache,
    server: Server,
    /// As in the image's name. A mirror is told which one is meant.
    registry: String,
    /// As this server calls it.
    name: String,
    client: Client,
}

impl<'a> Repository<'a> {
    pub fn open(servers: &'a Servers, cache: &'a Cache, registry: &str, name: &str) -> Result<Self> {
        let server = servers.mirror_of(registry)?.map_or_else(|| servers.origin_of(registry), Ok)?;
        Self::on(server, servers, cache, registry, name)
    }

    fn on(server: Server, servers: &'a Servers, cache: &'a Cache, registry: &str, name: &str) -> Result<Self> {
        // The library would panic without them.
        reqwest::Client::builder().build().context("this machine has no CA certificates; install ca-certificates")?;
        let der = |data| Certificate { encoding: CertificateEncoding::Der, data };
        let client = Client::try_from(ClientConfig {
            protocol: if server.is_plain_http { ClientProtocol::Http } else { ClientProtocol::Https },
            extra_root_certificates: certificates(&server)?.into_iter().map(der).collect(),
            connect_timeout: Some(CONNECTING),
            read_timeout: Some(SILENCE),
            ..ClientConfig::default()
        })?;
        let name = format!("{}{name}", server.prefix).trim_end_matches('/').into();
        Ok(Self { servers, cache, server, registry: registry.into(), name, client })
    }

    pub async fn get(&self, item: Item<'_>) -> Result<Blob> {
        if let Some(sha256) = item.sha256()? {
            let (cache, sha256) = (self.cache.clone(), sha256.to_owned());
            if let Some(blob) = task::blocking(move || cache.get(&sha256)).await? {
                return Ok(blob);
            }
        }
        let mut tries = 0;
        loop {
            let error = match self.fetch_with_a_valid_token(item).await {
                Ok(blob) => return Ok(blob),
                Err(error) => error,
            };
            let (failure, pause) = (Failure::of(&error), FIRST_PAUSE * (1 << tries));
            tries += 1;
            if tries >= failure.tries() {
                return Err(self.explain(failure, &error));
            }
            events::note(format!("trying {} again in {pause:?}: {}", self.server.host, summary(&error)));
            tokio::time::sleep(pause).await;
        }
    }

    fn explain(&self, failure: Failure, error: &anyhow::Error) -> anyhow::Error {
        let (host, cause) = (&self.server.host, summary(error));
        match failure {
            Failure::Denied if self.server.login.is_some() => {
                anyhow!("{host} refuses the login, or has no such image; check its loginFile and the image's name")
            }
            Failure::Denied => {
                anyhow!("{host} asks for a login, or has no such image; give it a loginFile under downloads.registries")
            }
            Failure::Untrusted => anyhow!("{cause}; give {host} its ca under downloads.registries"),
            Failure::Temporary => anyhow!("{cause}; run the command again later, and it goes on from its cache"),
            Failure::Permanent => anyhow!("{cause}"),
        }
    }

    /// The library keeps a token until its stated end, which a server need not honour, and sends none after a redirect.
    async fn fetch_with_a_valid_token(&self, item: Item<'_>) -> Result<Blob> {
        let is_denied = |result: &Result<Blob>| result.as_ref().is_err_and(|it| Failure::of(it) == Failure::Denied);
        let first = self.fetch(item).await;
        if !is_denied(&first) {
            return first;
        }
        let token = self.client.auth(&self.reference(item), &self.auth(), RegistryOperation::Pull).await?;
        let second = self.fetch(item).await;
        if is_denied(&second)
            && let Some(other) = self.redirected(item, token).await
        {
            return other.fetch(item).await;
        }
        second
    }

    /// The repository that the server sends this request to, if that is on another server.
    async fn redirected(&self, item: Item<'_>, token: Option<String>) -> Option<Self> {
        let roots = certificates(&self.server).ok()?;
        let roots = roots.iter().filter_map(|der| reqwest::Certificate::from_der(der).ok());
        let client = reqwest::Client::builder().tls_certs_merge(roots).timeout(SILENCE).build().ok()?;
        let root = Server { prefix: String::new(), ..self.server.clone() }.url();
        let mut request =
            client.get(format!("{root}/{}{}", self.name, item.path())).header("accept", MANIFESTS.join(", "));
        if let Some(value) =
            token.map(|token| format!("Bearer {token}")).or(self.server.login.as_ref().map(|it| it.basic()))
        {
            request = request.header("authorization", value);
        }
        let mut url = request.send().await.ok()?.url().clone();
        url.set_query(None);
        let server = self.servers.at(url.as_str().strip_suffix(&item.path())?).ok()?;
        let is_safe = self.server.is_plain_http || !server.is_plain_http;
        (server.host != self.server.host && is_safe).then_some(())?;
        Self::on(server, self.servers, self.cache, &self.registry, "").ok()
    }

    async fn fetch(&self, item: Item<'_>) -> Result<Blob> {
        let (reference, mut draft) = (self.reference(item), self.cache.draft()?);
        // Both calls check the content against its digest.
        match item {
            Item::Manifest(_) => {
                draft.write_all(&self.client.pull_manifest_raw(&reference, &self.auth(), &MANIFESTS).await?.0)?;
            }
            Item::Blob(digest) => {
                self.client.store_auth_if_needed(reference.resolve_registry(), &self.auth()).await;
                let file = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(draft.reopen()?));
                self.client.pull_blob(&reference, digest, file).await?;
            }
        }
        let cache = self.cache.clone();
        task::blocking(move || cache.keep(draft)).await?
    }

    fn reference(&self, item: Item<'_>) -> Reference {
        let (registry, name) = (self.registry.clone(), self.name.clone());
        let mut reference = match item {
            Item::Manifest(tag) if !tag.contains(':') => Reference::with_tag(registry, name, tag.into()),
            Item::Manifest(digest) | Item::Blob(digest) => Reference::with_digest(registry, name, digest.into()),
        };
        if self.server.host != self.registry || !self.server.base.is_empty() {
            reference.set_mirror_registry(format!("{}{}", self.server.host, self.server.base));
        }
        reference
    }

    fn auth(&self) -> RegistryAuth {
        let login = self.server.login.as_ref();
        login.map_or(RegistryAuth::Anonymous, |it| {
            RegistryAuth::Basic(it.user.clone(), it.password.expose_secret().into())
        })
    }
}

/// In DER.
fn certificates(server: &Server) -> Result<Vec<Vec<u8>>> {
    Ok(pem::parse_many(server.ca.as_deref().unwrap_or_default())?.into_iter().map(pem::Pem::into_contents).collect())
}
