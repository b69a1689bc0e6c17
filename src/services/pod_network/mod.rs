//! `podNetwork: routed`: each node gets a subnet for its pods and a route to every other node's, and enforces the
//! NetworkPolicies of its own pods.

mod cache;
mod filter;
mod objects;
mod policies;
mod routes;

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{FutureExt, StreamExt};
use ipnet::IpNet;
use k8s_openapi::api::{core::v1 as core, networking::v1::NetworkPolicy};
use tokio::time::sleep;

use self::{
    cache::Cache,
    filter::{ForeignChains, OwnTables},
    objects::{Namespace, Pod, Policy},
    policies::Cluster,
    routes::Place,
};
use super::support::{keys_change, supervise};
use crate::{
    cluster::Api,
    config::{Role, Settings, paths},
    fleet::Session,
    host::{
        File, Host,
        links::{self, Netlink},
        nftables::Table,
        pod_traffic,
    },
    node::{Agent, parts::POD_NETWORK_STATE},
};

const TICK: Duration = Duration::from_millis(200);
const PAUSE: Duration = Duration::from_secs(1);
/// For what the kernel cannot report a change of.
const POLL: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Known {
    nodes: Cache<Place>,
    policies: Cache<Policy>,
    /// These two are read only while there is a policy.
    pods: Cache<Pod>,
    namespaces: Cache<Namespace>,
}

impl Known {
    fn own_subnets(&self, node: &str) -> Option<Vec<IpNet>> {
        Some(self.nodes.get()?.get(node)?.subnets.clone()).filter(|subnets| !subnets.is_empty())
    }

    fn has_policies(&self) -> Option<bool> {
        self.policies.get().map(|policies| !policies.is_empty())
    }

    /// `None` while too little is known.
    fn policy_tables(&self, settings: &Settings) -> Option<Vec<Table>> {
        if !self.has_policies()? {
            return Some(settings.networking.pod_subnets.iter().copied().map(policies::no_table).collect());
        }
        let (policies, pods, namespaces) = (self.policies.get()?, self.pods.get()?, self.namespaces.get()?);
        let (cluster, node) =
            (Cluster { policies: &policies, pods: &pods, namespaces: &namespaces }, &settings.node.name);
        Some(self.own_subnets(node)?.into_iter().map(|subnet| policies::table(&cluster, node, subnet)).collect())
    }

    async fn follow_policies(&self, api: &Api) -> Result<()> {
        let until = async |has_policies: bool| {
            while self.has_policies() != Some(has_policies) {
                sleep(TICK).await;
            }
        };
        let peers = async {
            loop {
                until(true).await;
                tokio::select! {
                    failed = self.pods.follow::<core::Pod>(api) => return failed,
                    failed = self.namespaces.follow::<core::Namespace>(api) => return failed,
                    () = until(false) => {}
                }
                self.pods.forget();
                self.namespaces.forget();
            }
        };
        tokio::select! { failed = self.policies.follow::<NetworkPolicy>(api) => failed, failed = peers => failed }
    }
}

pub async fn serve(agent: &Agent) -> Infallible {
    let known = Known::default();
    let settings = || Session::open(agent).map(|session| session.settings);
    let services = [
        follow(agent, "the pods' routes are not kept up to date", async |api| {
            known.nodes.follow::<core::Node>(api).await
        })
        .boxed_local(),
        follow(agent, "NetworkPolicies are not kept up to date", async |api| known.follow_policies(api).await)
            .boxed_local(),
        supervise("some pods cannot be reached", PAUSE, async || keep_routes(&agent.host, &settings()?, &known).await)
            .boxed_local(),
        supervise("NetworkPolicies are not enforced", PAUSE, async || enforce(&agent.host, &settings()?, &known).await)
            .boxed_local(),
        supervise("pods reach nothing outside the cluster", PAUSE, async || masquerade(&settings()?).await)
            .boxed_local(),
        supervise("the host's firewall may drop the pods' traffic", PAUSE, async || forward(&settings()?).await)
            .boxed_local(),
        supervise("the host's iptables may drop the pods' traffic", POLL, async || {
            let subnets = settings()?.networking.pod_subnets;
            loop {
                pod_traffic::allow_in_legacy_iptables(&agent.host, &subnets).await?;
                sleep(POLL).await;
            }
        })
        .boxed_local(),
        supervise("pods cannot start, or reach no other host", POLL, async || {
            let subnets = settings()?.networking.pod_subnets;
            loop {
                routes::check_host(&agent.host, &subnets)?;
                sleep(POLL).await;
            }
        })
        .boxed_local(),
    ];
    futures::future::select_all(services).await.0
}

