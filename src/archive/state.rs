//! The keys of one moment: all of them, or only those that were asked for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::Result;
use tempfile::TempDir;

use super::{Id, Place, encoding::Encoding, excerpt::Excerpt};
use crate::{
    backup::Contents,
    etcd::snapshot::keys::{self, KeyValue},
};

pub struct State {
    pub place: Place,
    pub encoding: Encoding,
    pub(super) contents: Contents,
    pub(super) keys: Keys,
    pub(super) dir: TempDir,
}

#[derive(Clone)]
pub(super) struct Keys {
    /// With all the keys of the moment, if they were fetched.
    pub snapshot: Option<PathBuf>,
    /// Objects that were looked up singly. They count instead of those in the snapshot.
    pub excerpt: Excerpt,
}

impl Keys {
    /// Gives `visit` each of these objects that exists. It stops at false.
    pub fn read(
        &self,
        encoding: &Encoding,
        mut wanted: BTreeSet<Id>,
        mut visit: impl FnMut(Id, KeyValue) -> bool,
    ) -> Result<()> {
        for id in wanted.extract_if(.., |id| self.excerpt.knows(id)) {
            if self.excerpt.get(&id)?.is_some_and(|stored| !visit(id, stored)) {
                return Ok(());
            }
        }
        let Some(snapshot) = self.snapshot.as_ref().filter(|_| !wanted.is_empty()) else { return Ok(()) };
        keys::changes(snapshot, |_, change| {
            let id = encoding.id(&change.key).filter(|id| wanted.remove(id) && !change.is_deletion());
            Ok(id.is_none_or(|id| visit(id, change)) && !wanted.is_empty())
        })
    }
}

impl State {
    /// What `part` makes of each object that it wants.
    pub fn collect<T>(&self, mut part: impl FnMut(&Id, KeyValue) -> Option<T>) -> Result<BTreeMap<Id, T>> {
        let (mut found, Keys { snapshot, excerpt }) = (BTreeMap::new(), &self.keys);
        for id in excerpt.ids() {
            found.extend(excerpt.get(id)?.and_then(|stored| part(id, stored)).map(|part| (id.clone(), part)));
        }
        if let Some(snapshot) = snapshot {
            keys::current(snapshot, |stored| {
                let id = self.encoding.id(&stored.key).filter(|id| !excerpt.knows(id));
                found.extend(id.and_then(|id| part(&id, stored).map(|part| (id, part))));
                Ok(true)
            })?;
        }
        Ok(found)
    }

    /// What `part` makes of each of these objects that exists.
    pub(super) fn select<T>(
        &self,
        ids: impl IntoIterator<Item = Id>,
        mut part: impl FnMut(&Id, KeyValue) -> T,
    ) -> Result<BTreeMap<Id, T>> {
        let mut found = BTreeMap::new();
        self.keys.read(&self.encoding, ids.into_iter().collect(), |id, stored| {
            found.insert(id.clone(), part(&id, stored));
            true
        })?;
        Ok(found)
    }

    pub(super) fn get(&self, wanted: &Id) -> Result<Option<KeyValue>> {
        Ok(self.select([wanted.clone()], |_, stored| stored)?.into_values().next())
    }

    pub fn has(&self, id: &Id) -> Result<bool> {
        Ok(self.get(id)?.is_some())
    }
}
