//! `backup mirror`, on a machine that is no part of the cluster. It reads no config.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    backup::{
        Repository, catalog,
        mirror::{Alarm, Ledger, Mirror},
    },
    base::{Usage, clock, events},
    config::{self, Password},
    driver::Report,
    host::{
        Host,
        process::{self, Run},
    },
};

const OPERATION: &str = "backup mirror";
const DRILL_LIMIT: Duration = Duration::from_hours(3);
const REMEDY: &str = "the mirror copies and removes nothing until you clear the alarm. The mirror can be restored from; if the change was \
     yours, run this once with --accept";

/// One of the two repositories. Its paths are as this process sees them.
pub struct End {
    pub location: Option<String>,
    pub environment_file: Option<PathBuf>,
}

pub struct MirrorRequest {
    pub from: End,
    pub to: End,
    pub password_file: Option<PathBuf>,
    pub keep: Duration,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MirrorStatus {
    pub problems: Vec<String>,
    pub alarm: Option<Alarm>,
    pub last_backup: Option<Timestamp>,
    pub last_drill: Option<Timestamp>,
    /// By the cluster's name.
    pub streams: BTreeMap<String, StreamStatus>,
}

#[derive(Serialize)]
pub struct StreamStatus {
    pub revision: i64,
    pub grew: Timestamp,
}

impl From<Ledger> for MirrorStatus {
    fn from(ledger: Ledger) -> Self {
        let followed =
            ledger.streams.iter().filter_map(|(cluster, streams)| Some((cluster.clone(), streams.followed()?.1)));
        Self {
            problems: ledger.problems(clock::now()),
            streams: followed
                .map(|(cluster, it)| (cluster, StreamStatus { revision: it.revision, grew: it.grew }))
                .collect(),
            alarm: ledger.alarm,
            last_backup: ledger.last_backup,
            last_drill: ledger.last_drill,
        }
    }
}

impl MirrorRequest {
    async fn open(&self, end: &End) -> Result<Repository> {
        let mut repository = end.location.clone().unwrap_or_default();
        if repository.starts_with('.') || !(repository.is_empty() || repository.contains(':')) {
            repository = std::path::absolute(repository)?.display().to_string();
        }
        let (password, environment_file) =
            (self.password_file.clone().map(Password::File), end.environment_file.clone());
        let settings = config::Backup { repository, password, environment_file, ..Default::default() };
        let opened = Repository::open_blind(&Host::open("/".as_ref())?, &settings).await?;
        Ok(opened.ok_or(Usage("no repository to copy is named; pass --from, or set RESTIC_REPOSITORY".into()))?)
    }

    async fn start(&self) -> Result<(Repository, Mirror)> {
        let (source, target) = (self.open(&self.from).await?, self.open(&self.to).await?);
        let mirror = Mirror::open(&source, target).await?;
        Ok((source, mirror))
    }

    pub async fn serve(&self) -> Result<std::convert::Infallible> {
        let (source, mirror) = self.start().await?;
        events::note(format!("copying {source} to {}", mirror.target));
        let drill = async || drill(&mirror.target).await;
        mirror.serve(&source, self.keep, mirror.target.has_password().then_some(&drill)).await.map_err(with_remedy)
    }

    pub async fn once(&self) -> Result<MirrorStatus> {
        let (source, mirror) = self.start().await?;
        let drill = async || drill(&mirror.target).await;
        mirror
            .run_once(&source, self.keep, mirror.target.has_password().then_some(&drill))
            .await
            .map_err(with_remedy)?;
        Ok(mirror.ledger().into())
    }

    pub async fn status(&self) -> Result<MirrorStatus> {
        Ok(Mirror::read(&self.open(&self.to).await?).await?.into())
    }

    pub async fn accept(&self) -> Result<Report> {
        Ok(match Mirror::accept(&self.open(&self.to).await?).await? {
            Some(alarm) => changed(format!("The mirror goes on when it is started, although {}.", alarm.problem)),
            None => Report::idle(OPERATION, "The mirror has no alarm."),
        })
    }

    pub async fn rewind(&self, time: Timestamp) -> Result<Report> {
        let count = Mirror::rewind(&self.open(&self.to).await?, time).await?;
        Ok(changed(format!(
            "The mirror has the backups that it had at {time:.0}, and {count} later snapshots are set aside. Its stream may \
             go further, so choose the moment with `agent restore --at`."
        )))
    }
}

fn changed(summary: String) -> Report {
    Report { changed: true, ..Report::idle(OPERATION, summary) }
}

fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    match error.downcast::<Alarm>() {
        Ok(alarm) => anyhow::anyhow!("{alarm}; {REMEDY}"),
        Err(error) => error,
    }
}

/// In a process of its own, since a replay takes much memory. An empty root keeps this machine's config out of it.
async fn drill(mirror: &Repository) -> Result<()> {
    let clusters = catalog::clusters(&mirror.list().await?.entries);
    ensure!(!clusters.is_empty(), "the mirror has no backup");
    for cluster in clusters {
        let root = tempfile::tempdir().context("cannot create a folder for the drill")?;
        let mut command = process::command("/proc/self/exe")?;
        command.envs(mirror.environment()).args(["backup", "verify", &format!("--cluster={cluster}"), "--host-root"]);
        if let Err(error) = command.arg(root.path()).run(DRILL_LIMIT).await {
            anyhow::bail!("{cluster}: {}", format!("{error:#}").lines().last().unwrap_or_default().trim());
        }
    }
    Ok(())
}
