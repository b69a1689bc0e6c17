//! `backup settle`: make this cluster's timeline the one that counts in the repository.

use anyhow::{Result, bail};

use crate::{
    backup::{
        Reason, Repository,
        timeline::{Timeline, Timelines},
    },
    base::{Refusal, refuse},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    etcd::streams::timeline,
    fleet::{self, Catalog, Session, refusals},
    node::{Agent, Command},
    steps,
};

const QUESTION: &str =
    "A restore will take this cluster's timeline from now on. The other backups stay for a while, as superseded ones.";

pub async fn settle(agent: &Agent) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| propose(agent).await).await
}

async fn propose(agent: &Agent) -> Result<Proposal> {
    let session = Session::on_control_plane(agent, "backup settle")?;
    let cluster = session.held_cluster().await?;
    super::require_member(&session, &cluster)?;
    refusals::alarm(&cluster).map_or(Ok(()), Err)?;
    let repository = Repository::open(session.host(), session.settings.backup.as_ref()).await?;
    let mut catalog =
        Catalog::of_cluster(repository.ok_or_else(fleet::no_repository)?, &session.settings.cluster_name).await?;
    catalog.list_streams().await?;
    let mut own = catalog.follow_living(&cluster, session.recorded_timeline(&cluster).await?);
    let revision = session.quorate_cluster().await?.revision();
    if given_up(&catalog.timelines, &own, revision).is_empty() {
        return Ok(Proposal::idle("backup settle", format!("This cluster's timeline, {}, counts already.", own.id)));
    }
    let watched = catalog.watch_for_life(Some(&own.id)).await?;
    if let Some(moment) = watched.life {
        refuse!(Refusal::temporary(format!(
            "another cluster of this name is still writing to the repository, and has just stored revision {}; run \
             `agent stop --lose-quorum` on its hosts first, or switch them off",
            moment.revision
        )));
    }
    watched.streams.into_iter().for_each(|streams| catalog.set_streams(streams));
    let details = format!("this gives up {}", given_up(&catalog.timelines, &own, revision).join(" and "));
    own.also_replace(&catalog.timelines.ends());

    let done = format!("This cluster's timeline, {}, is now the one that a restore takes.", own.id);
    let plan = Plan::new("backup settle").then([record(own)]).then([steps::take_backup(Reason::Regular)]);
    let work = Work::with_room(session, steps::room_for_backup(&cluster))?;
    let change = Proposal::unjournalled(plan, work).asking(Some(QUESTION.into()), Some(details));
    Ok(change.concluding(async move |work, result| {
        let report = result?;
        if let Some(rivalry) = work.catalog.borrow().as_ref().and_then(steps::rivalry) {
            bail!(
                "the other timeline has been written to meanwhile, so {rivalry} again, once the other one is stopped"
            );
        }
        Ok(report.saying(done, ""))
    }))
}

/// All that keeps a blank host from restoring `own`, whose cluster is at that revision.
fn given_up(timelines: &Timelines, own: &Timeline, revision: i64) -> Vec<String> {
    let foreign = timelines.streams_without_base(own, revision);
    let foreign = foreign.map(|(id, last)| format!("stream {id}, which has no base (last seen at {:.0})", last.time));
    timelines.rivals(own).map(ToString::to_string).chain(foreign).collect()
}

/// The backup that follows carries it into the repository.
fn record(own: Timeline) -> Step {
    Step::new("record", "record that this timeline replaces the others", Recovery::Harmless, async move |work| {
        let cluster = work.session.quorate_cluster().await?;
        work.session.store().await?.put(&timeline(cluster.id), &own).await
    })
}
