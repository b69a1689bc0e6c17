//! Which server has a registry's images, and how to log in there. `bundle` and containerd go by the same answers.

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use secrecy::{ExposeSecret, SecretString};

use crate::{
    base::{Refusal, secrets},
    config::remote::{Downloads, Registry},
};

const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_SERVER: &str = "registry-1.docker.io";

#[derive(Clone, Debug)]
pub struct Login {
    pub user: String,
    pub password: SecretString,
}

impl Login {
    fn new(user: &str, password: &str) -> Self {
        secrets::remember(password);
        secrets::remember(&BASE64_STANDARD.encode(format!("{user}:{password}")));
        Self { user: user.into(), password: password.into() }
    }

    /// The content of a `loginFile`. The password may have colons and line breaks, as a key in JSON does.
    pub fn parse(path: &str, content: &[u8]) -> Result<Self, Refusal> {
        let parts = std::str::from_utf8(content).ok().and_then(|text| text.trim_end().split_once(':'));
        match parts {
            Some((user, password))
                if !user.is_empty()
                    && !user.contains(char::is_whitespace)
                    && !user.starts_with('{')
                    && !password.is_empty() =>
            {
                Ok(Self::new(user, password))
            }
            _ => Err(Refusal::new(format!("the login for {path} is not of the form USER:PASSWORD; correct that file"))),
        }
    }

    /// The value of an `Authorization` header.
    pub fn basic(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.user, self.password.expose_secret())))
    }
}

#[derive(Clone, Debug)]
pub struct Server {
    pub is_plain_http: bool,
    /// With its port, if that is not the scheme's own.
    pub host: String,
    /// The path before `/v2`, as in `/registry`.
    pub base: String,
    /// What comes before the names of its images, as in `cache/` for the address `https://HOST/v2/cache`.
    pub prefix: String,
    /// In PEM.
    pub ca: Option<String>,
    pub login: Option<Login>,
}

impl Server {
    /// With no login in it.
    pub fn url(&self) -> String {
        let scheme = if self.is_plain_http { "http" } else { "https" };
        format!("{scheme}://{}{}/v2/{}", self.host, self.base, self.prefix).trim_end_matches('/').into()
    }
}

pub struct Servers<'a> {
    downloads: &'a Downloads,
    /// With the name of the registry.
    logins: Vec<(&'a str, Login)>,
}

impl<'a> Servers<'a> {
    /// `read` gives the content of a `loginFile`.
    pub fn new(downloads: &'a Downloads, read: impl Fn(&str) -> Result<Vec<u8>>) -> Result<Self> {
        let mut logins = Vec::new();
        for (name, registry) in &downloads.registries {
            if let Some(path) = registry.login_file.as_ref().map(|path| path.0.to_string_lossy()) {
                logins.push((name.0.as_str(), Login::parse(&path, &read(&path)?)?));
            }
        }
        Ok(Self { downloads, logins })
    }

    pub fn listed(&self) -> impl Iterator<Item = &str> {
        self.downloads.registries.keys().map(|name| name.0.as_str())
    }

    fn entry(&self, registry: &str) -> Option<&Registry> {
        self.downloads.registries.iter().find(|(name, _)| name.0 == registry).map(|(_, entry)| entry)
    }

    /// `downloads.registryMirror`, which serves every registry that is not listed.
    pub fn default_mirror(&self) -> Result<Option<Server>> {
        self.downloads.registry_mirror.as_ref().map(|url| self.at(&url.0)).transpose()
    }

    pub fn mirror_of(&self, registry: &str) -> Result<Option<Server>> {
        match self.entry(registry) {
            None => self.default_mirror(),
            Some(Registry { mirror: Some(url), .. }) => self.at(&url.0).map(Some),
            // The mirror's own entry only gives its CA and its login.
            Some(_) => Ok(self.default_mirror()?.filter(|mirror| mirror.host == registry)),
        }
    }

    pub fn origin_of(&self, registry: &str) -> Result<Server> {
        self.at(&format!("https://{}", if registry == DOCKER_HUB { DOCKER_HUB_SERVER } else { registry }))
    }

    /// A CA and a login belong to the host of their entry, and go to no other.
    pub fn at(&self, address: &str) -> Result<Server> {
        let url = Url::parse(address).with_context(|| format!("{} is not a URL", secrets::scrub(address)))?;
        let name = url.host_str().unwrap_or_default();
        let host = url.port().map_or(name.into(), |port| format!("{name}:{port}"));
        let with_port = format!("{name}:{}", url.port_or_known_default().unwrap_or_default());
        let is_it =
            |listed: &str| listed == host || listed == with_port || (listed == DOCKER_HUB && host == DOCKER_HUB_SERVER);
        let path = format!("{}/", url.path().trim_end_matches('/'));
        let (base, prefix) = path.split_once("/v2/").unwrap_or((path.trim_end_matches('/'), ""));
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
        let in_url = url.password().map(|password| Login::new(&decoded(url.username()), &decoded(password)));
        let entry = self.listed().find(|listed| is_it(listed)).and_then(|listed| self.entry(listed));
        Ok(Server {
            is_plain_http: url.scheme() == "http",
            base: base.into(),
            prefix: prefix.into(),
            ca: entry.and_then(|entry| entry.ca.as_ref()).map(|ca| ca.0.clone()),
            login: self.logins.iter().find(|(listed, _)| is_it(listed)).map(|(_, login)| login.clone()).or(in_url),
            host,
        })
    }
}
