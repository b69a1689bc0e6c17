//! Whether the config's addresses collide with the host's own networks, and whether pods could use the host's network.

use std::{net::IpAddr, time::Duration};

use anyhow::Result;
use ipnet::IpNet;

use super::{Inspector, Purpose};
use crate::{
    base::within,
    cluster::{Api, Credentials, complaint_in},
    config::{BALANCER_PORT, Endpoint, Role, paths},
    host::{
        links::{self, Link, Netlink, Network},
        network,
        process::Run,
    },
    node::parts::Part,
};

const ANSWER: Duration = Duration::from_secs(3);
const RESOLV_CONF: &str = "/etc/resolv.conf";
/// kubeadm gives the kubelet this file if systemd-resolved runs.
const RESOLVED: &str = "/run/systemd/resolve/resolv.conf";
/// How the names of network plugins' interfaces begin. A host that has been a node may still have them.
const OF_PLUGINS: [&str; 11] =
    ["veth", "cni", "flannel", "cali", "tunl", "vxlan", "cilium", "lxc", "kube-", "weave", "antrea"];

fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(&other.network()) || other.contains(&one.network())
}

fn colliding<'a>(subnet: &IpNet, networks: &'a [Network]) -> Option<&'a Network> {
    let is_of_host = |it: &&Network| !OF_PLUGINS.iter().any(|name| it.interface.starts_with(name));
    networks.iter().filter(is_of_host).find(|it| overlap(subnet, &it.subnet))
}

fn name_servers(resolv_conf: &str) -> Vec<IpAddr> {
    let address = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["nameserver", address, ..] => address.split(['%', '#', ';']).next()?.parse().ok(),
        _ => None,
    };
    resolv_conf.lines().filter_map(address).collect()
}

