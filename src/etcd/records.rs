//! What the hosts tell each other, kept in etcd beside Kubernetes' own keys so that it needs no API server.

use anyhow::Result;
use etcd_client::DeleteOptions;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Store;
use crate::{
    config::{Settings, Version},
    engine::journal::read_versioned,
};

const FORMAT: u32 = 1;

pub trait Record: Serialize + DeserializeOwned {
    const KIND: &str;
}

/// What a member's host was last brought to. Named after the member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostRecord {
    pub node: String,
    pub kubernetes_version: Version,
    pub config_digest: String,
}

/// A backup that was taken, named [`LAST_BACKUP`], or one that was proven, named [`LAST_DRILL`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupRecord {
    pub id: String,
    pub time: Timestamp,
    /// Without credentials.
    pub repository: String,
}

pub const LAST_BACKUP: &str = "last";
pub const LAST_DRILL: &str = "drill";
pub const LAST_PRUNE: &str = "prune";

/// The progress of the rollout of one config. Named [`ROLLOUT`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutRecord {
    pub config_digest: String,
    pub backed_up: Option<Timestamp>,
    /// The cluster's own records are at this config.
    pub published: bool,
    /// The add-ons and the closing backup are done.
    pub finished: bool,
    pub failure: Option<Failure>,
}

pub const ROLLOUT: &str = "current";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub node: String,
    pub time: Timestamp,
    pub reason: String,
}

impl HostRecord {
    pub fn of(settings: &Settings) -> Self {
        let (node, kubernetes_version) = (settings.node.name.clone(), settings.kubernetes_version);
        Self { node, kubernetes_version, config_digest: settings.shared_digest() }
    }
}

impl RolloutRecord {
    /// The stored one, unless that is another config's.
    pub fn of(settings: &Settings, stored: Option<Self>) -> Self {
        let config_digest = settings.shared_digest();
        stored
            .filter(|stored| stored.config_digest == config_digest)
            .unwrap_or(Self { config_digest, ..Self::default() })
    }
}

impl Record for HostRecord {
    const KIND: &str = "hosts";
}

impl Record for BackupRecord {
    const KIND: &str = "backups";
}

impl Record for RolloutRecord {
    const KIND: &str = "rollouts";
}

#[derive(Serialize)]
struct Versioned<'a, R> {
    version: u32,
    #[serde(flatten)]
    record: &'a R,
}

fn key<R: Record>(name: &str) -> String {
    format!("/controlplane-agent/{}/{name}", R::KIND)
}

impl Store {
    pub async fn get<R: Record>(&self, name: &str) -> Result<Option<R>> {
        let key = &key::<R>(name);
        let answer = self.ask(|mut client| async move { client.get(key.as_str(), None).await }).await?;
        answer.kvs().first().map(|kv| read_versioned(key, kv.value(), FORMAT)).transpose()
    }

    pub async fn put<R: Record>(&self, name: &str, record: &R) -> Result<()> {
        let (key, value) = (&key::<R>(name), &serde_json::to_string(&Versioned { version: FORMAT, record })?);
        self.ask(|mut client| async move { client.put(key.as_str(), value.as_str(), None).await.map(drop) }).await
    }

    /// Drops what a restored snapshot says of hosts that are no more: ours, and the API servers' own addresses.
    pub async fn forget_hosts(&self) -> Result<()> {
        for prefix in [&key::<HostRecord>(""), &key::<RolloutRecord>(""), "/registry/masterleases/"] {
            let all = || Some(DeleteOptions::new().with_prefix());
            self.ask(|mut client| async move { client.delete(prefix, all()).await }).await?;
        }
        Ok(())
    }
}
