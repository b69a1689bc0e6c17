//! Gathers the facts side by side. Every limit is chosen so that the slowest chain ends within about 5 s.

use std::{pin::Pin, time::Duration};

use anyhow::Result;
use futures::future::{OptionFuture, join_all, try_join_all};

use super::{
    components::{self, REQUEST},
    facts::{Facts, Health, HostReport, OldCredentials, PartState, Peer, Records, Standing, Workloads},
    old_credentials::Depth,
    on_disk::{self, noting},
    peers, repository,
    restorable::{Lack, Restorable},
    streaming::Streaming,
};
use crate::{
    base::{simulated, within},
    cluster::{nodes::NodeFacts, objects},
    config::{ETCD_CLIENT_PORT, Endpoint, Role},
    etcd::{
        Cluster, Survey,
        records::{
            ENCRYPTION, FAILED_BACKUP, FAILED_DRILL, FAILED_STREAM, FormerMember, HostRecord, LAST_BACKUP, LAST_DRILL,
            ROLLOUT,
        },
        streams::timeline,
    },
    fleet::{
        Diagnosis, Session,
        peers::{KNOCK, REPORT},
        rivals, rotation,
    },
    host::network::{self, Port},
    node::parts::Part,
};

fn is_whole(session: &Session) -> bool {
    session.host().services().is_ok()
}

fn runs(facts: &Facts) -> bool {
    matches!(facts.standing, Standing::ControlPlane | Standing::Worker)
}

/// Only what this host can tell without asking another.
pub async fn host(diagnosis: &Diagnosis) -> Facts {
    let mut facts = on_disk::observe(diagnosis, is_whole(&diagnosis.session));
    running_here(&diagnosis.session, &mut facts).await;
    facts
}

async fn running_here(session: &Session, facts: &mut Facts) {
    if !runs(facts) {
        return;
    }
    let has_member = facts.standing == Standing::ControlPlane && is_whole(session);
    let (components, identity, is_down) = tokio::join!(
        Box::pin(components::observe(session, is_whole(session))),
        when(is_whole(session), within(REQUEST, async { session.runtime().await?.identify().await })),
        when(has_member, session.is_own_member_down()),
    );
    facts.components = components;
    facts.runtime = identity.and_then(Result::ok).flatten().and_then(|(name, version)| Some((name, version?)));
    facts.parts = noting(&mut facts.unreadable, parts(session)).unwrap_or_default();
    facts.damaged_data = (is_down == Some(true)).then(|| on_disk::damage(session)).flatten();
    let runtime = session.settings.node.cri_socket.file_stem().unwrap_or_default().to_string_lossy();
    facts.runtime_start = session.host().services().ok().map(|services| services.start_command(&runtime));
}

/// A part that is not installed counts only if the cluster's traffic depends on it.
fn parts(session: &Session) -> Result<Vec<PartState>> {
    simulated!(parts());
    let (host, mut states) = (session.host(), Vec::new());
    let Ok(services) = host.services() else { return Ok(states) };
    for part in Part::ALL.into_iter().filter(|part| part.is_wanted(&session.settings)) {
        if part.is_of_network() || services.is_installed(part.service())? {
            let heartbeat = part.heartbeat(host)?;
            states.push(PartState {
                part,
                runs: heartbeat.is_some(),
                troubles: heartbeat.map(|it| it.troubles).unwrap_or_default(),
            });
        }
    }
    Ok(states)
}

