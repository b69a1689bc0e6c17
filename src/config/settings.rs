//! What the config means for one host, with its layers merged and its defaults filled in.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Addon, RebootWindow, Version, parts::*, remote::Ssh};

#[derive(Clone, Debug)]
pub struct Settings {
    pub cluster_name: String,
    /// The config's, or else the one that the caller found for it.
    pub kubernetes_version: Version,
    pub trial: Option<Trial>,
    pub endpoint: Endpoint,
    pub virtual_ip: Option<IpAddr>,
    pub has_local_balancer: bool,
    /// Whether the agent itself routes between the nodes' pods.
    pub routes_pods: bool,
    pub networking: Networking,
    pub node: Node,
    /// Every entry of `nodes`, in the file's order.
    pub nodes: Vec<ListedNode>,
    /// Cluster, role and node layers merged.
    pub tuning: Tuning,
    /// What every control-plane host has in common; only this is uploaded to the cluster.
    pub shared_tuning: Tuning,
    pub etcd: Etcd,
    pub api_server: ApiServer,
    pub certificates: Certificates,
    pub konnectivity: Option<Konnectivity>,
    pub backup: Option<Backup>,
    pub recovery: Recovery,
    pub notify: Option<Notify>,
    pub reboot_window: Option<RebootWindow>,
    pub metrics_address: Option<std::net::SocketAddr>,
    pub images: Images,
    pub feature_gates: BTreeMap<String, bool>,
    pub external_cloud_provider: bool,
    pub profiling: bool,
    pub hardening: Option<Hardening>,
    pub status_port: Option<u16>,
    pub retired: Retired,
    /// In the order in which they apply.
    pub addons: Vec<Addon>,
    pub kube_proxy_config: Object,
    /// The cluster layer's alone, since workers download it too.
    pub shared_kubelet_config: Object,
    pub(super) digest: String,
}

/// The API server, the controller manager and the scheduler are of the next minor, and emulate the cluster's.
#[derive(Clone, Debug)]
pub struct Trial {
    pub programs: Version,
    /// Of their images.
    pub tag: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Hardening {
    Cis,
}

/// What the host's applied config has and these settings lack. Any other name that is in a certificate and not in the
/// settings was added by hand, and stays.
#[derive(Clone, Debug, Default)]
pub struct Retired {
    pub api_names: Vec<String>,
    pub etcd_server_names: Vec<String>,
    pub etcd_peer_names: Vec<String>,
    pub endpoint: Option<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn new(host: impl ToString, port: u16) -> Self {
        Self { host: host.to_string(), port }
    }

