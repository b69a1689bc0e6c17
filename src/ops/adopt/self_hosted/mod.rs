//! `adopt --self-hosted`: from a control plane of DaemonSets to static pods, one host and one component at a time.

mod daemon_sets;
mod hosted;
mod keys;
mod steps;

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use self::{
    hosted::Hosted,
    steps::{Conversion, Step},
};
use super::{
    describe::name_of,
    draft::{Draft, Drafter},
    fit::SECTIONS,
    observe::{self, SYSTEM_APPS},
    refuse,
};
use crate::{
    config::{Config, paths},
    engine::{self, Plan, events, journal::Journal, wait_for},
    host::{File, FileSet, Host},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER, StaticPod},
    ops::{
        Agent, Refusal, Report,
        refusal::require,
        session::Session,
        steps::{Step as Shared, Work},
    },
    pki,
};

/// The API server goes last: until then, all can be taken back through it.
const COMPONENTS: [&str; 3] = [SCHEDULER, CONTROLLER_MANAGER, API_SERVER];
const CHECKPOINTER: &str = "pod-checkpointer";

pub async fn run(agent: &Agent) -> Result<Report> {
    agent.claim_host()?;
    let host = &agent.host;
    let mut credentials = keys::of_host(host)?;
    let api = observe::connect(host, &credentials).await?;
    // After a kill, the kubelet may still be going from one API server to the other.
    let path = format!("{SYSTEM_APPS}/daemonsets");
    let sets: Vec<Value> = wait_for("an API server", Duration::from_secs(90), async || api.list(&path).await).await?;
    let mut hosted = Vec::new();
    for component in COMPONENTS {
        match hosted::daemon_set(&sets, component) {
            Some(set) => hosted.push(Hosted::read(&api, component, set).await?),
            None if host.exists(paths::manifest(component))? => {}
            None => {
                return Err(refuse(format!("{component} is neither a DaemonSet in kube-system nor a static pod here")));
            }
        }
    }
    let resuming = Journal::load(host)?.is_some_and(|journal| journal.is_unfinished("adopt"));
    if hosted.is_empty() && !resuming {
        return super::run(agent).await;
    }

    keys::take(host, &hosted, &mut credentials)?;
    let mut records = observe::records(agent, &api, &credentials).await?;
    let own = records.own.clone();
    records.pods.extend(hosted.iter().map(|hosted| (own.clone(), hosted.as_static_pod())));
    if !records.kubeadm["controlPlaneEndpoint"].is_string() {
        records.kubeadm["controlPlaneEndpoint"] = observe::admin_server(host)?.to_string().into();
    }
    let sketch = Config::compose("the config that describes the cluster", records.config())?;
    let sketch = Drafter { agent, records: &records, credentials: &credentials }.settings(&sketch)?;
    let new_ca = keys::front_proxy_ca(&api, &sketch, &mut credentials).await?;
    let draft = draft(&Drafter { agent, records: &records, credentials: &credentials }, &hosted).await?;
    draft.target.require_whole(agent)?;

    let session = Session::new(agent, draft.settings.clone(), draft.target.material.clone())?;
    session.local()?.require_settled("adopt")?;
    let cluster = session.quorate_cluster().await?;
    require(cluster.ailing().is_empty(), || Refusal::Ailing(cluster.ailing()))?;
    let swaps = Vec::from_iter(hosted.iter().map(|hosted| (hosted.component, hosted.daemon_set.clone())));
    let checkpointer = hosted::daemon_set(&sets, CHECKPOINTER).map(|set| name_of(set).to_owned());
    let plan = plan(new_ca, files(host, &draft)?, &swaps, checkpointer);
    let report = Report::of(&plan, agent.options.dry_run).saying("", "");
    if agent.options.dry_run {
        return Ok(report);
    }
    agent.confirm(format!(
        "Static pods will take the place of the control plane's DaemonSets on {own}, with its API server down for a \
         moment. There is no way back."
    ))?;
    session.commit_to(&cluster);
    session.lock(&cluster, "adopt").await?;
    let conversion = Conversion { work: Work::new(&session, &draft.staging, Some(&draft.target)) };
    engine::run(&plan, &conversion, Some((host, Journal::begin(host, "adopt", None)?))).await?;

    let adopted = super::run(agent).await.context("this host runs static pods now; finish with `agent adopt`")?;
    let outlook = adopted.summary.lines().nth(1).unwrap_or_default();
    let next = match api.list(&path).await.map(|sets| hosted::daemon_set(&sets, API_SERVER).is_some()) {
        Ok(false) => "The DaemonSets are gone. Their Secrets still hold the cluster's keys; delete them.".into(),
        _ => format!("Copy {} to the next control-plane host and run this there.", paths::CONFIG),
    };
    let summary = format!("{own} runs its control plane as static pods.\n{outlook}\n{next}");
    Ok(Report { summary, diff: adopted.diff, ..report })
}

