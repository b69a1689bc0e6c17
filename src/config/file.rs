//! The file's keys and their defaults. The comments here are the descriptions in the JSON Schema.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    GivenCounts, Hardening, KeyAlgorithm, PullPolicy, Role, addons,
    parts::*,
    paths,
    remote::{Downloads, SshEntry},
    values::*,
    window::RebootWindow,
};

pub const FORMAT: u32 = 1;
const DAY: u64 = 86_400;

const fn seconds(count: u64) -> Span {
    Span(Duration::from_secs(count))
}

const STATUS_PORT: PortOrOff = PortOrOff(Some(9480));

// Hosts of different releases compare a digest of these sections. So a key that is added to them is serialized only
// when it is set.

// Everything but `roles` and `nodes`, with a host's layers laid over it.
section!(File {
    /// The version of this file's format.
    version: u32 = FORMAT,
    /// Names the cluster in kubeconfigs and backups.
    cluster_name: Option<Name>,
    /// Where clients reach the API servers, as host:port.
    endpoint: Option<HostPort>,
    /// An address that one ready control-plane host holds. It is the default endpoint.
    #[serde(rename = "virtualIP", skip_serializing_if = "Option::is_none")]
    virtual_ip: Option<Address>,
    /// Whether workers and kube-proxy reach the API servers through a balancer on their own loopback.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    local_balancer: bool,
    /// A pod network that the agent runs itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pod_network: Option<PodNetwork>,
    /// How `agent apply` reaches every host.
    #[serde(skip_serializing)]
    ssh: SshEntry,
    /// Where `agent apply` and `agent bundle` get programs and images.
    #[serde(skip_serializing)]
    downloads: Downloads,
    /// All three numbers, as in v1.33.4.
    // The digest takes the version in use, and only the suffix from here.
    #[serde(skip_serializing)]
    kubernetes_version: Option<Release>,
    /// Whether a new minor's programs run as the old minor, so that the cluster can go back.
    // The digest has it only while it has an effect.
    #[serde(skip_serializing)]
    trial: bool,
    /// Completes host names that have no dot.
    domain: Option<DnsName>,
    cloud_provider: Option<CloudProvider>,
    /// For every Kubernetes component.
    feature_gates: BTreeMap<Name, bool>,
    /// Whether the control plane serves /debug/pprof.
    profiling: bool,
    /// Flags and file modes that meet a benchmark.
    #[serde(skip_serializing_if = "Option::is_none")]
    hardening: Option<Hardening>,
    /// Where each control-plane host tells the others its status and its log, or `off`.
    #[serde(skip_serializing_if = "is_usual_status_port")]
    status_port: PortOrOff = STATUS_PORT,
    networking: Networking,
    images: Images,
    kubernetes: Kubernetes,
    api_server: ApiServer,
    controller_manager: Process,
    scheduler: Process,
    etcd: Etcd,
    kubelet: Kubelet,
    kube_proxy: KubeProxy,
    #[serde(rename = "coreDNS")]
    core_dns: CoreDns,
    konnectivity: Konnectivity,
    certificates: Certificates,
    backup: Option<Backup>,
    recovery: Recovery,
    /// Who is told of faults and repairs.
    #[serde(skip_serializing_if = "Option::is_none")]
    notify: Option<Notify>,
    /// When hosts that need a reboot take turns by themselves.
    #[serde(skip_serializing_if = "Option::is_none")]
    reboot_window: Option<RebootWindow>,
    /// Where each control-plane host serves /metrics, as in 0.0.0.0:9479.
    #[serde(skip_serializing_if = "Option::is_none")]
    metrics_address: Option<ListenAddress>,
    /// What to put into the cluster, in order.
    // Not in the digest: they change no host.
    #[serde(skip_serializing)]
    addons: Vec<addons::Entry>,
    labels: BTreeMap<LabelKey, LabelValue>,
    /// In place of the default, which on a control plane is its NoSchedule taint.
    taints: Option<Vec<Taint>>,
    cri_socket: Socket = Socket("/var/run/containerd/containerd.sock".into()),
    /// kubeadm's patches, applied in order.
    patches: Vec<Patch>,
    /// Files to write, by their path on the host.
    files: BTreeMap<HostPath, ExtraFile>,
    /// Pods for the kubelet to run, by name.
    static_pods: BTreeMap<ObjectName, Object>,
    sysctls: BTreeMap<Sysctl, Line>,
    /// Names of kubeadm's preflight checks.
    ignore_preflight_errors: Vec<Word>,
    /// Binaries and archives to install on the host.
    components: Vec<Component>,
});

fn is_usual_status_port(port: &PortOrOff) -> bool {
    *port == STATUS_PORT
}

fn is_usual_pki(directory: &HostPath) -> bool {
    directory.0.as_os_str() == paths::PKI
}

