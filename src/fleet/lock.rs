//! Taking the cluster's lock for an operation.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Quorum, Session, refusals};
use crate::{base::Hopeless, etcd::Cluster};

/// Long enough for every other host to upgrade, with slow image pulls.
const QUEUE: Duration = Duration::from_secs(3600);

/// These may be the way out of an alarm. All other operations refuse under one.
const WORK_UNDER_ALARM: [&str; 8] = ["backup", "defrag", "etcd remove", "leave", "renew", "repair", "reset", "stop"];
/// These take a member down, and so wait for another host's maintenance. [`Session::permit`] guards all the others.
const TAKE_A_MEMBER_DOWN: [&str; 5] = ["adopt", "defrag", "maintenance", "replace-member", "upgrade"];

impl Session {
    /// Queues for the cluster's lock. What was observed before it may be stale afterwards. A dry run takes none.
    pub async fn lock(&self, cluster: &Cluster, operation: &str) -> Result<()> {
        if !WORK_UNDER_ALARM.contains(&operation) {
            refusals::alarm(cluster).map_or(Ok(()), Err)?;
        }
        let own = format!(" on {} ({})", self.settings.node.name, self.settings.node.address);
        // With the host to ourselves, a holder here is a killed run, unless it is one that needs no host lock.
        let is_dead = |holder: &str| self.agent.holds_host() && holder.ends_with(&own) && !holder.starts_with("backup");
        self.lock_unless(cluster, &format!("{operation}{own}"), is_dead).await?;
        if TAKE_A_MEMBER_DOWN.contains(&operation) {
            self.require_no_maintenance_elsewhere(cluster).await?;
        }
        Ok(())
    }

    pub async fn lock_unless(&self, cluster: &Cluster, holder: &str, is_dead: impl Fn(&str) -> bool) -> Result<()> {
        if self.agent.options.dry_run || self.holds_lock() {
            return Ok(());
        }
        let store = self.etcd()?.store(cluster);
        let lock = match cluster.has_alarm() {
            true => store.lock_under_alarm(holder, cluster.has_corruption(), QUEUE, is_dead).await?,
            false => store.lock(holder, QUEUE, is_dead).await?,
        };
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

    /// A lock that was taken under an alarm ends with the alarm, since other hosts then take the usual one.
    pub async fn confirm_lock_in(&self, cluster: &Cluster) -> Result<()> {
        let has_ended = self.agent.cluster_lock().is_some_and(|lock| lock.is_for_alarm()) && !cluster.has_alarm();
        ensure!(!has_ended, Hopeless("etcd's alarm has been cleared meanwhile; run the command again".into()));
        let is_void = self.agent.cluster_lock().is_some_and(|lock| !lock.is_for_alarm()) && cluster.has_corruption();
        ensure!(!is_void, Hopeless("etcd has raised the alarm CORRUPT meanwhile; see `agent status`".into()));
        self.confirm_lock().await
    }

    pub async fn confirm_lock(&self) -> Result<()> {
        self.agent.cluster_lock().context("the cluster lock is not held")?.confirm().await
    }
}
