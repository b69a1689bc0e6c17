//! Whether the cluster has quorum. Silence proves nothing, so "unknown" is an answer of its own.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use tokio::time::Instant;

use super::{Session, probes::etcd_port, refusals};
use crate::{
    base::{
        Refusal,
        events::{self, Event},
    },
    etcd::{Cluster, Member, members::quorum, survey},
    host::network::Port,
};

/// Longer than an election, a restart of a member, or the stall of a busy disk.
const PATIENCE: Duration = Duration::from_secs(20);
const LONGEST_READ: Duration = Duration::from_secs(6);

#[derive(Clone, Debug)]
pub enum Quorum {
    /// A member has completed a linearizable read.
    Held(Cluster),
    /// So many members refuse connections that the rest are no majority.
    Lost(Evidence),
    Unknown(Evidence),
}

#[derive(Clone, Debug)]
pub struct Evidence {
    /// As the members that answer see it, or why none does.
    pub cluster: Result<Cluster, String>,
    /// This host's etcd refuses connections, so it is part of no quorum.
    pub is_own_member_down: bool,
}

impl Quorum {
    /// `down` are the hosts that refuse connections to etcd, and `known` all that were asked.
    pub fn judge(cluster: Result<Cluster, String>, known: &[String], down: &[String], own: &String) -> Self {
        let is_lost = match &cluster {
            Ok(cluster) if cluster.has_quorum() => return Self::Held(cluster.clone()),
            Ok(cluster) => {
                let may_run =
                    |voter: &&Member| voter.status.is_some() || !voter.hosts().iter().all(|it| down.contains(it));
                cluster.voters().filter(may_run).count() < quorum(cluster.voters().count())
            }
            Err(_) => known.iter().all(|host| down.contains(host)),
        };
        let evidence = Evidence { cluster, is_own_member_down: down.contains(own) };
        if is_lost { Self::Lost(evidence) } else { Self::Unknown(evidence) }
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        match self {
            Self::Held(cluster) => Some(cluster),
            Self::Lost(evidence) | Self::Unknown(evidence) => evidence.cluster.as_ref().ok(),
        }
    }

    pub fn held(&self) -> Result<&Cluster, Refusal> {
        match self {
            Self::Held(cluster) => Ok(cluster),
            Self::Lost(evidence) | Self::Unknown(evidence) => Err(match &evidence.cluster {
                Ok(cluster) => refusals::no_quorum(cluster),
                Err(silence) => refusals::no_cluster(silence),
            }),
        }
    }

    /// Whether this host's member may be part of a quorum that is only slow, or out of this host's sight.
    pub fn may_depend_on_this_host(&self) -> bool {
        matches!(self, Self::Unknown(evidence) if !evidence.is_own_member_down)
    }
}

impl Session {
    /// Asks until a quorum answers, with more patience each time. It waits only while this host's member runs.
    pub async fn quorum(&self) -> Result<Quorum> {
        let (began, mut patience) = (Instant::now(), survey::PATIENCE);
        loop {
            let quorum = self.quorum_within(patience).await?;
            let (Quorum::Lost(evidence) | Quorum::Unknown(evidence)) = &quorum else { return Ok(quorum) };
            if evidence.is_own_member_down || began.elapsed() >= PATIENCE {
                return Ok(quorum);
            }
            if patience == survey::PATIENCE {
                events::emit(Event::Waiting { what: "a quorum".into(), seen: "no member serves".into() });
            }
            patience = (patience * 2).min(LONGEST_READ);
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    async fn quorum_within(&self, patience: Duration) -> Result<Quorum> {
        let (cluster, own) = (self.look(patience).await?, &self.settings.node.etcd_host);
        if let Some(held) = cluster.as_ref().ok().filter(|cluster| cluster.has_quorum()) {
            return Ok(Quorum::Held(held.clone()));
        }
        let known = [self.other_hosts(), vec![own.clone()]].concat();
        let ports = join_all(known.iter().map(|host| etcd_port(host))).await;
        let down = known.iter().zip(ports).filter(|(_, port)| *port == Port::Closed).map(|(host, _)| host.clone());
        Ok(Quorum::judge(cluster, &known, &Vec::from_iter(down), own))
    }

    /// Refuses unless the quorum is held.
    pub async fn held_cluster(&self) -> Result<Cluster> {
        Ok(self.quorum().await?.held()?.clone())
    }

    pub async fn is_own_member_down(&self) -> bool {
        etcd_port(&self.settings.node.etcd_host).await == Port::Closed
    }
}

#[cfg(test)]
impl Quorum {
    /// As [`Cluster::sketch`], seen from the first member. `d` is silent, and `r` refuses connections.
    pub fn sketch(states: &str) -> Self {
        let host = |index: usize| format!("10.0.0.{}", index + 1);
        let down = Vec::from_iter(states.match_indices('r').map(|(index, _)| host(index)));
        let cluster = Some(Cluster::sketch(states)).filter(|cluster| cluster.statuses().next().is_some());
        Self::judge(cluster.ok_or("silence".into()), &Vec::from_iter((0..states.len()).map(host)), &down, &host(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_refused_connections_prove_that_quorum_is_lost() {
        for (states, expected) in [
            ("Lsd", "held"),
            ("rLs", "held"),
            ("arr", "lost"),
            ("ar", "lost"),
            ("rrr", "lost"),
            ("ard", "unknown"),
            ("ad", "unknown"),
            ("d", "unknown"),
            ("aaa", "unknown"),
            ("rdd", "unknown"),
        ] {
            let found = match Quorum::sketch(states) {
                Quorum::Held(_) => "held",
                Quorum::Lost(_) => "lost",
                Quorum::Unknown(_) => "unknown",
            };
            assert_eq!(found, expected, "{states}");
        }
    }
}
