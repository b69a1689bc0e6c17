//! The cluster's lock while etcd has an alarm.
//!
//! etcd then refuses to write a key or grant a lease, but its members still agree on roles. So a turn is a role with no
//! permissions. A host adds its role, and has the turn if it then sees no other. It renews the turn by replacing the role
//! with one of a new name. A name that stays is a dead holder's, and the next host deletes it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::{Store, request::Request};
use crate::{base::wait_for, pki};

/// A role is named `PREFIX RANDOM HOLDER`.
const PREFIX: &str = "controlplane-agent-turn";
const RENEW_EVERY: Duration = Duration::from_secs(3);
/// Longer than a renewal takes while a member is down or an election runs.
const EXPIRES_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Turn {
    store: Store,
    holder: String,
    role: Arc<Mutex<String>>,
}

fn new_role(holder: &str) -> String {
    format!("{PREFIX} {} {holder}", pki::random_hex(8))
}

fn holder_of(role: &str) -> Option<&str> {
    Some(role.strip_prefix(PREFIX)?.trim_start().split_once(' ')?.1)
}

impl Store {
    async fn turns(&self) -> Result<Vec<String>> {
        Ok(self.roles().await?.into_iter().filter(|role| holder_of(role).is_some()).collect())
    }

    /// Fails while another host has the turn. `first_seen` keeps the time at which each role was first listed.
    async fn clear_dead_turns(
        &self,
        first_seen: &mut BTreeMap<String, Instant>,
        is_dead: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let roles = self.turns().await?;
        first_seen.retain(|role, _| roles.contains(role));
        let mut living = None;
        for role in roles {
            let holder = holder_of(&role).unwrap_or_default().to_owned();
            if is_dead(&holder) || first_seen.entry(role.clone()).or_insert_with(Instant::now).elapsed() > EXPIRES_AFTER
            {
                self.call(Request::DeleteRole(role)).await?;
            } else {
                living = Some(holder);
            }
        }
        living.map_or(Ok(()), |holder| bail!("it is held by {holder}"))
    }
}

impl Turn {
    /// Queues for it. `is_free` fails while something else is in the way.
    pub async fn take(
        store: &Store,
        holder: &str,
        limit: Duration,
        is_dead: impl Fn(&str) -> bool,
        is_free: impl AsyncFn() -> Result<()>,
    ) -> Result<Self> {
        let mut first_seen = BTreeMap::new();
        let role = wait_for("the cluster lock", limit, async || {
            is_free().await?;
            store.clear_dead_turns(&mut first_seen, &is_dead).await?;
            let role = new_role(holder);
            store.call(Request::AddRole(role.clone())).await?;
            if store.turns().await.is_ok_and(|roles| roles == [role.clone()]) {
                return Ok(role);
            }
            store.call(Request::DeleteRole(role)).await?;
            // Or both would give way again and again.
            sleep(Duration::from_millis(pki::random(1)[0].into())).await;
            bail!("another host asked at the same time")
        })
        .await?;
        Ok(Self { store: store.clone(), holder: holder.into(), role: Arc::new(role.into()) })
    }

    /// Whether it is still held. The old role outlasts the arrival of the new one, so no other host can get in between.
    pub async fn renew(&self) -> Result<bool> {
        let (mut role, next) = (self.role.lock().await, new_role(&self.holder));
        self.store.call(Request::AddRole(next.clone())).await?;
        let is_held = self.store.turns().await.map(|roles| roles.contains(&role) && roles.contains(&next));
        let spare = if matches!(is_held, Ok(true)) { std::mem::replace(&mut *role, next) } else { next };
        // A role that stays behind expires.
        _ = self.store.call(Request::DeleteRole(spare)).await;
        is_held.context("cannot confirm the cluster lock")
    }

    /// Returns once the turn is lost.
    pub async fn keep(&self) {
        loop {
            sleep(RENEW_EVERY).await;
            if matches!(self.renew().await, Ok(false)) {
                return;
            }
        }
    }

    /// If this fails the turn expires.
    pub async fn release(&self) {
        _ = self.store.call(Request::DeleteRole(self.role.lock().await.clone())).await;
    }
}
