//! `upgrade`: take this host to the config's version and settings, one host at a time.

mod plan;

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;

use self::plan::{Facts, Peers};
use super::{
    Agent, Refusal, Report, addons, adopt,
    changes::{Changes, confirm_edits},
    fixed, kubelet, local,
    refusal::require,
    session::Session,
    state::HostState,
    steps::{Work, await_pods, rollback},
    target::Target,
    worker,
};
use crate::{
    config::{Role, Version, paths},
    engine::{events, within},
    etcd::{
        Cluster,
        records::{Failure, HostRecord, ROLLOUT, RolloutRecord},
        v2store,
    },
    kubeadm::static_pod::{CORE, ETCD},
    pki,
};

const BOOT: Duration = Duration::from_secs(60);

pub async fn run(agent: &Agent, drain: bool) -> Result<Report> {
    let config = agent.config()?;
    agent.claim_host()?;
    if agent.current_settings(&config)?.node.role == Role::Worker {
        return worker::upgrade(agent, &config, drain).await;
    }
    let mut session = Session::on_control_plane(agent, "upgrade")?;
    let installed = agent.installed_version()?.ok_or(Refusal::NotInstalled)?;
    let wanted = config.kubernetes_version().unwrap_or(installed);
    session.settings = agent.settings(&config, wanted)?;
    let resuming = rollback::is_pending(&agent.host)?;
    require(!HostState::load(&agent.host)?.files.is_empty(), || Refusal::NotAdopted)?;
    let local = session.local()?;
    local.require_settled("upgrade")?;
    require(!local.parked, || Refusal::Stopped)?;
    plan::check_step(installed, wanted, resuming)?;
    if local.is_resuming("upgrade") && !resuming {
        // After a power cut the control plane is still starting. If it stays down, the plan refuses and says why.
        let _ = within(BOOT, await_pods(&session, &CORE.map(String::from))).await;
    }
    let earlier_failure = last_failure(&session).await;

    let staging = agent.host.stage()?;
    let scope = if wanted == installed { pki::Scope::Unfit } else { pki::Scope::All };
    let mut target = Target::prepare(agent, &staging, &session.settings, &session.credentials, scope).await?;
    fixed::check_member(|name| local::pod(&agent.host, name), &target)?;
    target.require_whole(agent)?;
    kubelet::check(&session, &target).await?;
    kubelet::warn_of_old_runtime(&session).await;
    local::require_room(&agent.host, paths::KUBERNETES, 0)?;
    target.keep_config(agent, &config)?;
    // After a kill there may be no API server to take the role binding that this needs.
    if !resuming {
        let now = Timestamp::now();
        target.material.extend(pki::without_admin_group(
            &session.settings,
            &session.credentials,
            &target.material,
            now,
        )?);
    }
    let mut changes = Changes::toward(&agent.host, &target)?.with_components(&target);
    adopt::guard(&agent.host, &session.settings, &mut changes)?;
    // After a kill the record is behind the files, and any edit by hand was asked about then.
    if !resuming {
        confirm_edits(agent, &changes.edited, &changes)?;
    } else {
        changes.edited.clear();
    }
    let diff = if agent.options.dry_run { changes.diff() } else { String::new() };
    session.credentials = target.material.clone();

    let cluster = session.lock_if_quorate("upgrade").await?;
    if let Some(failure) = last_failure(&session).await.filter(|failure| Some(failure) != earlier_failure.as_ref()) {
        return Err(Refusal::PeerFailed { node: failure.node, reason: failure.reason }.into());
    }
    let work = Work::new(&session, &staging, Some(&target));
    let facts = observe(&work, cluster, changes, installed, drain).await?;
    let etcd = facts.etcd.map(|(from, to)| format!(", etcd {from} to {to}")).unwrap_or_default();
    events::note(format!("Kubernetes {installed} to {wanted}{etcd}"));
    let report = match work.run(&plan::plan(&facts)?, None).await {
        Ok(report) => report,
        Err(error) => return Err(tell_of_failure(&session, error).await),
    };
    if report.changed && !resuming && !facts.finishes_rollout() {
        events::note("other control-plane hosts still need `agent upgrade`");
    }
    worker::say_if_kubelet_is_due(&session).await;
    let done = format!("{} runs Kubernetes {wanted} with the config's settings.", session.settings.node.name);
    Ok(Report { diff, ..report.saying(done, "This host is up to date already.") })
}

