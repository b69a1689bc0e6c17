//! `etcd defrag`, and the defragmenting that follows a backup when it is worth it.

use anyhow::Result;

use super::{
    Agent, Refusal, Report, local,
    refusal::require,
    report::PlannedStep,
    session::Session,
    steps::{Step, Work},
};
use crate::{
    engine::Plan,
    etcd::{Cluster, Member},
};

const WORTH_FREEING: u64 = 100 << 20;

pub async fn run(agent: &Agent) -> Result<Report> {
    agent.claim_host()?;
    let session = Session::on_control_plane(agent, "etcd defrag")?;
    let cluster = session.quorate_cluster().await?;
    session.commit_to(&cluster);
    if !cluster.is_out_of_space() {
        session.lock(&cluster, "defrag").await?;
    }
    let cluster = session.quorate_cluster().await?;
    require(cluster.ailing().is_empty(), || Refusal::Ailing(cluster.ailing()))?;
    let full = cluster.is_out_of_space();
    let plan = each(Plan::new("defrag").then(full.then_some(Step::Compact)), cluster.members.iter().collect());
    let report = Work::new(&session, &agent.host.stage()?, None)
        .run_unjournalled(&plan.then(full.then_some(Step::Disarm)))
        .await?;
    let size = |cluster: &Cluster| cluster.pulses().map(|pulse| pulse.size).max().unwrap_or(0) >> 20;
    Ok(report.saying(format!("etcd went from {} to {} MiB.", size(&cluster), size(&session.cluster().await?)), ""))
}

pub(super) async fn if_worthwhile(work: &Work<'_>, cluster: &Cluster) -> Result<Vec<PlannedStep>> {
    let (session, quota) = (work.session, local::etcd_quota(work.session.host())?);
    // It can wait for the next backup, so it does not queue behind other work.
    if worthwhile(cluster, quota).is_empty() || session.etcd()?.store(cluster).lock_holder().await?.is_some() {
        return Ok(Vec::new());
    }
    session.lock(cluster, "backup").await?;
    let plan = each(Plan::new("defrag"), worthwhile(&session.quorate_cluster().await?, quota));
    Ok(work.run_unjournalled(&plan).await?.steps)
}

/// Where a member's pause would stall the whole cluster, only a quota that is near justifies it.
fn worthwhile(cluster: &Cluster, quota: u64) -> Vec<&Member> {
    let gains = |member: &&Member| {
        member.pulse.as_ref().is_some_and(|pulse| {
            let (free, near) = (pulse.size.saturating_sub(pulse.size_in_use), pulse.size >= quota / 5 * 4);
            let plenty = free >= WORTH_FREEING && free >= pulse.size / 3;
            (near && free >= pulse.size / 10) || (plenty && cluster.survives_stopping(member.id))
        })
    };
    cluster.members.iter().filter(|_| cluster.ailing().is_empty()).filter(gains).collect()
}

/// One at a time, the leader last.
fn each(plan: Plan<Step>, mut members: Vec<&Member>) -> Plan<Step> {
    members.sort_by_key(|member| member.is_leader());
    members
        .into_iter()
        .fold(plan, |plan, member| plan.then([Step::HandOver(member.into())]).then([Step::Defragment(member.into())]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defragmenting_by_itself_needs_a_gain_and_spares_a_lone_member_and_an_ailing_cluster() {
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
            for pulse in cluster.members.iter_mut().filter_map(|member| member.pulse.as_mut()) {
                (pulse.size, pulse.size_in_use) = (size << 20, in_use << 20);
            }
            let plan = each(Plan::new("defrag"), worthwhile(&cluster, local::DEFAULT_QUOTA));
            let order = plan
                .steps()
                .filter_map(|step| if let Step::Defragment(who) = step { Some(who.label.as_str()) } else { None });
            assert_eq!(Vec::from_iter(order).join(" "), expected, "{states} {size} {in_use}");
        }
    }
}
