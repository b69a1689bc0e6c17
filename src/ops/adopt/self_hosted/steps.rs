//! The steps of a conversion, and their work.

use std::{fmt, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    daemon_sets::{self, has_static_pod, node_of, pods_of, system_pods},
    keys,
};
use crate::{
    cluster::{self, Api},
    config::paths,
    engine::{self, Performer, Recovery, events, wait_for},
    host::{
        FileSet,
        network::{self, Port},
        services::KUBELET,
    },
    kubeadm::static_pod::{API_SERVER, StaticPod},
    ops::{
        adopt::{aside, describe::name_of, observe::SYSTEM, set_aside_and_write},
        session::PROBE,
        steps::{Step as Shared, Work},
    },
};

const RETRY: Duration = Duration::from_secs(90);
const START: Duration = Duration::from_secs(300);
const CHECKPOINT_OF: &str = "checkpointer.alpha.coreos.com/checkpoint-of";
const CHECKPOINT_FOLDERS: [&str; 3] = ["inactive-manifests", "checkpoint-secrets", "checkpoint-configmaps"];

/// A `String` is a DaemonSet's name.
pub enum Step {
    Shared(Shared),
    ShareCa(Value),
    WriteFiles(FileSet),
    Place(&'static str),
    Unplace(&'static str),
    Withdraw(String),
    Readmit(String),
    DropCheckpoints(Option<String>),
    Await(&'static str, String),
    Retire { component: &'static str, set: String, checkpointer: Option<String> },
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Shared(step) => step.fmt(f),
            Self::ShareCa(_) => f.write_str("make a front-proxy CA for all hosts"),
            Self::WriteFiles(_) => f.write_str("write the keys and the config"),
            Self::Place(component) => write!(f, "write the manifest of {component}"),
            Self::Unplace(component) => write!(f, "remove the manifest of {component}"),
            Self::Withdraw(set) => write!(f, "take the DaemonSet {set} off this host"),
            Self::Readmit(set) => write!(f, "put the DaemonSet {set} back on this host"),
            Self::DropCheckpoints(_) => f.write_str("set the pod checkpoints aside"),
            Self::Await(component, _) => write!(f, "wait for the static pod {component}"),
            Self::Retire { set, .. } => write!(f, "delete the DaemonSet {set} if no host needs it"),
        }
    }
}

impl engine::Step for Step {
    fn name(&self) -> &'static str {
        match self {
            Self::Shared(step) => step.name(),
            Self::ShareCa(_) => "share-front-proxy-ca",
            Self::WriteFiles(_) => "write-files",
            Self::Place(_) => "write-manifest",
            Self::Unplace(_) => "remove-manifest",
            Self::Withdraw(_) => "withdraw-daemon-set",
            Self::Readmit(_) => "readmit-daemon-set",
            Self::DropCheckpoints(_) => "drop-checkpoints",
            Self::Await(..) => "await-static-pod",
            Self::Retire { .. } => "retire-daemon-set",
        }
    }

    fn recovery(&self) -> Recovery<Self> {
        match self {
            Self::Place(component) => Recovery::Undo(Self::Unplace(component)),
            Self::Withdraw(set) => Recovery::Undo(Self::Readmit(set.clone())),
            // From then on the static pod may be the only one that there is.
            Self::Await(..) => Recovery::NoReturn,
            _ => Recovery::Keep,
        }
    }
}

pub struct Conversion<'a> {
    pub work: Work<'a>,
}

impl Performer<Step> for Conversion<'_> {
    async fn perform(&self, step: &Step) -> Result<()> {
        let host = self.work.session.host();
        match step {
            Step::Shared(step) => self.work.perform(step).await,
            // Of two hosts at once, one fails here, before it has changed anything.
            Step::ShareCa(secret) => self.api().await?.create(&format!("{SYSTEM}/secrets"), secret).await.map(drop),
            Step::WriteFiles(files) => {
                // A new admin.conf is of that group.
                self.insist(async |api| api.bind_admins().await).await?;
                set_aside_and_write(host, files.clone())
            }
            Step::Place(component) if host.exists(paths::manifest(component))? => Ok(()),
            Step::Place(component) => {
                host.write(paths::manifest(component), &self.work.target()?.pod(component)?.to_file()?).map(drop)
            }
            Step::Unplace(component) => self.unplace(component).await,
            Step::Withdraw(set) => self.withdraw(set).await,
            Step::Readmit(set) => {
                self.insist(async |api| daemon_sets::exclude(api, set, self.node(), false).await).await
            }
            Step::DropCheckpoints(set) => {
                self.insist(async |api| self.drop_checkpoints(api, set.as_deref()).await).await
            }
            Step::Await(component, set) => self.await_static_pod(component, set).await,
            Step::Retire { component, set, checkpointer } => {
                self.insist(async |api| retire(api, component, set, checkpointer.as_deref()).await).await
            }
        }
    }
}

