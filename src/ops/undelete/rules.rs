//! What is left to controllers, and the order of the rest.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    Action, Item,
    item::{list, text},
};
use crate::archive::{
    Id,
    kinds::{CLAIMS, CRDS, NAMESPACES, VOLUMES},
};

/// The rank of workloads and custom resources without an owner.
const ORDINARY: usize = 3;

pub fn why_skipped(id: &Id, object: &Value, is_named: bool) -> Option<String> {
    let (metadata, status) = (&object["metadata"], &object["status"]);
    let controller = list(&metadata["ownerReferences"]).find(|owner| owner["controller"] == true);
    let controller = controller.map(|owner| format!("{} {}", text(&owner["kind"]), text(&owner["name"])));
    let is_true = |name| list(&status["conditions"]).any(|it| it["type"] == name && it["status"] == "True");
    let manager = |label: &str| text(&metadata["labels"][label]);
    let reason = match &*id.folder {
        "jobs" if ["Complete", "Failed", "SuccessCriteriaMet", "FailureTarget"].into_iter().any(is_true) => {
            "it had finished, and would run again"
        }
        "jobs" if controller.as_ref().is_some_and(|it| it.starts_with("CronJob ")) => "its CronJob starts the next one",
        "pods" if matches!(text(&status["phase"]), "Succeeded" | "Failed") => "it had finished, and would run again",
        "pods" | "replicasets" | "controllerrevisions" if controller.is_some() => {
            return controller.map(|controller| format!("left to {controller}"));
        }
        "endpointslices" if manager("endpointslice.kubernetes.io/managed-by").ends_with(".k8s.io") => {
            "Kubernetes makes it"
        }
        "services/endpoints" if is_written_by_kubernetes(metadata) => "Kubernetes makes it",
        "configmaps" if id.name == "kube-root-ca.crt" => "Kubernetes makes it",
        "leases" | "events" | "csistoragecapacities" | "volumeattachments" | "podcertificaterequests" if !is_named => {
            "it held only for that moment"
        }
        _ if metadata["deletionTimestamp"].is_string() && !is_named => "it was being deleted already",
        _ => return None,
    };
    Some(reason.into())
}

fn is_written_by_kubernetes(metadata: &Value) -> bool {
    list(&metadata["managedFields"]).any(|entry| entry["manager"] == "kube-controller-manager")
}

/// Also skips each object whose owners are all skipped.
pub fn skip_dependents(items: &mut [Item]) {
    loop {
        let skipped = items.iter().filter(|item| item.action == Action::Skip);
        let skipped = HashMap::<_, _>::from_iter(skipped.map(|item| (item.outline.uid.clone(), item.id.to_string())));
        let mut has_changed = false;
        for item in items.iter_mut().filter(|item| item.action != Action::Skip) {
            let owners: Option<Vec<_>> = item.outline.owners.iter().map(|uid| skipped.get(uid)).collect();
            if let Some(owner) = owners.as_ref().and_then(|owners| owners.first()) {
                item.set(Action::Skip, format!("it belongs to {owner}, which is skipped"));
                has_changed = true;
            }
        }
        if !has_changed {
            return;
        }
    }
}

/// Owners come first, but for what their controllers would otherwise make anew: an empty volume, or another password.
/// What can reject other objects comes last.
pub fn put_in_order(items: &mut [Item]) {
    let fixed = |item: &Item| match &*item.id.folder {
        CRDS | NAMESPACES | "priorityclasses" | "storageclasses" => Some(0),
        VOLUMES | "configmaps" | "secrets" | "serviceaccounts" | "limitranges" | "networkpolicies" => Some(1),
        "roles" | "rolebindings" | "clusterroles" | "clusterrolebindings" => Some(1),
        CLAIMS | "services/specs" => Some(2),
        "resourcequotas" | "apiregistration.k8s.io/apiservices" => Some(usize::MAX),
        _ if item.id.group() == Some("admissionregistration.k8s.io") => Some(usize::MAX),
        _ => None,
    };
    items.iter_mut().for_each(|item| item.rank = fixed(item).unwrap_or(ORDINARY));
    // Owners can form a circle, so the depth is bounded.
    for _ in 0..8 {
        let ordinary = items.iter().filter(|item| fixed(item).is_none());
        let ranks = HashMap::<_, _>::from_iter(ordinary.map(|item| (item.outline.uid.clone(), item.rank)));
        for item in items.iter_mut().filter(|item| fixed(item).is_none()) {
            item.rank = item.outline.owners.iter().filter_map(|uid| ranks.get(uid)).max().map_or(ORDINARY, |it| it + 1);
        }
    }
    items.sort_by(|a, b| (a.rank, &a.id).cmp(&(b.rank, &b.id)));
}

