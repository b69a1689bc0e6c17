//! Which stored objects belong to what was named.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Action, Item, rules};
use crate::{
    archive::{
        Decoder, Id, State,
        kinds::{CLAIMS, VOLUMES},
    },
    base::refuse_unless,
};

/// The named object, what it contains, what those own, and what claims and namespaced objects may need. An object whose
/// owners cannot be read without an API server is included too.
pub fn candidates(state: &State, target: &Id) -> Result<BTreeSet<Id>> {
    let all = state.collect(|id, stored| {
        let (is_inside, is_needed) =
            (id == target || target.contains(id), id.folder == VOLUMES || target.home().as_ref() == Some(id));
        let is_near = id.namespace == target.namespace || (target.home().is_none() && id.folder != "pods");
        if id != target && id.folder == "events" || !(is_inside || is_needed || is_near) {
            return None;
        }
        let head = state.encoding.head(&stored);
        let is_root = is_inside || (head.is_none() && target.folder != "secrets" && id.namespace == target.namespace);
        let head = head.unwrap_or_default();
        let owners = Vec::from_iter(head.owner_references.into_iter().map(|owner| owner.uid));
        (is_root || is_needed || !owners.is_empty()).then_some((is_root, head.uid, owners))
    })?;
    let nodes = Vec::from_iter(all.values().map(|(is_root, uid, owners)| (*is_root, &**uid, &**owners)));
    let mut ids = BTreeSet::from_iter(all.keys().zip(with_dependents(&nodes)).filter(|it| it.1).map(|it| it.0.clone()));
    let has_claim = ids.iter().any(|id| id.folder == CLAIMS);
    ids.extend(all.into_keys().filter(|id| (has_claim && id.folder == VOLUMES) || target.home().as_ref() == Some(id)));
    Ok(ids)
}

/// For each object, given as whether it is a root, its UID and its owners: whether it is a root or descends from one.
fn with_dependents(nodes: &[(bool, &str, &[String])]) -> Vec<bool> {
    let (mut taken, mut uids) = (vec![false; nodes.len()], HashSet::new());
    loop {
        let before = uids.len();
        for (is_taken, (is_root, uid, owners)) in taken.iter_mut().zip(nodes) {
            *is_taken |= *is_root || owners.iter().any(|owner| uids.contains(&**owner));
            uids.extend(is_taken.then_some(*uid));
        }
        if uids.len() == before {
            return taken;
        }
    }
}

/// The objects to bring back, and the stored volumes that are not among them.
pub async fn items(
    decoder: &Decoder,
    mut ids: BTreeSet<Id>,
    target: &Id,
    selector: Option<&str>,
) -> Result<(Vec<Item>, BTreeMap<String, Id>)> {
    let is_inside = |id: &Id| id == target || target.contains(id);
    let volumes =
        BTreeMap::from_iter(ids.iter().filter(|id| id.folder == VOLUMES).map(|id| (id.name.clone(), id.clone())));
    ids.retain(|id| id.folder != VOLUMES || id == target);
    let read = async |id: Id| {
        let object = match decoder.stored(&id).await {
            Ok(object) => object,
            Err(error) => {
                let mut item = Item::new(id, &Default::default());
                item.set(Action::Blocked, format!("{error:#}"));
                return anyhow::Ok((true, item));
            }
        };
        let is_root = match selector {
            Some(selector) if is_inside(&id) => decoder.matches(&id, selector).await?,
            _ => is_inside(&id),
        };
        let mut item = Item::new(id, &object);
        if let Some(reason) = rules::why_skipped(&item.id, &object, item.id == *target) {
            item.set(Action::Skip, reason);
        }
        Ok((is_root, item))
    };
    let all: Vec<_> = stream::iter(ids).map(read).buffered(8).try_collect().await?;
    let nodes = Vec::from_iter(all.iter().map(|(is_root, it)| (*is_root, &*it.outline.uid, &*it.outline.owners)));
    let taken = with_dependents(&nodes);
    refuse_unless!(taken.contains(&true), "nothing in {target} had the labels `{}` then", selector.unwrap_or_default());
    let is_needed = |item: &Item| {
        item.id.contains(target) || (item.id == *target && all.iter().any(|it| target.contains(&it.1.id)))
    };
    let mut items = Vec::from_iter(
        all.iter().zip(taken).filter(|((_, it), taken)| *taken || is_needed(it)).map(|it| it.0.1.clone()),
    );
    rules::skip_dependents(&mut items);
    Ok((items, volumes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependents_are_found_in_any_order_and_in_a_circle() {
        let owners = ["b", "root", "", "e", "d", "a"].map(|owner| [owner.to_owned()]);
        let uids = ["a", "b", "root", "d", "e", "b2"];
        let nodes = Vec::from_iter(uids.iter().zip(&owners).map(|(uid, owners)| (*uid == "root", *uid, &owners[..])));
        assert_eq!(with_dependents(&nodes), [true, true, true, false, false, true]);
    }
}
