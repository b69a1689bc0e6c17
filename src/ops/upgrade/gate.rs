//! Before each host takes a new minor, the cluster must keep its promises.

use std::time::Duration;

use anyhow::bail;

use crate::{
    base::{Refusal, wait_for},
    driver::{Recovery, Step, Work},
    fleet::Diagnosis,
    health::Status,
    node::risks::Risk,
};

/// For what the last host's restart has disturbed.
const SETTLING: Duration = Duration::from_secs(90);
const PROMISES: [&str; 6] = ["endpoint", "fork", "network", "node", "old-credentials", "two-clusters"];

/// A host that `backs_up` next makes the cluster restorable by that, or fails.
pub fn check_promises(backs_up: bool) -> Step {
    let description = "check that workloads work and the cluster can be restored";
    Step::new("check-promises", description, Recovery::Check, async move |Work { session, .. }| {
        let kept = wait_for("a healthy cluster", SETTLING, async || {
            let diagnosis = Diagnosis::find(&session.agent)?;
            let status = if backs_up { Status::glance(&diagnosis).await } else { Status::look(&diagnosis).await };
            let is_promise = |kind: &str| PROMISES.contains(&kind) || (kind == "restorable" && !backs_up);
            let of_workloads = status.facts.workloads.iter().flat_map(|workloads| &workloads.faults);
            match status.faults.iter().filter(|fault| is_promise(&fault.kind)).chain(of_workloads).next() {
                Some(fault) => bail!("{}; {}", fault.problem, fault.remedy),
                None => Ok(()),
            }
        });
        let remedy = format!("If the upgrade is meant to fix this, pass {}", Risk::Faults.option());
        Ok(kept.await.map_err(|error| Refusal::new(format!("the rollout stops at this host: {error:#}\n{remedy}")))?)
    })
}
