//! `jobs cancel`: stops a command on this host, as Ctrl-C would where it was typed.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::{
    errno::Errno,
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{
    base::{Usage, wait_for},
    driver::Report,
    node::{
        Agent,
        jobs::{self, Job},
    },
};

const OPERATION: &str = "jobs cancel";

/// With no ID, the only job.
pub async fn cancel(agent: &Agent, id: Option<i32>) -> Result<Report> {
    let running = jobs::list(&agent.host)?;
    let Some(Job { id, command, user, .. }) = choose(&running, id)? else {
        return Ok(Report::idle(OPERATION, "No job is running on this host."));
    };
    let job = format!("job {id}, \"{command}\" by {user}");
    if agent.options.dry_run {
        return Ok(Report { dry_run: true, ..Report::idle(OPERATION, format!("Dry run: this would stop {job}.")) });
    }
    match kill(Pid::from_raw(*id), Signal::SIGTERM) {
        Err(Errno::ESRCH) => return Ok(Report::idle(OPERATION, "That job has just ended by itself.")),
        sent => sent.with_context(|| format!("cannot stop {job}"))?,
    }
    agent.note_change();
    wait_for("the job to end", Duration::from_secs(60), async || {
        ensure!(jobs::list(&agent.host)?.iter().all(|job| job.id != *id), "it is still running");
        Ok(())
    })
    .await?;
    let summary = format!("Stopped {job}. `agent status` says if it has left something to finish.");
    Ok(Report { changed: true, ..Report::idle(OPERATION, summary) })
}

fn choose(running: &[Job], id: Option<i32>) -> Result<Option<&Job>> {
    let names = Vec::from_iter(running.iter().map(|job| format!("{} ({})", job.id, job.command))).join(", ");
    match (id, running) {
        (None, []) => Ok(None),
        (None, [only]) => Ok(Some(only)),
        (None, _) => bail!(Usage(format!("several jobs are running, so name one by its ID: {names}"))),
        (Some(id), _) => match running.iter().find(|job| job.id == id) {
            Some(job) => Ok(Some(job)),
            None => bail!(Usage(format!("this host has no job {id}; `agent jobs` lists those that run"))),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_is_stopped_and_never_a_guessed_one() {
        let job = |id: &i32| Job { id: *id, command: "backup".into(), user: "me".into(), started: Default::default() };
        for (running, named, expected) in [
            (&[][..], None, Some(None)),
            (&[7], None, Some(Some(7))),
            (&[7, 8], Some(8), Some(Some(8))),
            (&[7, 8], None, None),
            (&[7], Some(1), None),
        ] {
            let jobs = Vec::from_iter(running.iter().map(job));
            assert_eq!(choose(&jobs, named).ok().map(|job| job.map(|it| it.id)), expected, "{running:?} {named:?}");
        }
    }
}
