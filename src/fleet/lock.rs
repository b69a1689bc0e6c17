//! Taking the cluster's lock for an operation.

use std::time::Duration;

use anyhow::{Context, Result};

use super::{Quorum, Session, refusals};
use crate::etcd::Cluster;

/// Long enough for every other host to upgrade, with slow image pulls.
const QUEUE: Duration = Duration::from_secs(3600);

/// Under an alarm etcd grants no lease, so nobody can take the lock. These may be the way out, and go on without it.
const WORK_UNDER_ALARM: [&str; 8] = ["backup", "defrag", "etcd remove", "leave", "renew", "repair", "reset", "stop"];

impl Session {
    /// Queues for the cluster's lock. What was observed before it may be stale afterwards. A dry run takes none.
    pub async fn lock(&self, cluster: &Cluster, operation: &str) -> Result<()> {
        if !WORK_UNDER_ALARM.contains(&operation) {
            refusals::alarm(cluster).map_or(Ok(()), Err)?;
        }
        let own = format!(" on {} ({})", self.settings.node.name, self.settings.node.address);
        // With the host to ourselves, a holder here is a killed run, unless it is one that needs no host lock.
        let is_dead = |holder: &str| self.agent.holds_host() && holder.ends_with(&own) && !holder.starts_with("backup");
        self.lock_unless(cluster, &format!("{operation}{own}"), is_dead).await
    }

    pub async fn lock_unless(&self, cluster: &Cluster, holder: &str, is_dead: impl Fn(&str) -> bool) -> Result<()> {
        if self.agent.options.dry_run || self.holds_lock() || cluster.has_alarm() {
            return Ok(());
        }
        let lock = self.etcd()?.store(cluster).lock(holder, QUEUE, is_dead).await?;
        self.agent.hold(lock);
        Ok(())
    }

    pub fn holds_lock(&self) -> bool {
        self.agent.cluster_lock().is_some()
    }

    /// Takes the lock if the quorum is held, and returns the quorum as it is then.
    pub async fn lock_if_held(&self, operation: &str) -> Result<Quorum> {
        let quorum = self.quorum().await?;
        let Ok(cluster) = quorum.held() else { return Ok(quorum) };
        self.commit_to(cluster);
        self.lock(cluster, operation).await?;
        self.quorum().await
    }

    /// The same, unless an alarm has kept this run from taking the lock.
    pub async fn confirm_lock_in(&self, cluster: &Cluster) -> Result<()> {
        if self.holds_lock() || !cluster.has_alarm() { self.confirm_lock().await } else { Ok(()) }
    }

    pub async fn confirm_lock(&self) -> Result<()> {
        self.agent.cluster_lock().context("the cluster lock is not held")?.confirm().await
    }
}
