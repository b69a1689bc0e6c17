//! Runs the plan. After a failure nothing more is started, and what runs already is awaited.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::{
    inquiry::Inquiry,
    inventory::Inventory,
    machine::{Machine, agent_path},
    outline::Delivery,
    packing::{CONFIG, Packer},
    task::{Stage, Task},
};
use crate::{
    base::events,
    config::{Role, yaml},
    driver::report_step,
    node::{delivered, risks::Risk},
    pki,
    remote::{Facts, PARALLEL, Remote, Standing, parcel::Parcel, questions::RestorePoint},
    supply::{self, Arch},
};

pub struct Rollout<'a> {
    pub inventory: &'a Inventory,
    pub inquiry: &'a Inquiry<'a>,
    pub packer: Packer<'a>,
    pub ssh_config: Option<&'a Path>,
    /// By `--yes` or at the question. The plan has shown what the hosts would ask.
    pub is_agreed: bool,
    pub is_rehearsed: bool,
    /// The restore's `--keep` options.
    pub keep: &'a [String],
    /// A control-plane host that serves.
    pub helper: Cell<&'a Machine>,
    /// For control planes and for workers. A second one for control planes would replace the first one's keys.
    pub tickets: [OnceCell<String>; 2],
}

/// Gives each item to `work` as a step with that name and description.
pub async fn run_steps<T>(
    items: impl IntoIterator<Item = (&'static str, String, T)>,
    at_once: usize,
    work: impl AsyncFn(T) -> Result<()>,
) -> Result<()> {
    let failure = RefCell::new(None);
    let one = async |(step, description, item): (&'static str, String, T)| {
        if failure.borrow().is_some() {
            return;
        }
        if let Err(error) = report_step(step, &description, Box::pin(work(item))).await {
            let host = description.split(':').next().unwrap_or_default();
            let earlier = failure.replace(Some(error.context(format!("{step} has failed on {host}"))));
            earlier.into_iter().for_each(|error| events::warn(format!("{error:#}")));
        }
    };
    stream::iter(items).for_each_concurrent(at_once, one).await;
    failure.into_inner().map_or(Ok(()), Err)
}

/// How many operations each host has yet to run. After its last, what was delivered for them is cleared away.
struct Remaining<'a>(RefCell<BTreeMap<&'a str, usize>>);

impl<'a> Remaining<'a> {
    fn of(deliveries: &[Delivery<'a>], stages: &[Stage<'a>]) -> Self {
        let tasks = stages.iter().flat_map(|stage| &stage.tasks).filter(|(_, task)| task.changes_host());
        let mut counts = BTreeMap::new();
        for host in deliveries.iter().map(|it| it.host).chain(tasks.map(|(host, _)| *host)) {
            *counts.entry(host.name()).or_default() += 1;
        }
        Self(counts.into())
    }

    async fn count_down(&self, host: &'a Machine) -> Result<()> {
        let left = *self.0.borrow_mut().entry(host.name()).and_modify(|count| *count -= 1).or_default();
        if left == 0 {
            host.remote.ask(&[host.program(), "remote", "settle"]).await?.succeeded()?;
        }
        Ok(())
    }
}

impl<'a> Rollout<'a> {
    pub async fn run(&self, deliveries: &[Delivery<'a>], stages: &[Stage<'a>]) -> Result<()> {
        let remaining = Remaining::of(deliveries, stages);
        // A new cluster starts while the other hosts are installed. One that runs is not touched until all of them are.
        let founder = stages.first().and_then(|stage| stage.tasks.first()).filter(|(_, task)| *task == Task::Bootstrap);
        let is_founder = |delivery: &&Delivery| founder.is_some_and(|(host, _)| host.name() == delivery.host.name());
        let (first, others) = deliveries.iter().partition(is_founder);
        let (founding, rest) = stages.split_at(usize::from(founder.is_some()));
        self.deliver(first, &remaining).await?;
        let (founded, delivered) =
            tokio::join!(self.run_stages(founding, &remaining), self.deliver(others, &remaining));
        founded.and(delivered)?;
        self.run_stages(rest, &remaining).await?;
        self.check_workloads(stages).await
    }

