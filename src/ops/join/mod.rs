//! `join`: add this host to the cluster, or bring it back.

mod plan;
pub mod source;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use jiff::Timestamp;

use self::{
    plan::{Facts, Joiner},
    source::Source,
};
use super::{
    Agent, Refusal, Report, fixed,
    install::Install,
    refusal::require,
    session::Session,
    start,
    steps::Work,
    target::{Target, inherit},
    worker,
};
use crate::{
    cluster::{Api, ticket::Ticket},
    config::{Role, Settings, Version, paths},
    engine::wait_for,
    etcd::{Cluster, Member, Survey, data, records::HostRecord, snapshot, versions},
    kubeadm::static_pod::ETCD,
    pki,
};

/// Certificates are backdated by more than this.
const CLOCK_SECONDS: i64 = 240;
/// A member that is merely restarting answers again within this time.
const SILENCE: Duration = Duration::from_secs(15);
/// For the learner of a stock `kubeadm join`, which takes no lock.
const OTHER_LEARNER: Duration = Duration::from_secs(120);

pub async fn run(agent: &Agent, ticket: Option<&Ticket>) -> Result<Report> {
    let own_config = agent.config_if_any()?;
    agent.claim_host()?;
    if let Some(ticket) = ticket.filter(|ticket| ticket.role == Role::Worker) {
        return worker::join(agent, own_config, ticket).await;
    }
    if let Some(config) = &own_config {
        let session = Session::new(agent, agent.current_settings(config)?, pki::read(&agent.host)?)?;
        if session.settings.node.role == Role::Worker {
            return worker::rejoin(&session, ticket.is_some()).await;
        }
        if still_belongs(&session).await? {
            return start::run(&session, "join").await;
        }
    }

    let staging = agent.host.stage()?;
    let source = Source::fetch(agent, &staging, own_config.as_ref(), ticket).await?;
    let config = own_config.map_or_else(|| source.config(), Ok)?;
    let mut session = Session::new(agent, agent.current_settings(&config)?, inherit(agent, &source.files)?)?;
    require(session.settings.node.role == Role::ControlPlane, || Refusal::NotControlPlane("this way of joining"))?;
    session.local()?.require_volume()?;
    session.also_ask(source.hosts);
    session.discover().await;
    let survey = session.survey().await?;
    let cluster = survey.clusters.first().ok_or_else(|| no_cluster(&survey))?;
    require(cluster.has_quorum(), || Refusal::NoQuorum(cluster.ailing()))?;
    let api = session.api_of(cluster.serving()).await.map_err(|error| Refusal::NoCluster(format!("{error:#}")))?;
    check_clock(&api).await?;
    check_own_data(&session, &survey, cluster).await?;

    let running = api.version().await?;
    session.settings = agent.settings(&config, config.kubernetes_version().unwrap_or(running))?;
    check_version(&session, cluster, running).await?;
    let mut target =
        Target::prepare(agent, &staging, &session.settings, &session.credentials, pki::Scope::Unfit).await?;
    target.require_whole(agent)?;
    target.keep_config(agent, &config)?;
    fixed::check_cluster(&api.kubeadm_config().await?, &target)?;
    check_etcd_version(cluster, target.pod(ETCD)?.version())?;
    session.credentials = target.material.clone();

    session.commit_to(cluster);
    session.lock(cluster, "join").await?;
    let facts = observe(&session).await?;
    let course = plan::decide(&facts)?;
    if let Some(peers) = course.initial_cluster(&facts) {
        target.first_start(&peers, "existing", None)?;
    }
    let plan = course.plan(&facts, &Install::observe(&session, &target).await?);
    let report = Work::new(&session, &staging, Some(&target)).run(&plan, None).await?;
    Ok(report.saying(format!("{} has joined {}.", session.settings.node.name, session.settings.cluster_name), ""))
}

/// A clock that is far behind takes every certificate for one from the future, so nothing answers it.
fn no_cluster(survey: &Survey) -> Refusal {
    let mut why = survey.silence();
    if why.contains("not valid yet") || why.contains("NotValidYet") || why.contains("xpired") {
        why.insert_str(0, "is this host's clock right? ");
    }
    Refusal::NoCluster(why)
}

/// Whether the host has all that it needs, and the latest cluster in sight counts it as a member.
async fn still_belongs(session: &Session<'_>) -> Result<bool> {
    let local = session.local()?;
    let installed = (local.started || local.parked) && !local.is_resuming("join") && session.has_credentials();
    let Some(owner) = local.owner().filter(|_| installed) else { return Ok(false) };
    session.discover().await;
    let survey = session.survey().await?;
    let own =
        survey.clusters.first().filter(|cluster| cluster.id == owner.cluster).and_then(|c| c.member(owner.member));
    Ok(own.is_some_and(|own| !own.learner && own.peer_urls.contains(&session.settings.etcd_peer_url())))
}

pub async fn check_clock(api: &Api) -> Result<()> {
    let skew = api.clock_skew().await?.as_secs().abs();
    Ok(require(skew <= CLOCK_SECONDS, || Refusal::Clock(skew))?)
}

