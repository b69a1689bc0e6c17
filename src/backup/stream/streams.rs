//! All the streams of one cluster in a repository.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::{Reader, Storage, segment::Name, windows::Indexes};
use crate::{
    backup::{Contents, Entry, Repository},
    etcd::streams::Stream,
};

#[derive(Default)]
pub struct Streams {
    /// By whether it is the one for batches.
    storages: BTreeMap<bool, Storage>,
    is_batched: BTreeMap<String, bool>,
    pub indexes: Indexes,
}

impl Streams {
    /// `entries` are one cluster's. If none is a base, the repository is not asked.
    pub async fn list(repository: &Repository, entries: &[Entry]) -> Result<Self> {
        let mut streams = Self::default();
        let kinds = entries.iter().filter_map(|entry| Some((entry.stream.as_ref()?.is_batched, &entry.cluster)));
        for (is_batched, cluster) in BTreeSet::from_iter(kinds) {
            let list = async {
                let storage = Storage::open(repository, cluster, is_batched).await?;
                for id in storage.streams().await? {
                    streams.indexes.insert(id.clone(), storage.index(&id).await?);
                    streams.is_batched.insert(id, is_batched);
                }
                anyhow::Ok(storage)
            };
            let storage = list.await.context("cannot read the continuous backup")?;
            streams.storages.insert(is_batched, storage);
        }
        Ok(streams)
    }

    /// For the stream that goes on from a fetched backup, if there is one.
    pub fn reader(&self, base: &Contents) -> Option<Reader<'_>> {
        self.reader_of(base.manifest.as_ref()?.stream.clone()?)
    }

    pub fn reader_of(&self, stream: Stream) -> Option<Reader<'_>> {
        let index = self.indexes.get(&stream.id).cloned().unwrap_or_default();
        Some(Reader { storage: self.storages.get(&stream.is_batched)?, stream, index })
    }

    pub async fn delete(&self, stream: &str, names: &[Name]) -> Result<()> {
        self.storages[&self.is_batched[stream]].delete(stream, names).await
    }
}
