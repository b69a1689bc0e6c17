//! `join`: add this host to the cluster.

mod learner;
mod observe;
mod plan;
mod source;
mod worker;

use std::path::Path;

use anyhow::Result;

use self::source::Source;
use crate::{
    base::{Refusal, refuse, refuse_unless},
    cluster::ticket::Ticket,
    config::{Role, Version, paths},
    driver::{Proposal, Report, Work, drive},
    etcd::{Cluster, Survey, data},
    fleet::{Diagnosis, Session, refusals, rivals, rotation::Progress},
    host::{Staging, network},
    kubeadm::static_pod::ETCD,
    node::{
        Admission, Agent, Applied, Command, Intent, Wanted, as_stored, config_among, fixed,
        inspection::{self, Purpose},
        target::{Target, inherit},
    },
    pki,
    steps::Install,
};

pub async fn run(agent: &Agent, ticket: Option<&Ticket>) -> Result<Report> {
    drive(agent, Command::Join, async |admission| propose(agent, ticket, admission).await).await
}

/// For a host whose member was removed for its damage. It has all the files already, and keeps its Node and its pods.
pub async fn again(agent: &Agent) -> Result<Report> {
    drive(agent, Command::Join, async |_| {
        let (staging, config) = (agent.host.stage()?, Applied::read(agent)?.as_wanted()?);
        let session = Session::new(agent, agent.current_settings(&config)?, pki::read(&agent.host)?)?;
        let source = Source { files: session.credentials.clone(), hosts: Vec::new(), permissions: Default::default() };
        propose_member(session, config, source, staging, OldNode::Stays).await
    })
    .await
}

/// What becomes of a Node that has this host's name.
#[derive(PartialEq)]
enum OldNode {
    Stays,
    IsDeleted,
}

/// Whether the host has all that it needs, and the latest cluster that answers counts it as a member. Then it only
/// has to start.
pub async fn still_belongs(agent: &Agent) -> Result<bool> {
    let Some(applied) = Applied::if_any(agent)? else { return Ok(false) };
    let session = Session::new(agent, applied.settings(agent)?, pki::read(&agent.host)?)?;
    let local = session.local()?;
    let installed = (local.started || local.parked)
        && local.intent() != Some(&Intent::Join)
        && session.has_credentials()
        && network::is_own_address(session.settings.node.address);
    let Some(owner) = local.owner().filter(|_| installed) else { return Ok(false) };
    // After a rotation, the survey below cannot see the successor.
    if session.is_fenced()? && rivals::look(&session).await?.is_some_and(|it| it.verdict.rival().is_some()) {
        return Ok(false);
    }
    session.discover().await;
    let survey = session.survey().await?;
    let own =
        survey.clusters.first().filter(|cluster| cluster.id == owner.cluster).and_then(|c| c.member(owner.member));
    Ok(own.is_some_and(|own| !own.learner && own.peer_urls.contains(&session.settings.etcd_peer_url())))
}

async fn propose(agent: &Agent, ticket: Option<&Ticket>, admission: Admission) -> Result<Proposal> {
    let own_config = Wanted::to_apply(agent, admission)?;
    if let Some(ticket) = ticket.filter(|ticket| ticket.role == Role::Worker) {
        return worker::join(agent, own_config, ticket).await;
    }
    if let Some(session) =
        Diagnosis::worker_without_config(agent)?.filter(|_| agent.options.is_chosen_by_up && ticket.is_none())
    {
        return worker::rejoin(session, false).await;
    }
    if let Some(config) = &own_config {
        let session = Session::new(agent, agent.current_settings(config)?, pki::read(&agent.host)?)?;
        if session.settings.node.role == Role::Worker {
            return worker::rejoin(session, ticket.is_some()).await;
        }
    }

    let staging = agent.host.stage()?;
    let source = Source::fetch(agent, &staging, own_config.as_deref(), ticket).await?;
    let config = own_config.map_or_else(|| config_among(&source.files), Ok)?;
    let session = Session::new(agent, agent.current_settings(&config)?, inherit(agent, &source.files)?)?;
    propose_member(session, config, source, staging, OldNode::IsDeleted).await
}

