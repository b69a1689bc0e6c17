//! What is wrong with the endpoint, the Nodes and kubeadm's objects, and where the config is not applied.

use super::{Findings, list};
use crate::health::facts::{Facts, Health, Standing};

impl Findings {
    pub(super) fn objects(&mut self, facts: &Facts) {
        if let Health::Unhealthy(why) = &facts.endpoint {
            let remedy = "check the load balancer and its name, and `agent status` on the control-plane hosts";
            self.fault("endpoint", format!("the cluster's endpoint is not ready: {why}"), remedy);
        }
        self.nodes(facts);
        if facts.operation.is_none() {
            for object in &facts.missing_records {
                self.fault("object", format!("{object} is missing"), "run `agent upgrade` on each control-plane host");
            }
        }
    }

    /// Workloads fail with their control plane, and then that is the fault to repair.
    pub(super) fn workloads(&mut self, facts: &Facts) {
        let Some(workloads) = facts.workloads.as_ref().filter(|_| self.faults.is_empty() && facts.operation.is_none())
        else {
            return;
        };
        self.faults.extend(workloads.faults.iter().cloned());
        self.unchecked.extend(
            workloads.starting.iter().map(|it| format!("workloads, since the network is still starting: {it}")),
        );
        self.unchecked.extend(workloads.unchecked.iter().cloned());
    }

    fn nodes(&mut self, facts: &Facts) {
        let Some(nodes) = &facts.nodes else { return };
        if let Some(why) = &facts.workers_error {
            self.warn("node", format!("cannot list the workers' Nodes: {why}"), "`kubectl get nodes` lists them");
        }
        let is_member = |name: &String| facts.listed.iter().any(|host| host.name == *name);
        let peers = facts.peers.iter().map(|peer| &peer.name).filter(|name| is_member(name));
        for name in [&facts.node].into_iter().chain(peers) {
            let remedy =
                if *name == facts.node { "run `agent up`".into() } else { format!("on {name}: run `agent up`") };
            match nodes.iter().find(|node| node.name == *name) {
                None => self.fault("node", format!("the Node {name} is not registered"), remedy),
                Some(node) if !node.control_plane && facts.standing == Standing::ControlPlane => {
                    self.fault("node", format!("the Node {name} has lost its control-plane role"), remedy)
                }
                Some(_) => {}
            }
        }
        let (vital, workers): (Vec<_>, Vec<_>) =
            nodes.iter().filter(|node| !node.ready).partition(|node| node.control_plane || node.name == facts.node);
        for node in vital {
            let remedy =
                format!("`kubectl describe node {}` says why; a new cluster needs a network add-on", node.name);
            self.fault("node", format!("the Node {} is not Ready", node.name), remedy);
        }
        if !workers.is_empty() {
            let names = list(workers.iter().map(|node| &node.name));
            self.warn("node", format!("workers are not Ready: {names}"), "run `agent status` there");
        }
    }

    pub(super) fn drift(&mut self, facts: &Facts) {
        if facts.is_at_config() == Some(false) {
            let remedy = "`agent upgrade --dry-run` shows the difference, and `agent upgrade` applies the config";
            self.fault("drift", "the config has changed since it was applied to this host", remedy);
        }
        let Some((records, digest)) = facts.records.as_ref().zip(facts.digest.as_ref()) else { return };
        let rollout = records.rollout.as_ref().filter(|rollout| rollout.config_digest == *digest && !rollout.finished);
        if let Some(failure) = rollout.and_then(|rollout| rollout.failure.as_ref()) {
            let problem = format!("the upgrade failed on {}: {}", failure.node, failure.reason);
            self.fault("upgrade", problem, format!("correct that, then run `agent upgrade` on {}", failure.node));
        }
        let applied =
            records.hosts.iter().filter(|(name, host)| **name != facts.member.0 && host.config_digest != *digest);
        let reports =
            facts.peers.iter().filter_map(|peer| Some((&peer.name, peer.report.as_ref().ok()?.digest.as_ref()?)));
        let written = reports.filter(|(_, theirs)| *theirs != digest).map(|(name, _)| name);
        let names = list(std::collections::BTreeSet::from_iter(applied.map(|(_, host)| &host.node).chain(written)));
        if !names.is_empty() {
            let remedy = "give every host the same config, and run `agent upgrade` on each";
            self.warn("hosts-differ", format!("these hosts have a different config: {names}"), remedy);
        }
        let only_reads =
            facts.keys.encryption.as_ref().is_some_and(|(_, reads, writes)| !reads.is_empty() && writes.is_empty());
        if records.encryption.as_ref().is_some_and(|record| !record.is_finished || only_reads) {
            let problem = "encryption at rest is being turned on, and not every Secret is encrypted yet";
            self.warn("encryption", problem, "run `agent upgrade` on each control-plane host");
        }
    }
}
