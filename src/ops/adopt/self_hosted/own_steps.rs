//! The steps of a conversion. A `set` is the name of a DaemonSet.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    daemon_sets::{self, has_static_pod, node_of, pods_of, system_pods},
    keys,
};
use crate::{
    base::{events, wait_for},
    cluster::Api,
    config::paths,
    driver::{Recovery, Step, Work},
    fleet::probes::PROBE,
    host::{
        FileSet,
        network::{self, Port},
        services::KUBELET,
    },
    kubeadm::static_pod::{API_SERVER, StaticPod},
    ops::adopt::{
        describe::name_of,
        files::{aside, set_aside_and_write},
        observe::SYSTEM,
    },
    steps,
};

const RETRY: Duration = Duration::from_secs(90);
const START: Duration = Duration::from_secs(300);
const CHECKPOINT_OF: &str = "checkpointer.alpha.coreos.com/checkpoint-of";
const CHECKPOINT_FOLDERS: [&str; 3] = ["inactive-manifests", "checkpoint-secrets", "checkpoint-configmaps"];

fn node(work: &Work) -> &str {
    &work.session.settings.node.name
}

/// Through whichever API server is up at the moment.
async fn insist(work: &Work, change: impl AsyncFn(&Api) -> Result<()>) -> Result<()> {
    wait_for("the cluster", RETRY, async || change(&work.session.any_api().await?).await).await
}

/// The controller would do this too, but it may be the very pod that is being replaced. Returns whether the
/// DaemonSet still has a pod on this host.
async fn end_pods(work: &Work, api: &Api, set: &str) -> Result<bool> {
    let pods = system_pods(api).await?;
    let own: Vec<_> = pods_of(&pods, set).filter(|pod| node_of(pod) == node(work)).collect();
    for pod in own.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()) {
        api.delete(&format!("{SYSTEM}/pods/{}", name_of(pod))).await?;
    }
    Ok(!own.is_empty())
}

/// Of two hosts at once, one fails here, before it has changed anything.
pub fn share_ca(secret: Value) -> Step {
    Step::new("share-front-proxy-ca", "make a front-proxy CA for all hosts", Recovery::Keep, async move |work| {
        work.session.any_api().await?.create(&format!("{SYSTEM}/secrets"), &secret).await.map(drop)
    })
}

pub fn write_files(files: FileSet) -> Step {
    Step::new("write-files", "write the keys and the config", Recovery::Keep, async move |work| {
        // A new admin.conf is of that group.
        insist(work, async |api| api.bind_admins().await).await?;
        set_aside_and_write(work.session.host(), files.clone())
    })
}

pub fn place(component: &'static str) -> Step {
    let undo = Recovery::Undo(unplace(component).into());
    Step::new("write-manifest", format!("write the manifest of {component}"), undo, async move |work| {
        let (host, path) = (work.session.host(), paths::manifest(component));
        if host.exists(&path)? {
            Ok(())
        } else {
            host.write(path, &work.target()?.pod(component)?.to_file()?).map(drop)
        }
    })
}

/// Only once the DaemonSet has a pod here again: without this manifest there may be nothing left to make one.
fn unplace(component: &'static str) -> Step {
    Step::new("remove-manifest", format!("remove the manifest of {component}"), Recovery::Keep, async move |work| {
        insist(work, async |api| {
            let pods = system_pods(api).await?;
            let mut old = [component.into(), format!("self-hosted-{component}")].into_iter();
            let is_back = |pod: &Value| node_of(pod) == node(work) && pod["metadata"]["deletionTimestamp"].is_null();
            ensure!(old.any(|set| pods_of(&pods, &set).any(is_back)), "the DaemonSet has no pod on this host");
            Ok(())
        })
        .await?;
        work.session.host().remove(paths::manifest(component))
    })
}

pub fn withdraw(set: String) -> Step {
    let undo = Recovery::Undo(readmit(set.clone()).into());
    Step::new("withdraw-daemon-set", format!("take the DaemonSet {set} off this host"), undo, async move |work| {
        work.session.confirm_lock().await?;
        insist(work, async |api| daemon_sets::exclude(api, &set, node(work), true).await).await
    })
}

fn readmit(set: String) -> Step {
    Step::new(
        "readmit-daemon-set",
        format!("put the DaemonSet {set} back on this host"),
        Recovery::Keep,
        async move |work| insist(work, async |api| daemon_sets::exclude(api, &set, node(work), false).await).await,
    )
}

