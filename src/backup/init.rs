//! Creating a repository, also on several hosts at once.
//!
//! Two overlapping `restic init` both succeed. They leave two keys, of which only one fits the config, and restic tries
//! only the first that the password opens. A folder is locked against that. Other backends offer nothing to lock, so
//! there each host removes the keys that do not fit, as long as the repository is empty.

use std::{fs, os::unix::fs::DirBuilderExt, path::Path, sync::LazyLock, time::Duration};

use anyhow::{Context, Error, Result, ensure};
use regex::Regex;
use tokio::time::{Instant, sleep};

use super::{Fault, Repository, restic::Work, stream::Storage};

const LOCK_PATIENCE: Duration = Duration::from_secs(300);
/// `restic init` stores its key, and at once its config. This is the wait for another host to finish that.
const OTHER_INIT: Duration = Duration::from_secs(3);
const ATTEMPTS: usize = 4;
const KEY_ROUNDS: usize = 8;
const SPOILT: &str = "the repository has restic keys that cannot decrypt its `config` file, as when two hosts create it at once. Keep it if it \
                      has backups, and create another one with `agent backup init`";

impl Repository {
    /// Creates the repository unless it is there, and proves that it opens. Returns whether this call created it.
    pub async fn init(&self) -> Result<bool> {
        let guard = match self.folder() {
            Some(folder) => Some(lock_folder(folder).await?),
            None => None,
        };
        let mut attempts = 1..;
        loop {
            let began = Instant::now();
            let created = match self.restic.run(&["init"], Work::Quick).await {
                // A server that replaces no file answers so to the later of two hosts.
                Err(error) if !matches!(error.downcast_ref(), None | Some(Fault::Denied | Fault::ReadOnly)) => {
                    return Err(error);
                }
                created => created,
            };
            if created.is_ok() && guard.is_none() {
                // A host that began just before this one had finished needs about as long to replace the config.
                sleep(began.elapsed()).await;
            }
            let Err(opening) = Box::pin(self.settle_keys()).await else { return Ok(created.is_ok()) };
            let is_absent = matches!(opening.downcast_ref(), Some(Fault::NoRepository | Fault::NoBucket));
            match created {
                // Another host may have made the bucket or a key, and no config yet.
                Err(error) if is_absent && !error.is::<Fault>() && attempts.next() < Some(ATTEMPTS) => {
                    sleep(OTHER_INIT / 3).await
                }
                Err(error) if is_absent => return Err(error),
                _ => return Err(opening),
            }
        }
    }

    /// Leaves a repository that opens, and while it is empty, only keys that fit.
    async fn settle_keys(&self) -> Result<()> {
        let mut failure = None;
        for _ in 0..KEY_ROUNDS {
            let (hint, keys) = self.open_with_any_key().await?;
            let misfits = if keys.len() > 1 { self.misfits(&keys).await? } else { Vec::new() };
            if misfits.is_empty() {
                return Ok(());
            }
            match self.with_key(&hint).ids("snapshots").await {
                // Such a key may be the only one that opens some backup.
                Ok(snapshots) => ensure!(snapshots.is_empty(), SPOILT),
                // Another host has replaced the config, or added a key, since this round began.
                Err(error) if misfit_in(&error).is_some() => continue,
                Err(error) => return Err(error),
            }
            sleep(OTHER_INIT).await;
            if self.misfits(&keys).await? != misfits {
                continue;
            }
            let opened = self.with_key(&hint);
            for key in &misfits {
                // Another host may be removing the same key, which the next round shows.
                failure = opened.locking(&["key", "remove", key], Work::Quick, OTHER_INIT * 3).await.err().or(failure);
            }
        }
        Err(failure.map_or(Error::msg(SPOILT), |error| error.context(SPOILT)))
    }

    /// Returns a hint that leads restic to a key that fits, and the IDs of all keys.
    async fn open_with_any_key(&self) -> Result<(String, Vec<String>)> {
        let error = match self.ids("keys").await {
            Ok(keys) => return Ok((String::new(), keys)),
            Err(error) => error,
        };
        let Some(misfit) = misfit_in(&error) else { return Err(error) };
        for hint in self.hints_besides(&misfit).await {
            if let Ok(keys) = self.with_key(&hint).ids("keys").await {
                return Ok((hint, keys));
            }
        }
        Err(error.context(SPOILT))
    }

    /// restic lists no keys before it has opened one, but it takes the start of an ID as a hint.
    async fn hints_besides(&self, misfit: &str) -> Vec<String> {
        if !self.needs_batches()
            && let Ok(storage) = Storage::open(self, "", false).await
            && let Ok(Some(keys)) = storage.restic_files("keys").await
        {
            return Vec::from_iter(keys);
        }
        let sharing = |length: usize| (0..16).map(move |digit| format!("{}{digit:x}", &misfit[..length]));
        (0..3).flat_map(sharing).collect()
    }

    /// The keys that the password opens, and that do not fit the config.
    async fn misfits(&self, keys: &[String]) -> Result<Vec<String>> {
        let mut misfits = Vec::new();
        for key in keys {
            if let Err(error) = self.with_key(key).ids("keys").await {
                // With a key of another password, restic goes on to the next.
                let Some(misfit) = misfit_in(&error) else { return Err(error) };
                misfits.extend(key.starts_with(&misfit).then(|| key.clone()));
            }
        }
        Ok(misfits)
    }

    fn with_key(&self, hint: &str) -> Self {
        let mut repository = self.clone();
        if !hint.is_empty() {
            repository.restic.environment.variables.insert("RESTIC_KEY_HINT".into(), hint.into());
        }
        repository
    }

    async fn ids(&self, kind: &str) -> Result<Vec<String>> {
        let output = self.restic.run(&["list", kind, "--no-lock", "--quiet"], Work::Quick).await?;
        let text = String::from_utf8(output.stdout).context("restic's list is not text")?;
        Ok(text.split_whitespace().map(String::from).collect())
    }
}

/// The start of the ID of the key with which restic could not read the config.
fn misfit_in(error: &Error) -> Option<String> {
    static NAMED: LazyLock<Regex> = LazyLock::new(|| Regex::new("config or key ([0-9a-f]{8,}) is damaged").unwrap());
    Some(NAMED.captures(&format!("{error:#}"))?[1].into())
}

async fn lock_folder(folder: &Path) -> Result<fs::File> {
    let open =
        || fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| fs::File::open(folder));
    let file = open().map_err(|error| {
        let error = Error::from(error).context(format!("cannot create {}", folder.display()));
        match Fault::from_message(&format!("{error:#}")) {
            Some(fault) => error.context(fault),
            None => error,
        }
    })?;
    let start = Instant::now();
    // A file system without locks is no worse off than any other backend.
    while matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        ensure!(start.elapsed() < LOCK_PATIENCE, Fault::Locked);
        sleep(Duration::from_millis(100)).await;
    }
    Ok(file)
}
