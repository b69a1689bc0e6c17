//! `rotate`: replace the cluster's shared keys while it serves. See docs/rotation.md.

mod advance;
mod begin;
mod cluster;
mod dependents;
mod encryption;
mod handover;
mod host;
mod issuer;
mod leak;
mod manifests;
mod node;
mod objects;
mod proof;
mod repository;
mod review;

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use self::advance::Goal;
pub use self::{
    begin::Begin,
    dependents::status,
    encryption::turn_on_encryption,
    leak::{Leak, after_leak},
};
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
    health::OldCredentials,
    node::{Admission, Agent, Command, journal::Outcome},
    pki::Phase,
    steps,
};

/// Another host that follows by itself does something within this time.
const QUIET: Duration = Duration::from_secs(30);
const QUEUE: Duration = Duration::from_secs(3600);

/// With `now`, it goes on although that breaks what still depends on a key.
pub enum Request {
    Begin { begin: Begin, now: bool },
    Continue { now: bool },
    Finish { now: bool },
    Abort { now: bool },
}

/// With `waits`, it stays until the other hosts and the nodes have followed, or have stopped doing so.
pub async fn run(agent: &Agent, request: Request, waits: bool) -> Result<Report> {
    let mut run = Run::new(agent, waits);
    run.claim_host().await?;
    if open(agent)?.settings.node.role == Role::Worker {
        run.follow().await?;
        return run.concluded(None).await;
    }
    match &request {
        Request::Begin { begin, now } => {
            run.begin(begin).await?;
            run.follow().await?;
            run.advance(Goal::Switch { now: *now }).await?;
        }
        Request::Continue { now } => {
            run.follow().await?;
            run.advance(Goal::Switch { now: *now }).await?;
        }
        Request::Finish { now } => {
            // What is still to do here may be all that is missing.
            run.follow_here().await?;
            run.advance(Goal::Finish { now: *now }).await?;
        }
        Request::Abort { now } => {
            // No host needs the new keys to go back from *trust*, and they may be lost.
            if phase(&open(agent)?).await? != Some(Phase::Trust) {
                run.advance(Goal::Revert).await?;
            }
            run.advance(Goal::Withdraw { now: *now }).await?;
        }
    }
    if matches!(request, Request::Finish { .. } | Request::Abort { .. }) && waits && !agent.options.dry_run {
        proof::require_dead(&open(agent)?).await?;
        return run.concluded(Some(&OldCredentials::default())).await;
    }
    run.concluded(None).await
}

async fn phase(session: &Session) -> Result<Option<Phase>> {
    Ok(Progress::read(session, &session.held_cluster().await?).await?.map(|it| it.rotation.phase))
}

/// For `up` and its like: does what a rotation has left for this host, and waits for nobody.
pub async fn catch_up(agent: &Agent) -> Result<Report> {
    let mut run = Run::new(agent, false);
    let is_due = async { rotation::is_due(&open(agent)?).await };
    if !agent.options.dry_run && is_due.await.unwrap_or(false) {
        match run.follow_here().await {
            Err(error) if error.is::<Refusal>() => events::warn(format!("key rotation failed on this host: {error:#}")),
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

impl<'a> Run<'a> {
    fn new(agent: &'a Agent, waits: bool) -> Self {
        Self { agent, waits, report: Report { dry_run: agent.options.dry_run, ..Report::idle(OPERATION, "") } }
    }

    /// `checked` is what a check of the old credentials has found, if there was one.
    async fn concluded(self, checked: Option<&OldCredentials>) -> Result<Report> {
        let session = open(self.agent)?;
        let summary = match self.is_planned() {
            true => "Dry run: nothing was changed. The other hosts and the later phases would follow.".into(),
            false if session.settings.node.role == Role::Worker => {
                "This worker has the keys that the cluster has published.".into()
            }
            false if checked.is_some() => {
                dependents::summary(&session, checked).await? + &dependents::aftermath(&session).await?
            }
            false => dependents::summary(&session, None).await?,
        };
        Ok(Report { summary, ..self.report })
    }

    async fn begin(&mut self, request: &Begin) -> Result<()> {
        let agent = self.agent;
        self.drive(async |_| begin::propose(agent, request).await).await.map(drop)
    }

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
        if !matches!(goal, Goal::Switch { .. }) {
            self.drive(async |_| advance::propose(agent, goal).await).await?;
            return self.follow().await;
        }
        // A switch may first have to note what the issuer has published.
        while self.drive(async |_| advance::propose(agent, goal).await).await? {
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
        Some((Part::Handover, progress, own)) => handover::propose_sealing(session, quorum.held()?, &own, &progress),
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
