//! From what a cluster has recorded of itself to the config's keys. Pure.

use std::{net::IpAddr, path::Path};

use serde_json::{Map, Value, json};

use super::{
    fit::{is_owned, items, set_values},
    leftovers::variables_as_patches,
};
use crate::{
    backup::pki_dir,
    config::{Endpoint, parse_duration, paths},
    etcd::{Member, members::url_host},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, ETCD, StaticPod},
};

const UPSTREAM: &str = "registry.k8s.io";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const DEFAULT_SOCKET: &str = "unix:///var/run/containerd/containerd.sock";
const SOCKET_ANNOTATION: &str = "kubeadm.alpha.kubernetes.io/cri-socket";

/// In kube-proxy's config a zero means "the default", except in these.
const ZERO_COUNTS: &[&str] = &[
    "maxPerCore",
    "min",
    "tcpCloseWaitTimeout",
    "tcpEstablishedTimeout",
    "oomScoreAdj",
    "masqueradeBit",
    "localhostNodePorts",
    "featureGates",
];

#[derive(Clone, Debug, Default)]
pub struct Records {
    /// kubeadm's ClusterConfiguration.
    pub kubeadm: Value,
    pub kubelet: Value,
    /// `None` where kube-proxy does not run.
    pub kube_proxy: Option<Value>,
    pub has_core_dns: bool,
    pub nodes: Vec<Value>,
    /// The control plane's pods, each with its Node's name. This host's come first, and from its disk.
    pub pods: Vec<(String, StaticPod)>,
    pub members: Vec<Member>,
    /// This host's Node.
    pub own: String,
    pub cri_socket: Option<String>,
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn is_control_plane(node: &Value) -> bool {
    [CONTROL_PLANE, "node-role.kubernetes.io/master"].iter().any(|role| node["metadata"]["labels"].get(role).is_some())
}

pub fn addresses(node: &Value) -> impl Iterator<Item = IpAddr> {
    let internal = items(&node["status"]["addresses"]).filter(|address| address["type"] == "InternalIP");
    internal.filter_map(|address| address["address"].as_str()?.parse().ok())
}

/// An image's repository, without the image's own name, and its tag.
pub fn image_parts(pod: &StaticPod) -> Option<(&str, &str)> {
    let (repository, name) = pod.images().next()?.split('@').next()?.rsplit_once('/')?;
    Some((repository, name.split_once(':')?.1))
}

impl Records {
    pub fn pod(&self, node: &str, component: &str) -> Option<&StaticPod> {
        let is_it = |pod: &StaticPod| pod.0["spec"]["containers"][0]["name"] == component || pod.name() == component;
        self.pods.iter().find(|(on, pod)| on == node && is_it(pod)).map(|(_, pod)| pod)
    }

    fn flag(&self, node: &str, component: &str, flag: &str) -> Option<&str> {
        self.pod(node, component)?.flag(flag)
    }

    fn own_flag(&self, component: &str, flag: &str) -> Option<&str> {
        self.flag(&self.own, component, flag)
    }

    pub fn control_planes(&self) -> impl Iterator<Item = &Value> {
        self.nodes.iter().filter(|node| is_control_plane(node) || self.pod(name_of(node), ETCD).is_some())
    }

    fn address(&self, node: &Value) -> Option<IpAddr> {
        let advertised = self.flag(name_of(node), API_SERVER, "advertise-address").and_then(|text| text.parse().ok());
        advertised.filter(|address: &IpAddr| !address.is_unspecified()).or_else(|| addresses(node).next())
    }

    fn member(&self, node: &Value) -> Option<&Member> {
        let name = self.flag(name_of(node), ETCD, "name").unwrap_or(name_of(node));
        let at_address =
            |member: &&Member| self.address(node).is_some_and(|it| member.hosts().contains(&it.to_string()));
        self.members.iter().find(|member| member.name == name).or_else(|| self.members.iter().find(at_address))
    }

