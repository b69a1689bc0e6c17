//! The keys and values in a snapshot.

use std::{collections::HashSet, path::Path};

use anyhow::{Context, Result};
use aws_lc_rs::digest;
use prost::Message;

use super::bolt::Database;

/// A value in the bucket `key`, and a change that a watch reports.
#[derive(Clone, PartialEq, Message)]
pub struct KeyValue {
    #[prost(bytes, tag = "1")]
    pub key: Vec<u8>,
    #[prost(int64, tag = "2")]
    pub create_revision: i64,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    /// 0 for a deletion.
    #[prost(int64, tag = "4")]
    pub version: i64,
    #[prost(bytes, tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
}

impl KeyValue {
    pub fn is_deletion(&self) -> bool {
        self.version == 0
    }
}

/// A value in the bucket `lease`.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Lease {
    #[prost(int64, tag = "1")]
    pub id: i64,
    #[prost(int64, tag = "2")]
    pub seconds: i64,
}

/// Half of a SHA-256.
pub fn fingerprint(bytes: &[u8]) -> [u8; 16] {
    let hash = digest::digest(&digest::SHA256, bytes);
    std::array::from_fn(|index| hash.as_ref()[index])
}

/// For a reader that goes from the newest change to the oldest.
#[derive(Default)]
pub struct Seen(HashSet<[u8; 16]>);

impl Seen {
    /// Whether this change is the last of its key, and leaves a value.
    pub fn is_current(&mut self, change: &KeyValue) -> bool {
        self.0.insert(fingerprint(&change.key)) && !change.is_deletion()
    }
}

/// Gives `visit` each change that the snapshot still has, the newest first, with its key in the bucket. It stops at false.
pub fn changes(path: &Path, mut visit: impl FnMut(&[u8], KeyValue) -> Result<bool>) -> Result<()> {
    Database::open(path)?.read_backwards(b"key", |position, bytes| {
        decode(position, bytes)?.map_or(Ok(true), |change| visit(position, change))
    })
}

fn revision_at(position: &[u8]) -> i64 {
    position.first_chunk().map_or(0, |revision| i64::from_be_bytes(*revision))
}

/// `None` for the entry with no key that a bump of the revision leaves.
fn decode(position: &[u8], bytes: &[u8]) -> Result<Option<KeyValue>> {
    let mut change = KeyValue::decode(bytes).context("a value in the database is damaged")?;
    // The position of a deletion ends in a mark, and its value has nothing but the key.
    if position.len() > 17 {
        (change.mod_revision, change.version) = (revision_at(position), 0);
    }
    Ok(Some(change).filter(|change| !change.key.is_empty()))
}

/// A snapshot's changes in the order in which they were made.
pub struct History(Database);

impl History {
    pub fn open(path: &Path) -> Result<Self> {
        Database::open(path).map(Self)
    }

    /// Changes before that revision may be missing.
    pub fn compacted_at(&self) -> Result<i64> {
        Ok(self.0.get(b"meta", b"scheduledCompactRev")?.map_or(0, |position| revision_at(&position)))
    }

    pub fn since(&self, first: i64, mut visit: impl FnMut(KeyValue) -> Result<()>) -> Result<()> {
        self.0.read_forwards(b"key", |position, bytes| {
            if revision_at(position) >= first {
                decode(position, bytes)?.map(&mut visit).transpose()?;
            }
            Ok(true)
        })
    }

    /// `None` if it has ended.
    pub fn lease(&self, id: i64) -> Result<Option<Lease>> {
        Ok(self.0.get(b"lease", &id.to_be_bytes())?.map(|bytes| Lease::decode(&*bytes)).transpose()?)
    }
}

/// Gives `visit` each key that exists, the last written first. It stops at false.
pub fn current(path: &Path, mut visit: impl FnMut(KeyValue) -> Result<bool>) -> Result<()> {
    let mut seen = Seen::default();
    changes(path, |_, change| if seen.is_current(&change) { visit(change) } else { Ok(true) })
}

/// Of the keys under a prefix that still exist, the one that was written last.
pub fn last_written(path: &Path, prefix: &str) -> Result<Option<KeyValue>> {
    let (mut seen, mut found) = (Seen::default(), None);
    changes(path, |_, change| {
        found = Some(change).filter(|change| change.key.starts_with(prefix.as_bytes()) && seen.is_current(change));
        Ok(found.is_none())
    })?;
    Ok(found)
}
