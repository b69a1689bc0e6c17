//! `upgrade`: take this host to the config's version and settings, one host at a time.

mod own_steps;
mod plan;
mod worker;

use std::time::Duration;

use anyhow::{Context, Result};

use self::plan::{Facts, Peers};
use crate::{
    base::{Refusal, clock, events, refuse, refuse_unless, within},
    config::{Role, Version, paths},
    driver::{Proposal, Report, Work, drive},
    etcd::{Cluster, records::Failure, v2store},
    fleet::{Quorum, Rollout, Session, refusals},
    host::Staging,
    kubeadm::static_pod::{CORE, ETCD},
    node::{
        Admission, Agent, Command, Intent, Wanted, adopted, changes::Changes, fixed, kubelet, require_room, rollback,
        running, state::HostState, target::Target,
    },
    pki, steps,
};

const BOOT: Duration = Duration::from_secs(60);

pub async fn run(agent: &Agent, drain: bool) -> Result<Report> {
    drive(agent, Command::Upgrade, async |admission| {
        let config = Wanted::to_apply(agent, admission)?.ok_or_else(Wanted::missing)?;
        match agent.current_settings(&config)?.node.role {
            Role::Worker => worker::propose(agent, &config, drain, admission == Admission::Resume).await,
            Role::ControlPlane => propose(agent, &config, drain).await,
        }
    })
    .await
}

async fn propose(agent: &Agent, config: &Wanted, drain: bool) -> Result<Proposal> {
    let host = &agent.host;
    let installed = running::version(host)?.ok_or_else(refusals::not_installed)?;
    let wanted = config.kubernetes_version().unwrap_or(installed);
    let mut session = Session::new(agent, agent.settings(config, wanted)?, pki::read(host)?)?;
    session.require_control_plane("upgrade")?;
    let local = session.local()?;
    let resuming = local.intent() == Some(&Intent::Upgrade { is_swapping: true });
    if resuming {
        rollback::read(host)?;
    }
    refuse_unless!(
        !HostState::load(host)?.files.is_empty(),
        "this cluster was not made by the agent; run `agent adopt` first"
    );
    refuse_unless!(!local.parked, "this host's control plane is stopped; start it with `agent up` first");
    plan::check_step(installed, wanted, resuming)?;
    if local.intent() == Some(&Intent::Upgrade { is_swapping: false }) {
        // After a power cut the control plane is still starting. If it stays down, the plan refuses and says why.
        let _ = within(BOOT, steps::wait_for_pods(&session, &CORE.map(String::from))).await;
    }
    let earlier_failure = Rollout::last_failure(&session).await;

    // Hosts prepare side by side, and queue only for the rest.
    let staging = host.stage()?;
    let mut target = prepare(&session, &staging, installed, resuming).await?;
    target.keep_config(host, config)?;
    session.credentials = target.material.clone();
    let quorum = session.lock_if_held("upgrade").await?;
    if let Some(Failure { node, reason, .. }) =
        Rollout::last_failure(&session).await.filter(|it| Some(it) != earlier_failure.as_ref())
    {
        refuse!("the upgrade failed on {node}: {reason}\nCorrect that, then run `agent upgrade` again");
    }

    let mut changes = Changes::toward(host, &target)?.with_components(&target);
    adopted::guard(host, &session.settings, &mut changes)?;
    if resuming {
        // After a kill the record is behind the files, and any edit by hand was asked about then.
        changes.edited.clear();
    }
    let (details, question) = changes.question(&changes.edited).unzip();
    let work = Work::toward(session, staging, target);
    let facts = observe(&work, quorum, changes, installed, drain).await?;
    let plan = plan::plan(&facts)?;
    let etcd = facts.etcd.map(|(from, to)| format!(", etcd {from} to {to}")).unwrap_or_default();
    events::note(format!("Kubernetes {installed} to {wanted}{etcd}"));
    facts.outage().into_iter().for_each(events::warn);
    let change = Proposal::journalled(plan, work).applying(config).asking(question, details);
    Ok(change.concluding(async move |work, result| conclude(work, &facts, result).await))
}

