//! The promise "old credentials are dead": each kind is sent to each server as its holder would send it, and is refused.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, anyhow};
use futures::{StreamExt, future::join_all, stream};
use http::StatusCode;

use super::facts::{Finding, OldCredentials};
use crate::{
    base::{clock, first_line, within},
    cluster::{Api, Credentials, answered, complaint_in, trust::Holder},
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint},
    etcd::{
        Cluster, Member,
        streams::{Stream, timeline},
    },
    fleet::{
        Session,
        peers::KNOCK,
        rotation::{NAME, Probes, Progress, id_of},
    },
    host::network::{self, Port},
    pki::{self, Identity, KUBELET_PORT, Key, Lineage, PROBE_USER, Phase},
};

/// What a front proxy adds to say who its user is.
const AS_PROXY: &[(&str, &str)] = &[("x-remote-user", PROBE_USER)];
const AT_ONCE: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// For `status`: of the kubelets, only the first few that have not followed.
    Quick,
    Full,
}

impl Depth {
    fn patience(self) -> Duration {
        Duration::from_millis(if self == Self::Quick { 1500 } else { 5000 })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Server {
    Api,
    Etcd,
    EtcdPeers,
    StatusPort,
    Kubelet,
    /// With its port.
    Aggregated(u16),
}

impl Server {
    fn name(self) -> &'static str {
        match self {
            Self::Api => "the API server",
            Self::Etcd => "etcd",
            Self::EtcdPeers => "etcd's peer port",
            Self::StatusPort => "the status port",
            Self::Kubelet => "the kubelet",
            Self::Aggregated(_) => "an aggregated API server",
        }
    }
}

/// One credential, sent to one server.
pub struct Trial {
    pub key: Key,
    server: Server,
    node: String,
    /// Its host says that it has dropped the key.
    has_followed: bool,
    /// An error if it has neither accepted nor refused.
    pub is_accepted: Result<bool>,
}

/// Credentials of the keys that a rotation drops.
pub struct Dropped {
    certificates: BTreeMap<Key, Identity>,
    token: Option<String>,
    patience: Duration,
}

fn finding(problem: String, remedy: impl Into<String>) -> Finding {
    Finding { kind: "old-credentials".into(), problem, remedy: remedy.into() }
}

/// A server that knows the user has accepted the certificate, whatever it then allows.
fn is_accepted(answer: Result<String>) -> Result<bool> {
    match answer {
        Ok(_) => Ok(true),
        Err(error) if answered(&error, StatusCode::UNAUTHORIZED) => Ok(false),
        Err(error) if complaint_in(&error).is_some_and(|it| it.contains(PROBE_USER)) => Ok(true),
        Err(error) if complaint_in(&error).is_some_and(|it| it.contains("system:anonymous")) => Ok(false),
        Err(error) => Err(error),
    }
}

impl Dropped {
    pub fn new(progress: &Progress, probes: Option<&Probes>, depth: Depth) -> Self {
        let probes = probes.into_iter().filter(|it| it.rotation == progress.rotation.id).flat_map(|it| &it.probes);
        Self {
            certificates: probes.map(|(key, probe)| (*key, probe.identity())).collect(),
            token: progress.unused_token().map(String::from),
            patience: depth.patience(),
        }
    }

    /// `None` if there is no such credential, or no such server.
    async fn send(&self, session: &Session, key: Key, server: Server, host: &str) -> Option<Result<bool>> {
        let at = Endpoint::new(
            host,
            match server {
                Server::Api => session.settings.api_server.port,
                Server::Etcd => ETCD_CLIENT_PORT,
                Server::EtcdPeers => ETCD_PEER_PORT,
                Server::StatusPort => session.settings.status_port?,
                Server::Kubelet => KUBELET_PORT,
                Server::Aggregated(port) => port,
            },
        );
        if key == Key::ServiceAccount {
            let token = self.token.as_ref()?;
            let review = async {
                let own = Credentials::Certificate(session.api_identity()?);
                Api::with_server_name(&at, "kubernetes", &own).await?.accepts_proof_token(token).await
            };
            return Some(within(self.patience, Box::pin(review)).await);
        }
        let identity = self.certificates.get(&key)?;
        if server == Server::StatusPort && network::probe(&at, KNOCK).await == Port::Closed {
            return None;
        }
        let exchange = async {
            if key == Key::EtcdCa {
                return pki::accepts_client(&at, identity).await;
            }
            let api = Api::new(&at, &Credentials::Probe(identity)).await?;
            let api = api.with_headers(if key == Key::FrontProxyCa { AS_PROXY } else { &[] });
            is_accepted(api.text(if server == Server::Kubelet { "/healthz" } else { "/apis" }).await)
        };
        Some(within(self.patience, Box::pin(exchange)).await)
    }

