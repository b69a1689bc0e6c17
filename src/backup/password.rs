//! The passwords of a repository. Each is a key of restic's that opens the same master key.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Fault, Repository, restic::Work};

#[derive(Deserialize)]
struct Key {
    id: String,
    current: bool,
}

impl Repository {
    /// `file` is a path of this process.
    pub fn with_password(&self, file: &Path) -> Self {
        let mut other = self.clone();
        other.restic.environment.use_password(file);
        other
    }

    /// The ID of the key that the password opens, and those of all keys. `None` if it opens none.
    pub async fn keys(&self) -> Result<Option<(String, Vec<String>)>> {
        let output = match self.restic.run(&["key", "list", "--json", "--no-lock"], Work::Quick).await {
            Err(error) if error.downcast_ref() == Some(&Fault::WrongPassword) => return Ok(None),
            other => other?,
        };
        let keys: Vec<Key> = serde_json::from_slice(&output.stdout).context("restic has listed no keys")?;
        let current = keys.iter().find(|key| key.current).context("restic has named no current key")?.id.clone();
        Ok(Some((current, keys.into_iter().map(|key| key.id).collect())))
    }

    pub async fn add_password(&self, file: &Path) -> Result<()> {
        let flag = format!("--new-password-file={}", file.display());
        self.locking(&["key", "add", &flag], Work::Quick, self.lock_patience).await.map(drop)
    }

    pub async fn remove_key(&self, id: &str) -> Result<()> {
        self.locking(&["key", "remove", id], Work::Quick, self.lock_patience).await.map(drop)
    }
}
