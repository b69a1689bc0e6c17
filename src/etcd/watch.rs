//! Every revision of a cluster, in order and whole, from one member.

mod feed;

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use etcd_client::EventType;
use tokio::time::timeout;

use self::feed::Feed;
use super::{
    Etcd,
    snapshot::keys::{KeyValue, Lease},
};
use crate::base::clock;

/// A member that is stalled or cut off looks idle, so after this much silence it must complete a read.
const SILENCE: Duration = Duration::from_secs(1);
/// How often in a row a member may have newer revisions and send none. Catching up on a large history starts slowly.
const PATIENCE: u32 = 30;
const MAX_KNOWN_LEASES: usize = 10_000;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Revision {
    #[prost(int64, tag = "1")]
    pub number: i64,
    /// When it was received, in milliseconds since 1970. etcd itself records no time.
    #[prost(int64, tag = "2")]
    pub time: i64,
    /// It was written before the watch began, and so before `time`.
    #[prost(bool, tag = "3")]
    pub is_late: bool,
    #[prost(message, repeated, tag = "4")]
    pub changes: Vec<KeyValue>,
    /// Those that the changes use, unless they had ended already.
    #[prost(message, repeated, tag = "5")]
    pub leases: Vec<Lease>,
    /// A hash of the changes of all revisions up to this one. The watch leaves it empty.
    #[prost(bytes, tag = "6")]
    pub chain: Vec<u8>,
}

/// Why no member can ever continue a watch.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Broken {
    #[error("etcd has compacted revisions that were not stored yet")]
    Compacted,
    #[error("etcd's history is not the one that was stored")]
    Diverged,
    #[error("another stream has begun")]
    Replaced,
}

/// A watch has not begun, since it would have to catch up on more revisions than it may.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the watch would begin {revisions} revisions behind")]
pub struct FarBehind {
    pub revisions: i64,
    pub database_bytes: u64,
}

pub struct Watch {
    feed: Feed,
    cluster: u64,
    /// The revision that comes next.
    next: i64,
    most_behind: i64,
    /// The cluster's revision when the watch began.
    began_at: Option<i64>,
    /// The last one so far, while its other fragments are on their way.
    unfinished: Option<Revision>,
    lease_seconds: HashMap<i64, i64>,
}

impl Etcd {
    /// `first` must exist already.
    pub fn watch(&self, url: &str, cluster: u64, first: i64) -> Watch {
        let feed = Feed::new(self, url);
        Watch {
            feed,
            cluster,
            next: first,
            most_behind: i64::MAX,
            began_at: None,
            unfinished: None,
            lease_seconds: HashMap::new(),
        }
    }
}

impl Watch {
    /// It then fails with [`FarBehind`] instead of catching up on more revisions than that.
    pub fn at_most_behind(self, most_behind: i64) -> Self {
        Self { most_behind, ..self }
    }

    /// At least one revision. After an error, make a new watch.
    pub async fn next(&mut self) -> Result<Vec<Revision>> {
        if self.began_at.is_none() {
            Box::pin(self.begin()).await?;
        }
        let revisions = self.receive().await?;
        for revision in &revisions {
            // Every revision changes a key, so only a jump of the counter leaves one out.
            ensure!(revision.number == self.next, Broken::Compacted);
            self.next += 1;
        }
        self.feed.count(revisions.iter().filter(|revision| !revision.is_late).count());
        Ok(revisions)
    }

    async fn begin(&mut self) -> Result<()> {
        let (cluster, began_at) = self.feed.latest().await?;
        ensure!(cluster == self.cluster, "{} is a member of another cluster now", self.feed.url);
        ensure!(began_at >= self.next, Broken::Diverged);
        let revisions = began_at - self.next;
        if revisions > self.most_behind {
            ensure!(!self.feed.is_compacted(self.next).await?, Broken::Compacted);
            bail!(FarBehind { revisions, database_bytes: self.feed.database_bytes().await? });
        }
        self.feed.start(self.next).await?;
        self.began_at = Some(began_at);
        Ok(())
    }

    async fn receive(&mut self) -> Result<Vec<Revision>> {
        let (next, began_at, mut times_behind) = (self.next, self.began_at, 0);
        loop {
            let Ok(response) = timeout(SILENCE, self.feed.message()).await else {
                times_behind += u32::from(Box::pin(self.feed.latest()).await?.1 >= next);
                ensure!(times_behind < PATIENCE, "the member has newer revisions and does not send them");
                continue;
            };
            let response = response?;
            ensure!(response.compact_revision == 0, Broken::Compacted);
            if response.canceled {
                bail!("the member has ended the watch: {}", response.cancel_reason);
            }
            let (time, mut revisions) = (clock::now().as_millisecond(), Vec::from_iter(self.unfinished.take()));
            for event in response.events {
                let is_deletion = event.r#type == EventType::Delete as i32;
                let kv = event.kv.context("an event has no key")?;
                let (number, lease) = (kv.mod_revision, kv.lease);
                let mut revision = revisions.pop_if(|last| last.number == number).unwrap_or_else(|| Revision {
                    number,
                    time,
                    is_late: Some(number) <= began_at,
                    ..Revision::default()
                });
                if lease != 0 && revision.leases.iter().all(|known| known.id != lease) {
                    revision.leases.extend(Box::pin(self.lease(lease)).await?);
                }
                let (create_revision, version) = (kv.create_revision, if is_deletion { 0 } else { kv.version });
                let (key, value) = (kv.key, kv.value);
                revision.changes.push(KeyValue { key, create_revision, mod_revision: number, version, value, lease });
                revisions.push(revision);
            }
            self.unfinished = revisions.pop_if(|_| response.fragment);
            // Some releases send old events again.
            revisions.retain(|revision| revision.number >= next);
            if !revisions.is_empty() {
                return Ok(revisions);
            }
        }
    }

    async fn lease(&mut self, id: i64) -> Result<Option<Lease>> {
        if !self.lease_seconds.contains_key(&id) {
            let seconds = self.feed.lease_seconds(id).await?;
            if self.lease_seconds.len() >= MAX_KNOWN_LEASES {
                self.lease_seconds.clear();
            }
            self.lease_seconds.insert(id, seconds);
        }
        Ok(Some(Lease { id, seconds: self.lease_seconds[&id] }).filter(|lease| lease.seconds > 0))
    }
}
