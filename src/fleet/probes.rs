//! What can be learned of other hosts without credentials.

use std::time::Duration;

use futures::future::join_all;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    base::{task, within},
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint},
    host::network::{self, Port},
    pki,
};

pub const PROBE: Duration = Duration::from_millis(1500);
/// Enough for a host that is up, unless a packet is lost.
const GLANCE: Duration = Duration::from_millis(300);

/// Whether a host runs etcd, which needs no credentials to tell.
pub async fn etcd_port(host: &str) -> Port {
    etcd_port_within(host, PROBE).await
}

async fn etcd_port_within(host: &str, limit: Duration) -> Port {
    let ports = [ETCD_CLIENT_PORT, ETCD_PEER_PORT].map(|port| Endpoint::new(host, port));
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

async fn answering_within(hosts: &[String], limit: Duration) -> Option<String> {
    let ports = join_all(hosts.iter().map(|host| etcd_port_within(host, limit))).await;
    hosts.iter().zip(ports).find(|(_, port)| *port == Port::Open).map(|(host, _)| host.clone())
}

/// `answering`, beside other work: after a disaster the other hosts are silent, and each look takes all of `PROBE`.
pub struct EarlyLook {
    hosts: Vec<String>,
    began: Instant,
    found: oneshot::Receiver<Option<String>>,
}

impl EarlyLook {
    /// Also returns a host that answers at once. Only `confirm` can tell that none does.
    pub async fn begin(hosts: &[String]) -> (Self, Option<String>) {
        let ((sender, found), asked) = (oneshot::channel(), hosts.to_vec());
        task::spawn(async move { drop(sender.send(answering(&asked).await)) });
        (Self { hosts: hosts.into(), began: Instant::now(), found }, answering_within(hosts, GLANCE).await)
    }

    /// As `answering`, and as recent: a look that has ended counts for nothing.
    pub async fn confirm(self, hosts: &[String]) -> Option<String> {
        let remaining = PROBE.saturating_sub(self.began.elapsed());
        if hosts != self.hosts || remaining.is_zero() || !self.found.is_empty() {
            return answering(hosts).await;
        }
        match tokio::join!(self.found, answering_within(hosts, remaining.max(GLANCE))) {
            (Ok(earlier), now) => earlier.or(now),
            (Err(_), _) => answering(hosts).await,
        }
    }
}
