//! `backup` and its subcommands.

mod catalog;
mod take;

use std::time::Instant;

use anyhow::{Context, Result};
pub use catalog::{Catalog, Shelf, age, shelf};
use jiff::Timestamp;
use serde::Serialize;
pub(super) use take::{retain, save_locally, take};

use super::{
    Agent, Report, defrag,
    session::Session,
    steps::{Step, Work},
};
use crate::{
    backup::{Choice, Entry, Reason, drill},
    engine::{Plan, events},
    etcd::records::{BackupRecord, LAST_DRILL},
};

/// It takes no host lock: it only reads the host, which may be mounted read-only.
pub async fn run(agent: &Agent) -> Result<Report> {
    let session = Session::on_control_plane(agent, "backup")?;
    let staging = agent.host.stage()?;
    let work = Work::new(&session, &staging, None);
    work.repository().await?.ok_or_else(catalog::no_repository)?;
    let cluster = session.quorate_cluster().await?;
    session.commit_to(&cluster);
    let plan = Plan::new("backup").then([Step::Backup(Reason::Regular)]).then([Step::Retain]);
    let mut report = work.run_unjournalled(&plan).await?;
    if cluster.is_out_of_space() {
        events::warn("etcd is over its quota and takes no writes; run `agent etcd defrag`");
    } else {
        match defrag::if_worthwhile(&work, &cluster).await {
            Ok(steps) => report.steps.extend(steps),
            Err(error) => events::warn(format!("the backup is good, but defragmenting failed: {error:#}")),
        }
    }
    let id = work.backups.borrow().first().map(|entry| entry.short_id().to_owned()).unwrap_or_default();
    Ok(report.saying(format!("Backup {id} is stored."), ""))
}

pub async fn init(agent: &Agent) -> Result<Report> {
    let repository = catalog::repository(agent, agent.config_if_any()?.as_ref()).await?;
    if agent.options.dry_run {
        let summary = format!("Dry run: {repository} would be created unless it exists.");
        return Ok(Report { dry_run: true, ..Report::idle("backup init", summary) });
    }
    let changed = repository.init().await?;
    let summary = format!("The repository {repository} {}.", if changed { "is created" } else { "exists already" });
    Ok(Report { changed, ..Report::idle("backup init", summary) })
}

pub async fn list(agent: &Agent, cluster: Option<&str>) -> Result<Vec<Entry>> {
    let catalog = Catalog::open(agent, agent.config_if_any()?.as_ref(), cluster).await?;
    catalog.gap.into_iter().for_each(events::warn);
    Ok(catalog.entries)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verified {
    pub id: String,
    pub time: Timestamp,
    #[serde(flatten)]
    pub drill: drill::Drill,
    pub seconds: f64,
}

pub async fn verify(agent: &Agent, cluster: Option<&str>, choice: Choice) -> Result<Verified> {
    let began = Instant::now();
    let catalog = Catalog::open(agent, agent.config_if_any()?.as_ref(), cluster).await?;
    let entry = catalog.choose(&choice)?.into_iter().next().context("there is no backup")?;
    let staging = agent.host.stage()?;
    let contents = catalog.repository.fetch(&entry, staging.path()).await?;
    let drill = drill::run(staging.path(), &contents, Timestamp::now()).await?;
    let seconds = began.elapsed().as_secs_f64();
    // For `status` and the metrics, where the drill runs beside the cluster that it is about.
    if let Ok(session) = Session::on_control_plane(agent, "backup verify")
        && session.settings.cluster_name == entry.cluster
        && !agent.options.dry_run
        && let Ok(store) = session.store().await
    {
        let record =
            BackupRecord { id: entry.id.clone(), time: Timestamp::now(), repository: catalog.repository.to_string() };
        store
            .put(LAST_DRILL, &record)
            .await
            .unwrap_or_else(|error| events::warn(format!("cannot record the drill: {error:#}")));
    }
    Ok(Verified { id: entry.id, time: entry.time, drill, seconds })
}
