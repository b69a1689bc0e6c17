//! The rollout of one config to every control-plane host, with its progress in etcd.
//!
//! Its phases are: one backup, then each host in turn under the lock, and after the last host the cluster's own
//! objects. The first host publishes the config for the workers.

use std::time::Duration;

use anyhow::Result;

use super::Session;
use crate::{
    base::{clock, retry, versioned::Unreadable},
    etcd::{
        Cluster,
        records::{Failure, HostRecord, ROLLOUT, RolloutRecord},
    },
};

/// How long the backup from the start of a rollout serves the later hosts too.
const FRESH: Duration = Duration::from_hours(1);

#[derive(Clone, Debug, Default)]
pub struct Rollout {
    pub record: RolloutRecord,
    pub is_done_here: bool,
    /// The barrier before the last phase.
    pub is_done_elsewhere: bool,
}

impl Rollout {
    /// Of the session's config.
    pub async fn read(session: &Session, cluster: &Cluster) -> Result<Self> {
        let (store, digest) = (session.etcd()?.store(cluster), session.settings.shared_digest());
        let record = RolloutRecord::of(&session.settings, store.get(ROLLOUT).await?);
        let mut rollout = Self { record, is_done_here: false, is_done_elsewhere: true };
        for member in &cluster.members {
            let is_done = store.get::<HostRecord>(&member.name).await?.is_some_and(|host| host.config_digest == digest);
            match session.own_member(cluster).is_some_and(|own| own.id == member.id) {
                true => rollout.is_done_here = is_done,
                false => rollout.is_done_elsewhere &= is_done,
            }
        }
        Ok(rollout)
    }

    /// Whether some host has this config already, and others do not.
    pub fn is_under_way(&self) -> bool {
        self.record.published && !self.record.finished
    }

    pub fn has_fresh_backup(&self) -> bool {
        self.record.backed_up.is_some_and(|time| clock::now() < time + FRESH) && !self.record.finished
    }

    /// Of whichever config was rolled out last.
    pub async fn last_failure(session: &Session) -> Option<Failure> {
        session.store().await.ok()?.get::<RolloutRecord>(ROLLOUT).await.ok()??.failure
    }

    /// Whether the last rollout shows that the cluster's own records are not of the session's config.
    pub async fn has_other_records(session: &Session) -> Result<bool> {
        let last = retry("etcd to give the record", async || match session.store().await?.get(ROLLOUT).await {
            // A restore must not depend on it.
            Err(error) if error.is::<Unreadable>() => Ok(None),
            read => read,
        })
        .await?;
        let digest = session.settings.shared_digest();
        Ok(last.is_some_and(|last: RolloutRecord| match last.config_digest == digest {
            true => !last.published,
            false => last.published,
        }))
    }

    /// On restored data, whose rollout is over. All that stays of it is whether the cluster's records fit the config.
    pub async fn reset(session: &Session, is_other_config: bool) -> Result<()> {
        let published = !(is_other_config || Self::has_other_records(session).await?);
        let fresh = RolloutRecord { published, ..RolloutRecord::of(&session.settings, None) };
        retry("etcd to accept the record", async || session.store().await?.put(ROLLOUT, &fresh).await).await
    }

    /// Edits the record, starting a new one if the last was of another config.
    pub async fn update(session: &Session, edit: impl Fn(&mut RolloutRecord)) -> Result<()> {
        retry("etcd to accept the record", async || {
            let store = session.store().await?;
            let mut record = RolloutRecord::of(&session.settings, store.get(ROLLOUT).await?);
            edit(&mut record);
            store.put(ROLLOUT, &record).await
        })
        .await
    }

    pub async fn record_host(session: &Session) -> Result<()> {
        let (name, record) = (&session.settings.node.etcd_name, HostRecord::of(&session.settings));
        retry("etcd to accept the record", async || session.store().await?.put(name, &record).await).await
    }
}
