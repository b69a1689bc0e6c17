//! `repair`: one try at what this host can repair by itself. The host's service runs it, and so may the operator.

use anyhow::{Context, Result};

use crate::{
    base::{Refusal, clock, events, first_line, refuse, refuse_unless},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    fleet::{Diagnosis, Session},
    health::repair::{Look, Need},
    node::{
        Agent, Command,
        repairs::{Attempt, Remedy, Repairs},
    },
    steps,
};

const OPERATION: &str = "repair";

/// It chooses, and keeps the count. `act` runs the chosen operation.
pub async fn run(agent: &Agent, act: impl AsyncFn(Remedy) -> Result<Report>) -> Result<Report> {
    agent.claim_host()?;
    let (remedy, cause) = match Box::pin(Look::take(&Diagnosis::find(agent)?, None)).await?.need {
        Need::Nothing => return Ok(Report::idle(OPERATION, "This host has nothing that it would repair by itself.")),
        Need::Person { cause, why } => {
            refuse!("{cause}, and this host does not repair itself: {why}. See `agent status`")
        }
        Need::Repair { remedy, cause } => (remedy, cause),
    };
    events::note(&cause);
    if agent.options.dry_run {
        return Ok(Report { operation: OPERATION, ..act(remedy).await? });
    }
    let mut attempt = Attempt { time: clock::now(), remedy, cause: cause.clone(), result: None };
    let earlier = Repairs::load(&agent.host)?.attempts;
    let keep = |attempt: Option<&Attempt>| {
        Repairs::update(&agent.host, |it| it.attempts = earlier.iter().chain(attempt).cloned().collect())
    };
    keep(Some(&attempt))?;
    let result = act(remedy).await;
    attempt.result = Some(result.as_ref().map(|report| report.summary.clone()).map_err(first_line));
    let must_wait = |error: &anyhow::Error| error.downcast_ref::<Refusal>().is_some_and(|it| it.is_temporary);
    let counts = agent.has_changed() || !result.as_ref().is_err_and(must_wait);
    agent.note_change();
    keep(counts.then_some(&attempt))?;
    let report = result?;
    Repairs::abandon_replacement(&agent.host)?;
    Ok(Report { operation: OPERATION, summary: format!("Repaired: {cause}. {}", report.summary), ..report })
}

/// The first half of a replacement. Its data stays where it is, until the join sets it aside.
pub async fn remove_member(agent: &Agent) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| {
        let session = Session::on_control_plane(agent, OPERATION)?;
        session.lock_if_held("replace-member").await?.held()?;
        // At another revision than the first look, and with no other host at work.
        let look = Box::pin(Look::again(&Diagnosis::find(agent)?)).await?;
        refuse_unless!(
            look.need.remedy() == Some(Remedy::ReplaceMember),
            Refusal::temporary("a second look does not show the same; see `agent status`")
        );
        let cluster = look.cluster.context("etcd has no quorum")?;
        let own = look.member.and_then(|id| cluster.member(id)).filter(|own| !own.learner);
        let mut plan = Plan::new(OPERATION);
        if let Some(own) = own {
            plan = plan
                .then([note_replacement(own.id)])
                .then(own.is_serving().then(|| steps::hand_over(own.into())))
                .then(own.is_serving().then(steps::drain_api))
                .then([steps::remove_member(own.into(), false)]);
        }
        Ok(Proposal::unjournalled(plan, Work::new(session)?).saying("", ""))
    })
    .await
}

fn note_replacement(member: u64) -> Step {
    Step::new("note-replacement", "note that this member is being replaced", Recovery::Keep, async move |work| {
        Repairs::update(work.session.host(), |repairs| repairs.replacing = Some(member))
    })
}
