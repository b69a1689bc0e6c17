//! The cluster's one lock: a key on an etcd lease. It outlives any API server and dies with its holder.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Client, Compare, CompareOp, PutOptions, Txn, TxnOp};
use futures::future::join_all;

use super::Store;
use crate::engine::wait_for;

const KEY: &str = "/controlplane-agent/lock";
/// etcd starts a lease's time afresh after an election, so a restart of the holder's own member does not end it.
const TTL_SECONDS: i64 = 15;

pub struct ClusterLock {
    store: Store,
    lease: i64,
    keeper: tokio::task::JoinHandle<()>,
}

impl Store {
    async fn lock_entry(&self) -> Result<Option<(String, i64)>> {
        let entry = self.ask(|mut client| async move { client.get(KEY, None).await }).await?;
        Ok(entry.kvs().first().map(|kv| (String::from_utf8_lossy(kv.value()).into_owned(), kv.lease())))
    }

    pub async fn lock_holder(&self) -> Result<Option<String>> {
        Ok(self.lock_entry().await?.map(|(holder, _)| holder))
    }

    /// Queues for the lock. `is_dead` says whether the present holder is known to be gone, which spares the wait
    /// for its lease.
    pub async fn lock(&self, holder: &str, limit: Duration, is_dead: impl Fn(&str) -> bool) -> Result<ClusterLock> {
        let lease = wait_for("the cluster lock", limit, async || {
            if let Some((other, lease)) = self.lock_entry().await? {
                ensure!(is_dead(&other), "it is held by {other}");
                self.revoke(lease).await?;
            }
            let lease = self.ask(|mut client| async move { client.lease_grant(TTL_SECONDS, None).await }).await?.id();
            let take = Txn::new().when([Compare::version(KEY, CompareOp::Equal, 0)]).and_then([TxnOp::put(
                KEY,
                holder,
                Some(PutOptions::new().with_lease(lease)),
            )]);
            let take = &take;
            self.ask(|mut client| async move { client.txn(take.clone()).await }).await?;
            // The key tells who won, also when the answer to the transaction was lost and it ran twice.
            match self.lock_entry().await? {
                Some((_, owner)) if owner == lease => Ok(lease),
                _ => bail!("another host was quicker"),
            }
        })
        .await?;
        Ok(ClusterLock { store: self.clone(), lease, keeper: tokio::spawn(keep_alive(self.clone(), lease)) })
    }

    async fn revoke(&self, lease: i64) -> Result<()> {
        self.ask(|mut client| async move { client.lease_revoke(lease).await.map(drop) }).await
    }
}

/// Through every member, since the holder may be about to stop any one of them.
async fn keep_alive(store: Store, lease: i64) {
    let interval = Duration::from_secs(3);
    loop {
        tokio::time::sleep(interval).await;
        let renew = move |mut client: Client| async move { client.lease_keep_alive(lease).await.map(drop) };
        join_all(store.urls.iter().map(|url| store.etcd.ask(url, interval, renew))).await;
    }
}

impl ClusterLock {
    /// To be called just before anything is stopped.
    pub async fn confirm(&self) -> Result<()> {
        let entry = self.store.lock_entry().await.context("cannot confirm the cluster lock")?;
        ensure!(
            entry.is_some_and(|(_, lease)| lease == self.lease),
            "the cluster lock was lost; run the command again"
        );
        Ok(())
    }

    /// If this fails the lease runs out by itself.
    pub async fn release(&self) {
        let _ = self.store.revoke(self.lease).await;
    }
}

impl Drop for ClusterLock {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}
