//! Past revisions, read from a snapshot instead of a watch.
//!
//! For each 1,000 revisions that etcd sends to a watcher that is behind, it decodes all that the watcher still lacks, and
//! blocks every write meanwhile. A snapshot has the same history, and blocks nothing.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tokio::sync::mpsc;

use super::{
    snapshot::keys::{self, KeyValue},
    watch::{Broken, Revision},
};
use crate::base::{clock, task};

/// Each can be as large as a request to etcd.
const READ_AHEAD: usize = 8;

/// Gives `accept` each revision of the snapshot from `first` on, in order. All are late.
pub async fn read(snapshot: PathBuf, first: i64, mut accept: impl AsyncFnMut(Revision) -> Result<()>) -> Result<()> {
    let (sender, mut revisions) = mpsc::channel(READ_AHEAD);
    let reading = task::blocking(move || send_all(&snapshot, first, &sender));
    let accepting = async move {
        while let Some(revision) = revisions.recv().await {
            accept(Revision { time: clock::now().as_millisecond(), ..revision }).await?;
        }
        Ok(())
    };
    tokio::try_join!(accepting, async { reading.await? }).map(drop)
}

fn send_all(snapshot: &Path, first: i64, sender: &mpsc::Sender<Revision>) -> Result<()> {
    let history = keys::History::open(snapshot)?;
    ensure!(history.compacted_at()? <= first, Broken::Compacted);
    let begin = |number| Revision { number, is_late: true, ..Revision::default() };
    let mut revision = begin(first);
    history.since(first, |change: KeyValue| {
        if change.mod_revision != revision.number {
            // Every revision changes a key, so only a jump of the counter leaves one out.
            ensure!(change.mod_revision == revision.number + 1 && !revision.changes.is_empty(), Broken::Compacted);
            sender.blocking_send(std::mem::replace(&mut revision, begin(change.mod_revision)))?;
        }
        if change.lease != 0 && revision.leases.iter().all(|known| known.id != change.lease) {
            revision.leases.extend(history.lease(change.lease)?);
        }
        revision.changes.push(change);
        Ok(())
    })?;
    if !revision.changes.is_empty() {
        sender.blocking_send(revision)?;
    }
    Ok(())
}
