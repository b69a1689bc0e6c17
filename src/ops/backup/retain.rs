//! Removing the backups and the segments that have expired.

use std::time::Duration;

use crate::{
    backup::{
        catalog, retention,
        stream::{
            Streams,
            retention::{DEFAULT_WINDOW, judge},
        },
    },
    base::{clock, events},
    driver::{Recovery, Step},
    etcd::records::{BackupRecord, LAST_PRUNE},
    steps,
};

/// Pruning rewrites much of the repository and locks out every other host.
const PRUNE_EVERY: Duration = Duration::from_hours(24);

/// Only after a good backup, whose listing it goes by.
pub fn retain() -> Step {
    Step::new("retain", "forget the backups that have expired", Recovery::Keep, async move |work| {
        let (session, entries) = (&work.session, work.backups.borrow().clone());
        let (Some(repository), Some(newest)) =
            (work.repository().await?, entries.first().filter(|new| !new.superseded))
        else {
            return Ok(());
        };
        let tidy = async {
            let days = std::env::var_os("RESTIC_RETENTION").unwrap_or_default();
            let keep =
                retention::policy(session.settings.backup.as_ref().and_then(|it| it.keep), &days.to_string_lossy())?;
            let mut expired = retention::expired(&catalog::of_cluster(&entries, &newest.cluster), keep);
            let streams = Streams::list(&repository, &entries).await?;
            let window = session.settings.backup.as_ref().and_then(|it| it.keep_stream).unwrap_or(DEFAULT_WINDOW);
            let verdict = judge(&entries, newest, &streams.indexes, window);
            expired.retain(|id| !verdict.needed.contains(id));
            let has_batches = newest.stream.as_ref().is_some_and(|stream| stream.is_batched);
            if expired.is_empty() && verdict.expired.is_empty() && !has_batches {
                return Ok(());
            }
            anyhow::ensure!(work.is_listing_complete.get(), "a snapshot that restic cannot read may pin one of them");
            // Segments go before their bases, so that a kill leaves none without one.
            for (stream, names) in &verdict.expired {
                streams.delete(stream, names).await?;
            }
            repository.forget(&expired).await?;
            let store = session.store().await?;
            match store.get::<BackupRecord>(LAST_PRUNE).await? {
                Some(last) if clock::now() < last.time + PRUNE_EVERY => return Ok(()),
                Some(_) => repository.prune().await?,
                // The count starts now: a young repository has nothing worth pruning.
                None => {}
            }
            steps::note_backup(&store, LAST_PRUNE, &newest.id, &repository).await;
            anyhow::Ok(())
        };
        tidy.await.unwrap_or_else(|error| {
            events::warn(format!("the backup is good, but old ones could not be removed: {error:#}"))
        });
        Ok(())
    })
}
