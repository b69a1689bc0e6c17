//! etcd's snapshot files: a bbolt database followed by the SHA-256 of its bytes.

pub mod bolt;
pub mod bolt_writer;
mod in_place;
pub mod keys;
mod restore;
pub mod rewrite;

use std::{
    fs,
    io::{self, BufReader, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::{
    keys::last_written,
    restore::{Restore, restore},
};
use crate::config::Version;

const TRAILER: usize = 32;
/// More revisions than a cluster makes between its last backup and its loss.
const REVISION_MARGIN: i64 = 1_000_000_000;

/// Of the whole file, trailer included, so `sha256sum` confirms it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub sha256: String,
    pub bytes: u64,
}

/// One pass gives both hashes: the last bytes seen are held back, as they may be the trailer.
struct Hasher {
    context: digest::Context,
    held: Vec<u8>,
    bytes: u64,
}

impl Hasher {
    fn new() -> Self {
        Self { context: digest::Context::new(&digest::SHA256), held: Vec::new(), bytes: 0 }
    }

    fn update(&mut self, chunk: &[u8]) {
        let (body, end) = chunk.split_at(chunk.len().saturating_sub(TRAILER));
        self.held.extend(end);
        let released = self.held.len().saturating_sub(TRAILER);
        self.context.update(self.held.drain(..released).as_slice());
        self.context.update(body);
        self.bytes += chunk.len() as u64;
    }

    fn finish(mut self) -> Result<Digest> {
        let bytes = self.bytes;
        ensure!(
            bytes > 512 && bytes % 512 == TRAILER as u64,
            "the etcd snapshot is truncated: it ends after {bytes} bytes, without its checksum"
        );
        ensure!(
            self.context.clone().finish().as_ref() == self.held,
            "the etcd snapshot is damaged: its {bytes} bytes do not match its checksum"
        );
        self.context.update(&self.held);
        Ok(Digest { sha256: hex::encode(self.context.finish()), bytes })
    }
}

impl Write for Hasher {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        self.update(chunk);
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Saves etcd's snapshot stream in a private file. The file counts only once `finish` has passed.
pub struct Writer {
    path: PathBuf,
    file: fs::File,
    hasher: Hasher,
}

impl Writer {
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let file = fs::OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self { path, file, hasher: Hasher::new() })
    }

    pub fn write(&mut self, chunk: &[u8]) -> Result<()> {
        self.hasher.update(chunk);
        self.file.write_all(chunk).with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn finish(self) -> Result<Digest> {
        self.hasher.finish()
    }
}

/// Checks a snapshot file against its trailer.
pub fn check(path: impl AsRef<Path>) -> Result<Digest> {
    let path = path.as_ref();
    let mut hasher = Hasher::new();
    fs::File::open(path)
        .and_then(|file| io::copy(&mut BufReader::with_capacity(256 << 10, file), &mut hasher))
        .with_context(|| format!("cannot read {}", path.display()))?;
    hasher.finish()
}

struct Revisions {
    last_key: i64,
    /// Above `last_key` when compaction has dropped the last changes, which were deletions.
    current: i64,
}

fn revisions(path: &Path) -> Result<Revisions> {
    let main = |revision: Option<Vec<u8>>| match revision {
        Some(bytes) => bytes.first_chunk().copied().map(i64::from_be_bytes).context("a revision is cut short"),
        None => Ok(0),
    };
    let read = || -> Result<_> {
        let database = bolt::Database::open(path)?;
        let last_key = main(database.last_key(b"key")?)?;
        let finished = main(database.get(b"meta", b"finishedCompactRev")?)?;
        let scheduled = main(database.get(b"meta", b"scheduledCompactRev")?)?;
        Ok(Revisions { last_key, current: last_key.max(finished).max(scheduled).max(1) })
    };
    read().with_context(|| format!("cannot read {} as an etcd database", path.display()))
}

/// The revision that etcd would serve from a snapshot, or from a stopped member's database. It reads a few pages.
pub fn revision(path: impl AsRef<Path>) -> Result<i64> {
    Ok(revisions(path.as_ref())?.current)
}

/// The minor that the whole cluster has reached, with patch 0. An older etcd refuses to start on this database.
pub fn cluster_version(path: impl AsRef<Path>) -> Result<Version> {
    let stored = bolt::Database::open(path.as_ref())?.get(b"cluster", b"clusterVersion")?;
    String::from_utf8(stored.context("the database has no cluster version")?)?.parse().map_err(anyhow::Error::msg)
}

/// How far a restore raises the revision.
///
/// The clock in microseconds outruns any cluster's writes, so a second restore of the same snapshot passes all that
/// the first one served, with no record of it. It stays exact in JSON's doubles until the year 2255.
pub fn bump(snapshot_revision: i64, highest_known: i64, now: Timestamp) -> i64 {
    let past_known = snapshot_revision.max(highest_known).saturating_add(REVISION_MARGIN);
    past_known.max(now.as_microsecond()).saturating_sub(snapshot_revision)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn sha256(bytes: &[u8]) -> Vec<u8> {
        digest::digest(&digest::SHA256, bytes).as_ref().to_vec()
    }

    fn stream() -> Vec<u8> {
        let body: Vec<u8> = (0..2048u32).map(|n| (n % 251) as u8).collect();
        [body.clone(), sha256(&body)].concat()
    }

    fn save(stream: &[u8], chunk: usize) -> Result<Digest> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("snapshot");
        let mut writer = Writer::create(&path).unwrap();
        stream.chunks(chunk).for_each(|chunk| writer.write(chunk).unwrap());
        let digest = writer.finish();
        assert_eq!(digest.as_ref().ok(), check(&path).as_ref().ok());
        digest
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_digest_is_the_whole_files_however_it_is_cut(chunk in 1..200usize) {
            let stream = stream();
            prop_assert_eq!(save(&stream, chunk).unwrap(), Digest { sha256: hex::encode(sha256(&stream)), bytes: 2080 });
        }

        #[test]
        fn a_cut_or_altered_stream_is_refused(at in 0..2080usize, chunk in 1..200usize) {
            let mut stream = stream();
            prop_assert!(save(&stream[..at], chunk).is_err());
            stream[at] ^= 1;
            prop_assert!(save(&stream, chunk).is_err());
        }
    }

    #[test]
    fn the_new_revision_passes_the_clock_and_all_that_is_known() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let clock = now.as_microsecond();
        for (snapshot, known, now, expected) in [
            (500, 0, now, clock),
            (500, clock + 7, now, clock + 7 + REVISION_MARGIN),
            (clock + 9, 0, now, clock + 9 + REVISION_MARGIN),
            (500, 900, Timestamp::UNIX_EPOCH, 900 + REVISION_MARGIN),
        ] {
            assert_eq!(snapshot + bump(snapshot, known, now), expected);
            assert!(expected < 1 << 53);
        }
    }

    #[test]
    fn a_file_that_is_no_database_has_no_revision() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for content in [vec![], stream(), vec![0xff; 20_000]] {
            fs::write(&file, content).unwrap();
            assert!(revision(&file).is_err());
        }
    }
}
