//! The fake etcd's side of a watch.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use etcd_client::{
    EventType,
    proto::{PbEvent, PbKeyValue, PbWatchResponse},
};

use super::{
    Edge,
    world::{Raft, World, with},
};

/// How long a revision may take to reach its watcher.
const POLL: Duration = Duration::from_millis(100);
/// The fake also makes revisions that change no key, which etcd does not. Each is sent as a deletion of this key.
const NO_CHANGE: &str = "compact_rev_key";

/// Where a watch is connected, and how far it has come.
#[derive(Clone, Copy)]
pub struct Watched {
    cluster: u64,
    machine: usize,
    next: i64,
}

impl Raft {
    fn events_of(&self, revision: i64) -> Vec<PbEvent> {
        let (before, after) = (&self.history[&(revision - 1)].keys, &self.history[&revision].keys);
        let deleted = before.keys().filter(|key| !after.contains_key(*key));
        let written = after.keys().filter(|key| before.get(*key) != after.get(*key));
        let keys = Vec::from_iter(deleted.chain(written).map(String::as_str));
        let event = |key: &&str| {
            let (kind, value, lease) = match after.get(*key) {
                Some(stored) => (EventType::Put, stored.value.clone(), stored.lease),
                None => (EventType::Delete, Vec::new(), 0),
            };
            let kv =
                PbKeyValue { key: (*key).into(), mod_revision: revision, version: 1, value, lease, create_revision: 0 };
            PbEvent { r#type: kind as i32, kv: Some(kv), prev_kv: None }
        };
        if keys.is_empty() { vec![event(&NO_CHANGE)] } else { keys.iter().map(event).collect() }
    }
}

impl World {
    /// `None` while there is nothing to send, or no packet gets through.
    fn watch_response(&self, run: usize, watched: &mut Watched) -> Result<Option<PbWatchResponse>> {
        let Watched { cluster, machine, next } = *watched;
        if self.reach(self.runs[run].machine, &self.machines[machine].address).is_none() || self.is_stalled(machine) {
            return Ok(None);
        }
        let member = self.machines[machine].member.filter(|own| own.cluster == cluster);
        let latest = self.copy_of(member.context("the member has closed the connection")?).revision;
        let raft = &self.clusters[&cluster];
        if next < raft.compacted {
            return Ok(Some(PbWatchResponse {
                compact_revision: raft.compacted,
                canceled: true,
                ..Default::default()
            }));
        }
        let events = Vec::from_iter((next..=latest).flat_map(|revision| raft.events_of(revision)));
        watched.next = next.max(latest + 1);
        Ok((!events.is_empty()).then(|| PbWatchResponse { events, ..Default::default() }))
    }
}

impl Edge {
    pub async fn latest_revision(self, url: &str, limit: Duration) -> Result<(u64, i64)> {
        let cluster = self.await_member(url, limit, World::serving).await?;
        Ok((cluster, with(|world| world.clusters[&cluster].committed.revision)))
    }

    pub async fn start_watch(self, url: &str, first: i64, watched: &mut Option<Watched>) -> Result<()> {
        let (machine, _) = self.dial(url).await?;
        with(|world| {
            let cluster = world.machines[machine].member.context("no member runs there")?.cluster;
            ensure!(!world.clusters[&cluster].history.is_empty(), "the fake keeps no history without a stream");
            world.runs[self.0].watched_cluster = Some(cluster);
            *watched = Some(Watched { cluster, machine, next: first });
            Ok(())
        })
    }

    pub async fn watch_message(self, watched: &mut Option<Watched>) -> Result<PbWatchResponse> {
        let watched = watched.as_mut().context("the watch has not started")?;
        loop {
            if let Some(response) = with(|world| world.watch_response(self.0, watched))? {
                return Ok(response);
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub async fn lease_seconds(self, url: &str, id: i64, limit: Duration) -> Result<i64> {
        let cluster = self.await_member(url, limit, World::serving).await?;
        Ok(with(|world| world.clusters[&cluster].leases.get(&id).map_or(0, |(seconds, _)| *seconds)))
    }
}
