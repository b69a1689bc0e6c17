//! Sealed segments that wait on this host's disk while the repository does not take them.

use std::{collections::VecDeque, fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use crate::{
    backup::stream::segment::Name,
    host::{Disk, Host, Staging},
};

const LIMIT_BYTES: u64 = 1 << 30;
/// The disk may be etcd's own, so the agent's scratch files must leave this much of it.
pub const ETCD_ROOM: u64 = 512 << 20;

#[derive(Clone, Copy)]
pub struct Waiting {
    pub name: Name,
    /// Its size before compression.
    pub plain_bytes: usize,
    /// Writes since then may be in it.
    pub behind_since: Option<Timestamp>,
}

#[derive(Default)]
pub struct Spool {
    /// Only while segments wait. The file has no name, so it goes with the process.
    file: Option<(Staging, File)>,
    /// Each with its offset in the file and its length.
    segments: VecDeque<(Waiting, u64, usize)>,
}

impl Spool {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn behind_since(&self) -> Option<Timestamp> {
        self.segments.iter().find_map(|(waiting, ..)| waiting.behind_since)
    }

    /// Fails when the spool is full: at its limit, or at a quarter of the disk's spare room.
    pub fn push(&mut self, host: &Host, waiting: Waiting, seal: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
        let end = self.segments.back().map_or(0, |(_, offset, length)| offset + *length as u64);
        let (folder, file) = match &mut self.file {
            Some(open) => open,
            none => {
                let folder = host.stage()?;
                let file = tempfile::tempfile_in(folder.path())?;
                none.insert((folder, file))
            }
        };
        ensure!(
            end < LIMIT_BYTES && Disk::at(folder.path())?.usable_bytes() > ETCD_ROOM + 3 * end,
            "the spool is full"
        );
        let sealed = seal()?;
        file.write_all_at(&sealed, end)?;
        self.segments.push_back((waiting, end, sealed.len()));
        Ok(())
    }

    /// It stays here until it is dropped as stored.
    pub fn oldest(&self) -> Result<Option<(Waiting, Vec<u8>)>> {
        let Some(((waiting, offset, length), (_, file))) = self.segments.front().zip(self.file.as_ref()) else {
            return Ok(None);
        };
        let mut sealed = vec![0; *length];
        file.read_exact_at(&mut sealed, *offset).context("cannot read a segment back from this host's disk")?;
        Ok(Some((*waiting, sealed)))
    }

    pub fn drop_stored(&mut self, revision: i64) {
        self.segments.retain(|(waiting, ..)| waiting.name.last > revision);
        if self.segments.is_empty() {
            self.file = None;
        }
    }
}
