//! Points references to the owners that exist now, and gives fields back to their managers.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Action, Item,
    existing::{MANAGER, UNFINISHED, is_unfinished},
    fields::{appliers, progress},
    json::{list, text},
    write::Writer,
};

impl Writer {
    /// The references to owners that exist, and whether none is still to come. The garbage collector deletes an object
    /// whose owners are gone, so no old UID is ever sent.
    pub(super) async fn owners(&self, item: &mut Item, stored: &Value) -> Result<(Vec<Value>, bool)> {
        let (mut references, mut is_complete) = (Vec::new(), true);
        for reference in list(&stored["metadata"]["ownerReferences"]) {
            let is_owner = |it: &&Item| it.outline.uid == reference["uid"] && it.action != Action::Skip;
            let own = self.items.borrow().iter().find(is_owner).map(|owner| owner.live_uid.clone());
            is_complete &= own != Some(None);
            let uid = match own {
                Some(uid) => uid,
                None => self.live.owner(reference, &item.id.namespace).await?,
            };
            match uid {
                Some(uid) => {
                    references.push(reference.clone());
                    references.last_mut().into_iter().for_each(|reference| reference["uid"] = uid.as_str().into());
                }
                None if is_complete => {
                    item.remark(&format!("its owner {} {} is gone", text(&reference["kind"]), text(&reference["name"])))
                }
                None => {}
            }
        }
        Ok((references, is_complete))
    }

    /// Adds its owners to those that it has got meanwhile, lets a Job go on, and removes the mark of unfinished work.
    pub(super) async fn link(&self, item: &mut Item) -> Result<()> {
        let (stored, version) = (self.stored(item).await?, item.outline.api_version.clone());
        let (wanted, is_complete) = self.owners(item, &stored).await?;
        let live = match self.live.get(&item.id, &version).await? {
            // A run was killed between the object and its status.
            Some(live) if is_unfinished(&live, &stored) && (live["status"].is_null() || item.id.folder == "jobs") => {
                self.write_status(item, &stored, live).await?
            }
            Some(live) => live,
            // The garbage collector has taken it before it had its new owner.
            None if !item.live_owners.is_empty() => {
                let made = self.create(item, &stored).await?;
                item.live_uid = made["metadata"]["uid"].as_str().map(String::from);
                made
            }
            // The check reports it.
            None => return Ok(()),
        };
        let is_old = |it: &&Value| item.outline.owners.iter().any(|uid| it["uid"] == *uid);
        let mut owners = Vec::from_iter(list(&live["metadata"]["ownerReferences"]).filter(|it| !is_old(it)).cloned());
        for owner in wanted {
            let clashes =
                |it: &Value| it["uid"] == owner["uid"] || (it["controller"] == true && owner["controller"] == true);
            owners.extend((!owners.iter().any(clashes)).then_some(owner));
        }
        let mut metadata = json!({"resourceVersion": live["metadata"]["resourceVersion"], "ownerReferences": owners});
        if is_complete {
            let mut managers = appliers(&stored);
            if managers.is_empty() {
                managers.extend(list(&live["metadata"]["managedFields"]).cloned());
                managers
                    .iter_mut()
                    .filter(|it| it["manager"] == UNFINISHED)
                    .for_each(|it| it["manager"] = MANAGER.into());
            }
            metadata["managedFields"] = managers.into();
        } else {
            item.remark("it gets its owner when that comes back");
        }
        let path = format!("{}?fieldManager={MANAGER}", item.id.path(&version));
        let mut patch = json!({"metadata": metadata});
        if progress(&item.id, &stored).is_some() && is_unfinished(&live, &stored) {
            patch["spec"] = json!({"suspend": stored["spec"]["suspend"]});
        }
        self.live.api.merge(&path, &patch).await.map(drop)
    }
}
