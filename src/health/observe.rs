//! Gathers the facts side by side. Every limit is chosen so that the slowest chain ends within 5 s.

use std::{
    path::{Path, PathBuf},
    pin::Pin,
    time::Duration,
};

use anyhow::{Result, ensure};
use futures::future::{OptionFuture, join_all, try_join_all};

use super::facts::{Facts, Health, Operation, Records, Standing};
use crate::{
    base::{clock, within},
    cluster::{self, nodes::NodeFacts},
    config::{ETCD_CLIENT_PORT, Endpoint, Role, paths},
    etcd::{
        Cluster, Survey,
        data::{self, Data},
        records::{FAILED_DRILL, LAST_BACKUP, LAST_DRILL, ROLLOUT},
    },
    fleet::{Diagnosis, Session},
    host::{
        Host, Runtime,
        network::{self, Port},
        services::KUBELET,
    },
    kubeadm::static_pod::{CORE, StaticPod},
    node::{
        Intent, Lifecycle,
        journal::Journal,
        running::{self, pod_name},
        state::HostState,
    },
    pki,
};

pub const RUNTIME: &str = "container runtime";
const REQUEST: Duration = Duration::from_millis(1500);
/// For a listed host that may be long gone. Members get the survey's own patience.
const KNOCK: Duration = Duration::from_millis(400);

pub async fn observe(diagnosis: &Diagnosis) -> Facts {
    let session = &diagnosis.session;
    // A metrics pod has only a few of the host's folders, and there a missing file or socket says nothing.
    let whole = session.host().services().is_ok();
    let mut facts = on_disk(diagnosis, whole);
    let runs = matches!(facts.standing, Standing::ControlPlane | Standing::Worker);
    let has_member = matches!(facts.standing, Standing::ControlPlane | Standing::Stopped);
    let (components, endpoint, nodes, etcd) = tokio::join!(
        when(runs, components(session, whole)),
        when(runs, within(REQUEST * 2, async { session.api_at(&session.settings.endpoint).await?.ready().await })),
        when(runs, nodes(session)),
        when(has_member, etcd(session, facts.cluster_id)),
    );
    facts.components = components.unwrap_or_default();
    facts.endpoint = endpoint.map(health).unwrap_or_default();
    (facts.nodes, facts.workers_error) =
        nodes.and_then(Result::ok).map_or((None, None), |(nodes, error)| (Some(nodes), error));
    if let Some((survey, id, records)) = etcd.and_then(|etcd| noting(&mut facts.unreadable, etcd)) {
        (facts.survey, facts.cluster_id, facts.records) = (Some(survey), id, records);
    }
    facts
}

/// Boxed, since these futures together are too large for a thread's stack.
fn when<F: Future>(wanted: bool, look: F) -> OptionFuture<Pin<Box<F>>> {
    wanted.then(|| Box::pin(look)).into()
}

fn health<T>(result: Result<T>) -> Health {
    result.map_or_else(|error| Health::Unhealthy(format!("{error:#}")), |_| Health::Healthy)
}

fn noting<T>(errors: &mut Vec<String>, result: Result<T>) -> Option<T> {
    result.map_err(|error| errors.push(format!("{error:#}"))).ok()
}

fn on_disk(Diagnosis { session, has_config, wanted: config, config_error }: &Diagnosis, whole: bool) -> Facts {
    let (agent, host, settings, now) = (&session.agent, session.host(), &session.settings, clock::now());
    let mut unreadable = Vec::new();
    let errors = &mut unreadable;
    let lifecycle = noting(errors, Lifecycle::read(host)).unwrap_or(Lifecycle::Blank);
    if let Lifecycle::Unreadable(journal) = &lifecycle {
        errors.push(Lifecycle::refusal(journal).to_string());
    }
    let standing = noting(errors, standing(session, &lifecycle)).unwrap_or_default();
    let installed = !matches!(standing, Standing::Blank | Standing::Left);
    let digest = config.as_ref().and_then(|config| {
        let version = config.kubernetes_version().unwrap_or(settings.kubernetes_version);
        Some(noting(errors, agent.settings(config, version))?.shared_digest())
    });
    let mut certificates = if installed { pki::inspect(settings, &session.credentials, now) } else { Vec::new() };
    // A kubelet's serving certificate that nobody verifies may run out unrenewed, and must raise no alert.
    let is_idle = |path: &Path| match settings.node.role == Role::ControlPlane && settings.api_server.verify_kubelets {
        true => path.ends_with("kubelet-server-current.pem"),
        false => path == paths::KUBELET_SERVING_CERT,
    };
    certificates.retain(|report| !is_idle(&report.path));
    if !has_config {
        // Only their dates can be judged without the config.
        certificates.retain(|report| report.expires.is_some());
        let misfits = certificates.iter_mut().filter(|report| matches!(report.state, pki::State::Misfit(_)));
        misfits.for_each(|report| report.state = pki::State::Ok);
    }
    let volume = settings.etcd.volume.clone().filter(|_| whole && settings.node.role == Role::ControlPlane);
    Facts {
        now,
        standing,
        node: settings.node.name.clone(),
        cluster_name: has_config.then(|| settings.cluster_name.clone()),
        version: noting(errors, running::version(host)).flatten(),
        config_error: config_error.clone(),
        digest,
        has_repository: settings.backup.is_some(),
        operation: lifecycle.intent().and_then(|intent| noting(errors, operation(host, intent))),
        missing_volume: volume.filter(|volume| noting(errors, host.is_mount_point(volume)) == Some(false)),
        edited: noting(errors, edited(host, whole)).unwrap_or_default(),
        certificates,
        cluster_id: match noting(errors, data::inspect(host, &settings.etcd.data_dir)) {
            Some(Data::Of(owner)) => Some(owner.cluster),
            _ => None,
        },
        member: (settings.node.etcd_name.clone(), settings.etcd_peer_url()),
        quota: noting(errors, running::etcd_quota(host)),
        unreadable,
        ..Facts::default()
    }
}

