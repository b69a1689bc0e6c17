//! Free space on the host's disks, and the reserve that lets a recovery write its journal on a full one.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Host;
use crate::{base::simulated, config::paths};

const RESERVE: &str = "/var/lib/controlplane-agent/reserve";
const RESERVE_BYTES: u64 = 4 << 20;

/// The file system that holds, or would hold, `path`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    pub path: PathBuf,
    #[serde(skip)]
    pub device: u64,
    pub bytes: u64,
    pub free_bytes: u64,
    /// 0 where the file system has no such limit.
    pub inodes: u64,
    pub free_inodes: u64,
}

impl Disk {
    /// `located` is a path of this process.
    pub fn at(located: &Path) -> Result<Self> {
        simulated!(disk());
        let existing = located.ancestors().find(|dir| dir.exists()).unwrap_or(located);
        let space = nix::sys::statvfs::statvfs(existing)?;
        Ok(Self {
            path: located.into(),
            device: existing.metadata()?.dev(),
            bytes: space.blocks() * space.fragment_size(),
            free_bytes: space.blocks_available() * space.fragment_size(),
            inodes: space.files(),
            free_inodes: space.files_available(),
        })
    }

    /// Nothing can be written once the inodes are used up.
    pub fn usable_bytes(&self) -> u64 {
        if self.inodes > 0 && self.free_inodes == 0 { 0 } else { self.free_bytes }
    }
}

impl Host {
    pub fn disk(&self, path: impl AsRef<Path>) -> Result<Disk> {
        let path = path.as_ref();
        let disk = Disk::at(&self.locate(path)?);
        Ok(Disk {
            path: path.into(),
            ..disk.with_context(|| format!("cannot read the free space at {}", path.display()))?
        })
    }

    pub fn free_space(&self, path: impl AsRef<Path>) -> Result<u64> {
        Ok(self.disk(path)?.usable_bytes())
    }

    /// Makes the reserve while there is plenty of room, and deletes it when there is next to none.
    pub fn adjust_reserve(&self) -> Result<()> {
        simulated!(adjust_reserve());
        let (reserve, free) = (self.locate(RESERVE)?, self.free_space(paths::STATE)?);
        if free < RESERVE_BYTES / 4 {
            super::found(std::fs::remove_file(reserve))?;
        } else if free > RESERVE_BYTES * 16 && !reserve.exists() && self.exists(paths::KUBELET_CONF)? {
            nix::fcntl::posix_fallocate(std::fs::File::create(reserve)?, 0, RESERVE_BYTES.cast_signed())?;
        }
        Ok(())
    }
}
