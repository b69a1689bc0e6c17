//! `destroy`: from the operator's machine, remove the cluster and all that `apply` has put on its hosts.
//!
//! Every control plane stops before any host is erased. Otherwise the hosts would leave one by one, and the continuous
//! backup would record a cluster that loses its Nodes.

mod decide;
mod last_stop;
mod observe;
mod uninstall;

use anyhow::{Result, anyhow, bail, ensure};
use futures::{StreamExt, stream};
use tokio::time::Instant;

pub use self::uninstall::{disable_units, uninstall};
use self::{
    decide::{Action, Decision, Stage},
    observe::{Machine, Observed},
};
use crate::{
    base::events::{self, Event, State},
    driver::{PlannedStep, Report},
    node::{Agent, Wanted},
    remote::{PARALLEL, input, parcel::SCRATCH},
    supply::{self, Arch},
};

pub async fn run(agent: &Agent, accepts_lost_data: bool) -> Result<Report> {
    let (config, version) = Wanted::of_fleet(agent)?;
    let mut agreed = None;
    loop {
        let observed = Box::pin(observe::observe(&config, version, agent.options.ssh_config.as_deref())).await?;
        let decision = decide::decide(&observed.facts, accepts_lost_data)?;
        let steps = steps(&decision);
        let (dry_run, terms) = (agent.options.dry_run, Vec::from_iter(steps.iter().map(|it| it.description.clone())));
        let report = Report { dry_run, changed: !dry_run && !steps.is_empty(), steps, ..Report::idle("destroy", "") };
        if agreed.as_ref() != Some(&terms) {
            decision.warnings.iter().for_each(events::warn);
            if report.changed && !agent.options.yes {
                terms.iter().zip(1..).for_each(|(step, number)| events::note(format!("{number:>2}. {step}")));
                agent.ask(&decision.question).await?;
                agreed = Some(terms);
                continue;
            }
        }
        if report.changed {
            Box::pin(carry_out(agent, &observed, &decision)).await?;
        }
        ensure!(
            dry_run || decision.left.is_empty(),
            "{} cannot be reached, and may still have the cluster's programs and keys; run `agent destroy` again when it \
             answers. The other hosts are blank",
            decision.left.join(", ")
        );
        return Ok(report.saying(decision.summary, "No host has anything of the cluster."));
    }
}

fn describe(action: Action, host: &str) -> String {
    let what = match action {
        Action::Backup => "take a last backup",
        Action::DisableUnits => "turn off the agent's timers, and its start at boot",
        Action::Stop => "stop the control plane",
        Action::Reset => "delete the cluster's data and keys",
        Action::Uninstall => "delete the programs, units, config and secrets that `apply` has put there",
    };
    format!("{host}: {what}")
}

fn steps(decision: &Decision) -> Vec<PlannedStep> {
    let of_stage = |Stage { action, hosts }: &Stage| {
        Vec::from_iter(
            hosts.iter().map(|host| PlannedStep { name: action.name(), description: describe(*action, host) }),
        )
    };
    decision.stages.iter().flat_map(of_stage).collect()
}

async fn carry_out(agent: &Agent, observed: &Observed, decision: &Decision) -> Result<()> {
    let all = decision.stages.last().map_or(&[][..], |stage| &stage.hosts);
    let sent = on_each(observed, all, PARALLEL / 2, send_agent).await;
    sent.map_err(|failures| anyhow!("nothing was deleted, since not every host can run this agent:{failures}"))?;
    agent.note_change();
    for Stage { action, hosts } in &decision.stages {
        // Each stop takes the cluster's lock for as long as there is a quorum.
        let at_once = if *action == Action::Stop { 1 } else { PARALLEL };
        let done = on_each(observed, hosts, at_once, async |machine| step(*action, machine, decision).await).await;
        if done.is_err() && *action == Action::Backup {
            _ = on_each(observed, all, PARALLEL, async |machine| machine.remote.clear_scratch().await).await;
        }
        done.map_err(|failures| anyhow!("{}:{failures}", after_failure(*action)))?;
    }
    Ok(())
}

