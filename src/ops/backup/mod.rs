//! `backup` and its subcommands.

mod defrag;
mod mirror;
mod moving;
mod password;
mod pin;
mod replay;
mod retain;
mod settle;
mod verify;

use anyhow::{Result, bail};

use crate::{
    backup::{
        Entry, Reason, Repository,
        stream::{Window, windows::windows},
        timeline::Extent,
    },
    base::{Refusal, events, refuse_unless},
    driver::{Plan, Proposal, Report, Work, drive},
    etcd::Cluster,
    fleet::{self, Catalog, Session},
    node::{Agent, Command, Intent, Stage, Wanted, backup_settings},
    steps,
};

pub use mirror::{End, MirrorRequest, MirrorStatus};
pub use moving::move_repository;
pub use password::rotate_password;
pub use pin::set_pinned;
pub use settle::settle;
pub use verify::{Drilling, Verified, verify};

const ELSEWHERE: &str =
    "so its files may not fit the cluster's data; take backups on a member, or run `agent join` here";

fn require_member(session: &Session, cluster: &Cluster) -> Result<(), Refusal> {
    refuse_unless!(session.own_member(cluster).is_some(), "this host is not a member of etcd, {ELSEWHERE}");
    Ok(())
}

pub async fn run(agent: &Agent, label: Option<String>) -> Result<Report> {
    drive(agent, Command::Backup, async |_| propose(agent, label.clone()).await).await
}

async fn propose(agent: &Agent, label: Option<String>) -> Result<Proposal> {
    if let Err(error) = Wanted::if_any(agent) {
        events::warn(format!("the config cannot be used, so the applied one names the repository: {error:#}"));
    }
    let session = Session::on_control_plane(agent, "backup")?;
    let opened = Repository::open(session.host(), session.settings.backup.as_ref()).await;
    if let Err(error) = &opened {
        steps::note_failed_backup(&session, error).await;
    }
    opened?.ok_or_else(fleet::no_repository)?;
    let local = session.local()?;
    refuse_unless!(local.started || local.parked, "this host has no control plane, {ELSEWHERE}");
    if let Some(
        intent @ (Intent::Bootstrap { .. }
        | Intent::Join
        | Intent::Restore { stage: Stage::Placing | Stage::Starting, .. }
        | Intent::Recover { stage: Stage::Placing | Stage::Starting, .. }),
    ) = local.intent()
    {
        let is_proven = steps::is_control_plane_ready(&session).await;
        refuse_unless!(
            is_proven,
            "this host's control plane has not started with its config yet; first {}",
            intent.remedy()
        );
    }
    let quorum = session.quorum().await?;
    let answers = |cluster: &&Cluster| cluster.voters().any(|member| member.status.is_some());
    let cluster = quorum.cluster().filter(answers).map_or_else(|| quorum.held(), Ok)?.clone();
    require_member(&session, &cluster)?;
    session.commit_to(&cluster);
    if !cluster.has_quorum() {
        events::warn("etcd has no quorum, so this backup is of one member and may lack the last writes");
    }
    // Backups of corrupt data must not push the good ones out.
    let is_sound = cluster.has_quorum() && cluster.alarms().iter().all(|alarm| !alarm.is_corruption);
    let plan = Plan::new("backup")
        .then([steps::take_labelled_backup(Reason::Regular, label)])
        .then(is_sound.then(retain::retain));
    let work = Work::with_room(session, steps::room_for_backup(&cluster))?;
    Ok(Proposal::unjournalled(plan, work).concluding(async move |work, result| {
        if let Err(error) = &result {
            steps::note_failed_backup(&work.session, error).await;
        }
        let mut report = result?;
        if let Some(alarm) = fleet::refusals::alarm(&cluster) {
            events::warn(alarm.to_string());
        } else if let Err(error) = defrag::if_worthwhile(work, &cluster, &mut report).await {
            events::warn(format!("the backup is good, but defragmenting failed: {error:#}"));
        }
        let id = report.backup.clone().unwrap_or_default();
        if let Some(rivalry) = work.catalog.borrow().as_ref().and_then(steps::rivalry) {
            bail!("backup {id:.8} is stored, but {rivalry}");
        }
        Ok(report.saying(format!("Backup {id:.8} is stored."), ""))
    }))
}

pub async fn init(agent: &Agent) -> Result<Report> {
    let repository = fleet::repository(agent, Wanted::if_any(agent)?.as_deref()).await?;
    if agent.options.dry_run {
        let summary = format!("Dry run: {repository} would be created unless it exists.");
        return Ok(Report { dry_run: true, ..Report::idle("backup init", summary) });
    }
    // Without a cluster, hosts that overlap put the repository right afterwards.
    if let Ok(session) = Session::on_control_plane(agent, "backup init")
        && let Ok(cluster) = session.quorate_cluster().await
    {
        session.require_writable(&cluster, &repository).await?;
        session.lock(&cluster, "backup").await?;
        // The host may be read-only.
        _ = backup_settings::note_wanted(agent);
    }
    let created = repository.init().await;
    agent.unlock_cluster().await;
    let changed = created?;
    let summary = format!("The repository {repository} {}.", if changed { "is created" } else { "exists already" });
    Ok(Report { changed, ..Report::idle("backup init", summary) })
}

pub struct Listed {
    pub backups: Vec<Entry>,
    /// The backups can be listed also when the streams cannot.
    pub streamed: Result<Streamed>,
}

#[derive(Default)]
pub struct Streamed {
    pub windows: Vec<Window>,
    /// The latest first.
    pub timelines: Vec<Extent>,
}

pub async fn list(agent: &Agent, cluster: Option<&str>) -> Result<Listed> {
    let mut catalog = Catalog::open(agent, Wanted::if_any(agent)?.as_deref(), cluster).await?;
    catalog.gap.iter().for_each(events::warn);
    let streamed = catalog.list_streams().await.map(|()| Streamed {
        windows: windows(&catalog.entries, &catalog.streams.indexes),
        timelines: catalog.timelines.all.iter().rev().cloned().collect(),
    });
    if let Err(fork) = catalog.timelines.only_current() {
        events::warn(Refusal::from(fork).to_string());
    }
    Ok(Listed { backups: catalog.entries, streamed })
}