    async fn try_each(
        &self,
        session: &Session,
        pairs: &[(Key, Server)],
        member: &Member,
        has_followed: bool,
    ) -> Vec<Trial> {
        let host = member.hosts().into_iter().next().unwrap_or_default();
        let one = async |&(key, server): &(Key, Server)| {
            let is_accepted = self.send(session, key, server, &host).await?;
            Some(Trial { key, server, node: member.label().into(), has_followed, is_accepted })
        };
        join_all(pairs.iter().map(one)).await.into_iter().flatten().collect()
    }

    /// The two servers that every host must reach: the API server and etcd.
    pub async fn try_control_plane(&self, session: &Session, member: &Member) -> Vec<Trial> {
        let pairs = [
            (Key::Ca, Server::Api),
            (Key::FrontProxyCa, Server::Api),
            (Key::ServiceAccount, Server::Api),
            (Key::EtcdCa, Server::Etcd),
        ];
        self.try_each(session, &pairs, member, false).await
    }

    async fn try_members(&self, session: &Session, cluster: &Cluster, progress: &Progress) -> Vec<Trial> {
        let of_member = async |member| {
            let ports = [(Key::EtcdCa, Server::EtcdPeers), (Key::EtcdCa, Server::StatusPort)];
            let others = self.try_each(session, &ports, member, progress.hosts.contains_key(&id_of(member)));
            let (main, others) = tokio::join!(self.try_control_plane(session, member), others);
            main.into_iter().chain(others)
        };
        join_all(cluster.members.iter().map(of_member)).await.into_iter().flatten().collect()
    }

    /// They read the front proxy's CA from the cluster, each at its own pace.
    async fn try_aggregated(&self, session: &Session, progress: &Progress) -> Result<Vec<Trial>> {
        if !self.certificates.contains_key(&Key::FrontProxyCa) || !progress.is_settled {
            return Ok(Vec::new());
        }
        let api = session.any_api().await?;
        let one = async |(pod, at): (String, Endpoint)| {
            let (key, server) = (Key::FrontProxyCa, Server::Aggregated(at.port));
            let is_accepted = self.send(session, key, server, &at.host).await?;
            // Behind Konnectivity or a NetworkPolicy, only a restart shows that it has read the new CA.
            let has_followed = is_accepted.is_ok() || api.has_started_with_current_cas(&pod).await.unwrap_or(false);
            Some(Trial { key, server, node: format!("the pod {pod}"), has_followed, is_accepted })
        };
        let servers = api.aggregated_servers().await?;
        Ok(join_all(servers.into_iter().map(one)).await.into_iter().flatten().collect())
    }

    async fn try_kubelets(&self, session: &Session, progress: &Progress, depth: Depth) -> Result<Vec<Trial>> {
        if !self.certificates.contains_key(&Key::Ca) {
            return Ok(Vec::new());
        }
        let api = session.any_api().await?;
        let (trust, nodes) = tokio::try_join!(api.trust(), api.holders())?;
        // An aborted rotation may not have reached a node at all.
        let has_followed = |node: &Holder| {
            (progress.is_settled && trust.as_ref().is_some_and(|trust| node.holds(trust)))
                || (progress.rotation.phase == Phase::Withdraw && node.held.is_none())
        };
        let one = async |node: &Holder| {
            let is_accepted = match node.address {
                Some(address) => self.send(session, Key::Ca, Server::Kubelet, &address.to_string()).await?,
                None => Err(anyhow!("its Node has no address")),
            };
            let (server, has_followed) = (Server::Kubelet, has_followed(node));
            Some(Trial { key: Key::Ca, server, node: node.name.clone(), has_followed, is_accepted })
        };
        let chosen = match depth {
            Depth::Full => Vec::from_iter(&nodes),
            Depth::Quick => nodes.iter().filter(|node| !has_followed(node)).take(AT_ONCE).collect(),
        };
        Ok(stream::iter(chosen).map(one).buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten().collect())
    }
}

impl OldCredentials {
    /// Finds nothing before the last phase of a rotation.
    pub async fn check(session: &Session, cluster: &Cluster, depth: Depth) -> Result<Self> {
        let (mut found, store) = (Self::default(), session.etcd()?.store(cluster));
        let files = pki::read(session.host())?;
        if Lineage::among(&files)?.admits_withdrawn_ca(&files, clock::now()) {
            let problem = "certificates of a CA that `agent rotate abort` has withdrawn still work, since version 0.1.0 began that rotation";
            found.working.push(finding(problem.into(), "run `agent rotate ca`, and then `agent rotate finish`"));
        }
        let Some(progress) = store.get::<Progress>(NAME).await?.filter(|it| it.rotation.phase.is_last()) else {
            return Ok(found);
        };
        let dropped = Dropped::new(&progress, store.get(NAME).await?.as_ref(), depth);
        let (members, kubelets, aggregated, left) = tokio::join!(
            Box::pin(dropped.try_members(session, cluster, &progress)),
            Box::pin(dropped.try_kubelets(session, &progress, depth)),
            Box::pin(dropped.try_aggregated(session, &progress)),
            Box::pin(left_in_cluster(session, cluster, &progress)),
        );
        let (kubelets, aggregated) =
            (found.noting("the kubelets", kubelets), found.noting("the aggregated API servers", aggregated));
        found.has_pod_behind = aggregated.iter().any(|trial| match trial.is_accepted {
            Ok(is_accepted) => is_accepted,
            Err(_) => !trial.has_followed,
        });
        members.into_iter().chain(kubelets).chain(aggregated).for_each(|trial| found.add(trial));
        let left = found.noting("the bootstrap tokens and the stream's key", left);
        found.working.extend(left);
        Ok(found)
    }

