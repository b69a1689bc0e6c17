//! Who ran which command on this host, and how it ended. Each run has a file, which it keeps locked while it lasts.

use std::{
    fs,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{base::versioned, etcd::records::Record, host::Host};

pub const DIR: &str = "/var/lib/controlplane-agent/log";
const FORMAT: u32 = 1;
const KEPT: usize = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub time: Timestamp,
    pub node: String,
    pub user: String,
    /// What was typed after `agent`.
    pub command: String,
    pub outcome: Outcome,
    pub seconds: Option<f64>,
    /// The summary, or the first line of the error.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    Running,
    Done,
    /// There was nothing to do.
    Unchanged,
    /// Exit 2 or 3, so nothing was changed.
    Refused,
    Failed,
    /// By a signal or a power cut.
    Interrupted,
}

/// A host's latest entries, for when that host is gone. In etcd it is named after the Node.
#[derive(Default, Serialize, Deserialize)]
pub struct Log {
    pub entries: Vec<Entry>,
}

impl Record for Log {
    const KIND: &str = "logs";
}

#[derive(Serialize)]
struct Stored<'a> {
    version: u32,
    #[serde(flatten)]
    entry: &'a Entry,
}

/// The file of a run that is under way.
pub struct OpenEntry(fs::File);

impl OpenEntry {
    pub fn create(host: &Host, entry: &Entry) -> Result<Self> {
        let name = format!("{}-{}.json", entry.time.strftime("%Y%m%dT%H%M%S%.6fZ"), std::process::id());
        let path = host.make_private_dir(DIR)?.join(name);
        let open = Self(fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?);
        open.0.lock()?;
        open.write(entry)?;
        host.list(DIR)?.iter().rev().skip(KEPT).try_for_each(|old| host.remove(old))?;
        Ok(open)
    }

    /// In place, since the lock is on this very file.
    pub fn write(&self, entry: &Entry) -> Result<()> {
        let json = serde_json::to_vec(&Stored { version: FORMAT, entry })?;
        self.0.write_all_at(&json, 0)?;
        Ok(self.0.set_len(json.len() as u64)?)
    }
}

/// The last `count`, oldest first. A file that a power cut has left empty is passed over.
pub fn read(host: &Host, count: usize) -> Result<Vec<Entry>> {
    let read = |path: &Path| {
        let is_open = fs::File::open(host.locate(path).ok()?).ok()?.try_lock_shared().is_err();
        let mut entry: Entry = versioned::read(DIR, &host.require(path).ok()?, FORMAT).ok()?;
        if entry.outcome == Outcome::Running && !is_open {
            entry.outcome = Outcome::Interrupted;
        }
        Some(entry)
    };
    let paths = host.list(DIR)?;
    Ok(paths[paths.len().saturating_sub(count)..].iter().filter_map(|path| read(path)).collect())
}

/// The last `count`, oldest first. Of two copies of one run, the one that knows its end counts.
pub fn merge(entries: impl IntoIterator<Item = Entry>, count: usize) -> Vec<Entry> {
    let mut entries = Vec::from_iter(entries);
    entries.sort_by_key(|it| (it.time, it.node.clone(), it.seconds.is_none(), it.outcome == Outcome::Running));
    entries.dedup_by(|one, other| (one.time, &one.node) == (other.time, &other.node));
    entries.split_off(entries.len().saturating_sub(count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_is_running_while_its_file_is_open_and_interrupted_after() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let [node, user, command, message] = ["cp1", "root", "upgrade", ""].map(String::from);
        let time = Timestamp::UNIX_EPOCH;
        let running = Entry { time, node, user, command, outcome: Outcome::Running, seconds: None, message };
        let open = OpenEntry::create(&host, &running).unwrap();
        assert_eq!(read(&host, 9).unwrap(), std::slice::from_ref(&running));
        // A child that another test is starting just now may share the file for a moment.
        open.0.unlock().unwrap();
        assert_eq!(read(&host, 9).unwrap()[0].outcome, Outcome::Interrupted);

        let done = Entry { outcome: Outcome::Done, seconds: Some(1.0), ..running.clone() };
        open.write(&done).unwrap();
        assert_eq!(merge([running].into_iter().chain(read(&host, 9).unwrap()), 9), [done]);
    }
}