    pub fn url(&self) -> String {
        format!("https://{self}")
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Clone, Debug)]
pub struct Networking {
    pub pod_subnets: Vec<IpNet>,
    /// One, or two for dual-stack; the first is the primary family.
    pub service_subnets: Vec<IpNet>,
    pub dns_domain: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    #[serde(alias = "controlPlane")]
    ControlPlane,
    Worker,
}

#[derive(Clone, Debug)]
pub struct Node {
    /// The Node object's name.
    pub name: String,
    pub role: Role,
    /// Whether `nodes` has an entry for this host.
    pub listed: bool,
    pub address: IpAddr,
    /// The other family's address, on a dual-stack host.
    pub second_address: Option<IpAddr>,
    /// Every DNS name of the host: the Node's name, the host name, and that completed by `domain`.
    pub dns_names: Vec<String>,
    pub labels: BTreeMap<String, String>,
    /// Kubernetes `Taint` objects; the default for a control plane is its NoSchedule taint.
    pub taints: Vec<Value>,
    pub provider_id: Option<String>,
    /// The socket's path on the host.
    pub cri_socket: PathBuf,
    pub etcd_name: String,
    /// The host in the member's URLs: the address unless the config names another.
    pub etcd_host: String,
}

#[derive(Clone, Debug)]
pub struct ListedNode {
    pub name: String,
    pub role: Role,
    /// Where to reach it: its address, or else its name completed by `domain`.
    pub host: String,
    pub etcd_name: String,
    pub etcd_host: String,
    /// Its key under `nodes`.
    pub key: String,
    pub ssh: Ssh,
}

/// The settings that layer.
#[derive(Clone, Debug, Default)]
pub struct Tuning {
    pub components: Vec<Component>,
    pub sysctls: BTreeMap<String, String>,
    pub ignore_preflight_errors: Vec<String>,
    pub pull_policy: PullPolicy,
    pub kube_proxy: bool,
    pub core_dns: bool,
    pub api_server: Process,
    pub controller_manager: Process,
    pub scheduler: Process,
    pub etcd: Process,
    pub kubelet_args: Args,
    pub kubelet_config: Object,
    /// In the order in which they apply.
    pub patches: Vec<Patch>,
    pub files: BTreeMap<PathBuf, ExtraFile>,
    pub static_pods: BTreeMap<String, Object>,
}

/// What is left out is kubeadm's default.
#[derive(Clone, Debug)]
pub struct Images {
    /// The version with its vendor's suffix, if it has one.
    pub kubernetes_tag: String,
    pub kubernetes_repository: Option<String>,
    pub etcd_repository: Option<String>,
    pub core_dns_repository: Option<String>,
    pub core_dns_tag: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PullPolicy {
    Always,
    #[default]
    IfNotPresent,
    Never,
}

/// A binary or an archive to install on the host.
#[derive(Clone, Debug)]
pub struct Component {
    pub name: String,
    pub source: Source,
    /// Lower-case hex.
    pub sha256: String,
    /// The binary's path, or the folder that an archive is unpacked into.
    pub path: PathBuf,
    /// A `.tar` or `.tar.gz`.
    pub archive: bool,
}

#[derive(Clone, Debug)]
pub enum Source {
    Url(String),
    File(PathBuf),
}

#[derive(Clone, Debug)]
pub struct Etcd {
    /// On the host.
    pub data_dir: PathBuf,
    /// The same folder as etcd sees it, which differs if a volume maps it.
    pub data_dir_in_pod: PathBuf,
    /// On the host, if `--wal-dir` keeps the write-ahead log outside the data folder.
    pub wal_dir: Option<PathBuf>,
    pub server_sans: Vec<String>,
    pub peer_sans: Vec<String>,
    /// A mount point that holds `data_dir`. While nothing is mounted there the host is not taken for blank.
    pub volume: Option<PathBuf>,
    pub image_tag: Option<String>,
    /// Whether etcd's pod waits for `<data_dir>/member` to exist.
    pub data_guard: bool,
}

#[derive(Clone, Debug)]
pub struct ApiServer {
    pub port: u16,
    pub extra_sans: Vec<String>,
    /// How long the server keeps serving after it has reported unready.
    pub drain: Duration,
    pub encrypt_secrets: bool,
    /// No key of the config: the running server does not encrypt, and only a rotation may change that.
    pub awaits_encryption: bool,
    pub verify_kubelets: bool,
    pub aws_iam: Option<AwsIam>,
    /// Without it `drain` is zero.
    pub graceful_shutdown: bool,
    pub audit: Audit,
    pub admission: Option<Object>,
    pub service_account: ServiceAccount,
    pub token_webhook: Option<Webhook>,
}

#[derive(Clone, Debug)]
pub struct Certificates {
    /// Where the PKI really is. The agent always reaches it as `paths::PKI`.
    pub directory: PathBuf,
    pub key_algorithm: KeyAlgorithm,
    pub validity: Duration,
    pub ca_validity: Duration,
    /// Whether control-plane hosts approve the kubelets' serving certificates.
    pub approver: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum KeyAlgorithm {
    #[serde(rename = "RSA-2048")]
    Rsa2048,
    #[serde(rename = "RSA-3072")]
    Rsa3072,
    #[serde(rename = "RSA-4096")]
    Rsa4096,
    #[serde(rename = "ECDSA-P256")]
    EcdsaP256,
}

#[derive(Clone, Debug)]
pub struct Konnectivity {
    pub version: String,
    /// Where agents dial the servers: `konnectivity.host`, or else the fixed address of the servers' Service.
    pub endpoint: Endpoint,
    /// Holds `proxy-server` and `proxy-agent`.
    pub image_repository: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backup {
    pub repository: String,
    /// `None` leaves it to restic's own variables.
    pub password: Option<Password>,
    /// A host file of `NAME=value` lines for restic's backend.
    pub environment_file: Option<PathBuf>,
    /// More such variables, from KubeZero's config.
    pub variables: BTreeMap<String, super::Content>,
    pub keep: Option<GivenCounts>,
    pub is_continuous: bool,
    pub keep_stream: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Password {
    File(PathBuf),
    /// Runs on the host and prints the password.
    Command(Vec<String>),
}

/// A count that is left out has its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GivenCounts {
    pub last: Option<u32>,
    pub hourly: Option<u32>,
    pub daily: Option<u32>,
    pub weekly: Option<u32>,
    pub monthly: Option<u32>,
}

impl GivenCounts {
    pub fn or(self, defaults: Keep) -> Keep {
        Keep {
            last: self.last.unwrap_or(defaults.last),
            hourly: self.hourly.unwrap_or(defaults.hourly),
            daily: self.daily.unwrap_or(defaults.daily),
            weekly: self.weekly.unwrap_or(defaults.weekly),
            monthly: self.monthly.unwrap_or(defaults.monthly),
        }
    }
}

/// For the config's digest, which hosts of different releases compare. There a count that is left out is 0.
impl Serialize for GivenCounts {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.or(Keep::default()).serialize(serializer)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Keep {
    pub last: u32,
    pub hourly: u32,
    pub daily: u32,
    pub weekly: u32,
    pub monthly: u32,
}

impl Keep {
    /// With `last`, a backup taken by hand outlives the next one of that hour.
    pub const DEFAULT: Self = Self { last: 3, hourly: 24, daily: 7, weekly: 0, monthly: 0 };
}

#[derive(Clone, Debug)]
pub struct Recovery {
    /// Whether `up` may restore a cluster that is gone.
    pub auto_restore: bool,
    /// How long nothing may have answered, and no backup arrived, before it does.
    pub restore_grace: Duration,
    /// How long `up` waits while it cannot tell what to do.
    pub patience: Duration,
    /// A joining host evicts a member that has been dead for this long.
    pub evict_after: Option<Duration>,
    pub repairs_itself: bool,
}

impl Networking {
    /// The address that lies `offset` into the primary Service subnet: 1 is the API's, 10 the DNS's.
    pub fn service_address(&self, offset: usize) -> Option<IpAddr> {
        let subnet = self.service_subnets.first()?;
        subnet.hosts().filter(|address| *address != subnet.network()).nth(offset.checked_sub(1)?)
    }
}

impl Settings {
    /// A hash of what the config means and of the version in use. It is the same on every host.
    pub fn shared_digest(&self) -> String {
        self.digest.clone()
    }

