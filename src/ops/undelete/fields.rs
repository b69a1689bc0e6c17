//! Which fields of an object are its user's, and which the cluster had assigned.

use serde_json::{Value, json};

use super::json::{list, text};
use crate::archive::{
    Id,
    kinds::{CLAIMS, VOLUMES},
};

/// Finalizers that belong to a deletion or to a Job that is gone.
const STALE_FINALIZERS: [&str; 3] = ["foregroundDeletion", "orphan", "batch.kubernetes.io/job-tracking"];

const BEING_DELETED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";

/// Paths with a space between their keys.
fn assigned(id: &Id, stored: &Value) -> Vec<String> {
    let under = |parent: &str, keys: &str| Vec::from_iter(keys.split(' ').map(|key| format!("{parent} {key}")));
    let annotations = |keys| under("metadata annotations", keys);
    let own = match &*id.folder {
        "deployments" => annotations("deployment.kubernetes.io/revision"),
        "daemonsets" => annotations("deprecated.daemonset.template.generation"),
        "jobs" if stored["spec"]["manualSelector"] != true => {
            let labels = |parent| under(parent, "controller-uid batch.kubernetes.io/controller-uid");
            [labels("metadata labels"), labels("spec template metadata labels"), under("spec", "selector")].concat()
        }
        // The scheduler's choice of a node is in nobody's managed fields.
        "pods"
            if list(&stored["metadata"]["managedFields"])
                .any(|it| it["fieldsV1"]["f:spec"]["f:nodeName"].is_object()) =>
        {
            under("spec", "priority ephemeralContainers")
        }
        "pods" => under("spec", "priority ephemeralContainers nodeName"),
        CLAIMS => annotations(
            "pv.kubernetes.io/bind-completed pv.kubernetes.io/bound-by-controller volume.kubernetes.io/selected-node",
        ),
        VOLUMES => [annotations("pv.kubernetes.io/bound-by-controller"), under("spec claimRef", "uid resourceVersion")]
            .concat(),
        "secrets" if is_token(stored) => {
            [annotations("kubernetes.io/service-account.uid"), under("data", "token ca.crt namespace")].concat()
        }
        _ => Vec::new(),
    };
    let metadata = "uid resourceVersion generation selfLink creationTimestamp deletionTimestamp \
                    deletionGracePeriodSeconds managedFields ownerReferences";
    [under("metadata", metadata), own].concat()
}

/// With those that a new object may get back, and an existing one keeps.
fn kept(id: &Id, stored: &Value) -> Vec<String> {
    let addresses = match &*id.folder {
        "services/specs" => vec!["spec clusterIP", "spec clusterIPs"],
        "minions" => vec!["spec podCIDR", "spec podCIDRs"],
        _ => Vec::new(),
    };
    assigned(id, stored)
        .into_iter()
        .chain(["status", "metadata finalizers"].into_iter().chain(addresses).map(String::from))
        .collect()
}

/// Its field managers, if one uses server-side apply: that one's next change would conflict with ours.
pub fn appliers(stored: &Value) -> Vec<Value> {
    let entries =
        Vec::from_iter(list(&stored["metadata"]["managedFields"]).filter(|it| it["subresource"] != "status").cloned());
    if entries.iter().any(|entry| entry["operation"] == "Apply") { entries } else { Vec::new() }
}

pub fn is_token(secret: &Value) -> bool {
    secret["type"] == "kubernetes.io/service-account-token"
}

/// A map that becomes empty goes too, as the API server would leave it out.
fn remove(object: &mut Value, path: &str) {
    let Some(map) = object.as_object_mut() else { return };
    match path.split_once(' ') {
        None => drop(map.remove(path)),
        Some((key, rest)) => {
            map.get_mut(key).into_iter().for_each(|inner| remove(inner, rest));
            if matches!(key, "annotations" | "labels" | "data") && map.get(key) == Some(&json!({})) {
                map.remove(key);
            }
        }
    }
}

fn without(mut object: Value, paths: &[String]) -> Value {
    paths.iter().for_each(|path| remove(&mut object, path));
    object
}

/// Without its owners. A custom resource keeps its status, though the API server drops one that is a subresource.
pub fn to_create(id: &Id, stored: &Value) -> Value {
    let mut object = without(stored.clone(), &assigned(id, stored));
    if id.definition().is_none() {
        remove(&mut object, "status");
    }
    if let Some(finalizers) = object.pointer_mut("/metadata/finalizers").and_then(Value::as_array_mut) {
        finalizers.retain(|name| !STALE_FINALIZERS.contains(&text(name)));
    }
    object
}

/// The live object and the stored one, with only what counts as a difference.
pub fn comparable(id: &Id, live: &Value, stored: &Value) -> [Value; 2] {
    let paths = kept(id, stored);
    [live, stored].map(|object| without(object.clone(), &paths))
}

