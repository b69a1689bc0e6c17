//! `upgrade`: take this host to the config's version and settings, one host at a time.

mod course;
mod encryption;
mod etcd_stop;
mod gate;
mod network;
mod objects;
mod own_steps;
mod plan;
mod preview;
mod rehearsal;
mod stored_versions;
mod worker;

use std::{
    cell::{Cell, RefCell},
    path::Path,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;

use self::{
    course::Course,
    encryption::Note,
    etcd_stop::Stop,
    objects::Objects,
    plan::{Facts, Peers, Rehearsal},
};
pub use self::{preview::preview, rehearsal::Rehearsed};
use crate::{
    base::{Refusal, clock, events, refuse, refuse_unless, within},
    cluster::objects::ADMINS,
    config::{Role, Version, paths},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    etcd::{Cluster, records::Failure, v2store},
    fleet::{Quorum, Rollout, Session, refusals},
    host::Staging,
    kubeadm::static_pod::{API_SERVER, CORE, ETCD, StaticPod},
    node::{
        Admission, Agent, Command, Intent, Wanted, adopted, changes::Changes, fixed, identity, kubelet, require_room,
        risks::Risk, rollback, running, state::HostState, target::Target,
    },
    pki, steps,
};

const BOOT: Duration = Duration::from_secs(60);

/// Each of etcd's stops takes a round of its own.
pub async fn run(agent: &Agent, drain: bool) -> Result<Report> {
    let (mut report, mut stop) = round(agent, drain).await?;
    while let Some(reached) = stop.filter(|_| !agent.options.dry_run) {
        reached.await_members(agent).await?;
        let (next, next_stop) = round(agent, drain).await?;
        ensure!(next_stop != stop, "etcd cannot go on from {}; see `agent etcd members`", reached.version);
        (report, stop) = (Report { summary: next.summary.clone(), ..report }.followed_by(next), next_stop);
    }
    Ok(report)
}

async fn round(agent: &Agent, drain: bool) -> Result<(Report, Option<Stop>)> {
    let stop = Cell::new(None);
    let report = drive(agent, Command::Upgrade, async |admission| {
        let config = Wanted::to_apply(agent, admission)?.ok_or_else(Wanted::missing)?;
        if agent.current_settings(&config)?.node.role == Role::Worker {
            return worker::propose(agent, &config, drain, admission == Admission::Resume).await;
        }
        let round = Box::pin(Round::next(agent, &config, drain)).await?;
        stop.set(round.stop);
        propose(round)
    });
    Ok((report.await?, stop.get()))
}

/// `upgrade --rehearse`. A dry run has only the report.
pub async fn rehearse(agent: &Agent) -> Result<(Report, Option<Rehearsed>)> {
    let result = Rc::new(RefCell::new(None));
    let report = drive(agent, Command::Unjournalled, async |_| {
        let Round { work, facts, .. } = Box::pin(Round::next(agent, &Wanted::read(agent)?, false)).await?;
        agent.unlock_cluster().await;
        if let Some(why) = rehearsal::obstacle(&work.session, facts.quorum.held()?).await? {
            refuse!("this host cannot run a rehearsal, because {why}; try another control-plane host");
        }
        let result = result.clone();
        let step = Step::new("rehearse", rehearsal::DESCRIPTION, Recovery::Check, async move |work| {
            result.replace(Some(rehearsal::rehearse(work).await?));
            Ok(())
        });
        Ok(Proposal::unjournalled(Plan::new("rehearse-upgrade").then([step]), work).saying("", ""))
    });
    Ok((report.await?, result.take()))
}

/// What a control-plane host does next on its way to the config.
struct Round {
    /// The operator's, or that with etcd held at the stop.
    config: Wanted,
    stop: Option<Stop>,
    work: Work,
    facts: Facts,
}

impl Round {
    async fn next(agent: &Agent, config: &Wanted, drain: bool) -> Result<Self> {
        let (work, facts) = Box::pin(examine(agent, config, drain)).await?;
        let Some(stop) = Stop::next(&facts) else {
            return Ok(Self { config: config.clone(), stop: None, work, facts });
        };
        drop(work);
        let config = config.clone().adjusted(&stop.keys())?;
        let (work, facts) = Box::pin(examine(agent, &config, drain)).await?;
        Ok(Self { config, stop: Some(stop), work, facts })
    }
}

/// All that a control-plane host looks at, and checks, before it plans.
async fn examine(agent: &Agent, config: &Wanted, drain: bool) -> Result<(Work, Facts)> {
    let host = &agent.host;
    let installed = running::version(host)?.ok_or_else(refusals::not_installed)?;
    let wanted = config.version_after(installed);
    let mut session = Session::new(agent, agent.settings(config, wanted)?, pki::read(host)?)?;
    session.require_control_plane("upgrade")?;
    session.settings.api_server.awaits_encryption = fixed::awaits_encryption(host, &session.credentials)?;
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
    fixed::check_step(installed, config.kubernetes_version().unwrap_or(installed), resuming)?;
    identity::require_name(host, &session.settings)?;
    local.require_data_in_sight()?;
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

    let encryption = match quorum.held() {
        Ok(cluster) => encryption::due_note(&session, cluster).await?,
        Err(_) => None,
    };
    let mut changes = Changes::toward(host, &target)?.with_components(&target);
    adopted::guard(host, &session.settings, &mut changes)?;
    if resuming {
        // After a kill the record is behind the files, and any edit by hand was asked about then.
        changes.edited.clear();
    }
    let work = Work::toward(session, staging, target);
    let facts = observe(&work, quorum, changes, installed, drain, encryption).await?;
    Ok((work, facts))
}

fn propose(Round { config, stop, work, facts }: Round) -> Result<Proposal> {
    let (details, mut question) = facts.changes.question(&facts.changes.edited).unzip();
    let plan = plan::plan(&facts)?;
    events::note(facts.headline());
    if let Some(Stop { version, goal }) = stop {
        events::note(format!("etcd goes on to {goal} once every member runs {version}"));
    }
    if let Rehearsal::Impossible(why) = &facts.rehearsal {
        events::warn(format!("this host cannot rehearse the upgrade, since {why}"));
        let own = "Without a rehearsal here, it is safer to upgrade another control-plane host first.";
        question = Some(question.map_or(own.into(), |other| format!("{other} {own}")));
    }
    facts.outage().into_iter().for_each(events::warn);
    if facts.peers.as_ref().is_some_and(|peers| peers.has_api && !peers.objects.has_admins) && !plan.is_empty() {
        events::warn(format!(
            "{ADMINS} has been deleted, and is not created again; admin.conf has no rights without it, so use super-admin.conf"
        ));
    }
    let change = Proposal::journalled(plan, work).applying(&config).asking(question, details);
    Ok(change.concluding(async move |work, result| conclude(work, &facts, result).await))
}

async fn prepare(session: &Session, staging: &Staging, installed: Version, resuming: bool) -> Result<Target> {
    let Session { agent, settings, credentials, .. } = session;
    let host = &agent.host;
    let scope = if settings.kubernetes_version == installed { pki::Scope::Unfit } else { pki::Scope::NewVersion };
    let mut target = Target::prepare(agent, staging, settings, credentials, scope).await?;
    fixed::check_member(|name| running::pod(host, name), &target)?;
    network::check_change(session).await?;
    if running::pod(host, ETCD)?.is_none() {
        let has_data = session.local()?.owner().is_some();
        refuse_unless!(has_data, "this host has neither etcd's manifest nor its data; run `agent join`");
        target.first_start(&format!("{}={}", settings.node.etcd_name, settings.etcd_peer_url()), "existing", None)?;
    }
    target.require_whole(agent)?;
    kubelet::check(host, settings, &target).await?;
    kubelet::warn_of_old_runtime(host, settings).await;
    require_room(host, paths::KUBERNETES, 0)?;
    // After a kill there may be no API server to accept the role binding that this needs.
    if !resuming {
        let mut narrowed = pki::without_admin_group(settings, credentials, &target.material, clock::now())?;
        host.keep_modes(narrowed.iter_mut())?;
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
    if report.changed && !facts.may_be_down() && !facts.finishes_rollout() {
        events::note("other control-plane hosts still need `agent upgrade`");
    }
    worker::say_if_kubelet_is_due(session).await;
    let diff = if report.dry_run { facts.changes.diff() } else { String::new() };
    let trial = facts.trial.map(|programs| format!("{programs} as ")).unwrap_or_default();
    let done =
        format!("{} runs Kubernetes {trial}{} with the config's settings.", session.settings.node.name, facts.wanted);
    Ok(Report { diff, ..report.saying(done, "This host is up to date already.") })
}

async fn observe(
    work: &Work,
    quorum: Quorum,
    changes: Changes,
    installed: Version,
    drain: bool,
    encryption: Option<Note>,
) -> Result<Facts> {
    let (session, target, local) = (&work.session, work.target()?, work.session.local()?);
    let resuming = local.intent() == Some(&Intent::Upgrade { is_swapping: true });
    let (running_api, running_etcd) = (running::pod(session.host(), API_SERVER)?, running::pod(session.host(), ETCD)?);
    let course =
        Course::between([running_api.as_ref(), running_etcd.as_ref()], [&target.pod(API_SERVER)?, &target.pod(ETCD)?]);
    // The trial itself may be why the API server is down.
    let ends_failed_trial = course == Course::Back && quorum.held().is_ok() && !session.is_api_ready().await;
    let repairs = ends_failed_trial
        || (installed == session.settings.kubernetes_version && repairs(session, &quorum, &changes).await);
    let peers = match quorum.held() {
        Ok(cluster) => Some(observe_peers(session, cluster, target, resuming || repairs).await?),
        Err(_) => None,
    };
    if repairs && !resuming && peers.as_ref().is_none_or(|peers| !peers.has_api) {
        check_against_own_record(session, target)?;
    }
    let etcd = running_etcd.and_then(|pod| pod.version()).zip(target.pod(ETCD)?.version());
    // An interrupted run has passed these checks.
    let is_new = !resuming && !session.agent.options.is_chosen_by_up;
    let is_first_host = peers.as_ref().is_some_and(|peers| !peers.rollout.is_under_way());
    let wants_rehearsal = course != Course::SameMinors && is_new && is_first_host;
    let leaves = |minor| etcd.is_some_and(|(from, to)| from.minor == minor && to.minor > minor);
    Ok(Facts {
        course,
        trial: session.settings.trial.as_ref().map(|trial| trial.programs),
        rehearsal: match quorum.held() {
            Ok(cluster) if wants_rehearsal && !session.agent.accepts(Risk::NoRehearsal) => {
                rehearsal::obstacle(session, cluster).await?.map_or(Rehearsal::Due, Rehearsal::Impossible)
            }
            _ => Rehearsal::NotDue,
        },
        checks_promises: course == Course::Forward && is_new && !repairs && !session.agent.accepts(Risk::Faults),
        etcd_before_swap: if resuming { etcd_before_swap(session)? } else { None },
        has_v2_data: leaves(5) && v2store::has_data(session.host(), (&session.settings.etcd).into())?,
        has_v2_requests: leaves(6) && v2store::has_requests(session.host(), (&session.settings.etcd).into())?,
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
        repairs,
        encryption,
        unfinished: local.intent().is_some(),
        // `apply` may be about to bring its password.
        has_repository: (session.agent.options.dry_run && session.settings.backup.is_some())
            || work.repository().await?.is_some(),
        drain,
        has_virtual_ip: session.settings.virtual_ip.is_some(),
        addons: steps::addon_names(session),
    })
}

fn etcd_before_swap(session: &Session) -> Result<Option<Version>> {
    let saved = rollback::read(session.host())?.files.remove(Path::new(&paths::manifest(ETCD))).flatten();
    Ok(saved.and_then(|file| StaticPod::parse(&file).ok()?.version()))
}

/// Whether etcd or the API server is down here, with a manifest that is not the agent's.
async fn repairs(session: &Session, quorum: &Quorum, changes: &Changes) -> bool {
    let is_broken = |name| {
        let path = paths::manifest(name).into();
        changes.edited.contains(&path) || (changes.files.contains_key(&path) && !changes.previous.contains_key(&path))
    };
    let others_serve_alone =
        quorum.held().is_ok_and(|cluster| session.own_member(cluster).is_some_and(|own| !own.is_serving()));
    match (is_broken(ETCD), is_broken(API_SERVER)) {
        (false, false) => false,
        // While it shuts down, etcd's port is still open.
        (true, _) if others_serve_alone => true,
        // With etcd running, a repair that restarts it needs the same quorum as any upgrade.
        _ if changes.restarts(ETCD) => session.is_own_member_down().await,
        _ => !session.is_api_ready().await,
    }
}

/// For when the cluster cannot show its own ClusterConfiguration.
fn check_against_own_record(session: &Session, target: &Target) -> Result<()> {
    let own = fixed::cluster_configuration(&session.host().read_tree(paths::KUBEADM_SHARED_CONFIG)?);
    own.map_or(Ok(()), |own| check_cluster(session, own, target))
}

/// Another host may be ahead of this one in turning encryption on.
fn check_cluster(session: &Session, mut record: serde_json::Value, target: &Target) -> Result<()> {
    let api = &session.settings.api_server;
    if let Some(flags) = record.pointer_mut("/apiServer/extraArgs").and_then(|it| it.as_array_mut()) {
        flags.retain(|flag| {
            !(api.encrypt_secrets && api.awaits_encryption && flag["name"] == "encryption-provider-config")
        });
    }
    fixed::check_cluster(&record, target)
}

async fn observe_peers(session: &Session, cluster: &Cluster, target: &Target, may_be_down: bool) -> Result<Peers> {
    let own = session.own_member(cluster).map(|own| own.id);
    let mut peers = Peers { rollout: Rollout::read(session, cluster).await?, ..Peers::default() };
    let ask = async |member| (member, session.api_of([member].into_iter()).await);
    for (member, api) in join_all(cluster.members.iter().filter(|member| Some(member.id) != own).map(ask)).await {
        match api {
            Ok(api) => peers.versions.push(api.version().await?),
            Err(_) => peers.unready.push(format!("the API server of {}", member.label())),
        }
    }
    match session.api_of(cluster.serving()).await {
        Ok(api) => {
            match api.kubeadm_config().await? {
                Some(uploaded) => check_cluster(session, uploaded, target)?,
                None => check_against_own_record(session, target)?,
            }
            let is_interrupted = session.local()?.intent().is_some();
            (peers.has_api, peers.objects) = (true, Objects::observe(session, &api, is_interrupted).await?);
            peers.kubelets =
                api.nodes().await?.into_iter().filter_map(|node| Some((node.name, node.kubelet_version?))).collect();
        }
        // This host's own state may be why no API server is ready.
        Err(_) if may_be_down => {}
        Err(error) => return Err(error).context(Refusal::temporary("no API server is ready; see `agent status`")),
    }
    Ok(peers)
}
