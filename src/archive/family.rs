//! Which stored objects belong to a named one: what it contains, what those own, and the storage that they name.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;

use super::{
    Archive, Id, Place, State,
    encoding::Encoding,
    head::{Head, Marks, storage_of},
    kinds::{CLAIMS, CRDS, NAMESPACES, SNAPSHOTS, VOLUMES},
    lookup::Budget,
    member::Member,
};
use crate::etcd::snapshot::keys::KeyValue;

/// Objects that still exist are searched for dependents only among this many of one kind. The garbage collector takes a
/// dependent within moments, and the stream has it from then on.
const MOST_NEIGHBOURS: i64 = 500;

/// An object in the graph of owners.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// It is wanted, whoever owns it.
    pub is_root: bool,
    pub uid: String,
    pub owners: Vec<String>,
}

/// For each object, whether it is a root or descends from one.
pub fn with_dependents<'a>(nodes: impl Iterator<Item = &'a Node> + Clone) -> Vec<bool> {
    let (mut taken, mut uids) = (vec![false; nodes.clone().count()], HashSet::new());
    loop {
        let before = uids.len();
        for (is_taken, node) in taken.iter_mut().zip(nodes.clone()) {
            *is_taken |= node.is_root || node.owners.iter().any(|owner| uids.contains(owner));
            uids.extend(is_taken.then_some(&node.uid));
        }
        if uids.len() == before {
            return taken;
        }
    }
}

fn taken(nodes: &BTreeMap<Id, Node>) -> BTreeSet<Id> {
    nodes.keys().zip(with_dependents(nodes.values())).filter(|(_, is_taken)| *is_taken).map(|it| it.0.clone()).collect()
}

pub(super) struct Family {
    pub state: State,
    /// With the named object's Namespace, and with volumes and snapshot contents.
    pub ids: BTreeSet<Id>,
}

/// Whether that object is in the target, or could be owned by something in it.
fn may_belong(target: &Id, id: &Id) -> bool {
    let is_inside = target.contains(id);
    let is_near = id.namespace == target.namespace || (target.home().is_none() && id.folder != "pods");
    id == target || (id.folder != "events" && (is_inside || (is_near && id.folder != "leases")))
}

/// `None` if it cannot belong to the target. An object whose owners only an API server can read counts as a root.
fn node(target: &Id, id: &Id, stored: &KeyValue, encoding: &Encoding) -> Option<Node> {
    let plain = may_belong(target, id).then(|| encoding.plain(stored))?;
    let head = plain.as_deref().and_then(Head::parse);
    let is_unreadable = head.is_none() && target.folder != "secrets" && id.namespace == target.namespace;
    let (is_root, head) = (id == target || target.contains(id) || is_unreadable, head.unwrap_or_default());
    let account = plain.filter(|_| id.folder == "secrets").and_then(|plain| Marks::parse(&plain)?.account_uid());
    let owners = Vec::from_iter(head.owner_references.into_iter().map(|owner| owner.uid).chain(account));
    (is_root || !owners.is_empty()).then_some(Node { is_root, uid: head.uid, owners })
}

/// The folders of one kind to list, and whether all that they hold is inside the target.
fn ranges(target: &Id, folder: &str) -> Vec<(String, bool)> {
    let everywhere = (folder.to_owned(), false);
    match &*target.folder {
        _ if folder == "events" => Vec::new(),
        NAMESPACES => vec![(format!("{folder}/{}", target.name), true), everywhere],
        CRDS if target.contains(&Id::new(folder, "", "")) => vec![(folder.to_owned(), true)],
        _ if target.home().is_some() => vec![(format!("{folder}/{}", target.namespace), false)],
        _ => vec![everywhere],
    }
}

impl Archive {
    /// `earlier` has the objects that were deleted before that place, each with the revision to take it from.
    pub(super) async fn family(&self, place: &Place, target: &Id, earlier: &BTreeMap<Id, i64>) -> Result<Family> {
        let (mut state, mut nodes) = match Box::pin(self.neighbours(place, target)).await? {
            Some(found) => found,
            None => {
                let state = self.state(place).await?;
                let nodes = state.collect(|id, stored| node(target, id, &stored, &state.encoding))?;
                (state, nodes)
            }
        };
        let restored = self.add_earlier(&mut state, target, earlier).await?;
        let revision_of = |id: &Id| if restored.contains_key(id) { earlier[id] } else { place.moment.revision };
        nodes.extend(restored.clone());
        let mut ids = taken(&nodes);
        ids.extend(target.home());
        self.add(&mut state, ids.iter().map(|id| (id.clone(), revision_of(id))).collect()).await?;
        let storage = self.storage(&state, &ids).await?;
        self.add(&mut state, storage.iter().map(|(id, user)| (id.clone(), revision_of(user))).collect()).await?;
        ids.extend(storage.into_keys());
        Ok(Family { ids: state.select(ids, |_, _| ())?.into_keys().collect(), state })
    }

