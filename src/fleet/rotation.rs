//! A rotation's progress in etcd, and whether this host has a part of it to do.
//!
//! Each phase goes through the hosts one at a time, under the lock. Whoever then finds them all done does the cluster's
//! own part.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Session;
use crate::{
    base::{Refusal, refuse_unless, retry},
    cluster::{Api, trust::BootstrapToken},
    config::Role,
    etcd::{Cluster, Member, records::Record},
    host::Host,
    node::{Intent, Lifecycle},
    pki::{self, Key, Lineage, NodeTrust, Phase, Probe, Rotation},
};

pub const NAME: &str = "current";
pub const OPERATION: &str = "rotate";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    pub rotation: Rotation,
    /// `None` if version 0.1.0 or a restore has begun it.
    pub start: Option<Start>,
    /// Until every host has the new keys.
    pub handover: Option<Handover>,
    /// In place of `handover` if version 0.1.0 has begun it: the new keys, sealed with `pki::sealing_key`.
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
    /// Signed with the new key, by the first host that uses it.
    pub new_proof_token: Option<String>,
    /// From then on, no outside verifier has a cached copy of the issuer's keys that lacks the new one.
    pub issuer_ready: Option<Timestamp>,
    /// From this revision on, no object has the unused encryption key.
    pub rewritten_at: Option<i64>,
}

impl Record for Progress {
    const KIND: &str = "rotations";
    const FORMAT: u32 = 2;

    /// Hosts with version 0.1.0 can end what that version has begun, and refuse the rest.
    fn format(&self) -> u32 {
        if self.start.is_some() { 2 } else { 1 }
    }
}

/// Why a rotation was begun, and what was there before it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub purpose: Purpose,
    /// The UIDs of their Secrets.
    pub bootstrap_tokens: BTreeSet<String>,
    pub stream: Option<String>,
    /// Version 0.1.0 was turning encryption on, so only some hosts have its key. The digest leaves that key out.
    pub has_mixed_encryption: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Purpose {
    Planned,
    /// By `upgrade`. It finishes by itself.
    TurnOnEncryption,
    #[serde(rename_all = "camelCase")]
    Leak {
        /// The review begins here.
        since: Timestamp,
        /// It began with a move to a new repository.
        has_moved: bool,
        /// The operator has seen the review, and the old credentials were dead.
        is_closed: bool,
    },
}

/// How the new keys reach each host: it offers a one-time key, and a host that has them seals them to it. By member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    pub offers: BTreeMap<String, String>,
    pub sealed: BTreeMap<String, String>,
}

/// Certificates of the CAs that the last phase drops. Named [`NAME`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Probes {
    pub rotation: String,
    pub probes: BTreeMap<Key, Probe>,
}

impl Record for Probes {
    const KIND: &str = "probes";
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
    /// Sealing the new keys for the hosts that have asked.
    Handover,
    Cluster,
}

impl Progress {
    pub fn new(rotation: Rotation) -> Self {
        Self {
            rotation,
            start: None,
            handover: None,
            sealed_keys: None,
            old_keys_digest: String::new(),
            has_repository: false,
            hosts: BTreeMap::new(),
            busy: None,
            is_settled: false,
            trusted: None,
            proof_token: None,
            new_proof_token: None,
            issuer_ready: None,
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
            (self.rotation.phase, self.is_settled) = (phase, false);
            (self.handover, self.sealed_keys) = (None, None);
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

    pub fn purpose(&self) -> Purpose {
        self.start.as_ref().map_or(Purpose::Planned, |start| start.purpose)
    }

    pub fn is_after_leak(&self) -> bool {
        matches!(self.purpose(), Purpose::Leak { .. })
    }

    /// Whether it must end with this rotation, since it would get a certificate of the new CA.
    pub fn retires(&self, token: &BootstrapToken) -> bool {
        let is_earlier = match &self.start {
            Some(start) => start.bootstrap_tokens.contains(&token.uid),
            None => token.created <= Some(self.rotation.started),
        };
        is_earlier && self.rotation.has(Key::Ca) && self.rotation.phase.uses_new()
    }

    /// A token of the key that this phase does not sign with.
    pub fn unused_token(&self) -> Option<&str> {
        if self.rotation.phase.uses_new() { &self.proof_token } else { &self.new_proof_token }.as_deref()
    }

    /// The members whose hosts are known to have the new keys, during the handover.
    pub fn key_holders<'c>(&self, cluster: &'c Cluster) -> Vec<&'c Member> {
        let holds =
            |id: String| self.hosts.contains_key(&id) || self.handover.iter().any(|it| it.sealed.contains_key(&id));
        cluster.members.iter().filter(|member| holds(id_of(member))).collect()
    }

    /// The one-time key with which that member's host waits for the new keys.
    pub fn open_offer(&self, member: &Member) -> Option<&str> {
        let (handover, id) = (self.handover.as_ref()?, id_of(member));
        handover.offers.get(&id).filter(|_| !handover.sealed.contains_key(&id)).map(String::as_str)
    }

    /// What the host of that member can do now.
    pub fn part_for(&self, cluster: &Cluster, own: &Member) -> Option<Part> {
        if let Some(busy) = self.busy_member(cluster) {
            return (busy.id == own.id).then_some(Part::Host);
        }
        let (late, holders) = (self.late_members(cluster), self.key_holders(cluster));
        let is_among = |members: &[&Member]| members.iter().any(|member| member.id == own.id);
        if is_among(&holders) && late.iter().any(|member| self.open_offer(member).is_some()) {
            Some(Part::Handover)
        } else if is_among(&late) {
            // With nobody to wait for, its part is to say so.
            (self.open_offer(own).is_none() || holders.is_empty()).then_some(Part::Host)
        } else {
            (late.is_empty() && !self.is_settled).then_some(Part::Cluster)
        }
    }

    /// The members on whose hosts `agent rotate` moves a late host on.
    pub fn awaited_members<'c>(&self, cluster: &'c Cluster) -> Vec<&'c Member> {
        let has_part = |member: &&Member| matches!(self.part_for(cluster, member), Some(Part::Host | Part::Handover));
        cluster.members.iter().filter(has_part).collect()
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
    Ok(node_part(session, &session.api().await?).await?.is_some())
}

pub enum NodePart {
    Follow(NodeTrust),
    /// It has followed, and its network plugin's tokens have changed since.
    Report(NodeTrust),
}

/// What this host's Node has yet to do.
pub async fn node_part(session: &Session, api: &Api) -> Result<Option<NodePart>> {
    let Some(trust) = api.trust().await? else { return Ok(None) };
    Ok(match api.holder(&session.settings.node.name).await? {
        Some(own) if !own.holds(&trust) => Some(NodePart::Follow(trust)),
        Some(own) if own.old_tokens != old_plugin_tokens(session.host(), &trust) => Some(NodePart::Report(trust)),
        _ => None,
    })
}

/// The network plugins' files that have a token of an unused key. A plugin copies its token there, and may renew it only
/// after hours. What cannot be read is listed too.
pub fn old_plugin_tokens(host: &Host, trust: &NodeTrust) -> Vec<String> {
    const PLUGINS: &str = "/etc/cni/net.d";
    if trust.unused_token_keys.is_empty() {
        return Vec::new();
    }
    let Ok(mut files) = host.read_tree(PLUGINS) else { return vec![format!("{PLUGINS}, which cannot be read,")] };
    files.retain(|_, file| pki::key_ids_in(&file.content).any(|id| trust.unused_token_keys.contains(&id)));
    files.keys().map(|path| path.to_string_lossy().escape_debug().to_string()).collect()
}