/// Data of another cluster may be set aside only if that cluster is over.
async fn check_own_data(session: &Session<'_>, survey: &Survey, cluster: &Cluster) -> Result<()> {
    let (agent, settings) = (session.agent, &session.settings);
    let Some(owner) = session.local()?.owner().filter(|owner| owner.cluster != cluster.id) else { return Ok(()) };
    let own = Session::new(agent, settings.clone(), pki::read(&agent.host)?)?;
    let ca = |session: &Session| session.credentials.get(std::path::Path::new(paths::ETCD_CA_CERT)).cloned();
    let same_line = ca(&own) == ca(session);
    let survey = if same_line || !own.has_credentials() { survey.clone() } else { own.survey().await? };
    require(!survey.cluster(owner.cluster).is_some_and(Cluster::has_quorum), || {
        Refusal::OtherClusterAlive(owner.cluster)
    })?;
    // A database that cannot be read is no later line: it is set aside like any other.
    let revision = snapshot::revision(agent.host.locate(data::database(&settings.etcd.data_dir))?).unwrap_or(0);
    Ok(require(!same_line || revision <= cluster.revision(), || Refusal::OwnDataIsNewer)?)
}

/// The minor must be one that the cluster runs already: a join is no upgrade.
async fn check_version(session: &Session<'_>, cluster: &Cluster, running: Version) -> Result<()> {
    let own = session.settings.kubernetes_version;
    let fits =
        running.minor == own.minor || session.api_versions(cluster).await.iter().any(|other| other.minor == own.minor);
    let line = format!("kubernetesVersion: {running}");
    Ok(require(fits, || Refusal::VersionMisfit { what: "Kubernetes", running, own, line })?)
}

fn check_etcd_version(cluster: &Cluster, own: Option<Version>) -> Result<(), Refusal> {
    let Some((own, running)) = own.zip(cluster.pulses().map(|pulse| pulse.version).max()) else { return Ok(()) };
    let fits = cluster.pulses().any(|pulse| pulse.version.minor == own.minor);
    require(fits, || Refusal::VersionMisfit { what: "etcd", running, own, line: versions::config_line(running) })
}

async fn observe(session: &Session<'_>) -> Result<Facts> {
    let settings = &session.settings;
    let joiner = Joiner {
        name: settings.node.etcd_name.clone(),
        peer_url: settings.etcd_peer_url(),
        node: settings.node.name.clone(),
    };
    let cluster = settle(session, &joiner).await?;
    let api = session.api_of(cluster.serving()).await?;
    let own_node = api.node(&joiner.node).await?;
    if own_node
        .as_ref()
        .is_some_and(|node| node.ready && !node.control_plane && !node.addresses.contains(&settings.node.address))
    {
        return Err(Refusal::Namesake(joiner.node).into());
    }
    let evictable = evictable(session, &api, &cluster).await?;
    Ok(Facts { local: session.local()?, joiner, cluster, has_node: own_node.is_some(), evictable })
}

/// Waits until the members that would be removed as dead have been silent for a while, and for another host's learner
/// to finish. This host's own earlier self needs no wait: it had this very address.
async fn settle(session: &Session<'_>, joiner: &Joiner) -> Result<Cluster> {
    let mut last_answer = Instant::now();
    let settled = wait_for("the members to settle", OTHER_LEARNER, async || {
        let cluster = session.quorate_cluster().await?;
        let elsewhere = |member: &&Member| !member.peer_urls.contains(&joiner.peer_url);
        let suspects =
            Vec::from_iter(cluster.members.iter().filter(elsewhere).filter(|m| m.learner || m.name == joiner.name));
        if let Some(answering) = suspects.iter().find(|member| member.pulse.is_some()) {
            last_answer = Instant::now();
            ensure!(!answering.learner, "the learner {} is catching up", answering.label());
        } else if let Some(silent) = suspects.first() {
            ensure!(last_answer.elapsed() >= SILENCE, "{} is silent, and will be taken for dead", silent.label());
        }
        Ok(cluster)
    });
    match settled.await {
        Ok(cluster) => Ok(cluster),
        Err(_) => session.quorate_cluster().await,
    }
}

/// The silent members whose kubelet has been silent for `recovery.evictAfter` too, with their Nodes.
async fn evictable(session: &Session<'_>, api: &Api, cluster: &Cluster) -> Result<BTreeMap<u64, String>> {
    let Settings { recovery, .. } = &session.settings;
    let mut evictable = BTreeMap::new();
    let Some(limit) = recovery.evict_after else { return Ok(evictable) };
    let cluster_now = Timestamp::now() - api.clock_skew().await?;
    for member in cluster.voters().filter(|member| member.pulse.is_none()) {
        let record: Option<HostRecord> = session.etcd()?.store(cluster).get(&member.name).await?;
        let node = record.map_or(member.name.clone(), |record| record.node);
        if !node.is_empty() && api.last_heard(&node).await?.is_some_and(|heard| heard + limit < cluster_now) {
            evictable.insert(member.id, node);
        }
    }
    Ok(evictable)
}