impl Inspector<'_> {
    pub(super) async fn network(&mut self) -> Result<()> {
        let own = self.settings.node.address;
        if !network::is_own_address(own) {
            let remedy = "correct its entry under `nodes`";
            self.object("Address", format!("{own} is not an address of this host"), remedy);
        }
        self.virtual_ip().await?;
        self.balancer_port()?;
        self.firewalld().await?;
        if self.purpose != Purpose::Change {
            self.subnets().await?;
            self.resolver().await?;
        }
        Ok(())
    }

    async fn virtual_ip(&mut self) -> Result<()> {
        let settings = self.settings;
        let Some(address) = settings.virtual_ip.filter(|_| settings.node.role == Role::ControlPlane) else {
            return Ok(());
        };
        let link = match Link::toward(address, settings.node.address) {
            Ok(link) => link,
            Err(error) => {
                self.object("VirtualIP", format!("{error:#}"), "then set it as virtualIP");
                return Ok(());
            }
        };
        // The cluster that this host joins has the address.
        if self.purpose != Purpose::Join
            && let Some(mac) = link.who_has(address).await?
            && !self.is_own_cluster_at(address).await
        {
            let problem =
                format!("the virtual IP {address} is in use: a machine with the MAC address {mac} answers for it");
            self.object("VirtualIP", problem, "choose a free address that no DHCP server hands out");
        }
        Ok(())
    }

    async fn is_own_cluster_at(&self, address: IpAddr) -> bool {
        let asking = async {
            let (server, ca) =
                (Endpoint::new(address, self.settings.api_server.port), self.host.require(paths::CA_CERT)?);
            Api::with_server_name(&server, "kubernetes", &Credentials::Anonymous { ca: &ca }).await?.ready().await
        };
        within(ANSWER, asking).await.err().is_none_or(|error| complaint_in(&error).is_some())
    }

    fn balancer_port(&mut self) -> Result<()> {
        let is_ours = self.host.services()?.is_installed(Part::Control.service())?;
        if self.settings.has_local_balancer && !is_ours {
            self.require_free_port(BALANCER_PORT);
        }
        Ok(())
    }

    pub(super) fn require_free_port(&mut self, port: u16) {
        if std::net::TcpListener::bind(("0.0.0.0", port)).is_err_and(|it| it.kind() == std::io::ErrorKind::AddrInUse) {
            let remedy = format!("stop and disable the program that `ss -ltnp 'sport = {port}'` shows");
            self.object(&format!("Port-{port}"), format!("the port {port} is in use"), remedy);
        }
    }

    /// Its zones reject forwarded packets, and it would undo any rule of the agent's.
    async fn firewalld(&mut self) -> Result<()> {
        if !self.settings.routes_pods || self.host.find_program("firewall-cmd").is_none() {
            return Ok(());
        }
        let ask = async |word: String| self.host.command("firewall-cmd")?.arg(word).capture(ANSWER * 5).await;
        if !ask("--state".into()).await?.status.success() {
            return Ok(());
        }
        let mut commands = Vec::new();
        for subnet in &self.settings.networking.pod_subnets {
            if ask(format!("--get-zone-of-source={subnet}")).await?.stdout.trim_ascii() != b"trusted" {
                commands.push(format!("`firewall-cmd --permanent --zone=trusted --add-source={subnet}`"));
            }
        }
        if !commands.is_empty() {
            let remedy = format!("run {}, and then `firewall-cmd --reload`", commands.join(", "));
            self.object("Firewall", "firewalld would not forward the pods' traffic", remedy);
        }
        Ok(())
    }

    async fn subnets(&mut self) -> Result<()> {
        let (networking, networks) = (&self.settings.networking, links::networks()?);
        let (gateways, servers) = (Netlink::open()?.gateways().await?, name_servers(&self.text(RESOLV_CONF)?));
        for (key, subnets) in [("podSubnet", &networking.pod_subnets), ("serviceSubnet", &networking.service_subnets)] {
            for subnet in subnets {
                // Routes to other nodes' pods may be the owner's own work, and a cluster may announce its Services.
                let is_new = key == "serviceSubnet" && self.purpose == Purpose::Found;
                let route = gateways.iter().find(|(destination, _)| is_new && subnet.contains(destination));
                let server = servers.iter().find(|it| self.purpose == Purpose::Found && subnet.contains(*it));
                let other = match (colliding(subnet, &networks), route, server) {
                    (Some(own), ..) => format!("{}, the network of {}", own.subnet.trunc(), own.interface),
                    (_, Some((destination, gateway)), _) => format!("the route to {destination} by {gateway}"),
                    (.., Some(server)) => format!("the name server {server}"),
                    _ => continue,
                };
                let remedy = match self.purpose {
                    Purpose::Found => format!("set networking.{key} to a subnet that your network does not use"),
                    _ => "a living cluster cannot change it, so move this host to another network".into(),
                };
                self.object("Subnets", format!("networking.{key}, {subnet}, overlaps {other}"), remedy);
            }
        }
        Ok(())
    }

    /// CoreDNS forwards to the servers in the kubelet's file, and in its pod loopback is CoreDNS itself.
    async fn resolver(&mut self) -> Result<()> {
        let tuning = &self.settings.tuning;
        let of_flag =
            tuning.kubelet_args.iter().find(|(flag, _)| flag.0 == "resolv-conf").and_then(|(_, it)| it.0.last());
        let chosen =
            of_flag.map(|it| it.0.as_str()).or(tuning.kubelet_config.get("resolvConf").and_then(|it| it.as_str()));
        let has_resolved = self.host.exists(RESOLVED)? && self.host.services()?.is_running("systemd-resolved").await?;
        let path = chosen.unwrap_or(if has_resolved { RESOLVED } else { RESOLV_CONF });
        if !self.settings.shared_tuning.core_dns || path.is_empty() {
            return Ok(());
        }
        let servers = name_servers(&self.text(path)?);
        let problem = match servers.iter().find(|server| server.is_loopback() || server.is_unspecified()) {
            Some(server) => format!(
                "{path} names the resolver {server}, which in a pod is the pod itself, so CoreDNS would loop and exit"
            ),
            None if servers.is_empty() => format!("{path} names no resolver, so CoreDNS would not start"),
            None => return Ok(()),
        };
        let remedy = "write your network's resolvers as `nameserver ADDRESS` to a file such as /etc/resolv.pods.conf on \
                      each host, and set `kubelet: {config: {resolvConf: /etc/resolv.pods.conf}}`";
        self.object("Resolver", problem, remedy);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_collides_with_the_hosts_networks_and_not_with_a_plugins_own() {
        for (interface, own, collides) in [
            ("eth0", "10.244.3.7/24", true),
            ("eth0", "10.1.2.3/8", true),
            ("docker0", "10.244.0.1/16", true),
            ("eth0", "10.245.0.1/16", false),
            ("eth0", "fd00::1/8", false),
            ("cni0", "10.244.1.1/24", false),
            ("veth12ab", "10.244.1.1/32", false),
        ] {
            let networks = [Network { interface: interface.into(), subnet: own.parse().unwrap() }];
            assert_eq!(
                colliding(&"10.244.0.0/16".parse().unwrap(), &networks).is_some(),
                collides,
                "{interface} {own}"
            );
        }
    }

    #[test]
    fn name_servers_are_read_as_people_write_them() {
        let text =
            "# nameserver 1.1.1.1\r\nsearch a\n nameserver\t127.0.0.53 # stub\r\nnameserver fe80::1%eth0\nnameserver\n";
        assert_eq!(name_servers(text), ["127.0.0.53", "fe80::1"].map(|it| it.parse::<IpAddr>().unwrap()));
    }
}
