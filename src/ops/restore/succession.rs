//! Taking the place of the cluster that the repository holds: only if that is dead, and with a record of it.

use std::time::Duration;

use anyhow::Result;

use super::{Request, decide::Resume, download::Download, observe::Observed};
use crate::{
    backup::{
        stream::Streams,
        timeline::{Cause, Origin, Timeline},
    },
    base::{Refusal, clock, events, refuse, within},
    etcd::streams::timeline,
    fleet::{Session, probes::PROBE},
    node::Agent,
};

/// Refuses if the repository shows that the cluster still lives. Returns the streams if they have grown all the same.
pub async fn require_loss(
    agent: &Agent,
    request: &Request,
    observed: &Observed,
    resume: &Resume,
) -> Result<Option<Streams>> {
    if request.take_over || matches!(resume, Resume::Finish(_)) {
        return Ok(None);
    }
    if let Some(error) = &observed.streams_error {
        events::warn(format!("cannot tell whether the cluster still lives: {error:#}"));
        return Ok(None);
    }
    let own = within(PROBE + Duration::from_secs(1), Box::pin(own_timeline(agent))).await.ok();
    let watched = observed.catalog.watch_for_life(own.as_deref()).await?;
    if let Some(moment) = watched.life {
        refuse!(Refusal::temporary(format!(
            "the cluster still lives: it is writing to the repository, and has just stored revision {}. To try a restore \
             beside it, pass --rehearse. To add this host to it, run `agent join`. To replace it, run `agent stop \
             --lose-quorum` on its hosts first, or pass --take-over if you cannot reach them",
            moment.revision
        )));
    }
    Ok(watched.streams)
}

/// Of the cluster that runs on this host. The restore stops that cluster itself.
async fn own_timeline(agent: &Agent) -> Result<String> {
    let session = Session::on_control_plane(agent, "restore")?;
    anyhow::ensure!(!session.is_own_member_down().await, "no member runs here");
    let cluster = session.quorate_cluster().await?;
    Ok(session.recorded_timeline(&cluster).await?.map_or_else(|| timeline(cluster.id), |own| own.id))
}

/// The timeline that begins with this restore, without its ID.
pub fn new_timeline(session: &Session, observed: &Observed, download: &Download) -> Timeline {
    let revision = download.moment.map(|moment| moment.revision).or(download.entry.revision).unwrap_or(0);
    let (host, parent) = (session.settings.node.name.clone(), download.entry.timeline.clone());
    let origin = Origin { cause: Cause::Restore, host, time: clock::now(), parent, revision };
    let mut new = observed.catalog.timelines.successor(origin);
    // After going back in time, `undelete` and `--at` still reach all that the cluster has been.
    if let Some(latest) = observed.catalog.followed_extent() {
        new.follow(&latest.timeline, latest.last.revision);
    }
    new
}
