//! CoreDNS on several hosts, with replicas to suit.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::Patch;
use serde_json::{Value, json};

use super::objects::{MANAGER, Objects};
use crate::{cluster::Api, config::Settings, kubeadm::render::core_dns_spread};

const MOST: u64 = 3;

/// Sets the replicas, and adds the spread to a Deployment that has none.
pub async fn spread(api: &Api, settings: &Settings) -> Result<()> {
    if !settings.tuning.core_dns {
        return Ok(());
    }
    let objects = Objects::new(api, Duration::from_secs(60));
    let kind = objects.kind(Some("apps/v1"), "Deployment", "coredns").await?;
    let Some(deployment) = objects.get(&kind, "kube-system", "coredns").await? else { return Ok(()) };
    let nodes = api.list::<Value>("/api/v1/nodes").await.context("cannot count the nodes for CoreDNS")?;
    let is_spread = deployment["spec"]["template"]["spec"]["topologySpreadConstraints"].is_array();
    let mut patch = if is_spread { json!({}) } else { core_dns_spread() };
    patch["spec"]["replicas"] = json!(replicas(&deployment, &nodes));
    objects.patch(&kind, "kube-system", "coredns", Patch::Strategic(&patch), MANAGER).await.map(drop)
}

/// One for each node that can run it. More than the agent ever sets is somebody's choice, or an autoscaler's.
fn replicas(deployment: &Value, nodes: &[Value]) -> u64 {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let tolerations = list(&deployment["spec"]["template"]["spec"]["tolerations"]);
    let admits = |taint: &Value| {
        // Kubernetes and network plugins taint a node while it starts or is drained.
        let key = taint["key"].as_str().unwrap_or_default();
        let passes =
            key.starts_with("node.kubernetes.io/") || key.ends_with("not-ready") || key.ends_with("/uninitialized");
        let tolerated = tolerations.iter().any(|toleration| toleration["key"].is_null() || toleration["key"] == key);
        passes || tolerated || taint["effect"] == "PreferNoSchedule"
    };
    let hosts = nodes.iter().filter(|node| list(&node["spec"]["taints"]).iter().all(admits)).count() as u64;
    deployment["spec"]["replicas"].as_u64().filter(|&chosen| chosen > MOST).unwrap_or(hosts.clamp(1, MOST))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_follow_the_nodes_that_can_run_them() {
        const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
        for (current, taints, wanted) in [
            (2, &[][..], 1),
            (2, &[CONTROL_PLANE], 1),
            (1, &[CONTROL_PLANE, "node.kubernetes.io/not-ready"], 2),
            (3, &[CONTROL_PLANE, "dedicated", "dedicated"], 1),
            (2, &[CONTROL_PLANE; 5], 3),
            (8, &[CONTROL_PLANE], 8),
        ] {
            let pod = json!({"spec": {"tolerations": [{"key": CONTROL_PLANE}]}});
            let node = |key| json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}});
            let nodes: Vec<_> = taints.iter().map(node).collect();
            assert_eq!(
                replicas(&json!({"spec": {"replicas": current, "template": pod}}), &nodes),
                wanted,
                "{taints:?}"
            );
        }
    }
}