    /// Puts these versions into the state, but not an object that its owner has deleted on purpose. Data comes back
    /// whoever owns it, since an operator would make an empty volume or another password.
    async fn add_earlier(
        &self,
        state: &mut State,
        target: &Id,
        earlier: &BTreeMap<Id, i64>,
    ) -> Result<BTreeMap<Id, Node>> {
        earlier.keys().for_each(|id| state.keys.excerpt.forget(id));
        self.add(state, earlier.clone()).await?;
        let mut nodes = state.select(earlier.keys().cloned(), |id, stored| {
            let node = node(target, id, &stored, &state.encoding).unwrap_or_default();
            let is_data = matches!(&*id.folder, "secrets" | "configmaps" | CLAIMS);
            Node { is_root: node.owners.is_empty() || is_data, ..node }
        })?;
        let taken = taken(&nodes);
        earlier.keys().filter(|id| !taken.contains(id)).for_each(|id| state.keys.excerpt.forget(id));
        nodes.retain(|id, _| taken.contains(id));
        nodes.values_mut().for_each(|node| node.is_root = true);
        Ok(nodes)
    }

    /// Each volume and snapshot content that these objects name, with the object that names it.
    async fn storage(&self, state: &State, ids: &BTreeSet<Id>) -> Result<BTreeMap<Id, Id>> {
        let users = ids.iter().filter(|id| matches!(&*id.folder, CLAIMS | SNAPSHOTS)).cloned();
        let named = state.select(users, |id, stored| state.encoding.plain(&stored).map(|it| storage_of(id, &it)))?;
        let mut storage = BTreeMap::new();
        // Under a KMS that may be any volume.
        if let Some((user, _)) = named.iter().find(|(_, named)| named.is_none()) {
            let whole = self.state(&state.place).await?;
            storage = whole.collect(|id, _| (id.folder == VOLUMES).then(|| user.clone()))?;
        }
        storage.extend(named.into_iter().filter_map(|(user, named)| Some((named??, user))));
        Ok(storage)
    }

    /// What may belong to the target at that place, found without a backup: it either exists today, or the stream has its
    /// deletion. `None` if that cannot be told, or would cost more than the backup.
    async fn neighbours(&self, place: &Place, target: &Id) -> Result<Option<(State, BTreeMap<Id, Node>)>> {
        let Some(member) = self.member_for(&place.base) else { return Ok(None) };
        let (mut deleted, mut budget) = (BTreeSet::from([target.clone()]), Budget::instead_of(self.span_at(place)?));
        let reading = self.read_after(place, |encoding, revision| {
            for change in revision.changes.iter().filter(|change| change.is_deletion() || change.version == 1) {
                // Going backwards, a creation comes after the deletion of the same object.
                match encoding.id(&change.key).filter(|id| may_belong(target, id) && id != target) {
                    Some(id) if change.is_deletion() => _ = deleted.insert(id),
                    Some(id) => _ = deleted.remove(&id),
                    None => {}
                }
            }
            budget.spend(&revision)
        });
        if !reading.await.is_ok_and(|end| end == Some(member.end)) {
            return Ok(None);
        }
        let mut state = self.empty_state(place).await?;
        let Ok(mut nodes) = existing(member, &state, target).await else { return Ok(None) };
        self.add(&mut state, deleted.iter().map(|id| (id.clone(), place.moment.revision)).collect()).await?;
        let found = state.select(deleted, |id, stored| node(target, id, &stored, &state.encoding))?;
        nodes.extend(found.into_iter().filter_map(|(id, node)| Some((id, node?))));
        Ok(Some((state, nodes)))
    }
}

/// The objects from the state's moment that still exist, with the owners that they have today.
async fn existing(member: &Member, state: &State, target: &Id) -> Result<BTreeMap<Id, Node>> {
    let (encoding, mut nodes) = (&state.encoding, BTreeMap::new());
    for (folder, is_inside) in member.folders(encoding).await?.iter().flat_map(|folder| ranges(target, folder)) {
        let count = member.count(encoding, &folder).await?;
        if count > 0 && (is_inside || count <= MOST_NEIGHBOURS) {
            let visit = |id: Id, stored: KeyValue| {
                let is_old = stored.create_revision <= state.place.moment.revision;
                nodes.extend(node(target, &id, &stored, encoding).filter(|_| is_old).map(|node| (id, node)));
            };
            member.read(encoding, &folder, visit).await?;
        }
    }
    Ok(nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dependents_are_found_in_any_order_and_in_a_circle() {
        let node =
            |(uid, owner): (&str, &str)| Node { is_root: uid == "root", uid: uid.into(), owners: vec![owner.into()] };
        let nodes = [("a", "b"), ("b", "root"), ("root", ""), ("d", "e"), ("e", "d"), ("b2", "a")].map(node);
        assert_eq!(with_dependents(nodes.iter()), [true, true, true, false, false, true]);
    }
}