    fn noting<T>(&mut self, what: &str, seen: Result<Vec<T>>) -> Vec<T> {
        seen.unwrap_or_else(|error| {
            self.unproven.push(finding(format!("cannot check {what}: {}", first_line(&error)), "see `agent status`"));
            Vec::new()
        })
    }

    fn add(&mut self, Trial { key, server, node, has_followed, is_accepted }: Trial) {
        let place = format!("{} on {node}", server.name());
        let remedy = match (server, has_followed) {
            (Server::Aggregated(_), false) => format!("restart {node}, so that it reads the new CA"),
            (Server::Aggregated(_), true) => format!("restart {node}, or remove that CA from its flags"),
            (Server::Kubelet, false) => {
                format!(
                    "on {node}: run `agent rotate`. If it is gone or locked out, delete its Node, and reset it before it is used again"
                )
            }
            (_, false) => format!("on {node}: run `agent rotate`"),
            (_, true) => {
                format!("on {node}: find the flag or the file that names that key, remove it, and restart that server")
            }
        };
        match is_accepted {
            Ok(false) => {}
            Ok(true) => {
                self.working.push(finding(format!("{place} accepts a credential of the dropped {key}"), remedy))
            }
            Err(error) if has_followed => self.unreached.push(format!("{place}: {}", first_line(&error))),
            Err(error) => {
                let problem = format!("{place} may accept a credential of the dropped {key}: {}", first_line(&error));
                self.unproven.push(finding(problem, remedy));
            }
        }
    }

    /// What is wrong, each on its own lines with its remedy.
    pub fn listing(&self) -> String {
        const MOST: usize = 20;
        let all = Vec::from_iter(self.working.iter().chain(&self.unproven));
        let more = (all.len() > MOST).then(|| format!("\nand {} more", all.len() - MOST));
        all.iter().take(MOST).map(|it| format!("\n{}\n  -> {}", it.problem, it.remedy)).chain(more).collect()
    }

    pub fn are_dead(&self) -> bool {
        self.working.is_empty() && self.unproven.is_empty()
    }
}

/// The credentials that no key signs. Each works for as long as the cluster has it.
async fn left_in_cluster(session: &Session, cluster: &Cluster, progress: &Progress) -> Result<Vec<Finding>> {
    let mut left = Vec::new();
    if progress.rotation.phase != Phase::Finish || !progress.is_settled {
        return Ok(left);
    }
    if progress.rotation.has(Key::Ca) {
        for token in session.any_api().await?.bootstrap_tokens().await?.iter().filter(|it| progress.retires(it)) {
            let problem = format!("the bootstrap token {} is from before the rotation, and still works", token.id);
            left.push(finding(problem, format!("run `kubeadm token delete {}`", token.id)));
        }
    }
    let stream: Option<Stream> = session.etcd()?.store(cluster).get(&timeline(cluster.id)).await?;
    if progress.has_repository
        && stream.is_some_and(|now| progress.start.iter().any(|start| start.stream.as_ref() == Some(&now.id)))
    {
        let problem = "the stream still has its key from before the rotation".into();
        left.push(finding(problem, "run `agent rotate encryption`, and then `agent rotate finish`"));
    }
    Ok(left)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_or_the_word_of_a_host_that_has_followed_counts_as_dead() {
        for (answer, has_followed, expected) in [
            (Some(false), false, (0, 0, 0)),
            (Some(true), true, (1, 0, 0)),
            (Some(true), false, (1, 0, 0)),
            (None, false, (0, 1, 0)),
            (None, true, (0, 0, 1)),
        ] {
            let (mut found, is_accepted) = (OldCredentials::default(), answer.ok_or_else(|| anyhow!("no answer")));
            found.add(Trial { key: Key::Ca, server: Server::Kubelet, node: "w6".into(), has_followed, is_accepted });
            assert_eq!((found.working.len(), found.unproven.len(), found.unreached.len()), expected);
            assert_eq!(found.are_dead(), expected.0 + expected.1 == 0);
        }
    }
}
