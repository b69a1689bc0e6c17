//! What the hosts tell each other, kept in etcd beside Kubernetes' own keys so that it needs no API server.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Store, lock,
    request::{Condition, Reply, Request, Stored},
    snapshot,
};
use crate::{
    base::{clock, first_line, versioned},
    config::{Settings, Version},
};

pub trait Record: Serialize + DeserializeOwned {
    const KIND: &str;
    /// The newest that this build reads.
    const FORMAT: u32 = 1;

    /// The oldest that can hold this value. Agents that know only older ones refuse it.
    fn format(&self) -> u32 {
        Self::FORMAT
    }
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
    /// Version 0.1.0 records none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<i64>,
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

impl Failure {
    pub fn of(settings: &Settings, error: &anyhow::Error) -> Self {
        Self { node: settings.node.name.clone(), time: clock::now(), reason: first_line(error) }
    }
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

/// Named [`CLUSTER`]. The UID is the pin of the cluster's first CA, and stays when the CA is replaced.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterRecord {
    pub uid: String,
}

pub const CLUSTER: &str = "own";

impl Record for ClusterRecord {
    const KIND: &str = "clusters";
}

/// Named [`CLUSTER`]. It is there for as long as some host runs a trial.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TrialRecord {
    pub programs: Version,
    pub runs_as: Version,
    pub since: Timestamp,
}

impl Record for TrialRecord {
    const KIND: &str = "trials";
}

/// A host that has been a member and is none now. Named after the member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FormerMember {
    pub member: String,
    pub until: Timestamp,
}

impl Record for FormerMember {
    const KIND: &str = "former-members";
}

/// The permit of a member's host to be down. It outlasts that host, unlike the cluster lock. Named after the member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MaintenanceRecord {
    pub member: String,
    pub node: String,
    pub since: Timestamp,
}

impl Record for MaintenanceRecord {
    const KIND: &str = "maintenance";
}

/// The config asks for encryption at rest, and a rotation has yet to turn it on. Named [`ENCRYPTION`].
///
/// In format 1, version 0.1.0 turns it on by itself. Format 2 stops it, since hosts that lack its key could not read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EncryptionRecord {
    /// Not empty if version 0.1.0 has begun, so that some hosts have a key already.
    pub sealed_key: String,
    /// The members whose API server writes with that key.
    pub writers: Vec<String>,
    /// Version 0.1.0 has written every Secret again.
    pub is_finished: bool,
}

pub const ENCRYPTION: &str = "secrets";

impl Record for EncryptionRecord {
    const KIND: &str = "encryption";
    const FORMAT: u32 = 2;
}

impl Record for Failure {
    const KIND: &str = "failures";
}

pub const FAILED_DRILL: &str = "drill";
pub const FAILED_BACKUP: &str = "backup";
/// Why a host cannot become the streamer.
pub const FAILED_STREAM: &str = "stream";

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

fn stored<R: Record>(record: &R) -> Result<Stored> {
    Ok(Stored { value: serde_json::to_vec(&Versioned { version: record.format(), record })?, lease: 0 })
}

/// The record of that name, if this pair of etcd's is it.
pub fn in_pair<R: Record>(name: &str, pair: &snapshot::keys::KeyValue) -> Option<R> {
    let key = key::<R>(name);
    (pair.key == key.as_bytes()).then(|| serde_json::from_slice(&pair.value).ok())?
}

/// From a snapshot, or from the database of a member that takes no writes.
pub fn in_database<R: Record>(path: &Path, name: &str) -> Result<Option<R>> {
    let key = &key::<R>(name);
    let stored = snapshot::last_written(path, key)?.filter(|stored| stored.key == key.as_bytes());
    Ok(stored.map(|stored| versioned::read(key, &stored.value, R::FORMAT)).transpose()?)
}

impl Store {
    pub async fn get<R: Record>(&self, name: &str) -> Result<Option<R>> {
        let key = &key::<R>(name);
        Ok(self.value(key).await?.map(|stored| versioned::read(key, &stored.value, R::FORMAT)).transpose()?)
    }

    pub async fn all<R: Record>(&self) -> Result<Vec<R>> {
        let prefix = key::<R>("");
        let Reply::Values(values) = self.call(Request::List(prefix.clone())).await? else { bail!("etcd gave no list") };
        values.iter().map(|value| Ok(versioned::read(&prefix, value, R::FORMAT)?)).collect()
    }

    pub async fn put<R: Record>(&self, name: &str, record: &R) -> Result<()> {
        let put = Request::Put { key: key::<R>(name), stored: stored(record)?, only_if: self.fence.clone() };
        ensure!(self.call(put).await? == Reply::Done, lock::lost());
        Ok(())
    }

    /// The record that is there, or else this one, which is then stored.
    pub async fn get_or_put<R: Record>(&self, name: &str, record: &R) -> Result<R> {
        if let Some(existing) = self.get(name).await? {
            return Ok(existing);
        }
        let put = Request::Put { key: key::<R>(name), stored: stored(record)?, only_if: Some(Condition::Absent) };
        self.call(put).await?;
        self.get(name).await?.context("the record was deleted at once")
    }

    /// Whether the record was still `old`, and so was replaced.
    pub async fn replace<R: Record>(&self, name: &str, old: Option<&R>, new: &R) -> Result<bool> {
        let only_if = Some(old.map(stored).transpose()?.map_or(Condition::Absent, |old| Condition::Holds(old.value)));
        Ok(self.call(Request::Put { key: key::<R>(name), stored: stored(new)?, only_if }).await? == Reply::Done)
    }

    pub async fn delete<R: Record>(&self, name: &str) -> Result<()> {
        self.call(Request::Delete(key::<R>(name))).await.map(drop)
    }

    /// Records a failure after the success of that name. It is dated after that success, also if a clock has gone back.
    pub async fn note_failure(&self, name: &str, mut failure: Failure, success: &str) -> Result<()> {
        if let Some(success) = self.get::<BackupRecord>(success).await? {
            failure.time = failure.time.max(success.time.checked_add(std::time::Duration::from_millis(1))?);
        }
        self.put(name, &failure).await
    }

    /// After a success. A failure that a clock has dated too late would otherwise outlast it.
    pub async fn forget_failure(&self, name: &str) -> Result<()> {
        if self.get::<Failure>(name).await?.is_some() {
            self.delete::<Failure>(name).await?;
        }
        Ok(())
    }

    pub async fn note_former_member(&self, name: &str) -> Result<()> {
        self.put(name, &FormerMember { member: name.into(), until: clock::now() }).await
    }

    /// Deletes what a restored snapshot says of lost hosts: our records, and the API servers' own addresses.
    pub async fn forget_hosts(&self) -> Result<()> {
        for prefix in [key::<HostRecord>(""), key::<MaintenanceRecord>(""), "/registry/masterleases/".into()] {
            self.call(Request::DeletePrefix(prefix)).await?;
        }
        Ok(())
    }
}