async fn last_failure(session: &Session<'_>) -> Option<Failure> {
    session.store().await.ok()?.get::<RolloutRecord>(ROLLOUT).await.ok()??.failure
}

/// Before the lock is released, so that the hosts in the queue find it.
async fn tell_of_failure(session: &Session<'_>, error: anyhow::Error) -> anyhow::Error {
    let reason = format!("{error:#}").lines().next().unwrap_or_default().to_owned();
    let failure = Failure { node: session.settings.node.name.clone(), time: Timestamp::now(), reason };
    if session.holds_lock()
        && let Err(untold) = session.update_rollout(|rollout| rollout.failure = Some(failure.clone())).await
    {
        events::warn(format!("cannot tell the other hosts of the failure: {untold:#}"));
    }
    error
}

async fn observe(
    work: &Work<'_>,
    cluster: Option<Cluster>,
    changes: Changes,
    installed: Version,
    drain: bool,
) -> Result<Facts> {
    let (session, target) = (work.session, work.target()?);
    let resuming = rollback::is_pending(session.host())?;
    let peers = match cluster.as_ref().filter(|cluster| cluster.has_quorum()) {
        Some(cluster) => Some(observe_peers(session, cluster, target, resuming).await?),
        None => None,
    };
    let running_etcd = local::pod(session.host(), ETCD)?.and_then(|pod| pod.version());
    let etcd = running_etcd.zip(target.pod(ETCD)?.version());
    let leaves_3_5 = etcd.is_some_and(|(from, to)| from.minor == 5 && to.minor > 5);
    Ok(Facts {
        has_v2_data: leaves_3_5 && v2store::has_data(session.host(), &session.settings.etcd.data_dir)?,
        own: cluster.as_ref().and_then(|cluster| session.own_member(cluster)).cloned(),
        cluster,
        peers,
        installed,
        wanted: session.settings.kubernetes_version,
        etcd,
        etcd_floor: session.etcd_floor(),
        pods: target.pod_names(),
        changes,
        resuming,
        unfinished: session.local()?.is_resuming("upgrade"),
        has_repository: work.repository().await?.is_some(),
        drain,
        addons: addons::wanted(session.agent, &session.settings),
    })
}

async fn observe_peers(session: &Session<'_>, cluster: &Cluster, target: &Target, resuming: bool) -> Result<Peers> {
    let store = session.etcd()?.store(cluster);
    let (own, wanted) = (session.own_member(cluster).map(|own| own.id), HostRecord::of(&session.settings));
    let mut peers = Peers {
        rollout: RolloutRecord::of(&session.settings, store.get(ROLLOUT).await?),
        others_done: true,
        ..Peers::default()
    };
    for member in &cluster.members {
        let record: Option<HostRecord> = store.get(&member.name).await?;
        let done = record.is_some_and(|record| record.config_digest == wanted.config_digest);
        if Some(member.id) == own {
            peers.own_done = done;
            continue;
        }
        peers.others_done &= done;
        match session.api_of([member].into_iter()).await {
            Ok(api) => peers.versions.push(api.version().await?),
            Err(_) => peers.unready.push(format!("the API server of {}", member.label())),
        }
    }
    match session.api_of(cluster.serving()).await {
        Ok(api) => {
            fixed::check_cluster(&api.kubeadm_config().await?, target)?;
            peers.kubelets =
                api.nodes().await?.into_iter().filter_map(|node| Some((node.name, node.kubelet_version?))).collect();
        }
        // Those checks passed before the interruption, which may be why no API server is ready.
        Err(_) if resuming => {}
        Err(error) => return Err(error).context(Refusal::Ailing(vec!["every API server".into()])),
    }
    Ok(peers)
}