    async fn deliver(&self, deliveries: Vec<&Delivery<'a>>, remaining: &Remaining<'a>) -> Result<()> {
        let steps = deliveries.into_iter().map(|delivery| (Delivery::STEP, delivery.description.clone(), delivery));
        run_steps(steps, PARALLEL / 2, async |&Delivery { host, applies_config, .. }| {
            if host.needs.agent {
                self.inquiry.install_agent(host).await?;
            }
            host.remote.send(host.program(), self.packer.parcel(host, applies_config)?).await?;
            remaining.count_down(host).await
        })
        .await
    }

    /// And nothing else, so the hosts keep their config and their agent.
    pub async fn send_images(&self, hosts: &[&Machine]) -> Result<()> {
        let steps = hosts.iter().map(|host| (Delivery::STEP, Delivery::of_images(host), *host));
        run_steps(steps, PARALLEL / 2, async |host| {
            let mut parcel = Parcel::default();
            self.packer.add_bundled(&mut parcel, host)?;
            host.remote.send(&self.inquiry.agent_on(host).await?, parcel).await.map(drop)
        })
        .await
    }

    async fn run_stages(&self, stages: &[Stage<'a>], remaining: &Remaining<'a>) -> Result<()> {
        for Stage { tasks, at_once } in stages {
            let steps = tasks.iter().map(|(host, task)| (task.name(), task.describe(host), (*host, task)));
            run_steps(steps, *at_once, async |(host, task)| {
                self.perform(host, task).await?;
                if task.changes_host() { remaining.count_down(host).await } else { Ok(()) }
            })
            .await?;
        }
        Ok(())
    }

    pub async fn ask_helper(&self, words: &[&str]) -> Result<Value> {
        let host = self.helper.get();
        let answer = host.remote.ask(&[&[host.program()], words].concat()).await;
        answer.and_then(|answer| answer.succeeded()).with_context(|| format!("`agent {}` on {}", words[0], host.name()))
    }

    async fn on_helper(&self, words: &[&str]) -> Result<()> {
        let host = self.helper.get();
        host.remote.perform(&[&[host.program()], words].concat(), b"").await.map(drop)
    }

    async fn ticket(&self, role: Role) -> Result<&str> {
        let issue =
            async || yaml::to_string(&self.ask_helper(&["ticket", "--role", &role.to_string(), "--ttl=1h"]).await?);
        Ok(self.tickets[usize::from(role == Role::Worker)].get_or_try_init(issue).await?)
    }

    /// Those of the agent's command line, after its path.
    fn words(&self, host: &Machine, task: &Task) -> Vec<String> {
        let mut words = Vec::from([task.name().into(), format!("--node={}", host.name())]);
        words.extend(self.is_agreed.then(|| "--yes".into()));
        words.extend(task.changes_host().then(|| format!("--config={}", delivered::path(CONFIG))));
        match task {
            Task::Runtime => return ["remote", "upgrade-runtime"].map(String::from).into(),
            Task::Upgrade { drains } => {
                words.extend(drains.then(|| "--drain".into()));
                words.extend(self.inquiry.accepted_risks.iter().map(|risk| risk.option()));
                words.extend(self.is_rehearsed.then(|| Risk::NoRehearsal.option()));
            }
            Task::Stop => words.push("--lose-quorum".into()),
            Task::Restore(point) => {
                words.extend(match point {
                    RestorePoint::Latest => None,
                    RestorePoint::At(time) => Some(format!("--at={time}")),
                    RestorePoint::Snapshot(id) => Some(format!("--snapshot={id}")),
                });
                words.extend_from_slice(self.keep);
                // This run has stopped every member, and their last segment may be on its way.
                words.extend(self.inventory.view.has_quorum().then(|| "--take-over".into()));
                words.extend((host.has_data() && *point != RestorePoint::Latest).then(|| "--replace".into()));
            }
            _ => {}
        }
        words
    }

    /// A member that is to start may have been removed from the cluster, and then joins again.
    fn needs_ticket(&self, host: &Machine, task: &Task) -> bool {
        let view = &self.inventory.view;
        let is_removed =
            host.is_control_plane() && view.has_quorum() && view.member(&host.settings.node.etcd_name).is_none();
        *task == Task::Join || (*task == Task::Up && is_removed)
    }

    async fn perform(&self, host: &'a Machine, task: &Task) -> Result<()> {
        if let Task::Remove(name) = task {
            return self.remove(name).await;
        }
        let (mut words, mut input) = (self.words(host, task), "");
        if self.needs_ticket(host, task) {
            input = self.ticket(host.settings.node.role).await?;
            words.push("--ticket=-".into());
        }
        let words = Vec::from_iter([host.program()].into_iter().chain(words.iter().map(String::as_str)));
        let result = host.remote.perform(&words, input.as_bytes()).await;
        match task {
            Task::Restore(_) if host.has_data() => result
                .context("hosts may be stopped now; run this again, or `agent apply` to start the cluster as it was")?,
            _ => result?,
        };
        if matches!(task, Task::Bootstrap | Task::Restore(_)) {
            self.helper.set(host);
        }
        Ok(())
    }

    /// A new pod is tried on each node that has changed.
    async fn check_workloads(&self, stages: &[Stage<'a>]) -> Result<()> {
        let tasks = stages.iter().flat_map(|stage| &stage.tasks).filter(|(_, task)| task.changes_host());
        let changed = BTreeSet::from_iter(tasks.map(|(host, _)| host.settings.node.name.as_str()));
        // A host that was left out may have an agent without this check.
        if changed.is_empty() || self.helper.get().needs.agent && !self.helper.get().is_selected {
            return Ok(());
        }
        let words = Vec::from_iter(["remote", "check-workloads"].into_iter().chain(changed));
        let step = ("check", format!("{}: check that workloads work", self.helper.get().name()), ());
        run_steps([step], 1, async |()| self.on_helper(&words).await).await
    }

    /// The machine at its address is touched only if it proves to be that Node of this cluster.
    async fn reach(&self, name: &str) -> Result<(Remote, Facts)> {
        let helper = self.helper.get();
        let remote = match helper
            .applied
            .as_ref()
            .and_then(|config| config.nodes().iter().find(|node| node.name == name))
        {
            Some(node) => Remote::of(node, self.ssh_config).await?,
            None => {
                let address =
                    self.inventory.view.node(name).and_then(|node| node.addresses.first()).map_or(name, String::as_str);
                Remote::new(name, address, self.packer.config.default_ssh(), self.ssh_config).await?
            }
        };
        let facts = remote.look(&helper.settings, &[]).await?;
        let cas = facts.ca.as_ref().zip(helper.facts.ca.as_ref());
        anyhow::ensure!(cas.is_some_and(|(its, own)| pki::share_a_ca(its, own)), "it is not in this cluster");
        let build = supply::agent_for(facts.arch.unwrap_or(Arch::OWN))?;
        let agent = agent_path(&facts);
        if facts.agents.get(agent) != Some(&build.sha256) {
            remote.put_agent(agent, &build).await?;
        }
        let own = remote.ask(&[agent, "status"]).await?.json;
        anyhow::ensure!(own["node"] == name, "the machine there is {}", own["node"]);
        Ok((remote, facts))
    }

    async fn remove(&self, name: &str) -> Result<()> {
        let is_member = self.inventory.view.members().any(|member| member.name == name);
        let is_alive = self.inventory.view.node(name).is_some_and(|node| node.ready)
            || self.inventory.view.members().any(|it| it.name == name && it.serving);
        match self.reach(name).await {
            Ok((remote, facts)) => {
                let agent = agent_path(&facts);
                self.on_helper(&["remote", "drain", name]).await?;
                remote.ask(&[agent, "remote", "silence"]).await?.succeeded()?;
                let words = [agent, if facts.standing == Standing::Worker { "reset" } else { "leave" }, "--yes"];
                remote.perform(&words, b"").await?;
            }
            Err(error) if is_alive => {
                bail!("it still runs, and cannot be reached to stop it ({error:#}); power it off first")
            }
            Err(error) => {
                events::warn(format!("{name} is left as it is, and must not be started with its old disk: {error:#}"));
                if is_member {
                    self.on_helper(&["etcd", "remove", name]).await?;
                }
            }
        }
        self.on_helper(&["remote", "delete-node", name]).await
    }
}
