//! `status`: what is healthy, what is not, and what to do. It only reads.

mod facts;
mod findings;
mod observe;
#[cfg(test)]
mod tests;
mod vantage;

use std::time::{Duration, Instant};

use anyhow::Result;
use facts::Health;
pub use facts::{Facts, Standing};
pub use findings::Finding;
use serde_json::{Value, json};
pub(super) use vantage::Vantage;

use super::Agent;
use crate::{
    engine::events::{Event, emit},
    etcd::Member,
};

pub struct Status {
    pub facts: Facts,
    /// Causes come before their effects.
    pub faults: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

pub async fn look(agent: &Agent) -> Result<Status> {
    Ok(Status::of(observe::observe(&Vantage::find(agent)?).await))
}

/// Looks until all is well and no operation is running, or for as long as `recovery.patience`.
pub async fn wait(agent: &Agent) -> Result<Status> {
    let (began, mut said) = (Instant::now(), String::new());
    loop {
        let vantage = Vantage::find(agent)?;
        let status = Status::of(observe::observe(&vantage).await);
        let running = status.facts.operation.as_ref().filter(|operation| operation.running);
        let obstacle = (running.map(|operation| format!("`agent {}` is running", operation.command)))
            .or(status.faults.first().map(|fault| fault.problem.clone()));
        let Some(seen) = obstacle.filter(|_| began.elapsed() < vantage.session.settings.recovery.patience) else {
            return Ok(status);
        };
        if seen != said {
            said.clone_from(&seen);
            emit(Event::Waiting { what: "a healthy host".into(), seen });
        }
        tokio::time::sleep((began.elapsed() / 30).clamp(Duration::from_millis(250), Duration::from_secs(5))).await;
    }
}

impl Status {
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
            let pulse = member.pulse.as_ref();
            json!({
                "name": member.label(), "learner": member.learner, "leader": member.is_leader(),
                "serving": member.is_serving(), "version": pulse.map(|pulse| pulse.version),
                "bytes": pulse.map(|pulse| pulse.size), "alarms": pulse.map(|pulse| &pulse.alarms),
            })
        };
        let etcd = facts.cluster().map(|cluster| {
            json!({
                "clusterId": format!("{:x}", cluster.id), "hasQuorum": cluster.has_quorum(), "quotaBytes": facts.quota,
                "members": Vec::from_iter(cluster.members.iter().map(member)),
            })
        });
        let component = |(name, health): &(String, Health)| json!({"name": name, "healthy": health.is_well()});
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
