//! What is left of etcd's v2 API: data, with which etcd 3.6 does not start, and requests, with which 3.7 does not.
//!
//! `etcdutl check v2store` exists only in 3.5, and a host that is about to upgrade may have only the newer tools.

use std::{fs, io::BufReader, path::Path};

use anyhow::{Context, Result};
use prost::Message;
use serde_json::Value;

use super::{
    data::{Dirs, member_dir},
    wal,
};
use crate::host::Host;

/// Users' keys are below this one. etcd keeps its members below `/0`.
const USERS: &str = "1";

#[derive(Message)]
struct SnapshotFile {
    #[prost(message, optional, tag = "2")]
    snapshot: Option<Snapshot>,
}

#[derive(Clone, PartialEq, Message)]
struct Snapshot {
    /// The v2 store, as JSON.
    #[prost(bytes, tag = "1")]
    store: Vec<u8>,
    #[prost(message, optional, tag = "2")]
    metadata: Option<Metadata>,
}

#[derive(Clone, PartialEq, Message)]
struct Metadata {
    #[prost(uint64, tag = "2")]
    index: u64,
}

#[derive(Message)]
struct Entry {
    #[prost(uint64, tag = "3")]
    index: u64,
    #[prost(bytes, tag = "4")]
    data: Vec<u8>,
}

/// Other requests do not decode as this, or have no such path.
#[derive(Message)]
struct V2Request {
    #[prost(string, tag = "3")]
    path: String,
}

/// In the member's last raft snapshot, or in its log since then, which etcd replays when it starts.
pub fn has_data(host: &Host, dirs: Dirs) -> Result<bool> {
    let snapshot = last_snapshot(host, dirs)?;
    if snapshot.metadata.is_some() {
        let store: Value = serde_json::from_slice(&snapshot.store).context("cannot read etcd's last raft snapshot")?;
        if store["Root"]["Children"][USERS]["Children"].as_object().is_some_and(|keys| !keys.is_empty()) {
            return Ok(true);
        }
    }
    is_logged(host, dirs, &snapshot, &format!("/{USERS}/"))
}

/// etcd 3.5 announces each start of a member with one. etcd 3.7 panics when it replays that.
pub fn has_requests(host: &Host, dirs: Dirs) -> Result<bool> {
    is_logged(host, dirs, &last_snapshot(host, dirs)?, "/")
}

/// Empty if there is none yet.
fn last_snapshot(host: &Host, dirs: Dirs) -> Result<Snapshot> {
    let files = host.list(member_dir(dirs.data).join("snap"))?;
    // A running etcd creates the file before it writes it.
    let is_written = |path: &Path| host.locate(path).is_ok_and(|it| it.metadata().is_ok_and(|it| it.len() > 0));
    let last = files.iter().rfind(|path| path.extension().is_some_and(|it| it == "snap") && is_written(path));
    let Some(path) = last else { return Ok(Snapshot::default()) };
    let file = SnapshotFile::decode(host.require(path)?.as_slice());
    let unreadable = || format!("cannot read {}", path.display());
    file.with_context(unreadable)?.snapshot.filter(|it| it.metadata.is_some()).with_context(unreadable)
}

/// Whether the log has a request for a key in that folder, after the snapshot.
fn is_logged(host: &Host, dirs: Dirs, snapshot: &Snapshot, folder: &str) -> Result<bool> {
    let since = snapshot.metadata.as_ref().map_or(0, |it| it.index);
    for path in wal::files(host, &dirs.log())? {
        let log = fs::File::open(host.locate(&path)?).with_context(|| format!("cannot read {}", path.display()))?;
        let records = wal::records(BufReader::new(log)).filter(|record| record.kind == wal::ENTRY);
        let entries = records.filter_map(|record| Entry::decode(record.data.as_slice()).ok());
        let mut requests =
            entries.filter(|entry| entry.index > since).filter_map(|it| V2Request::decode(it.data.as_slice()).ok());
        if requests.any(|request| Path::new(&request.path).starts_with(folder)) {
            return Ok(true);
        }
    }
    Ok(false)
}
