//! Removing the backups and the segments that have expired.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::{
    backup::{
        Entry, retention,
        stream::retention::{DEFAULT_WINDOW, judge},
    },
    base::{clock, events},
    driver::{Recovery, Step},
    etcd::records::{BackupRecord, LAST_PRUNE},
    fleet::{Catalog, Session},
    steps,
};

/// Pruning rewrites much of the repository and locks out every other host.
const PRUNE_EVERY: Duration = Duration::from_hours(24);

/// Only after a good backup, whose listing it goes by.
pub fn retain() -> Step {
    Step::new("retain", "forget the backups that have expired", Recovery::Keep, async move |work| {
        let Some(mut catalog) = work.catalog.take() else { return Ok(()) };
        if let Err(error) = tidy(&work.session, &mut catalog).await {
            events::warn(format!("the backup is good, but old ones could not be removed: {error:#}"));
        }
        work.catalog.replace(Some(catalog));
        Ok(())
    })
}

async fn tidy(session: &Session, catalog: &mut Catalog) -> Result<()> {
    catalog.list_streams().await?;
    let (Some(own), Some(newest)) = (catalog.followed(), catalog.entries.first()) else { return Ok(()) };
    // Until a fork is settled, nothing of the other side is removed.
    let is_rivals = |entry: &Entry| catalog.timelines.rivals(own).any(|it| entry.timeline.as_deref() == Some(it.id()));
    let (of_rivals, entries): (Vec<_>, Vec<_>) = catalog.entries.iter().cloned().partition(is_rivals);
    let mut indexes = catalog.streams.indexes.clone();
    indexes.retain(|id, _| !of_rivals.iter().any(|it| it.stream.as_ref().is_some_and(|stream| stream.id == *id)));

    let (settings, days) = (session.settings.backup.as_ref(), std::env::var_os("RESTIC_RETENTION").unwrap_or_default());
    let mut expired =
        retention::expired(&entries, retention::policy(settings.and_then(|it| it.keep), &days.to_string_lossy())?);
    let verdict = judge(&entries, newest, &indexes, settings.and_then(|it| it.keep_stream).unwrap_or(DEFAULT_WINDOW));
    expired.retain(|id| !verdict.needed.contains(id) && *id != newest.id);
    if expired.is_empty() && verdict.expired.is_empty() && !newest.is_batched() {
        return Ok(());
    }
    ensure!(catalog.gap.is_none(), "a snapshot that restic cannot read may pin one of them");
    // Segments go before their bases, so that a kill leaves none without one.
    for (stream, names) in &verdict.expired {
        catalog.streams.delete(stream, names).await?;
    }
    catalog.repository.forget(&expired).await?;
    prune_if_due(session, catalog, newest).await
}

async fn prune_if_due(session: &Session, catalog: &Catalog, newest: &Entry) -> Result<()> {
    let store = session.store().await?;
    match store.get::<BackupRecord>(LAST_PRUNE).await? {
        // A record from the future was made by a wrong clock, and must not put pruning off.
        Some(last) if clock::now().duration_since(last.time).unsigned_abs() < PRUNE_EVERY => return Ok(()),
        Some(_) => catalog.repository.prune().await?,
        // The count starts now: a young repository has nothing worth pruning.
        None => {}
    }
    steps::note_backup(&store, LAST_PRUNE, newest, &catalog.repository).await;
    Ok(())
}
