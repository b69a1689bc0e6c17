//! Whether this host's container runtime, kubelet and static pods run.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use jiff::Timestamp;

use super::facts::{Component, Health};
use crate::{
    base::{clock, within},
    cluster,
    config::{Role, paths},
    fleet::Session,
    host::{Runtime, services::KUBELET},
    kubeadm::static_pod::{API_SERVER, CORE, StaticPod},
    node::{running::pod_name, state::HostState},
};

pub const RUNTIME: &str = "container runtime";
pub const REQUEST: Duration = Duration::from_millis(1500);

impl Component {
    pub fn new(name: &str, health: Health) -> Self {
        Self { name: name.into(), health, ..Self::default() }
    }

    /// A program in a crash loop passes its probe for a moment after each start.
    pub fn with_history(mut self, restarts: u32, follows_crash: bool, started: Timestamp) -> Self {
        let is_younger = |seconds| follows_crash && clock::now() < started + Duration::from_secs(seconds);
        (self.restarts, self.has_just_crashed) = (Some(restarts), is_younger(600));
        if restarts >= 3 && is_younger(20) && self.health == Health::Healthy {
            self.health = Health::Unhealthy("it keeps exiting".into());
        }
        self
    }
}

pub async fn observe(session: &Session, whole: bool) -> Vec<Component> {
    let host = session.host();
    let runtime = if whole { Some(within(REQUEST, session.runtime()).await) } else { None };
    let mut names: Vec<_> = host.list(paths::MANIFESTS).iter().flatten().filter_map(|path| pod_name(path)).collect();
    names.extend(CORE.map(String::from).into_iter().filter(|_| session.settings.node.role == Role::ControlPlane));
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    names.dedup();
    let answering = runtime.as_ref().and_then(|runtime| runtime.as_ref().ok());
    let (kubelet, pods) = tokio::join!(
        within(REQUEST, async { host.services()?.is_running(KUBELET).await }),
        join_all(names.iter().map(|name| pod(session, answering, name))),
    );
    let kubelet = match kubelet {
        Ok(true) => Health::Healthy,
        Ok(false) => Health::Unhealthy("its service is not running".into()),
        Err(_) => Health::Unknown,
    };
    let services =
        [Component::new(RUNTIME, runtime.map(Health::of).unwrap_or_default()), Component::new(KUBELET, kubelet)];
    services.into_iter().chain(pods).collect()
}

/// Of the static pods that the agent has put on this host.
pub async fn failing_pods(session: &Session) -> Vec<String> {
    let written = HostState::load(session.host()).unwrap_or_default().files;
    let is_own = |name: &String| {
        CORE.contains(&name.as_str()) || written.contains_key(paths::manifest(name).as_ref() as &std::path::Path)
    };
    let failing = observe(session, true).await.into_iter().filter(|it| it.health.is_healthy() == Some(false));
    failing.map(|component| component.name).filter(is_own).collect()
}

async fn pod(session: &Session, runtime: Option<&Runtime>, name: &str) -> Component {
    let mut seen = None;
    let look = async {
        let pod = StaticPod::on_host(session.host(), name)?.context("it has no manifest")?;
        if let Some(runtime) = runtime.filter(|_| pod.0["metadata"]["namespace"] == "kube-system")
            && let Ok(container) = within(REQUEST, runtime.container(pod.name())).await
        {
            let container = seen.insert(container.context("it has no container")?);
            ensure!(container.running, "its container is not running");
        }
        match (name, pod.probe()) {
            // A hardened one answers no anonymous probe.
            (API_SERVER, _) => within(REQUEST, async { session.api().await?.ready().await }).await?,
            (_, Some((origin, path))) => drop(within(REQUEST, cluster::probe(&origin, &path)).await?),
            (_, None) if seen.is_none() => return Result::<_>::Ok(Health::Unknown),
            (_, None) => {}
        }
        Ok(Health::Healthy)
    };
    let component = Component::new(name, look.await.unwrap_or_else(|error| Health::Unhealthy(format!("{error:#}"))));
    match seen {
        Some(container) => component.with_history(container.restarts, container.follows_crash, container.created),
        None => component,
    }
}
