//! The documents of kubeadm's config file.

use serde_json::{Value, json};

use super::{
    api_server, cis, compact,
    flags::{Flags, comma_separated, go_duration},
    merged,
};
use crate::{
    config::{Object, Process, Role, Settings, Tuning, Volume, paths},
    kubeadm::minor::{KUBE_PROXY_API, KUBEADM_API, KUBELET_API},
};

pub fn for_host(settings: &Settings) -> [Value; 4] {
    [
        init(settings),
        cluster(settings, &settings.tuning, etcd_identity(settings)),
        own_kubelet(settings),
        kube_proxy(settings),
    ]
}

/// kubeadm uploads all but the first, so they hold nothing of one host.
pub fn shared(settings: &Settings) -> [Value; 4] {
    let kubelet = kubelet(settings, &settings.shared_kubelet_config, true);
    [init(settings), cluster(settings, &settings.shared_tuning, Flags::default()), kubelet, kube_proxy(settings)]
}

pub fn join(settings: &Settings, token: &str, ca_pins: &[String]) -> Value {
    json!({
        "apiVersion": KUBEADM_API,
        "kind": "JoinConfiguration",
        "discovery": {
            "bootstrapToken": {"apiServerEndpoint": settings.endpoint.to_string(), "token": token, "caCertHashes": ca_pins},
        },
        "nodeRegistration": registration(settings),
        "patches": {"directory": paths::KUBEADM_PATCHES},
    })
}

fn init(settings: &Settings) -> Value {
    json!({
        "apiVersion": KUBEADM_API,
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": settings.node.address, "bindPort": settings.api_server.port},
        "nodeRegistration": registration(settings),
        "patches": {"directory": paths::KUBEADM_PATCHES},
    })
}

fn registration(settings: &Settings) -> Value {
    let Settings { node, tuning, .. } = settings;
    let mut flags = Flags::default();
    flags.set_list("node-ip", [Some(node.address), node.second_address].into_iter().flatten());
    let labels = node.labels.iter().filter(|(key, _)| kubelet_may_set(key));
    flags.set_list("node-labels", labels.map(|(key, value)| format!("{key}={value}")));
    flags.set_list("provider-id", &node.provider_id);
    if settings.external_cloud_provider {
        flags.set("cloud-provider", "external");
    }
    json!({
        "name": node.name,
        "criSocket": format!("unix://{}", node.cri_socket.display()),
        "taints": node.taints,
        "kubeletExtraArgs": flags.with(&tuning.kubelet_args),
        "ignorePreflightErrors": tuning.ignore_preflight_errors,
        "imagePullPolicy": tuning.pull_policy,
    })
}

/// The kubelet refuses to start with any other label in Kubernetes' own namespaces.
fn kubelet_may_set(label: &str) -> bool {
    const ALLOWED: &[&str] = &[
        "kubernetes.io/hostname",
        "kubernetes.io/arch",
        "kubernetes.io/os",
        "topology.kubernetes.io/region",
        "topology.kubernetes.io/zone",
    ];
    let Some((prefix, _)) = label.split_once('/') else { return true };
    let within = |domain: &str| prefix.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    !(within("kubernetes.io") || within("k8s.io"))
        || within("node.kubernetes.io")
        || within("kubelet.kubernetes.io")
        || ALLOWED.contains(&label)
}

/// kubeadm names the member after the Node and advertises its address; these say otherwise where the config does.
fn etcd_identity(settings: &Settings) -> Flags {
    let (node, mut flags) = (&settings.node, Flags::default());
    if node.etcd_name != node.name || node.etcd_host != node.address.to_string() {
        flags.set("name", &node.etcd_name);
        flags.set("advertise-client-urls", settings.etcd_client_url());
        flags.set("initial-advertise-peer-urls", settings.etcd_peer_url());
        flags.set("initial-cluster", format!("{}={}", node.etcd_name, settings.etcd_peer_url()));
    }
    flags
}

