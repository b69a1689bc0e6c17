//! Every revision of a cluster, in order and whole, from one member.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Client, EventType, GetOptions, WatchOptions, WatchStream};
use tokio::time::timeout;

use super::{
    Etcd,
    client::plain,
    pace::Pace,
    snapshot::keys::{KeyValue, Lease},
};
use crate::base::{clock, simulated, within};

/// A member that is stalled or cut off looks idle, so after this much silence it must complete a read.
const SILENCE: Duration = Duration::from_secs(1);
const REQUEST: Duration = Duration::from_secs(2);
/// How often in a row a member may have newer revisions and send none. Catching up on a large history starts slowly.
const PATIENCE: u32 = 30;
/// A fragment is about as large as the largest request that etcd is set to accept.
const MAX_MESSAGE: usize = 128 << 20;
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
}

pub struct Watch {
    etcd: Etcd,
    url: String,
    cluster: u64,
    /// The revision that comes next.
    next: i64,
    /// The cluster's revision when the watch began.
    began_at: Option<i64>,
    connection: Option<Connection>,
}

struct Connection {
    client: Client,
    stream: WatchStream,
    /// The last one so far, while its other fragments are on their way.
    unfinished: Option<Revision>,
    lease_seconds: HashMap<i64, i64>,
    pace: Pace,
}

impl Etcd {
    /// `first` must exist already.
    pub fn watch(&self, url: &str, cluster: u64, first: i64) -> Watch {
        Watch { etcd: self.clone(), url: url.into(), cluster, next: first, began_at: None, connection: None }
    }
}

/// The cluster's ID and its revision, by a linearizable read.
async fn latest(client: &mut Client) -> Result<(u64, i64)> {
    let read = async { client.get("health", Some(GetOptions::new().with_count_only())).await.map_err(plain) };
    let answer = within(REQUEST, read).await?;
    answer.header().map(|header| (header.cluster_id(), header.revision())).context("etcd's answer has no header")
}

impl Watch {
    /// At least one revision. After an error, make a new watch.
    pub async fn next(&mut self) -> Result<Vec<Revision>> {
        simulated!(watch(&self.url, self.cluster, &mut self.next, &mut self.began_at).await);
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Box::pin(self.connect()).await?,
        };
        let revisions = connection.receive(self.next, self.began_at).await?;
        for revision in &revisions {
            // Every revision changes a key, so only a jump of the counter leaves one out.
            ensure!(revision.number == self.next, Broken::Compacted);
            self.next += 1;
        }
        connection.pace.count(revisions.iter().filter(|revision| !revision.is_late).count());
        self.connection = Some(connection);
        Ok(revisions)
    }

    async fn connect(&mut self) -> Result<Connection> {
        let (pace, etcd, url) = (Pace::new()?, Etcd { kept: None, ..self.etcd.clone() }, self.url.clone());
        // A connection's tasks stay on the runtime that has made it.
        let connecting = async move { etcd.ask(&url, REQUEST, |client| async { Ok(client) }).await };
        let mut client = pace.thread.spawn(connecting).await??;
        let (cluster, began_at) = latest(&mut client).await?;
        ensure!(cluster == self.cluster, "{} is a member of another cluster now", self.url);
        ensure!(began_at >= self.next, Broken::Diverged);
        let options = WatchOptions::new().with_all_keys().with_fragment().with_start_revision(self.next);
        let mut watches = client.watch_client().max_decoding_message_size(MAX_MESSAGE);
        let stream = within(REQUEST, async { watches.watch("", Some(options)).await.map_err(plain) }).await?;
        self.began_at = Some(began_at);
        Ok(Connection { client, stream, unfinished: None, lease_seconds: HashMap::new(), pace })
    }
}

impl Connection {
    async fn receive(&mut self, next: i64, began_at: Option<i64>) -> Result<Vec<Revision>> {
        let mut times_behind = 0;
        loop {
            let Ok(message) = timeout(SILENCE, self.stream.message()).await else {
                self.pace.suspend();
                times_behind += u32::from(Box::pin(latest(&mut self.client)).await?.1 >= next);
                ensure!(times_behind < PATIENCE, "the member has newer revisions and does not send them");
                continue;
            };
            let response = message.map_err(plain)?.context("the member has ended the watch")?;
            ensure!(response.compact_revision() == 0, Broken::Compacted);
            if response.canceled() {
                bail!("the member has ended the watch: {}", response.cancel_reason());
            }
            let (time, mut revisions) = (clock::now().as_millisecond(), Vec::from_iter(self.unfinished.take()));
            for event in response.0.events {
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
            self.unfinished = revisions.pop_if(|_| response.0.fragment);
            // Some releases send old events again.
            revisions.retain(|revision| revision.number >= next);
            if !revisions.is_empty() {
                return Ok(revisions);
            }
        }
    }

    async fn lease(&mut self, id: i64) -> Result<Option<Lease>> {
        if !self.lease_seconds.contains_key(&id) {
            self.pace.suspend();
            let asking = async { self.client.lease_time_to_live(id, None).await.map_err(plain) };
            let seconds = within(REQUEST, asking).await?.granted_ttl();
            if self.lease_seconds.len() >= MAX_KNOWN_LEASES {
                self.lease_seconds.clear();
            }
            self.lease_seconds.insert(id, seconds);
        }
        Ok(Some(Lease { id, seconds: self.lease_seconds[&id] }).filter(|lease| lease.seconds > 0))
    }
}
