//! From a command to its report.

use std::time::Duration;

use anyhow::{Context, Result};
use tracing::Instrument;

use super::{
    Consent, Plan, Proposal, Report,
    proposal::{Change, Record},
    runner::{self, Recorder},
};
use crate::{
    base::{Refusal, clock, events, first_line, signals, within},
    config::sha256,
    fleet::Session,
    host::Host,
    node::{Admission, Agent, Command, Lifecycle, admit, journal::Journal},
};

/// `propose` observes and plans. It takes the cluster lock first if it needs it, and it changes nothing. After a question
/// it is called again, since the answer may have taken hours.
pub async fn drive(
    agent: &Agent,
    command: Command,
    propose: impl AsyncFn(Admission) -> Result<Proposal>,
) -> Result<Report> {
    let driving = async {
        if !agent.options.dry_run {
            // The host may be read-only.
            let _ = agent.host.adjust_reserve();
        }
        if command != Command::Backup {
            agent.claim_host()?;
        }
        let admission = admit(&Lifecycle::read(&agent.host)?, command)?;
        let mut consent = Consent::default();
        loop {
            let change = match Box::pin(propose(admission)).await? {
                Proposal::Idle(report) => return Ok(*report),
                Proposal::Change(change) => change,
            };
            let terms = change.terms();
            if !consent.covers(&terms) {
                change.details.iter().for_each(events::warn);
                if let Some(question) = change.question.clone().filter(|_| !agent.options.yes && !agent.options.dry_run)
                {
                    drop(change);
                    consent.ask(agent, &question, terms).await?;
                    continue;
                }
            }
            return Box::pin(execute(*change, command, admission)).await;
        }
    };
    let result = driving.instrument(tracing::info_span!("operation", ?command)).await;
    agent.unlock_cluster().await;
    result
}

async fn execute(
    Change { plan, mut work, record, conclusion, .. }: Change,
    command: Command,
    admission: Admission,
) -> Result<Report> {
    work.began = clock::now();
    let report = Report::of(&plan, work.session.agent.options.dry_run);
    let mut result = Ok(());
    if report.changed {
        let record = record.filter(|_| admission != Admission::Beside);
        let recorder =
            record.map(|record| recorder(work.session.host(), &plan, record, command, admission)).transpose()?;
        signals::ignore_hangup();
        result = runner::run(&plan, &work, recorder).await;
        let _ = work.session.host().adjust_reserve();
        announce(&work.session, plan.operation, result.as_ref().err()).await;
    }
    let backup = work.backup.take();
    conclusion(&work, result.map(|()| Report { backup, ..report })).await
}

/// A rerun continues the journal, so that a second kill forgets nothing.
fn recorder(host: &Host, plan: &Plan, record: Record, command: Command, admission: Admission) -> Result<Recorder> {
    let (resumes, config) = (admission == Admission::Resume, record.config);
    let intent = record.intent.or(command.intent()).context("this operation has not said what it intends")?;
    let earlier = if resumes { Journal::load(host)? } else { None };
    let continued = earlier.and_then(|mut journal| {
        journal.intent = intent.clone().continuing(&journal.intent)?;
        Some(journal)
    });
    let mut journal = continued.unwrap_or_else(|| Journal::new(plan.operation, intent));
    journal.config = config.as_deref().map(sha256);
    Ok(Recorder { journal, config, is_new_operation: !resumes, is_on_disk: false })
}

/// As an Event on the Node, if an API server answers.
async fn announce(session: &Session, operation: &str, error: Option<&anyhow::Error>) {
    let (reason, message) = match error {
        None => ("OperationDone", format!("agent {operation} is done")),
        Some(error) if error.is::<Refusal>() && !session.agent.has_changed() => {
            ("OperationRefused", format!("agent {operation} was refused: {}", first_line(error)))
        }
        Some(error) => ("OperationFailed", format!("agent {operation} failed: {}", first_line(error))),
    };
    let node = &session.settings.node.name;
    let tell = async { session.any_api().await?.announce(node, reason, &message, reason == "OperationFailed").await };
    let _ = within(Duration::from_secs(2), tell).await;
}
