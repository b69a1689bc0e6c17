//! Keeping the record of the cluster's timeline in etcd, from where each backup takes it.

use anyhow::Result;

use crate::{
    backup::{
        Left,
        timeline::{Ends, Timeline},
    },
    base::{events, retry},
    driver::{Recovery, Step, Work},
    etcd::{Cluster, data, streams::timeline},
    fleet::{Catalog, Session},
};

/// After a restore or a recovery. `planned` has all but the ID, which only the new etcd knows.
pub(super) fn begin_timeline(planned: Timeline) -> Step {
    Step::new("begin-timeline", "record the new timeline", Recovery::Keep, async move |Work { session, .. }| {
        retry("etcd to accept the record", async || record_beginning(session, &planned).await).await
    })
}

/// The restored data may be from before a move, and the streamer starts before the new timeline is recorded.
pub(super) fn remember_left(planned: &Timeline) -> Option<Step> {
    let left = Some(planned.left.clone()).filter(|left| !left.is_empty())?;
    Some(Step::new(
        "remember-left",
        "note the repositories that the cluster has left",
        Recovery::Keep,
        async move |work| Left::remember(work.session.host(), &left),
    ))
}

async fn record_beginning(session: &Session, planned: &Timeline) -> Result<()> {
    let (id, store) = (timeline(session.quorate_cluster().await?.id), session.store().await?);
    let mut new = Timeline { id: id.clone(), ..planned.clone() };
    // A backup may have made one already.
    if let Some(known) = store.get::<Timeline>(&id).await? {
        new.inherit(&known);
    }
    // This host's cluster may have gone on streaming from the look at the repository until it was stopped.
    if let Some((stopped, revision)) = data_set_aside(session).filter(|(id, _)| new.replaces.contains_key(id)) {
        if new.follows.contains_key(&stopped) {
            new.follow(&Timeline::new(&stopped), revision);
        }
        new.also_replace(&Ends::from([(stopped, revision)]));
    }
    new.left = session.left_repositories(Some(&new))?;
    store.put(&id, &new).await
}

/// Its timeline's ID and its revision. It may be too damaged to tell.
fn data_set_aside(session: &Session) -> Option<(String, i64)> {
    let aside = data::last_aside(session.host(), &session.settings.etcd.data_dir).ok()??;
    session.timeline_of_data((&*aside).into()).ok().map(|(timeline, revision)| (timeline.id, revision))
}

/// What a new backup is to say of its timeline.
pub(super) enum ForBackup {
    /// Without a quorum, or without a record and the streams to make one from.
    Unknown,
    Same(Timeline),
    /// The cluster has gone back, so its stream is of the old timeline.
    New(Timeline),
}

/// Brings the record up to date with the repository, and makes `catalog` follow it.
pub(super) async fn timeline_for_backup(
    session: &Session,
    cluster: &Cluster,
    catalog: &mut Catalog,
) -> Result<ForBackup> {
    if !cluster.has_quorum() {
        return Ok(ForBackup::Unknown);
    }
    let (recorded, listed) = tokio::join!(session.recorded_timeline(cluster), catalog.list_streams());
    let (recorded, store) = (recorded?, session.etcd()?.store(cluster));
    let mut own = catalog.follow_living(cluster, recorded.clone());
    if listed.is_err() {
        return Ok(recorded.map_or(ForBackup::Unknown, ForBackup::Same));
    }
    if session.has_gone_back(cluster, catalog.stored_revision()).await? {
        events::warn("etcd has gone back to older data than the repository has, so a new timeline begins");
        own = session.leave_timeline(&store, cluster).await?;
        catalog.follow(own.clone());
        return Ok(ForBackup::New(own));
    }
    // Retention may remove the only other backups that say so.
    own.also_replace(&catalog.timelines.replaced());
    own.left = session.left_repositories(Some(&own))?;
    if recorded.as_ref() != Some(&own) && !cluster.has_alarm() {
        // If another command has changed the record meanwhile, the next backup goes on from that.
        store.replace(&timeline(cluster.id), recorded.as_ref(), &own).await?;
    }
    Ok(ForBackup::Same(own))
}
