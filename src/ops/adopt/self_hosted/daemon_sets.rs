//! Taking a DaemonSet off one Node while its other pods stay as they are.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    cluster::Api,
    ops::adopt::{
        describe::{is_control_plane, name_of},
        fit::items,
        observe::{SYSTEM, SYSTEM_APPS},
    },
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

pub fn path(set: &str) -> String {
    format!("{SYSTEM_APPS}/daemonsets/{set}")
}

pub fn node_of(pod: &Value) -> &str {
    pod["spec"]["nodeName"].as_str().unwrap_or_default()
}

pub async fn system_pods(api: &Api) -> Result<Vec<Value>> {
    api.list(&format!("{SYSTEM}/pods")).await
}

pub fn pods_of<'a>(pods: &'a [Value], set: &str) -> impl Iterator<Item = &'a Value> {
    let is_owner = move |owner: &Value| owner["kind"] == "DaemonSet" && owner["name"] == set;
    pods.iter().filter(move |pod| items(&pod["metadata"]["ownerReferences"]).any(is_owner))
}

fn terms(set: &Value) -> &Value {
    &set["spec"]["template"]["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
}

/// `None` when the DaemonSet is as wanted already.
fn exclusion(set: &Value, node: &str, excluded: bool) -> Option<Value> {
    let rule = json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    // A Node needs to match only one term, so the rule goes into each.
    let mut new = terms(set).as_array().cloned().unwrap_or_else(|| vec![json!({})]);
    if new.iter().all(|term| items(&term["matchFields"]).any(|it| *it == rule) == excluded) {
        return None;
    }
    for term in &mut new {
        let others = items(&term["matchFields"]).filter(|it| **it != rule).cloned();
        term["matchFields"] = others.chain(excluded.then(|| rule.clone())).collect();
    }
    new.retain(|term| *term != json!({"matchFields": []}));
    let required = (!new.is_empty()).then(|| json!({"nodeSelectorTerms": new}));
    Some(json!({
        "metadata": {"resourceVersion": set["metadata"]["resourceVersion"]},
        "spec": {
            // Or the new template would restart the other hosts' pods.
            "updateStrategy": {"type": "OnDelete", "rollingUpdate": null},
            "template": {"spec": {"affinity": {"nodeAffinity": {REQUIRED: required}}}},
        },
    }))
}

pub async fn exclude(api: &Api, set: &str, node: &str, excluded: bool) -> Result<()> {
    match api.get(&path(set)).await?.and_then(|set: Value| exclusion(&set, node, excluded)) {
        Some(patch) => api.merge(&path(set), &patch).await.map(drop),
        None => Ok(()),
    }
}

pub fn has_static_pod(pods: &[Value], component: &str, node: &str) -> bool {
    let is_ready =
        |pod: &Value| items(&pod["status"]["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True");
    let is_mirror = |pod: &Value| pod["metadata"]["annotations"].get("kubernetes.io/config.mirror").is_some();
    pods.iter().any(|pod| name_of(pod) == format!("{component}-{node}") && is_mirror(pod) && is_ready(pod))
}

/// The hosts that the DaemonSet serves, has served or should serve, and that have no ready static pod in its place.
pub fn waiting_hosts(set: &Value, component: &str, nodes: &[Value], pods: &[Value]) -> BTreeSet<String> {
    let served: Vec<_> = pods_of(pods, name_of(set)).map(node_of).collect();
    let rules = || items(terms(set)).flat_map(|term| items(&term["matchFields"]));
    let is_host = |node: &&Value| {
        let name = name_of(node);
        is_control_plane(node) || served.contains(&name) || rules().any(|rule| rule["values"] == json!([name]))
    };
    let hosts = nodes.iter().filter(is_host).map(name_of);
    hosts.filter(|host| served.contains(host) || !has_static_pod(pods, component, host)).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(mut set: Value, changes: &[(&str, bool)]) -> Value {
        for (node, excluded) in changes {
            let patch = exclusion(&set, node, *excluded).unwrap();
            json_patch::merge(&mut set, &patch);
            assert_eq!(exclusion(&set, node, *excluded), None);
        }
        set
    }

    #[test]
    fn a_node_is_excluded_from_every_term_and_can_be_let_in_again() {
        assert_eq!(terms(&edited(json!({}), &[("a", true), ("a", false)])), &Value::Null);
        let own = json!({REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [1]}, {"matchExpressions": [2]}]}});
        let set = json!({"spec": {"template": {"spec": {"affinity": {"nodeAffinity": own}}}}});
        let set = edited(set, &[("a", true), ("b", true), ("a", false)]);
        let rule = json!([{"key": "metadata.name", "operator": "NotIn", "values": ["b"]}]);
        assert_eq!(terms(&set), &json!([1, 2].map(|n| json!({"matchExpressions": [n], "matchFields": rule}))));
    }

    #[test]
    fn a_daemon_set_waits_for_every_host_also_one_that_is_down() {
        let set = edited(json!({"metadata": {"name": "x"}}), &[("done", true), ("unready", true)]);
        let mut nodes =
            ["done", "unready", "served", "worker"].map(|name| json!({"metadata": {"name": name}})).to_vec();
        nodes.push(json!({"metadata": {"name": "down", "labels": {"node-role.kubernetes.io/master": ""}}}));
        let mirror = |name, ready| {
            let metadata = json!({"name": name, "annotations": {"kubernetes.io/config.mirror": ""}});
            json!({"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": ready}]}})
        };
        let old = json!({"metadata": {"ownerReferences": [{"kind": "DaemonSet", "name": "x"}]}, "spec": {"nodeName": "served"}});
        let pods = [mirror("x-done", "True"), mirror("x-unready", "False"), mirror("x-served", "True"), old];
        assert_eq!(Vec::from_iter(waiting_hosts(&set, "x", &nodes, &pods)), ["down", "served", "unready"]);
    }
}
