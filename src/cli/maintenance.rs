//! The arguments of `reboot` and `maintenance`, and the operations that they and `repair` are made of.

use std::{io::IsTerminal, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};

use super::show::{self, Shown};
use crate::{
    base::events,
    config::parse_duration,
    driver::Report,
    fleet::Session,
    node::{
        Agent,
        maintenance::{self, DUE, End},
        repairs::Remedy,
    },
    ops,
    remote::Selection,
};

#[derive(Args)]
pub struct Reboot {
    /// Only these entries of `nodes`, or `workers` or `control-planes`
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    limit: Vec<String>,
    /// Leave out these hosts
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    skip: Vec<String>,
    #[command(flatten)]
    work: Work,
    /// How long each host may take to come back
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = parse_duration)]
    timeout: Duration,
}

#[derive(Args)]
pub struct Work {
    /// Run this with sh as root, once the host is drained, as in 'apt-get update && apt-get -y upgrade'
    #[arg(long, value_name = "COMMAND", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    run: Option<String>,
    /// Reboot only if the distribution asks for it, after the command of --run
    #[arg(long)]
    if_required: bool,
    /// With fewer than three control-plane hosts: accept that the API is down meanwhile
    #[arg(long)]
    lose_quorum: bool,
}

#[derive(Subcommand)]
pub enum Maintenance {
    /// Drain this host and stop its control plane; no other member goes down until `end`
    #[command(after_help = "Example: agent maintenance begin --on cp2")]
    Begin {
        /// With fewer than three control-plane hosts: accept that the API is down meanwhile
        #[arg(long)]
        lose_quorum: bool,
    },
    /// Start this host, wait until it is healthy, and let pods onto it again
    #[command(after_help = "Example: agent maintenance end --on cp2")]
    End,
    /// Begin, and reboot this host; it ends the maintenance by itself once it is back
    #[command(after_help = "Example: agent maintenance reboot --if-required")]
    Reboot {
        #[command(flatten)]
        work: Work,
        #[arg(long, hide = true)]
        if_due: bool,
    },
    /// Say whether this host is in maintenance, and whether it needs a reboot
    #[command(after_help = "Example: agent maintenance status")]
    Status,
    #[command(hide = true)]
    HandOver,
}

impl Reboot {
    pub async fn run(self, agent: &Agent) -> Result<Report> {
        let request = ops::reboot::Request {
            selection: Selection { limit: self.limit, skip: self.skip },
            command: self.work.run,
            only_if_required: self.work.if_required,
            accepts_lost_quorum: self.work.lose_quorum,
            timeout: self.timeout,
            can_ask: std::io::stdin().is_terminal() && !agent.options.prints_json,
        };
        let report = ops::reboot::run(agent, &request).await?;
        if report.changed {
            ops::status::Fleet::require_healthy(agent, &request.selection).await.context(report.summary.clone())?;
        }
        Ok(report)
    }
}

impl Maintenance {
    /// `up` starts the host.
    pub async fn run(self, agent: &Agent, up: impl AsyncFn() -> Result<Report>) -> Result<Shown> {
        show::report(&match self {
            Self::Begin { lose_quorum } => ops::maintenance::begin(agent, lose_quorum).await?,
            Self::End => end(agent, &up).await?,
            Self::Reboot { work, if_due } => Box::pin(reboot(agent, &work, if_due, &up)).await?,
            Self::HandOver => ops::maintenance::hand_over(agent).await?,
            Self::Status => return status(agent).await,
        })
    }
}

async fn status(agent: &Agent) -> Result<Shown> {
    let own = ops::maintenance::readiness(agent).await?;
    let state = match own.end {
        None => "is in service",
        Some(End::ByCommand) => "is in maintenance until `agent maintenance end`",
        Some(End::AfterReboot) => "is in maintenance until it is back from its reboot",
    };
    let need = if own.is_reboot_required { "asks for a reboot" } else { "asks for no reboot" };
    Shown::new(&own, format!("{} {state}. Its distribution {need}.\n", own.node))
}

async fn end(agent: &Agent, up: &impl AsyncFn() -> Result<Report>) -> Result<Report> {
    ops::maintenance::await_host(agent).await?;
    if !ops::maintenance::has_begun(agent).await? {
        return Ok(Report::idle("maintenance", "This host is not in maintenance."));
    }
    let started = Box::pin(up()).await?;
    let mut ended = ops::maintenance::end(agent).await?;
    ended.steps.splice(..0, started.steps);
    Ok(ended)
}

async fn reboot(agent: &Agent, work: &Work, if_due: bool, up: &impl AsyncFn() -> Result<Report>) -> Result<Report> {
    let host = &agent.host;
    ops::maintenance::await_host(agent).await?;
    let is_rebooting = maintenance::Maintenance::load(host)?.is_some_and(|it| it.end == End::AfterReboot);
    if if_due && (is_rebooting || !host.exists(DUE)?) {
        return Ok(Report::idle("maintenance", "This host has had its turn."));
    }
    let is_wanted = async || anyhow::Ok(!work.if_required || maintenance::is_reboot_required(host).await?);
    let has_begun = maintenance::Maintenance::load(host)?.is_some();
    if work.run.is_none() && !has_begun && !is_wanted().await? {
        if !agent.options.dry_run {
            host.remove(DUE)?;
        }
        return Ok(Report::idle("maintenance", "This host needs no reboot."));
    }
    let begun = ops::maintenance::begin(agent, work.lose_quorum).await?;
    if agent.options.dry_run {
        return Ok(begun);
    }
    agent.note_change();
    if let Some(command) = &work.run
        && let Err(error) = ops::maintenance::run_owners_command(host, command).await
    {
        // The cluster needs its member, but a host that may be half patched gets no pods.
        if let Err(error) = Box::pin(up()).await {
            events::warn(format!("this host does not start: {error:#}"));
        }
        return Err(error.context(format!(
            "it stays drained until the command succeeds, or until `agent maintenance end` on {}",
            ops::maintenance::readiness(agent).await?.node
        )));
    }
    if !is_wanted().await? {
        let ended = end(agent, up).await?;
        return host
            .remove(DUE)
            .map(|()| Report { summary: format!("No reboot was required. {}", ended.summary), ..ended });
    }
    ops::maintenance::reboot(host).await?;
    let summary =
        "This host reboots now, and ends its maintenance when it is healthy; `agent status --wait` shows that.";
    Ok(Report { changed: true, summary: summary.into(), ..begun })
}

/// `start` starts a host that has all its data.
pub async fn repair(agent: &Agent, start: impl AsyncFn() -> Result<Report>) -> Result<Report> {
    let act = async |remedy| match remedy {
        Remedy::Start => Box::pin(start()).await,
        Remedy::Defragment => ops::defrag::run(agent).await,
        Remedy::ReplaceMember => Box::pin(replace_member(agent)).await,
    };
    ops::repair::run(agent, act).await
}

async fn replace_member(agent: &Agent) -> Result<Report> {
    let removed = ops::repair::remove_member(agent).await?;
    if agent.options.dry_run {
        return Ok(Report { summary: "Dry run: this host would then join again.".into(), ..removed });
    }
    let mut joined = Box::pin(ops::join::again(agent)).await?;
    joined.steps.splice(..0, removed.steps);
    // The last backup may have been read from the damaged member.
    if Session::open(agent)?.settings.backup.is_some()
        && let Err(error) = Box::pin(ops::backup::run(agent, Some("after a repair".into()))).await
    {
        events::warn(format!("the member is sound again, but the backup has failed: {error:#}"));
    }
    Ok(joined)
}
