//! Which entry of `nodes` a host is, and its names and addresses.

use std::net::IpAddr;

use serde_json::json;

use super::{
    ListedNode, Networking, Node, Role,
    error::{Fault, require, suggest},
    file::Entry,
    file::File,
    layers::Layers,
    values::DnsName,
};

/// What a host knows of itself.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub hostname: String,
    /// `--node`: the entry that this host is, whatever its host name.
    pub node: Option<String>,
    /// `--role`: for a host that is not listed, which is otherwise a control plane.
    pub role: Option<Role>,
    /// The name of the Node that this host already is. It outlasts a change of the host name.
    pub registered: Option<String>,
    /// For a host whose entry has no address: those that it already serves at, or else those of the default routes.
    pub ipv4: Option<IpAddr>,
    pub ipv6: Option<IpAddr>,
}

fn completed(name: &str, file: &File) -> String {
    match &file.domain {
        Some(domain) if !name.contains(['.', ':']) => format!("{name}.{}", domain.0),
        _ => name.into(),
    }
}

fn is_ipv4_first(networking: &Networking) -> bool {
    networking.service_subnets.first().is_none_or(|subnet| subnet.addr().is_ipv4())
}

impl Entry {
    fn name(&self) -> &str {
        self.node.name.as_ref().map_or(&self.hostname, |name| &name.0)
    }

    fn address(&self, ipv4: bool) -> Option<IpAddr> {
        self.node.address.0.iter().map(|address| address.0).find(|address| address.is_ipv4() == ipv4)
    }

    pub(super) fn listed(&self, file: &File, networking: &Networking) -> ListedNode {
        let address = self.address(is_ipv4_first(networking));
        let host = address.map_or_else(|| completed(self.name(), file), |address| address.to_string());
        ListedNode {
            name: self.name().into(),
            role: self.node.role,
            etcd_name: self.node.etcd_name.as_ref().map_or(self.name(), |name| &name.0).into(),
            etcd_host: self.node.etcd_host.as_ref().map_or_else(|| host.clone(), |name| completed(&name.0, file)),
            host,
            key: self.hostname.clone(),
            ssh: self.node.ssh.0.clone().or(&file.ssh.0),
        }
    }
}

impl Identity {
    fn entry<'a>(&self, layers: &'a Layers) -> Result<Option<&'a Entry>, Fault> {
        let file = &layers.cluster;
        let wanted = self.node.as_ref().unwrap_or(&self.hostname).trim_end_matches('.').to_ascii_lowercase();
        let find =
            |is_it: &dyn Fn(&str) -> bool| layers.nodes.iter().find(|it| is_it(&it.hostname) || is_it(it.name()));
        // With no `domain` to say otherwise, cp1.example.org is cp1.
        let short = wanted.split('.').next().filter(|_| file.domain.is_none());
        let registered = self.registered.as_deref().filter(|_| self.node.is_none());
        let entry = (layers.nodes.iter().find(|it| Some(it.name()) == registered))
            .or_else(|| find(&|name| name == wanted))
            .or_else(|| find(&|name| completed(name, file) == completed(&wanted, file) || Some(name) == short));
        if entry.is_none() && self.node.is_some() {
            let names: Vec<_> = layers.nodes.iter().map(|entry| &*entry.key).collect();
            return Err(Fault::at(
                &["nodes"],
                format!("--node {wanted} is not an entry; {}", suggest(&wanted, &names)),
            ));
        }
        if let (Some(entry), Some(role)) = (entry, self.role) {
            let listed = entry.node.role;
            require!(role == listed, ["nodes", &entry.key, "role"], "this host is listed as {listed}, not as {role}");
        }
        Ok(entry)
    }

    /// This host's Node, and the file with its layers.
    pub(super) fn resolve<'a>(&self, layers: &'a Layers, networking: &Networking) -> Result<(Node, &'a File), Fault> {
        let entry = self.entry(layers)?;
        let role = entry.map(|entry| entry.node.role).or(self.role).unwrap_or(Role::ControlPlane);
        let file = entry.and_then(|entry| entry.file.as_deref()).unwrap_or(layers.of_role(role));

        let hostname = DnsName::try_from(self.hostname.clone()).map(|name| name.0);
        let name = match (entry, self.registered.as_ref().map_or(hostname.as_ref(), Ok)) {
            (Some(entry), _) => entry.name().to_owned(),
            (None, Ok(name)) => name.clone(),
            (None, Err(why)) => {
                let message = format!("the host name cannot name a Node: {why}; add an entry and pass --node");
                return Err(Fault::at(&["nodes"], message));
            }
        };
        let mut dns_names = Vec::new();
        for name in [Some(&name), hostname.as_ref().ok()].into_iter().flatten() {
            for name in [name.clone(), completed(name, file)] {
                if !dns_names.contains(&name) {
                    dns_names.push(name);
                }
            }
        }

        let of_family = |ipv4| entry.and_then(|entry| entry.address(ipv4)).or(if ipv4 { self.ipv4 } else { self.ipv6 });
        let ipv4_first = is_ipv4_first(networking);
        let address = of_family(ipv4_first).ok_or_else(|| {
            let (family, key) = (if ipv4_first { "IPv4" } else { "IPv6" }, entry.map_or(&name, |entry| &entry.key));
            let message = format!("is {family}, but this host has no {family} default route; set nodes.{key}.address");
            Fault::at(&["networking", "serviceSubnet"], message)
        })?;
        let is_dual_stack = networking.service_subnets.len() > 1 || entry.is_some_and(|it| it.node.address.0.len() > 1);

        let taints = match &file.taints {
            Some(taints) => taints.iter().map(|taint| json!(taint)).collect(),
            None if role == Role::Worker => vec![],
            None => vec![json!({"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"})],
        };
        let own = entry.map(|entry| entry.node.clone()).unwrap_or_default();
        let node = Node {
            role,
            listed: entry.is_some(),
            address,
            second_address: of_family(!ipv4_first).filter(|_| is_dual_stack),
            dns_names,
            labels: file.labels.iter().map(|(key, value)| (key.0.clone(), value.0.clone())).collect(),
            taints,
            provider_id: own.provider_id.map(|id| id.0),
            cri_socket: file.cri_socket.0.clone(),
            etcd_name: own.etcd_name.map_or_else(|| name.clone(), |name| name.0),
            etcd_host: own.etcd_host.map_or_else(|| address.to_string(), |host| completed(&host.0, file)),
            name,
        };
        Ok((node, file))
    }
}