    /// These settings as the successor of those that the host has.
    pub fn succeeding(mut self, old: &Self) -> Self {
        let gone = |old: &[String], new: &[String]| old.iter().filter(|it| !new.contains(it)).cloned().collect();
        let api_names = |it: &Self| [&it.api_server.extra_sans[..], std::slice::from_ref(&it.endpoint.host)].concat();
        self.retired = Retired {
            api_names: gone(&api_names(old), &api_names(&self)),
            etcd_server_names: gone(&old.etcd.server_sans, &self.etcd.server_sans),
            etcd_peer_names: gone(&old.etcd.peer_sans, &self.etcd.peer_sans),
            endpoint: (old.endpoint != self.endpoint).then(|| old.endpoint.clone()),
        };
        self
    }

    pub fn has_continuous_backup(&self) -> bool {
        self.backup.as_ref().is_some_and(|backup| backup.is_continuous)
    }

    pub fn approves_kubelets(&self) -> bool {
        self.certificates.approver && self.api_server.verify_kubelets
    }

    /// The addresses among the API server's extra names. The virtual IP is one, and so is any earlier one that is kept.
    pub fn extra_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let is_of_a_node = |name: &&String| self.nodes.iter().any(|node| node.host == **name);
        let names = self.api_server.extra_sans.iter().filter(move |name| !is_of_a_node(name));
        names.filter_map(|name| name.parse().ok()).filter(|it: &IpAddr| !it.is_loopback() && *it != self.node.address)
    }

    /// This host's own API server.
    pub fn local_api(&self) -> Endpoint {
        Endpoint::new(self.node.address, self.api_server.port)
    }

    /// The balancer on this host's loopback, if there is one.
    pub fn balancer(&self) -> Option<Endpoint> {
        self.has_local_balancer.then(|| Endpoint::new(Ipv4Addr::LOCALHOST, BALANCER_PORT))
    }

    pub fn etcd_peer_url(&self) -> String {
        Endpoint::new(&self.node.etcd_host, ETCD_PEER_PORT).url()
    }

    pub fn etcd_client_url(&self) -> String {
        Endpoint::new(&self.node.etcd_host, ETCD_CLIENT_PORT).url()
    }

    pub fn control_planes(&self) -> impl Iterator<Item = &ListedNode> {
        self.nodes.iter().filter(|node| node.role == Role::ControlPlane)
    }
}

pub const ETCD_CLIENT_PORT: u16 = 2379;
pub const ETCD_PEER_PORT: u16 = 2380;
pub const BALANCER_PORT: u16 = 7445;