    /// Members that no control-plane Node accounts for.
    pub fn stray_members(&self) -> impl Iterator<Item = &Member> {
        let is_placed = |id| self.control_planes().filter_map(|node| self.member(node)).any(|member| member.id == id);
        self.members.iter().filter(move |member| !is_placed(member.id))
    }

    /// A control-plane host's entry under `nodes`.
    pub fn entry(&self, node: &Value) -> Value {
        let (name, address, member) = (name_of(node), self.address(node), self.member(node));
        let etcd_host = member.and_then(|member| url_host(member.peer_urls.first()?));
        // The others come and go with the Node's health, or with a drain.
        let lasting = |taint: &&Value| !taint["key"].as_str().is_some_and(|key| key.starts_with("node.kubernetes.io/"));
        let taints = items(&node["spec"]["taints"]).filter(lasting).cloned().map(|mut taint| {
            taint.as_object_mut().map(|taint| taint.remove("timeAdded"));
            taint
        });
        let usual_taints = json!([{"key": CONTROL_PLANE, "effect": "NoSchedule"}]);
        let socket = node["metadata"]["annotations"][SOCKET_ANNOTATION].as_str().filter(|_| name != self.own);
        let entry = json!({
            "address": address,
            "etcdName": member.map(|member| &member.name).filter(|etcd_name| *etcd_name != name),
            "etcdHost": etcd_host.filter(|host| host.parse().ok() != address || address.is_none()),
            "taints": Some(taints.collect::<Value>()).filter(|taints| *taints != usual_taints),
            "criSocket": socket.filter(|socket| *socket != self.cri_socket.as_deref().unwrap_or(DEFAULT_SOCKET)),
        });
        entry
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, value.clone()))
            .collect()
    }

    pub fn own_api(&self) -> Option<Endpoint> {
        let node = self.nodes.iter().find(|node| name_of(node) == self.own)?;
        Some(Endpoint::new(self.address(node)?, self.port().unwrap_or(6443)))
    }

    fn port(&self) -> Option<u16> {
        self.own_flag(API_SERVER, "secure-port")?.parse().ok()
    }

    /// All but what only a comparison with kubeadm's own output can tell.
    pub fn config(&self) -> Value {
        let kubeadm = &self.kubeadm;
        let text = |pointer: &str| kubeadm.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
        let image = self.pod(&self.own, API_SERVER).and_then(image_parts);
        let repository = image.map(|(repository, _)| repository).filter(|repository| *repository != UPSTREAM);
        let pod_subnet = self.own_flag(CONTROLLER_MANAGER, "cluster-cidr").or(text("/networking/podSubnet"));
        let days = |pointer, usual| {
            let days = parse_duration(text(pointer)?).ok()?.as_secs().div_ceil(86_400);
            (days != usual).then(|| format!("{days}d"))
        };
        let is_ecdsa = kubeadm["featureGates"]["PublicKeysECDSA"] == true;
        let key_algorithm = if is_ecdsa { Some("ECDSA-P256") } else { text("/encryptionAlgorithm") };
        let nodes: Map<_, _> = self.control_planes().map(|node| (name_of(node).into(), self.entry(node))).collect();
        let mut config = json!({
            "version": 1,
            "clusterName": text("/clusterName").or(self.own_flag(CONTROLLER_MANAGER, "cluster-name")).unwrap_or("kubernetes"),
            "kubernetesVersion": image.map(|(_, tag)| tag).or(text("/kubernetesVersion")),
            "endpoint": text("/controlPlaneEndpoint").map(String::from).or(self.own_api().map(|api| api.to_string())),
            "networking": {
                "podSubnet": pod_subnet,
                "serviceSubnet": self.own_flag(API_SERVER, "service-cluster-ip-range"),
                "dnsDomain": text("/networking/dnsDomain").or(self.kubelet["clusterDomain"].as_str()),
            },
            "profiling": true,
            "criSocket": self.cri_socket.as_ref().filter(|socket| *socket != DEFAULT_SOCKET),
            "kubernetes": {"imageRepository": repository},
            "apiServer": {
                "port": self.port().filter(|port| *port != 6443),
                "extraSANs": kubeadm["apiServer"]["certSANs"],
                "audit": {"enabled": false},
                "gracefulShutdown": false,
                "encryptSecrets": false,
                "verifyKubelets": false,
            },
            "controllerManager": {},
            "scheduler": {},
            "etcd": {
                "dataDir": self.own_flag(ETCD, "data-dir").filter(|dir| *dir != "/var/lib/etcd"),
                "dataGuard": false,
                "serverSANs": kubeadm["etcd"]["local"]["serverCertSANs"],
                "peerSANs": kubeadm["etcd"]["local"]["peerCertSANs"],
                "imageRepository": text("/etcd/local/imageRepository").or(repository),
                "imageTag": text("/etcd/local/imageTag"),
                "extraArgs": arguments(ETCD, &kubeadm["etcd"]["local"]["extraArgs"]),
            },
            // kubeadm leaves the choice of the Node's address to the kubelet.
            "kubelet": {"extraArgs": {"node-ip": []}},
            "kubeProxy": match &self.kube_proxy {
                Some(config) => json!({"config": kube_proxy(config, pod_subnet)}),
                None => json!({"enabled": false}),
            },
            "coreDNS": {
                "enabled": (!self.has_core_dns || kubeadm["dns"]["disabled"] == true).then_some(false),
                "imageRepository": text("/dns/imageRepository").or(repository),
                "imageTag": text("/dns/imageTag"),
            },
            "certificates": {
                "approver": false,
                "directory": self.pod(&self.own, API_SERVER).and_then(|pod| pki_dir(&pod.0)).filter(|dir| *dir != Path::new(paths::PKI)),
                "keyAlgorithm": key_algorithm.filter(|algorithm| *algorithm != "RSA-2048"),
                "validity": days("/certificateValidityPeriod", 365),
                "caValidity": days("/caCertificateValidityPeriod", 3_650),
            },
            "nodes": nodes,
        });
        for (section, component) in [("apiServer", API_SERVER), ("controllerManager", ""), ("scheduler", "")] {
            config[section]["extraArgs"] = arguments(component, &kubeadm[section]["extraArgs"]);
            config[section]["extraVolumes"] = kubeadm[section]["extraVolumes"].clone();
        }
        config["patches"] = json!(Some(variables_as_patches(kubeadm)).filter(|patches| !patches.is_empty()));
        config
    }

    /// Where the cluster's kubelet config departs from the one that kubeadm makes by itself.
    pub fn kubelet_config(&self, stock: &Value) -> Value {
        let mut own = set_values(stock, &self.kubelet);
        own.remove("containerRuntimeEndpoint");
        own.into()
    }
}

