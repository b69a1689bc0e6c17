//! `status`: what is healthy, what is not, and what to do.

mod fleet;

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

pub use self::fleet::{Fleet, HostStatus, jobs_of_fleet};
use crate::{
    base::events::{self, Event},
    fleet::Diagnosis,
    health::{Standing, Status},
    node::Agent,
};

pub async fn look(agent: &Agent) -> Result<Status> {
    Ok(Status::look(&Diagnosis::find(agent)?).await)
}

/// Looks until all is well and no operation is running, or for as long as `recovery.patience`.
pub async fn wait(agent: &Agent) -> Result<Status> {
    let (began, mut said) = (Instant::now(), String::new());
    loop {
        let diagnosis = Diagnosis::find(agent)?;
        let is_patient = began.elapsed() < diagnosis.session.settings.recovery.patience;
        let mut status = Status::glance(&diagnosis).await;
        // A glance has only the streamer's last word on the repository, which may be minutes old.
        let may_be_healthy =
            status.faults.iter().all(|fault| fault.kind == "restorable") && starting(&status).is_none();
        if !is_patient || (may_be_healthy && status.facts.operation.is_none()) {
            status = Status::look(&diagnosis).await;
        }
        let running = status.facts.operation.as_ref().filter(|operation| operation.running);
        let obstacle = (running.map(|operation| format!("`agent {}` is running", operation.command)))
            .or(status.faults.first().map(|fault| fault.problem.clone()))
            .or(starting(&status));
        // Only `reset` ends a rehearsal.
        let Some(seen) = obstacle.filter(|_| is_patient && status.facts.standing != Standing::Rehearsal) else {
            return Ok(status);
        };
        if seen != said {
            said.clone_from(&seen);
            events::emit(Event::Waiting { what: "a healthy host".into(), seen });
        }
        tokio::time::sleep((began.elapsed() / 30).clamp(Duration::from_millis(250), Duration::from_secs(5))).await;
    }
}

fn starting(status: &Status) -> Option<String> {
    status.facts.workloads.as_ref()?.starting.first().cloned()
}
