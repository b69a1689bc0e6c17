//! The pods that carry the cluster's network, and the others that can be probed.

use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Duty {
    KubeProxy,
    Dns,
    /// Of a DaemonSet that installs a CNI plugin or its config.
    NetworkPlugin,
    #[default]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Ready,
    /// It may still become ready.
    Unready(String),
    /// It keeps crashing, or cannot start.
    Failing(String),
    Ending,
}

#[derive(Clone, Debug, Default)]
pub struct PodFacts {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub node: Option<String>,
    pub duty: Duty,
    pub state: State,
    /// When it last began to start or to end.
    pub since: Option<Timestamp>,
    /// None for one on its host's network.
    pub addresses: Vec<IpAddr>,
}

impl std::fmt::Display for PodFacts {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

fn duty(pod: &Pod) -> Duty {
    let app = pod.metadata.labels.as_ref().and_then(|labels| labels.get("k8s-app")).map(String::as_str);
    let is_of_daemon_set = pod.metadata.owner_references.iter().flatten().any(|owner| owner.kind == "DaemonSet");
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let mut folders = volumes.filter_map(|volume| Some(&volume.host_path.as_ref()?.path));
    match (pod.metadata.namespace.as_deref(), app) {
        (Some("kube-system"), Some("kube-proxy")) => Duty::KubeProxy,
        (Some("kube-system"), Some("kube-dns")) => Duty::Dns,
        _ if is_of_daemon_set && folders.any(|it| it.starts_with("/etc/cni") || it.starts_with("/opt/cni")) => {
            Duty::NetworkPlugin
        }
        _ => Duty::Other,
    }
}

fn failure(container: &ContainerStatus) -> Option<String> {
    let state = container.state.as_ref()?;
    let waits = state.waiting.as_ref().and_then(|waiting| waiting.reason.clone());
    let has_crashed_again =
        container.restart_count >= 2 && state.terminated.as_ref().is_some_and(|it| it.exit_code == 1);
    waits
        .filter(|reason| reason.contains("Err") || reason.ends_with("BackOff") || reason == "InvalidImageName")
        .or(has_crashed_again.then(|| "it keeps exiting".into()))
}

impl From<Pod> for PodFacts {
    fn from(pod: Pod) -> Self {
        let duty = duty(&pod);
        let (metadata, spec, status) = (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let containers =
            Vec::from_iter(status.init_container_statuses.iter().chain(&status.container_statuses).flatten());
        let ready = status.conditions.iter().flatten().find(|condition| condition.type_ == "Ready");
        let phase = status.phase.as_deref().unwrap_or("Pending");
        let state = match containers.iter().find_map(|container| failure(container)) {
            _ if metadata.deletion_timestamp.is_some() || matches!(phase, "Succeeded" | "Failed") => State::Ending,
            Some(reason) => State::Failing(reason),
            None if ready.is_some_and(|it| it.status == "True") => State::Ready,
            None if phase == "Running" => State::Unready("it runs, and is not ready".into()),
            None => State::Unready(format!("it is {phase}")),
        };
        let starts = containers.iter().filter_map(|it| it.state.as_ref()?.running.as_ref()?.started_at.as_ref());
        let addresses = status.pod_ips.iter().flatten().filter(|_| spec.host_network != Some(true));
        Self {
            since: starts.chain(&metadata.creation_timestamp).chain(&metadata.deletion_timestamp).map(|it| it.0).max(),
            addresses: addresses.filter_map(|it| it.ip.parse().ok()).collect(),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            node: spec.node_name,
            duty,
            state,
        }
    }
}
