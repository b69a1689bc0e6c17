//! The container runtime, through the CRI: the only witness of what really runs on the host.

mod images;
mod lost;
pub mod settings;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use k8s_cri::v1::{
    self as cri, image_service_client::ImageServiceClient, runtime_service_client::RuntimeServiceClient,
};
use tokio::time::Instant;
use tonic::transport::{Channel, Endpoint};

use super::{Host, process::tail};
use crate::base::{events, simulated};

const POD_NAME: &str = "io.kubernetes.pod.name";
const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
const POD_UID: &str = "io.kubernetes.pod.uid";
const GRACE_PERIOD: &str = "io.kubernetes.pod.terminationGracePeriod";
const SETTLE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Runtime {
    channel: Channel,
    host: Host,
    node: String,
}

/// The newest container of a static pod.
#[derive(Clone, Debug)]
pub struct Container {
    pub id: String,
    pub running: bool,
    pub exited: bool,
    pub image: String,
    pub created: Timestamp,
    pub restarts: u32,
    /// The container before it failed within its first minute.
    pub follows_crash: bool,
}

fn failed(status: tonic::Status) -> anyhow::Error {
    anyhow!("the container runtime said: {}", status.message())
}

/// The kubelet may have removed the thing already.
fn unless_gone<T>(result: Result<T, tonic::Status>) -> Result<()> {
    match result {
        Err(status) if status.code() != tonic::Code::NotFound => Err(failed(status)),
        _ => Ok(()),
    }
}

/// A runtime may refuse a change while it is busy with the same pod: a container has just exited, or the kubelet began
/// something before it stopped.
async fn once_settled(change: impl AsyncFn() -> Result<()>) -> Result<()> {
    let mut first_failure = None;
    loop {
        match change().await {
            Err(_) if first_failure.get_or_insert_with(Instant::now).elapsed() < SETTLE => {
                tokio::time::sleep(Duration::from_millis(200)).await
            }
            result => return result,
        }
    }
}

impl Host {
    pub async fn runtime(&self, socket: &Path, node: &str) -> Result<Runtime> {
        simulated!(runtime(self, node));
        let endpoint = Endpoint::from_shared(format!("unix://{}", self.locate(socket)?.display()))?;
        let channel =
            endpoint.connect_timeout(Duration::from_secs(5)).timeout(Duration::from_secs(900)).connect().await;
        let channel = channel
            .map_err(|error| anyhow::anyhow!("{}", anyhow::Error::from(error).root_cause()))
            .with_context(|| {
                format!(
                    "no container runtime answers at {}; start it, or set criSocket in the config",
                    socket.display()
                )
            })?;
        Ok(Runtime { channel, host: self.clone(), node: node.to_owned() })
    }
}

impl Runtime {
    /// One that connects to nothing, for the simulator.
    #[cfg(test)]
    pub fn detached(host: &Host, node: &str) -> Self {
        Self {
            channel: Endpoint::from_static("http://runtime.invalid").connect_lazy(),
            host: host.clone(),
            node: node.into(),
        }
    }