impl Conversion<'_> {
    fn node(&self) -> &str {
        &self.work.session.settings.node.name
    }

    async fn api(&self) -> Result<Api> {
        self.work.session.any_api().await
    }

    /// Through whichever API server is up at the moment.
    async fn insist(&self, change: impl AsyncFn(&Api) -> Result<()>) -> Result<()> {
        wait_for("the cluster", RETRY, async || change(&self.api().await?).await).await
    }

    async fn withdraw(&self, set: &str) -> Result<()> {
        self.work.session.confirm_lock().await?;
        self.insist(async |api| daemon_sets::exclude(api, set, self.node(), true).await).await
    }

    /// The controller would do this too, but it may be the very pod that is being replaced. Returns whether the
    /// DaemonSet still has a pod on this host.
    async fn end_pods(&self, api: &Api, set: &str) -> Result<bool> {
        let pods = system_pods(api).await?;
        let own: Vec<_> = pods_of(&pods, set).filter(|pod| node_of(pod) == self.node()).collect();
        for pod in own.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()) {
            api.delete(&format!("{SYSTEM}/pods/{}", name_of(pod))).await?;
        }
        Ok(!own.is_empty())
    }

    /// Only once the DaemonSet has a pod here again: without this manifest there may be nothing left to make one.
    async fn unplace(&self, component: &str) -> Result<()> {
        self.insist(async |api| {
            let pods = system_pods(api).await?;
            let mut old = [component.into(), format!("self-hosted-{component}")].into_iter();
            let is_back = |pod: &Value| node_of(pod) == self.node() && pod["metadata"]["deletionTimestamp"].is_null();
            ensure!(old.any(|set| pods_of(&pods, &set).any(is_back)), "the DaemonSet has no pod on this host");
            Ok(())
        })
        .await?;
        self.work.session.host().remove(paths::manifest(component))
    }

    /// The checkpointer keeps a checkpoint of itself, and may write new ones until both have ended.
    async fn drop_checkpoints(&self, api: &Api, set: Option<&str>) -> Result<()> {
        let host = self.work.session.host();
        if let Some(set) = set {
            ensure!(!self.end_pods(api, set).await?, "{set} is still running");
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
        ensure!(
            !pods.iter().any(|pod| node_of(pod) == self.node() && is_checkpoint(pod)),
            "a checkpoint is still running"
        );
        Ok(())
    }

    async fn await_static_pod(&self, component: &str, set: &str) -> Result<()> {
        let session = self.work.session;
        let (runtime, services) = (session.runtime().await?, session.host().services()?);
        let (origin, path) = self.work.target()?.pod(component)?.probe().context("its manifest has no probe")?;
        let port = origin.parse().map_err(anyhow::Error::msg)?;
        let mut restarted = false;
        let result = wait_for(component, START, async || {
            let old_pod_is_there = async { self.end_pods(&self.api().await?, set).await }.await;
            let running = runtime.container(component).await?.is_some_and(|container| container.running);
            // While the old pod had the port, the kubelet turned the new one down or came to back off from it.
            if !running && !restarted && network::probe(&port, PROBE).await == Port::Closed {
                restarted = true;
                services.restart(KUBELET).await?;
            }
            ensure!(running, "the static pod is not running");
            let api = self.api().await?;
            ensure!(!old_pod_is_there?, "the DaemonSet's pod is still there");
            if component == API_SERVER {
                session.api().await?.ready().await?
            } else {
                cluster::probe(&origin, &path).await?
            }
            ensure!(has_static_pod(&system_pods(&api).await?, component, self.node()), "its mirror pod is not ready");
            Ok(())
        });
        let Err(error) = result.await else { return Ok(()) };
        anyhow::bail!(
            "{error:#}\nThe last log lines of {component}:\n{}",
            runtime.log(component, 8).await.unwrap_or_default()
        )
    }
}

async fn retire(api: &Api, component: &str, name: &str, checkpointer: Option<&str>) -> Result<()> {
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
