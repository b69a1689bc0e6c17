//! Steps that touch etcd's members. Each looks at the cluster afresh: the plan's picture of it is seconds old.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{
    Who,
    control_plane::{self, START, Watch},
    data,
};
use crate::{
    config::ETCD_PEER_PORT,
    engine::{Hopeless, wait_for},
    etcd::{Cluster, Member},
    host::network,
    kubeadm::static_pod::{CORE, ETCD},
    ops::{Refusal, local::etcd_quota, refusal::require, session::Session},
};

/// etcd refuses a change of members until its peers have been connected for 5 s.
const CHANGE: Duration = Duration::from_secs(45);
/// A large database takes long to copy, but a learner that nobody can reach shows within seconds.
const CATCH_UP: Duration = Duration::from_secs(1800);
const REACHED: Duration = Duration::from_secs(20);

/// A member may pause if the rest keep quorum. In a cluster of one or two no member ever can, so there it is enough
/// that nothing else is wrong.
pub fn can_be_spared(cluster: &Cluster, id: u64) -> bool {
    let others_serve = cluster.members.iter().all(|member| member.id == id || member.is_serving());
    others_serve || cluster.survives_stopping(id)
}

pub async fn confirm_safe(session: &Session<'_>, who: &Who) -> Result<()> {
    session.confirm_lock().await?;
    let cluster = session.quorate_cluster().await?;
    Ok(require(can_be_spared(&cluster, who.id), || Refusal::Ailing(cluster.ailing()))?)
}

pub async fn seize_lock(session: &Session<'_>) -> Result<()> {
    session.commit_to_own();
    let runtime = session.runtime().await?;
    let mut watch = Watch::new(&runtime, ETCD);
    let serving = async || {
        watch.running().await?;
        session.quorate_cluster().await.map(drop)
    };
    let result = wait_for(ETCD, START, serving).await;
    watch.explain(session, result).await?;
    let cluster = session.quorate_cluster().await?;
    // Once another host has joined, a holder may be alive.
    let alone = cluster.members.len() == 1;
    session
        .lock_unless(&cluster, &format!("restore on {}", session.settings.node.name), |holder| {
            alone || holder.starts_with("restore")
        })
        .await
}

pub async fn await_quorum(session: &Session<'_>) -> Result<()> {
    let serving = async || {
        let cluster = session.quorate_cluster().await?;
        let own = session
            .own_member(&cluster)
            .ok_or_else(|| Hopeless("this host is no longer a member; use `agent join`".into()))?;
        ensure!(own.is_serving(), "this host's member is not serving yet");
        Ok(())
    };
    let waited = wait_for("a quorum", session.settings.recovery.patience, serving).await;
    let remedy = "It stays started; if its peers are gone for good, use `agent etcd recover`";
    waited.map_err(|error| Refusal::CannotTell(format!("{error:#}. {remedy}")))?;
    // What died for want of a quorum would sit out the kubelet's back-off, of up to five minutes.
    let runtime = session.runtime().await?;
    for pod in CORE {
        if runtime.container(pod).await?.is_some_and(|container| container.exited) {
            runtime.remove(pod).await?;
        }
    }
    Ok(())
}

pub async fn hand_over(session: &Session<'_>, who: &Who) -> Result<()> {
    wait_for("the leadership to move", CHANGE, async || {
        let cluster = session.quorate_cluster().await?;
        let leader = cluster.member(who.id).and_then(|member| member.pulse.as_ref()).filter(|pulse| pulse.leader);
        match leader.zip(cluster.successor(who.id)) {
            Some((leader, successor)) => session.etcd()?.move_leader(&leader.url, successor.id).await,
            None => Ok(()),
        }
    })
    .await
}

pub async fn remove(session: &Session<'_>, who: &Who, regardless: bool) -> Result<()> {
    session.confirm_lock().await?;
    wait_for(&format!("etcd to remove {}", who.label), CHANGE, async || {
        let cluster = session.quorate_cluster().await?;
        let Some(member) = cluster.member(who.id) else { return Ok(()) };
        let remedy = "a member has just stopped serving";
        require(regardless || cluster.survives_removing(who.id), || Refusal::WouldLoseQuorum {
            member: who.label.clone(),
            remedy,
        })?;
        session.etcd()?.store(&cluster).without(&member.client_urls).remove_member(who.id).await
    })
    .await
}

fn own_entry<'c>(session: &Session, cluster: &'c Cluster) -> Option<&'c Member> {
    cluster.members.iter().find(|member| member.peer_urls.contains(&session.settings.etcd_peer_url()))
}

