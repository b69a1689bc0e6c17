//! The defragmenting that follows a backup when it is worth it.

use anyhow::Result;

use crate::{
    base::events,
    driver::{Plan, Report, Work, run_unjournalled},
    etcd::{Cluster, Member},
    fleet,
    node::running,
    steps,
};

const WORTH_FREEING: u64 = 100 << 20;

pub async fn if_worthwhile(work: &Work, cluster: &Cluster, report: &mut Report) -> Result<()> {
    let (session, quota) = (&work.session, running::etcd_quota(work.session.host())?);
    // It can wait for the next backup, so it does not queue behind other work.
    if worthwhile(cluster, quota).is_empty() || session.etcd()?.store(cluster).lock_holder().await?.is_some() {
        return Ok(());
    }
    session.lock(cluster, "backup").await?;
    let cluster = session.held_cluster().await?;
    if !session.permits(&cluster).await?.is_empty() {
        return Ok(());
    }
    steps::require_room_to_defragment(session, &cluster)?;
    if !worthwhile(&cluster, quota).is_empty() {
        fleet::outage(&cluster, true, false).into_iter().for_each(events::warn);
    }
    let plan = steps::defragment_each(Plan::new("defrag"), worthwhile(&cluster, quota));
    report.steps.extend(run_unjournalled(&plan, work).await?.steps);
    Ok(())
}

/// Where a member's pause would stall the whole cluster, only a quota that is near justifies it.
fn worthwhile(cluster: &Cluster, quota: u64) -> Vec<&Member> {
    let gains = |member: &&Member| {
        member.status.as_ref().is_some_and(|status| {
            let (free, near) = (status.size.saturating_sub(status.size_in_use), status.size >= quota / 5 * 4);
            let plenty = free >= WORTH_FREEING && free >= status.size / 3;
            (near && free >= status.size / 10) || (plenty && cluster.survives_stopping(member.id))
        })
    };
    cluster.members.iter().filter(|_| cluster.unhealthy_members().is_empty()).filter(gains).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defragmenting_by_itself_needs_a_gain_and_spares_a_lone_member_and_an_unhealthy_cluster() {
        for (states, size, in_use, expected) in [
            ("Lss", 600, 200, "cp2 cp3 cp1"),
            ("Lss", 600, 500, ""),
            ("Lss", 90, 10, ""),
            ("Lsd", 600, 200, ""),
            ("Ls", 600, 200, ""),
            ("L", 600, 200, ""),
            ("L", 1800, 900, "cp1"),
            ("L", 1800, 1790, ""),
        ] {
            let mut cluster = Cluster::sketch(states);
            for status in cluster.members.iter_mut().filter_map(|member| member.status.as_mut()) {
                (status.size, status.size_in_use) = (size << 20, in_use << 20);
            }
            let plan = steps::defragment_each(Plan::new("defrag"), worthwhile(&cluster, running::DEFAULT_QUOTA));
            let order = plan.steps().filter_map(|step| step.description.strip_prefix("defragment "));
            assert_eq!(Vec::from_iter(order).join(" "), expected, "{states} {size} {in_use}");
        }
    }
}