fn cluster(settings: &Settings, tuning: &Tuning, etcd_flags: Flags) -> Value {
    let Settings { images, networking, certificates, .. } = settings;
    let mut api_server =
        component(api_server::flags(settings), api_server::volumes(settings, tuning), &tuning.api_server);
    api_server["certSANs"] = json!(settings.api_server.extra_sans);
    let mut controller_flags = Flags::control_plane(settings);
    // A new leader asks for a token for each controller. With the stock burst of 30 that takes 5 s.
    if settings.api_server.graceful_shutdown {
        controller_flags.set("kube-api-burst", 150);
    }
    if settings.external_cloud_provider {
        controller_flags.set("cloud-provider", "external");
    }
    cis::controller_manager(settings, &mut controller_flags);
    let unless_empty = |names: &[String]| (!names.is_empty()).then(|| json!(names));
    compact(json!({
        "apiVersion": KUBEADM_API,
        "kind": "ClusterConfiguration",
        "certificatesDir": Some(&certificates.directory).filter(|directory| directory.as_os_str() != paths::PKI),
        "clusterName": settings.cluster_name,
        "kubernetesVersion": images.kubernetes_tag,
        "controlPlaneEndpoint": settings.endpoint.to_string(),
        "imageRepository": images.kubernetes_repository,
        "encryptionAlgorithm": certificates.key_algorithm,
        "certificateValidityPeriod": go_duration(certificates.validity),
        "caCertificateValidityPeriod": go_duration(certificates.ca_validity),
        "networking": {
            "podSubnet": comma_separated(&networking.pod_subnets),
            "serviceSubnet": comma_separated(&networking.service_subnets),
            "dnsDomain": networking.dns_domain,
        },
        "apiServer": api_server,
        "controllerManager": component(controller_flags, vec![], &tuning.controller_manager),
        "scheduler": component(Flags::control_plane(settings), vec![], &tuning.scheduler),
        "etcd": {
            "local": {
                "dataDir": settings.etcd.data_dir_in_pod,
                "serverCertSANs": unless_empty(&settings.etcd.server_sans),
                "peerCertSANs": unless_empty(&settings.etcd.peer_sans),
                "imageRepository": images.etcd_repository,
                "imageTag": settings.etcd.image_tag,
                "extraArgs": etcd_flags.with(&tuning.etcd.extra_args),
            },
        },
        "dns": {
            "disabled": !tuning.core_dns,
            "imageRepository": images.core_dns_repository,
            "imageTag": images.core_dns_tag,
        },
        "proxy": {"disabled": !tuning.kube_proxy},
    }))
}

fn component(flags: Flags, mut volumes: Vec<Volume>, extra: &Process) -> Value {
    // A pod cannot have two mounts at one path, or two volumes of one name; the operator's wins.
    let clash = |a: &Volume, b: &Volume| a.name == b.name || a.mounted_at() == b.mounted_at();
    volumes.retain(|own| !extra.extra_volumes.iter().any(|theirs| clash(own, theirs)));
    let volumes = volumes.iter().chain(&extra.extra_volumes).map(|volume| {
        let mut entry = compact(json!(volume));
        entry["mountPath"] = json!(volume.mounted_at());
        entry
    });
    json!({"extraArgs": flags.with(&extra.extra_args), "extraVolumes": volumes.collect::<Value>()})
}

/// On a control plane the agent issues the serving certificate; a worker asks the cluster for one.
pub fn own_kubelet(settings: &Settings) -> Value {
    kubelet(settings, &settings.tuning.kubelet_config, settings.node.role == Role::Worker)
}

fn kubelet(settings: &Settings, config: &Object, requests_certificate: bool) -> Value {
    let mut base = component_config(settings, KUBELET_API, "KubeletConfiguration");
    if requests_certificate && settings.api_server.verify_kubelets {
        base["serverTLSBootstrap"] = true.into();
    }
    cis::kubelet(settings, &mut base, !requests_certificate && settings.api_server.verify_kubelets);
    merged(base, config)
}

fn kube_proxy(settings: &Settings) -> Value {
    merged(component_config(settings, KUBE_PROXY_API, "KubeProxyConfiguration"), &settings.kube_proxy_config)
}

fn component_config(settings: &Settings, api: &str, kind: &str) -> Value {
    let gates = Some(&settings.feature_gates).filter(|gates| !gates.is_empty());
    compact(json!({"apiVersion": api, "kind": kind, "featureGates": gates}))
}