/// `opens_repository` is false for a look that will soon be repeated.
pub async fn all(diagnosis: &Diagnosis, opens_repository: bool) -> Facts {
    let (session, whole) = (&diagnosis.session, is_whole(&diagnosis.session));
    let mut facts = on_disk::observe(diagnosis, whole);
    let (runs, of_data, settings) = (runs(&facts), facts.cluster_id, &session.settings);
    let has_member = matches!(facts.standing, Standing::ControlPlane | Standing::Stopped);
    let is_managed = facts.standing == Standing::ControlPlane && diagnosis.has_config;
    let required = objects::required(&settings.shared_tuning);
    let asks_service = !whole && facts.standing == Standing::ControlPlane;
    let ((), own_report, endpoint, nodes, missing, etcd, outlook, repository) = tokio::join!(
        Box::pin(running_here(session, &mut facts)),
        when(asks_service, session.ask_peer::<HostReport>(&settings.node.etcd_host, REPORT)),
        when(runs, within(REQUEST * 2, async { session.api_at(&settings.endpoint).await?.ready().await })),
        when(runs, nodes_and_workloads(diagnosis)),
        when(is_managed, within(REQUEST * 2, async { session.api().await?.missing(&required).await })),
        when(has_member, etcd(session, of_data)),
        when(has_member, rivals::look(session)),
        when(has_member, repository::observe(session, whole && opens_repository, None)),
    );
    facts.endpoint = endpoint.map(Health::of).unwrap_or_default();
    let mut unchecked = |what: &str, error: anyhow::Error| facts.unchecked.push(format!("{what}: {error:#}"));
    let outlook = outlook.and_then(|outlook| outlook.map_err(|error| unchecked("a second cluster", error)).ok());
    facts.rivalry = outlook.flatten().map(|outlook| outlook.verdict);
    let (nodes, workloads) = nodes.unzip();
    facts.workloads = workloads.flatten();
    let nodes = nodes.and_then(|nodes| nodes.map_err(|error| unchecked("the Nodes", error)).ok());
    (facts.nodes, facts.workers_error) = nodes.map_or((None, None), |(nodes, error)| (Some(nodes), error));
    let missing = missing.and_then(|missing| missing.map_err(|error| unchecked("kubeadm's ConfigMaps", error)).ok());
    facts.missing_records = missing.unwrap_or_default();
    if let Some(seen) = etcd.and_then(|etcd| noting(&mut facts.unreadable, etcd)) {
        facts.records = seen.records.map_err(|error| unchecked("the last backup and the hosts' configs", error)).ok();
        (facts.survey, facts.cluster_id, facts.peers) = (Some(seen.survey), seen.id, seen.peers);
    }
    add_repository(session, &mut facts, repository.unwrap_or_default()).await;
    if opens_repository {
        Box::pin(add_old_credentials(session, &mut facts)).await;
    }
    let unseen = "this host's disks and services: only a part of the host is mounted here";
    match own_report {
        Some(Ok(report)) => {
            (facts.components, facts.disks) = (report.components.clone(), report.disks.clone());
            facts.own_report = Some(report);
        }
        Some(Err(error)) => facts.unchecked.push(format!("{unseen}, and {error:#}")),
        None if !whole && runs => facts.unchecked.push(unseen.into()),
        None => {}
    }
    if facts.standing == Standing::Worker {
        facts.unchecked.push("the control plane and its backups: run `agent status` on a control-plane host".into());
    }
    facts
}

/// A cluster that has quorum is always compared with its repository, also if it was too slow for the first look.
async fn add_repository(session: &Session, facts: &mut Facts, mut seen: repository::Seen) {
    if let Some(cluster) = facts.cluster().filter(|cluster| cluster.has_quorum() && seen.lacks_cluster) {
        seen = repository::observe(session, true, Some(cluster)).await;
        if let Some(why) = seen.unchecked.take_if(|_| seen.lacks_cluster) {
            seen.restorable = Some(Restorable::lacking(Lack::Unknown.shown_by(format!("cannot check {why}"))));
        }
    }
    (facts.repository, facts.restorable, facts.has_damaged_repository) = (seen.state, seen.restorable, seen.has_errors);
    facts.unchecked.extend(seen.unchecked);
}

/// Each server logs each refusal, so a look that will soon be repeated leaves this out.
async fn add_old_credentials(session: &Session, facts: &mut Facts) {
    let has_rotated = facts.records.as_ref().is_some_and(|it| it.rotation.is_some());
    let Some(cluster) = facts.cluster().filter(|_| has_rotated) else { return };
    match within(REQUEST * 2, OldCredentials::check(session, cluster, Depth::Quick)).await {
        Ok(found) => facts.old_credentials = found,
        Err(error) => facts.unchecked.push(format!("whether old credentials still work: {error:#}")),
    }
}

/// Boxed, since these futures together are too large for a thread's stack.
fn when<F: Future>(wanted: bool, look: F) -> OptionFuture<Pin<Box<F>>> {
    wanted.then(|| Box::pin(look)).into()
}

async fn nodes_and_workloads(diagnosis: &Diagnosis) -> (Result<(Vec<NodeFacts>, Option<String>)>, Option<Workloads>) {
    let listed = nodes(&diagnosis.session).await;
    // Only the config says where the Services are.
    let workloads = match listed.as_ref().ok().filter(|_| diagnosis.has_config) {
        Some((nodes, _)) => Some(Box::pin(Workloads::look(&diagnosis.session, nodes)).await),
        None => None,
    };
    (listed, workloads)
}