pub fn drop_checkpoints(set: Option<String>) -> Step {
    Step::new("drop-checkpoints", "set the pod checkpoints aside", Recovery::Keep, async move |work| {
        insist(work, async |api| set_checkpoints_aside(work, api, set.as_deref()).await).await
    })
}

/// The checkpointer keeps a checkpoint of itself, and may write new ones until both have ended.
async fn set_checkpoints_aside(work: &Work, api: &Api, set: Option<&str>) -> Result<()> {
    let host = work.session.host();
    if let Some(set) = set {
        ensure!(!end_pods(work, api, set).await?, "{set} is still running");
    }
    let is_checkpoint = |pod: &Value| pod["metadata"]["annotations"].get(CHECKPOINT_OF).is_some();
    let mut found = CHECKPOINT_FOLDERS.map(|folder| Path::new(paths::KUBERNETES).join(folder)).to_vec();
    let manifests = host.read_tree(paths::MANIFESTS)?.into_iter();
    found.extend(
        manifests.filter(|(_, file)| StaticPod::parse(file).is_ok_and(|pod| is_checkpoint(&pod.0))).map(|it| it.0),
    );
    for path in found {
        if host.exists(&path)? {
            // Not a rename: /etc and /var may be two file systems.
            let dir = aside(host)?;
            for (path, file) in host.read_tree(&path)? {
                host.write(format!("{dir}{}", path.display()), &file)?;
            }
            host.remove(&path)?;
        }
    }
    let pods = system_pods(api).await?;
    ensure!(!pods.iter().any(|pod| node_of(pod) == node(work) && is_checkpoint(pod)), "a checkpoint is still running");
    Ok(())
}

/// From then on the static pod may be the only one that there is.
pub fn await_static_pod(component: &'static str, set: String) -> Step {
    Step::new(
        "await-static-pod",
        format!("wait for the static pod {component}"),
        Recovery::NoReturn,
        async move |work| {
            let session = &work.session;
            let (runtime, services) = (session.runtime().await?, session.host().services()?);
            let (origin, path) = work.target()?.pod(component)?.probe().context("its manifest has no probe")?;
            let port = origin.parse().map_err(anyhow::Error::msg)?;
            let mut restarted = false;
            let result = wait_for(component, START, async || {
                let old_pod_is_there = async { end_pods(work, &work.session.any_api().await?, &set).await }.await;
                let running = runtime.container(component).await?.is_some_and(|container| container.running);
                // While the old pod had the port, the kubelet turned the new one down or came to back off from it.
                if !running && !restarted && network::probe(&port, PROBE).await == Port::Closed {
                    restarted = true;
                    services.restart(KUBELET).await?;
                }
                ensure!(running, "the static pod is not running");
                let api = work.session.any_api().await?;
                ensure!(!old_pod_is_there?, "the DaemonSet's pod is still there");
                if component == API_SERVER {
                    session.api().await?.ready().await?
                } else {
                    drop(crate::cluster::probe(&origin, &path).await?)
                }
                ensure!(
                    has_static_pod(&system_pods(&api).await?, component, node(work)),
                    "its mirror pod is not ready"
                );
                Ok(())
            });
            steps::explain(session, Some(component), result.await).await
        },
    )
}

pub fn retire(component: &'static str, set: String, checkpointer: Option<String>) -> Step {
    Step::new(
        "retire-daemon-set",
        format!("delete the DaemonSet {set} if no host needs it"),
        Recovery::Keep,
        async move |work| {
            insist(work, async |api| delete_if_unused(api, component, &set, checkpointer.as_deref()).await).await
        },
    )
}

async fn delete_if_unused(api: &Api, component: &str, name: &str, checkpointer: Option<&str>) -> Result<()> {
    let Some(set) = api.get::<Value>(&daemon_sets::path(name)).await? else { return Ok(()) };
    let (nodes, pods) = (api.list("/api/v1/nodes").await?, system_pods(api).await?);
    let waiting = Vec::from_iter(daemon_sets::waiting_hosts(&set, component, &nodes, &pods));
    if !waiting.is_empty() {
        events::note(format!("the DaemonSet {name} stays for {}", waiting.join(", ")));
        return Ok(());
    }
    // These first: a rerun comes here only while the component's own DaemonSet exists.
    let with_it =
        checkpointer.map(daemon_sets::path).into_iter().chain((component == API_SERVER).then(keys::shared_secret));
    for path in with_it.chain([daemon_sets::path(name)]) {
        api.delete(&path).await?;
    }
    Ok(())
}
