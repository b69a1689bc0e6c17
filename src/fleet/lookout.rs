//! Looking for etcd on other hosts beside other work. After a disaster they are silent, and each look takes all of
//! `PROBE`.

use std::time::Duration;

use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use tokio::{sync::watch, time::Instant};

use super::probes::{PROBE, answering, answering_within, etcd_ports};
use crate::{
    base::task,
    host::network::{self, Port},
};

/// Enough for a host that is up, unless a packet is lost.
const GLANCE: Duration = Duration::from_millis(300);
const INTERVAL: Duration = Duration::from_millis(100);
/// Longer work gains little from more, and they could be taken for a port scan.
const LOOKS: u32 = 30;
/// For a nearby host that has come back since the latest look began.
const LAST_LOOK: Duration = Duration::from_millis(50);

/// Begins a full look every `INTERVAL`, so that one is always about to end.
pub struct Lookout {
    hosts: Vec<String>,
    began: Instant,
    /// Changes when a look ends with no answer. Closes at the first answer, and after the last look.
    silence: watch::Receiver<()>,
}

impl Lookout {
    pub fn begin(hosts: Vec<String>) -> Self {
        let ports = Vec::from_iter(hosts.iter().flat_map(|host| etcd_ports(host)));
        let (sender, silence) = watch::channel(());
        task::spawn(async move {
            let ask = async |port| if network::probe(port, PROBE).await == Port::Open { Err(()) } else { Ok(()) };
            let look = async |number| {
                tokio::time::sleep(INTERVAL * number).await;
                try_join_all(ports.iter().map(ask)).await
            };
            let mut looks = FuturesUnordered::from_iter((0..LOOKS).map(look));
            while matches!(looks.next().await, Some(Ok(_))) && sender.send(()).is_ok() {}
        });
        Self { hosts, began: Instant::now(), silence }
    }

    /// `begun` goes on if it has most of its looks left.
    pub fn resume(begun: Option<Self>, hosts: &[String]) -> Self {
        begun.filter(|it| it.covers(hosts) && it.began.elapsed() < PROBE).unwrap_or_else(|| Self::begin(hosts.into()))
    }

    fn covers(&self, hosts: &[String]) -> bool {
        hosts.iter().all(|host| self.hosts.contains(host))
    }

    /// A host that answers at once. Only `confirm` can tell that none does.
    pub async fn glance(hosts: &[String]) -> Option<String> {
        answering_within(hosts, GLANCE).await
    }

    /// As `answering`, and as recent: a look that has ended counts for nothing.
    pub async fn confirm(mut self, hosts: &[String]) -> Option<String> {
        if self.covers(hosts) {
            self.silence.mark_unchanged();
            let (_, found) = tokio::join!(self.silence.changed(), answering_within(hosts, LAST_LOOK));
            if found.is_some() || self.silence.has_changed().is_ok() {
                return found;
            }
        }
        answering(hosts).await
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint};

    #[tokio::test]
    async fn the_answer_is_that_of_the_moment_whatever_was_seen_before() {
        for (number, port, is_covered, ran_before, runs_now) in [
            (1, ETCD_CLIENT_PORT, true, false, false),
            (2, ETCD_CLIENT_PORT, true, false, true),
            (3, ETCD_PEER_PORT, true, false, true),
            (4, ETCD_PEER_PORT, true, true, true),
            (5, ETCD_CLIENT_PORT, true, true, false),
            (6, ETCD_CLIENT_PORT, false, false, true),
        ] {
            let hosts = vec![format!("127.83.0.{number}")];
            let listen = async |is_on: bool| match is_on {
                true => Some(TcpListener::bind((hosts[0].as_str(), port)).await.unwrap()),
                false => None,
            };
            let before = listen(ran_before).await;
            let lookout = Lookout::begin(if is_covered { hosts.clone() } else { Vec::new() });
            tokio::time::sleep(INTERVAL * 2).await;
            drop(before);
            // A child that another test has forked holds the socket until its exec.
            while network::probe(&Endpoint::new(&hosts[0], port), PROBE).await == Port::Open {}
            let _now = listen(runs_now).await;
            assert_eq!(lookout.confirm(&hosts).await, runs_now.then(|| hosts[0].clone()), "case {number}");
        }
    }
}