pub async fn add_learner(session: &Session<'_>) -> Result<()> {
    session.confirm_lock().await?;
    wait_for("etcd to take a learner", CHANGE, async || {
        let cluster = session.quorate_cluster().await?;
        match own_entry(session, &cluster) {
            Some(_) => Ok(()),
            None => session.etcd()?.store(&cluster).add_learner(&session.settings.etcd_peer_url()).await,
        }
    })
    .await
}

/// A learner can catch up through connections that it opened itself. As a voter it must also be reachable, or the
/// cluster loses quorum at the next election.
async fn await_visit(watch: &mut Watch<'_>) -> Result<()> {
    wait_for(ETCD, START, async || watch.running().await).await?;
    wait_for("the other members to reach this host", REACHED, async || {
        watch.running().await?;
        ensure!(
            network::has_visitor(ETCD_PEER_PORT)?,
            "none has connected to its peer port {ETCD_PEER_PORT}; is a firewall in the way?"
        );
        Ok(())
    })
    .await
}

pub async fn promote(session: &Session<'_>) -> Result<()> {
    let runtime = session.runtime().await?;
    let mut watch = Watch::new(&runtime, ETCD);
    let promoting = async {
        await_visit(&mut watch).await?;
        let mut last_good = std::time::Instant::now();
        wait_for("this host's member to catch up", CATCH_UP, async || {
            watch.running().await?;
            ensure!(last_good.elapsed() < CHANGE, Hopeless("this host has lost touch with the cluster".into()));
            let cluster = session.quorate_cluster().await?;
            last_good = std::time::Instant::now();
            let own = own_entry(session, &cluster).ok_or_else(|| Hopeless("the learner was removed".into()))?;
            if own.learner {
                // etcd would promote one that has the log but does not serve yet, and then be short of a voter.
                ensure!(own.pulse.is_some(), "it does not answer yet");
                session.confirm_lock().await?;
                session.etcd()?.store(&cluster).promote(own.id).await?;
            }
            Ok(())
        })
        .await
    };
    let result = promoting.await;
    watch.explain(session, result).await
}

/// The member goes first and only while it is a learner: a voter's etcd must keep running, or quorum is at stake.
pub async fn abandon_join(session: &Session<'_>) -> Result<()> {
    wait_for("etcd to remove the learner", CHANGE, async || {
        let cluster = session.quorate_cluster().await?;
        match own_entry(session, &cluster) {
            Some(own) if own.learner => session.etcd()?.store(&cluster).remove_member(own.id).await,
            Some(_) => {
                bail!(Hopeless("this host has become a voter after all; run `agent join` again to finish".into()))
            }
            None => Ok(()),
        }
    })
    .await?;
    control_plane::park(session, None).await?;
    control_plane::remove_manifests(session)?;
    data::set_aside(session)
}

pub async fn compact(session: &Session<'_>) -> Result<()> {
    let cluster = session.quorate_cluster().await?;
    session.etcd()?.store(&cluster).compact(cluster.revision()).await
}

pub async fn defragment(session: &Session<'_>, who: &Who) -> Result<()> {
    let cluster = wait_for("every member to serve", CHANGE, async || {
        let cluster = session.quorate_cluster().await?;
        require(cluster.ailing().is_empty(), || Refusal::Ailing(cluster.ailing()))?;
        Ok(cluster)
    })
    .await?;
    // Over its quota etcd grants no lease, so there is no lock, and neither can anything else take one.
    if !cluster.is_out_of_space() {
        session.confirm_lock().await?;
    }
    let member = cluster.member(who.id).with_context(|| format!("{} is no longer a member", who.label))?;
    let pulse = member.pulse.as_ref().context("it does not answer")?;
    if session.own_member(&cluster).is_some_and(|own| own.id == who.id) {
        let (path, needed) = (session.settings.etcd.data_dir.clone(), pulse.size_in_use + pulse.size_in_use / 8);
        let free = session.host().free_space(&path)?;
        require(free >= needed, || Refusal::NoRoom { path, free, needed })?;
    }
    session.etcd()?.defragment(&pulse.url).await
}

pub async fn disarm(session: &Session<'_>) -> Result<()> {
    let cluster = session.quorate_cluster().await?;
    let (size, quota) = (cluster.pulses().map(|pulse| pulse.size).max().unwrap_or(0), etcd_quota(session.host())?);
    ensure!(
        size < quota,
        "etcd still needs {} MiB of its quota of {} MiB; delete objects, or raise quota-backend-bytes in its manifest and the config",
        size >> 20,
        quota >> 20
    );
    session.etcd()?.store(&cluster).disarm_no_space().await
}
