//! `apply`: from the operator's machine, bring every host under `nodes` to the config.
//!
//! It keeps no state. Each host's own operations hold the locks and make the safety checks, as if they were typed there.

mod hosts;
mod kubeconfig;
mod needs;
mod plan;
mod rollout;
mod rotation;
mod stock;
#[cfg(test)]
mod tests;
mod trial;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::Result;

use self::{
    hosts::{Machine, View},
    needs::Needs,
    plan::{Choices, Stage, Task},
    rollout::{Rollout, run_steps},
    stock::Stock,
    trial::{Scratch, Trial},
};
use crate::{
    base::{events, refuse_unless},
    config::{Config, paths},
    driver::{PlannedStep, Report},
    node::{Agent, Wanted},
    remote::{PARALLEL, Standing},
    supply::{self, Arch, Blob, bundle, bundle::Bundle},
};

pub struct Request {
    pub ssh_config: Option<PathBuf>,
    pub bundle: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    /// Local files, by their paths on a control-plane host.
    pub secrets: Vec<(String, PathBuf)>,
    pub prunes: bool,
    /// What follows `agent rotate`, once the hosts are at the config.
    pub rotation: Vec<String>,
    pub workers_at_once: Option<usize>,
    /// Somebody is there to agree to the plan.
    pub can_ask: bool,
}

pub async fn run(agent: &Agent, request: Request) -> Result<Report> {
    let scratch = Scratch::default();
    let result = Box::pin(plan_and_carry_out(agent, request, &scratch)).await;
    scratch.clear().await;
    result
}

async fn plan_and_carry_out(agent: &Agent, request: Request, scratch: &Scratch) -> Result<Report> {
    let (config, version) = Wanted::of_fleet(agent)?;
    request.kubeconfig.iter().try_for_each(|path| kubeconfig::check(path, &config))?;
    let bundle = request.bundle.as_deref().map(Bundle::open).transpose()?;
    if let Some(own) = bundle.as_ref().map(|bundle| bundle.kubernetes_version) {
        refuse_unless!(
            own == version,
            "the bundle has Kubernetes {own}, and the config {version}; make one with `agent bundle`"
        );
    }
    let mut agreed = None;
    loop {
        let hosts = hosts::look(&config, version, request.ssh_config.as_deref(), !agent.options.dry_run).await?;
        hosts::check(&hosts, &config)?;
        let builds = builds(&hosts, bundle.as_ref())?;
        let build = |host: &Machine| &builds[&host.facts.arch.unwrap_or(Arch::OWN)];
        let needs =
            Vec::from_iter(hosts.iter().map(|host| Needs::of(host, &config, &build(host).sha256, bundle.as_ref())));
        let views = hosts::views(&hosts).await?;
        hosts::require_one_cluster(&views)?;
        let view = hosts::best_view(&views);
        let workers = hosts.iter().filter(|host| !host.is_control_plane()).count();
        let choices = Choices {
            prunes: request.prunes,
            workers_at_once: request.workers_at_once.unwrap_or((workers / 10).max(1)),
        };
        let stages = plan::plan(&hosts, &needs, &view, &config, &choices)?;
        let secrets = stock::secrets(&hosts, &needs, &request.secrets).await?;
        let founder = (0..hosts.len()).find(|index| has_task(&stages, *index, |task| *task == Task::Bootstrap));
        let trial = Trial {
            config: &config,
            hosts: &hosts,
            needs: &needs,
            builds: &builds,
            founder,
            has_bundle: bundle.is_some(),
            scratch,
        };
        trial.inspect().await?;
        for name in plan::strangers(&hosts, &view).iter().filter(|_| !request.prunes) {
            events::warn(format!("{name} is in the cluster and not in the config, and stays; --prune removes it"));
        }

        let deliveries = deliveries(&hosts, &needs, &stages, &config);
        let tasks = stages
            .iter()
            .flat_map(|stage| &stage.tasks)
            .map(|(index, task)| (task.name(), task.describe(&hosts[*index])));
        let steps = deliveries.iter().map(|(name, description, _)| (*name, description.clone())).chain(tasks);
        let rotates = !request.rotation.is_empty();
        let steps = steps
            .chain(rotates.then(|| ("rotate", format!("every host: agent rotate {}", request.rotation.join(" ")))));
        let steps = Vec::from_iter(steps.map(|(name, description)| PlannedStep { name, description }));
        let (dry_run, terms) =
            (agent.options.dry_run, Vec::from_iter(steps.iter().map(|step| step.description.clone())));
        let report = Report { dry_run, changed: !dry_run && !steps.is_empty(), steps, ..Report::idle("apply", "") };
        if report.changed && agreed.as_ref() != Some(&terms) {
            terms.iter().zip(1..).for_each(|(step, number)| events::note(format!("{number:>2}. {step}")));
            if request.can_ask && !agent.options.yes {
                agent.ask("That is the plan.").await?;
                agreed = Some(terms);
                continue;
            }
        }

        let serves = |host: &Machine| view.members().any(|it| it.serving && it.name == host.settings.node.etcd_name);
        let has_data = |host: &Machine| host.facts.standing == Standing::ControlPlane;
        let helper = hosts
            .iter()
            .position(|it| has_data(it) && serves(it))
            .or(hosts.iter().position(has_data))
            .unwrap_or(0)
            .into();
        let (ssh_config, tickets) = (request.ssh_config.as_deref(), Default::default());
        let rollout =
            Rollout { agent, config: &config, ssh_config, hosts: &hosts, needs: &needs, view: &view, helper, tickets };
        if report.changed && report.steps.len() > usize::from(rotates) {
            let stock = Stock::gather(&hosts, &needs, &config, bundle.as_ref(), secrets).await?;
            trial.try_repository(&stock).await?;
            agent.note_change();
            Box::pin(carry_out(&rollout, &stock, &trial, deliveries, &stages)).await?;
        } else {
            report_faults(&view, dry_run)?;
        }
        let rotated =
            if rotates && !dry_run { Box::pin(rollout.rotate(&request.rotation)).await? } else { Default::default() };
        if let Some(path) = request.kubeconfig.as_ref().filter(|_| !dry_run) {
            kubeconfig::refresh(path, &rollout).await?;
        }
        let done = format!("{} is as the config says, at {}.", config.cluster_name(), hosts[0].settings.endpoint.url());
        return Ok(report.saying(rotated["summary"].as_str().unwrap_or(&done), "Every host is up to date."));
    }
}

