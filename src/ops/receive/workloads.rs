//! The end of `apply`: a pod starts on each node that has changed, and workloads are checked with those pods in place.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use serde_json::{Value, json};

use crate::{
    base::{Hopeless, events, retry, wait_for},
    cluster::{Api, escape, is_blocked, nodes::NODES},
    driver::Report,
    fleet::Session,
    health::Workloads,
    node::Agent,
    supply,
};

const PODS: &str = "/api/v1/namespaces/kube-system/pods";
const LABEL: &str = "controlplane-agent/probe";
const NODE_START: Duration = Duration::from_secs(300);
const POD_START: Duration = Duration::from_secs(120);
/// A pod that has crashed may come up at its next start.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn check_workloads(agent: &Agent, changed: &[String]) -> Result<Report> {
    let session = Session::on_control_plane(agent, "apply")?;
    let api = session.api().await?;
    let mut nodes = ready_among(&session, &api, changed).await?;
    if !nodes.is_empty() {
        // The probes come from a pod on this host, and another one there shows that it forwards.
        let own = ready_among(&session, &api, std::slice::from_ref(&session.settings.node.name)).await?;
        nodes.extend(own);
    }
    remove_probes(&api).await?;
    let checked = check(&session, &api, &nodes).await;
    let removed = remove_probes(&api).await;
    checked.and(removed).map(|()| Report::idle("check-workloads", ""))
}

/// Only the agent's own pod network is sure to make them Ready.
async fn ready_among(session: &Session, api: &Api, names: &[String]) -> Result<Vec<String>> {
    let (ready, late): (Vec<_>, Vec<_>) = wait_for("the Nodes to be Ready", NODE_START, async || {
        let nodes = api.nodes().await?;
        let is_ready = |name: &String| nodes.iter().any(|it| it.name == *name && it.ready);
        let (ready, late): (Vec<_>, Vec<_>) = names.iter().cloned().partition(is_ready);
        ensure!(late.is_empty() || !session.settings.routes_pods, "not yet {}", late.join(", "));
        Ok((ready, late))
    })
    .await?;
    if !late.is_empty() {
        events::warn(format!(
            "no pod was tried on {}. A Node becomes Ready when it has a pod network; `podNetwork: routed` in the config is one",
            late.join(", ")
        ));
    }
    Ok(ready)
}

async fn check(session: &Session, api: &Api, nodes: &[String]) -> Result<()> {
    let started = stream::iter(nodes).map(|node| start_probe(session, api, node)).buffer_unordered(32);
    match started.try_collect::<()>().await {
        Err(error) if is_blocked(&error) => events::warn(format!("no new pod was tried: {error:#}")),
        started => started?,
    }
    let mut first_fault = None;
    let works = async || {
        let Workloads { faults, starting, unchecked } = Workloads::look(session, &api.nodes().await?).await;
        if let Some(fault) = faults.first() {
            let text = format!("{}; {}", fault.problem, fault.remedy);
            ensure!(first_fault.get_or_insert_with(tokio::time::Instant::now).elapsed() < PATIENCE, Hopeless(text));
            bail!(text);
        }
        first_fault = None;
        starting.into_iter().next().map_or(Ok(unchecked), |what| Err(anyhow::Error::msg(what)))
    };
    wait_for("workloads to work", NODE_START, works)
        .await?
        .iter()
        .for_each(|it| events::warn(format!("not checked: {it}")));
    Ok(())
}

/// Every node has the image of its sandboxes.
async fn pause_image(session: &Session, api: &Api, node: &str) -> Result<String> {
    let node: Node = api.get(&format!("{NODES}/{node}")).await?.context("the Node has gone")?;
    let mut names =
        node.status.and_then(|status| status.images).into_iter().flatten().flat_map(|it| it.names).flatten();
    Ok(names.find(|name| name.contains("/pause:")).unwrap_or_else(|| supply::pause_image(&session.settings)))
}

fn probe_pod(node: &str, image: &str) -> Value {
    let unprivileged = json!({
        "runAsUser": 65535, "runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"generateName": "agent-probe-", "labels": {LABEL: "true"}},
        "spec": {
            "nodeName": node, "tolerations": [{"operator": "Exists"}], "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 0,
            // So that the kubelet ends one that a killed run has left.
            "activeDeadlineSeconds": (POD_START + NODE_START).as_secs(),
            "containers": [{"name": "probe", "image": image, "imagePullPolicy": "IfNotPresent", "securityContext": unprivileged}],
        },
    })
}

async fn start_probe(session: &Session, api: &Api, node: &str) -> Result<()> {
    let pod = probe_pod(node, &pause_image(session, api, node).await?);
    let create = async || match api.create(PODS, &pod).await {
        Err(error) if is_blocked(&error) => Ok(Err(error)),
        created => created.map(Ok),
    };
    let created = retry("the API server to accept a pod", create).await??;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();
    let runs = async || {
        let pod: Pod = api.get(&format!("{PODS}/{name}")).await?.context(Hopeless("it has been deleted".into()))?;
        let status = pod.status.unwrap_or_default();
        // A node that is full runs its other pods.
        let is_full = status.reason.is_some_and(|reason| reason.starts_with("OutOf"));
        ensure!(is_full || status.phase.as_deref() == Some("Running"), last_warning(api, name).await);
        Ok(())
    };
    wait_for(&format!("a pod to start on {node}"), POD_START, runs).await
}

async fn last_warning(api: &Api, pod: &str) -> String {
    let selector = escape(&format!("involvedObject.name={pod},type=Warning"));
    let events = api.list::<Event>(&format!("/api/v1/namespaces/kube-system/events?fieldSelector={selector}")).await;
    events.ok().and_then(|mut events| events.pop()?.message).unwrap_or("it is starting".into())
}

async fn remove_probes(api: &Api) -> Result<()> {
    retry("the API server to delete the probes", async || {
        api.delete(&format!("{PODS}?labelSelector={}", escape(LABEL))).await
    })
    .await
}
