//! Defragmenting etcd's members.

use anyhow::{Context, Result};

use super::{
    MemberRef,
    members::{MEMBER_CHANGE, hand_over},
};
use crate::{
    base::{refuse_unless, wait_for},
    driver::{Plan, Recovery, Step, Work},
    etcd::{Cluster, Member, request::Request},
    fleet::{Session, refusals},
};

/// One at a time, the leader last.
pub fn defragment_each(plan: Plan, mut members: Vec<&Member>) -> Plan {
    members.sort_by_key(|member| member.is_leader());
    members
        .into_iter()
        .fold(plan, |plan, member| plan.then([hand_over(member.into())]).then([defragment(member.into())]))
}

/// Defragmenting writes a second copy of the database. Only this host's disk can be seen from here.
pub fn require_room_to_defragment(session: &Session, cluster: &Cluster) -> Result<()> {
    let Some(own) = session.own_member(cluster).and_then(|own| own.status.as_ref()) else { return Ok(()) };
    let (dir, needed) = (&session.settings.etcd.data_dir, own.size_in_use + own.size_in_use / 8);
    let free = session.host().free_space(dir)?;
    refuse_unless!(
        free >= needed,
        "{} has {} MiB free and {} MiB are needed; free some space first",
        dir.display(),
        free >> 20,
        needed >> 20
    );
    Ok(())
}

fn defragment(who: MemberRef) -> Step {
    Step::new(
        "defragment",
        format!("defragment {}", who.label),
        Recovery::Keep,
        async move |Work { session, .. }| {
            let cluster = wait_for("every member to serve", MEMBER_CHANGE, async || {
                let cluster = session.quorate_cluster().await?;
                refuse_unless!(
                    cluster.unhealthy_members().is_empty(),
                    refusals::not_serving(&cluster.unhealthy_members())
                );
                Ok(cluster)
            })
            .await?;
            session.confirm_lock_in(&cluster).await?;
            let member = cluster.member(who.id).with_context(|| format!("{} is no longer a member", who.label))?;
            let url = &member.status.as_ref().context("it does not answer")?.url;
            session.etcd()?.call(url, &Request::Defragment).await.map(drop)
        },
    )
}
