//! What a restore means for volumes, and how it keeps Kubernetes from reclaiming their data.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{
    inventory::{Inventory, Later},
    keep::selector_of,
    object::{Detail, Object, Volume},
};
use crate::archive::{
    Id,
    undo::{Effect, Finding},
};

const EARLIER_POLICY: &str = "controlplane-agent/reclaim-policy-before-restore";
pub const RETAIN: &str = "Retain";
/// Owners may form a circle.
const MOST_OWNERS: usize = 8;

/// A change to a volume in the restored data.
pub struct Protection {
    pub finding: Finding,
    pub patch: Value,
}

fn finding(id: &Id, effect: Effect, detail: String) -> Finding {
    Finding { id: id.clone(), effect, detail }
}

fn volumes(inventory: &Inventory) -> impl Iterator<Item = (&Id, &Object, &Volume)> {
    inventory.objects().filter_map(|(id, object)| Some((id, object, object.volume()?)))
}

impl Volume {
    fn bound_claim(&self) -> Option<&Id> {
        self.claim.as_ref().filter(|_| !self.claim_uid.is_empty())
    }

    fn place(&self) -> String {
        self.location.as_ref().map(|location| format!(" at {location}")).unwrap_or_default()
    }
}

pub fn protections(restored: &Inventory, Later { now, has_gap }: Later) -> Vec<Protection> {
    let (owners, mut found) = (restored.by_uid(), Vec::new());
    for (id, object, volume) in volumes(restored) {
        let later = || now.and_then(|now| later_risk(id, object, restored, now));
        let is_free = has_gap && volume.bound_claim().is_none();
        let unknown = || is_free.then(|| "it was free then, and may have got data since".into());
        if volume.policy != RETAIN
            && let Some(risk) = own_risk(object, volume, restored, &owners).or_else(later).or_else(unknown)
        {
            let detail = format!("its reclaim policy becomes Retain in place of {}, as {risk}", volume.policy);
            let patch = json!({
                "metadata": {"annotations": {EARLIER_POLICY: volume.policy}},
                "spec": {"persistentVolumeReclaimPolicy": RETAIN},
            });
            found.push(Protection { finding: finding(id, Effect::Retained, detail), patch });
        }
        // Any claim could take a free volume, with the data that is on it by now.
        let user = now.and_then(|now| now.object(id)?.volume()?.bound_claim());
        if let Some(claim) = user.filter(|_| volume.claim.is_none()) {
            let detail = format!("it was bound later and has data, so it is reserved for {}", claim.arguments());
            let reference = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": claim.namespace, "name": claim.name});
            let patch = json!({"spec": {"claimRef": reference}});
            found.push(Protection { finding: finding(id, Effect::Reserved, detail), patch });
        }
    }
    found
}

type ByUid<'a> = HashMap<&'a str, (&'a Id, &'a Object)>;

/// Why the restored cluster would reclaim it with nobody asking.
fn own_risk(object: &Object, volume: &Volume, restored: &Inventory, owners: &ByUid) -> Option<String> {
    if object.is_terminating {
        return Some("it was being deleted then".into());
    }
    let id = volume.bound_claim()?;
    let problem = match restored.object(id).filter(|claim| claim.uid == volume.claim_uid) {
        None => "is not in the restored data",
        Some(claim) if is_doomed(id, claim, restored, owners, MOST_OWNERS) => "was about to be deleted then",
        Some(claim) if is_bound_elsewhere(claim, object, restored) => "is bound to another volume",
        Some(_) => return None,
    };
    Some(format!("its claim {} {problem}", id.arguments()))
}

fn is_bound_elsewhere(claim: &Object, volume: &Object, restored: &Inventory) -> bool {
    matches!(&claim.detail, Detail::Claim { volume: Some(bound) } if restored.same(bound, volume).is_none())
}

/// Whether Kubernetes will delete it by itself.
fn is_doomed(id: &Id, object: &Object, restored: &Inventory, owners: &ByUid, depth: usize) -> bool {
    let is_gone = |uid: &String| {
        owners.get(&**uid).is_none_or(|(id, owner)| depth == 0 || is_doomed(id, owner, restored, owners, depth - 1))
    };
    object.is_terminating
        || id.home().is_some_and(|home| restored.object(&home).is_none_or(|it| it.is_terminating))
        || (!object.owners.is_empty() && object.owners.iter().all(is_gone))
}

/// Why the restored policy may no longer be what the owner wants for the data that the volume has by now.
fn later_risk(id: &Id, object: &Object, restored: &Inventory, now: &Inventory) -> Option<String> {
    let (volume, later) = (object.volume()?, now.same(id, object).and_then(Object::volume));
    let Some(later) = later else { return Some("it was deleted later, and its data may be in other use".into()) };
    let has_lost_owner = |claim: &Id| {
        let pair = restored.object(claim).zip(now.object(claim));
        pair.is_some_and(|(then, now)| then.owners.iter().any(|owner| !now.owners.contains(owner)))
    };
    if later.policy == RETAIN {
        Some("it was set to Retain later".into())
    } else if let Some(claim) = later.bound_claim().filter(|_| later.claim_uid != volume.claim_uid) {
        Some(format!("it was bound to {} later", claim.arguments()))
    } else {
        volume
            .bound_claim()
            .filter(|it| has_lost_owner(it))
            .map(|it| format!("{} lost its owner later", it.arguments()))
    }
}

/// The volumes whose object and whose data no longer belong together.
pub fn findings(restored: &Inventory, now: &Inventory) -> Vec<Finding> {
    let mut found = Vec::new();
    for (id, _, volume) in volumes(now).filter(|(id, object, _)| restored.same(id, object).is_none()) {
        let claim = volume.bound_claim().map(|it| format!(" of {}", it.arguments())).unwrap_or_default();
        let detail = format!(
            "orphaned: it was created later, so the data{claim} stays{} with no object; `--keep {}` keeps it",
            volume.place(),
            selector_of(id)
        );
        found.push(finding(id, Effect::Orphaned, detail));
    }
    for (id, object, volume) in volumes(restored) {
        found.extend(
            dangling(volume, now.same(id, object).and_then(Object::volume)).map(|it| finding(id, Effect::Dangling, it)),
        );
    }
    for (id, object) in restored.objects() {
        let Detail::Claim { volume: Some(volume) } = &object.detail else { continue };
        let is_its_own = |it: &Volume| {
            it.claim.is_none() || (it.claim.as_ref() == Some(id) && [&*object.uid, ""].contains(&&*it.claim_uid))
        };
        let has_changed = restored.differs(now, id) || restored.differs(now, volume);
        if has_changed && !restored.object(volume).and_then(Object::volume).is_some_and(is_its_own) {
            found.push(finding(id, Effect::Dangling, format!("dangling: {volume} is gone, or is another claim's")));
        }
    }
    found
}

fn dangling(volume: &Volume, later: Option<&Volume>) -> Option<String> {
    let Some(later) = later else {
        return Some(format!("dangling: it was deleted later, so its data{} may be gone", volume.place()));
    };
    let (own, other) = volume.bound_claim().zip(later.bound_claim()).filter(|(own, other)| own != other)?;
    Some(format!("dangling: it goes back to {}, and has the data of {}", own.arguments(), other.arguments()))
}
