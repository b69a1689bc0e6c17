//! Ending the stream's key, which is in etcd and in each of the stream's bases.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::take_labelled_backup;
use crate::{
    backup::{
        Reason, Repository,
        stream::{Storage, segment},
    },
    base::wait_for,
    driver::{Recovery, Step, Work},
    etcd::{
        records,
        request::Request,
        streams::{Stream, timeline},
    },
    fleet::Session,
};

/// For a host to take the stream over, which it does not try again for 10 s after a failure.
const TAKEOVER: Duration = Duration::from_secs(40);

/// Begins a stream under a new key, and takes a backup as its base. Without a stream it only takes the backup.
/// `left` is a repository that the cluster has just left, where the old stream may have been written.
pub fn renew_stream_key(left: Option<Repository>) -> Step {
    Step::new("renew-stream", "take a backup, and give the stream a new key", Recovery::Keep, async move |work| {
        Box::pin(renew(work, left.as_ref())).await
    })
}

async fn renew(work: &Work, left: Option<&Repository>) -> Result<()> {
    let session = &work.session;
    let Some(repository) = work.repository().await? else { return Ok(()) };
    let replaced = replace_stream(session, &repository).await?;
    take_labelled_backup(Reason::Regular, Some("new keys".into())).perform(work).await?;
    let Some((old, new)) = replaced.filter(|_| session.settings.has_continuous_backup()) else { return Ok(()) };
    await_segments(session, &repository).await?;
    require_key_absent(session, &repository, &old, &new).await?;
    match left {
        // Nothing can be learned from a repository that does not open.
        Some(left) if left.check().await.is_ok() => require_key_absent(session, left, &old, &new).await,
        _ => Ok(()),
    }
}

/// Returns the old stream and the new one. A stream that is turned off is replaced too, since it would go on later.
async fn replace_stream(session: &Session, repository: &Repository) -> Result<Option<(Stream, Stream)>> {
    let (store, name) = (session.store().await?, timeline(session.quorate_cluster().await?.id));
    let Some(old) = store.get::<Stream>(&name).await? else { return Ok(None) };
    let is_batched = repository.starts_in_batches(&session.settings.cluster_name).await;
    let (streamer, new) =
        (store.streamer().await?, Stream::new(session.quorate_cluster().await?.revision(), is_batched));
    store.put(&name, &new).await?;
    // A streamer stops by itself before that write, unless its repository holds it up. It may have done so already.
    if let Some((_, lease)) = streamer {
        _ = store.call(Request::RevokeLease(lease)).await;
    }
    Ok(Some((old, new)))
}

/// Until then a restore would take the stream for lost.
async fn await_segments(session: &Session, repository: &Repository) -> Result<()> {
    let has_begun = async || {
        let (store, name) = (session.store().await?, timeline(session.quorate_cluster().await?.id));
        let stream: Stream = store.get(&name).await?.context("it has no record")?;
        if !stream.is_batched {
            let storage = Storage::open(repository, &session.settings.cluster_name, false).await?;
            storage.index(&stream.id).await?.newest().context("no host streams to this repository")?;
        }
        Ok(())
    };
    wait_for("the new stream", TAKEOVER, has_begun).await
}

/// Reads the end of the old stream as a thief would. A streamer of version 0.1.0 does not stop before the new key.
async fn require_key_absent(session: &Session, repository: &Repository, old: &Stream, new: &Stream) -> Result<()> {
    let (cluster, name) = (&session.settings.cluster_name, timeline(session.quorate_cluster().await?.id));
    let storage = Storage::open(repository, cluster, old.is_batched || repository.needs_batches()).await?;
    for last in storage.index(&old.id).await?.names().iter().filter(|it| it.last > new.after) {
        let Some(file) = storage.get(&old.id, last).await? else { continue };
        // One that does not open gives no key away.
        let Ok(segment) = segment::open(old, last, file) else { continue };
        let mut changes = segment.revisions.iter().flat_map(|revision| &revision.changes);
        ensure!(
            changes.all(|change| records::in_pair::<Stream>(&name, change).is_none_or(|it| it.key != new.key)),
            "a host with an older agent has written the stream's new key under the old one; update the agent on every \
             host, and run this again"
        );
    }
    Ok(())
}
