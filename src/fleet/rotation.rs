//! A rotation's progress in etcd, and whether this host has a part of it to do.
//!
//! Each phase goes through the hosts one at a time, under the lock. Whoever then finds them all done does the cluster's
//! own part.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Session;
use crate::{
    base::{Refusal, refuse_unless, retry},
    config::Role,
    etcd::{Cluster, Member, records::Record},
    node::{Intent, Lifecycle},
    pki::{self, Lineage, Phase, Rotation},
};

pub const NAME: &str = "current";
pub const OPERATION: &str = "rotate";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub rotation: Rotation,
    /// Until every host has them: the new keys, in hex, sealed with a key that only control-plane hosts have.
    pub sealed_keys: Option<String>,
    pub old_keys_digest: String,
    /// Whether the host that began it had a repository. Another may not see one that is only in the environment.
    pub has_repository: bool,
    /// The members, by ID in hex, whose hosts are in this phase; each with its files that only the operator can replace.
    pub hosts: BTreeMap<String, Vec<PathBuf>>,
    /// The member whose host has begun its part and has not ended it. No other begins meanwhile.
    pub busy: Option<String>,
    /// The cluster's own part of this phase is done.
    pub is_settled: bool,
    /// Since when pods start with both CAs.
    pub trusted: Option<Timestamp>,
    /// Signed with the old key.
    pub proof_token: Option<String>,
    /// From this revision on, no object has the unused encryption key.
    pub rewritten_at: Option<i64>,
}

impl Record for Progress {
    const KIND: &str = "rotations";
}

/// The CAs after `certs extend-ca`, for the other hosts. Named [`NAME`].
#[derive(Default, Serialize, Deserialize)]
pub struct Extension {
    pub authorities: pki::Extended,
}

impl Record for Extension {
    const KIND: &str = "extensions";
}

pub fn id_of(member: &Member) -> String {
    format!("{:x}", member.id)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Host,
    Cluster,
}

impl Progress {
    pub fn new(rotation: Rotation) -> Self {
        Self {
            rotation,
            sealed_keys: None,
            old_keys_digest: String::new(),
            has_repository: false,
            hosts: BTreeMap::new(),
            busy: None,
            is_settled: false,
            trusted: None,
            proof_token: None,
            rewritten_at: None,
        }
    }

    pub async fn read(session: &Session, cluster: &Cluster) -> Result<Option<Self>> {
        session.etcd()?.store(cluster).get(NAME).await
    }

    /// Under the lock.
    pub async fn update(session: &Session, edit: impl Fn(&mut Self)) -> Result<()> {
        retry("etcd to accept the record", async || {
            let store = session.store().await?;
            let Some(mut progress) = store.get::<Self>(NAME).await? else { return Ok(()) };
            edit(&mut progress);
            store.put(NAME, &progress).await
        })
        .await
    }

    pub fn enter(&mut self, phase: Phase) {
        if self.rotation.phase != phase {
            (self.rotation.phase, self.sealed_keys, self.is_settled) = (phase, None, false);
            self.hosts.clear();
        }
    }

    pub fn has_ended(&self) -> bool {
        self.rotation.phase.is_last() && self.is_settled
    }

    pub fn late_members<'c>(&self, cluster: &'c Cluster) -> Vec<&'c Member> {
        cluster.members.iter().filter(|member| !self.hosts.contains_key(&id_of(member))).collect()
    }

    /// A former member blocks nobody.
    pub fn busy_member<'c>(&self, cluster: &'c Cluster) -> Option<&'c Member> {
        cluster.members.iter().find(|member| self.busy == Some(id_of(member)))
    }

    /// What the host of that member can do now.
    pub fn part_for(&self, cluster: &Cluster, own: &Member) -> Option<Part> {
        let late = self.late_members(cluster);
        match self.busy_member(cluster) {
            Some(busy) => (busy.id == own.id).then_some(Part::Host),
            None if late.iter().any(|member| member.id == own.id) => Some(Part::Host),
            None => (late.is_empty() && !self.is_settled).then_some(Part::Cluster),
        }
    }

    /// For a host that is about to join with these keys. It has read them before it had the lock.
    pub fn admits(&self, lineage: &Lineage) -> Result<(), Refusal> {
        let Rotation { id, phase, .. } = &self.rotation;
        let fits = match lineage.rotation.as_ref().filter(|own| own.id == *id) {
            Some(own) => own.phase.fits(*phase),
            None => matches!(phase, Phase::Trust | Phase::Withdraw),
        };
        refuse_unless!(
            fits,
            Refusal::temporary(
                "the cluster's keys have been rotated since that backup or ticket; run `agent backup` or `agent ticket` on \
                 a member, and join again"
            )
        );
        Ok(())
    }
}

pub fn is_interrupted(session: &Session) -> Result<bool> {
    Ok(Lifecycle::read(session.host())?.intent() == Some(&Intent::Other(OPERATION.into())))
}

/// Whether `agent rotate` would do something on this host now.
pub async fn is_due(session: &Session) -> Result<bool> {
    if is_interrupted(session)? {
        return Ok(true);
    }
    if session.settings.node.role == Role::ControlPlane {
        let cluster = session.quorate_cluster().await?;
        let Some(own) = session.own_member(&cluster) else { return Ok(false) };
        if Progress::read(session, &cluster).await?.is_some_and(|it| it.part_for(&cluster, own).is_some()) {
            return Ok(true);
        }
    }
    Ok(session.api().await?.trust_due_on(&session.settings.node.name).await?.is_some())
}
