//! The revisions that are received and not stored yet, and when they are due.

use std::{collections::VecDeque, time::Duration};

use prost::Message;
use tokio::time::Instant;

use super::segment::{Chain, Name};
use crate::etcd::{streams::STREAMER, watch::Revision};

/// Before compression.
pub const SEGMENT_BYTES: usize = 2 << 20;
/// Past this the oldest revisions move to the disk.
const LIMIT_BYTES: usize = 12 << 20;
/// What an entry takes besides its bytes.
const OVERHEAD: usize = 96;
/// Keys that an idle cluster writes all the time, and writes again within seconds after a restore.
const HEARTBEATS: [&str; 4] = ["/registry/leases/", "/registry/masterleases/", "compact_rev_key", STREAMER];

pub fn is_heartbeat(revision: &Revision) -> bool {
    revision.changes.iter().all(|change| HEARTBEATS.iter().any(|prefix| change.key.starts_with(prefix.as_bytes())))
}

#[derive(Clone, Copy, Debug)]
pub struct Cadence {
    /// The shortest time from one segment to the next.
    pub write: Duration,
    /// How long heartbeats alone may wait.
    pub heartbeat: Duration,
    /// Small segments are replaced by one this often.
    pub merge: Duration,
    /// The writes at risk, with a repository that answers promptly.
    pub bound_seconds: u64,
}

impl Cadence {
    pub fn of(is_batched: bool) -> Self {
        let ([write, heartbeat, merge], bound_seconds) =
            if is_batched { ([30_000, 300_000, 1_800_000], 60) } else { ([400, 15_000, 600_000], 1) };
        let [write, heartbeat, merge] = [write, heartbeat, merge].map(Duration::from_millis);
        Self { write, heartbeat, merge, bound_seconds }
    }
}

/// Consecutive revisions, encoded as in a segment.
pub struct Batch {
    pub name: Name,
    pub chain_before: Chain,
    pub bytes: Vec<u8>,
}

impl Batch {
    pub fn append(&mut self, next: &Self) {
        (self.name.last, self.name.to) = (next.name.last, next.name.to);
        self.bytes.extend_from_slice(&next.bytes);
    }
}

struct Entry {
    batch: Batch,
    received: Instant,
    is_urgent: bool,
    is_late: bool,
}

#[derive(Default)]
pub struct Buffer {
    entries: VecDeque<Entry>,
    bytes: usize,
    urgent: usize,
}

impl Buffer {
    /// Returns whether that may make the next segment due sooner.
    pub fn push(&mut self, chain_before: Chain, revision: &Revision) -> bool {
        let is_urgent = revision.is_late || !is_heartbeat(revision);
        let name = Name { first: revision.number, last: revision.number, from: revision.time, to: revision.time };
        let batch = Batch { name, chain_before, bytes: revision.encode_length_delimited_to_vec() };
        self.bytes += batch.bytes.len() + OVERHEAD;
        self.urgent += usize::from(is_urgent);
        self.entries.push_back(Entry { batch, received: Instant::now(), is_urgent, is_late: revision.is_late });
        self.entries.len() == 1 || (is_urgent && self.urgent == 1) || self.bytes >= SEGMENT_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes >= LIMIT_BYTES
    }

    pub fn has_late(&self) -> bool {
        self.entries.iter().any(|entry| entry.is_late)
    }

    /// The time of the oldest write that is no heartbeat.
    pub fn oldest_urgent(&self) -> Option<i64> {
        self.entries.iter().find(|entry| entry.is_urgent).map(|entry| entry.batch.name.from)
    }

    /// `last` is when the last write began.
    pub fn due(&self, last: Option<Instant>, cadence: &Cadence) -> Option<Instant> {
        let oldest = self.entries.front()?.received;
        Some(match (self.bytes >= SEGMENT_BYTES, self.urgent > 0) {
            (true, _) => oldest,
            (false, true) => last.map_or(oldest, |last| last + cadence.write),
            (false, false) => oldest + cadence.heartbeat,
        })
    }

    /// The next segment. Its revisions stay here until they are dropped as stored.
    pub fn next_batch(&self) -> Option<Batch> {
        let mut batch = Batch { bytes: Vec::new(), ..self.entries.front()?.batch };
        for entry in &self.entries {
            batch.append(&entry.batch);
            if batch.bytes.len() >= SEGMENT_BYTES {
                break;
            }
        }
        Some(batch)
    }

    pub fn drop_stored(&mut self, revision: i64) {
        while let Some(entry) = self.entries.pop_front_if(|entry| entry.batch.name.last <= revision) {
            self.bytes -= entry.batch.bytes.len() + OVERHEAD;
            self.urgent -= usize::from(entry.is_urgent);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::snapshot::keys::KeyValue;

    #[tokio::test(start_paused = true)]
    async fn a_write_is_due_within_the_second_and_heartbeats_wait() {
        let (cadence, now) = (Cadence::of(false), Instant::now());
        for (writes, milliseconds, last) in [
            (vec![("/registry/leases/a", 9), ("/controlplane-agent/streamer-progress/1", 9)], 15_000, 2),
            (vec![("/registry/leases/a", 9), ("/registry/events/a", 9)], 400, 2),
            (vec![("/registry/leases/a", SEGMENT_BYTES), ("/registry/pods/a", 9)], 0, 1),
        ] {
            let mut buffer = Buffer::default();
            for (&(key, size), number) in writes.iter().zip(1..) {
                let changes = vec![KeyValue { key: key.into(), value: vec![0; size], ..KeyValue::default() }];
                buffer.push([0; 16], &Revision { number, changes, ..Revision::default() });
            }
            assert_eq!((buffer.due(Some(now), &cadence).unwrap() - now).as_millis(), milliseconds);
            assert_eq!(buffer.next_batch().unwrap().name.last, last);
            buffer.drop_stored(2);
            assert_eq!((buffer.due(Some(now), &cadence), buffer.bytes, buffer.urgent), (None, 0, 0));
        }
    }
}
