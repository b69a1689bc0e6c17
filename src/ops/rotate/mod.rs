//! `rotate`: replace the cluster's shared keys while it serves. See docs/rotation.md.

mod advance;
mod begin;
mod cluster;
mod dependents;
mod host;
mod manifests;
mod node;
mod objects;
mod proof;

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep};

use self::advance::Goal;
pub use self::dependents::status;
use crate::{
    base::{
        Refusal,
        events::{self, Event},
        refuse_unless, wait_for,
    },
    config::{Role, paths},
    driver::{Plan, Proposal, Report, Work, drive},
    fleet::{
        Diagnosis, Session, refusals,
        rotation::{self, OPERATION, Part, Progress},
    },
    node::{Admission, Agent, Command, journal::Outcome},
    pki::Key,
    steps,
};

/// Another host that follows by itself does something within this time.
const QUIET: Duration = Duration::from_secs(30);
const QUEUE: Duration = Duration::from_secs(3600);

pub enum Request {
    /// `from` is a folder with the operator's own CAs.
    Begin {
        keys: BTreeSet<Key>,
        is_all: bool,
        from: Option<PathBuf>,
    },
    Continue,
    Finish {
        now: bool,
    },
    Abort {
        now: bool,
    },
}

/// With `waits`, it stays until the other hosts and the nodes have followed, or have stopped doing so.
pub async fn run(agent: &Agent, request: Request, waits: bool) -> Result<Report> {
    let mut run =
        Run { agent, waits, report: Report { dry_run: agent.options.dry_run, ..Report::idle(OPERATION, "") } };
    run.claim_host().await?;
    let is_worker = open(agent)?.settings.node.role == Role::Worker;
    match request {
        _ if is_worker => run.follow().await?,
        Request::Begin { keys, is_all, from } => {
            run.drive(async |_| begin::propose(agent, &keys, is_all, from.as_deref()).await).await?;
            run.follow().await?;
            run.advance(Goal::Switch).await?;
        }
        Request::Continue => {
            run.follow().await?;
            run.advance(Goal::Switch).await?;
        }
        Request::Finish { now } => {
            // What is still to do here may be all that is missing.
            run.follow_here().await?;
            run.advance(Goal::Finish { now }).await?;
        }
        Request::Abort { now } => {
            run.advance(Goal::Revert).await?;
            run.advance(Goal::Withdraw { now }).await?;
        }
    }
    let summary = match run.is_planned() {
        true => "Dry run: nothing was changed. The other hosts and the later phases would follow.".into(),
        false if is_worker => "This worker has the keys that the cluster has published.".into(),
        false => dependents::summary(&open(agent)?).await?,
    };
    Ok(Report { summary, ..run.report })
}

/// For `up` and its like: does what a rotation has left for this host, and waits for nobody.
pub async fn catch_up(agent: &Agent) -> Result<Report> {
    let mut run = Run { agent, waits: false, report: Report::idle(OPERATION, "") };
    let is_due = async { rotation::is_due(&open(agent)?).await };
    if !agent.options.dry_run && is_due.await.unwrap_or(false) {
        match run.follow_here().await {
            Err(error) if error.is::<Refusal>() => {
                events::warn(format!("this host has not followed the rotation: {error:#}"))
            }
            other => other?,
        }
    }
    Ok(run.report)
}

/// A worker that has joined by ticket has no config.
fn open(agent: &Agent) -> Result<Session> {
    let session = Diagnosis::find(agent)?.session;
    refuse_unless!(agent.host.exists(paths::KUBELET_CONF)?, refusals::not_installed());
    if session.settings.node.role == Role::Worker { Ok(session) } else { Session::on_control_plane(agent, OPERATION) }
}

struct Run<'a> {
    agent: &'a Agent,
    waits: bool,
    /// Of all that has been done so far.
    report: Report,
}

