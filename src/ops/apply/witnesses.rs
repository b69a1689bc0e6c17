//! Asking the control-plane hosts for their views, and comparing those.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::future::try_join_all;

use super::{machine::Machine, view::View};
use crate::{
    base::{Refusal, refuse_unless},
    health::Finding,
    remote::Standing,
};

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
    let complete = views.clone().find(|view| view.has_quorum() && view.has_every_node());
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
