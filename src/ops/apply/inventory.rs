//! Looks at the hosts that a run is for.

use std::{collections::HashMap, path::Path, rc::Rc, time::Duration};

use anyhow::Result;
use futures::{StreamExt, stream};

use super::{
    machine::{Drift, Machine, addon_paths, secret_paths},
    view::View,
};
use crate::{
    base::{events, refuse_unless, wait_for},
    config::{Config, ListedNode, Role, Version},
    remote::{Facts, PARALLEL, Remote, Selection, Standing},
    supply::route::Position,
};

const OTHER_RUN: Duration = Duration::from_secs(3600);

/// A host that this run does not change, and has not seen.
pub struct Unseen {
    pub name: String,
    pub role: Role,
    /// `None` for one that the operator has left out.
    pub failure: Option<String>,
}

pub struct Inventory {
    pub hosts: Vec<Machine>,
    pub unseen: Vec<Unseen>,
    pub view: View,
}

impl Inventory {
    pub fn selected(&self) -> impl Iterator<Item = &Machine> + Clone {
        self.hosts.iter().filter(|host| host.is_selected)
    }

    pub fn control_planes(&self) -> impl Iterator<Item = &Machine> + Clone {
        self.hosts.iter().filter(|host| host.is_control_plane())
    }

    pub fn is_serving(&self, host: &Machine) -> bool {
        host.facts.standing == Standing::ControlPlane
            && self.view.member(&host.settings.node.etcd_name).is_some_and(|member| member.serving)
    }

    pub fn position(&self) -> Position {
        let members = self.control_planes().filter(|host| !host.is_new());
        let workers = self.selected().filter(|host| !host.is_control_plane() && !host.is_new());
        Position {
            kubernetes: members.clone().filter_map(Machine::runs).collect(),
            etcd: members.clone().filter_map(|host| host.facts.etcd).collect(),
            workers: workers.filter_map(Machine::runs).collect(),
            is_interrupted: members.clone().any(|host| host.is_interrupted_in("upgrade")),
        }
    }

    /// The Nodes and members that the config lacks.
    pub fn unlisted_nodes(&self, config: &Config) -> Vec<String> {
        let is_listed = |name: &&String| config.nodes().iter().any(|it| [&it.name, &it.etcd_name].contains(name));
        let nodes = self.view.nodes.iter().flatten().map(|node| &node.name);
        let members = self.view.members().map(|member| &member.name).filter(|name| self.view.node(name).is_none());
        nodes.chain(members).filter(|name| !is_listed(name)).cloned().collect()
    }
}

/// What a look does about another run of `apply`, or about work that one has left going.
#[derive(Clone, Copy, PartialEq)]
pub enum IfBusy {
    Refuse,
    Wait,
    /// This run has the turn.
    WaitForJobs,
}

pub struct Looker<'a> {
    pub config: &'a Config,
    pub version: Version,
    pub ssh_config: Option<&'a Path>,
    pub selection: &'a Selection,
}

impl Looker<'_> {
    pub async fn look(&self, if_busy: IfBusy) -> Result<Inventory> {
        let business = |facts: &Facts| match facts.applier.as_ref().filter(|_| if_busy != IfBusy::WaitForJobs) {
            Some(who) => Some(format!("another `apply` is running, which {who} has started")),
            None => facts.is_busy.then(|| "an earlier command is still running".into()),
        };
        loop {
            let inventory = self.look_once().await?;
            let Some((host, why)) = inventory.hosts.iter().find_map(|host| Some((host, business(&host.facts)?))) else {
                return Ok(inventory);
            };
            refuse_unless!(if_busy != IfBusy::Refuse, "on {} {why}; wait for that", host.name());
            events::note(format!("waiting: on {} {why}", host.name()));
            wait_for(host.name(), OTHER_RUN, async || {
                tokio::time::sleep(Duration::from_secs(1)).await;
                business(&host.remote.look(&host.settings, &[]).await?)
                    .map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))
            })
            .await?;
        }
    }

    async fn look_at(&self, node: &ListedNode) -> Result<Machine> {
        let (remote, settings) =
            (Remote::of(node, self.ssh_config).await?, self.config.settings_of(node, self.version)?);
        let files = [secret_paths(&settings, self.config), addon_paths(&settings)].concat();
        let facts = remote.look(&settings, &files).await?;
        Ok(Machine {
            is_selected: self.selection.has(node),
            applied: None,
            drift: Drift::Settings,
            needs: Default::default(),
            review: Default::default(),
            view: None,
            remote,
            settings,
            facts,
        })
    }

    /// Workers that cannot be reached are left. A control-plane host may have the cluster's only data, so it must be named.
    async fn look_once(&self) -> Result<Inventory> {
        let look = async |node: &ListedNode| match self.selection.has(node) || node.role == Role::ControlPlane {
            true => self.look_at(node).await.map_err(|error| self.selection.has(node).then(|| format!("{error:#}"))),
            false => Err(None),
        };
        let looks: Vec<_> = stream::iter(self.config.nodes()).map(look).buffered(PARALLEL).collect().await;
        let mut inventory = Inventory { hosts: Vec::new(), unseen: Vec::new(), view: View::default() };
        for (node, look) in self.config.nodes().iter().zip(looks) {
            match look {
                Ok(host) => inventory.hosts.push(host),
                Err(failure) => inventory.unseen.push(Unseen { name: node.key.clone(), role: node.role, failure }),
            }
        }
        let failed = inventory.unseen.iter().filter_map(|host| Some((host, host.failure.as_ref()?)));
        refuse_unless!(
            failed.clone().all(|(host, _)| host.role == Role::Worker),
            "nothing was changed, since not every control-plane host can be used; --skip goes on without one:{}",
            String::from_iter(failed.map(|(host, why)| format!("\n  {}: {why}", host.name)))
        );
        compare_configs(&mut inventory.hosts, self.config, self.version);
        Ok(inventory)
    }
}

/// Parsing a config of 200 hosts takes a while, and most hosts have the same.
pub fn compare_configs(hosts: &mut [Machine], config: &Config, version: Version) {
    let mut known = HashMap::new();
    for host in hosts.iter_mut().filter(|host| !host.is_blank()) {
        let Some(text) = host.facts.applied.take() else { continue };
        let compare = |(text, runs): &(Vec<u8>, _)| {
            let applied = Config::parse("", text).ok().map(Rc::new);
            (Drift::between(applied.as_deref(), *runs, config, version), applied)
        };
        (host.drift, host.applied) = known.entry((text, host.runs())).or_insert_with_key(compare).clone();
    }
}
