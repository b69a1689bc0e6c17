//! `apply`: its arguments and its output, and what it runs on a host.

use std::{io::IsTerminal, num::NonZero, path::PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::{
    fleet::parse_secret,
    keys::{self, AfterLeak, Word},
    show::{self, Shown},
    time,
};
use crate::{
    backup::{Choice, stream::Goal},
    base::Usage,
    node::{Agent, risks::Risk},
    ops::{
        self,
        apply::{Choices, Mode, Outcome, Request},
        receive,
        restore::Selector,
    },
    remote::Selection,
    remote::questions::RestorePoint,
};

#[derive(Args)]
pub struct Apply {
    /// Change nothing, and exit 1 if anything differs from the config
    #[arg(long, conflicts_with_all = ["restore", "rotate", "leaked"])]
    check: bool,
    /// Only start the next upgrade's programs on a copy of the data, and report what would break
    #[arg(long, conflicts_with_all = ["check", "restore", "rotate", "leaked", "prune"])]
    rehearse: bool,
    /// Go on although a check before a new minor finds this
    #[arg(long, value_name = "RISK", value_delimiter = ',')]
    pub accept: Vec<Risk>,
    /// Only these entries of `nodes`, or `workers` or `control-planes`
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    limit: Vec<String>,
    /// Leave out these hosts
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    skip: Vec<String>,
    /// Take programs, images and charts from this file of `agent bundle`, and download nothing
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Write an admin's kubeconfig
    #[arg(long, value_name = "FILE")]
    kubeconfig_out: Option<PathBuf>,
    /// Give the hosts FILE as PATH: backup.passwordFile, backup.environmentFile or a registry's loginFile
    #[arg(long, value_name = "PATH=FILE", value_parser = parse_secret)]
    secret: Vec<(String, PathBuf)>,
    /// Drain and remove the Nodes that are not in the config
    #[arg(long)]
    prune: bool,
    /// Restore a lost cluster from its repository; with --at or --snapshot, roll a running one back
    #[arg(long, conflicts_with = "prune")]
    restore: bool,
    /// With --restore: that moment, as in 2026-03-01T12:00:00Z, 13:00:30 or '10m ago'
    #[arg(long, value_name = "TIME", requires = "restore", group = "moment")]
    at: Option<String>,
    /// With --restore: that backup, by its ID or the start of it
    #[arg(long, value_name = "ID", requires = "restore", group = "moment")]
    snapshot: Option<String>,
    /// With --restore: leave these as they are, as in namespace/shop or shop/job/migrate
    #[arg(long, value_name = "SELECTOR", value_delimiter = ',', requires = "moment")]
    keep: Vec<Selector>,
    /// Afterwards run `agent rotate` with these words, as in all, finish or ca,encryption
    #[arg(long, value_name = "WHAT", value_delimiter = ',', hide_possible_values = true)]
    rotate: Vec<Word>,
    #[command(flatten)]
    leak: AfterLeak,
    /// With --rotate or --leaked: do not wait for what still depends on a key, and list what breaks
    #[arg(long)]
    now: bool,
    /// How many workers are drained and upgraded at a time [default: a tenth, and at least 1]
    #[arg(long, value_name = "COUNT")]
    workers_at_once: Option<NonZero<usize>>,
}

/// What `apply` runs on a host.
#[derive(Subcommand)]
pub enum Remote {
    Receive,
    Settle,
    Silence,
    Inspect,
    Review,
    Rehearse,
    TryRepository,
    PreviewRestore {
        point: String,
        #[arg(long)]
        keep: Vec<Selector>,
    },
    UpgradeRuntime,
    CheckWorkloads {
        names: Vec<String>,
    },
    Drain {
        name: String,
    },
    DeleteNode {
        name: String,
    },
}

impl Apply {
    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        let mode = match (self.check, agent.options.dry_run) {
            (true, _) => Mode::Check,
            (false, true) => Mode::DryRun,
            (false, false) if self.rehearse => Mode::Rehearse,
            (false, false) => Mode::Apply,
        };
        let (restore, rotation) = (self.restore_point(agent)?, self.rotation(agent)?);
        let request = Request {
            mode,
            rotation,
            keep: self.keep.iter().map(|selector| format!("--keep={selector}")).collect(),
            bundle: self.bundle,
            kubeconfig: self.kubeconfig_out,
            secrets: self.secret,
            selection: Selection { limit: self.limit, skip: self.skip },
            choices: Choices {
                prunes: self.prune,
                workers_at_once: self.workers_at_once.map(Into::into),
                restore,
                is_repeat: false,
            },
            can_ask: std::io::stdin().is_terminal() && !agent.options.prints_json,
        };
        show_outcome(&ops::apply::run(agent, &request).await?)
    }

    /// A time such as '10m ago' is read once, and in this machine's zone.
    fn restore_point(&self, agent: &Agent) -> Result<Option<RestorePoint>> {
        let at = self.at.as_ref().map(|at| time::read(&agent.host, "--at", at)).transpose()?;
        let named = at.map(RestorePoint::At).or(self.snapshot.clone().map(RestorePoint::Snapshot));
        Ok(self.restore.then(|| named.unwrap_or_default()))
    }

    fn rotation(&self, agent: &Agent) -> Result<Vec<String>> {
        keys::request(&self.rotate, None, self.now)?;
        let mut words = match self.leak.request(agent, &self.rotate, None, self.now)? {
            Some(leak) => keys::arguments_of(&leak),
            None => self.rotate.iter().map(|word| word.text()).collect(),
        };
        ensure!(!self.now || !words.is_empty(), Usage("--now is for --rotate and --leaked".into()));
        words.extend(self.now.then(|| "--now".into()));
        Ok(words)
    }
}

