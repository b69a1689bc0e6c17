//! What runs for long, under `agent serve`.

pub mod approver;
mod balancer;
pub mod fence;
mod follower;
mod pod_network;
mod status_port;
mod streamer;
mod support;
mod virtual_ip;

use std::convert::Infallible;

use anyhow::Result;
use futures::{
    FutureExt,
    future::{LocalBoxFuture, select_all},
};

use crate::{
    base::simulated,
    config::Role,
    fleet::{Diagnosis, Session},
    host::network,
    node::Agent,
    steps,
};

/// The streamer follows the config by itself. An upgrade that changes which of the others run restarts the service.
pub async fn serve(agent: &Agent) -> Result<Infallible> {
    let session = Diagnosis::find(agent)?.session;
    let gate = fence::Gate::default();
    let (settings, mut services) = (&session.settings, Vec::<LocalBoxFuture<Result<Infallible>>>::new());
    if settings.node.role == Role::ControlPlane {
        session.require_control_plane("serve")?;
        services.push(fence::serve(agent, &gate, acts_on_host(agent)).map(Ok).boxed_local());
        services.push(gate.run(|| streamer::serve(agent)).map(Ok).boxed_local());
        services.extend(steps::approves(settings).then(|| approver::watch(agent).boxed_local()));
        let status_port = |port| status_port::serve(agent, settings.node.address, port).map(Ok).boxed_local();
        services.extend(settings.status_port.map(status_port));
    }
    // A copy in a pod would compete with the host's own service.
    if agent.host.is_own_root() {
        services.push(follower::serve(agent).map(Ok).boxed_local());
        if let Some(address) = own_virtual_ip(&session) {
            services.push(gate.run(move || virtual_ip::serve(agent, address)).map(Ok).boxed_local());
        }
        services.extend(settings.balancer().map(|own| balancer::serve(agent, settings, own).map(Ok).boxed_local()));
        services.extend(settings.routes_pods.then(|| pod_network::serve(agent).map(Ok).boxed_local()));
    }
    anyhow::ensure!(!services.is_empty(), "on a worker this runs only as the host's own service");
    select_all(services).await.0
}

/// False for a copy of the service in a pod.
fn acts_on_host(agent: &Agent) -> bool {
    simulated!(is_hosts_own_service());
    agent.host.is_own_root()
}

fn own_virtual_ip(session: &Session) -> Option<std::net::IpAddr> {
    session
        .settings
        .virtual_ip
        .filter(|_| session.settings.node.role == Role::ControlPlane && session.host().is_own_root())
}

/// After a signal has ended [`serve`].
pub async fn end(agent: &Agent) -> Result<()> {
    let session = Session::open(agent)?;
    // A host that is fenced may still be the holder in its own cluster's record, and must not take the address again.
    let Some(address) = own_virtual_ip(&session).filter(|it| network::is_own_address(*it)) else { return Ok(()) };
    virtual_ip::hand_over(&session, address).await
}
