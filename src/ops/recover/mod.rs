//! `etcd recover`: turn the survivor of a lost quorum into a cluster of one, from its own data.

mod repository;

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    backup::SNAPSHOT_FILE,
    base::{Refusal, refuse, refuse_unless},
    config::paths,
    driver::{Proposal, Recovery, Report, Step, Work, drive},
    etcd::{
        Cluster,
        data::{self, Data, Dirs},
        snapshot, throwaway,
        tools::Job,
    },
    fleet::{Session, probes::answering, refusals},
    host::network,
    kubeadm::static_pod::ETCD,
    node::{Agent, Applied, Command, Intent, Stage, Wanted, fixed, journal::Journal, require_room, running},
    steps::{self, Install, Origin},
};

const QUESTION: &str = "The other members will be excluded permanently, and any write that only they have will be lost. \
    Make sure that they are down: a broken network looks the same from here.";

/// `lose_data` lets it go on although the repository has newer data.
pub async fn run(agent: &Agent, lose_data: bool) -> Result<Report> {
    drive(agent, Command::Recover, async |_| propose(agent, lose_data).await).await
}

async fn propose(agent: &Agent, lose_data: bool) -> Result<Proposal> {
    let (host, mut session) = (&agent.host, Session::on_control_plane(agent, "etcd recover")?);
    let local = session.local()?;
    local.require_data_in_sight()?;
    let stage = if let Some(Intent::Recover { stage, .. }) = local.intent() { Some(*stage) } else { None };
    let is_placed = stage.is_some() && local.has_placed_data();
    let is_aside = stage >= Some(Stage::SettingAside) && local.data == Data::None;
    // If the applied config has just failed to start, the operator must be able to correct it.
    let has_moved = !network::is_own_address(session.settings.node.address);
    let corrected = match is_placed && Journal::load(host)?.is_some_and(|it| it.has_failed()) {
        true => Wanted::if_any(agent)?,
        false => has_moved.then(|| Applied::read(agent)?.with_new_addresses()).transpose()?,
    };
    let uploaded = fixed::uploads(&host.read_tree(paths::KUBEADM_SHARED_CONFIG)?);
    if let Some(config) = &corrected {
        let folders = running::etcd_folders(host, &session.settings.etcd)?;
        session.settings = agent.current_settings(config)?;
        if has_moved {
            session.settings.etcd = folders;
            session.also_ask([session.settings.node.etcd_host.clone()]);
        }
    }
    let (settings, mut origin) = (session.settings.clone(), Origin::Placed);
    let (mut timeline, mut warning) = (local.intent().and_then(Intent::timeline).cloned(), None);
    if is_placed {
        steps::check_placed_data(&session).await?;
    } else {
        let aside = data::last_aside(host, &settings.etcd.data_dir)?.filter(|_| is_aside);
        data::require_movable(host, (&settings.etcd).into())?;
        check_survivor(&session, source(&session, &aside)).await?;
        let compared = Box::pin(repository::compare(&session, source(&session, &aside), lose_data)).await?;
        origin = Origin::OwnData { replay: replay(aside), highest_revision: compared.highest_revision };
        (timeline, warning) = (Some(compared.timeline), compared.warning);
    }
    let staging = host.stage()?;
    session.settings.api_server.awaits_encryption = fixed::awaits_encryption(host, &session.credentials)?;
    let etcd = running::pod(host, ETCD)?;
    let mut target = steps::lone_member(&session, &staging, etcd.as_ref().and_then(|pod| pod.images().next())).await?;
    fixed::check_data(|name| running::pod(host, name), &target)?;
    if let Some(config) = &corrected {
        if !has_moved {
            fixed::check_member(|name| running::pod(host, name), &target)?;
        }
        target.keep_config(host, config)?;
    }
    session.credentials = target.material.clone();
    let install = Install::observe(&session, &target).await?;
    let plan = steps::lone_member_plan(
        "recover",
        &local,
        install,
        origin,
        timeline.clone(),
        is_placed || uploaded != fixed::uploads(&target.files),
    );
    let question = (!is_placed && !is_aside).then(|| QUESTION.into());
    let done = format!("{} runs again, on this host alone. Other hosts can `agent join` now.", settings.cluster_name);
    let change = Proposal::journalled(plan, Work::toward(session, staging, target));
    Ok(change
        .intending(Intent::Recover { stage: Stage::Preparing, timeline })
        .asking(question, warning)
        .saying(done, ""))
}

