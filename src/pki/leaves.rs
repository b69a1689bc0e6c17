//! The certificates that a control-plane host needs, with kubeadm's subjects, names and usages.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    path::{Path, PathBuf},
};

use ipnet::IpNet;

use super::{
    layout::{Ca, key_of},
    sign::{Profile, Usage},
    x509::{Chain, Name},
};
use crate::{
    config::{Endpoint, Role, Settings, paths},
    host::FileSet,
};

pub const ADMIN: &str = "kubernetes-admin";
pub const MASTERS: &str = "system:masters";
pub const NODES: &str = "system:nodes";
pub const NODE_PREFIX: &str = "system:node:";
const CLUSTER_ADMINS: &str = "kubeadm:cluster-admins";

pub const API_SERVER_CERT: &str = "/etc/kubernetes/pki/apiserver.crt";
pub const KUBELET_CLIENT_OF_API_SERVER: &str = "/etc/kubernetes/pki/apiserver-kubelet-client.crt";
pub const ETCD_CLIENT_OF_API_SERVER: &str = "/etc/kubernetes/pki/apiserver-etcd-client.crt";
pub const ETCD_SERVER_CERT: &str = "/etc/kubernetes/pki/etcd/server.crt";
pub const ETCD_PEER_CERT: &str = "/etc/kubernetes/pki/etcd/peer.crt";

#[derive(Clone, Debug)]
pub struct Leaf {
    pub path: PathBuf,
    pub ca: Ca,
    /// What it must say in order to fit.
    pub profile: Profile,
    /// Names that a new certificate gets as well, but that kubeadm's own do without.
    pub courtesy_names: BTreeSet<Name>,
    /// Names that have been taken out of the config, and so must go.
    pub retired_names: BTreeSet<Name>,
    /// For a kubeconfig, the server that a new one names. Otherwise it is a certificate with its key beside it.
    pub server: Option<Endpoint>,
}

impl Leaf {
    fn pair(path: impl AsRef<Path>, ca: Ca, profile: Profile) -> Self {
        let path = Path::new(paths::PKI).join(path);
        Self { path, ca, profile, courtesy_names: BTreeSet::new(), retired_names: BTreeSet::new(), server: None }
    }

    fn kubeconfig(path: &str, server: Endpoint, profile: Profile) -> Self {
        Self { server: Some(server), ..Self::pair(Path::new(paths::KUBERNETES).join(path), Ca::Cluster, profile) }
    }

    fn also(self, names: &[Name]) -> Self {
        Self { courtesy_names: names.iter().cloned().collect(), ..self }
    }

    fn without(self, names: &[String]) -> Self {
        Self { retired_names: &named(names).collect::<BTreeSet<_>>() - &self.full_profile().names, ..self }
    }

    pub fn is(&self, path: &str) -> bool {
        self.path == Path::new(path)
    }

    pub fn is_in(&self, files: &FileSet) -> bool {
        files.contains_key(&self.path) && (self.server.is_some() || files.contains_key(&key_of(&self.path)))
    }

    pub fn full_profile(&self) -> Profile {
        self.profile.clone().names(self.courtesy_names.iter().cloned())
    }
}

fn named(names: &[String]) -> impl Iterator<Item = Name> {
    names.iter().map(|name| Name::new(name))
}