/// A run that has nothing to do still ends with its promise that workloads work.
fn report_faults(view: &View, is_dry_run: bool) -> Result<()> {
    for fault in &view.faults {
        let [kind, problem, remedy] = ["kind", "problem", "remedy"].map(|key| fault[key].as_str().unwrap_or_default());
        if !is_dry_run && matches!(kind, "workloads" | "network" | "service") {
            anyhow::bail!("every host has the config, but {problem}; {remedy}");
        }
        events::warn(format!("{problem}; see `agent status --all`"));
    }
    Ok(())
}

fn builds(hosts: &[Machine], bundle: Option<&Bundle>) -> Result<BTreeMap<Arch, Blob>> {
    let build = |arch: Arch| match (supply::agent_for(arch), bundle) {
        (Err(_), Some(bundle)) => Ok((arch, bundle.take(&bundle::agent(arch))?)),
        (own, _) => Ok((arch, own?)),
    };
    BTreeSet::from_iter(hosts.iter().filter_map(|host| host.facts.arch)).into_iter().map(build).collect()
}

type Delivery = (&'static str, String, usize);

fn has_task(stages: &[Stage], index: usize, is_meant: impl Fn(&Task) -> bool) -> bool {
    stages.iter().flat_map(|stage| &stage.tasks).any(|(own, task)| *own == index && is_meant(task))
}

fn deliveries(hosts: &[Machine], needs: &[Needs], stages: &[Stage], config: &Config) -> Vec<Delivery> {
    let delivery = |(index, (host, needs)): (usize, (&Machine, &Needs))| {
        let mut things = needs.describe();
        let is_unsettled =
            host.facts.has(paths::DELIVERED) || has_task(stages, index, |task| !matches!(task, Task::Remove(_)));
        things
            .extend((is_unsettled || host.facts.config.as_deref() != Some(config.text())).then(|| "the config".into()));
        (!things.is_empty()).then(|| ("install", format!("{}: send {}", host.name(), things.join(", ")), index))
    };
    hosts.iter().zip(needs).enumerate().filter_map(delivery).collect()
}

async fn carry_out(
    rollout: &Rollout<'_>,
    stock: &Stock,
    trial: &Trial<'_>,
    deliveries: Vec<Delivery>,
    stages: &[Stage],
) -> Result<()> {
    let Rollout { hosts, needs, config, .. } = *rollout;
    let settle = async |index: usize| {
        hosts[index].remote.ask(&[rollout.program(index), "remote", "settle"]).await?.succeeded().map(drop)
    };
    let left = std::cell::RefCell::new(vec![0; hosts.len()]);
    let own_tasks = stages.iter().flat_map(|stage| &stage.tasks).filter(|(_, task)| !matches!(task, Task::Remove(_)));
    own_tasks.for_each(|(index, _)| left.borrow_mut()[*index] += 1);
    let deliver = async |index: usize| {
        let host = &hosts[index];
        if needs[index].agent {
            trial.install_agent(host).await?;
        }
        let is_upgraded = has_task(stages, index, |task| matches!(task, Task::Upgrade { .. }));
        host.remote.send(rollout.program(index), stock.parcel(host, &needs[index], config, is_upgraded)?).await?;
        let is_done = left.borrow()[index] == 0;
        if is_done { settle(index).await } else { Ok(()) }
    };
    let perform = async |(index, task): (usize, &Task)| {
        rollout.perform(index, task).await?;
        if matches!(task, Task::Remove(_)) {
            return Ok(());
        }
        left.borrow_mut()[index] -= 1;
        let is_done = left.borrow()[index] == 0;
        if is_done { settle(index).await } else { Ok(()) }
    };
    let run_stages = async |stages: &[Stage]| {
        for Stage { tasks, at_once } in stages {
            let steps = tasks.iter().map(|(index, task)| (task.name(), task.describe(&hosts[*index]), (*index, task)));
            run_steps(steps, *at_once, &perform).await?;
        }
        anyhow::Ok(())
    };
    // A new cluster starts while the other hosts are installed. One that runs is not touched until all of them are.
    let founder = trial.founder;
    let (first, others): (Vec<_>, Vec<_>) = deliveries.into_iter().partition(|(_, _, index)| Some(*index) == founder);
    let (founding, rest) = stages.split_at(usize::from(founder.is_some()));
    run_steps(first, 1, &deliver).await?;
    let (founded, delivered) = tokio::join!(run_stages(founding), run_steps(others, PARALLEL / 2, &deliver));
    founded.and(delivered)?;
    run_stages(rest).await?;
    let disturbs = |task: &Task| !matches!(task, Task::Remove(_) | Task::Backup);
    let changed = (0..hosts.len()).filter(|index| has_task(stages, *index, disturbs));
    rollout.check_workloads(&Vec::from_iter(changed.map(|index| &*hosts[index].settings.node.name))).await
}
