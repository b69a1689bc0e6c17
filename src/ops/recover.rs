//! `etcd recover`: turn the survivor of a lost quorum into a cluster of one, from its own data.

use anyhow::Result;

use super::{
    Agent, Refusal, Report, fixed,
    install::Install,
    local,
    refusal::require,
    restore,
    session::{Session, answering},
    steps::Work,
};
use crate::{
    config::paths,
    etcd::{Cluster, data, tools::Job},
    kubeadm::static_pod::ETCD,
};

pub async fn run(agent: &Agent) -> Result<Report> {
    agent.claim_host()?;
    let mut session = Session::on_control_plane(agent, "etcd recover")?;
    let (settings, local) = (session.settings.clone(), session.local()?);
    local.require_volume()?;
    let placed = local.is_resuming("recover") && local.has_placed_data();
    if !placed {
        let owner = local.owner().ok_or(Refusal::NoData)?;
        session.discover().await;
        check(&session.survey().await?.clusters, owner)?;
        answering(&session.other_hosts()).await.map_or(Ok(()), |at| Err(Refusal::MemberAnswers(at)))?;
        for job in [Job::Replay, Job::Unpack] {
            job.find(session.etcd_version()?).await?;
        }
        // A copy with its log, the snapshot of that, and the new data.
        let size = std::fs::metadata(agent.host.locate(data::database(&settings.etcd.data_dir))?)?.len();
        local::require_room(&agent.host, paths::STATE, size * 2 + (400 << 20))?;
        local::require_room(&agent.host, &settings.etcd.data_dir, size)?;
    }

    let staging = agent.host.stage()?;
    let etcd = local::pod(&agent.host, ETCD)?;
    let target = restore::lone_member(&session, &staging, etcd.as_ref().and_then(|pod| pod.images().next())).await?;
    fixed::check_data(|name| local::pod(&agent.host, name), &target)?;
    session.credentials = target.material.clone();
    if !placed {
        agent.confirm(
            "The other members will be cut off for good, and with them any write that only they have.".into(),
        )?;
    }
    let install = Install::observe(&session, &target).await?;
    let plan = restore::plan("recover", &local, install, placed, 0, settings.kubernetes_version);
    let report = Work::new(&session, &staging, Some(&target)).run(&plan, None).await?;
    Ok(report.saying(
        format!("{} runs again, on this host alone. Other hosts can `agent join` now.", settings.cluster_name),
        "",
    ))
}

fn check(clusters: &[Cluster], owner: data::Owner) -> Result<(), Refusal> {
    require(!clusters.iter().any(Cluster::has_quorum), || Refusal::HasQuorum)?;
    let Some(cluster) = clusters.iter().find(|cluster| cluster.id == owner.cluster) else { return Ok(()) };
    let index = |id| cluster.member(id).and_then(|member| member.pulse.as_ref()).map(|pulse| pulse.raft_index);
    let fresher =
        cluster.members.iter().find(|member| index(owner.member).is_some() && index(member.id) > index(owner.member));
    fresher.map_or(Ok(()), |member| Err(Refusal::FresherMember(member.label().into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_freshest_survivor_of_a_lost_quorum_recovers() {
        let owner = data::Owner { member: 1, cluster: 1 };
        let mut behind = Cluster::sketch("aaddd");
        behind.members[1].pulse.as_mut().unwrap().raft_index += 1;
        assert_eq!(check(&[], owner), Ok(()));
        assert_eq!(check(&[Cluster::sketch("add")], owner), Ok(()));
        assert_eq!(check(&[Cluster::sketch("dLs")], owner), Err(Refusal::HasQuorum));
        assert_eq!(check(&[behind], owner), Err(Refusal::FresherMember("cp2".into())));
    }
}
