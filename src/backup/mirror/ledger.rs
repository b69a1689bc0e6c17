//! What a mirror has seen of its source, and when. It is a file in the mirror, and every time in it is by the mirror's clock.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{backup::stream::Storage, base::versioned};

/// Under `stream/`, which every policy that allows a restore lets it read.
pub const PATH: &str = "stream/mirror.json";
const FORMAT: u32 = 1;
pub const SNAPSHOTS: &str = "snapshots/";
/// An idle cluster on S3 stores a segment every 15 s.
const LONGEST_HEARTBEAT: SignedDuration = SignedDuration::from_secs(20);
/// A running mirror saves this every minute.
const OUTDATED: SignedDuration = SignedDuration::from_mins(5);
const SILENT_STREAM: SignedDuration = SignedDuration::from_mins(10);
const OLD_BACKUP: SignedDuration = SignedDuration::from_hours(26);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ledger {
    version: u32,
    /// Random for each run, so that a second one is noticed.
    pub run: String,
    /// The hash of the source's file `config`.
    pub source: String,
    pub saved: Timestamp,
    pub alarm: Option<Alarm>,
    /// restic's files, by their paths.
    pub files: BTreeMap<String, Receipt>,
    /// The highest number of snapshots that the source has kept for over an hour.
    pub most_snapshots: usize,
    /// When a snapshot was last stored, with all that it needs.
    pub last_backup: Option<Timestamp>,
    /// By the cluster's name.
    pub streams: BTreeMap<String, Streams>,
    /// The source's files that are not what their names say.
    pub damaged: BTreeSet<String>,
    /// How each task has last failed, until it succeeds.
    pub troubles: BTreeMap<Task, String>,
    /// The last one that has passed.
    pub last_drill: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    Segments,
    Backups,
    Upkeep,
    Drill,
}

/// Nothing is copied or expired until a person has looked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "camelCase")]
#[error("the mirror has stopped with an alarm at {time:.0}: {problem}")]
pub struct Alarm {
    pub time: Timestamp,
    pub problem: String,
    /// All that was seen after this is set aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_of: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub seen: Timestamp,
    /// Since when the source no longer has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gone: Option<Timestamp>,
}

/// One cluster's, by their IDs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Streams(pub BTreeMap<String, Sighting>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sighting {
    /// Both are at 1970 for a stream that had ended before the one that was followed then.
    pub appeared: Timestamp,
    pub grew: Timestamp,
    /// The last revision that the source has offered without a gap, and its time by the cluster's clock.
    pub revision: i64,
    pub label: i64,
    /// The segments up to this revision are in bundles.
    pub bundled: i64,
    /// A person has accepted an alarm since it last grew. It may go on after a gap, and then counts as new.
    pub is_accepted: bool,
}

impl Alarm {
    pub fn new(time: Timestamp, problem: String) -> Self {
        Self { time, problem, as_of: None }
    }
}

impl Streams {
    /// The stream that counts: the last to appear, unless an earlier one has gone on beside it.
    pub fn followed(&self) -> Option<(&String, &Sighting)> {
        let newest = self.0.iter().max_by_key(|(_, it)| (it.appeared, it.label))?;
        let goes_on =
            |it: &Sighting| it.grew > newest.1.appeared && newest.1.grew.duration_since(it.grew) <= LONGEST_HEARTBEAT;
        let others = self.0.iter().filter(|(id, it)| *id != newest.0 && goes_on(it));
        others.min_by_key(|(_, it)| it.appeared).or(Some(newest))
    }
}

impl Ledger {
    pub fn new(source: String) -> Self {
        Self { version: FORMAT, source, ..Self::default() }
    }

    /// `None` for a repository that is no mirror.
    pub async fn load(storage: &Storage) -> Result<Option<Self>> {
        Ok(storage.read(PATH).await?.map(|file| versioned::read(PATH, &file, FORMAT)).transpose()?)
    }

    pub fn snapshot_seen(&self, id: &str) -> Option<Timestamp> {
        self.files.get(&format!("{SNAPSHOTS}{id}")).map(|receipt| receipt.seen)
    }

    /// Why the mirror may not be able to restore the cluster as it is now.
    pub fn problems(&self, now: Timestamp) -> Vec<String> {
        if let Some(alarm) = &self.alarm {
            return vec![alarm.to_string()];
        }
        let is_older = |time: Timestamp, limit| now.duration_since(time) > limit;
        let mut problems = Vec::from_iter(self.troubles.values().cloned());
        if is_older(self.saved, OUTDATED) {
            problems.push(format!("the mirror has not run since {:.0}", self.saved));
        }
        match self.last_backup {
            None => problems.push("no backup has arrived yet".into()),
            Some(time) if is_older(time, OLD_BACKUP) => problems.push(format!("no backup has arrived since {time:.0}")),
            Some(_) => {}
        }
        for (cluster, streams) in &self.streams {
            let Some((_, Sighting { grew, .. })) = streams.followed() else { continue };
            // Backups that come much later mean that the stream was turned off.
            if is_older(*grew, SILENT_STREAM)
                && self.last_backup.is_none_or(|it| it.duration_since(*grew) < SILENT_STREAM)
            {
                problems.push(format!("the stream of {cluster} has not grown since {grew:.0}"));
            }
        }
        if let Some(first) = self.damaged.first() {
            let count = self.damaged.len();
            problems.push(format!(
                "{count} files of the source are damaged or false, and were not copied, such as {first}"
            ));
        }
        problems
    }
}
