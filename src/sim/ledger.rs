//! The simulator's own record of what clients wrote, and of which writes each file of the repository holds.
//!
//! Every client write replaces one key, whose value is the write's number. That key therefore names the last write of
//! any copy of the data, and the ledger knows all the writes before it. Restores make the writes a tree.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::world::{Log, World};
use crate::etcd::request::Stored;

const KEY: &str = "/written";

/// Writes are numbered from 1 in the order of their acknowledgement. 0 stands for an empty cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteId(usize);

#[derive(Clone, Copy)]
struct Write {
    previous: WriteId,
    cluster: u64,
    time: Timestamp,
}

/// A backup or a segment.
#[derive(Clone)]
pub struct StoredFile {
    pub cluster: u64,
    pub last_write: WriteId,
    /// The true time at which it was stored, and how far the clock of its host was ahead then.
    pub time: Timestamp,
    pub clock_error: SignedDuration,
}

/// The operator has named the data to go on with, and so has given up all other writes until then.
#[derive(Clone, Copy, Default)]
struct Choice {
    kept: WriteId,
    newest: WriteId,
}

#[derive(Clone, Default)]
pub struct Ledger {
    writes: Vec<Write>,
    choice: Choice,
    /// Since then: for each `restore --replace`, the last write of the data that it has set aside, and of the new data.
    set_aside: Vec<(WriteId, WriteId)>,
    /// All that were ever stored: backups by their ID, and segments by their path.
    pub backups: BTreeMap<String, StoredFile>,
    pub segments: BTreeMap<String, StoredFile>,
}

impl Log {
    pub fn last_write(&self) -> WriteId {
        WriteId(self.keys.get(KEY).map_or(0, |stored| String::from_utf8_lossy(&stored.value).parse().unwrap()))
    }
}

impl Ledger {
    fn get(&self, id: WriteId) -> Option<&Write> {
        self.writes.get(id.0.checked_sub(1)?)
    }

    /// That write and all before it, the newest first.
    fn lineage(&self, last: WriteId) -> impl Iterator<Item = WriteId> {
        std::iter::successors(Some(last), |id| Some(self.get(*id)?.previous))
    }

    /// Whether data that ends with the write `last` includes the write `wanted`.
    pub fn includes(&self, last: WriteId, wanted: WriteId) -> bool {
        self.lineage(last).find(|id| *id <= wanted) == Some(wanted)
    }

    /// Among `last` and the writes before it, the newest one that was acknowledged by that time.
    pub fn as_of(&self, last: WriteId, time: Timestamp) -> WriteId {
        self.lineage(last).find(|id| self.get(*id).is_none_or(|write| write.time <= time)).unwrap_or_default()
    }

    pub fn choose(&mut self, kept: WriteId) {
        self.choice = Choice { kept, newest: WriteId(self.writes.len()) };
        self.set_aside.clear();
    }

    pub fn set_aside(&mut self, replaced: WriteId, kept: WriteId) {
        self.set_aside.push((replaced, kept));
    }

    pub fn is_given_up(&self, id: WriteId) -> bool {
        let is_set_aside =
            |(replaced, kept): &(WriteId, WriteId)| self.includes(*replaced, id) && !self.includes(*kept, id);
        (id <= self.choice.newest && !self.includes(self.choice.kept, id)) || self.set_aside.iter().any(is_set_aside)
    }

    pub fn describe(&self, id: WriteId) -> String {
        match self.get(id) {
            Some(Write { cluster, time, .. }) => format!("write {} (cluster {cluster:x}, {time:.3})", id.0),
            None => "no write".into(),
        }
    }
}

impl World {
    /// The cluster takes one write of a client.
    pub fn acknowledge_write(&mut self, cluster: u64) -> WriteId {
        let (time, raft) = (self.now(), self.clusters.get_mut(&cluster).unwrap());
        self.ledger.writes.push(Write { previous: raft.committed.last_write(), cluster, time });
        let id = WriteId(self.ledger.writes.len());
        raft.commit(|log| drop(log.keys.insert(KEY.into(), Stored { value: id.0.to_string().into(), lease: 0 })));
        id
    }

    fn stored_file(&self, run: usize, cluster: u64, last_write: WriteId) -> StoredFile {
        let clock_error = self.machines[self.runs[run].machine].clock_error;
        StoredFile { cluster, last_write, time: self.now(), clock_error }
    }

    /// After `restic backup`. A pin is no backup: its run has saved no snapshot of etcd.
    pub fn note_backup(&mut self, run: usize) {
        let stored = self.backups.iter().flatten().last().map(|backup| backup.id().to_owned());
        if let Some((id, (cluster, last_write))) = stored.zip(self.runs[run].snapshot.take()) {
            self.ledger.backups.insert(id.clone(), self.stored_file(run, cluster, last_write));
            self.runs[run].stored_backup = Some(id);
        }
    }

    /// After a file has been written beside restic's own.
    pub fn note_segment(&mut self, run: usize, path: &str) {
        let Some((cluster, [_, last, ..])) = self.runs[run].watched_cluster.zip(segment_numbers(path)) else {
            return;
        };
        if let Some((_, log)) = self.clusters[&cluster].history.range(..=last).next_back() {
            let file = self.stored_file(run, cluster, log.last_write());
            self.ledger.segments.insert(path.into(), file);
        }
    }

    pub fn present_backups(&self) -> impl Iterator<Item = (&String, &StoredFile)> {
        self.backups.iter().flatten().filter_map(|backup| self.ledger.backups.get_key_value(backup.id()))
    }

    pub fn present_segments(&self) -> impl Iterator<Item = (&String, &StoredFile)> {
        self.ledger.segments.iter().filter(|(path, _)| self.segments.contains_key(*path))
    }
}

/// The first and the last revision, and their times in milliseconds, as the manual gives a segment's name.
pub fn segment_numbers(path: &str) -> Option<[i64; 4]> {
    let numbers = path.rsplit('/').next()?.split('-').map(|number| number.parse().ok());
    numbers.collect::<Option<Vec<i64>>>()?.try_into().ok()
}

/// The ID of the stream, in `stream/CLUSTER/STREAM/SEGMENT`.
pub fn stream_of(path: &str) -> &str {
    path.split('/').nth(2).unwrap_or_default()
}
