//! The cluster's one lock: a key on an etcd lease. It outlives any API server and ends with its holder.
//! Under an alarm a [`Turn`] stands in for it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use tokio::time::Instant;

use super::{
    Store,
    request::{Condition, Reply, Request, Stored},
    turn::Turn,
};
use crate::base::{Hopeless, task, wait_for};

pub const KEY: &str = "/controlplane-agent/lock";
/// etcd starts a lease's time afresh after an election, so a restart of the holder's own member does not end it.
const TTL_SECONDS: i64 = 15;
/// Under CORRUPT no lease can end, so the key would stay for ever. Its holder changes no member once it sees that alarm.
const VOID_UNDER_CORRUPT: Duration = Duration::from_secs(60);

enum Claim {
    Lease(i64),
    Turn(Turn),
}

pub struct ClusterLock {
    store: Store,
    claim: Claim,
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
        Ok(ClusterLock { store: self.clone(), claim: Claim::Lease(lease), lost, keeper })
    }

    /// The same while etcd has an alarm.
    pub async fn lock_under_alarm(
        &self,
        holder: &str,
        is_corrupt: bool,
        limit: Duration,
        is_dead: impl Fn(&str) -> bool,
    ) -> Result<ClusterLock> {
        // A holder from before the alarm may still be at work. If the key cannot be read, it cannot confirm its lock either.
        let began = Instant::now();
        let is_void = || is_corrupt && began.elapsed() > VOID_UNDER_CORRUPT;
        let is_free = async || match self.lock_holder().await {
            Ok(Some(other)) if !is_dead(&other) && !is_void() => bail!("it is held by {other}"),
            Err(error) if !format!("{error:#}").contains("corrupt cluster") => Err(error),
            _ => Ok(()),
        };
        let turn = Turn::take(self, holder, limit, &is_dead, is_free).await?;
        let (claim, lost) = (Claim::Turn(turn.clone()), Arc::<AtomicBool>::default());
        let keeper = task::spawn(keep_turn(turn, lost.clone()));
        Ok(ClusterLock { store: self.clone(), claim, lost, keeper })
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

async fn keep_turn(turn: Turn, lost: Arc<AtomicBool>) {
    turn.keep().await;
    lost.store(true, Ordering::Relaxed);
}

impl ClusterLock {
    /// Whether it keeps other hosts out only while the alarm lasts.
    pub fn is_for_alarm(&self) -> bool {
        matches!(self.claim, Claim::Turn(_))
    }

    /// Fails once the lease is known to have ended. It sends no request.
    pub fn check(&self) -> Result<(), Hopeless> {
        if self.lost.load(Ordering::Relaxed) { Err(lost()) } else { Ok(()) }
    }

    /// Asks etcd: a process that was suspended has not heard of the loss yet.
    pub async fn confirm(&self) -> Result<()> {
        let is_held = match &self.claim {
            Claim::Lease(lease) => {
                let stored = self.store.value(KEY).await.context("cannot confirm the cluster lock")?;
                stored.is_some_and(|stored| stored.lease == *lease)
            }
            Claim::Turn(turn) => turn.renew().await?,
        };
        self.lost.fetch_or(!is_held, Ordering::Relaxed);
        Ok(self.check()?)
    }

    /// The store, writing records only while this lock is held.
    pub fn fence(&self, store: Store) -> Store {
        match self.claim {
            Claim::Lease(lease) => Store { fence: Some(Condition::Leased { key: KEY.into(), lease }), ..store },
            // A transaction cannot compare a role.
            Claim::Turn(_) => store,
        }
    }

    /// If this fails the lease runs out by itself.
    pub async fn release(&self) {
        match &self.claim {
            Claim::Lease(lease) => _ = self.store.call(Request::RevokeLease(*lease)).await,
            Claim::Turn(turn) => turn.release().await,
        }
    }
}

impl Drop for ClusterLock {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}
