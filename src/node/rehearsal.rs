//! The rehearsal that a spare host holds: restored data in one folder, which nothing starts by itself.
//!
//! The folder says that the host holds one. The record in it is written last, and says that it has passed its checks.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    base::{Refusal, versioned},
    config::Version,
    host::{File, FileLock, Host},
};

pub const DIR: &str = "/var/lib/controlplane-agent/rehearsal";
const RECORD: &str = "/var/lib/controlplane-agent/rehearsal/rehearsal.json";
const FORMAT: u32 = 1;
pub const WAY_OUT: &str = "run `agent reset`, which removes the rehearsal and contacts no other host";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rehearsal {
    pub cluster: String,
    pub kubernetes_version: Version,
    pub backup: String,
    pub revision: i64,
    /// When the cluster had this data.
    pub time: Timestamp,
    pub rehearsed: Timestamp,
    #[serde(flatten)]
    pub read: Read,
    pub restore_time: RestoreTime,
}

/// What was read through the API server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Read {
    /// The Secrets are among them.
    pub objects: usize,
    pub secrets: usize,
    /// Custom resources that only their conversion webhook can convert. That is a workload, so it does not run.
    pub unread_kinds: Vec<String>,
}

/// How long a real restore on this host would take until its API server is ready.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RestoreTime {
    pub total_seconds: f64,
    pub measured_seconds: f64,
    /// For the parts that a rehearsal leaves out.
    pub estimated_seconds: f64,
    pub measured: Measured,
}

/// In seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Measured {
    /// Listing the backups, fetching one and replaying the stream.
    pub download: f64,
    /// Issuing certificates and generating manifests.
    pub prepare: f64,
    pub pull_images: f64,
    pub unpack: f64,
    pub start_etcd: f64,
    pub start_api_server: f64,
}

#[derive(Serialize)]
struct Stored<'a> {
    version: u32,
    #[serde(flatten)]
    rehearsal: &'a Rehearsal,
}

impl Rehearsal {
    /// `None` if there is none, or if it was interrupted or has failed.
    pub fn load(host: &Host) -> Result<Option<Self>> {
        let read = host.read(RECORD)?.map(|file| versioned::read(RECORD, &file.content, FORMAT));
        Ok(read.transpose().map_err(|error| error.with_remedy(WAY_OUT))?)
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        let json = serde_json::to_vec_pretty(&Stored { version: FORMAT, rehearsal: self })?;
        host.write(RECORD, &File::private(json)).map(drop)
    }
}

/// For every command that would change the host or a cluster.
pub fn refusal() -> Refusal {
    Refusal::new(format!("this host holds a rehearsal, and is not part of a cluster; first {WAY_OUT}"))
}

/// Whoever runs the rehearsal's servers or changes its folder holds this lock. It makes the folder.
pub fn lock(host: &Host) -> Result<FileLock> {
    Ok(host.try_lock(DIR)?.ok_or_else(in_use)?)
}

pub fn in_use() -> Refusal {
    Refusal::new("`agent debug-shell` has the rehearsal open; end that shell first")
}

/// The record goes first, so that what a kill leaves never passes for a whole rehearsal.
pub fn clear(host: &Host, _lock: &FileLock) -> Result<()> {
    host.remove(RECORD)?;
    host.list(DIR)?.into_iter().try_for_each(|path| host.remove(path))
}

/// For a rehearsal on a host that is in use. `what` follows "this host".
pub fn not_spare(what: &str) -> Refusal {
    Refusal::new(format!(
        "a rehearsal needs a spare host, and this host {what}. Use a blank host; `agent backup verify` checks a backup \
         on any host"
    ))
}
