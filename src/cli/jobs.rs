//! `jobs`: its arguments and its output.

use anyhow::Result;
use clap::Subcommand;
use serde_json::json;

use super::show::{self, Shown, table};
use crate::{
    base::clock,
    node::{
        Agent,
        jobs::{self, Job},
    },
    ops,
};

#[derive(Subcommand)]
pub enum Jobs {
    /// Stop a job where it is, as Ctrl-C would; run its command again to continue
    #[command(after_help = "Example: agent jobs cancel --on cp2")]
    Cancel {
        /// [default: the host's only job]
        id: Option<i32>,
    },
}

pub async fn run(agent: &Agent, command: Option<Jobs>) -> Result<Shown> {
    match command {
        Some(Jobs::Cancel { id }) => show::report(&ops::jobs::cancel(agent, id).await?),
        None => {
            let (host, jobs) = (agent.host.hostname()?, jobs::list(&agent.host)?);
            list(&Vec::from_iter(jobs.iter().map(|job| (host.as_str(), job))), &[])
        }
    }
}

/// Of every host of the config.
pub async fn of_fleet(agent: &Agent, config: &crate::config::Config) -> Result<Shown> {
    let (mut jobs, mut unchecked) = (Vec::new(), Vec::new());
    let answers = ops::status::jobs_of_fleet(agent, config).await;
    for (node, answer) in config.nodes().iter().zip(&answers) {
        match answer {
            Ok(own) => jobs.extend(own.iter().map(|job| (node.key.as_str(), job))),
            Err(error) => unchecked.push(format!("{}: {error:#}", node.key)),
        }
    }
    Ok(list(&jobs, &unchecked)?.failing_if(!unchecked.is_empty()))
}

fn list(jobs: &[(&str, &Job)], unchecked: &[String]) -> Result<Shown> {
    let text = if jobs.is_empty() && unchecked.is_empty() { "No job is running.".into() } else { text(jobs) };
    let text = unchecked.iter().fold(text, |text, what| format!("{text}not checked: {what}\n"));
    Shown::new(&json!({"jobs": json(jobs), "unchecked": unchecked}), text)
}

pub fn json(jobs: &[(&str, &Job)]) -> serde_json::Value {
    let one = |(host, job): &(&str, &Job)| json!({"host": host, "id": job.id, "command": job.command, "user": job.user, "started": job.started});
    jobs.iter().map(one).collect()
}

pub fn text(jobs: &[(&str, &Job)]) -> String {
    let row = |(host, job): &(&str, &Job)| {
        [host.to_string(), job.id.to_string(), clock::age(job.started), job.user.clone(), job.command.clone()]
            .map(|cell| cell.replace(char::is_control, " "))
    };
    table(["HOST", "JOB", "RUNNING FOR", "USER", "COMMAND"], jobs.iter().map(row))
}