fn after_failure(action: Action) -> &'static str {
    match action {
        Action::Backup => "nothing was deleted, since the last backup has failed; repair that, or pass --lose-data",
        Action::DisableUnits => "nothing was deleted; correct this, and run `agent destroy` again",
        Action::Stop => {
            "nothing was deleted, but the cluster is partly stopped; correct this, and run `agent destroy` again"
        }
        Action::Reset | Action::Uninstall => {
            "the cluster is partly deleted; correct this, and run `agent destroy` again"
        }
    }
}

/// The error has every host's failure.
async fn on_each(
    observed: &Observed,
    hosts: &[String],
    at_once: usize,
    work: impl AsyncFn(&Machine) -> Result<()>,
) -> Result<()> {
    let one = async |name: &String| {
        let error = Box::pin(work(&observed.machines[name])).await.err()?;
        Some(format!("\n  {name}: {error:#}"))
    };
    let failures: Vec<_> = stream::iter(hosts).map(one).buffered(at_once).collect().await;
    let failures = String::from_iter(failures.into_iter().flatten());
    ensure!(failures.is_empty(), "{failures}");
    Ok(())
}

fn build(machine: &Machine) -> Result<supply::Blob> {
    supply::agent_for(machine.facts.arch.unwrap_or(Arch::OWN))
}

/// The host's own may be missing or older, and is about to be deleted.
fn program() -> String {
    format!("{SCRATCH}/agent")
}

async fn send_agent(machine: &Machine) -> Result<()> {
    const COPY: &str = r#"mkdir -p "${2%/*}" && cp "$1" "$2.new" && mv "$2.new" "$2""#;
    let build = build(machine)?;
    match machine.facts.agents.iter().find(|(_, sha256)| **sha256 == build.sha256) {
        Some((path, _)) => machine.remote.run(COPY, &[path, &program()], || input("")).await.map(drop),
        None => machine.remote.put_agent(&program(), &build).await,
    }
}

async fn step(action: Action, machine: &Machine, decision: &Decision) -> Result<()> {
    let (step, description) = (action.name(), describe(action, &machine.remote.name));
    let report = |state, seconds| events::emit(Event::Step { step, state, description: description.clone(), seconds });
    let began = Instant::now();
    report(State::Started, None);
    let result = perform(action, machine, decision).await;
    let seconds = (began.elapsed().as_secs_f64() * 100.0).round() / 100.0;
    report(if result.is_ok() { State::Done } else { State::Failed }, Some(seconds));
    result
}

async fn perform(action: Action, machine: &Machine, decision: &Decision) -> Result<()> {
    let words: &[&str] = match action {
        Action::Backup => &["backup", "--label=before destroy"],
        Action::DisableUnits => &["dismantle", "disable-units"],
        Action::Stop if decision.is_backed_up => {
            return last_stop::perform(&machine.remote, &machine.settings, &[&program(), "stop", "--lose-quorum"])
                .await;
        }
        Action::Stop => &["stop", "--lose-quorum"],
        Action::Reset => &["reset", "--yes", "--lose-quorum", "--lose-data"],
        Action::Uninstall => return uninstall_and_check(machine).await,
    };
    machine.remote.perform(&[&[program().as_str()], words].concat(), b"").await.map(drop)
}

async fn uninstall_and_check(machine: &Machine) -> Result<()> {
    let Machine { remote, settings, secrets, .. } = machine;
    let data_dir = format!("--data-dir={}", settings.etcd.data_dir.display());
    let socket = format!("--cri-socket={}", settings.node.cri_socket.display());
    let program = program();
    let words = [&*program, "dismantle", "uninstall", &data_dir, &socket];
    remote.perform(&Vec::from_iter(words.into_iter().chain(secrets.iter().map(String::as_str))), b"").await?;
    remote.run(r#"rm -rf "$@""#, &[SCRATCH, "/run/controlplane-agent"], || input("")).await?;
    if observe::has_remains(&remote.look(settings, &observe::TRACES.map(String::from)).await?) {
        bail!("it still has files of the cluster or of the agent");
    }
    Ok(())
}
