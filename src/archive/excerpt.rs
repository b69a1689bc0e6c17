//! Some stored objects in a file, so that memory stays small. The values are as etcd had them, encrypted or not.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, path::Path, sync::Arc};

use anyhow::{Context, Result};
use prost::Message;

use super::Id;
use crate::etcd::snapshot::keys::KeyValue;

#[derive(Clone)]
pub struct Excerpt {
    file: Arc<File>,
    length: u64,
    /// The offset and the size of each value. `None` for an object that is known not to exist.
    places: BTreeMap<Id, Option<(u64, usize)>>,
}

impl Excerpt {
    pub fn create(dir: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(dir).context("cannot stage the objects")?;
        Ok(Self { file: file.into(), length: 0, places: BTreeMap::new() })
    }

    pub fn put(&mut self, id: Id, stored: Option<&KeyValue>) -> Result<()> {
        let bytes = stored.filter(|stored| !stored.is_deletion()).map(Message::encode_to_vec);
        self.places.insert(id, bytes.as_ref().map(|bytes| (self.length, bytes.len())));
        let bytes = bytes.unwrap_or_default();
        self.file.write_all_at(&bytes, self.length).context("cannot stage an object")?;
        self.length += bytes.len() as u64;
        Ok(())
    }

    pub fn forget(&mut self, id: &Id) {
        self.places.remove(id);
    }

    pub fn knows(&self, id: &Id) -> bool {
        self.places.contains_key(id)
    }

    pub fn ids(&self) -> impl Iterator<Item = &Id> {
        self.places.keys()
    }

    pub fn get(&self, id: &Id) -> Result<Option<KeyValue>> {
        let Some(Some((offset, size))) = self.places.get(id) else { return Ok(None) };
        let mut bytes = vec![0; *size];
        self.file.read_exact_at(&mut bytes, *offset).context("cannot read a staged object")?;
        Ok(Some(KeyValue::decode(&*bytes)?))
    }
}
