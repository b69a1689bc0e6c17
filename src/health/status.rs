//! The facts with their findings.

use serde_json::{Value, json};

use super::{
    facts::{Facts, Health},
    findings::{self, Finding},
    observe,
};
use crate::{etcd::Member, fleet::Diagnosis};

pub struct Status {
    pub facts: Facts,
    /// Causes come before their effects.
    pub faults: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

impl Status {
    pub async fn look(diagnosis: &Diagnosis) -> Self {
        Self::of(Box::pin(observe::observe(diagnosis)).await)
    }

    pub fn of(facts: Facts) -> Self {
        let findings::Findings { faults, warnings } = findings::judge(&facts);
        Self { facts, faults, warnings }
    }

    pub fn is_healthy(&self) -> bool {
        self.faults.is_empty()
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
        let component = |(name, health): &(String, Health)| json!({"name": name, "healthy": health.is_healthy()});
        let records = facts.records.as_ref();
        json!({
            "healthy": self.is_healthy(), "faults": self.faults, "warnings": self.warnings,
            "cluster": facts.cluster_name, "node": facts.node, "state": facts.standing,
            "kubernetesVersion": facts.version, "components": Vec::from_iter(facts.components.iter().map(component)),
            "etcd": etcd, "nodes": facts.nodes, "operation": facts.operation,
            "nearestExpiry": facts.nearest_expiry().map(|(path, time)| json!({"path": path, "time": time})),
            "lastBackup": records.map(|records| &records.backup), "lastDrill": records.map(|records| &records.drill),
        })
    }
}
