//! restic's part in a move: copying backups into a repository that has its own master key, and marking the old one.

use std::{ffi::OsString, fs, path::Path};

use anyhow::{Context, Result};
use serde_json::Value;

use super::{
    Entry, Repository,
    environment::{Environment, OPENING},
    left::{Left, MARKER_TAG},
    restic::Work,
};

/// How much is copied by one run of restic. It bounds the room that a relay needs, and the work that a kill undoes.
const BYTES_AT_ONCE: u64 = 1 << 30;

impl Repository {
    /// restic makes it with the master key, so two repositories that have one ID have one master key.
    pub async fn id(&self) -> Result<String> {
        let output = self.restic.run(&["cat", "config", "--no-lock"], Work::Quick).await?;
        let config: Value = serde_json::from_slice(&output.stdout).context("cannot understand restic's config")?;
        Ok(config["id"].as_str().context("restic's config has no ID")?.into())
    }

    /// The last write to a repository. `scratch` is an empty folder.
    pub async fn mark_as_left(&self, cluster: &str, left: &Left, scratch: &Path) -> Result<()> {
        fs::write(scratch.join("left"), cluster).context("cannot stage the marker")?;
        let (host, tag) = (format!("--host={cluster}"), format!("--tag={MARKER_TAG}={}", left.to_tag()));
        let arguments = ["backup", "--quiet", "--force", &host, &tag, "left"];
        self.locking(&arguments, Work::Background(Some(scratch)), self.tidy_patience()).await.map(drop)
    }

    /// This repository, opened with the password of another.
    pub fn with_password_of(&self, other: &Self) -> Self {
        let mut own = self.clone();
        own.restic.environment.use_password_of(&other.restic.environment);
        own
    }

    /// Only reads `source`. A copy has a new ID, and keeps the first one as `original`.
    pub async fn copy_backups(&self, source: &Self, backups: &[&Entry]) -> Result<()> {
        for group in groups(backups) {
            let ids = Vec::from_iter(group.iter().map(|entry| entry.id.as_str()));
            if self.restic.environment.can_share_a_process_with(&source.restic.environment) {
                self.copy_directly(source, &ids).await?;
                continue;
            }
            let staging = self.host.stage_with_room(group.iter().filter_map(|entry| entry.bytes).sum())?;
            let relay = self.in_folder(&staging.path().join("relay"));
            relay.restic.run(&["init"], Work::Quick).await?;
            relay.copy_directly(source, &ids).await?;
            self.copy_directly(&relay, &[]).await?;
        }
        Ok(())
    }

    /// With the same password.
    fn in_folder(&self, folder: &Path) -> Self {
        let mut other = self.clone();
        other.restic.environment.use_folder(folder);
        other
    }

    /// With no IDs it copies all.
    async fn copy_directly(&self, source: &Self, ids: &[&str]) -> Result<()> {
        let mut both = self.clone();
        both.restic.environment.variables = joined(&self.restic.environment, &source.restic.environment).collect();
        // `--no-lock` is only for the source.
        let arguments = [&["copy", "--quiet", "--no-lock"], ids].concat();
        both.locking(&arguments, Work::Background(None), self.lock_patience).await.map(drop)
    }
}

/// restic has one set of variables for both backends, and `RESTIC_FROM_*` only for the location and the password.
fn joined(target: &Environment, source: &Environment) -> impl Iterator<Item = (String, OsString)> {
    let backend = if target.folder.is_some() { source } else { target };
    let is_opening = |(name, _): &(String, OsString)| OPENING.contains(&name.as_str());
    let from = |(name, value): (String, OsString)| (name.replacen("RESTIC_", "RESTIC_FROM_", 1), value);
    let shared = backend.variables.clone().into_iter().filter(move |it| !is_opening(it));
    shared
        .filter(|(name, _)| !name.starts_with("RESTIC_FROM_"))
        .chain(target.variables.clone().into_iter().filter(is_opening))
        .chain(source.variables.clone().into_iter().filter(is_opening).map(from))
}

fn groups<'a>(backups: &[&'a Entry]) -> Vec<Vec<&'a Entry>> {
    let (mut groups, mut bytes) = (Vec::<Vec<&Entry>>::new(), 0u64);
    for entry in backups {
        let size = entry.bytes.unwrap_or(0);
        bytes = bytes.saturating_add(size);
        match groups.last_mut().filter(|_| bytes <= BYTES_AT_ONCE) {
            Some(group) => group.push(entry),
            None => {
                groups.push(vec![entry]);
                bytes = size;
            }
        }
    }
    groups
}
