//! All the keys of one moment.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use super::{Id, Place, encoding::Encoding};
use crate::{
    backup::Contents,
    etcd::snapshot::keys::{self, KeyValue},
};

pub struct State {
    pub place: Place,
    pub encoding: Encoding,
    pub(super) contents: Contents,
    pub(super) snapshot: PathBuf,
    pub(super) _dir: TempDir,
}

impl State {
    /// What `part` makes of each object that it wants.
    pub fn collect<T>(&self, mut part: impl FnMut(&Id, KeyValue) -> Option<T>) -> Result<BTreeMap<Id, T>> {
        let mut found = BTreeMap::new();
        keys::current(&self.snapshot, |stored| {
            found.extend(self.encoding.id(&stored.key).and_then(|id| part(&id, stored).map(|part| (id, part))));
            Ok(true)
        })?;
        Ok(found)
    }

    pub(super) fn get(&self, wanted: &Id) -> Result<Option<KeyValue>> {
        let (key, mut last) = (self.encoding.key(wanted), None);
        keys::changes(&self.snapshot, |_, change| {
            last = Some(change).filter(|change| change.key == key.as_bytes());
            Ok(last.is_none())
        })?;
        Ok(last.filter(|change| !change.is_deletion()))
    }
}
