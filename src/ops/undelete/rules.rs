//! What is left to controllers, and the order of the rest.

use std::collections::HashMap;

use serde_json::Value;

use super::{
    Action, Item,
    finished::{has_succeeded, is_finished},
    json::{list, text},
};
use crate::archive::{
    Id,
    kinds::{CLAIMS, CRDS, NAMESPACES, SNAPSHOT_CONTENTS, VOLUMES},
};

/// The rank of workloads and custom resources without an owner.
const ORDINARY: usize = 5;
const FINISHED: &str = "it had finished, and would run again";
const LEFT_TO_OWNER: &str = "its owner makes the one that it needs";

pub fn why_skipped(id: &Id, object: &Value, is_named: bool) -> Option<String> {
    let metadata = &object["metadata"];
    let controller = list(&metadata["ownerReferences"]).find(|owner| owner["controller"] == true);
    let controller = controller.map(|owner| format!("{} {}", text(&owner["kind"]), text(&owner["name"])));
    let manager = |label: &str| text(&metadata["labels"][label]);
    let reason = match &*id.folder {
        "jobs" | "pods" if is_finished(id, object) => FINISHED,
        "jobs" if controller.as_ref().is_some_and(|it| it.starts_with("CronJob ")) => "its CronJob starts the next one",
        "pods" | "controllerrevisions" if controller.is_some() => {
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

/// `last` is the object's last version, from after the moment that is brought back.
pub fn learn_outcome(item: &mut Item, last: &Value) {
    if item.id.definition().is_some() {
        if is_finished(&item.id, last) {
            item.amend("/status", last["status"].clone());
            (item.outline.is_finished, item.outline.has_status) = (true, true);
        }
    } else if has_succeeded(last) {
        item.set(Action::Skip, "it finished after that moment, and would run again");
    } else {
        // A failure does not count, since the deletion of its pods may have caused it. A Job's completions do.
        item.amend("/status", last["status"].clone());
    }
}

/// A Deployment makes the ReplicaSet of its template, unless it is paused. It never makes the older one that still had
/// the pods in a rollout.
pub fn leave_replica_sets(items: &mut [Item]) {
    let is_owned_set = |item: &Item| item.id.folder == "replicasets" && !item.outline.owners.is_empty();
    let is_needed = |set: &Item| {
        let Some(owner) = items.iter().find(|it| set.outline.owners.contains(&it.outline.uid)) else { return false };
        let siblings = items.iter().filter(|it| is_owned_set(it) && it.outline.owners == set.outline.owners);
        let is_rolling = siblings.filter(|it| it.outline.has_replicas).count() > 1;
        owner.outline.is_paused || (set.outline.has_replicas && (is_rolling || owner.id.folder != "deployments"))
    };
    let unneeded = Vec::from_iter(items.iter().map(|item| is_owned_set(item) && !is_needed(item)));
    for (item, _) in
        items.iter_mut().zip(unneeded).filter(|(item, is_unneeded)| *is_unneeded && item.action == Action::Create)
    {
        item.set(Action::Skip, LEFT_TO_OWNER);
    }
}

/// An owner that exists has gone its own way since, and an old ReplicaSet would start old pods.
pub fn leave_replica_sets_of_existing(items: &mut [Item]) {
    let existing =
        Vec::from_iter(items.iter().filter(|it| it.action != Action::Create).map(|it| it.outline.uid.clone()));
    let is_open = |item: &Item| matches!(item.action, Action::Create | Action::Overwrite | Action::Differs);
    for set in items.iter_mut().filter(|item| item.id.folder == "replicasets" && is_open(item)) {
        if set.outline.owners.iter().any(|owner| existing.contains(owner)) {
            set.set(Action::Skip, LEFT_TO_OWNER);
        }
    }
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

/// Owners come first, but for what their controllers would otherwise make anew: an empty volume, another password, or a
/// ReplicaSet with all the pods.
/// What can reject other objects comes last.
pub fn put_in_order(items: &mut [Item]) {
    let fixed = |item: &Item| match &*item.id.folder {
        CRDS | NAMESPACES | "priorityclasses" | "storageclasses" => Some(0),
        // Kubernetes deletes a token Secret whose account is missing.
        "serviceaccounts" => Some(1),
        VOLUMES | SNAPSHOT_CONTENTS | "configmaps" | "secrets" | "limitranges" | "networkpolicies" => Some(2),
        "roles" | "rolebindings" | "clusterroles" | "clusterrolebindings" => Some(2),
        CLAIMS | "services/specs" => Some(3),
        "replicasets" => Some(4),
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
            ("serviceaccounts", "robot", ""),
            (CLAIMS, "scratch", "pod"),
            ("pods", "pod", "app"),
        ]
        .map(item);
        items[7].action = Action::Skip;
        skip_dependents(&mut items);
        put_in_order(&mut items);
        let made = items.iter().filter(|item| item.action == Action::Create).map(|item| &*item.id.name);
        assert_eq!(Vec::from_iter(made), ["robot", "password", "store", "till", "app", "quota"]);
    }

    #[test]
    fn work_that_succeeded_after_the_moment_is_not_started_again() {
        let job = |condition: &str| json!({"status": {"conditions": [{"type": condition, "status": "True"}]}});
        for (folder, last, action, is_finished) in [
            ("jobs", job("Complete"), Action::Skip, false),
            ("jobs", job("Failed"), Action::Create, false),
            ("pods", json!({"status": {"phase": "Succeeded"}}), Action::Skip, false),
            ("a.test/restores", json!({"status": {"state": "Succeeded"}}), Action::Create, true),
            ("a.test/restores", json!({"status": {"state": "Running"}}), Action::Create, false),
        ] {
            let mut item = Item::new(Id::new(folder, "shop", "x"), &json!({}));
            learn_outcome(&mut item, &last);
            assert_eq!((item.action, item.outline.is_finished), (action, is_finished), "{last}");
        }
    }

    #[test]
    fn a_replica_set_comes_back_only_where_its_deployment_would_not_make_it() {
        for (is_paused, replicas, expected) in
            [(false, [0, 3], "--"), (true, [0, 3], "yy"), (false, [3, 1], "yy"), (false, [0, 0], "--")]
        {
            let deployment = json!({"metadata": {"uid": "d"}, "spec": {"paused": is_paused}});
            let set = |count: u8| {
                let set = json!({"metadata": {"ownerReferences": [{"uid": "d"}]}, "spec": {"replicas": count}});
                Item::new(Id::new("replicasets", "shop", "x"), &set)
            };
            let mut items =
                [set(replicas[0]), set(replicas[1]), Item::new(Id::new("deployments", "shop", "x"), &deployment)];
            let made = |items: &[Item]| {
                String::from_iter(items[..2].iter().map(|it| if it.action.writes() { 'y' } else { '-' }))
            };
            leave_replica_sets(&mut items);
            leave_replica_sets_of_existing(&mut items);
            assert_eq!(made(&items), expected, "{replicas:?}");
            items[2].action = Action::Differs;
            leave_replica_sets_of_existing(&mut items);
            assert_eq!(made(&items), "--");
        }
    }
}