/// The stored object in the place of the live one.
pub fn to_overwrite(id: &Id, live: &Value, stored: &Value) -> Value {
    let paths = kept(id, stored);
    let mut object = without(stored.clone(), &paths);
    for path in paths {
        let value = path.split(' ').fold(live, |value, key| &value[key]);
        if !value.is_null() {
            *path.split(' ').fold(&mut object, |value, key| &mut value[key]) = value.clone();
        }
    }
    object
}

/// Kubernetes makes one in each new namespace, and so there is nothing of a user's to overwrite.
pub fn is_blank_default_account(id: &Id, live: &Value, stored: &Value) -> bool {
    let blank = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": id.namespace}});
    live["metadata"]["uid"] != stored["metadata"]["uid"] && comparable(id, live, stored)[0] == blank
}

/// A patch that makes a VolumeSnapshotContent wait for the snapshot of its name.
pub fn content_release() -> Value {
    let reference = json!({"uid": null, "resourceVersion": null});
    json!({"metadata": {"annotations": {BEING_DELETED: null}}, "spec": {"volumeSnapshotRef": reference}})
}

/// The status for an object of that generation. What the operator had seen then it has seen now, and nothing else.
pub fn status_for(stored: &Value, generation: &Value) -> Value {
    fn renumber(value: &mut Value, (old, new): (&Value, &Value)) {
        match value {
            Value::Array(list) => list.iter_mut().for_each(|inner| renumber(inner, (old, new))),
            Value::Object(map) => map.iter_mut().for_each(|(key, inner)| match key == "observedGeneration" {
                true if inner.is_number() => *inner = if inner == old { new.clone() } else { 0.into() },
                _ => renumber(inner, (old, new)),
            }),
            _ => {}
        }
    }
    let mut status = stored["status"].clone();
    renumber(&mut status, (&stored["metadata"]["generation"], generation));
    status
}

/// The completions of a Job that had not finished. It is made suspended, and starts once it has them again.
pub fn progress(id: &Id, stored: &Value) -> Option<Value> {
    let status = &stored["status"];
    (id.folder == "jobs" && status["succeeded"].as_u64() > Some(0))
        .then(|| json!({"succeeded": status["succeeded"], "completedIndexes": status["completedIndexes"]}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_object_has_nothing_that_the_cluster_had_assigned() {
        let pinned = json!([{"fieldsV1": {"f:spec": {"f:nodeName": {}}}}]);
        let labels = json!({"controller-uid": "u", "app": "a"});
        for (folder, stored, expected) in [
            (
                "configmaps",
                json!({"metadata": {"uid": "u", "finalizers": ["orphan", "a/b"]}, "data": {"uid": ""}, "status": {}}),
                json!({"metadata": {"finalizers": ["a/b"]}, "data": {"uid": ""}}),
            ),
            (
                "lab.test/tills",
                json!({"spec": {"selector": {}}, "status": 1}),
                json!({"spec": {"selector": {}}, "status": 1}),
            ),
            ("pods", json!({"spec": {"nodeName": "w6", "priority": 0}}), json!({"spec": {}})),
            (
                "pods",
                json!({"metadata": {"managedFields": pinned}, "spec": {"nodeName": "w6"}}),
                json!({"metadata": {}, "spec": {"nodeName": "w6"}}),
            ),
            (
                "jobs",
                json!({"spec": {"selector": {}, "template": {"metadata": {"labels": labels}}}}),
                json!({"spec": {"template": {"metadata": {"labels": {"app": "a"}}}}}),
            ),
            (
                "secrets",
                json!({"type": "kubernetes.io/service-account-token", "data": {"token": "t"}}),
                json!({"type": "kubernetes.io/service-account-token"}),
            ),
            ("secrets", json!({"data": {"token": "t"}}), json!({"data": {"token": "t"}})),
        ] {
            assert_eq!(to_create(&Id::new(folder, "shop", "x"), &stored), expected);
        }
    }

    #[test]
    fn an_overwritten_object_keeps_its_identity_and_then_compares_equal() {
        let id = Id::new("services/specs", "shop", "web");
        let stored = json!({"metadata": {"uid": "old", "labels": {"a": "1"}}, "spec": {"clusterIP": "1", "type": "A"}});
        let live =
            json!({"metadata": {"uid": "new", "annotations": {"b": "2"}}, "spec": {"clusterIP": "2"}, "status": 3});
        let result = to_overwrite(&id, &live, &stored);
        let spec = json!({"clusterIP": "2", "type": "A"});
        assert_eq!(result, json!({"metadata": {"uid": "new", "labels": {"a": "1"}}, "spec": spec, "status": 3}));
        let [now, then] = comparable(&id, &result, &stored);
        assert_eq!(now, then);
    }

    #[test]
    fn a_status_has_seen_the_new_generation_only_if_it_had_seen_the_old_one() {
        let status =
            |own: u8, inner: u8| json!({"observedGeneration": own, "conditions": [{"observedGeneration": inner}]});
        let stored = json!({"metadata": {"generation": 7}, "status": status(7, 1)});
        assert_eq!(status_for(&stored, &1.into()), status(1, 0));
    }
}