async fn prepare(session: &Session, staging: &Staging, installed: Version, resuming: bool) -> Result<Target> {
    let Session { agent, settings, credentials, .. } = session;
    let host = &agent.host;
    let scope = if settings.kubernetes_version == installed { pki::Scope::Unfit } else { pki::Scope::All };
    let mut target = Target::prepare(agent, staging, settings, credentials, scope).await?;
    fixed::check_member(|name| running::pod(host, name), &target)?;
    target.require_whole(agent)?;
    kubelet::check(host, settings, &target).await?;
    kubelet::warn_of_old_runtime(host, settings).await;
    require_room(host, paths::KUBERNETES, 0)?;
    // After a kill there may be no API server to take the role binding that this needs.
    if !resuming {
        let mut narrowed = pki::without_admin_group(settings, credentials, &target.material, clock::now())?;
        host.keep_strict_modes(narrowed.iter_mut())?;
        target.material.extend(narrowed);
    }
    Ok(target)
}

async fn conclude(work: &Work, facts: &Facts, result: Result<Report>) -> Result<Report> {
    let session = &work.session;
    // Before the lock is released, so that the hosts in the queue find it.
    if let Err(error) = &result
        && work.has_begun.get()
        && session.holds_lock()
    {
        let failure = Failure::of(&session.settings, error);
        if let Err(untold) = Rollout::update(session, |rollout| rollout.failure = Some(failure.clone())).await {
            events::warn(format!("cannot tell the other hosts of the failure: {untold:#}"));
        }
    }
    let report = result?;
    if report.changed && !facts.resuming && !facts.finishes_rollout() {
        events::note("other control-plane hosts still need `agent upgrade`");
    }
    worker::say_if_kubelet_is_due(session).await;
    let diff = if report.dry_run { facts.changes.diff() } else { String::new() };
    let done = format!("{} runs Kubernetes {} with the config's settings.", session.settings.node.name, facts.wanted);
    Ok(Report { diff, ..report.saying(done, "This host is up to date already.") })
}

async fn observe(work: &Work, quorum: Quorum, changes: Changes, installed: Version, drain: bool) -> Result<Facts> {
    let (session, target, local) = (&work.session, work.target()?, work.session.local()?);
    let resuming = local.intent() == Some(&Intent::Upgrade { is_swapping: true });
    let peers = match quorum.held() {
        Ok(cluster) => Some(observe_peers(session, cluster, target, resuming).await?),
        Err(_) => None,
    };
    let running_etcd = running::pod(session.host(), ETCD)?.and_then(|pod| pod.version());
    let etcd = running_etcd.zip(target.pod(ETCD)?.version());
    let leaves_3_5 = etcd.is_some_and(|(from, to)| from.minor == 5 && to.minor > 5);
    Ok(Facts {
        has_v2_data: leaves_3_5 && v2store::has_data(session.host(), &session.settings.etcd.data_dir)?,
        missing_image: target
            .require_images(session.host(), &session.settings)
            .await
            .err()
            .map(|it| it.downcast())
            .transpose()?,
        own: quorum.cluster().and_then(|cluster| session.own_member(cluster)).cloned(),
        quorum,
        peers,
        installed,
        wanted: session.settings.kubernetes_version,
        etcd,
        etcd_floor: session.etcd_floor(),
        pods: target.pod_names(),
        changes,
        resuming,
        unfinished: local.intent().is_some(),
        has_repository: work.repository().await?.is_some(),
        drain,
        addons: steps::addon_names(session),
    })
}

async fn observe_peers(session: &Session, cluster: &Cluster, target: &Target, resuming: bool) -> Result<Peers> {
    let own = session.own_member(cluster).map(|own| own.id);
    let mut peers = Peers { rollout: Rollout::read(session, cluster).await?, ..Peers::default() };
    for member in cluster.members.iter().filter(|member| Some(member.id) != own) {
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
        Err(error) => return Err(error).context(Refusal::temporary("no API server is ready; see `agent status`")),
    }
    Ok(peers)
}
