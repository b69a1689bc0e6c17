//! A Node's labels and taints. Only what has changed in the config is applied, so an owner's own change stays.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Api,
    nodes::{CONTROL_PLANE, CORDONED, path},
};
use crate::config::{Role, Settings};

/// The annotation with the marks that were last applied.
const APPLIED: &str = "controlplane-agent/marks";
const NO_LOAD_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const CRI_SOCKET: &str = "kubeadm.alpha.kubernetes.io/cri-socket";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    labels: BTreeMap<String, String>,
    taints: Vec<Value>,
}

impl Marks {
    pub fn of(settings: &Settings) -> Self {
        let mut labels = if settings.node.role == Role::ControlPlane { Self::usual().labels } else { BTreeMap::new() };
        labels.extend(settings.node.labels.clone());
        Self { labels, taints: settings.node.taints.clone() }
    }

    /// What kubeadm gives a control plane.
    pub fn usual() -> Self {
        let taint = json!({"key": CONTROL_PLANE, "effect": "NoSchedule"});
        Self { labels: [(NO_LOAD_BALANCERS.into(), String::new())].into(), taints: vec![taint] }
    }
}

/// What the config and its owner had put on a Node, kept while a restore has deleted that Node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FormerMarks {
    marks: Marks,
    applied: Option<String>,
    is_cordoned: bool,
}

/// Whether Kubernetes itself sets a label or a taint of that key, by the machine and its state.
fn is_automatic(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let is_owners =
        key == NO_LOAD_BALANCERS || domain.starts_with("node-role.") || domain.contains("node-restriction.");
    (domain.ends_with("kubernetes.io") && !is_owners) || domain == "controlplane-agent"
}

fn taints_of(node: &Value, are_automatic: bool) -> impl Iterator<Item = Value> {
    let taints = node["spec"]["taints"].as_array().into_iter().flatten();
    taints.filter(move |it| is_automatic(it["key"].as_str().unwrap_or_default()) == are_automatic).cloned()
}

impl FormerMarks {
    fn of(node: &Value) -> Self {
        let metadata = &node["metadata"];
        let mut labels: BTreeMap<String, String> =
            serde_json::from_value(metadata["labels"].clone()).unwrap_or_default();
        labels.retain(|key, _| !is_automatic(key));
        Self {
            marks: Marks { labels, taints: taints_of(node, false).collect() },
            applied: metadata["annotations"][APPLIED].as_str().map(String::from),
            is_cordoned: node["spec"]["unschedulable"] == true && metadata["annotations"].get(CORDONED).is_none(),
        }
    }

    fn patch_for(&self, node: &Value) -> Value {
        let mut labels = json!({NO_LOAD_BALANCERS: null});
        json_patch::merge(&mut labels, &json!(self.marks.labels));
        let taints = Vec::from_iter(taints_of(node, true).chain(self.marks.taints.iter().cloned()));
        let version = &node["metadata"]["resourceVersion"];
        json!({
            "metadata": {"resourceVersion": version, "labels": labels, "annotations": {APPLIED: self.applied}},
            "spec": {"taints": taints, "unschedulable": self.is_cordoned},
        })
    }
}

/// A merge patch, and what it changes in words. `earlier` counts for a control plane with no record of its own.
fn update(node: &Value, settings: &Settings, earlier: &Marks) -> (Value, Vec<String>) {
    let (metadata, wanted) = (&node["metadata"], Marks::of(settings));
    let has_role = metadata["labels"].get(CONTROL_PLANE).is_some();
    let recorded = metadata["annotations"][APPLIED].as_str().and_then(|text| serde_json::from_str(text).ok());
    let applied: Marks = recorded.or(has_role.then(|| earlier.clone())).unwrap_or_default();
    let (mut labels, mut annotations) = (json!({}), json!({APPLIED: json!(wanted).to_string()}));
    let mut changes = Vec::new();
    if settings.node.role == Role::ControlPlane {
        // Until 1.34 `kubeadm upgrade` finds the runtime by this; on a worker, `kubeadm join` has set it.
        annotations[CRI_SOCKET] = format!("unix://{}", settings.node.cri_socket.display()).into();
        labels[CONTROL_PLANE] = "".into();
        changes.extend((!has_role).then(|| format!("sets the label {CONTROL_PLANE}")));
    }
    let has = |key: &str, value: &str| metadata["labels"][key] == value;
    for (key, value) in wanted.labels.iter().filter(|(key, value)| applied.labels.get(*key) != Some(value)) {
        labels[key] = value.as_str().into();
        changes.extend((!has(key, value)).then(|| format!("sets the label {key}")));
    }
    for (key, _) in applied.labels.iter().filter(|(key, old)| !wanted.labels.contains_key(*key) && has(key, old)) {
        labels[key] = Value::Null;
        changes.push(format!("removes the label {key}"));
    }

    let is_same = |one: &Value, other: &Value| (&one["key"], &one["effect"]) == (&other["key"], &other["effect"]);
    let key = |taint: &Value| taint["key"].as_str().unwrap_or_default().to_owned();
    let mut taints = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
    let is_retired = |taint: &mut Value| {
        applied.taints.iter().any(|old| is_same(old, taint)) && !wanted.taints.iter().any(|new| is_same(new, taint))
    };
    changes.extend(taints.extract_if(.., is_retired).map(|taint| format!("removes the taint {}", key(&taint))));
    for new in wanted.taints.iter().filter(|new| !applied.taints.contains(new)) {
        changes.extend((!taints.contains(new)).then(|| format!("sets the taint {}", key(new))));
        taints.retain(|old| !is_same(old, new));
        taints.push(new.clone());
    }
    let metadata =
        json!({"resourceVersion": metadata["resourceVersion"], "labels": labels, "annotations": annotations});
    (json!({"metadata": metadata, "spec": {"taints": taints}}), changes)
}

