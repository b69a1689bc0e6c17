//! The timeline of a living cluster, and how far the repository has followed it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::{Instant, sleep};

use super::{Catalog, Session};
use crate::{
    backup::{
        stream::{Moment, is_heartbeat},
        timeline::{Cause, Origin, Timeline},
    },
    base::{clock, within},
    etcd::{
        Cluster, Store,
        data::{self, Data, Dirs},
        records, snapshot,
        streams::{Progress, timeline},
    },
    pki,
};

/// How long a write may take to reach the repository before it counts as missing. The bound is 1 s.
const STORING: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(200);
/// A longer history is not searched for real writes, since etcd does that under the lock that every write needs.
const MOST_HEARTBEATS: i64 = 2000;

impl Catalog {
    /// Reads the repository from now on as that cluster's own. `recorded` is its record in etcd.
    pub fn follow_living(&mut self, cluster: &Cluster, recorded: Option<Timeline>) -> Timeline {
        let now = Moment { revision: cluster.revision(), time: clock::now() };
        let own = self.timelines.of_living(&timeline(cluster.id), recorded, now);
        self.follow(own.clone());
        own
    }

    /// The highest revision of the followed timeline, whether or not it can be restored.
    pub fn stored_revision(&self) -> i64 {
        self.followed_extent().map_or(0, |extent| extent.last.revision)
    }
}

impl Session {
    pub async fn recorded_timeline(&self, cluster: &Cluster) -> Result<Option<Timeline>> {
        self.etcd()?.store(cluster).get(&timeline(cluster.id)).await
    }

    /// The timeline of etcd data that takes no writes, with the revision of its database.
    pub fn timeline_of_data(&self, dirs: Dirs) -> Result<(Timeline, i64)> {
        let Data::Of(owner) = data::inspect(self.host(), dirs)? else { bail!("the data is missing or incomplete") };
        let (database, name) = (self.host().locate(data::database(dirs.data))?, timeline(owner.cluster));
        let recorded = records::in_database(&database, &name)?;
        Ok((recorded.unwrap_or_else(|| Timeline::new(name)), snapshot::revision(database)?))
    }

    /// Whether the cluster has not reached a revision that it once had. `cluster` may be an earlier look at it.
    pub async fn has_gone_back(&self, cluster: &Cluster, once: i64) -> Result<bool> {
        if cluster.revision() >= once || self.quorate_cluster().await?.revision() >= once {
            return Ok(false);
        }
        // The members that have answered may only be a little behind.
        sleep(Duration::from_secs(2)).await;
        Ok(self.quorate_cluster().await?.revision() < once)
    }

    /// For a cluster that has gone back. Its new timeline replaces nothing new, so the old one shows as a fork.
    pub async fn leave_timeline(&self, store: &Store, cluster: &Cluster) -> Result<Timeline> {
        let name = timeline(cluster.id);
        let old = store.get(&name).await?.unwrap_or_else(|| Timeline::new(&name));
        let (host, revision) = (self.settings.node.name.clone(), cluster.revision());
        let origin =
            Origin { cause: Cause::WentBack, host, time: clock::now(), parent: Some(old.id.clone()), revision };
        let new = Timeline { id: pki::random_hex(8), origin: Some(origin), ..old };
        store.put(&name, &new).await?;
        Ok(new)
    }

    /// Why the stream lacks writes that are older than its bound, if it does. `cluster` is a look from before the
    /// repository was listed. A write that is still on its way is waited for.
    pub async fn stream_lag(
        &self,
        cluster: &Cluster,
        catalog: &mut Catalog,
        is_batched: bool,
    ) -> Result<Option<String>> {
        if is_batched {
            return self.batches_lag(cluster, catalog).await;
        }
        let Some(write) = self.last_write(cluster, catalog.stored_revision()).await? else { return Ok(None) };
        let end = Instant::now() + STORING;
        while catalog.stored_revision() < write {
            if Instant::now() > end {
                let (stored, now) = (catalog.stored_revision(), cluster.revision());
                return Ok(Some(format!(
                    "the repository ends at revision {stored}, and the cluster has reached {now}"
                )));
            }
            sleep(POLL).await;
            catalog.list_streams().await?;
        }
        Ok(None)
    }

    /// Nobody would wait a minute for a batch, so the streamer's own report says how late it is.
    async fn batches_lag(&self, cluster: &Cluster, catalog: &mut Catalog) -> Result<Option<String>> {
        let store = self.etcd()?.store(cluster);
        let Some(progress) = store.get::<Progress>(&timeline(cluster.id)).await? else { return Ok(None) };
        if progress.stored_revision > Some(catalog.stored_revision()) {
            catalog.list_streams().await?;
        }
        let (stored, lag) =
            (catalog.stored_revision(), progress.lag_at(clock::now(), store.streamer().await?.is_some()));
        Ok(match progress.stored_revision.filter(|written| *written > stored) {
            Some(written) => {
                Some(format!("the repository ends at revision {stored}, though it was written up to {written}"))
            }
            None => (lag > progress.bound_seconds as f64).then(|| format!("the stream is {lag:.0} s behind")),
        })
    }

    /// The last revision after `after` that is more than the renewal of a lease.
    async fn last_write(&self, cluster: &Cluster, after: i64) -> Result<Option<i64>> {
        let end = cluster.revision();
        if end <= after {
            return Ok(None);
        }
        let url = &cluster.serving().find_map(|member| member.status.as_ref()).context("no member serves")?.url;
        let mut watch = self.etcd()?.watch(url, cluster.id, after + 1);
        let search = async {
            let (mut seen, mut last) = (after, None);
            anyhow::ensure!(end - after <= MOST_HEARTBEATS, "the history is too long");
            while seen < end {
                for revision in watch.next().await?.iter().filter(|revision| revision.number <= end) {
                    seen = revision.number;
                    last = if is_heartbeat(revision) { last } else { Some(seen) };
                }
            }
            Ok(last)
        };
        // What cannot be read counts as a write.
        Ok(within(Duration::from_secs(2), Box::pin(search)).await.unwrap_or(Some(end)))
    }
}
