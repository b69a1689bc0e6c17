//! `podNetwork: routed`: each node gets a subnet for its pods, and a route to every other node's.

use std::{collections::BTreeMap, convert::Infallible, net::IpAddr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::api::{WatchEvent, WatchParams};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::support::Trouble;
use crate::{
    cluster::nodes::{NODES, NodeFacts},
    config::{Role, Settings, paths},
    fleet::Session,
    host::{File, Host, links::Netlink, process::Run},
    node::Agent,
};

/// All is set again this often, since a restart of the host's network drops routes.
const ROUND: Duration = Duration::from_secs(60);
const COMMAND: Duration = Duration::from_secs(30);

/// A node's subnets, and its own addresses.
type Place = (Vec<IpNet>, Vec<IpAddr>);

fn place(node: Node) -> (String, Place) {
    let subnets =
        node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten()).filter_map(|it| it.parse().ok()).collect();
    let NodeFacts { name, addresses, .. } = node.into();
    (name, (subnets, addresses))
}

fn routes(places: &BTreeMap<String, Place>, own: &str) -> BTreeMap<IpNet, IpAddr> {
    let others = places.iter().filter(|(name, _)| *name != own).flat_map(|(_, (subnets, addresses))| {
        let gateway = |subnet: &IpNet| addresses.iter().find(|address| address.is_ipv4() == subnet.addr().is_ipv4());
        subnets.iter().filter_map(move |subnet| Some((*subnet, *gateway(subnet)?)))
    });
    others.collect()
}

/// Not a bridge, on which two pods would bypass the Services' address translation unless the kernel has br_netfilter.
fn plugins(subnets: &[IpNet], mtu: Option<u32>) -> Value {
    let ranges = Vec::from_iter(subnets.iter().map(|subnet| json!([{"subnet": subnet}])));
    let anywhere = |subnet: &IpNet| json!({"dst": if subnet.addr().is_ipv4() { "0.0.0.0/0" } else { "::/0" }});
    // In /run, so that a reboot frees every address.
    let routes = Vec::from_iter(subnets.iter().map(anywhere));
    let ipam = json!({"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": "/run/cni-ipam"});
    let ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    json!({"cniVersion": "1.0.0", "name": "routed", "plugins": [{"type": "ptp", "mtu": mtu.unwrap_or(1500), "ipam": ipam}, ports]})
}

/// Traffic that leaves the pods' network gets the host's address.
async fn masquerade(host: &Host, subnets: &[IpNet]) -> Result<()> {
    let program = |subnet: &IpNet, names: [&'static str; 2]| names[usize::from(subnet.addr().is_ipv6())];
    for subnet in subnets {
        if host.find_program("nft").is_some() {
            let family = program(subnet, ["ip", "ip6"]);
            let (table, rule) = (
                format!("table {family} controlplane-agent"),
                format!("{family} saddr {subnet} {family} daddr != {subnet} masquerade"),
            );
            let script = format!(
                "add {table}; flush {table}; {table} {{ chain pods {{ type nat hook postrouting priority 100; {rule}; }}; }}"
            );
            host.command("nft")?.arg(script).run(COMMAND).await?;
        } else {
            let (name, subnet) = (program(subnet, ["iptables", "ip6tables"]), subnet.to_string());
            ensure!(host.find_program(name).is_some(), "the host has neither nft nor {name}; install nftables");
            let rule = ["POSTROUTING", "-s", &subnet, "!", "-d", &subnet, "-j", "MASQUERADE"];
            let run = async |verb| host.command(name)?.args(["-w", "-t", "nat", verb]).args(rule).run(COMMAND).await;
            if run("-C").await.is_err() {
                run("-A").await?;
            }
        }
    }
    Ok(())
}

async fn configure(
    host: &Host,
    settings: &Settings,
    netlink: &Netlink,
    places: &BTreeMap<String, Place>,
) -> Result<()> {
    if let Some((subnets, _)) = places.get(&settings.node.name).filter(|(subnets, _)| !subnets.is_empty()) {
        let config = plugins(subnets, crate::host::links::mtu_at(settings.node.address));
        host.write(paths::POD_NETWORK, &File::public(format!("{config:#}\n")))?;
    }
    let refused = netlink.set_routes(&routes(places, &settings.node.name)).await?;
    ensure!(refused.is_empty(), "all nodes must be in one subnet, and there is no route to {}", refused.join(", "));
    Ok(())
}

pub async fn serve(agent: &Agent) -> Infallible {
    let (mut of_routes, mut of_outside, mut of_api) = (Trouble::default(), Trouble::default(), Trouble::default());
    loop {
        let round = async {
            let (session, netlink) = (Session::open(agent)?, Netlink::open()?);
            let (host, settings) = (session.host(), &session.settings);
            let api = match settings.balancer().filter(|_| settings.node.role == Role::Worker) {
                Some(balancer) => session.api_at(&balancer).await?,
                None => session.api().await?,
            };
            let first: Value = api.get(&format!("{NODES}?limit=1")).await?.context("the API server has no Nodes")?;
            let since = first["metadata"]["resourceVersion"].as_str().unwrap_or("0");
            let mut places = BTreeMap::from_iter(api.list_parts(NODES, place).await?);
            of_outside.report(
                "pods reach nothing outside the cluster",
                masquerade(host, &settings.networking.pod_subnets).await,
            );
            let nodes = kube::Api::<Node>::all(api.client());
            let mut events =
                Box::pin(nodes.watch(&WatchParams::default().timeout(ROUND.as_secs() as u32), since).await?);
            let mut has_changed = true;
            loop {
                if has_changed {
                    of_routes.report("some pods cannot be reached", configure(host, settings, &netlink, &places).await);
                }
                has_changed = match events.next().await.transpose()? {
                    Some(WatchEvent::Added(node) | WatchEvent::Modified(node)) => {
                        let (name, place) = place(node);
                        places.insert(name, place.clone()) != Some(place)
                    }
                    Some(WatchEvent::Deleted(node)) => places.remove(&place(node).0).is_some(),
                    Some(WatchEvent::Bookmark(_)) => false,
                    Some(WatchEvent::Error(status)) => bail!("{}", status.message),
                    None => return Ok(()),
                };
            }
        };
        of_api.report(
            "the pods' routes are not kept up to date",
            timeout(ROUND + ROUND / 6, Box::pin(round)).await.unwrap_or(Ok(())),
        );
        sleep(Duration::from_secs(1)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_other_node_gets_a_route_for_each_family_that_it_has_an_address_of() {
        let node = |name: &str, subnets: &[&str], addresses: &[&str]| {
            let addresses = Vec::from_iter(addresses.iter().map(|it| json!({"type": "InternalIP", "address": it})));
            let node =
                json!({"metadata": {"name": name}, "spec": {"podCIDRs": subnets}, "status": {"addresses": addresses}});
            place(serde_json::from_value(node).unwrap())
        };
        let places = BTreeMap::from([
            node("own", &["10.244.0.0/24"], &["192.0.2.1"]),
            node("dual", &["10.244.1.0/24", "fd00:1::/64"], &["2001:db8::2", "192.0.2.2"]),
            node("half", &["10.244.2.0/24", "fd00:2::/64"], &["192.0.2.3"]),
            node("new", &[], &["192.0.2.4"]),
        ]);
        let expected =
            json!({"10.244.1.0/24": "192.0.2.2", "10.244.2.0/24": "192.0.2.3", "fd00:1::/64": "2001:db8::2"});
        assert_eq!(json!(routes(&places, "own")), expected);
    }
}
