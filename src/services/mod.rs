//! What runs for long, under `agent serve`.

mod api_servers;
pub mod approver;
mod balancer;
pub mod fence;
mod follower;
mod heartbeat;
mod notifier;
mod pod_network;
mod reboots;
pub mod repairer;
mod status_port;
mod streamer;
mod support;
pub mod virtual_ip;

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use futures::{
    FutureExt,
    future::{LocalBoxFuture, select_all},
};

use self::{
    fence::Gate,
    notifier::Notifier,
    support::{run_agent, supervise},
};
use crate::{
    base::{Usage, simulated},
    config::Role,
    fleet::Diagnosis,
    node::{Agent, parts::Part},
};

type Service<'a> = LocalBoxFuture<'a, Result<Infallible>>;

fn endless<'a>(service: impl Future<Output = Infallible> + 'a) -> Service<'a> {
    service.map(Ok).boxed_local()
}

/// Without a part it runs the control part and the streamer together, as the chart's pod does.
pub async fn serve(agent: &Agent, part: Option<Part>) -> Result<Infallible> {
    ensure!(part.is_none() || agent.host.is_own_root(), Usage("--part is for the host's own services".into()));
    let (gate, notifier) = (Gate::default(), Notifier::load(&agent.host));
    let streamer = || endless(gate.run(|| streamer::serve(agent)));
    let mut services = match part {
        Some(Part::Balancer) => vec![endless(balancer::serve(&agent.host))],
        Some(Part::VirtualIp) => vec![endless(virtual_ip::serve(agent))],
        Some(Part::PodNetwork) => vec![endless(pod_network::serve(agent))],
        Some(Part::Streamer) => vec![endless(streamer::serve_alone(agent))],
        Some(Part::Control) => control(agent, &gate, &notifier)?,
        None if Diagnosis::find(agent)?.session.settings.node.role == Role::Worker => control(agent, &gate, &notifier)?,
        None => control(agent, &gate, &notifier)?.into_iter().chain([streamer()]).collect(),
    };
    services.extend(part.map(|part| heartbeat::serve(part).boxed_local()));
    select_all(services).await.0
}

/// An operation that changes which of these run restarts the service.
fn control<'a>(agent: &'a Agent, gate: &'a Gate, notifier: &'a Notifier) -> Result<Vec<Service<'a>>> {
    let session = Diagnosis::find(agent)?.session;
    let (settings, mut services) = (&session.settings, Vec::new());
    if settings.node.role == Role::ControlPlane {
        session.require_control_plane("serve")?;
        services.push(endless(fence::serve(agent, gate, acts_on_host(agent))));
        services.extend(settings.approves_kubelets().then(|| approver::watch(agent).boxed_local()));
        services.extend(
            settings.status_port.map(|port| endless(status_port::serve(agent, notifier, settings.node.address, port))),
        );
    }
    // A copy in a pod would compete with the host's own service.
    if agent.host.is_own_root() {
        services.push(endless(follower::serve(agent)));
        services.extend(settings.has_local_balancer.then(|| endless(api_servers::serve(agent))));
        services.push(endless(repairer::serve(agent)));
        services.push(endless(reboots::end_after_reboot(agent)));
        services.extend(settings.reboot_window.is_some().then(|| endless(reboots::take_turns(agent))));
        let metrics = settings.metrics_address.filter(|_| settings.node.role == Role::ControlPlane);
        services.extend(metrics.map(|address| endless(serve_metrics(agent, address))));
        if settings.notify.is_some() {
            services.push(endless(notifier.serve(agent, session)));
        }
    }
    ensure!(!services.is_empty(), "on a worker this runs only as the host's own service");
    Ok(services)
}

/// In a process of its own, since a look opens the repository.
async fn serve_metrics(agent: &Agent, address: SocketAddr) -> Infallible {
    let listen = format!("--listen={address}");
    supervise("the metrics are not served", Duration::from_secs(1), async || {
        run_agent(agent, &["metrics", &listen]).await
    })
    .await
}

/// False for a copy of the service in a pod.
fn acts_on_host(agent: &Agent) -> bool {
    simulated!(is_hosts_own_service());
    agent.host.is_own_root()
}