// What an entry of `nodes` has besides its layer.
section!(Node {
    /// The Node's name, by default the entry's.
    name: Option<DnsName>,
    role: Role = Role::ControlPlane,
    /// By default that of the default route. A dual-stack host may have one of each family.
    address: List<Address>,
    #[serde(rename = "providerID")]
    provider_id: Option<Word>,
    /// The etcd member's name, by default the Node's.
    etcd_name: Option<Name>,
    /// The host in the etcd member's URLs, by default the address.
    etcd_host: Option<HostName>,
    /// How `agent apply` reaches this host.
    #[serde(skip_serializing)]
    ssh: SshEntry,
});

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PodNetwork {
    Routed,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CloudProvider {
    External,
}

section!(Networking {
    /// One subnet, or one of each family.
    pod_subnet: List<Subnets>,
    /// One subnet, or one of each family; the first is the primary.
    service_subnet: List<Subnets>,
    dns_domain: DnsName = DnsName("cluster.local".into()),
});

section!(Images {
    /// For Kubernetes, etcd and CoreDNS alike.
    repository: Option<Repository>,
    /// For Kubernetes, etcd and CoreDNS alike.
    tag: Option<Tag>,
    pull_policy: PullPolicy,
});

section!(Kubernetes {
    image_repository: Option<Repository>,
    image_tag: Option<Tag>,
});

section!(ApiServer {
    /// The port that each host's API server listens on.
    port: u16 = DEFAULT_API_PORT,
    #[serde(rename = "extraSANs")]
    extra_sans: List<San>,
    graceful_shutdown: bool = true,
    /// How long a stopping server keeps serving after it has reported unready.
    drain_time: Span = seconds(2),
    encrypt_secrets: bool = true,
    verify_kubelets: bool = true,
    audit: Audit,
    /// An AdmissionConfiguration.
    admission: Option<Object>,
    service_account: ServiceAccount,
    /// A server that answers TokenReviews.
    token_webhook: Option<Webhook>,
    aws_iam: Option<AwsIam>,
    extra_args: Args,
    extra_volumes: Vec<Volume>,
});

section!(Etcd {
    image_repository: Option<Repository>,
    image_tag: Option<Tag>,
    data_dir: HostPath = HostPath("/var/lib/etcd".into()),
    /// A mount point that holds dataDir.
    volume: Option<HostPath>,
    /// Keeps etcd from starting while its data is missing.
    data_guard: bool = true,
    /// More names and addresses for the certificate that clients see.
    #[serde(rename = "serverSANs", skip_serializing_if = "List::is_empty")]
    server_sans: List<San>,
    /// More names and addresses for the certificate that other members see.
    #[serde(rename = "peerSANs", skip_serializing_if = "List::is_empty")]
    peer_sans: List<San>,
    extra_args: Args,
    extra_volumes: Vec<Volume>,
});

section!(Kubelet {
    extra_args: Args,
    /// Merged into the KubeletConfiguration.
    config: Object,
});

section!(KubeProxy {
    enabled: bool = true,
    /// Merged into the KubeProxyConfiguration.
    config: Object,
});

section!(CoreDns {
    enabled: bool = true,
    image_repository: Option<Repository>,
    image_tag: Option<Tag>,
});

section!(Konnectivity {
    enabled: bool,
    version: Tag = Tag("v0.36.0".into()),
    /// Where agents dial the servers, by default a Service.
    host: Option<HostName>,
    port: u16 = 8132,
    image_repository: Option<Repository>,
});

section!(Certificates {
    /// kubeadm's certificatesDir. /etc/kubernetes/pki becomes a link to it.
    #[serde(skip_serializing_if = "is_usual_pki")]
    directory: HostPath = HostPath(paths::PKI.into()),
    key_algorithm: KeyAlgorithm = KeyAlgorithm::Rsa2048,
    validity: Span = seconds(365 * DAY),
    ca_validity: Span = seconds(3_650 * DAY),
    /// Whether control-plane hosts approve the kubelets' serving certificates.
    approver: bool = true,
});

section!(required Backup {
    /// A restic repository.
    repository: Line,
    password_file: Option<HostPath>,
    /// A program and its arguments; it prints the password.
    password_command: Option<List<Text>>,
    /// NAME=value lines for restic's backend.
    environment_file: Option<HostPath>,
    /// By default the last 3, 24 hourly and 7 daily. A count that is left out keeps its default.
    keep: Option<GivenCounts>,
    /// Whether every write goes to the repository as it happens, so that any moment can be restored.
    #[serde(skip_serializing_if = "Option::is_none")]
    continuous: Option<bool>,
    /// How far back any moment can be restored. By default 72h.
    #[serde(skip_serializing_if = "Option::is_none")]
    keep_stream: Option<Span>,
});

section!(Recovery {
    /// Whether `up` may restore a cluster that is gone.
    auto_restore: bool,
    restore_grace: Span = seconds(120),
    /// How long `up` waits while it cannot tell what to do, and a worker for the control plane's upgrade.
    patience: Span = seconds(600),
    /// A joining host evicts a member that has been dead for this long.
    evict_after: SpanOrOff = SpanOrOff(None),
    /// Whether a host repairs its own damage with no command. By default true.
    #[serde(skip_serializing_if = "Option::is_none")]
    self_repair: Option<bool>,
});

section!(required Taint {
    key: LabelKey,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<LabelValue>,
    effect: TaintEffect,
});

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

section!(required Component {
    name: Name,
    url: Option<Url>,
    /// A file on the host, in place of a URL.
    file: Option<HostPath>,
    sha256: Sha256,
    /// The binary's path, or the folder that an archive is unpacked into.
    path: HostPath,
    /// Whether it is a .tar or .tar.gz.
    #[serde(default)]
    archive: bool,
});

/// An entry of `nodes`.
#[derive(Clone, serde::Serialize)]
pub struct Entry {
    /// As the file spells it.
    #[serde(skip)]
    pub key: String,
    pub hostname: String,
    pub node: Node,
    /// Only where the entry has a layer of its own.
    pub file: Option<Box<File>>,
}
