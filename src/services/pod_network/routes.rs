//! Each node's subnet, and the routes to the others.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use crate::cluster::nodes::NodeFacts;
use crate::{config::paths, host::Host};

#[derive(PartialEq)]
pub struct Place {
    /// Of the node's pods.
    pub subnets: Vec<IpNet>,
    addresses: Vec<IpAddr>,
}

impl From<Node> for Place {
    fn from(node: Node) -> Self {
        let subnets = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
        let subnets = subnets.filter_map(|it| it.parse().ok()).collect();
        Self { subnets, addresses: NodeFacts::from(node).addresses }
    }
}

pub fn to_other_nodes(places: &BTreeMap<String, Place>, own: &str) -> BTreeMap<IpNet, IpAddr> {
    let others = places.iter().filter(|(name, _)| *name != own).flat_map(|(_, Place { subnets, addresses })| {
        let gateway = |subnet: &IpNet| addresses.iter().find(|address| address.is_ipv4() == subnet.addr().is_ipv4());
        subnets.iter().filter_map(move |subnet| Some((*subnet, *gateway(subnet)?)))
    });
    others.collect()
}

/// Not a bridge, on which two pods would bypass the Services' address translation unless the kernel has br_netfilter.
pub fn plugins(subnets: &[IpNet], mtu: Option<u32>) -> Value {
    let ranges = Vec::from_iter(subnets.iter().map(|subnet| json!([{"subnet": subnet}])));
    let anywhere = |subnet: &IpNet| json!({"dst": if subnet.addr().is_ipv4() { "0.0.0.0/0" } else { "::/0" }});
    // In /run, so that a reboot frees every address.
    let routes = Vec::from_iter(subnets.iter().map(anywhere));
    let ipam = json!({"type": "host-local", "ranges": ranges, "routes": routes, "dataDir": "/run/cni-ipam"});
    let ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    json!({"cniVersion": "1.0.0", "name": "routed", "plugins": [{"type": "ptp", "mtu": mtu.unwrap_or(1500), "ipam": ipam}, ports]})
}

/// What the plugins above need of the host. No probe shows a lack of it on a node whose pods all have a NetworkPolicy.
pub fn check_host(host: &Host, subnets: &[IpNet]) -> Result<()> {
    for plugin in ["ptp", "host-local", "portmap"] {
        let mut folders = [paths::CNI_PLUGINS, "/usr/lib/cni", "/usr/libexec/cni"].into_iter();
        let is_there = folders.any(|folder| host.exists(format!("{folder}/{plugin}")).unwrap_or(true));
        ensure!(is_there, "the CNI plugin {plugin} is not in {}; `agent apply` installs it", paths::CNI_PLUGINS);
    }
    for subnet in subnets {
        let name = if subnet.addr().is_ipv4() { "net.ipv4.ip_forward" } else { "net.ipv6.conf.all.forwarding" };
        let value = host.require(format!("/proc/sys/{}", name.replace('.', "/")))?;
        ensure!(!value.starts_with(b"0"), "the sysctl {name} is 0; `agent up` sets it");
    }
    Ok(())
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
            (name.to_owned(), Place::from(serde_json::from_value::<Node>(node).unwrap()))
        };
        let places = BTreeMap::from([
            node("own", &["10.244.0.0/24"], &["192.0.2.1"]),
            node("dual", &["10.244.1.0/24", "fd00:1::/64"], &["2001:db8::2", "192.0.2.2"]),
            node("half", &["10.244.2.0/24", "fd00:2::/64"], &["192.0.2.3"]),
            node("new", &[], &["192.0.2.4"]),
        ]);
        let expected =
            json!({"10.244.1.0/24": "192.0.2.2", "10.244.2.0/24": "192.0.2.3", "fd00:1::/64": "2001:db8::2"});
        assert_eq!(json!(to_other_nodes(&places, "own")), expected);
    }
}
