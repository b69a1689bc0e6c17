//! `reboot`: from the operator's machine, patch and reboot the hosts one after the other.
//!
//! Each host's own command takes the permit, and its service ends the maintenance. So a run that is killed leaves no host
//! down. The hosts that are still due have a mark in memory, which their reboot deletes.

mod plan;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use self::plan::Candidate;
use crate::{
    base::{Hopeless, events, refuse_unless, wait_for},
    config::{Config, Role, sha256},
    driver::{PlannedStep, Report, report_step},
    node::{
        Agent, Wanted,
        maintenance::{DUE, End},
    },
    remote::{self, Remote, Selection, input, questions::Readiness, relay::FIND_AGENT},
};

const OPERATION: &str = "reboot";

pub struct Request {
    pub selection: Selection,
    pub command: Option<String>,
    pub only_if_required: bool,
    pub accepts_lost_quorum: bool,
    /// For each host to come back.
    pub timeout: Duration,
    pub can_ask: bool,
}

impl Request {
    /// The same for a run that goes on with an earlier one.
    fn id(&self) -> String {
        let Selection { limit, skip } = &self.selection;
        sha256(json!([limit, skip, self.command, self.only_if_required]).to_string().as_bytes())
    }

    fn describe(&self, host: &str) -> String {
        let run = if self.command.is_some() { "run the command, " } else { "" };
        let condition = if self.only_if_required && self.command.is_some() { " if that is required" } else { "" };
        format!("{host}: drain, {run}reboot{condition}, and wait until it is healthy")
    }
}

/// `agent` with these words, wherever the host has it.
fn agent_words<'a>(script: &'a str, words: &[&'a str]) -> Vec<&'a str> {
    [&["sh", "-c", script, "sh"], words].concat()
}

fn script() -> String {
    format!("{FIND_AGENT}\nexec agent \"$@\"")
}

async fn ask(remote: &Remote) -> Result<Readiness> {
    let answer = remote.ask(&agent_words(&script(), &["maintenance", "status"])).await?.succeeded();
    Ok(serde_json::from_value(answer.context("if its agent is older than this one, `agent apply` updates it")?)?)
}

async fn observe(agent: &Agent, config: &Config, selection: &Selection) -> Result<Vec<(Remote, Candidate)>> {
    // A mark from a run that was given up long ago must not keep other hosts out of this one.
    const FORGET_OLD_MARK: &str = r#"find "$1" -mmin +180 -delete 2>/dev/null; true"#;
    let looks = remote::each(config, agent.options.ssh_config.as_deref(), async |node, remote| {
        if !selection.has(node) {
            return Ok(None);
        }
        remote.run(FORGET_OLD_MARK, &[DUE], || input("")).await?;
        let readiness = ask(&remote).await?;
        let is_ours =
            readiness.node == node.name && readiness.cluster.as_deref().is_none_or(|it| it == config.cluster_name());
        ensure!(is_ours, "the machine there is {} of `{}`", readiness.node, readiness.cluster.unwrap_or_default());
        let is_control_plane = node.role == Role::ControlPlane;
        Ok(Some((remote, Candidate { name: node.key.clone(), is_control_plane, readiness })))
    });
    let (mut hosts, mut problems) = (Vec::new(), String::new());
    for (node, look) in config.nodes().iter().zip(looks.await) {
        match look {
            Ok(host) => hosts.extend(host),
            Err(_) if !selection.has(node) => {}
            Err(error) => problems += &format!("\n  {}: {error:#}", node.key),
        }
    }
    refuse_unless!(
        problems.is_empty(),
        "nothing was changed; repair this, or leave the host out with --skip:{problems}"
    );
    Ok(hosts)
}

pub async fn run(agent: &Agent, request: &Request) -> Result<Report> {
    let (config, _) = Wanted::of_fleet(agent)?;
    request.selection.check(&config)?;
    let (remotes, candidates): (Vec<_>, Vec<_>) =
        observe(agent, &config, &request.selection).await?.into_iter().unzip();
    let control_planes = config.nodes().iter().filter(|node| node.role == Role::ControlPlane).count();
    let plan = plan::plan(&candidates, control_planes, request)?;
    let due = Vec::from_iter(plan.order.iter().map(|index| &remotes[*index]));
    let steps =
        Vec::from_iter(due.iter().map(|it| PlannedStep { name: OPERATION, description: request.describe(&it.name) }));
    let dry_run = agent.options.dry_run;
    let report = Report { dry_run, changed: !dry_run && !due.is_empty(), steps, ..Report::idle(OPERATION, "") };
    if plan.continues {
        events::note("continuing an earlier run, and skipping the hosts that are done");
    }
    if report.changed {
        if request.can_ask && !agent.options.yes {
            report.steps.iter().for_each(|step| events::note(&step.description));
            agent.ask("That is the plan.").await?;
        }
        mark(&due, request).await?;
        for (done, remote) in due.iter().enumerate() {
            let result =
                report_step(OPERATION, &request.describe(&remote.name), Box::pin(one(agent, remote, request))).await;
            let left = Vec::from_iter(due[done + 1..].iter().map(|it| it.name.as_str())).join(", ");
            let left = if left.is_empty() { left } else { format!(", so {left} were left as they are") };
            result.with_context(|| {
                format!("{} has failed{left}; correct this, and run the same command again", remote.name)
            })?;
        }
    }
    let names = Vec::from_iter(due.iter().map(|it| it.name.as_str())).join(", ");
    Ok(report.saying(format!("Back in service: {names}."), "No host needs a reboot."))
}

async fn mark(hosts: &[&Remote], request: &Request) -> Result<()> {
    const MARK: &str = r#"mkdir -p "${1%/*}" && echo "$2" >"$1""#;
    let id = request.id();
    for host in hosts {
        host.run(MARK, &[DUE, &id], || input("")).await?;
    }
    Ok(())
}

async fn one(agent: &Agent, remote: &Remote, request: &Request) -> Result<()> {
    let command = request.command.as_ref().map(|command| format!("--run={command}"));
    // A lost connection starts the job again after the reboot, and then it must do nothing.
    let mut words = vec!["maintenance", "reboot", "--if-due"];
    words.extend(command.as_deref());
    words.extend(request.only_if_required.then_some("--if-required"));
    words.extend(request.accepts_lost_quorum.then_some("--lose-quorum"));
    let script = script();
    if !ask(remote).await.is_ok_and(|it| it.end == Some(End::AfterReboot)) {
        remote.perform(&agent_words(&script, &words), b"").await?;
    }
    agent.note_change();
    let is_back = async || match ask(remote).await? {
        Readiness { end: Some(End::AfterReboot), has_rebooted: false, .. } => bail!("it has not gone down yet"),
        Readiness { end: None, due_for: Some(_), .. } => {
            bail!(Hopeless("it has not rebooted, and is back in service".into()))
        }
        _ => Ok(()),
    };
    wait_for(&format!("{} to come back", remote.name), request.timeout, is_back).await?;
    remote.perform(&agent_words(&script, &["maintenance", "end"]), b"").await.map(drop)
}
