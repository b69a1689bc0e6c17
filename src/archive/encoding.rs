//! How an API server has stored its objects: under which prefix and with which keys. It reads only their metadata.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Id, head::Head};
use crate::{
    backup::named_by,
    config::{paths, yaml},
    etcd::snapshot::keys::KeyValue,
    host::{FileSet, Host},
    kubeadm::static_pod::{API_SERVER, StaticPod},
    node::running,
    pki,
};

const FLAG: &str = "encryption-provider-config";

#[derive(Clone, PartialEq)]
pub struct Encoding {
    pub(super) prefix: String,
    /// Encryption configs. A backup's own comes first, and then the host's, which may have later keys.
    configs: Vec<Vec<u8>>,
}

impl Encoding {
    /// `files` are a backup's, or none.
    pub(super) fn new(host: &Host, files: &FileSet) -> Result<Self> {
        let (stored, running) = (StaticPod::among(files, API_SERVER).ok(), running::pod(host, API_SERVER)?);
        let path = |pod: &Option<StaticPod>| {
            pod.as_ref().and_then(|pod| named_by(&pod.0, FLAG)).unwrap_or(paths::ENCRYPTION_CONFIG.into())
        };
        let configs = [files.get(&path(&stored)).cloned(), host.read(path(&running)).ok().flatten()];
        let prefix = stored.as_ref().or(running.as_ref()).and_then(|pod| pod.flag("etcd-prefix")).unwrap_or("registry");
        let prefix = format!("/{}/", prefix.trim_matches('/')).replace("//", "/");
        Ok(Self { prefix, configs: configs.into_iter().flatten().map(|file| file.content).collect() })
    }

    /// That of the API server on this host.
    pub fn of_host(host: &Host) -> Result<Self> {
        Self::new(host, &FileSet::new())
    }

    /// Whether the API server on this host stores that resource, `PLURAL.GROUP`, in the clear.
    pub fn is_clear_on(host: &Host, resource: &str) -> Result<bool> {
        let pod = running::pod(host, API_SERVER)?.context("this host has no API server")?;
        let Some(path) = named_by(&pod.0, FLAG) else { return Ok(pod.flag(FLAG).is_none()) };
        let config = host.read(path)?.context("the encryption config is missing")?;
        pki::is_stored_in_clear(&config.content, resource)
    }

    pub fn id(&self, key: &[u8]) -> Option<Id> {
        Id::parse(str::from_utf8(key).ok()?.strip_prefix(&self.prefix)?)
    }

    pub fn key(&self, id: &Id) -> String {
        let namespace = id.home().map(|home| home.name + "/").unwrap_or_default();
        format!("{}{}/{namespace}{}", self.prefix, id.folder, id.name)
    }

    /// `None` for what only an API server can decrypt, as with KMS.
    pub(super) fn plain(&self, stored: &KeyValue) -> Option<Vec<u8>> {
        if provider(&stored.value).is_none() {
            return Some(stored.value.clone());
        }
        self.configs.iter().find_map(|config| pki::decrypt_stored(config, &stored.key, &stored.value).ok()?)
    }

    pub fn head(&self, stored: &KeyValue) -> Option<Head> {
        Head::parse(&self.plain(stored)?)
    }

    /// An encryption config that reads every kind with every known key of these providers. A KMS that is not needed is
    /// left out, since it need not be running.
    pub(super) fn config_for(&self, host: &Host, needed: &[String]) -> Result<String> {
        let mut providers = vec![json!({"identity": {}})];
        for config in &self.configs {
            // The parser's own error is dropped: it may quote a key.
            let config: Value = yaml::parse(config).ok().context("the encryption config is not valid YAML")?;
            let resources = config["resources"].as_array().into_iter().flatten();
            for mut provider in resources.filter_map(|it| it["providers"].as_array()).flatten().cloned() {
                if let Some(socket) = provider["kms"]["endpoint"].as_str().and_then(|it| it.strip_prefix("unix://")) {
                    provider["kms"]["endpoint"] =
                        format!("unix://{}", host.locate(Path::new(socket))?.display()).into();
                }
                let kms = provider["kms"].get("name");
                let is_known = providers.iter().any(|it| *it == provider || kms == Some(&it["kms"]["name"]));
                if !is_known && needed.iter().any(|name| provider.get(name).is_some()) {
                    providers.push(provider);
                }
            }
        }
        let resources = [json!({"resources": ["*.*"], "providers": providers})];
        let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources});
        Ok(config.to_string())
    }
}

/// As in `aescbc`, for an encrypted value.
pub(super) fn provider(value: &[u8]) -> Option<&str> {
    str::from_utf8(value.strip_prefix(b"k8s:enc:")?.split(|byte| *byte == b':').next()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_merged_config_has_each_needed_provider_once() {
        let config = |providers| json!({"resources": [{"resources": ["secrets"], "providers": providers}]}).to_string();
        let (kms, key) = (json!({"kms": {"name": "vault", "endpoint": "unix:///kms"}}), |name| json!({"aescbc": name}));
        let configs = [config(json!([key("old"), kms])), config(json!([kms, key("new"), key("old")]))];
        let encoding = Encoding { prefix: "/".into(), configs: configs.map(Vec::from).into() };
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let providers = |needed: &str| {
            let config = encoding.config_for(&host, &[needed.into()]).unwrap();
            serde_json::from_str::<Value>(&config).unwrap()["resources"][0]["providers"].take()
        };
        assert_eq!(providers("aescbc"), json!([{"identity": {}}, key("old"), key("new")]));
        let endpoint = format!("unix://{}/kms", host.root().display());
        assert_eq!(providers("kms"), json!([{"identity": {}}, {"kms": {"name": "vault", "endpoint": endpoint}}]));
    }
}
