//! The objects of one moment.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Result;

use super::object::Object;
use crate::{
    archive::{
        Id,
        outline::{self, Opener},
    },
    etcd::snapshot::keys::{self, KeyValue, fingerprint},
};

/// The values of one moment: those of a snapshot, with later changes laid over them.
pub struct Values {
    pub snapshot: PathBuf,
    /// The last change of each key.
    pub changes: BTreeMap<Vec<u8>, KeyValue>,
    pub opener: Opener,
}

impl Values {
    /// Events are left out. They are many, and expire by themselves.
    pub fn id(&self, key: &[u8]) -> Option<Id> {
        self.opener.id(key).filter(|id| id.folder != "events")
    }

    fn each(&self, mut visit: impl FnMut(Id, &KeyValue)) -> Result<()> {
        let mut visit = |stored: &KeyValue| self.id(&stored.key).into_iter().for_each(|id| visit(id, stored));
        self.changes.values().filter(|it| !it.is_deletion()).for_each(&mut visit);
        keys::current(&self.snapshot, |stored| {
            if !self.changes.contains_key(&stored.key) {
                visit(&stored);
            }
            Ok(true)
        })
    }

    pub fn get(&self, ids: &BTreeSet<&Id>) -> Result<BTreeMap<Id, KeyValue>> {
        let mut found = BTreeMap::new();
        if !ids.is_empty() {
            self.each(|id, stored| found.extend(ids.contains(&id).then(|| (id, stored.clone()))))?;
        }
        Ok(found)
    }

    /// A value that `known` has too is not decoded again.
    pub fn inventory(&self, known: &Inventory, is_wanted: impl Fn(&Id) -> bool) -> Result<Inventory> {
        let mut items = BTreeMap::new();
        self.each(|id, stored| {
            if is_wanted(&id) {
                let digest = fingerprint(&stored.value);
                let same = known.0.get(&id).filter(|it| it.stored == digest).cloned();
                let item = same.unwrap_or_else(|| self.item(&id, stored, digest).into());
                items.insert(id, item);
            }
        })?;
        Ok(Inventory(items))
    }

    fn item(&self, id: &Id, stored: &KeyValue, digest: [u8; 16]) -> Item {
        let plain = self.opener.plain(stored);
        Item {
            created: stored.create_revision,
            stored: digest,
            content: plain.as_deref().filter(|it| *it != stored.value).map_or(digest, fingerprint),
            object: plain.and_then(|plain| outline::read(&plain)).map(|object| Object::new(id, &object)),
        }
    }
}

pub struct Item {
    pub created: i64,
    /// The digests of the value, and of what it decrypts to. A rotation changes only the first.
    pub stored: [u8; 16],
    pub content: [u8; 16],
    /// `None` if it cannot be read here.
    pub object: Option<Object>,
}

impl Item {
    /// And not another object under the same name.
    pub fn is_same_life(&self, other: &Self) -> bool {
        match (&self.object, &other.object) {
            (Some(own), Some(other)) => own.uid == other.uid,
            _ => self.created == other.created,
        }
    }
}

/// What is known of the time after the restored moment.
#[derive(Clone, Copy)]
pub struct Later<'a> {
    /// The last known objects.
    pub now: Option<&'a Inventory>,
    /// The cluster may have gone on from there.
    pub has_gap: bool,
}

#[derive(Clone, Default)]
pub struct Inventory(pub BTreeMap<Id, Arc<Item>>);

impl Inventory {
    pub fn get(&self, id: &Id) -> Option<&Item> {
        self.0.get(id).map(|item| &**item)
    }

    pub fn object(&self, id: &Id) -> Option<&Object> {
        self.get(id)?.object.as_ref()
    }

    /// Those that can be read.
    pub fn objects(&self) -> impl Iterator<Item = (&Id, &Object)> {
        self.0.iter().filter_map(|(id, item)| Some((id, item.object.as_ref()?)))
    }

    pub fn by_uid(&self) -> HashMap<&str, (&Id, &Object)> {
        self.objects().map(|(id, object)| (&*object.uid, (id, object))).collect()
    }

    /// This inventory's state of that very object, and not of another under its name.
    pub fn same(&self, id: &Id, object: &Object) -> Option<&Object> {
        self.object(id).filter(|own| own.uid == object.uid)
    }

    pub fn differs(&self, other: &Self, id: &Id) -> bool {
        self.get(id).map(|it| it.content) != other.get(id).map(|it| it.content)
    }

    pub fn unreadable(&self) -> impl Iterator<Item = &Id> {
        self.0.iter().filter(|(_, item)| item.object.is_none()).map(|(id, _)| id)
    }

    /// With these objects as `later` has them.
    pub fn carrying<'i>(&self, ids: impl Iterator<Item = &'i Id>, later: &Self) -> Self {
        let mut items = self.0.clone();
        for id in ids {
            match later.0.get(id) {
                Some(item) => items.insert(id.clone(), item.clone()),
                None => items.remove(id),
            };
        }
        Self(items)
    }
}