/// With the reason if the workers are missing from the list: thousands may take too long.
async fn nodes(session: &Session) -> Result<(Vec<NodeFacts>, Option<String>)> {
    let settings = &session.settings;
    if settings.node.role == Role::Worker {
        // A kubelet may read no Node but its own.
        let own = within(REQUEST, async { session.api().await?.node(&settings.node.name).await }).await?;
        return Ok((Vec::from_iter(own), None));
    }
    let list = async |server: &Endpoint| {
        let api = session.api_at(server).await?;
        let limit = Duration::from_secs(2);
        match tokio::join!(within(limit, api.nodes()), within(limit, api.control_plane_nodes())) {
            (Ok(all), _) => anyhow::Ok((all, None)),
            (Err(error), some) => Ok((some?, Some(format!("{error:#}")))),
        }
    };
    match list(&settings.local_api()).await {
        Err(_) => list(&settings.endpoint).await,
        listed => listed,
    }
}

struct Seen {
    /// Every cluster that answers.
    survey: Survey,
    /// Which of them is this host's.
    id: Option<u64>,
    records: Result<Records>,
    peers: Vec<Peer>,
}

async fn etcd(session: &Session, of_data: Option<u64>) -> Result<Seen> {
    let (etcd, own_url) = (session.etcd()?, session.settings.etcd_client_url());
    let knock = async |host: String| {
        let server = Endpoint::new(host, ETCD_CLIENT_PORT);
        (network::probe(&server, KNOCK).await == Port::Open).then(|| server.url())
    };
    let others = join_all(session.other_hosts().into_iter().map(knock)).await;
    let survey = etcd.survey(others.into_iter().flatten().chain([own_url.clone()])).await;
    let answers_here = |cluster: &&Cluster| cluster.statuses().any(|status| status.url == own_url);
    let id =
        of_data.or(survey.clusters.iter().find(answers_here).or(survey.clusters.first()).map(|cluster| cluster.id));
    let cluster = id.and_then(|id| survey.cluster(id));
    let read = async {
        match cluster.filter(|cluster| cluster.has_quorum()) {
            Some(cluster) => within(REQUEST * 2, records(session, cluster)).await,
            None => anyhow::bail!("etcd has no quorum"),
        }
    };
    let own = cluster.and_then(|cluster| session.own_member(cluster)).map(|own| own.id);
    let others = cluster.iter().flat_map(|cluster| cluster.voters()).filter(|member| Some(member.id) != own);
    let (records, peers) = tokio::join!(read, join_all(others.map(|member| Box::pin(peers::observe(session, member)))));
    Ok(Seen { survey, id, records, peers })
}

async fn records(session: &Session, cluster: &Cluster) -> Result<Records> {
    let store = &session.etcd()?.store(cluster);
    let host = async |name: &String| anyhow::Ok(store.get(name).await?.map(|record| (name.clone(), record)));
    let hosts = try_join_all(cluster.members.iter().map(|member| host(&member.name)));
    let streaming = async {
        if !session.settings.has_continuous_backup() {
            return Ok(None);
        }
        let name = timeline(cluster.id);
        let (streamer, progress, failure) =
            tokio::try_join!(store.streamer(), store.get(&name), store.get(FAILED_STREAM))?;
        Ok(Some(Streaming { streamer: streamer.map(|(node, _)| node), progress, failure }))
    };
    let (
        streaming,
        backup,
        drill,
        failed_backup,
        failed_drill,
        rollout,
        encryption,
        rotation,
        hosts,
        all_hosts,
        former,
    ) = tokio::try_join!(
        Box::pin(streaming),
        store.get(LAST_BACKUP),
        store.get(LAST_DRILL),
        store.get(FAILED_BACKUP),
        store.get(FAILED_DRILL),
        store.get(ROLLOUT),
        store.get(ENCRYPTION),
        store.get(rotation::NAME),
        hosts,
        store.all::<HostRecord>(),
        store.all::<FormerMember>(),
    )?;
    // A member that was removed by hand has left its record behind.
    let recorded = session.settings.control_planes().filter(|it| all_hosts.iter().any(|host| host.node == it.name));
    let former = former.into_iter().map(|it| it.member).chain(recorded.map(|it| it.etcd_name.clone())).collect();
    let hosts = hosts.into_iter().flatten().collect();
    let permits = session.permits(cluster).await?;
    Ok(Records {
        permits,
        trial: store.get(crate::etcd::records::CLUSTER).await?,
        backup,
        drill,
        failed_backup,
        failed_drill,
        encryption,
        rotation,
        streaming,
        former,
        rollout,
        hosts,
    })
}
