//! Who owns a file or a folder of the host, and its mode.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown},
    path::Path,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Permissions {
    pub fn lets_read(&self, uid: u32, groups: &[u32]) -> bool {
        let bit = match (self.uid == uid, groups.contains(&self.gid)) {
            (true, _) => 0o400,
            (_, true) => 0o040,
            _ => 0o004,
        };
        self.mode & bit != 0
    }

    /// `path` is one of this process. Only root can give a file away, and the agent is something else only in tests.
    pub(super) fn apply(&self, path: &Path) -> std::io::Result<()> {
        if nix::unistd::geteuid().is_root() {
            chown(path, Some(self.uid), Some(self.gid))?;
        }
        fs::set_permissions(path, fs::Permissions::from_mode(self.mode & 0o777))
    }
}

impl Host {
    pub fn permissions(&self, path: impl AsRef<Path>) -> Result<Option<Permissions>> {
        let path = path.as_ref();
        let metadata = super::found(fs::metadata(self.locate(path)?));
        let metadata = metadata.with_context(|| format!("cannot look at {}", path.display()))?;
        Ok(metadata.map(|it| Permissions { mode: it.mode() & 0o777, uid: it.uid(), gid: it.gid() }))
    }

    pub fn set_permissions(&self, path: impl AsRef<Path>, permissions: Permissions) -> Result<()> {
        let path = path.as_ref();
        let failed = || format!("cannot set the owner and mode of {}", path.display());
        permissions.apply(&self.locate(path)?).with_context(failed)
    }

    /// Gives a folder and all that is in it to that user.
    pub fn give_tree(&self, path: impl AsRef<Path>, uid: u32, gid: u32) -> Result<()> {
        for entry in walkdir::WalkDir::new(self.locate(path)?).contents_first(true) {
            let entry = entry?;
            lchown(entry.path(), Some(uid), Some(gid))
                .with_context(|| format!("cannot give {} to user {uid}", entry.path().display()))?;
        }
        Ok(())
    }

    /// The names by their IDs, in the host's /etc/passwd or /etc/group.
    pub fn names(&self, file: &str) -> Result<BTreeMap<u32, String>> {
        let text = self.read(file)?.map(|file| file.content).unwrap_or_default();
        let entry = |line: &str| match Vec::from_iter(line.split(':'))[..] {
            [name, _, id, ..] => Some((id.parse().ok()?, name.into())),
            _ => None,
        };
        Ok(String::from_utf8_lossy(&text).lines().filter_map(entry).collect())
    }
}
