//! Steps that change etcd's members. Each looks at the cluster again: what the plan saw is seconds old.

use std::time::Duration;

use crate::{
    base::{refuse_unless, wait_for},
    driver::{Recovery, Step, Work},
    etcd::{Member, records::MaintenanceRecord, request::Request},
    fleet::{Disruption, refusals},
};

/// etcd refuses a change of members until its peers have been connected for 5 s.
pub const MEMBER_CHANGE: Duration = Duration::from_secs(45);

/// A member, as a plan names it.
#[derive(Clone, Debug, PartialEq)]
pub struct MemberRef {
    pub id: u64,
    pub label: String,
}

impl From<&Member> for MemberRef {
    fn from(member: &Member) -> Self {
        Self { id: member.id, label: member.label().into() }
    }
}

/// The same check as just before etcd stops, made while nothing has been stopped yet.
pub fn confirm_safe(own: &Member, disruption: Disruption) -> Step {
    let description = format!("check again that the other members serve while {} is down", own.label());
    Step::new("confirm-safe", description, Recovery::Check, async move |work| {
        work.session.permit(disruption).await.map(drop)
    })
}

pub fn hand_over(who: MemberRef) -> Step {
    Step::new(
        "hand-over",
        format!("hand over etcd's leadership if {} has it", who.label),
        Recovery::Harmless,
        async move |Work { session, .. }| {
            wait_for("the leadership to move", MEMBER_CHANGE, async || {
                let cluster = session.quorate_cluster().await?;
                let leader =
                    cluster.member(who.id).and_then(|member| member.status.as_ref()).filter(|status| status.leader);
                match leader.zip(cluster.successor(who.id)) {
                    Some((leader, successor)) => {
                        session.etcd()?.call(&leader.url, &Request::MoveLeader(successor.id)).await.map(drop)
                    }
                    None => Ok(()),
                }
            })
            .await
        },
    )
}

/// With `regardless`, also if that costs the quorum.
pub fn remove_member(who: MemberRef, regardless: bool) -> Step {
    Step::new(
        "remove-member",
        format!("remove the member {}", who.label),
        Recovery::Keep,
        async move |Work { session, .. }| {
            wait_for(&format!("etcd to remove {}", who.label), MEMBER_CHANGE, async || {
                let cluster = session.quorate_cluster().await?;
                let mut store = session.etcd()?.store(&cluster);
                if let Some(member) = cluster.member(who.id) {
                    let remedy = "a member has just stopped serving";
                    refuse_unless!(
                        regardless || cluster.survives_removing(who.id),
                        refusals::would_lose_quorum(&who.label, remedy)
                    );
                    session.confirm_lock_in(&cluster).await?;
                    store = store.without(&member.client_urls);
                    store.call(Request::RemoveMember(who.id)).await?;
                }
                // A member's alarms outlast it, and would go on blocking every write.
                for alarm in cluster.alarms().into_iter().filter(|alarm| alarm.member == who.id) {
                    store.call(Request::Disarm(alarm)).await?;
                }
                // Only `status` reads this, and the quorum may be gone now.
                if cluster.member(who.id).is_some_and(|member| !member.learner) && !regardless {
                    let _ = store.note_former_member(&who.label).await;
                    // It would count again if that host joined.
                    let _ = store.delete::<MaintenanceRecord>(&who.label).await;
                }
                Ok(())
            })
            .await
        },
    )
}

pub fn unlock() -> Step {
    Step::new("unlock", "release the cluster lock", Recovery::Check, async |work| {
        work.session.agent.unlock_cluster().await;
        Ok(())
    })
}
