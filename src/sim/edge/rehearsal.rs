//! The calls of a rehearsal that reach outside. Its servers have no network, so they are no part of the world.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};

use crate::{
    etcd::{data, snapshot},
    rehearsal::Checked,
    sim::Edge,
};

impl Edge {
    pub fn program_of_image(self, program: PathBuf) -> Result<PathBuf> {
        std::fs::write(&program, "")?;
        Ok(program)
    }

    /// `dir` is the rehearsal's folder.
    pub async fn check_rehearsal(self, dir: &Path, revision: i64) -> Result<Checked> {
        let served = snapshot::revision(data::database(&dir.join("data")))?;
        ensure!(served >= revision, "etcd serves revision {served}, and the restored data has {revision}");
        Ok(Checked::default())
    }

    pub fn rehearse_upgrade(self) -> Result<crate::rehearsal::upgrade::Seen> {
        Ok(Default::default())
    }

    /// The fake API server has no discovery, and stores each kind in one version.
    pub fn nothing_found<T: Default>(self) -> Result<T> {
        Ok(T::default())
    }

    pub fn serve_rehearsal(self) -> Result<Infallible> {
        bail!("the simulator has no shell")
    }
}