    fn client(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone())
    }

    fn labels(&self, pod: &str) -> std::collections::HashMap<String, String> {
        [(POD_NAME.into(), format!("{pod}-{}", self.node))].into()
    }

    async fn containers(&self, pod: &str) -> Result<Vec<cri::Container>> {
        let filter = Some(cri::ContainerFilter { label_selector: self.labels(pod), ..Default::default() });
        let list = self.client().list_containers(cri::ListContainersRequest { filter }).await.map_err(failed)?;
        Ok(list.into_inner().containers)
    }

    async fn status(&self, id: &str) -> Result<cri::ContainerStatus> {
        let request = cri::ContainerStatusRequest { container_id: id.into(), verbose: false };
        Ok(self.client().container_status(request).await.map_err(failed)?.into_inner().status.unwrap_or_default())
    }

    pub async fn container(&self, pod: &str) -> Result<Option<Container>> {
        simulated!(container(pod).await);
        let mut containers = self.containers(pod).await?;
        containers.sort_by_key(|container| container.created_at);
        let Some(container) = containers.pop() else { return Ok(None) };
        let name = |container: &cri::Container| container.metadata.clone().map(|metadata| metadata.name);
        let mut follows_crash = false;
        // The kubelet may remove the earlier one at any moment.
        if let Some(earlier) = containers.iter().rfind(|earlier| name(earlier) == name(&container))
            && let Ok(earlier) = self.status(&earlier.id).await
        {
            follows_crash = earlier.exit_code != 0 && earlier.finished_at - earlier.created_at < 60_000_000_000;
        }
        Ok(Some(Container {
            running: container.state() == cri::ContainerState::ContainerRunning,
            exited: container.state() == cri::ContainerState::ContainerExited,
            image: container.image.map(|image| image.user_specified_image).unwrap_or_default(),
            created: Timestamp::from_nanosecond(container.created_at.into())?,
            restarts: container.metadata.map_or(0, |metadata| metadata.attempt),
            follows_crash,
            id: container.id,
        }))
    }

    /// The program of a static pod of `kube-system` that runs, by a path at which it can be run once more.
    pub async fn program(&self, pod: &str) -> Result<Option<PathBuf>> {
        // Anybody may have a pod of that name in a namespace of their own.
        let is_it = |it: &cri::Container| {
            it.state() == cri::ContainerState::ContainerRunning
                && it.labels.get(POD_NAMESPACE).is_some_and(|namespace| namespace == "kube-system")
                && it.metadata.as_ref().is_some_and(|metadata| metadata.name == pod)
        };
        let Some(container) = self.containers(pod).await?.into_iter().find(is_it) else { return Ok(None) };
        let request = cri::ContainerStatusRequest { container_id: container.id, verbose: true };
        let info = self.client().container_status(request).await.map_err(failed)?.into_inner().info;
        let info: serde_json::Value = serde_json::from_str(info.get("info").map_or("{}", String::as_str))?;
        let process = self.host.root().join(format!("proc/{}", info["pid"]));
        Ok((std::fs::read_to_string(process.join("comm"))?.trim() == pod).then(|| process.join("exe")))
    }

    /// That of a running pod, by the pod's UID.
    pub async fn network_namespace(&self, uid: &str) -> Result<std::fs::File> {
        let state = Some(cri::PodSandboxStateValue { state: cri::PodSandboxState::SandboxReady.into() });
        let label_selector = [(POD_UID.into(), uid.into())].into();
        let filter = Some(cri::PodSandboxFilter { label_selector, state, ..Default::default() });
        let list = self.client().list_pod_sandbox(cri::ListPodSandboxRequest { filter }).await.map_err(failed)?;
        let pod_sandbox_id = list.into_inner().items.pop().context("the pod does not run")?.id;
        let request = cri::PodSandboxStatusRequest { pod_sandbox_id, verbose: true };
        let info = self.client().pod_sandbox_status(request).await.map_err(failed)?.into_inner().info;
        let info: serde_json::Value = serde_json::from_str(info.get("info").map_or("{}", String::as_str))?;
        let mut namespaces = info["runtimeSpec"]["linux"]["namespaces"].as_array().into_iter().flatten();
        let path = namespaces.find(|it| it["type"] == "network").and_then(|it| it["path"].as_str());
        Ok(std::fs::File::open(self.host.locate(path.context("the runtime does not name the pod's network")?)?)?)
    }

    /// The last log lines of a static pod's newest container that has any.
    pub async fn log(&self, pod: &str, lines: usize) -> Result<String> {
        simulated!(container_log(pod));
        let mut containers = self.containers(pod).await?;
        containers.sort_by_key(|container| -container.created_at);
        for container in containers {
            let Ok(log) = self.host.read_end(self.status(&container.id).await?.log_path) else { continue };
            // A CRI log line is `TIME STREAM TAG TEXT`.
            let text = tail(&log, lines);
            let text: Vec<_> = text.lines().filter_map(|line| line.splitn(4, ' ').nth(3)).collect();
            if !text.is_empty() {
                return Ok(text.join("\n"));
            }
        }
        Ok(String::new())
    }

    /// Ends a static pod's containers, by SIGTERM and after `grace` by SIGKILL.
    pub async fn stop(&self, pod: &str, grace: Duration) -> Result<()> {
        simulated!(stop_pod(pod).await);
        for container in self.containers(pod).await? {
            self.stop_container(&container.id, grace.as_secs() as i64).await?;
        }
        Ok(())
    }

    async fn stop_container(&self, id: &str, timeout: i64) -> Result<()> {
        let request = cri::StopContainerRequest { container_id: id.into(), timeout };
        once_settled(async || unless_gone(self.client().stop_container(request.clone()).await)).await
    }

    /// Removes a stopped static pod, so that the kubelet starts it afresh, with no back-off.
    pub async fn remove(&self, pod: &str) -> Result<()> {
        simulated!(remove_pod(pod).await);
        self.remove_sandboxes(self.labels(pod), |_| true).await
    }

    /// Ends every pod, each within its own grace period, but for the one that the agent runs in.
    pub async fn remove_all(&self) -> Result<()> {
        simulated!(remove_all_pods().await);
        let own_pod = self.own_pod().await?;
        let list = self.client().list_containers(cri::ListContainersRequest::default()).await.map_err(failed)?;
        let others = list.into_inner().containers.into_iter().filter(|c| c.labels.get(POD_NAME) != own_pod.as_ref());
        let stop = async |container: cri::Container| {
            let timeout =
                container.annotations.get(GRACE_PERIOD).and_then(|seconds| seconds.parse().ok()).unwrap_or(30).min(600);
            self.stop_container(&container.id, timeout).await
        };
        futures::future::try_join_all(others.map(stop)).await?;
        self.remove_sandboxes(Default::default(), |name| Some(name) != own_pod.as_deref()).await
    }

    async fn remove_sandboxes(
        &self,
        label_selector: std::collections::HashMap<String, String>,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let filter = Some(cri::PodSandboxFilter { label_selector, ..Default::default() });
        let list = self.client().list_pod_sandbox(cri::ListPodSandboxRequest { filter }).await.map_err(failed)?;
        for sandbox in list.into_inner().items {
            if wanted(&sandbox.metadata.unwrap_or_default().name) {
                self.remove_sandbox(&sandbox.id).await?;
            }
        }
        Ok(())
    }

    async fn remove_sandbox(&self, id: &str) -> Result<()> {
        let remove = async || {
            let stop = cri::StopPodSandboxRequest { pod_sandbox_id: id.into() };
            unless_gone(self.client().stop_pod_sandbox(stop).await)?;
            let remove = cri::RemovePodSandboxRequest { pod_sandbox_id: id.into() };
            match unless_gone(self.client().remove_pod_sandbox(remove).await) {
                Err(refusal) if self.has_only_unstarted_task(&refusal) => {
                    events::note("containerd keeps a container that never started, until containerd restarts");
                    Ok(())
                }
                removed => removed,
            }
        };
        once_settled(remove).await
    }

    /// Starts an empty pod on the host's network, and removes it. That takes the runtime, its shim and runc.
    pub async fn try_sandbox(&self) -> Result<()> {
        let (name, node) =
            (format!("agent-probe-{}", Timestamp::now().as_millisecond()), cri::NamespaceMode::Node.into());
        let namespace_options = Some(cri::NamespaceOption { network: node, ..Default::default() });
        let security_context = Some(cri::LinuxSandboxSecurityContext { namespace_options, ..Default::default() });
        let config = cri::PodSandboxConfig {
            metadata: Some(cri::PodSandboxMetadata {
                uid: name.clone(),
                name,
                namespace: "kube-system".into(),
                attempt: 0,
            }),
            linux: Some(cri::LinuxPodSandboxConfig {
                cgroup_parent: "system.slice".into(),
                security_context,
                ..Default::default()
            }),
            ..Default::default()
        };
        let request = cri::RunPodSandboxRequest { config: Some(config), ..Default::default() };
        let id = self.client().run_pod_sandbox(request).await.map_err(failed)?.into_inner().pod_sandbox_id;
        self.remove_sandbox(&id).await
    }

    /// The name of the pod that this process runs in, if any: the source of its /etc/hosts names the pod's UID.
    pub async fn own_pod(&self) -> Result<Option<String>> {
        simulated!(own_pod());
        if self.host.is_own_root() {
            return Ok(None);
        }
        let mounts = std::fs::read_to_string("/proc/self/mountinfo")?;
        let hosts_file = mounts.lines().find(|line| line.split(' ').nth(4) == Some("/etc/hosts")).unwrap_or_default();
        let list = self.client().list_pod_sandbox(cri::ListPodSandboxRequest::default()).await.map_err(failed)?;
        let mut pods = list.into_inner().items.into_iter().filter_map(|sandbox| sandbox.metadata);
        Ok(pods.find(|pod| hosts_file.contains(&pod.uid)).map(|pod| pod.name))
    }

    /// Whether it has the call `RuntimeConfig`, by which it tells the kubelet its cgroup driver.
    pub async fn tells_its_config(&self) -> Result<bool> {
        simulated!(tells_its_config());
        match self.client().runtime_config(cri::RuntimeConfigRequest::default()).await {
            Err(status) if status.code() == tonic::Code::Unimplemented => Ok(false),
            answer => answer.map(|_| true).map_err(failed),
        }
    }

    pub async fn has_image(&self, image: &str) -> Result<bool> {
        simulated!(has_image(image));
        let request = cri::ImageStatusRequest { image: Some(spec(image)), verbose: false };
        let status = ImageServiceClient::new(self.channel.clone()).image_status(request).await.map_err(failed)?;
        Ok(status.into_inner().image.is_some())
    }

    pub async fn pull(&self, image: &str) -> Result<()> {
        simulated!(pull(image));
        let request = cri::PullImageRequest { image: Some(spec(image)), ..Default::default() };
        let pulled = ImageServiceClient::new(self.channel.clone()).pull_image(request).await;
        pulled.map(drop).map_err(failed).with_context(|| format!("cannot pull {image}"))
    }
}

fn spec(image: &str) -> cri::ImageSpec {
    cri::ImageSpec { image: image.into(), ..Default::default() }
}
