//! What the hosts tell each other of the continuous backup: which stream is written, by whom, and how far.

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Store,
    records::Record,
    request::{Condition, Reply, Request, Stored},
};
use crate::{config::Version, pki};

/// On a lease, with the name of the streaming host. [`Progress`] has the same prefix.
pub const STREAMER: &str = "/controlplane-agent/streamer";
/// How long a dead streamer keeps the others waiting.
const LEASE_SECONDS: i64 = 6;
/// A streamer reports every 10 s, and its clock may differ from the reader's.
const SILENT_SECONDS: f64 = 60.0;
pub const RENEW_EVERY: Duration = Duration::from_millis(1500);

/// One unbroken run of revisions. Named by [`timeline`], so a restored cluster has none.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Stream {
    pub id: String,
    /// In hex. Each base has a copy.
    pub key: String,
    /// It begins with the revision after this one.
    pub after: i64,
    /// Its segments are restic snapshots.
    pub is_batched: bool,
}

impl Stream {
    pub fn new(after: i64, is_batched: bool) -> Self {
        Self { id: pki::random_hex(8), key: pki::random_hex(32), after, is_batched }
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "stream {}", self.id)
    }
}

impl Record for Stream {
    const KIND: &str = "streams";
}

/// The name of each record in this file.
pub fn timeline(cluster: u64) -> String {
    format!("{cluster:x}")
}

/// The last backup that a stream can be replayed on.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Base {
    pub stream: String,
    pub revision: i64,
    pub time: Timestamp,
    pub kubernetes_version: Version,
    /// A hash of the CAs and the encryption keys among its files.
    pub keys: String,
}

impl Record for Base {
    const KIND: &str = "bases";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub node: String,
    pub time: Timestamp,
    pub stored_revision: Option<i64>,
    /// Writes since then may be missing from the repository.
    pub behind_since: Option<Timestamp>,
    /// How many seconds of writes are at risk when all is well.
    pub bound_seconds: u64,
    /// Why segments are not being stored.
    pub trouble: Option<String>,
    /// With a base in the repository, the stream can be restored.
    pub has_base: bool,
    /// Why a blank host would not restore this cluster, as the streamer last saw it. For hosts that cannot look themselves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shortfall: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caveats: Vec<Caveat>,
}

/// Something about the storage that the owner should correct, although the stream works.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caveat {
    pub problem: String,
    pub remedy: String,
}

impl Progress {
    /// At the time of this record.
    pub fn lag_seconds(&self) -> f64 {
        self.behind_since.map_or(0.0, |since| self.time.duration_since(since).as_secs_f64().max(0.0))
    }

    /// How many seconds of writes may be missing from the repository now. `is_streamed` says that some host has the lease.
    pub fn lag_at(&self, now: Timestamp, is_streamed: bool) -> f64 {
        let age = now.duration_since(self.time).as_secs_f64().max(0.0);
        self.lag_seconds() + if is_streamed && age < SILENT_SECONDS { 0.0 } else { age }
    }
}

impl Record for Progress {
    const KIND: &str = "streamer-progress";
}

impl Store {
    /// The credentials and the client URLs, with this one first.
    pub fn members_from(&self, first: &str) -> (super::Etcd, Vec<String>) {
        let others = self.urls.iter().filter(|url| *url != first).cloned();
        (self.etcd.clone(), [first.into()].into_iter().chain(others).collect())
    }

    /// The host that streams, and its lease.
    pub async fn streamer(&self) -> Result<Option<(String, i64)>> {
        Ok(self.value(STREAMER).await?.map(|it| (String::from_utf8_lossy(&it.value).into_owned(), it.lease)))
    }

    /// Returns the lease, unless another host was quicker.
    pub async fn become_streamer(&self, node: &str) -> Result<Option<i64>> {
        let Reply::Lease(lease) = self.call(Request::GrantLease { seconds: LEASE_SECONDS }).await? else {
            bail!("etcd granted no lease")
        };
        let stored = Stored { value: node.into(), lease };
        self.call(Request::Put { key: STREAMER.into(), stored, only_if: Some(Condition::Absent) }).await?;
        Ok(self.streamer().await?.map(|(_, holder)| holder).filter(|holder| *holder == lease))
    }

    /// The store, writing records only while that lease makes this host the streamer.
    pub fn for_streamer(self, lease: i64) -> Self {
        Self { fence: Some(Condition::Leased { key: STREAMER.into(), lease }), ..self }
    }
}
