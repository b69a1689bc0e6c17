//! The cluster, by `agent status` on its control-plane hosts.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::future::try_join_all;
use serde::Deserialize;

use super::machine::Machine;
use crate::{
    base::{Refusal, refuse_unless},
    health::Finding,
    remote::Standing,
};

/// An earlier release may lack a field.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct View {
    pub etcd: Option<Etcd>,
    pub data_cluster_id: Option<String>,
    pub nodes: Option<Vec<Node>>,
    pub faults: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Etcd {
    pub cluster_id: Option<String>,
    pub has_quorum: bool,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Member {
    pub name: String,
    pub serving: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    pub ready: bool,
    pub addresses: Vec<String>,
}

impl View {
    /// Of the host's own data.
    pub fn cluster_id(&self) -> Option<&str> {
        self.data_cluster_id.as_deref().or(self.etcd.as_ref().and_then(|etcd| etcd.cluster_id.as_deref()))
    }

    pub fn has_quorum(&self) -> bool {
        self.etcd.as_ref().is_some_and(|etcd| etcd.has_quorum)
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.etcd.iter().flat_map(|etcd| &etcd.members)
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members().find(|member| member.name == name)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().flatten().find(|node| node.name == name)
    }

    pub fn fault(&self, kinds: &[&str]) -> Option<&Finding> {
        self.faults.iter().find(|fault| kinds.contains(&fault.kind.as_str()))
    }
}

/// For each host, what it says. Only one with a control plane is asked, also a stopped one.
pub async fn ask_all(hosts: &[Machine]) -> Result<Vec<Option<View>>> {
    let ask = async |host: &Machine| {
        if !host.has_data() || host.facts.agents.is_empty() {
            return Ok(None);
        }
        Ok(serde_json::from_value(host.remote.ask(&[host.agent(), "status"]).await?.json).ok())
    };
    try_join_all(hosts.iter().map(ask)).await
}

/// From the first running host that sees a quorum and the Nodes, or else from the last that answers.
pub fn best(hosts: &[Machine]) -> View {
    let running = hosts.iter().filter(|host| host.facts.standing == Standing::ControlPlane);
    let mut views = running.filter_map(|host| host.view.as_ref());
    let complete = views.clone().find(|view| view.has_quorum() && view.nodes.is_some());
    complete.or(views.next_back()).cloned().unwrap_or_default()
}

/// Refuses also if the old hosts are stopped: only the operator can say which data is to be set aside.
pub fn require_one_cluster(hosts: &[Machine]) -> Result<(), Refusal> {
    let mut problems = String::new();
    let mut hosts_by_cluster = BTreeMap::<_, Vec<_>>::new();
    // A host that is joining has been told already to give up its old data.
    for host in hosts.iter().filter(|host| !host.is_interrupted_in("join")) {
        let Some(view) = &host.view else { continue };
        if let Some(Finding { problem, remedy, .. }) = view.fault(&["fenced", "two-clusters"]) {
            problems += &format!("\n  {}: {problem}; {remedy}", host.name());
        }
        if let Some(id) = view.cluster_id() {
            hosts_by_cluster.entry(id).or_default().push(host.name());
        }
    }
    // The two may be unable to reach each other.
    if problems.is_empty() && hosts_by_cluster.len() > 1 {
        let line = |(id, hosts): (&&str, &Vec<&str>)| {
            format!("\n  {}: the data is of the etcd cluster {id}", hosts.join(", "))
        };
        problems = hosts_by_cluster.iter().map(line).collect();
    }
    refuse_unless!(
        problems.is_empty(),
        "nothing was changed, since the hosts are of two clusters; follow \"Two clusters\" in docs/runbooks.md:{problems}"
    );
    Ok(())
}