impl Run<'_> {
    /// A dry run can show only the next plan, since each one follows from what the last has done.
    fn is_planned(&self) -> bool {
        self.agent.options.dry_run && !self.report.steps.is_empty()
    }

    /// The host's service may be doing this host's part.
    async fn claim_host(&self) -> Result<()> {
        match self.agent.claim_host() {
            Err(error) if error.is::<Refusal>() && self.waits => {
                wait_for("the other agent on this host", QUEUE, async || self.agent.claim_host()).await
            }
            claimed => claimed,
        }
    }

    /// Returns whether it had anything to do.
    async fn drive(&mut self, propose: impl AsyncFn(Admission) -> Result<Proposal>) -> Result<bool> {
        if self.is_planned() {
            return Ok(false);
        }
        let report = Box::pin(drive(self.agent, Command::Other(OPERATION), propose)).await?;
        self.report.changed |= report.changed;
        self.report.backup = report.backup.or(self.report.backup.take());
        self.report.steps.extend(report.steps);
        Ok(report.changed)
    }

    async fn advance(&mut self, goal: Goal) -> Result<()> {
        let agent = self.agent;
        if self.drive(async |_| advance::propose(agent, goal).await).await? || goal != Goal::Switch {
            self.follow().await?;
        }
        Ok(())
    }

    async fn follow_here(&mut self) -> Result<()> {
        let agent = self.agent;
        while self.drive(async |admission| propose_next(agent, admission).await).await? {}
        Ok(())
    }

    async fn follow(&mut self) -> Result<()> {
        let (mut quiet_since, mut said) = (Instant::now(), String::new());
        loop {
            let steps = self.report.steps.len();
            let refusal = match self.follow_here().await {
                // The host before this one may not be seen as ready yet.
                Err(error) if self.waits && error.downcast_ref::<Refusal>().is_some_and(|it| it.is_temporary) => {
                    Some(error)
                }
                other => other.map(|()| None)?,
            };
            if !self.waits || self.agent.options.dry_run {
                return Ok(());
            }
            let (session, looked) = (open(self.agent)?, Instant::now());
            let (awaited, is_at_work) = match dependents::awaited(&session).await {
                Ok(None) if refusal.is_none() => return Ok(()),
                Ok(awaited) => awaited.unwrap_or_default(),
                // A cluster of two pauses while the other host restarts.
                Err(error) => (format!("{error:#}"), false),
            };
            if is_at_work || awaited != said || steps != self.report.steps.len() {
                quiet_since = Instant::now();
            } else if quiet_since.elapsed() > QUIET {
                return refusal.map_or(Ok(()), Err);
            }
            if awaited != said {
                events::emit(Event::Waiting { what: "the rotation".into(), seen: awaited.clone() });
                said = awaited;
            }
            sleep((looked.elapsed() * 3).clamp(Duration::from_millis(500), Duration::from_secs(5))).await;
        }
    }
}

/// This host's part of the phase, or else the cluster's, or else that of this host's kubelet.
async fn propose_next(agent: &Agent, admission: Admission) -> Result<Proposal> {
    let (session, resumes) = (open(agent)?, admission == Admission::Resume);
    if session.settings.node.role == Role::Worker {
        return node::propose(session).await;
    }
    let local = session.local()?;
    refuse_unless!(
        local.started && !local.parked,
        "this host's control plane is stopped; start it with `agent up` first"
    );
    let part_in = async |cluster| {
        let (progress, own) = (Progress::read(&session, &cluster).await?, session.own_member(&cluster).cloned());
        anyhow::Ok(
            progress.zip(own).and_then(|(progress, own)| Some((progress.part_for(&cluster, &own)?, progress, own))),
        )
    };
    let mut quorum = session.quorum().await?;
    if resumes && quorum.held().is_err() {
        return host::propose_repair(session, &quorum);
    }
    let mut due = part_in(quorum.held()?.clone()).await?;
    if due.is_some() {
        quorum = session.lock_if_held(OPERATION).await?;
        due = part_in(quorum.held()?.clone()).await?;
    }
    match due {
        Some((Part::Host, progress, own)) => host::propose(session, quorum.held()?, &own, progress, resumes).await,
        _ if resumes => {
            let plan = Plan::new(OPERATION).then([steps::close_journal(Outcome::Done)]);
            Ok(Proposal::unjournalled(plan, Work::new(session)?).saying("", ""))
        }
        Some((Part::Cluster, progress, _)) => cluster::propose(session, quorum.held()?, progress).await,
        None => {
            agent.unlock_cluster().await;
            node::propose(session).await
        }
    }
}
