//! All the streams of one cluster in a repository.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};

use super::{Reader, Storage, index::Indexes, segment::Name};
use crate::{
    backup::{Contents, Entry, Repository, catalog, mirror::Ledger},
    base::{events, within},
    etcd::streams::Stream,
};

/// For streams that no backup names, which a cluster with plain backups must not wait for.
const GLANCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Streams {
    /// By whether it is the one for batches.
    storages: BTreeMap<bool, Storage>,
    is_batched: BTreeMap<String, bool>,
    pub indexes: Indexes,
    /// If the repository is a mirror.
    pub mirror: Option<Ledger>,
}

/// A move to a repository that only restic can reach stores every stream that way.
fn is_stored_in_batches(repository: &Repository, base: &Entry) -> bool {
    base.is_batched() || (base.original.is_some() && repository.needs_batches())
}

impl Streams {
    /// `entries` are one cluster's. It fails only if the kind of stream that the newest base has cannot be listed.
    pub async fn list(repository: &Repository, entries: &[Entry]) -> Result<Self> {
        let (mut streams, ranked) = (Self::default(), catalog::ranked(entries.iter().filter(|it| !it.superseded)));
        let Some(cluster) = ranked.first().map(|entry| &entry.cluster) else { return Ok(streams) };
        let needed =
            ranked.iter().find_map(|entry| entry.stream.as_ref().map(|_| is_stored_in_batches(repository, entry)));
        for is_batched in [false, true] {
            let is_of_this_kind = |it: &Entry| is_stored_in_batches(repository, it) == is_batched;
            let has_base = entries.iter().any(|it| it.stream.is_some() && is_of_this_kind(it));
            let adding = Box::pin(streams.add(repository, cluster, is_batched));
            if needed == Some(is_batched) {
                adding.await.context("cannot read the continuous backup")?;
            } else if has_base {
                adding.await.unwrap_or_else(|error| events::warn(format!("cannot read the older streams: {error:#}")));
            } else if !is_batched && !repository.needs_batches() {
                // Their bases may have been deleted.
                _ = within(GLANCE, adding).await;
            }
        }
        Ok(streams)
    }

    async fn add(&mut self, repository: &Repository, cluster: &str, is_batched: bool) -> Result<()> {
        let (storage, mut indexes) = (Storage::open(repository, cluster, is_batched).await?, Indexes::new());
        if !is_batched {
            self.mirror = Ledger::load(&storage).await?;
        }
        for id in storage.streams().await? {
            indexes.insert(id.clone(), storage.index(&id).await?);
        }
        self.is_batched.extend(indexes.keys().map(|id| (id.clone(), is_batched)));
        self.indexes.extend(indexes);
        self.storages.insert(is_batched, storage);
        Ok(())
    }

    /// For the stream that goes on from a fetched backup, if there is one.
    pub fn reader(&self, base: &Contents) -> Option<Reader<'_>> {
        self.reader_of(base.manifest.as_ref()?.stream.clone()?)
    }

    pub fn reader_of(&self, stream: Stream) -> Option<Reader<'_>> {
        let index = self.indexes.get(&stream.id).cloned().unwrap_or_default();
        let is_batched = self.is_batched.get(&stream.id).unwrap_or(&stream.is_batched);
        Some(Reader { storage: self.storages.get(is_batched)?, stream, index })
    }

    pub async fn delete(&self, stream: &str, names: &[Name]) -> Result<()> {
        self.storages[&self.is_batched[stream]].delete(stream, names).await
    }
}