/// Runs `watch` with the host's current credentials. A control-plane host whose own API server is down asks another.
async fn follow(agent: &Agent, effect: &str, watch: impl AsyncFn(&Api) -> Result<()>) -> Infallible {
    supervise(effect, PAUSE, async || {
        let session = Session::open(agent)?;
        let settings = &session.settings;
        let api = match settings.node.role == Role::ControlPlane && session.is_api_ready().await {
            true => session.api().await?,
            false => session.api_at(&settings.balancer().unwrap_or(settings.endpoint.clone())).await?,
        };
        tokio::select! { failed = Box::pin(watch(&api)) => failed, () = keys_change(agent) => Ok(()) }
    })
    .await
}

async fn keep_routes(host: &Host, settings: &Settings, known: &Known) -> Result<()> {
    let (netlink, mut changes, node) = (Netlink::open()?, Netlink::changes()?, &settings.node.name);
    let mut is_due = true;
    loop {
        while let Some(change) = changes.next().now_or_never() {
            change.context("the kernel has stopped reporting the routes")?;
            is_due = true;
        }
        is_due |= known.nodes.has_changed();
        if let Some(subnets) =
            known.own_subnets(node).filter(|_| is_due || !matches!(host.exists(paths::POD_NETWORK), Ok(true)))
        {
            let config = routes::plugins(&subnets, links::mtu_at(settings.node.address));
            host.write(paths::POD_NETWORK, &File::public(format!("{config:#}\n")))?;
        }
        let wanted = known.nodes.get().filter(|_| is_due).map(|places| routes::to_other_nodes(&places, node));
        if let Some(wanted) = wanted {
            let refused = netlink.set_routes(&wanted).await?.join(", ");
            ensure!(refused.is_empty(), "all nodes must be in one subnet, and there is no route to {refused}");
            is_due = false;
        }
        sleep(TICK).await;
    }
}

async fn masquerade(settings: &Settings) -> Result<()> {
    let wanted = Vec::from_iter(settings.networking.pod_subnets.iter().copied().map(pod_traffic::masquerading));
    let mut tables = OwnTables::default();
    loop {
        tables.ensure(&wanted)?;
        sleep(PAUSE).await;
    }
}

async fn forward(settings: &Settings) -> Result<()> {
    let mut chains = ForeignChains::default();
    loop {
        chains.ensure(&settings.networking.pod_subnets)?;
        sleep(PAUSE).await;
    }
}

async fn enforce(host: &Host, settings: &Settings, known: &Known) -> Result<()> {
    let marker = format!("{POD_NETWORK_STATE}/has-policies");
    // After a reboot the kernel has no rules, and pods may start before this has read the policies.
    for subnet in &settings.networking.pod_subnets {
        if host.exists(&marker)? && policies::no_table(*subnet).is_in_place()? {
            policies::closed_table(*subnet).put_in_place()?;
        }
    }
    let (mut tables, mut wanted) = (OwnTables::default(), None);
    loop {
        let changes = [known.policies.has_changed(), known.pods.has_changed(), known.namespaces.has_changed()];
        if changes.contains(&true) || wanted.is_none() {
            wanted = known.policy_tables(settings);
        }
        wanted.as_ref().map_or(Ok(()), |wanted| tables.ensure(wanted))?;
        match known.has_policies() {
            Some(true) if changes[0] => drop(host.write(&marker, &File::private(""))?),
            Some(false) if changes[0] => host.remove(&marker)?,
            _ => {}
        }
        sleep(TICK).await;
    }
}