/// A real run has shown its plan before it began.
fn show_outcome(outcome: &Outcome) -> Result<Shown> {
    let Outcome { report, diffs, problems, .. } = outcome;
    let mut text = String::new();
    if report.dry_run {
        text.extend(diffs.iter().map(ToString::to_string));
        text.extend(report.steps.iter().zip(1..).map(|(step, number)| format!("{number:>2}. {}\n", step.description)));
    }
    text += &report.summary;
    text.extend(problems.iter().map(|problem| format!("\n{problem}")));
    Ok(Shown::new(outcome, text)?.failing_if(!problems.is_empty()))
}

impl Remote {
    pub fn is_logged(&self) -> bool {
        matches!(self, Self::Receive | Self::UpgradeRuntime | Self::Drain { .. } | Self::DeleteNode { .. })
    }

    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        let answer = |json: Value| Shown::new(&json, json.to_string());
        let report = match self {
            Self::Inspect => return answer(json!(receive::inspect(agent).await?)),
            Self::Review => {
                let preview =
                    async |config: &_, delivery| Box::pin(ops::upgrade::preview(agent, config, delivery)).await;
                return answer(json!(Box::pin(receive::review(agent, preview)).await?));
            }
            Self::Rehearse => {
                let rehearsed = Box::pin(ops::upgrade::rehearse(agent)).await?.1;
                return answer(json!(rehearsed.as_ref().map(ops::upgrade::Rehearsed::verdict)));
            }
            Self::TryRepository => return answer(json!(receive::try_repository(agent).await?)),
            Self::PreviewRestore { point, keep } => {
                Box::pin(ops::restore::run(agent, restore_preview(&point, keep)?)).await
            }
            Self::Receive => receive::parcel(agent).await,
            Self::Settle => receive::settle(agent).await,
            Self::Silence => receive::silence(agent).await,
            Self::UpgradeRuntime => ops::runtime::upgrade(agent).await,
            Self::CheckWorkloads { names } => receive::check_workloads(agent, &names).await,
            Self::Drain { name } => receive::drain(agent, &name).await,
            Self::DeleteNode { name } => receive::delete_node(agent, &name).await,
        };
        show::report(&report?)
    }
}

fn restore_preview(point: &str, keep: Vec<Selector>) -> Result<ops::restore::Request> {
    let (choice, goal) = match serde_json::from_str(point)? {
        RestorePoint::Latest => (Choice::Newest, Some(Goal::Latest)),
        RestorePoint::At(time) => (Choice::Newest, Some(Goal::Time(time))),
        RestorePoint::Snapshot(id) => (Choice::Id(id), None),
    };
    Ok(ops::restore::Request {
        choice,
        goal,
        keep: keep.into_iter().map(|selector| selector.within(None)).collect(),
        replace: true,
        take_over: true,
        others_will_stop: true,
        ..Default::default()
    })
}
