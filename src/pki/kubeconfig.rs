//! The kubeconfig format.

use std::path::Path;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::layout::content;
use crate::{
    config::{paths, yaml},
    host::FileSet,
};

pub enum Credentials<'a> {
    Embedded {
        cert: &'a str,
        key: &'a str,
    },
    /// One file with the certificate and the key.
    File(&'a str),
}

pub fn render(cluster: &str, server: &str, ca: &str, user: &str, credentials: Credentials) -> Result<String> {
    let encode = |pem: &str| BASE64_STANDARD.encode(pem);
    let credentials = match credentials {
        Credentials::Embedded { cert, key } => {
            json!({"client-certificate-data": encode(cert), "client-key-data": encode(key)})
        }
        Credentials::File(path) => json!({"client-certificate": path, "client-key": path}),
    };
    let context = format!("{user}@{cluster}");
    yaml::to_string(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": cluster, "cluster": {"server": server, "certificate-authority-data": encode(ca)}}],
        "users": [{"name": user, "user": credentials}],
        "contexts": [{"name": context, "context": {"cluster": cluster, "user": user}}],
        "current-context": context,
    }))
}

/// A kubeconfig, seen through its current context.
pub struct Kubeconfig(Value);

impl Kubeconfig {
    pub fn parse(text: &[u8]) -> Result<Self> {
        // The parser's own error is dropped: it may quote a key.
        yaml::parse(text).ok().filter(Value::is_object).map(Self).context("it is not a kubeconfig")
    }

    fn entry(&self, kind: &str, name: &Value) -> &Value {
        let mut entries = self.0[format!("{kind}s")].as_array().into_iter().flatten();
        entries.find(|entry| entry["name"] == *name).map_or(&Value::Null, |entry| &entry[kind])
    }

    fn context(&self) -> &Value {
        self.entry("context", &self.0["current-context"])
    }

    fn current(&self, kind: &str) -> &Value {
        self.entry(kind, &self.context()[kind])
    }

    pub fn server(&self) -> &str {
        self.current("cluster")["server"].as_str().unwrap_or_default()
    }

    /// One cluster, user and context, and no setting that a person added.
    pub fn is_plain(&self) -> bool {
        let single = |list| self.0[list].as_array().is_some_and(|entries| entries.len() == 1);
        let two_fields = |entry: &Value| entry.as_object().is_some_and(|fields| fields.len() == 2);
        ["clusters", "users", "contexts"].into_iter().all(single)
            && [self.context(), self.current("cluster"), self.current("user")].into_iter().all(two_fields)
    }

    /// The same with these CAs, or `None` if it has them already or reads them from a file.
    pub fn trusting(&self, ca: &str) -> Result<Option<String>> {
        const FIELD: &str = "certificate-authority-data";
        let (mut edited, encoded) = (self.0.clone(), BASE64_STANDARD.encode(ca));
        for entry in edited["clusters"].as_array_mut().into_iter().flatten() {
            if entry["name"] == self.context()["cluster"] && entry["cluster"][FIELD].is_string() {
                entry["cluster"][FIELD] = encoded.as_str().into();
            }
        }
        (edited != self.0).then(|| yaml::to_string(&edited)).transpose()
    }

    pub fn cert_file(&self) -> Option<&Path> {
        self.current("user")["client-certificate"].as_str().map(Path::new)
    }

    pub fn embeds_cert(&self) -> bool {
        self.current("user")["client-certificate-data"].is_string()
    }

    pub fn ca(&self, files: &FileSet) -> Result<Vec<u8>> {
        self.pem("cluster", "certificate-authority", files)
    }

    pub fn cert(&self, files: &FileSet) -> Result<Vec<u8>> {
        self.pem("user", "client-certificate", files)
    }

    pub fn key(&self, files: &FileSet) -> Result<Vec<u8>> {
        self.pem("user", "client-key", files)
    }

    fn pem(&self, kind: &str, field: &str, files: &FileSet) -> Result<Vec<u8>> {
        let entry = self.current(kind);
        if let Some(data) = entry[format!("{field}-data")].as_str() {
            return super::decode_base64(data).ok().with_context(|| format!("its {field}-data is not base64"));
        }
        let path = entry[field].as_str().with_context(|| format!("its current context has no {field}"))?;
        let text = content(files, Path::new(paths::KUBERNETES).join(path));
        Ok(text.with_context(|| format!("its {field} {path} is missing"))?.to_vec())
    }
}