fn standing(session: &Session, lifecycle: &Lifecycle) -> Result<Standing> {
    let host = session.host();
    Ok(if *lifecycle == Lifecycle::Left {
        Standing::Left
    } else if running::is_parked(host)? {
        Standing::Stopped
    } else if running::is_started(host)? {
        Standing::ControlPlane
    } else if !host.exists(paths::KUBELET_CONF)? {
        Standing::Blank
    } else if session.has_credentials() && session.settings.node.role == Role::ControlPlane {
        Standing::ControlPlane
    } else {
        Standing::Worker
    })
}

fn operation(host: &Host, intent: &Intent) -> Result<Operation> {
    let journal = Journal::load(host)?;
    Ok(Operation {
        command: intent.command().into(),
        remedy: intent.remedy(),
        started: journal.as_ref().map_or_else(clock::now, |journal| journal.started),
        step: journal.and_then(|mut journal| Some(journal.steps.pop()?.step)),
        running: host.is_locked(paths::STATE)?,
    })
}

fn edited(host: &Host, whole: bool) -> Result<Vec<PathBuf>> {
    let mut edited = Vec::new();
    for (path, hash) in HostState::load(host)?.files {
        let found = host.read(&path)?.map(|file| pki::sha256_hex(&file.content));
        if found.map_or(whole || path.starts_with(paths::KUBERNETES), |found| found != hash) {
            edited.push(path);
        }
    }
    Ok(edited)
}

async fn components(session: &Session, whole: bool) -> Vec<(String, Health)> {
    let host = session.host();
    let runtime = when(whole, within(REQUEST, session.runtime())).await;
    let mut names: Vec<_> = host.list(paths::MANIFESTS).iter().flatten().filter_map(|path| pod_name(path)).collect();
    names.extend(CORE.map(String::from).into_iter().filter(|_| session.settings.node.role == Role::ControlPlane));
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    names.dedup();
    let answering = runtime.as_ref().and_then(|runtime| runtime.as_ref().ok());
    let (kubelet, pods) = tokio::join!(
        within(REQUEST, async { host.services()?.is_running(KUBELET).await }),
        join_all(names.iter().map(|name| pod(host, answering, name))),
    );
    let kubelet = match kubelet {
        Ok(true) => Health::Healthy,
        Ok(false) => Health::Unhealthy("its service is not running".into()),
        Err(_) => Health::Unknown,
    };
    let pods = pods.into_iter().map(|pod| pod.unwrap_or_else(|error| Health::Unhealthy(format!("{error:#}"))));
    let services = [(RUNTIME.into(), runtime.map(health).unwrap_or_default()), (KUBELET.into(), kubelet)];
    services.into_iter().chain(names.into_iter().zip(pods)).collect()
}

async fn pod(host: &Host, runtime: Option<&Runtime>, name: &str) -> Result<Health> {
    let Some(pod) = StaticPod::on_host(host, name)? else { return Ok(Health::Unhealthy("it has no manifest".into())) };
    let mut seen = Health::Unknown;
    if let Some(runtime) = runtime.filter(|_| pod.0["metadata"]["namespace"] == "kube-system")
        && let Ok(container) = within(REQUEST, runtime.container(pod.name())).await
    {
        ensure!(container.is_some_and(|container| container.running), "its container is not running");
        seen = Health::Healthy;
    }
    let Some((origin, path)) = pod.probe() else { return Ok(seen) };
    Ok(health(within(REQUEST, cluster::probe(&origin, &path)).await))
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

/// Every cluster that answers, which of them is this host's, and its records.
async fn etcd(session: &Session, of_data: Option<u64>) -> Result<(Survey, Option<u64>, Option<Records>)> {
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
    let quorate = id.and_then(|id| survey.cluster(id)).filter(|cluster| cluster.has_quorum());
    let records = match quorate {
        Some(cluster) => within(REQUEST, records(session, cluster)).await.ok(),
        None => None,
    };
    Ok((survey, id, records))
}

async fn records(session: &Session, cluster: &Cluster) -> Result<Records> {
    let store = &session.etcd()?.store(cluster);
    let host = async |name: &String| anyhow::Ok(store.get(name).await?.map(|record| (name.clone(), record)));
    let hosts = try_join_all(cluster.members.iter().map(|member| host(&member.name)));
    let (backup, drill, failed_drill, rollout, hosts) = tokio::try_join!(
        store.get(LAST_BACKUP),
        store.get(LAST_DRILL),
        store.get(FAILED_DRILL),
        store.get(ROLLOUT),
        hosts
    )?;
    Ok(Records { backup, drill, failed_drill, rollout, hosts: hosts.into_iter().flatten().collect() })
}
