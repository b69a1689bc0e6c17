//! What can be learned of other hosts without credentials.

use std::time::Duration;

use futures::future::join_all;

use crate::{
    base::within,
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint},
    host::network::{self, Port},
    pki,
};

pub const PROBE: Duration = Duration::from_millis(1500);

/// Whether a host runs etcd, which needs no credentials to tell.
pub async fn etcd_port(host: &str) -> Port {
    etcd_port_within(host, PROBE).await
}

pub(super) fn etcd_ports(host: &str) -> [Endpoint; 2] {
    [ETCD_CLIENT_PORT, ETCD_PEER_PORT].map(|port| Endpoint::new(host, port))
}

async fn etcd_port_within(host: &str, limit: Duration) -> Port {
    let ports = etcd_ports(host);
    let found = join_all(ports.iter().map(|port| network::probe(port, limit))).await;
    [Port::Open, Port::Silent].into_iter().find(|state| found.contains(state)).unwrap_or(Port::Closed)
}

/// A load balancer accepts connections with nothing behind it, so only a TLS handshake counts.
pub async fn api_answers(server: &Endpoint) -> bool {
    within(PROBE, pki::presented(server)).await.is_ok()
}

/// The first of these hosts that runs etcd.
pub async fn answering(hosts: &[String]) -> Option<String> {
    answering_within(hosts, PROBE).await
}

pub(super) async fn answering_within(hosts: &[String], limit: Duration) -> Option<String> {
    let ports = join_all(hosts.iter().map(|host| etcd_port_within(host, limit))).await;
    hosts.iter().zip(ports).find(|(_, port)| *port == Port::Open).map(|(host, _)| host.clone())
}
