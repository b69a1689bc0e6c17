//! The cluster's one lock: a key on an etcd lease. It outlives any API server and ends with its holder.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;

use super::{
    Store,
    request::{Condition, Reply, Request, Stored},
};
use crate::base::{Hopeless, task, wait_for};

pub const KEY: &str = "/controlplane-agent/lock";
/// etcd starts a lease's time afresh after an election, so a restart of the holder's own member does not end it.
const TTL_SECONDS: i64 = 15;

pub struct ClusterLock {
    store: Store,
    lease: i64,
    lost: Arc<AtomicBool>,
    keeper: tokio::task::JoinHandle<()>,
}

pub(super) fn lost() -> Hopeless {
    Hopeless("the cluster lock was lost, so another host may be making changes; run the command again".into())
}

impl Store {
    pub async fn lock_holder(&self) -> Result<Option<String>> {
        Ok(self.value(KEY).await?.map(|stored| String::from_utf8_lossy(&stored.value).into_owned()))
    }

    /// Queues for the lock. `is_dead` says whether the present holder is known to be gone, which saves the wait
    /// for its lease.
    pub async fn lock(&self, holder: &str, limit: Duration, is_dead: impl Fn(&str) -> bool) -> Result<ClusterLock> {
        let lease = wait_for("the cluster lock", limit, async || {
            if let Some(Stored { value, lease }) = self.value(KEY).await? {
                let other = String::from_utf8_lossy(&value);
                ensure!(is_dead(&other), "it is held by {other}");
                self.call(Request::RevokeLease(lease)).await?;
            }
            let Reply::Lease(lease) = self.call(Request::GrantLease { seconds: TTL_SECONDS }).await? else {
                bail!("etcd granted no lease")
            };
            let stored = Stored { value: holder.into(), lease };
            self.call(Request::Put { key: KEY.into(), stored, only_if: Some(Condition::Absent) }).await?;
            // The key tells who won, also when the answer to the transaction was lost and it ran twice.
            ensure!(self.value(KEY).await?.is_some_and(|stored| stored.lease == lease), "another host was quicker");
            Ok(lease)
        })
        .await?;
        let lost = Arc::<AtomicBool>::default();
        let keeper = task::spawn(keep_alive(self.clone(), lease, lost.clone()));
        Ok(ClusterLock { store: self.clone(), lease, lost, keeper })
    }
}

/// Through every member, since the holder may be about to stop any one of them.
async fn keep_alive(store: Store, lease: i64, lost: Arc<AtomicBool>) {
    let renewal = Request::RenewLease(lease);
    loop {
        tokio::time::sleep(renewal.limit()).await;
        let replies = join_all(store.urls.iter().map(|url| store.etcd.call(url, &renewal))).await;
        let said = |wanted| replies.iter().flatten().any(|reply| *reply == wanted);
        if said(Reply::Rejected) && !said(Reply::Done) {
            return lost.store(true, Ordering::Relaxed);
        }
    }
}

impl ClusterLock {
    /// Fails once the lease is known to have ended. It sends no request.
    pub fn check(&self) -> Result<(), Hopeless> {
        if self.lost.load(Ordering::Relaxed) { Err(lost()) } else { Ok(()) }
    }

    /// Asks etcd: a process that was suspended has not heard of the loss yet.
    pub async fn confirm(&self) -> Result<()> {
        let stored = self.store.value(KEY).await.context("cannot confirm the cluster lock")?;
        self.lost.fetch_or(stored.is_none_or(|stored| stored.lease != self.lease), Ordering::Relaxed);
        Ok(self.check()?)
    }

    /// The store, writing records only while this lock is held.
    pub fn fence(&self, store: Store) -> Store {
        Store { fence: Some(Condition::Leased { key: KEY.into(), lease: self.lease }), ..store }
    }

    /// If this fails the lease runs out by itself.
    pub async fn release(&self) {
        let _ = self.store.call(Request::RevokeLease(self.lease)).await;
    }
}

impl Drop for ClusterLock {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}
