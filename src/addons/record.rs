//! Which entries have been applied. The cluster's record is a Secret, because its digests cover secret values.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::api::Patch;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::objects::{MANAGER, Objects};
use crate::{
    cluster::kinds::Kind,
    config::{Addon, addons::Action, paths},
    host::{File, Host},
};

const NAMESPACE: &str = "kube-system";
const NAME: &str = "controlplane-agent-addons";
/// No entry has a dot in its name.
const VERSION_KEY: &str = "record.version";
const VERSION: &str = "1";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub digest: String,
    /// How often it has changed the cluster, so that a repair too leads to the restarts after it.
    pub changes: u64,
}

pub struct Record(BTreeMap<String, ByteString>);

impl Record {
    pub async fn read(objects: &Objects) -> Result<Self> {
        let secret = objects.get(&Kind::secret(), NAMESPACE, NAME).await?.map(serde_json::from_value::<Secret>);
        let data = secret.transpose()?.and_then(|secret| secret.data).unwrap_or_default();
        ensure!(
            data.get(VERSION_KEY).is_none_or(|version| version.0 == VERSION.as_bytes()),
            "Secret {NAMESPACE}/{NAME} was written by a newer agent; upgrade this one"
        );
        Ok(Self(data))
    }

    pub fn of(&self, addon: &Addon) -> Option<Applied> {
        serde_json::from_slice(&self.0.get(addon.name.as_str())?.0).ok()
    }

    /// What the entries ahead of this one have put into the cluster.
    pub fn before(&self, addon: &Addon, all: &[Addon]) -> Vec<Applied> {
        let earlier = all.iter().take_while(|other| other.name != addon.name);
        let changing = earlier.filter(|other| !matches!(other.action, Action::Restart(_) | Action::Wait(_)));
        changing.filter_map(|other| self.of(other)).collect()
    }
}

/// Each entry owns its key, so hosts that write at the same moment lose nothing.
pub async fn note(objects: &Objects, addon: &Addon, applied: &Applied) -> Result<()> {
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": NAME},
        "data": {
            VERSION_KEY: BASE64_STANDARD.encode(VERSION),
            addon.name.as_str(): BASE64_STANDARD.encode(serde_json::to_vec(applied)?),
        },
    });
    let manager = format!("{MANAGER}/{}", addon.name);
    objects.patch(&Kind::secret(), NAMESPACE, NAME, Patch::Apply(&secret), &manager).await.map(drop)
}

/// On the host's disk, so that a host that is rebuilt under its old name starts afresh.
fn path(addon: &Addon) -> String {
    format!("{}/addons/v{VERSION}/{}", paths::STATE, addon.name)
}

pub fn on_host(host: &Host, addon: &Addon) -> Result<Option<Applied>> {
    let applied = host.read(path(addon))?.map(|file| serde_json::from_slice(&file.content));
    applied.transpose().with_context(|| format!("{} is damaged; delete it", path(addon)))
}

pub fn note_on_host(host: &Host, addon: &Addon, applied: &Applied) -> Result<()> {
    host.write(path(addon), &File::private(serde_json::to_vec(applied)?)).map(drop)
}
