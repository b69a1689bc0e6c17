//! Which objects `--keep` carries forward: those that it names, what is theirs, and what they need.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque, btree_map::Entry};

use anyhow::Result;

use super::{
    Selector,
    inventory::Inventory,
    object::{Detail, Object},
};
use crate::{
    archive::{
        Id,
        kinds::{self, CLAIMS, CRDS, Kind, NAMESPACES, VOLUMES},
    },
    base::{Usage, refuse, refuse_unless},
};

/// Each object that gets its last state, with the one that has brought it along if it was not named.
pub type Carried = BTreeMap<Id, Option<Id>>;

/// Their controller deletes them if it does not expect them, so they cannot go without it.
const MANAGED: [&str; 3] = ["pods", "replicasets", "controllerrevisions"];

struct Links<'a> {
    then: &'a Inventory,
    now: &'a Inventory,
    /// Of both moments, and also those that only another object points to.
    ids: BTreeSet<&'a Id>,
    /// By their owner's UID, at either moment.
    dependents: HashMap<&'a str, Vec<&'a Id>>,
    /// By the object that they belong to, at either moment.
    attached: HashMap<&'a Id, Vec<&'a Id>>,
    now_by_uid: HashMap<&'a str, (&'a Id, &'a Object)>,
}

/// Only objects that differ between the two moments are returned.
pub fn carried(selectors: &[Selector], then: &Inventory, now: &Inventory) -> Result<Carried> {
    if selectors.is_empty() {
        return Ok(Carried::new());
    }
    if let Some(id) = then.unreadable().chain(now.unreadable()).find(|id| matches!(&*id.folder, VOLUMES | CLAIMS)) {
        refuse!(
            "--keep must keep each volume with its claim, and {} cannot be read here, as when a KMS encrypts it. Restore \
             without --keep, and bring later objects back with `agent undelete --at`",
            id.arguments()
        );
    }
    let (links, mut waiting) = (Links::new(then, now), VecDeque::new());
    for selector in selectors {
        waiting.extend(links.selected(selector)?.into_iter().map(|id| (id.clone(), None)));
    }
    let mut carried = Carried::new();
    while let Some((id, cause)) = waiting.pop_front() {
        if let Entry::Vacant(entry) = carried.entry(id.clone()) {
            entry.insert(cause);
            waiting.extend(links.brought_by(&id).into_iter().map(|other| (other, Some(id.clone()))));
        }
    }
    carried.retain(|id, _| then.differs(now, id));
    require_free_addresses(&carried, then, now)?;
    Ok(carried)
}

impl<'a> Links<'a> {
    fn new(then: &'a Inventory, now: &'a Inventory) -> Self {
        let (mut dependents, mut attached) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for (id, object) in then.objects().chain(now.objects()) {
            object.owners.iter().for_each(|owner| dependents.entry(&**owner).or_default().push(id));
            object.belongs_to.iter().for_each(|other| attached.entry(other).or_default().push(id));
        }
        let ids = then.0.keys().chain(now.0.keys()).chain(attached.keys().copied()).collect();
        Self { then, now, ids, dependents, attached, now_by_uid: now.by_uid() }
    }

