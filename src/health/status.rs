//! The facts with their findings.

use serde_json::{Value, json};

use super::{
    facts::{Component, Facts, Finding, HostReport, PartState},
    findings, observe,
};
use crate::{
    base::clock,
    etcd::Member,
    fleet::{Diagnosis, peers},
};

pub struct Status {
    pub facts: Facts,
    /// Causes come before their effects.
    pub faults: Vec<Finding>,
    pub warnings: Vec<Finding>,
    /// What could not be looked at, and why.
    pub unchecked: Vec<String>,
}

/// What this host tells the others of itself.
pub async fn report(diagnosis: &Diagnosis) -> HostReport {
    let facts = Box::pin(observe::host(diagnosis)).await;
    let findings::Findings { faults, warnings, .. } = findings::judge_host(&facts);
    let Facts { components, disks, keys, digest, .. } = facts;
    HostReport { version: peers::FORMAT, time: clock::now(), faults, warnings, components, disks, keys, digest }
}

impl Status {
    pub async fn look(diagnosis: &Diagnosis) -> Self {
        Self::of(Box::pin(observe::all(diagnosis, true)).await)
    }

    /// Without opening the repository, which takes much CPU time.
    pub async fn glance(diagnosis: &Diagnosis) -> Self {
        Self::of(Box::pin(observe::all(diagnosis, false)).await)
    }

    pub fn of(facts: Facts) -> Self {
        let findings::Findings { faults, warnings, unchecked } = findings::judge(&facts);
        Self { facts, faults, warnings, unchecked }
    }

    pub fn is_healthy(&self) -> bool {
        self.faults.is_empty()
    }

    /// `None` unless they were checked in full.
    pub fn workloads_work(&self) -> Option<bool> {
        let workloads = self.facts.workloads.as_ref()?;
        let is_known =
            !workloads.faults.is_empty() || (workloads.starting.is_empty() && workloads.unchecked.is_empty());
        is_known.then_some(workloads.faults.is_empty())
    }

    /// `null` stands for what could not be seen.
    pub fn json(&self) -> Value {
        let facts = &self.facts;
        let member = |member: &Member| {
            let status = member.status.as_ref();
            json!({
                "name": member.label(), "learner": member.learner, "leader": member.is_leader(),
                "serving": member.is_serving(), "version": status.map(|status| status.version),
                "bytes": status.map(|status| status.size), "alarms": status.map(|status| &status.alarms),
            })
        };
        let etcd = facts.cluster().map(|cluster| {
            json!({
                "clusterId": format!("{:x}", cluster.id), "hasQuorum": cluster.has_quorum(), "quotaBytes": facts.quota,
                "members": Vec::from_iter(cluster.members.iter().map(member)),
            })
        });
        let component =
            |it: &Component| json!({"name": it.name, "healthy": it.health.is_healthy(), "restarts": it.restarts});
        let peers = facts.peers.iter().map(|peer| {
            let (components, disks) =
                (peer.components.iter().map(component), peer.report.as_ref().ok().map(|it| &it.disks));
            json!({"node": peer.name, "components": Vec::from_iter(components), "disks": disks})
        });
        let part = |it: &PartState| json!({"name": it.part.service(), "running": it.runs, "troubles": it.troubles});
        let records = facts.records.as_ref();
        json!({
            "healthy": self.is_healthy(), "faults": self.faults, "warnings": self.warnings,
            "cluster": facts.cluster_name, "node": facts.node, "state": facts.standing,
            "kubernetesVersion": facts.version, "components": Vec::from_iter(facts.components.iter().map(component)),
            "services": Vec::from_iter(facts.parts.iter().map(part)), "workloads": self.workloads_work(),
            "workloadsStarting": facts.workloads.as_ref().is_some_and(|it| !it.starting.is_empty()),
            "trial": facts.trial_programs.map(|programs| json!({"programs": programs, "since": facts.trial_since()})),
            "etcd": etcd, "nodes": facts.nodes, "lacksWorkers": facts.workers_error.is_some(),
            "operation": facts.operation, "rehearsal": facts.rehearsal,
            "nearestExpiry": facts.nearest_expiry().map(|(path, time)| json!({"path": path, "time": time})),
            "dataClusterId": facts.cluster_id.map(|id| format!("{id:x}")),
            "fence": facts.fence.as_ref().map(|it| json!({"since": it.since, "successor": it.hosts})),
            "unchecked": self.unchecked, "disks": facts.disks, "otherHosts": Vec::from_iter(peers),
            "stream": facts.streaming().map(|streaming| streaming.json(facts.now)),
            "restorable": facts.is_restorable(),
            "restores": facts.restorable.as_ref().and_then(|it| it.reached.as_ref()),
            "repositoryOpens": facts.repository.opens(),
            "failedBackup": facts.failed_backup(), "failedDrill": facts.failed_drill(),
            "lastBackup": records.map(|records| &records.backup), "lastDrill": records.map(|records| &records.drill),
        })
    }
}