/// The data to go on from: what an interrupted run has set aside, or else the host's own.
fn source<'a>(session: &'a Session, aside: &'a Option<PathBuf>) -> Dirs<'a> {
    aside.as_deref().map_or((&session.settings.etcd).into(), Dirs::from)
}

async fn check_survivor(session: &Session, dirs: Dirs<'_>) -> Result<()> {
    let (host, dir) = (session.host(), dirs.data);
    let Data::Of(owner) = data::inspect(host, dirs)? else {
        refuse!(
            "this host's etcd data is missing or incomplete; use `agent join` if the cluster runs, and `agent restore` if not"
        )
    };
    session.discover().await;
    check(&session.survey().await?.clusters, owner)?;
    if let Err(damage) = snapshot::revision(host.locate(data::database(dir))?) {
        refuse!(
            "this host's etcd data is damaged ({damage:#}); run `agent etcd recover` on another survivor, or else \
             `agent restore --replace` here"
        );
    }
    // After the check for damage, as this refusal tells the operator to stop another member.
    // A member that is stalled still accepts connections.
    answering(&session.other_hosts()).await.map_or(Ok(()), |at| Err(refusals::member_answers(&at)))?;
    for job in [Job::Replay, Job::Unpack] {
        job.find(session.etcd_version()?).await?;
    }
    // A copy with its log, the snapshot of that, and the new data.
    let size = std::fs::metadata(host.locate(data::database(dir))?)?.len();
    require_room(host, paths::STATE, size * 2 + (400 << 20))?;
    require_room(host, &session.settings.etcd.data_dir, size)
}

fn check(clusters: &[Cluster], owner: data::Owner) -> Result<(), Refusal> {
    refuse_unless!(
        !clusters.iter().any(Cluster::has_quorum),
        "the cluster has quorum, so there is nothing to recover. `agent join` brings this host back, and \
         `agent etcd remove NAME` removes a dead member"
    );
    let Some(cluster) = clusters.iter().find(|cluster| cluster.id == owner.cluster) else { return Ok(()) };
    let index = |id| cluster.member(id).and_then(|member| member.status.as_ref()).map(|status| status.raft_index);
    let voters = cluster.members.iter().filter(|member| !member.learner && member.status.is_some());
    let Some(freshest) = voters.max_by_key(|member| index(member.id)) else { return Ok(()) };
    let label = freshest.label();
    match index(owner.member) {
        None => refuse!(
            "{label} still runs as a member and this host does not, so its data may be newer; \
             run `agent etcd recover` there"
        ),
        own if own < index(freshest.id) => refuse!("{label} has newer data; run `agent etcd recover` there"),
        _ => Ok(()),
    }
}

fn replay(aside: Option<PathBuf>) -> Step {
    Step::new("replay-data", "take a snapshot from a copy of this member's data", Recovery::Keep, async move |work| {
        let (session, scratch) = (&work.session, tempfile::tempdir_in(work.staging.path())?);
        let (program, snapshot) =
            (Job::Replay.find(session.etcd_version()?).await?, work.staging.path().join(SNAPSHOT_FILE));
        throwaway::replay(program, session.host(), source(session, &aside), scratch.path(), &snapshot).await
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_freshest_survivor_of_a_lost_quorum_recovers() {
        let owner = data::Owner { member: 1, cluster: 1 };
        let mut behind = Cluster::sketch("aaddd");
        behind.members[1].status.as_mut().unwrap().raft_index += 1;
        assert_eq!(check(&[], owner), Ok(()));
        assert_eq!(check(&[Cluster::sketch("add")], owner), Ok(()));
        assert!(check(&[Cluster::sketch("dLs")], owner).unwrap_err().to_string().contains("has quorum"));
        assert!(check(&[behind], owner).unwrap_err().to_string().contains("cp2 has newer data"));
        assert!(check(&[Cluster::sketch("dad")], owner).unwrap_err().to_string().contains("cp2 still runs"));
        let removed = data::Owner { member: 9, ..owner };
        assert!(check(&[Cluster::sketch("da")], removed).unwrap_err().to_string().contains("cp2 still runs"));
    }
}