    fn kind(&self, text: &str) -> Result<&'a Kind, Usage> {
        if let Some(kind) = kinds::built_in().iter().find(|kind| kind.is_spelt(text)) {
            return Ok(kind);
        }
        let defined = self.then.objects().chain(self.now.objects()).filter_map(|(id, it)| match &it.detail {
            Detail::Definition { kind: Some(kind), .. } if kind.is_spelt(text) => Some((&*id.name, kind)),
            _ => None,
        });
        let (names, kinds): (Vec<_>, Vec<_>) = BTreeMap::from_iter(defined).into_iter().unzip();
        match kinds[..] {
            [kind] => Ok(kind),
            [] => Err(Usage(format!(
                "--keep: no kind is called `{text}`; write a namespace as namespace/NAME, and an object as NAMESPACE/KIND/NAME"
            ))),
            _ => Err(Usage(format!("--keep: `{text}` can mean {}; write one of those", names.join(" or ")))),
        }
    }

    fn selected(&self, selector: &Selector) -> Result<Vec<&'a Id>> {
        let kind = self.kind(&selector.kind)?;
        let named = Vec::from_iter(self.ids.iter().copied().filter(|id| selector.has(kind, id)));
        refuse_unless!(
            !named.is_empty(),
            "--keep {selector} names no object, neither at the restored moment nor at the last one. Check the spelling{}",
            if kind.is_namespaced { ", and give the namespace, as in shop/job/migrate" } else { "" }
        );
        Ok(named.iter().flat_map(|id| self.contents(id)).chain(named.clone()).collect())
    }

    /// Of a Namespace or a CRD.
    fn contents(&self, holder: &Id) -> Vec<&'a Id> {
        match &*holder.folder {
            NAMESPACES => self.in_namespace(&holder.name, "").collect(),
            CRDS => self.ids.iter().copied().filter(|id| holder.contains(id)).collect(),
            _ => Vec::new(),
        }
    }

    /// From that folder on.
    fn in_namespace(&self, namespace: &str, folder: &str) -> impl Iterator<Item = &'a Id> {
        let first = Id::new(folder, namespace, "");
        self.ids.range::<Id, _>(&first..).copied().take_while(move |id| id.namespace == namespace)
    }

    fn brought_by(&self, id: &Id) -> Vec<Id> {
        let lives = [self.then, self.now].into_iter().filter_map(|side| side.object(id));
        let dependents = lives.filter_map(|object| self.dependents.get(&*object.uid));
        let mut found = Vec::from_iter(dependents.chain(self.attached.get(id)).flatten().map(|id| (*id).clone()));
        if self.now.get(id).is_some() {
            found.extend(id.home().into_iter().chain(id.definition()).filter(|it| self.is_missing(it)));
        }
        if let Some(object) = self.now.object(id) {
            found.extend(self.owners(id, object).into_iter().chain(self.needs(id, object)).cloned());
            found.extend(self.new_definition(id, object));
            found.extend(self.outdated_by(id, object).into_iter().cloned());
        }
        found
    }

    /// Whether the restored moment lacks the object that has this name now, or is about to delete it.
    fn is_missing(&self, id: &Id) -> bool {
        let Some(now) = self.now.get(id) else { return false };
        self.then.get(id).is_none_or(|then| !then.is_same_life(now))
            || self.then.object(id).is_some_and(|it| it.is_terminating)
    }

    /// A static pod's owner is its Node, whose kubelet makes the pod's object again.
    fn owners(&self, id: &Id, object: &Object) -> Vec<&'a Id> {
        let owners = object.owners.iter().filter_map(|uid| self.now_by_uid.get(&**uid)).map(|(owner, _)| *owner);
        owners
            .filter(|owner| owner.folder != "minions" && (MANAGED.contains(&&*id.folder) || self.is_missing(owner)))
            .collect()
    }

    /// A volume and its claim always go together: Kubernetes reclaims a volume whose claim is missing.
    fn needs(&self, id: &Id, object: &'a Object) -> Vec<&'a Id> {
        let mut found = Vec::from_iter(&object.needs);
        if let Detail::StatefulSet { claims } = &object.detail {
            let is_own =
                |name: &str| claims.iter().filter_map(|it| name.strip_prefix(it)).any(|n| n.parse::<u32>().is_ok());
            let all = self.in_namespace(&id.namespace, CLAIMS).take_while(|it| it.folder == CLAIMS);
            found.extend(all.filter(|it| is_own(&it.name)));
        }
        let is_storage = |id: &Id| matches!(&*id.folder, VOLUMES | CLAIMS) && self.now.get(id).is_some();
        found.retain(|id| is_storage(id) || self.is_missing(id));
        found
    }

    /// The API server cannot list a kind if one object is stored in a version that the CRD lacks.
    fn new_definition(&self, id: &Id, object: &Object) -> Option<Id> {
        id.definition().filter(|definition| self.then.object(definition).is_some_and(|it| lacks_version(it, object)))
    }

    /// The objects that a carried CRD could not read as they were.
    fn outdated_by(&self, id: &Id, definition: &Object) -> Vec<&'a Id> {
        let mut found = if id.folder == CRDS { self.contents(id) } else { Vec::new() };
        found.retain(|id| self.then.object(id).is_some_and(|it| lacks_version(definition, it)));
        found
    }
}

fn lacks_version(definition: &Object, object: &Object) -> bool {
    let version = object.api_version.rsplit('/').next().unwrap_or_default();
    matches!(&definition.detail, Detail::Definition { versions, .. } if !versions.iter().any(|it| it == version))
}

/// An address that was free again may have gone to a kept object, and its earlier holder comes back.
fn require_free_addresses(carried: &Carried, then: &Inventory, now: &Inventory) -> Result<()> {
    let staying = then.objects().filter(|(id, _)| !carried.contains_key(id));
    let holders = HashMap::<_, _>::from_iter(staying.flat_map(|(id, it)| it.addresses.iter().map(move |it| (it, id))));
    for (id, object) in now.objects().filter(|(id, _)| carried.contains_key(id)) {
        if let Some((address, holder)) = object.addresses.iter().find_map(|it| holders.get_key_value(it)) {
            refuse!(
                "{} is to be kept with {address}, which {} has at the restored moment. Add `--keep {}`, which leaves that \
                 one as it is now, or keep less",
                id.arguments(),
                holder.arguments(),
                selector_of(holder)
            );
        }
    }
    Ok(())
}

pub fn selector_of(id: &Id) -> String {
    id.home().map_or(id.to_string(), |home| format!("{}/{id}", home.name))
}
