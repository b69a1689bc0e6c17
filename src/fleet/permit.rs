//! The check that comes just before this host's etcd member is taken down.

use anyhow::Result;

use super::{Session, refusals};
use crate::{
    base::refuse_unless,
    etcd::{Cluster, Member},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disruption {
    /// The member stays down, so the others must keep quorum.
    Stop,
    /// The member comes back at once.
    Restart,
    /// A restart that may be what makes the member serve again.
    Repair,
    /// No quorum depends on the member, or the operator has accepted its loss.
    Accepted,
}

/// Only [`Session::permit`] makes one, and the code that stops etcd needs one.
pub struct DisruptionPermit(());

/// A member may restart if the rest keep quorum. In a cluster of one or two that never holds, so there it is enough
/// that all others serve.
pub fn may_restart(cluster: &Cluster, id: u64) -> bool {
    let others_serve = cluster.members.iter().all(|member| member.id == id || member.is_serving());
    others_serve || cluster.survives_stopping(id)
}

/// The warning for a cluster that is too small to serve while this host restarts these.
pub fn outage(cluster: &Cluster, restarts_etcd: bool, restarts_api: bool) -> Option<&'static str> {
    match cluster.voters().count() {
        1 if restarts_api || restarts_etcd => Some("this is the only control-plane host, so the API is down meanwhile"),
        2 if restarts_etcd => Some("with two etcd members, the API is down on both hosts while either of them pauses"),
        _ => None,
    }
}

impl Session {
    pub async fn permit(&self, disruption: Disruption) -> Result<DisruptionPermit> {
        if disruption == Disruption::Accepted || self.is_own_member_down().await {
            return Ok(DisruptionPermit(()));
        }
        let mut quorum = self.quorum().await?;
        if disruption == Disruption::Repair {
            if !quorum.cluster().and_then(|cluster| self.own_member(cluster)).is_some_and(Member::is_serving) {
                return Ok(DisruptionPermit(()));
            }
            if self.confirm_lock().await.is_err() {
                self.agent.unlock_cluster().await;
                quorum = self.lock_if_held("repair").await?;
            }
        }
        let cluster = quorum.held()?;
        if let Some(own) = self.own_member(cluster).filter(|own| !own.learner) {
            self.require_no_maintenance_elsewhere(cluster).await?;
            let remedy = "another member has just stopped serving";
            match disruption {
                Disruption::Stop => {
                    refuse_unless!(cluster.survives_stopping(own.id), refusals::would_lose_quorum(own.label(), remedy))
                }
                _ => refuse_unless!(may_restart(cluster, own.id), refusals::not_serving(&cluster.unhealthy_members())),
            }
        }
        // Last, so that the look at the members lies within the time for which the lock was held.
        self.confirm_lock_in(cluster).await?;
        Ok(DisruptionPermit(()))
    }
}
