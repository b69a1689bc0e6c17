//! Layers and manifests that were pulled before, by their checksums, so that a second `bundle` asks a registry for little.

use std::{
    env,
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::Blob;
use crate::base::events;

const KEPT: Duration = Duration::from_secs(30 * 86_400);

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// The user's own, or else one in `scratch`.
    pub fn open(scratch: &Path) -> Result<Self> {
        let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let home = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home.join(".cache")));
        let own = home.context("HOME is not set").and_then(|home| Self::at(home.join("controlplane-agent/blobs")));
        own.or_else(|error| {
            events::note(format!("images are not cached: {error:#}"));
            Self::at(scratch.join("blobs"))
        })
    }

    /// Removes what has not been used for a month.
    pub fn at(folder: PathBuf) -> Result<Self> {
        let cache = Self { folder };
        // Private images are no business of other users.
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&cache.folder);
        made.with_context(|| format!("cannot make {}", cache.folder.display()))?;
        cache.draft()?;
        for entry in fs::read_dir(&cache.folder)?.flatten() {
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| age > KEPT) {
                fs::remove_file(entry.path()).ok();
            }
        }
        Ok(cache)
    }

    /// A damaged file counts as missing.
    pub fn get(&self, sha256: &str) -> Option<Blob> {
        let blob = Blob::open(&self.folder.join(sha256)).ok().filter(|blob| blob.sha256 == sha256)?;
        blob.file.set_modified(SystemTime::now()).ok();
        Some(blob)
    }

    /// A file to fill and then to [`keep`](Self::keep).
    pub fn draft(&self) -> Result<NamedTempFile> {
        NamedTempFile::new_in(&self.folder).with_context(|| format!("cannot write to {}", self.folder.display()))
    }

    pub fn keep(&self, draft: NamedTempFile) -> Result<Blob> {
        let blob = Blob::open(draft.path())?;
        draft.persist(self.folder.join(&blob.sha256))?;
        Ok(blob)
    }
}
