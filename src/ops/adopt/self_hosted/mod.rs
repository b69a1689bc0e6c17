//! `adopt --self-hosted`: from a control plane of DaemonSets to static pods, one host and one component at a time.

mod daemon_sets;
mod hosted;
mod keys;
mod own_steps;

use std::{path::Path, time::Duration};

use anyhow::Result;
use serde_json::{Value, json};

use self::hosted::Hosted;
use super::{
    describe::name_of,
    draft::{Draft, Drafter},
    fit::SECTIONS,
    observe::{self, SYSTEM_APPS, cannot_adopt},
};
use crate::{
    base::{events, refuse_unless, wait_for},
    config::{Config, paths},
    driver::{Plan, Proposal, Report, Work, drive},
    fleet::{Session, refusals},
    host::{File, FileSet, Host},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER, StaticPod},
    node::{Admission, Agent, Command},
    pki, steps,
};

/// The API server goes last: until then, all can be taken back through it.
const COMPONENTS: [&str; 3] = [SCHEDULER, CONTROLLER_MANAGER, API_SERVER];
const CHECKPOINTER: &str = "pod-checkpointer";

/// It has no steps if the control plane is of static pods already.
pub async fn run(agent: &Agent) -> Result<Report> {
    drive(agent, Command::Other("adopt"), async |admission| propose(agent, admission == Admission::Resume).await).await
}

async fn propose(agent: &Agent, resuming: bool) -> Result<Proposal> {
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
                return Err(cannot_adopt(format!(
                    "{component} is neither a DaemonSet in kube-system nor a static pod here"
                )));
            }
        }
    }
    if hosted.is_empty() && !resuming {
        return Ok(Proposal::idle("adopt", ""));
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
    let cluster = session.held_cluster().await?;
    session.commit_to(&cluster);
    session.lock(&cluster, "adopt").await?;
    let cluster = session.held_cluster().await?;
    refuse_unless!(cluster.unhealthy_members().is_empty(), refusals::not_serving(&cluster.unhealthy_members()));

    let swaps = Vec::from_iter(hosted.iter().map(|hosted| (hosted.component, hosted.daemon_set.clone())));
    let checkpointer = hosted::daemon_set(&sets, CHECKPOINTER).map(|set| name_of(set).to_owned());
    let plan = plan(new_ca, files(host, &draft)?, &swaps, checkpointer);
    let question = format!(
        "Static pods will take the place of the control plane's DaemonSets on {own}, with its API server down for a \
         moment. This cannot be undone."
    );
    let change =
        Proposal::journalled(plan, Work::toward(session, draft.staging, draft.target)).asking(Some(question), None);
    Ok(change.concluding(async move |_, result| {
        let report = result?;
        let next = match api.list(&path).await.map(|sets| hosted::daemon_set(&sets, API_SERVER).is_some()) {
            Ok(false) => "The DaemonSets are gone. Their Secrets still hold the cluster's keys; delete them.".into(),
            _ => format!("Copy {} to the next control-plane host and run this there.", paths::CONFIG),
        };
        Ok(report.saying(format!("{own} runs its control plane as static pods.\n{next}"), ""))
    }))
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
    let mut unlisted = pki::unlisted_names(&draft.settings, drafter.credentials, pki::API_SERVER_CERT);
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
            return Err(cannot_adopt(format!(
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
fn plan(new_ca: Option<Value>, files: FileSet, swaps: &[(&'static str, String)], checkpointer: Option<String>) -> Plan {
    let mut plan = Plan::new("adopt")
        .then([steps::pull_images()])
        .then(new_ca.map(own_steps::share_ca))
        .then((!files.is_empty()).then(|| own_steps::write_files(files)))
        .then([steps::local_snapshot()]);
    for (component, set) in swaps {
        let checkpointer = checkpointer.clone().filter(|_| *component == API_SERVER);
        plan = plan
            .then([own_steps::place(component)])
            // It would bring the old API server back as soon as that has ended.
            .then(checkpointer.clone().map(own_steps::withdraw))
            .then((*component == API_SERVER).then(|| own_steps::drop_checkpoints(checkpointer.clone())))
            .then([own_steps::withdraw(set.clone())])
            .then([own_steps::await_static_pod(component, set.clone())])
            .then((*component == API_SERVER).then(steps::publish_first))
            .then([own_steps::retire(component, set.clone(), checkpointer)]);
    }
    plan
}
