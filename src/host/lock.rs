//! File locks, which the kernel frees when their holder dies, and the private scratch folders that they guard.

use std::{
    fs::{self, TryLockError},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{Disk, Host};
use crate::config::paths;

/// Held until dropped.
#[derive(Debug)]
pub struct FileLock(#[expect(unused, reason = "closing the file frees the lock")] fs::File);

/// `None` when another process holds it.
fn try_lock(path: &Path) -> Result<Option<FileLock>> {
    let file = fs::File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(FileLock(file))),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}

/// A private folder that goes when dropped, or on the next run after a kill.
#[derive(Debug)]
pub struct Staging {
    dir: PathBuf,
    host_path: Option<PathBuf>,
    _lock: FileLock,
}

impl Staging {
    pub fn path(&self) -> &Path {
        &self.dir
    }

    /// The same folder as the host's programs see it.
    pub fn host_path(&self) -> Result<&Path> {
        self.host_path.as_deref().with_context(|| {
            format!("{} is read-only or full; mount the host read-write, or free some space", paths::STATE)
        })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What stays is cleared by the next run.
        let _ = fs::remove_dir_all(&self.dir);
    }
}

impl Host {
    /// Locks a folder of the host, making it if need be. `None` when another process holds it.
    pub fn try_lock(&self, dir: impl AsRef<Path>) -> Result<Option<FileLock>> {
        try_lock(&self.make_private_dir(dir)?)
    }

    /// Whether some process holds that lock now. Changes nothing.
    pub fn is_locked(&self, dir: impl AsRef<Path>) -> Result<bool> {
        Ok(self.exists(&dir)? && try_lock(&self.locate(dir)?)?.is_none())
    }

    /// On the host's disk. A backup may have the host read-only, and then stages in its own temporary folder.
    pub fn stage(&self) -> Result<Staging> {
        self.stage_with_room(0)
    }

    /// For work that the host's programs need not see. If the host's disk lacks the room, a temporary folder will do.
    pub fn stage_with_room(&self, bytes: u64) -> Result<Staging> {
        let on_host = Path::new(paths::STATE).join("staging");
        let located = self.locate(&on_host)?;
        let existing = located.ancestors().find(|dir| dir.exists()).unwrap_or(&located);
        let is_writable = nix::unistd::access(existing, nix::unistd::AccessFlags::W_OK).is_ok();
        let has_room = |dir: &Path, bytes| Disk::at(dir).is_ok_and(|disk| disk.usable_bytes() > bytes);
        let [temporary, memory] = [std::env::temp_dir(), "/dev/shm".into()]
            .map(|dir| dir.join(format!("controlplane-agent-{}", nix::unistd::geteuid())));
        // Memory is the last choice, and must keep most of its room: the control plane runs in it.
        let places = [(&located, bytes), (&temporary, bytes), (&memory, bytes.saturating_mul(4))];
        let places = &places[usize::from(!is_writable)..];
        let parent = places.iter().find(|(dir, bytes)| has_room(dir, *bytes)).unwrap_or(&places[0]).0;
        let mut private = fs::DirBuilder::new();
        private
            .recursive(true)
            .mode(0o700)
            .create(parent)
            .with_context(|| format!("cannot create {}", parent.display()))?;

        // Anybody can make a folder of that name in /tmp.
        let is_own = fs::symlink_metadata(parent)?.uid() == nix::unistd::geteuid().as_raw();
        ensure!(is_own || *parent == located, "{} belongs to another user; delete it", parent.display());

        // Under the parent's lock no folder exists without its own, so an unlocked one is a dead run's.
        let turn = fs::File::open(parent)?;
        turn.lock()?;
        for entry in fs::read_dir(parent)? {
            let path = entry?.path();
            if let Ok(Some(_abandoned)) = try_lock(&path) {
                fs::remove_dir_all(&path).with_context(|| format!("cannot clear {}", path.display()))?;
            }
        }
        let name = jiff::Timestamp::now().as_nanosecond().to_string();
        let dir = parent.join(&name);
        private.create(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let lock = try_lock(&dir)?.context("another process took the new staging folder")?;
        Ok(Staging { dir, host_path: (*parent == located).then(|| on_host.join(name)), _lock: lock })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn staging_clears_a_dead_runs_folder_and_spares_a_live_one() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let dead = host.make_private_dir(format!("{}/staging/dead", paths::STATE)).unwrap();
        let live = host.stage().unwrap();
        let next = host.stage().unwrap();
        assert!(!dead.exists() && live.path().exists());
        let path = next.path().to_owned();
        drop(next);
        assert!(!path.exists());
    }
}
