//! What a joining host must know of the cluster's members.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, ensure};
use tokio::time::Instant;

use super::plan::{self, Facts, Joiner};
use crate::{
    base::{clock, refuse_unless, wait_for},
    cluster::Api,
    config::Settings,
    etcd::{Cluster, Member, records::HostRecord},
    fleet::Session,
};

/// Certificates are backdated by more than this.
const CLOCK_SECONDS: i64 = 240;
/// A member that is merely restarting answers again within this time.
const SILENCE: Duration = Duration::from_secs(15);
/// For the learner of a stock `kubeadm join`, which takes no lock.
const OTHER_LEARNER: Duration = Duration::from_secs(120);

pub async fn check_clock(api: &Api) -> Result<()> {
    let skew = api.clock_skew().await?.as_secs().abs();
    refuse_unless!(skew <= CLOCK_SECONDS, "this host's clock is {skew} s off the cluster's; set the clock first");
    Ok(())
}

pub async fn facts(session: &Session) -> Result<Facts> {
    let settings = &session.settings;
    let joiner = Joiner {
        name: settings.node.etcd_name.clone(),
        peer_url: settings.etcd_peer_url(),
        node: settings.node.name.clone(),
    };
    let cluster = settle(session, &joiner).await?;
    let api = session.api_of(cluster.serving()).await?;
    let own_node = api.node(&joiner.node).await?;
    if own_node
        .as_ref()
        .is_some_and(|node| node.ready && !node.control_plane && !node.addresses.contains(&settings.node.address))
    {
        return Err(plan::name_is_taken(&joiner.node).into());
    }
    let evictable = evictable(session, &api, &cluster).await?;
    Ok(Facts { local: session.local()?, joiner, cluster, has_node: own_node.is_some(), evictable })
}

/// Waits until the members that would be removed as dead have been silent for a while, and for another host's learner
/// to finish. This host's own earlier self needs no wait: it had this very address.
async fn settle(session: &Session, joiner: &Joiner) -> Result<Cluster> {
    let mut last_answer = Instant::now();
    let settled = wait_for("the member list to stop changing", OTHER_LEARNER, async || {
        let cluster = session.quorate_cluster().await?;
        let elsewhere = |member: &&Member| !member.peer_urls.contains(&joiner.peer_url);
        let suspects =
            Vec::from_iter(cluster.members.iter().filter(elsewhere).filter(|m| m.learner || m.name == joiner.name));
        if let Some(answering) = suspects.iter().find(|member| member.status.is_some()) {
            last_answer = Instant::now();
            ensure!(!answering.learner, "the learner {} is catching up", answering.label());
        } else if let Some(silent) = suspects.first() {
            ensure!(last_answer.elapsed() >= SILENCE, "{} does not answer, and will be removed", silent.label());
        }
        Ok(cluster)
    });
    match settled.await {
        Ok(cluster) => Ok(cluster),
        Err(_) => session.held_cluster().await,
    }
}

/// The silent members whose kubelet has been silent for `recovery.evictAfter` too, with their Nodes.
async fn evictable(session: &Session, api: &Api, cluster: &Cluster) -> Result<BTreeMap<u64, String>> {
    let Settings { recovery, .. } = &session.settings;
    let mut evictable = BTreeMap::new();
    let Some(limit) = recovery.evict_after else { return Ok(evictable) };
    let cluster_now = clock::now() - api.clock_skew().await?;
    for member in cluster.voters().filter(|member| member.status.is_none()) {
        let record: Option<HostRecord> = session.etcd()?.store(cluster).get(&member.name).await?;
        let node = record.map_or(member.name.clone(), |record| record.node);
        if !node.is_empty() && api.last_heard(&node).await?.is_some_and(|heard| heard + limit < cluster_now) {
            evictable.insert(member.id, node);
        }
    }
    Ok(evictable)
}
