//! The other members' hosts: what each says of itself, or else what can be seen of it from outside.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

use super::{
    components::REQUEST,
    facts::{Component, Health, HostReport, Peer},
};
use crate::{
    base::{clock, within},
    config::Endpoint,
    etcd::Member,
    fleet::{
        Session,
        peers::{KNOCK, REPORT},
    },
    host::{
        network::{self, Port},
        services::KUBELET,
    },
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER},
    pki::KUBELET_PORT,
};

pub async fn observe(session: &Session, member: &Member) -> Peer {
    let host = member.hosts().into_iter().next().unwrap_or_default();
    let listed = session.settings.nodes.iter().find(|node| node.etcd_name == member.name);
    let name = listed.map_or(member.label(), |node| &node.name).to_owned();
    let report = session.ask_peer::<HostReport>(&host, REPORT);
    let (report, mut components) = tokio::join!(report, from_outside(session, member, &host, &name));
    let mut clock_skew = Default::default();
    if let Ok(report) = &report {
        (components, clock_skew) = (report.components.clone(), report.time.duration_since(clock::now()));
    }
    Peer { name, report: report.map_err(|error| format!("{error:#}")), components, clock_skew }
}

/// A silent member is a fault by itself, and all else on its host follows from that.
async fn from_outside(session: &Session, member: &Member, host: &str, node: &str) -> Vec<Component> {
    if !member.is_serving() {
        return Vec::new();
    }
    let (kubelet_port, limit) = (Endpoint::new(host, KUBELET_PORT), REQUEST + KNOCK);
    let (kubelet, api_server, controller_manager, scheduler) = tokio::join!(
        network::probe(&kubelet_port, KNOCK),
        within(limit, session.api_of([member].into_iter())),
        within(limit, mirror(session, CONTROLLER_MANAGER, node)),
        within(limit, mirror(session, SCHEDULER, node)),
    );
    let kubelet = match kubelet {
        Port::Open => Health::Healthy,
        Port::Closed => Health::Unhealthy(format!("nothing listens at {kubelet_port}")),
        Port::Silent => Health::Unknown,
    };
    let or_unknown = |name, seen: Result<Component>| seen.unwrap_or(Component::new(name, Health::Unknown));
    vec![
        Component::new(KUBELET, kubelet),
        Component::new(API_SERVER, Health::of(api_server)),
        or_unknown(CONTROLLER_MANAGER, controller_manager),
        or_unknown(SCHEDULER, scheduler),
    ]
}

/// As its kubelet last reported it, which may be some seconds ago.
async fn mirror(session: &Session, name: &str, node: &str) -> Result<Component> {
    let api = session.api().await?;
    let pod: Option<Pod> = api.get(&format!("/api/v1/namespaces/kube-system/pods/{name}-{node}")).await?;
    let Some(pod) = pod else {
        api.node(node).await?.context("the member has no Node of its name")?;
        return Ok(Component::new(name, Health::Unhealthy("it has no pod".into())));
    };
    let status = pod.status.and_then(|status| status.container_statuses?.into_iter().next());
    Ok(of_status(name, status.context("it has no status yet")?))
}

fn of_status(name: &str, ContainerStatus { state, last_state, restart_count, .. }: ContainerStatus) -> Component {
    let (state, earlier) = (state.unwrap_or_default(), last_state.and_then(|state| state.terminated));
    let started = state.running.and_then(|running| running.started_at).map(|time| time.0);
    let health = match (started, state.waiting.and_then(|waiting| waiting.reason)) {
        (Some(_), _) => Health::Healthy,
        (_, Some(reason)) if reason == "ContainerCreating" => Health::Unknown,
        (_, reason) => {
            Health::Unhealthy(format!("its container is not running ({})", reason.unwrap_or("exited".into())))
        }
    };
    let follows_crash = earlier.is_some_and(|it| {
        let lifetime = it.started_at.zip(it.finished_at).map(|(start, end)| end.0.duration_since(start.0).as_secs());
        it.exit_code != 0 && lifetime < Some(60)
    });
    Component::new(name, health).with_history(restart_count.unsigned_abs(), follows_crash, started.unwrap_or_default())
}
