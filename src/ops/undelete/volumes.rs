//! Gives each claim its own volume again, or says that the data is gone.
//!
//! A claim always comes back with the name of its old volume. If that is gone the claim stays Pending, so no pod starts
//! on an empty volume unasked.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::Value;

use super::{Action, Item, json::text, write::Writer};
use crate::archive::{
    Head, Id,
    kinds::{CLAIMS, VOLUMES},
};

#[derive(Debug, PartialEq)]
enum Fate {
    /// It is waiting for the claim, or has it.
    Ready,
    Rebind,
    /// Only the object is gone: its policy has kept the storage.
    Recreate,
    Lost(String),
}

/// `claim_uid` is that of the claim that has the name today.
fn fate(claim: &Id, claim_uid: Option<&str>, live: Option<&Value>, stored: Option<&Value>) -> Fate {
    let policy = |volume: &Value| text(&volume["spec"]["persistentVolumeReclaimPolicy"]).to_owned();
    let Some(live) = live else {
        return match stored.map(policy).as_deref() {
            Some("Retain") => Fate::Recreate,
            _ => Fate::Lost("was deleted with it".into()),
        };
    };
    let holder = &live["spec"]["claimRef"];
    let is_own = holder["namespace"] == claim.namespace && holder["name"] == claim.name;
    match () {
        _ if is_own && (text(&holder["uid"]).is_empty() || holder["uid"].as_str() == claim_uid) => Fate::Ready,
        _ if Head::of(live).is_terminating() => Fate::Lost("is being deleted".into()),
        _ if !is_own && holder.is_object() => {
            Fate::Lost(format!("now belongs to {}/{}", text(&holder["namespace"]), text(&holder["name"])))
        }
        _ if policy(live) == "Recycle" => Fate::Lost("was emptied by the policy Recycle".into()),
        _ => Fate::Rebind,
    }
}

pub async fn plan(writer: &Writer, items: &mut Vec<Item>, storage: &BTreeSet<Id>) -> Result<()> {
    let mut volumes = Vec::new();
    let is_open = |item: &&mut Item| item.id.folder == CLAIMS && !matches!(item.action, Action::Skip | Action::Blocked);
    for claim in items.iter_mut().filter(is_open) {
        let Some(name) = claim.outline.storage.first().cloned() else { continue };
        let (id, live_claim) = (Id::new(VOLUMES, "", &name), writer.live.get(&claim.id, "v1").await?);
        if let Some(live) = live_claim.filter(|live| live["spec"]["volumeName"] != name) {
            let now = live["spec"]["volumeName"].as_str().unwrap_or("none");
            let remedy = "to get that back, stop its pods, delete the claim, and run this again";
            claim.set(
                Action::Blocked,
                format!("a new claim has its name, with the volume {now} and not {name}; {remedy}"),
            );
            continue;
        }
        let live = writer.live.get(&id, "v1").await?;
        let stored = if storage.contains(&id) { Some(writer.decoder.stored(&id).await?) } else { None };
        let mut volume = Item::new(id, live.as_ref().or(stored.as_ref()).unwrap_or(&Value::Null));
        match fate(&claim.id, claim.live_uid.as_deref(), live.as_ref(), stored.as_ref()) {
            Fate::Ready => continue,
            Fate::Rebind => {
                volume.set(Action::Rebind, format!("to {}", claim.id));
                if live.as_ref().is_some_and(|it| it["spec"]["persistentVolumeReclaimPolicy"] == "Delete") {
                    volume.remark("its policy is Delete, so its storage may have been deleted already");
                }
                if stored.is_some_and(|stored| stored["metadata"]["uid"] != volume.outline.uid) {
                    volume.remark("the volume was recreated later, so check that it has the old data");
                }
            }
            Fate::Recreate => {
                volume.remark("it was deleted, and its policy Retain should have kept the data; check that")
            }
            Fate::Lost(why) => {
                lose_data(claim, &name, &why);
                continue;
            }
        }
        volume.outline.claim = Some(claim.id.clone());
        volumes.push(volume);
    }
    items.extend(volumes);
    Ok(())
}

fn lose_data(claim: &mut Item, volume: &str, why: &str) {
    claim.has_lost_data = true;
    claim.remark(&format!(
        "the data is gone: its volume {volume} {why}. The claim stays Pending; for an empty volume, create it again \
         without volumeName"
    ));
}

pub fn lose_data_of_blocked(items: &mut [Item]) {
    let blocked = items.iter().filter(|item| item.action == Action::Blocked);
    for (claim, volume) in
        Vec::from_iter(blocked.filter_map(|it| Some((it.outline.claim.clone()?, it.id.name.clone()))))
    {
        items
            .iter_mut()
            .filter(|item| item.id == claim)
            .for_each(|claim| lose_data(claim, &volume, "cannot come back"));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_claim_gets_its_volume_only_if_that_can_still_have_its_data() {
        let volume = |policy: &str, claim: &str, uid: &str| {
            let holder = (!claim.is_empty()).then(|| json!({"namespace": "shop", "name": claim, "uid": uid}));
            Some(json!({"spec": {"persistentVolumeReclaimPolicy": policy, "claimRef": holder}}))
        };
        let (retained, deleted) = (volume("Retain", "data", "old"), volume("Delete", "data", "old"));
        for (live, stored, expected) in [
            (retained.clone(), &retained, "Rebind"),
            (volume("Retain", "", ""), &retained, "Rebind"),
            (volume("Retain", "data", ""), &retained, "Ready"),
            (volume("Retain", "data", "new"), &retained, "Ready"),
            (volume("Retain", "other", "x"), &retained, "now belongs to shop/other"),
            (volume("Recycle", "", ""), &retained, "emptied"),
            (None, &retained, "Recreate"),
            (None, &deleted, "was deleted"),
            (None, &None, "was deleted"),
        ] {
            let fate = fate(&Id::new(CLAIMS, "shop", "data"), Some("new"), live.as_ref(), stored.as_ref());
            assert!(format!("{fate:?}").contains(expected), "{live:?}: {fate:?}");
        }
    }
}
