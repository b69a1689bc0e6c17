//! `backup` and its subcommands.

mod defrag;
mod retain;
mod verify;

use anyhow::Result;

use crate::{
    backup::{Entry, Reason},
    base::{events, refuse_unless},
    driver::{Plan, Proposal, Report, Work, drive},
    etcd::Cluster,
    fleet::{self, Catalog, Session},
    node::{Agent, Command, Intent, Stage, Wanted},
    steps,
};

pub use verify::{Verified, verify};

pub async fn run(agent: &Agent) -> Result<Report> {
    drive(agent, Command::Backup, async |_| propose(agent).await).await
}

async fn propose(agent: &Agent) -> Result<Proposal> {
    if let Err(error) = Wanted::if_any(agent) {
        events::warn(format!("the config cannot be used, so the applied one names the repository: {error:#}"));
    }
    let work = Work::new(Session::on_control_plane(agent, "backup")?)?;
    work.repository().await?.ok_or_else(fleet::no_repository)?;
    let (session, local) = (&work.session, work.session.local()?);
    let elsewhere = "so its files may not fit the cluster's data; take backups on a member, or run `agent join` here";
    refuse_unless!(local.started || local.parked, "this host has no control plane, {elsewhere}");
    if let Some(
        intent @ (Intent::Bootstrap { .. }
        | Intent::Join
        | Intent::Restore { stage: Stage::Placing | Stage::Starting, .. }
        | Intent::Recover { stage: Stage::Placing | Stage::Starting }),
    ) = local.intent()
    {
        let is_proven = steps::is_control_plane_ready(session.host()).await;
        refuse_unless!(is_proven, "this host's config has not been seen to run; first {}", intent.remedy());
    }
    let quorum = session.quorum().await?;
    let answers = |cluster: &&Cluster| cluster.voters().any(|member| member.status.is_some());
    let cluster = quorum.cluster().filter(answers).map_or_else(|| quorum.held(), Ok)?.clone();
    refuse_unless!(session.own_member(&cluster).is_some(), "this host is no member of etcd, {elsewhere}");
    session.commit_to(&cluster);
    if !cluster.has_quorum() {
        events::warn("etcd has no quorum, so this backup is of one member and may lack the last writes");
    }
    let plan =
        Plan::new("backup").then([steps::take_backup(Reason::Regular)]).then(cluster.has_quorum().then(retain::retain));
    Ok(Proposal::unjournalled(plan, work).concluding(async move |work, result| {
        let mut report = result?;
        if cluster.is_out_of_space() {
            events::warn("etcd is over its quota and takes no writes; run `agent etcd defrag`");
        } else if let Err(error) = defrag::if_worthwhile(work, &cluster, &mut report).await {
            events::warn(format!("the backup is good, but defragmenting failed: {error:#}"));
        }
        let id = report.backup.clone().unwrap_or_default();
        Ok(report.saying(format!("Backup {id:.8} is stored."), ""))
    }))
}

pub async fn init(agent: &Agent) -> Result<Report> {
    let repository = fleet::repository(agent, Wanted::if_any(agent)?.as_deref()).await?;
    if agent.options.dry_run {
        let summary = format!("Dry run: {repository} would be created unless it exists.");
        return Ok(Report { dry_run: true, ..Report::idle("backup init", summary) });
    }
    let changed = repository.init().await?;
    let summary = format!("The repository {repository} {}.", if changed { "is created" } else { "exists already" });
    Ok(Report { changed, ..Report::idle("backup init", summary) })
}

pub async fn list(agent: &Agent, cluster: Option<&str>) -> Result<Vec<Entry>> {
    let catalog = Catalog::open(agent, Wanted::if_any(agent)?.as_deref(), cluster).await?;
    catalog.gap.into_iter().for_each(events::warn);
    Ok(catalog.entries)
}
