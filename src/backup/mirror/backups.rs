//! Pulling restic's own files. Each is named by the hash of its content, so damage shows without a password.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use tokio::time::Instant;

use super::{
    ledger::SNAPSHOTS,
    link::{Arrival, Link, Mirror},
};
use crate::{
    backup::stream::{Stamp, Storage, storage::is_id},
    base::clock,
};

/// In the order of copying, so that the mirror never has a file without those that it needs.
pub(super) const FOLDERS: [&str; 4] = ["keys/", "data/", "index/", SNAPSHOTS];
/// All files are listed this often, and whenever the snapshots have changed.
const SURVEY_EVERY: Duration = Duration::from_hours(1);
const HASH_LETTERS: usize = 64;
/// The nonce and the MAC of an encrypted file. restic crashes on a shorter one.
const SEAL_BYTES: u64 = 32;

type Files = BTreeMap<String, Stamp>;

/// The source's snapshots at the last whole survey, and when that was.
#[derive(Default)]
pub(super) struct Surveyed(Option<(Files, Instant)>);

async fn files_in(storage: &Storage, folder: &str) -> Result<Files> {
    let listed = storage.list(folder.trim_end_matches('/'), None).await?.into_iter();
    let is_restics =
        |(name, stamp): &(String, Stamp)| name.len() == HASH_LETTERS && is_id(name) && *stamp != Stamp::Folder;
    Ok(listed.filter(is_restics).map(|(name, stamp)| (format!("{folder}{name}"), stamp)).collect())
}

/// In the opposite order to restic's writing, so that all that a listed snapshot needs is listed too.
async fn all_files(storage: &Storage) -> Result<Files> {
    let mut files = Files::new();
    for folder in [SNAPSHOTS, "index/", "keys/"] {
        files.extend(files_in(storage, folder).await?);
    }
    for prefix in storage.list("data", None).await?.into_keys().filter(|name| name.len() == 2 && is_id(name)) {
        files.extend(files_in(storage, &format!("data/{prefix}/")).await?);
    }
    Ok(files)
}

impl Mirror {
    pub(super) async fn pull_backups(&self, link: &Link, surveyed: &mut Surveyed) -> Result<()> {
        let snapshots = files_in(&link.source, SNAPSHOTS).await?;
        if surveyed.0.as_ref().is_some_and(|(last, when)| *last == snapshots && when.elapsed() < SURVEY_EVERY) {
            return Ok(());
        }
        // A prune deletes files between the listing and the copy.
        for _ in 0..3 {
            if self.survey(link).await? {
                surveyed.0 = Some((snapshots, Instant::now()));
                return Ok(());
            }
        }
        anyhow::bail!("files of the source keep vanishing while they are copied")
    }

    /// Returns false if a file has vanished meanwhile. No snapshot is copied then.
    async fn survey(&self, link: &Link) -> Result<bool> {
        let offered = all_files(&link.source).await?;
        self.require_same_source(link).await?;
        self.ledger.borrow_mut().note_files(&BTreeSet::from_iter(offered.keys().map(String::as_str)), clock::now())?;
        self.save(&link.target).await?;
        let held = all_files(&link.target).await?;
        for folder in FOLDERS {
            self.keep_rejected(folder, |path| offered.contains_key(path));
            for (path, stamp) in
                offered.iter().filter(|(path, _)| path.starts_with(folder) && !held.contains_key(*path))
            {
                match self
                    .copy(link, (path, stamp), |file| file.size > SEAL_BYTES && path.ends_with(&file.sha256()))
                    .await?
                {
                    Arrival::Stored if folder == SNAPSHOTS => self.ledger.borrow_mut().last_backup = Some(clock::now()),
                    Arrival::Vanished => return Ok(false),
                    Arrival::Stored | Arrival::Rejected => {}
                }
            }
        }
        if held.keys().any(|path| path.starts_with(SNAPSHOTS)) {
            // A run that was killed may not have noted it.
            self.ledger.borrow_mut().last_backup.get_or_insert_with(clock::now);
        }
        self.save(&link.target).await.map(|()| true)
    }
}
