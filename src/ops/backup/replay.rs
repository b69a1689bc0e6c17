//! The stream's part of the drill.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::{
    backup::{
        Contents, Entry, SNAPSHOT_FILE, drill,
        stream::{
            Damage, Gap, Moment,
            drill::{Mismatch, compare},
        },
    },
    base::clock,
    fleet::Catalog,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Replayed {
    /// The earlier backup that was replayed to this one, if the stream has one, and the number of keys that were equal.
    pub compared_with: Option<String>,
    pub equal_keys: Option<usize>,
    /// The last stored moment, which a throwaway etcd has served. Only for the newest backup.
    pub reached: Option<Moment>,
}

/// Whether the stream itself is at fault, and not the way to it.
pub fn is_damage(error: &anyhow::Error) -> bool {
    error.is::<Damage>() || error.is::<Mismatch>() || error.is::<Gap>()
}

/// `scratch` has the backup's snapshot. `None` if the backup is no base, or retention has removed what followed it.
pub async fn check(
    catalog: &Catalog,
    (entry, contents): (&Entry, &Contents),
    scratch: &Path,
    is_newest: bool,
) -> Result<Option<Replayed>> {
    let Some(revision) = entry.revision.filter(|_| entry.stream.is_some()) else { return Ok(None) };
    let Some(mut reader) = catalog.streams.reader(contents) else { return Ok(None) };
    let (Some(oldest), Some(newest)) = (reader.index.names().first().copied(), reader.index.newest().copied()) else {
        return Ok(None);
    };
    let (snapshot, mut replayed) =
        (scratch.join(SNAPSHOT_FILE), Replayed { compared_with: None, equal_keys: None, reached: None });

    let leads_here = |it: &&Entry| {
        it.stream == entry.stream && it.revision.is_some_and(|own| (oldest.first - 1..revision).contains(&own))
    };
    let earlier = catalog.entries.iter().filter(leads_here).max_by_key(|it| it.revision);
    if let Some(earlier) = earlier.filter(|_| newest.last >= revision) {
        let dir = tempfile::tempdir_in(scratch)?;
        let comparing = async {
            catalog.repository.fetch(earlier, dir.path()).await?;
            reader.replay(&dir.path().join(SNAPSHOT_FILE), revision).await?;
            compare(&dir.path().join(SNAPSHOT_FILE), &snapshot)
        };
        let which = format!("replaying backup {} to backup {}", earlier.short_id(), entry.short_id());
        replayed.equal_keys = Some(comparing.await.context(which)?);
        replayed.compared_with = Some(earlier.id.clone());
    }
    if is_newest {
        let last = reader.last_moment(Moment::of(entry)).await?;
        reader.replay(&snapshot, last.revision).await?;
        drill::run(scratch, contents, clock::now()).await.context("the replayed stream does not restore")?;
        replayed.reached = Some(last);
    }
    Ok(Some(replayed))
}
