//! The rules for the data that a `restore` or an `etcd recover` begins a new cluster with.
//!
//! They are judged when the data is unpacked, and count once the new cluster serves: until then nothing is buried.

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};

use super::{
    ledger::{StoredFile, WriteId, segment_numbers, stream_of},
    world::{Run, World},
};
use crate::etcd::data::Owner;

/// With one of these the operator says which data to go on with, and accepts the loss of the rest.
const CHOICES: [&str; 6] = ["--snapshot", "--before", "--at", "--revision", "--timeline", "--lose-data"];

/// How a cluster has come by its first data.
#[derive(Clone, Default)]
pub struct Beginning {
    /// The operator has not named that data, and expects the latest.
    pub is_latest: bool,
    /// The member whose data `--replace` sets aside.
    pub replaced: Option<Owner>,
    pub broken_rule: Option<String>,
}

/// The moment that a `restore --at` is asked for.
#[derive(Clone)]
pub struct Moment {
    /// A segment that was stored in that very moment.
    segment: StoredFile,
}

impl Moment {
    /// As the streaming host's clock showed it.
    pub fn on_the_clock(&self) -> Timestamp {
        self.segment.time + self.segment.clock_error
    }
}

impl Run {
    fn names_its_data(&self) -> bool {
        self.line.split(' ').any(|word| CHOICES.contains(&word))
    }
}

impl World {
    /// One of the moments that the repository has, from the oldest at 0 percent.
    pub fn stored_moment(&self, percent: usize) -> Option<Moment> {
        // A clock that has jumped since the segment's last revision has left no trace in the repository yet.
        let has_steady_clock = |path: &str, moment: &Moment| {
            let received = segment_numbers(path).and_then(|[.., to]| Timestamp::from_millisecond(to).ok());
            received.is_some_and(|time| moment.on_the_clock().duration_since(time).abs() < SignedDuration::from_secs(1))
        };
        let moments = self.present_segments().map(|(path, file)| (path, Moment { segment: file.clone() }));
        let mut moments = Vec::from_iter(moments.filter(|(path, it)| has_steady_clock(path, it)).map(|(_, it)| it));
        moments.sort_by_key(|moment| moment.segment.time);
        moments.get(moments.len() * percent / 100).cloned()
    }

    /// For the data that this run unpacks.
    pub fn judge_beginning(&self, index: usize, restored: WriteId) -> Beginning {
        let run = &self.runs[index];
        let is_latest = !run.names_its_data() && !self.continues_a_choice(index);
        // `etcd recover` must work without the repository. It then says that it could not compare.
        let can_compare = self.reach_repository(run.machine).is_ok();
        let judged = match &self.asked_moment {
            Some(moment) => self.check_moment(moment, restored),
            None if is_latest && can_compare => self.check_nothing_buried(run, restored),
            None => Ok(()),
        };
        let broken_rule = judged.err().map(|error| format!("`agent {}` {error}", run.line));
        let replaced =
            self.machines[run.machine].owner("/var/lib/etcd".as_ref()).filter(|_| run.line.contains("--replace"));
        Beginning { is_latest, replaced, broken_rule }
    }

    /// Whether an earlier run on this host has named its data, and has been interrupted.
    fn continues_a_choice(&self, index: usize) -> bool {
        let run = &self.runs[index];
        let earlier = self.runs[..index].iter().rev().filter(|it| it.machine == run.machine && it.has_changed);
        let mut interrupted = earlier.filter(|it| it.line != "serve").take_while(|it| it.exit_code != Some(0));
        interrupted.any(|it| it.names_its_data() && !it.line.starts_with("reset"))
    }

    fn check_moment(&self, Moment { segment }: &Moment, restored: WriteId) -> Result<()> {
        let (ledger, stored) = (&self.ledger, segment.last_write);
        if !ledger.includes(restored, stored) {
            // Another timeline may have the same moment, and it counts if the operator has chosen it.
            ensure!(ledger.is_given_up(stored), "has left out {}", ledger.describe(stored));
            return Ok(());
        }
        let is_in_time = ledger.as_of(restored, segment.time) == restored;
        ensure!(is_in_time, "has brought back {}, from after {:.3}", ledger.describe(restored), segment.time);
        Ok(())
    }

    fn check_nothing_buried(&self, run: &Run, restored: WriteId) -> Result<()> {
        // A survivor's own data is the best there is of a stream that is missing.
        let missing = self.segments_of_missing_streams().filter(|_| !run.line.starts_with("etcd recover"));
        let files = self.present_backups().chain(self.present_segments()).chain(missing);
        for (name, file) in files.filter(|(_, file)| file.time <= run.began) {
            ensure!(
                self.ledger.includes(restored, file.last_write) || self.ledger.is_given_up(file.last_write),
                "has gone on from {}, and has buried {}, which was stored in {name}",
                self.ledger.describe(restored),
                self.ledger.describe(file.last_write)
            );
        }
        Ok(())
    }

    /// The repository had them, and a base still names their stream. Of other lost files it may have no trace at all.
    fn segments_of_missing_streams(&self) -> impl Iterator<Item = (&String, &StoredFile)> {
        let named = self.backups.iter().flatten().filter_map(|backup| backup.tag("stream"));
        let missing = Vec::from_iter(named.filter(|id| self.segments.keys().all(|path| stream_of(path) != *id)));
        self.ledger.segments.iter().filter(move |(path, _)| missing.contains(&stream_of(path)))
    }

    /// As it first has quorum.
    pub fn note_new_cluster(&mut self, cluster: u64) {
        let raft = &self.clusters[&cluster];
        let (restored, beginning) = (raft.restored_write, raft.beginning.clone());
        if restored.is_none() && self.acknowledged.is_some() {
            self.violate("an empty cluster has taken the place of one that has data".into());
        }
        if let Some(broken) = beginning.broken_rule {
            self.violate(broken);
        }
        if !beginning.is_latest {
            self.ledger.choose(restored.unwrap_or_default());
        }
        if let Some((replaced, kept)) = beginning.replaced.zip(restored) {
            self.ledger.set_aside(self.copy_of(replaced).last_write(), kept);
        }
        (self.current, self.acknowledged) = (Some(cluster), None);
    }
}