impl Api {
    /// What `mark_node` would change. `None` if the Node is not registered.
    pub async fn pending_marks(&self, settings: &Settings, earlier: &Marks) -> Result<Option<Vec<String>>> {
        Ok(self.get(&path(&settings.node.name)).await?.map(|node| update(&node, settings, earlier).1))
    }

    pub async fn former_marks(&self, name: &str) -> Result<Option<FormerMarks>> {
        Ok(self.get(&path(name)).await?.as_ref().map(FormerMarks::of))
    }

    pub async fn put_marks_back(&self, name: &str, former: &FormerMarks) -> Result<()> {
        let node: Value = self.get(&path(name)).await?.context("the Node is not registered")?;
        self.merge(&path(name), &former.patch_for(&node)).await.map(drop)
    }

    pub async fn mark_node(&self, settings: &Settings, earlier: &Marks) -> Result<()> {
        let path = path(&settings.node.name);
        let node: Value = self.get(&path).await?.context("the Node is not registered")?;
        self.merge(&path, &update(&node, settings, earlier).0).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_a_restore_has_deleted_gets_back_its_owners_marks_and_not_its_old_state() {
        let taint = |key: &str| json!({"key": key, "effect": "NoSchedule"});
        let node = |labels: Value, taints: Value| json!({"metadata": {"labels": labels}, "spec": {"taints": taints}});
        let mut old = node(
            json!({"disk": "ssd", "kubernetes.io/arch": "arm64"}),
            json!([taint("db"), taint("node.kubernetes.io/unreachable")]),
        );
        old["spec"]["unschedulable"] = true.into();
        let mut new = node(
            json!({"kubernetes.io/arch": "amd64", NO_LOAD_BALANCERS: ""}),
            json!([taint(CONTROL_PLANE), taint("node.kubernetes.io/not-ready")]),
        );
        let patch = FormerMarks::of(&old).patch_for(&new);
        json_patch::merge(&mut new, &patch);
        assert_eq!(new["metadata"]["labels"], json!({"disk": "ssd", "kubernetes.io/arch": "amd64"}));
        assert_eq!(
            new["spec"],
            json!({"taints": [taint("node.kubernetes.io/not-ready"), taint("db")], "unschedulable": true})
        );
    }

    #[test]
    fn the_config_changes_a_node_and_never_takes_back_what_its_owner_did() {
        let settings = |more: &str| Settings::for_tests(&format!("clusterName: a\nendpoint: a\n{more}"), "cp1");
        let mark = |node: &mut Value, config: &str| {
            let (patch, changes) = update(node, &settings(config), &Marks::usual());
            json_patch::merge(node, &patch);
            changes.join(", ").replace("node-role.kubernetes.io/", "").replace(NO_LOAD_BALANCERS, "exclude")
        };
        let mut node = json!({"metadata": {}});
        assert_eq!(
            mark(&mut node, "labels: {zone: a}"),
            "sets the label control-plane, sets the label exclude, sets the label zone, sets the taint control-plane"
        );
        let own_taint = json!([{"key": "own", "effect": "NoExecute"}]);
        let by_owner = json!({"labels": {NO_LOAD_BALANCERS: null, "zone": "b", CONTROL_PLANE: null}});
        json_patch::merge(&mut node, &json!({"metadata": by_owner, "spec": {"taints": own_taint}}));
        assert_eq!(mark(&mut node, "labels: {zone: a}"), "sets the label control-plane");
        assert_eq!(node["metadata"]["labels"], json!({CONTROL_PLANE: "", "zone": "b"}));
        let taint = "taints: [{key: new, effect: NoSchedule}]";
        assert_eq!(
            mark(&mut node, &format!("labels: {{zone: c}}\n{taint}")),
            "sets the label zone, sets the taint new"
        );
        assert_eq!(mark(&mut node, "taints: []"), "removes the label zone, removes the taint new");
        assert_eq!(node["spec"]["taints"], own_taint);

        // As kubeadm or an older agent has marked it, and then without its taint.
        assert_eq!(mark(&mut json!({"metadata": {"labels": {CONTROL_PLANE: ""}}}), ""), "");
    }
}
