//! Makes a later snapshot from an earlier one and the revisions since.
//!
//! The result is what etcd would hold after a compaction at that revision: each key once, with its own revision, version
//! and lease. So the work and the size follow the number of keys, and no limit on requests applies.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use prost::Message;

use super::{
    bolt::Database,
    bolt_writer::Writer,
    keys::{self, KeyValue, Lease, Seen},
};

/// For a lease that had ended before anybody asked for its time. It is that of Kubernetes' Events.
const UNKNOWN_LEASE_SECONDS: i64 = 3600;

pub struct Rewrite {
    base: PathBuf,
    revision: i64,
    writer: Writer,
    seen: Seen,
    /// Those of the newer keys. A key whose lease is missing would never expire.
    leases: BTreeMap<i64, i64>,
}

/// A key of the bucket `key`.
pub fn position(revision: i64, index: usize) -> Vec<u8> {
    [&revision.to_be_bytes()[..], b"_", &(index as u64).to_be_bytes()].concat()
}

impl Rewrite {
    pub fn start(base: &Path, revision: i64, result: &Path) -> Result<Self> {
        let writer = Writer::create(result, Database::open(base)?.page_size)?;
        Ok(Self { base: base.into(), revision, writer, seen: Seen::default(), leases: BTreeMap::new() })
    }

    /// The newest revision comes first.
    pub fn add(&mut self, revision: i64, changes: &[KeyValue], leases: &[Lease]) -> Result<()> {
        for (index, change) in changes.iter().enumerate().rev().filter(|(_, change)| self.seen.is_current(change)) {
            self.writer.put(&position(revision, index), change.encode_to_vec())?;
            if change.lease != 0 {
                let known = leases.iter().find(|lease| lease.id == change.lease).map_or(0, |lease| lease.seconds);
                self.leases.entry(change.lease).and_modify(|seconds| *seconds = known.max(*seconds)).or_insert(known);
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let Self { base, revision, mut writer, mut seen, leases } = self;
        keys::changes(&base, |position, change| {
            if seen.is_current(&change) {
                writer.put(position, change.encode_to_vec())?;
            }
            Ok(true)
        })?;
        writer.end_bucket(b"key")?;

        let database = Database::open(&base)?;
        for name in database.buckets()?.into_iter().filter(|name| name != b"key") {
            let mut entries = BTreeMap::new();
            database.read_backwards(&name, |key, value| Ok(entries.insert(key.to_vec(), value.to_vec()).is_none()))?;
            if name == b"meta" {
                entries
                    .extend(["scheduledCompactRev", "finishedCompactRev"].map(|it| (it.into(), position(revision, 0))));
            }
            for (&id, &seconds) in leases.iter().filter(|_| name == b"lease") {
                let lease = Lease { id, seconds: if seconds > 0 { seconds } else { UNKNOWN_LEASE_SECONDS } };
                entries.entry(id.to_be_bytes().into()).or_insert_with(|| lease.encode_to_vec());
            }
            entries.into_iter().rev().try_for_each(|(key, value)| writer.put(&key, value))?;
            writer.end_bucket(&name)?;
        }
        writer.finish()
    }
}