/// With the DaemonSets' flags and volumes at the top level, since all hosts share them.
async fn draft(drafter: &Drafter<'_>, hosted: &[Hosted]) -> Result<Draft> {
    let mut draft = drafter.draft(drafter.base().await?).await?;
    let (mut keys, mut files) = (json!({}), FileSet::new());
    for (hosted, section) in
        SECTIONS.iter().filter_map(|(name, section)| Some((hosted.iter().find(|it| it.component == *name)?, section)))
    {
        let (own, needed) = hosted.section(&draft.target.pod(hosted.component)?)?;
        files.extend(needed);
        if own != json!({}) {
            keys[section] = own;
        }
    }
    // The hosts shared one certificate, and each gets its own now.
    let mut unlisted = pki::unlisted_api_names(&draft.settings, drafter.credentials);
    unlisted.retain(|name| !draft.settings.control_planes().any(|node| [&node.name, &node.host].contains(&name)));
    if !unlisted.is_empty() {
        keys["apiServer"]["extraSANs"] = json!([draft.settings.api_server.extra_sans.clone(), unlisted].concat());
    }
    if keys != json!({}) {
        draft = drafter.draft(draft.config.extended(&keys, &drafter.records.own, &json!({}))?).await?;
    }
    draft.target.material.extend(files);
    for hosted in hosted {
        let (name, made) = (hosted.component, draft.target.pod(hosted.component)?);
        let image = StaticPod::images(&made).next().unwrap_or_default();
        if hosted.image().split('@').next() != Some(image) {
            return Err(refuse(format!(
                "{name} runs {} and kubeadm would run {image}; change that first",
                hosted.image()
            )));
        }
        let departures = hosted.departures(&made);
        if !departures.is_empty() {
            events::warn(format!("as a static pod, {name} runs {}", departures.join(", ")));
        }
    }
    Ok(draft)
}

/// All that the new pods need and the host lacks. What etcd and the kubelet read is left for `upgrade`.
fn files(host: &Host, draft: &Draft) -> Result<FileSet> {
    let others =
        [paths::MANIFESTS, paths::KUBELET_DIR, paths::KUBELET_CONF, paths::SYSCTLS, "/etc/kubernetes/pki/etcd"];
    let config = (Path::new(paths::CONFIG).to_owned(), File::private(draft.config.text()));
    let mut files = FileSet::new();
    for (path, file) in draft.target.material.iter().chain(&draft.target.files).chain([(&config.0, &config.1)]) {
        if !others.iter().any(|other| path.starts_with(other)) && host.read(path)?.as_ref() != Some(file) {
            files.insert(path.clone(), file.clone());
        }
    }
    Ok(files)
}

/// A manifest is on disk before the pod that it replaces is ended, so the kubelet finishes a swap also without the
/// agent or an API server.
fn plan(
    new_ca: Option<Value>,
    files: FileSet,
    swaps: &[(&'static str, String)],
    checkpointer: Option<String>,
) -> Plan<Step> {
    let mut plan = Plan::new("adopt")
        .then([Step::Shared(Shared::PullImages)])
        .then(new_ca.map(Step::ShareCa))
        .then((!files.is_empty()).then_some(Step::WriteFiles(files)))
        .then([Step::Shared(Shared::LocalSnapshot)]);
    for (component, set) in swaps {
        let checkpointer = checkpointer.clone().filter(|_| *component == API_SERVER);
        plan = plan
            .then([Step::Place(component)])
            // It would bring the old API server back as soon as that has ended.
            .then(checkpointer.clone().map(Step::Withdraw))
            .then((*component == API_SERVER).then_some(Step::DropCheckpoints(checkpointer.clone())))
            .then([Step::Withdraw(set.clone())])
            .then([Step::Await(component, set.clone())])
            .then((*component == API_SERVER).then_some(Step::Shared(Shared::Publish)))
            .then([Step::Retire { component, set: set.clone(), checkpointer }]);
    }
    plan
}
