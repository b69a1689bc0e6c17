//! Runs the plan. After a failure nothing more is started, and what runs already is awaited.

use std::{
    cell::{Cell, RefCell},
    path::Path,
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::{sync::OnceCell, time::Instant};

use super::{
    hosts::{Machine, View, agent_path},
    needs::Needs,
    plan::Task,
    stock::CONFIG,
};
use crate::{
    base::events::{self, Event, State},
    config::{Config, Role, yaml},
    node::{Agent, delivered},
    pki,
    remote::{Facts, Remote, Standing},
    supply::{self, Arch},
};

pub struct Rollout<'a> {
    pub agent: &'a Agent,
    pub config: &'a Config,
    pub ssh_config: Option<&'a Path>,
    pub hosts: &'a [Machine],
    pub needs: &'a [Needs],
    pub view: &'a View,
    /// A control-plane host that serves.
    pub helper: Cell<usize>,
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
        let report =
            |state, seconds| events::emit(Event::Step { step, state, description: description.clone(), seconds });
        let began = Instant::now();
        report(State::Started, None);
        let result = Box::pin(work(item)).await;
        report(
            if result.is_ok() { State::Done } else { State::Failed },
            Some((began.elapsed().as_secs_f64() * 100.0).round() / 100.0),
        );
        if let Err(error) = result {
            let host = description.split(':').next().unwrap_or_default();
            let earlier = failure.replace(Some(error.context(format!("{step} has failed on {host}"))));
            earlier.into_iter().for_each(|error| events::warn(format!("{error:#}")));
        }
    };
    stream::iter(items).for_each_concurrent(at_once, one).await;
    failure.into_inner().map_or(Ok(()), Err)
}

impl Rollout<'_> {
    /// The path of this build on that host.
    pub fn program(&self, index: usize) -> &'static str {
        if self.needs[index].agent { agent_path(&self.hosts[index].facts) } else { self.hosts[index].agent() }
    }

    pub async fn ask_helper(&self, words: &[&str]) -> Result<Value> {
        let index = self.helper.get();
        let answer = self.hosts[index].remote.ask(&[&[self.program(index)], words].concat()).await;
        answer
            .and_then(|answer| answer.succeeded())
            .with_context(|| format!("`agent {}` on {}", words[0], self.hosts[index].name()))
    }

    async fn ticket(&self, role: Role) -> Result<&str> {
        let issue =
            async || yaml::to_string(&self.ask_helper(&["ticket", "--role", &role.to_string(), "--ttl=1h"]).await?);
        Ok(self.tickets[usize::from(role == Role::Worker)].get_or_try_init(issue).await?)
    }

    pub async fn perform(&self, index: usize, task: &Task) -> Result<()> {
        let (host, config) = (&self.hosts[index], delivered::path(CONFIG));
        let mut words = vec![self.program(index), task.name(), "--node", host.name(), "--config", &config];
        words.extend(self.agent.options.yes.then_some("--yes"));
        let is_unknown =
            self.view.has_quorum() && !self.view.members().any(|it| it.name == host.settings.node.etcd_name);
        let mut input = "";
        match task {
            Task::Remove(name) => return self.remove(name).await,
            Task::Runtime => words = vec![self.program(index), "remote", "upgrade-runtime"],
            Task::Upgrade { drains: true } => words.push("--drain"),
            // It may have been removed from the cluster, and then joins again.
            Task::Up if !(host.is_control_plane() && is_unknown) => {}
            Task::Join | Task::Up => {
                input = self.ticket(host.settings.node.role).await?;
                words.extend(["--ticket", "-"]);
            }
            _ => {}
        }
        host.remote.perform(&words, input.as_bytes()).await?;
        if *task == Task::Bootstrap {
            self.helper.set(index);
        }
        Ok(())
    }

    /// `changed` are the nodes on which a new pod is tried.
    pub async fn check_workloads(&self, changed: &[&str]) -> Result<()> {
        let index = self.helper.get();
        let words = [&[self.program(index), "remote", "check-workloads"], changed].concat();
        let step = ("check", format!("{}: check that workloads work", self.hosts[index].name()), ());
        run_steps([step], 1, async |()| self.hosts[index].remote.perform(&words, b"").await.map(drop)).await
    }

    /// The machine at its address is touched only if it proves to be that Node of this cluster.
    async fn reach(&self, name: &str) -> Result<(Remote, Facts)> {
        let helper = &self.hosts[self.helper.get()];
        let applied = helper.applied();
        let remote = match applied.as_ref().and_then(|config| config.nodes().iter().find(|node| node.name == name)) {
            Some(node) => Remote::of(node, self.ssh_config).await?,
            None => {
                let address = self.view.node(name).and_then(|node| node.addresses.first()).map_or(name, String::as_str);
                Remote::new(name, address, self.config.default_ssh(), self.ssh_config).await?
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
        let is_member = self.view.members().any(|member| member.name == name);
        let is_alive = self.view.node(name).is_some_and(|node| node.ready)
            || self.view.members().any(|it| it.name == name && it.serving);
        match self.reach(name).await {
            Ok((remote, facts)) => {
                let agent = agent_path(&facts);
                self.ask_helper(&["remote", "drain", name]).await?;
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
                    self.ask_helper(&["etcd", "remove", name]).await?;
                }
            }
        }
        self.ask_helper(&["remote", "delete-node", name]).await.map(drop)
    }
}
