//! CoreDNS: installing and updating it, on several hosts and with replicas to suit.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::api::Patch;
use serde_json::{Value, json};

use super::objects::{MANAGER, Objects};
use crate::{
    base::{events, wait_for},
    cluster::Api,
    config::{Settings, Version},
    kubeadm::render::core_dns_spread,
};

const MOST: u64 = 3;
const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";
const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/coredns";
/// The last release that removed something from the Corefile's syntax.
const COREFILE_SINCE: Version = Version::new(1, 8, 0);
/// For the pod network to start on a host that has just joined.
const NODE_START: Duration = Duration::from_secs(60);

/// Whether the deployed CoreDNS is so old that kubeadm must migrate its Corefile.
pub async fn needs_migration(api: &Api) -> Result<bool> {
    let deployment: Value = api.get(DEPLOYMENT).await?.unwrap_or_default();
    let image = deployment["spec"]["template"]["spec"]["containers"][0]["image"].as_str();
    Ok(image.and_then(Version::of_image).is_some_and(|version| version < COREFILE_SINCE))
}

pub async fn corefile(api: &Api) -> Result<Option<String>> {
    let config_map: Value = api.get(CONFIG_MAP).await?.unwrap_or_default();
    Ok(config_map["data"]["Corefile"].as_str().map(String::from))
}

pub async fn set_corefile(api: &Api, text: &str) -> Result<()> {
    api.merge(CONFIG_MAP, &json!({"data": {"Corefile": text}})).await.map(drop)
}

/// Applies the objects that kubeadm has printed. kubeadm's own phase fails on a deployed tag that it does not know, and
/// overwrites a Corefile that differs from a stock one only in its upstream resolver.
pub async fn install(api: &Api, objects: &[Value]) -> Result<()> {
    // The Deployment goes last, so that its pods find their account and their Corefile.
    let (deployments, others): (Vec<_>, Vec<_>) = objects.iter().partition(|object| object["kind"] == "Deployment");
    for object in others.into_iter().chain(deployments) {
        let path = api.path_of(object).await?;
        let Some(existing) = api.get::<Value>(&path).await? else {
            api.create(path.rsplit_once('/').map_or("", |(collection, _)| collection), object).await?;
            continue;
        };
        let mut object = object.clone();
        match object["kind"].as_str() {
            Some("ConfigMap" | "Service" | "ServiceAccount") => continue,
            Some("Deployment") => object["spec"]["replicas"] = existing["spec"]["replicas"].clone(),
            _ => {}
        }
        api.replace(&path, &object).await?;
    }
    Ok(())
}

/// A replica that is added before the new host is Ready lands beside another, and stays there.
pub async fn await_node(api: &Api, name: &str) -> Result<()> {
    // With no Ready node there is no pod network yet, and nothing to wait for.
    if !api.nodes().await?.iter().any(|node| node.ready) {
        return Ok(());
    }
    let ready = wait_for("this Node to be Ready", NODE_START, async || {
        let node: Value = api.get(&format!("/api/v1/nodes/{name}")).await?.unwrap_or_default();
        ensure!(!list(&node["spec"]["taints"]).iter().any(is_starting), "its pod network is not ready");
        Ok(())
    });
    if ready.await.is_err() {
        events::note("this Node is not Ready yet; once it is, `agent addons` gives it a replica of CoreDNS");
    }
    Ok(())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Kubernetes, a network plugin or a cloud provider taints a node while it starts.
fn is_starting(taint: &Value) -> bool {
    taint["key"].as_str().is_some_and(|key| key.ends_with("not-ready") || key.ends_with("/uninitialized"))
}

/// Sets the replicas, and adds the spread to a Deployment that has none.
pub async fn spread(api: &Api, settings: &Settings) -> Result<()> {
    if !settings.tuning.core_dns {
        return Ok(());
    }
    let objects = Objects::new(api, Duration::from_secs(60));
    let kind = objects.kind(Some("apps/v1"), "Deployment", "coredns").await?;
    let Some(deployment) = objects.get(&kind, "kube-system", "coredns").await? else { return Ok(()) };
    let taints = |node: Value| json!({"spec": {"taints": node["spec"]["taints"]}});
    let nodes =
        api.list_parts(crate::cluster::nodes::NODES, taints).await.context("cannot count the nodes for CoreDNS")?;
    let is_spread = deployment["spec"]["template"]["spec"]["topologySpreadConstraints"].is_array();
    let mut patch = if is_spread { json!({}) } else { core_dns_spread() };
    patch["spec"]["replicas"] = json!(replicas(&deployment, &nodes));
    objects.patch(&kind, "kube-system", "coredns", Patch::Strategic(&patch), MANAGER).await.map(drop)
}

/// One for each node that can run it now. A node that is down for the moment keeps its replica, and gets no new one.
/// More than the agent ever sets is somebody's choice, or an autoscaler's.
fn replicas(deployment: &Value, nodes: &[Value]) -> u64 {
    let tolerations = list(&deployment["spec"]["template"]["spec"]["tolerations"]);
    let is_tolerated = |taint: &Value| {
        taint["effect"] == "PreferNoSchedule"
            || tolerations.iter().any(|toleration| toleration["key"].is_null() || toleration["key"] == taint["key"])
    };
    let is_temporary = |taint: &Value| {
        is_starting(taint) || taint["key"].as_str().is_some_and(|key| key.starts_with("node.kubernetes.io/"))
    };
    let count = |admits: &dyn Fn(&Value) -> bool| {
        nodes.iter().filter(|node| list(&node["spec"]["taints"]).iter().all(admits)).count() as u64
    };
    let (now, later) = (count(&is_tolerated), count(&|taint| is_tolerated(taint) || is_temporary(taint)));
    match deployment["spec"]["replicas"].as_u64().unwrap_or(1) {
        chosen if chosen > MOST => chosen,
        // Before there is a pod network, all nodes are waiting for it together.
        _ if now == 0 => later.clamp(1, MOST),
        current => now.max(current.min(later)).min(MOST),
    }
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
            (1, &[CONTROL_PLANE, "node.kubernetes.io/not-ready"], 1),
            (1, &["node.kubernetes.io/not-ready"; 2], 2),
            (2, &[CONTROL_PLANE, "node.kubernetes.io/unreachable"], 2),
            (1, &[CONTROL_PLANE, CONTROL_PLANE, "node.kubernetes.io/unschedulable"], 2),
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
