//! What this host needs that it can do by itself. The service and `agent repair` go by the same look.

mod decide;

use anyhow::Result;

pub use self::decide::Need;
use self::decide::{Facts, Own};
use super::{
    facts::{self, Standing},
    findings, observe, on_disk,
};
use crate::{
    base::{first_line, within},
    etcd::{Cluster, hashes::Comparison, last_words},
    fleet::{Diagnosis, Session},
    kubeadm::static_pod::ETCD,
    node::{Intent, Lifecycle, repairs::Repairs},
    pki,
};

/// A stack trace follows the line that counts.
const LOG_LINES: usize = 2000;

pub struct Look {
    pub need: Need,
    /// If it has quorum.
    pub cluster: Option<Cluster>,
    pub hashes: Comparison,
    /// This host's, by its data or else by its name.
    pub member: Option<u64>,
}

impl Look {
    /// Comparing hashes reads every member's whole database, so a caller may pass the result of an earlier look.
    pub async fn take(diagnosis: &Diagnosis, earlier_hashes: Option<Comparison>) -> Result<Self> {
        Self::with(diagnosis, earlier_hashes, Repairs::load(diagnosis.session.host())?).await
    }

    /// Within a try, which must not count against itself.
    pub async fn again(diagnosis: &Diagnosis) -> Result<Self> {
        let mut repairs = Repairs::load(diagnosis.session.host())?;
        repairs.attempts.drain(..repairs.attempts.len().saturating_sub(1));
        Self::with(diagnosis, None, repairs).await
    }

    async fn with(diagnosis: &Diagnosis, earlier_hashes: Option<Comparison>, repairs: Repairs) -> Result<Self> {
        let (session, host) = (&diagnosis.session, Box::pin(observe::host(diagnosis)).await);
        let local = session.local()?;
        let is_control_plane = session.has_credentials() && host.standing != Standing::Worker;
        let cluster = if is_control_plane { session.quorate_cluster().await.ok() } else { None };
        let member = cluster.as_ref().and_then(|cluster| match local.owner() {
            Some(owner) => cluster.member(owner.member),
            None => session.own_member(cluster).filter(|member| member.status.is_none()),
        });
        let hashes = match (earlier_hashes, &cluster) {
            (Some(earlier), _) => earlier,
            (None, Some(cluster)) => session.etcd()?.compare(cluster).await,
            (None, None) => Comparison::Unknown,
        };
        let is_replacing = repairs.unfinished_replacement().is_some_and(|old| match &local.lifecycle {
            Lifecycle::Interrupted(Intent::Join) => true,
            Lifecycle::Member | Lifecycle::Stopped | Lifecycle::Blank => {
                is_control_plane && local.owner().is_none_or(|owner| owner.member == old)
            }
            _ => false,
        });
        let facts = Facts {
            own: own_state(session, &host, is_replacing),
            damage: damage(session, &host).await,
            is_etcd_exiting: is_control_plane && is_exiting(session).await,
            down: down(session, &host).await,
            obstacle: obstacle(session, &host, cluster.as_ref()).await,
            is_alone: session.other_hosts().is_empty(),
            member: member.map(|member| member.id),
            quota: host.quota,
            cluster,
            hashes,
        };
        Ok(Self {
            need: decide::decide(&facts, &repairs),
            cluster: facts.cluster,
            hashes: facts.hashes,
            member: facts.member,
        })
    }
}

fn own_state(session: &Session, host: &facts::Facts, is_replacing: bool) -> Own {
    let is_at_work = host.operation.as_ref().is_some_and(|it| it.running) && !session.agent.holds_host();
    match host.standing {
        _ if host.fence.is_some() || host.maintenance.is_some() || is_at_work => Own::NotOurs,
        _ if is_replacing => Own::BeingReplaced,
        _ if host.operation.is_some() => Own::NotOurs,
        Standing::ControlPlane => Own::Member,
        Standing::Worker => Own::Worker,
        Standing::Blank | Standing::Stopped | Standing::Left | Standing::Rehearsal => Own::NotOurs,
    }
}

async fn is_exiting(session: &Session) -> bool {
    let container = async { session.runtime().await.ok()?.container(ETCD).await.ok()? };
    container.await.is_some_and(|it| it.exited || (it.follows_crash && !it.running))
}

/// By the files themselves, or by etcd's last words.
async fn damage(session: &Session, host: &facts::Facts) -> Option<String> {
    if host.standing == Standing::Worker || !session.has_credentials() || !session.is_own_member_down().await {
        return None;
    }
    if let Some(damage) = on_disk::damage(session) {
        return Some(damage);
    }
    let words = last_words::damage(&session.runtime().await.ok()?.log(ETCD, LOG_LINES).await.ok()?)?;
    Some(format!("etcd exits on its data in {} (\"{words}\")", session.settings.etcd.data_dir.display()))
}

/// The first thing that `up` would repair.
async fn down(session: &Session, host: &facts::Facts) -> Option<String> {
    let found = findings::judge_host(host);
    let own_pods = crate::node::running::own_pods(session.host());
    let is_foreign = |problem: &str| {
        let name = problem.split(' ').next().unwrap_or_default();
        name != "kubelet" && !own_pods.contains(name)
    };
    let has_expired = host.certificates.iter().any(|it| !it.is_ca && it.state == pki::State::Expired);
    let first = found.faults.into_iter().chain(found.warnings).find(|finding| match finding.kind.as_str() {
        "component" => !is_foreign(&finding.problem),
        "certificate" => has_expired && host.standing == Standing::ControlPlane,
        kind => kind == "service",
    });
    if first.is_some() || host.standing != Standing::ControlPlane {
        return first.map(|finding| finding.problem);
    }
    let node = within(super::components::REQUEST, async { session.api().await?.node(&host.node).await }).await.ok()?;
    (!node.is_some_and(|it| it.control_plane))
        .then(|| format!("the Node {} is missing, or has lost its role", host.node))
}

/// What a person must see to first.
async fn obstacle(session: &Session, host: &facts::Facts, cluster: Option<&Cluster>) -> Option<String> {
    const KINDS: [&str; 8] = ["disk", "volume", "address", "config", "unreadable", "edited", "missing-file", "ca"];
    if let Some(fault) = findings::judge_host(host).faults.into_iter().find(|it| KINDS.contains(&it.kind.as_str())) {
        return Some(fault.problem);
    }
    session.require_no_maintenance_elsewhere(cluster?).await.err().map(|error| first_line(&error))
}