async fn propose_member(
    mut session: Session,
    mut config: Wanted,
    source: Source,
    staging: Staging,
    old_node: OldNode,
) -> Result<Proposal> {
    let agent = &session.agent.clone();
    refuse_unless!(
        session.settings.node.role == Role::ControlPlane,
        refusals::not_control_plane("this way of joining")
    );
    session.local()?.require_data_in_sight()?;
    session.also_ask(source.hosts);
    session.discover().await;
    let survey = session.survey().await?;
    let cluster = survey.clusters.first().ok_or_else(|| no_cluster(&survey))?;
    refuse_unless!(cluster.has_quorum(), refusals::no_quorum(cluster));
    let api = session.api_of(cluster.serving()).await.map_err(|error| refusals::no_cluster(format!("{error:#}")))?;
    observe::check_clock(&api).await?;
    check_own_data(&session, &survey, cluster).await?;

    data::require_movable(&agent.host, (&session.settings.etcd).into())?;

    let uploaded = api.kubeadm_config().await?.or_else(|| fixed::cluster_configuration(&source.files));
    let uploaded = uploaded.ok_or_else(|| {
        Refusal::new("the ConfigMap kubeadm-config is missing; `agent upgrade` on a control-plane host writes it again")
    })?;
    if !fixed::is_encrypted(&uploaded) && !source.files.contains_key(Path::new(paths::ENCRYPTION_CONFIG)) {
        config = as_stored::without_encryption(agent, config)?;
    }
    let running = api.version().await?;
    session.settings = agent.settings(&config, config.version_after(running))?;
    check_version(&session, cluster, running).await?;
    let mut target =
        Target::prepare(agent, &staging, &session.settings, &session.credentials, pki::Scope::Unfit).await?;
    target.require_whole(agent)?;
    target.keep_config(&agent.host, &config)?;
    fixed::check_cluster(&uploaded, &target)?;
    target.permissions = source.permissions;
    check_etcd_version(cluster, target.pod(ETCD)?.version())?;
    session.credentials = target.material.clone();

    session.commit_to(cluster);
    session.lock(cluster, "join").await?;
    if let Some(progress) = Progress::read(&session, cluster).await? {
        progress.admits(&pki::Lineage::among(&session.credentials)?)?;
    }
    let mut facts = observe::facts(&session).await?;
    facts.has_node &= old_node == OldNode::IsDeleted;
    let course = plan::decide(&facts)?;
    if let Some(peers) = course.initial_cluster(&facts) {
        target.first_start(&peers, "existing", None)?;
    }
    if facts.local.is_blank() {
        inspection::require_fit(&agent.host, &session.settings, Purpose::Join).await?;
    }
    let plan = course.plan(&facts, &Install::observe(&session, &target).await?);
    let done = format!("{} has joined {}.", session.settings.node.name, session.settings.cluster_name);
    Ok(Proposal::journalled(plan, Work::toward(session, staging, target)).applying(&config).saying(done, ""))
}

/// A clock that is far behind takes every certificate for one from the future, so nothing answers it.
fn no_cluster(survey: &Survey) -> Refusal {
    let mut why = survey.silence();
    if why.contains("not valid yet") || why.contains("NotValidYet") || why.contains("xpired") {
        why.insert_str(0, "is this host's clock right? ");
    }
    if why.contains("UnknownIssuer") {
        why.insert_str(0, "have its keys been rotated since that backup or ticket? ");
    }
    refusals::no_cluster(why)
}

/// Data of another cluster may be set aside only if that cluster is over: it has no quorum, or this host is fenced.
async fn check_own_data(session: &Session, survey: &Survey, cluster: &Cluster) -> Result<()> {
    let (agent, settings) = (&session.agent, &session.settings);
    let Some(owner) = session.local()?.owner().filter(|owner| owner.cluster != cluster.id) else { return Ok(()) };
    let own = Session::new(agent, settings.clone(), pki::read(&agent.host)?)?;
    let ca = |session: &Session| session.credentials.get(Path::new(paths::ETCD_CA_CERT)).cloned();
    let same_line = ca(&own).zip(ca(session)).is_some_and(|(own, its)| pki::share_a_ca(&own.content, &its.content));
    let survey = if same_line || !own.has_credentials() { survey.clone() } else { own.survey().await? };
    refuse_unless!(
        own.is_fenced()? || !survey.cluster(owner.cluster).is_some_and(Cluster::has_quorum),
        "this host's data is of another cluster ({:x}), which still has quorum; if that one is not wanted, run \
         `agent stop --lose-quorum` on its hosts first",
        owner.cluster
    );
    refuse_unless!(!same_line || session.revision_on_disk()? <= cluster.revision(), refusals::data_is_later(cluster));
    Ok(())
}

/// The minor must be one that the cluster runs already: a join is no upgrade.
async fn check_version(session: &Session, cluster: &Cluster, running: Version) -> Result<()> {
    let own = session.settings.kubernetes_version;
    let fits =
        running.minor == own.minor || session.api_versions(cluster).await.iter().any(|other| other.minor == own.minor);
    if fits { Ok(()) } else { refuse!(refusals::other_kubernetes(running, own)) }
}

fn check_etcd_version(cluster: &Cluster, own: Option<Version>) -> Result<(), Refusal> {
    let Some((own, running)) = own.zip(cluster.statuses().map(|status| status.version).max()) else { return Ok(()) };
    let fits = cluster.statuses().any(|status| status.version.minor == own.minor);
    if fits { Ok(()) } else { Err(refusals::other_etcd(running, own, running)) }
}
