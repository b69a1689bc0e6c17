//! Changing the keys in an `EncryptionConfiguration`, whoever wrote it.

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::crypto::{DEFAULT_PROVIDER, LOCAL_PROVIDERS, random};
use crate::config::yaml;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Encryption {
    resources: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    resources: Vec<String>,
    /// The first one writes.
    providers: Vec<Value>,
}

fn identity() -> Value {
    json!({"identity": {}})
}

fn local_kind(provider: &Value) -> Option<&'static str> {
    LOCAL_PROVIDERS.into_iter().find(|kind| provider[kind].is_object())
}

/// Both are `PLURAL` or `PLURAL.GROUP`, and the first may have `*` for either part.
fn covers(pattern: &str, resource: &str) -> bool {
    let [(plural, group), (its_plural, its_group)] =
        [pattern, resource].map(|it| it.split_once('.').unwrap_or((it, "")));
    (plural == "*" || plural == its_plural) && (group == "*" || group == its_group)
}

impl Entry {
    fn covers(&self, resource: &str) -> bool {
        self.resources.iter().any(|pattern| covers(pattern, resource))
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.resources.iter().any(|it| other.covers(it)) || other.resources.iter().any(|it| self.covers(it))
    }

    fn encrypts(&self) -> bool {
        self.providers.first().is_some_and(|provider| provider.get("identity").is_none())
    }
}

impl Encryption {
    /// `None` stands for an API server without one.
    pub fn parse(text: Option<&[u8]>) -> Result<Self> {
        // The parser's own error is dropped: it may quote a key.
        text.map_or(Some(Self::default()), |text| yaml::parse(text).ok()).context("the encryption config is not valid")
    }

    pub fn text(&self) -> Result<String> {
        let (version, kind) = ("apiserver.config.k8s.io/v1", "EncryptionConfiguration");
        yaml::to_string(&json!({"apiVersion": version, "kind": kind, "resources": self.resources}))
    }

    pub fn is_off(&self) -> bool {
        !self.resources.iter().any(Entry::encrypts)
    }

    /// With a new key in place of the old ones, or for Secrets if nothing was encrypted. `None` if only a KMS encrypts.
    pub(super) fn with_new_key(&self, name: &str) -> Option<Self> {
        let (mut new, keys) = (self.clone(), json!([{"name": name, "secret": BASE64_STANDARD.encode(random(32))}]));
        if self.is_off() && !self.resources.iter().any(|entry| entry.covers("secrets")) {
            new.resources.push(Entry { resources: vec!["secrets".into()], providers: vec![identity()] });
        }
        let mut is_changed = false;
        for entry in &mut new.resources {
            let turned_on = (self.is_off() && entry.covers("secrets")).then_some(DEFAULT_PROVIDER);
            if let Some(kind) = entry.providers.first().and_then(local_kind).or(turned_on) {
                entry.providers.retain(|provider| local_kind(provider).is_none());
                entry.providers.insert(0, json!({kind: {"keys": keys}}));
                is_changed = true;
            }
        }
        is_changed.then_some(new)
    }

    /// It writes as before, and also reads all that the other has written.
    pub(super) fn also_reading(&self, other: &Self) -> Self {
        let mut both = self.clone();
        let unknown = other.resources.iter().filter(|theirs| !self.resources.iter().any(|own| own.overlaps(theirs)));
        both.resources.extend(unknown.map(|theirs| Entry { providers: vec![identity()], ..theirs.clone() }));
        for own in &mut both.resources {
            let twin = other.resources.iter().find(|theirs| theirs.resources == own.resources);
            let overlapping = || other.resources.iter().filter(|theirs| theirs.overlaps(own)).collect();
            let theirs: Vec<_> = twin.map_or_else(overlapping, |twin| vec![twin]);
            let plain = theirs.is_empty().then(identity);
            for provider in theirs.into_iter().flat_map(|theirs| theirs.providers.clone()).chain(plain) {
                if !own.providers.contains(&provider) {
                    own.providers.push(provider);
                }
            }
        }
        both
    }

    /// What a value that is stored with each of its keys begins with.
    fn prefixes(&self) -> Vec<String> {
        let providers = self.resources.iter().flat_map(|entry| &entry.providers);
        let of = |provider: &Value| {
            let kind = local_kind(provider)?;
            let name = |key: &Value| key["name"].as_str().map_or_else(|| key["name"].to_string(), String::from);
            Some(Vec::from_iter(
                provider[kind]["keys"].as_array()?.iter().map(|it| format!("k8s:enc:{kind}:v1:{}:", name(it))),
            ))
        };
        providers.filter_map(of).flatten().collect()
    }
}

/// Whether an API server with that config writes that resource, `PLURAL` or `PLURAL.GROUP`, without encryption.
pub fn is_stored_in_clear(config: &[u8], resource: &str) -> Result<bool> {
    let entries = Encryption::parse(Some(config))?.resources;
    Ok(!entries.iter().find(|entry| entry.covers(resource)).is_some_and(Entry::encrypts))
}

/// Tells the stored objects that must be written again before the unused keys can go.
pub struct Outdated {
    prefixes: Vec<String>,
    used: Encryption,
    /// `None` if they can be of any kind.
    pub folders: Option<Vec<String>>,
}

impl Outdated {
    pub(super) fn new(used: Encryption, unused: &Encryption) -> Self {
        let (kept, mut prefixes) = (used.prefixes(), unused.prefixes());
        prefixes.retain(|prefix| !kept.contains(prefix));
        let all = used.resources.iter().chain(&unused.resources).flat_map(|entry| entry.resources.clone());
        let folders = Vec::from_iter(std::collections::BTreeSet::from_iter(all));
        let are_known = folders.iter().all(|it| ["secrets", "configmaps"].contains(&it.as_str()));
        Self { prefixes, used, folders: are_known.then_some(folders) }
    }

    /// `resource` is `PLURAL` or `PLURAL.GROUP`. The start of the value is enough.
    pub fn includes(&self, resource: &str, value: &[u8]) -> bool {
        let is_to_be_encrypted =
            || self.used.resources.iter().find(|it| it.covers(resource)).is_some_and(Entry::encrypts);
        self.prefixes.iter().any(|prefix| value.starts_with(prefix.as_bytes()))
            || (!value.starts_with(b"k8s:enc:") && is_to_be_encrypted())
    }
}