/// None on a worker, whose kubelet asks the cluster for its own.
pub fn leaves(settings: &Settings) -> Vec<Leaf> {
    let node = &settings.node;
    if node.role == Role::Worker {
        return Vec::new();
    }
    let client = |name| Profile::new(Usage::Client, name);
    let own = [Name::new(&node.name), Name::ip(node.address)];
    let aliases = aliases(settings);
    let loopback = ["localhost", "127.0.0.1", "::1"].map(Name::new);
    let etcd = Profile::new(Usage::Both, &node.name).names(own.clone()).names(loopback);
    let etcd = etcd.names([Name::new(&node.etcd_host)]);
    let api_server = Profile::new(Usage::Server, "kube-apiserver").names(own.clone()).names(api_names(settings));
    let kubelet = |usage| Profile::new(usage, &format!("{NODE_PREFIX}{}", node.name)).group(NODES);
    let (endpoint, local) = (|| settings.endpoint.clone(), || settings.local_api());

    let mut leaves = vec![
        Leaf::pair(API_SERVER_CERT, Ca::Cluster, api_server).also(&aliases).without(&settings.retired.api_names),
        Leaf::pair(KUBELET_CLIENT_OF_API_SERVER, Ca::Cluster, client("kube-apiserver-kubelet-client")),
        Leaf::pair(ETCD_CLIENT_OF_API_SERVER, Ca::Etcd, client("kube-apiserver-etcd-client")),
        Leaf::pair("front-proxy-client.crt", Ca::FrontProxy, client("front-proxy-client")),
        Leaf::pair(ETCD_SERVER_CERT, Ca::Etcd, etcd.clone().names(named(&settings.etcd.server_sans)))
            .also(&aliases)
            .without(&settings.retired.etcd_server_names),
        Leaf::pair(ETCD_PEER_CERT, Ca::Etcd, etcd.names(named(&settings.etcd.peer_sans)))
            .also(&aliases)
            .without(&settings.retired.etcd_peer_names),
        Leaf::pair("etcd/healthcheck-client.crt", Ca::Etcd, client("kube-etcd-healthcheck-client")),
        Leaf::kubeconfig(paths::ADMIN_CONF, endpoint(), client(ADMIN).group(CLUSTER_ADMINS)),
        Leaf::kubeconfig(paths::SUPER_ADMIN_CONF, endpoint(), client("kubernetes-super-admin").group(MASTERS)),
        Leaf::kubeconfig("controller-manager.conf", local(), client("system:kube-controller-manager")),
        Leaf::kubeconfig("scheduler.conf", local(), client("system:kube-scheduler")),
        Leaf::kubeconfig(paths::KUBELET_CONF, local(), kubelet(Usage::Client)),
    ];
    if settings.api_server.verify_kubelets {
        let serving = kubelet(Usage::Server).names(own.clone()).names(node.second_address.map(Name::ip));
        leaves.push(Leaf::pair(paths::KUBELET_SERVING_CERT, Ca::Cluster, serving).also(&aliases));
    }
    if let Some(konnectivity) = &settings.konnectivity {
        let serving =
            Profile::new(Usage::Server, "konnectivity-server").names([Name::new(&konnectivity.endpoint.host)]);
        leaves.push(Leaf::pair(paths::KONNECTIVITY_CERT, Ca::Cluster, serving).also(&own));
        leaves.push(Leaf::kubeconfig(paths::KONNECTIVITY_CONF, local(), client("system:konnectivity-server")));
    }
    leaves
}

/// What the host goes by, besides its Node's name and its first address.
pub fn aliases(settings: &Settings) -> Vec<Name> {
    let node = &settings.node;
    node.dns_names.iter().map(|name| Name::new(name)).chain(node.second_address.map(Name::ip)).collect()
}

/// The names that every API server of the cluster answers to.
pub fn api_names(settings: &Settings) -> Vec<Name> {
    let full = format!("kubernetes.default.svc.{}", settings.networking.dns_domain);
    let fixed = ["kubernetes", "kubernetes.default", "kubernetes.default.svc", &full, &settings.endpoint.host];
    let names = fixed.into_iter().chain(settings.api_server.extra_sans.iter().map(String::as_str)).map(Name::new);
    names.chain(settings.networking.service_subnets.first().map(first_address).map(Name::ip)).collect()
}

/// What one of the host's certificates names and the config does not.
pub fn unlisted_names(settings: &Settings, files: &FileSet, path: &str) -> Vec<String> {
    let held = files.get(Path::new(path)).and_then(|file| Chain::parse(&file.content).ok());
    let leaf = leaves(settings).into_iter().find(|leaf| leaf.is(path));
    let Some((held, leaf)) = held.zip(leaf) else { return Vec::new() };
    held.first().names.difference(&leaf.full_profile().names).map(Name::to_string).collect()
}

fn first_address(subnet: &IpNet) -> IpAddr {
    match subnet.network() {
        IpAddr::V4(network) => IpAddr::V4((network.to_bits() | 1).into()),
        IpAddr::V6(network) => IpAddr::V6((network.to_bits() | 1).into()),
    }
}