/// kubeadm's `extraArgs`, a map before v1beta4 and a list since, as ours.
fn arguments(component: &str, theirs: &Value) -> Value {
    let listed = items(theirs).filter_map(|argument| Some((argument["name"].as_str()?, &argument["value"])));
    let mapped = theirs.as_object().into_iter().flatten().map(|(name, value)| (name.as_str(), value));
    let mut flags = crate::kubeadm::spelling::Flags::new();
    for (name, value) in listed.chain(mapped).filter(|(name, _)| !is_owned(component, name)) {
        flags.entry(name.into()).or_default().push(value.as_str().unwrap_or_default().into());
    }
    flags.iter().map(|(name, values)| (name, super::fit::one_or_many(values))).collect()
}

/// kubeadm uploads every field; this keeps those that somebody set.
fn kube_proxy(uploaded: &Value, pod_subnet: Option<&str>) -> Value {
    fn without_zeros(map: &mut Map<String, Value>) {
        let zeros = [json!(0), json!(false), json!(""), json!("0"), json!("0s"), json!({})];
        map.retain(|key, value| {
            if ZERO_COUNTS.contains(&key.as_str()) {
                return !value.is_null();
            }
            value.as_object_mut().map(without_zeros);
            !value.is_null() && !zeros.contains(value)
        });
    }
    let by_kubeadm = json!({
        "apiVersion": uploaded["apiVersion"],
        "kind": uploaded["kind"],
        "bindAddress": "0.0.0.0",
        "clientConnection": {"kubeconfig": "/var/lib/kube-proxy/kubeconfig.conf"},
        "clusterCIDR": pod_subnet,
    });
    let mut own = set_values(&by_kubeadm, uploaded);
    without_zeros(&mut own);
    own.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::{Config, Settings},
        etcd::Cluster,
    };

    fn records() -> Records {
        let node = |name: &str, address: &str, taints: Value| {
            json!({
                "metadata": {"name": name, "labels": {CONTROL_PLANE: ""}},
                "spec": {"taints": taints},
                "status": {"addresses": [{"type": "InternalIP", "address": address}]},
            })
        };
        let pod = |name: &str, flags: &[&str]| {
            let image = format!("mirror.example.org/k8s/{name}:v1.33.4");
            let container = json!({"name": name, "image": image, "command": ([&[name], flags].concat())});
            ("a".to_owned(), StaticPod(json!({"spec": {"containers": [container]}})))
        };
        Records {
            kubeadm: json!({"apiServer": {"extraArgs": [
                {"name": "a", "value": "1.30"}, {"name": "a", "value": "no"}, {"name": "secure-port", "value": "8443"},
            ]}}),
            kube_proxy: Some(json!({
                "kind": "KubeProxyConfiguration", "bindAddress": "0.0.0.0", "mode": "ipvs", "enableProfiling": false,
                "conntrack": {"maxPerCore": 0, "min": null, "udpTimeout": "0s"}, "featureGates": {"A": false},
            })),
            nodes: vec![
                node("a", "192.0.2.99", json!([{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}])),
                node("b", "10.0.0.2", json!([{"key": CONTROL_PLANE, "effect": "NoSchedule"}])),
                json!({"metadata": {"name": "worker"}}),
            ],
            pods: vec![
                pod(API_SERVER, &["--advertise-address=192.0.2.1", "--secure-port=8443"]),
                pod(ETCD, &["--name=cp1"]),
            ],
            members: Cluster::sketch("Lss").members,
            own: "a".into(),
            ..Records::default()
        }
    }

    #[test]
    fn hosts_are_described_by_what_they_advertise_and_by_their_members() {
        let records = records();
        let a = json!({"address": "192.0.2.1", "etcdName": "cp1", "etcdHost": "10.0.0.1", "taints": []});
        assert_eq!(records.config()["nodes"], json!({"a": a, "b": {"address": "10.0.0.2", "etcdName": "cp2"}}));
        assert_eq!(Vec::from_iter(records.stray_members().map(Member::label)), ["cp3"]);
    }

    #[test]
    fn the_result_is_a_valid_config_with_only_what_somebody_set() {
        let config = Config::compose("agent.yaml", records().config()).unwrap();
        let settings = Settings::for_tests(std::str::from_utf8(config.text()).unwrap(), "a");
        assert_eq!(settings.endpoint.to_string(), "192.0.2.1:8443");
        assert_eq!(json!(settings.tuning.api_server.extra_args), json!({"a": ["1.30", "no"]}));
        assert_eq!(settings.images.etcd_repository.as_deref(), Some("mirror.example.org/k8s"));
        let proxy = json!({"mode": "ipvs", "conntrack": {"maxPerCore": 0}, "featureGates": {"A": false}});
        assert_eq!(json!(settings.kube_proxy_config), proxy);
    }
}