/// Whether it exists, and still names an owner that is gone and comes back with a new UID.
pub fn is_orphan(item: &Item, items: &[Item]) -> bool {
    let is_replaced =
        |owner: &Item| owner.action != Action::Skip && owner.live_uid.as_ref() != Some(&owner.outline.uid);
    item.live_owners.iter().any(|uid| items.iter().any(|owner| owner.outline.uid == *uid && is_replaced(owner)))
}

/// A claim that has not come back, for which this StatefulSet would make an empty one.
pub fn missing_claim<'a>(set: &Item, items: &'a [Item]) -> Option<&'a Item> {
    let is_its = |claim: &Item| {
        let numbers = set.outline.storage.iter().filter_map(|start| claim.id.name.strip_prefix(start));
        claim.id.namespace == set.id.namespace && numbers.into_iter().any(|rest| rest.parse::<u32>().is_ok())
    };
    let claims = items.iter().filter(|item| set.id.folder == "statefulsets" && item.id.folder == CLAIMS);
    claims.filter(|claim| claim.action == Action::Blocked && claim.live_uid.is_none()).find(|claim| is_its(claim))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn owned(kind: &str) -> Value {
        json!({"metadata": {"ownerReferences": [{"kind": kind, "name": "web", "controller": true}]}})
    }

    #[test]
    fn what_controllers_rebuild_and_what_had_finished_is_skipped() {
        let job = |condition: &str| json!({"status": {"conditions": [{"type": condition, "status": "True"}]}});
        let slice = |by: &str| json!({"metadata": {"labels": {"endpointslice.kubernetes.io/managed-by": by}}});
        for (folder, object, expected) in [
            ("pods", owned("ReplicaSet"), "left to ReplicaSet web"),
            ("pods", json!({"status": {"phase": "Running"}}), ""),
            ("pods", json!({"status": {"phase": "Succeeded"}}), "it had finished"),
            ("replicasets", json!({}), ""),
            ("deployments", owned("Till"), ""),
            ("jobs", job("Complete"), "it had finished"),
            ("jobs", job("Suspended"), ""),
            ("jobs", owned("CronJob"), "its CronJob"),
            ("endpointslices", slice("endpointslice-controller.k8s.io"), "Kubernetes makes"),
            ("endpointslices", slice("admins"), ""),
            ("services/endpoints", json!({"metadata": {"managedFields": [{"manager": "kubectl"}]}}), ""),
            ("leases", json!({}), "it held only"),
            ("lab.test/jobs", job("Complete"), ""),
            ("secrets", json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}), "it was being deleted"),
        ] {
            let reason = why_skipped(&Id::new(folder, "shop", "x"), &object, false).unwrap_or_default();
            assert!(reason.starts_with(expected) && reason.is_empty() == expected.is_empty(), "{object}: {reason}");
        }
    }

    #[test]
    fn owners_come_first_but_after_data_and_a_skipped_owner_takes_its_dependents_along() {
        let item = |(folder, name, owner): (&str, &str, &str)| {
            let owners = Vec::from_iter((!owner.is_empty()).then(|| json!({"uid": owner})));
            Item::new(Id::new(folder, "shop", name), &json!({"metadata": {"uid": name, "ownerReferences": owners}}))
        };
        let mut items = [
            ("resourcequotas", "quota", ""),
            ("deployments", "app", "till"),
            ("a.test/tills", "till", "store"),
            ("z.test/stores", "store", ""),
            ("secrets", "password", "till"),
            (CLAIMS, "scratch", "pod"),
            ("pods", "pod", "app"),
        ]
        .map(item);
        items[6].action = Action::Skip;
        skip_dependents(&mut items);
        put_in_order(&mut items);
        let made = items.iter().filter(|item| item.action == Action::Create).map(|item| &*item.id.name);
        assert_eq!(Vec::from_iter(made), ["password", "store", "till", "app", "quota"]);
    }
}
