//! The config file, parsed once into valid types.

pub mod addons;
mod check;
mod compose;
mod error;
mod etcd_mounts;
pub mod facts;
mod file;
mod identity;
pub mod kubezero;
mod layers;
mod parts;
pub mod paths;
pub mod remote;
mod resolve;
mod settings;
#[cfg(test)]
pub mod tests;
mod tree;
mod usable;
pub mod values;
mod version;
mod window;
pub mod yaml;

use std::fmt;

pub use addons::Addon;
pub use error::{ConfigError, nearest};
use error::{Fault, require};
pub use identity::Identity;
use layers::Layers;
pub use layers::schema;
pub use parts::*;
pub use resolve::KONNECTIVITY_SERVICE_OFFSET;
use serde_json::json;
pub use settings::*;
use tree::Tree;
pub use values::parse_duration;
pub use version::{Version, image_tag};
pub use window::RebootWindow;

pub const MAX_BYTES: usize = 1 << 20;

/// A valid config of a whole cluster.
#[derive(Clone)]
pub struct Config {
    name: String,
    text: Vec<u8>,
    tree: Tree,
    layers: Layers,
    cluster_name: String,
    endpoint: Endpoint,
    kubernetes_version: Option<Version>,
    nodes: Vec<ListedNode>,
    /// Where it stands for a file of KubeZero's: that file's variables for restic.
    kubezero: Option<std::collections::BTreeMap<String, Content>>,
}

impl Config {
    /// Checks every layer and every listed node. `name` is the file's, for messages.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, ConfigError> {
        let tree = read_tree(bytes).map_err(|fault| fault.in_file(name))?;
        Self::from_tree(name, bytes, &tree).map_err(|fault| fault.locate(&tree).in_file(name))
    }

    fn from_tree(name: &str, bytes: &[u8], tree: &Tree) -> Result<Self, Fault> {
        let layers = Layers::read(tree)?;
        let file = &layers.cluster;
        let missing = |example| Fault::at(&[], format!("a required key is missing; add a line such as `{example}`"));
        let cluster_name = file.cluster_name.clone().ok_or_else(|| missing("clusterName: prod"))?.0;
        let virtual_ip = file.virtual_ip.as_ref().map(|address| (address.0.to_string(), file.api_server.port));
        let endpoint = file.endpoint.clone().map(|endpoint| endpoint.0).or(virtual_ip);
        let (host, port) = endpoint.ok_or_else(|| missing("endpoint: api.example.org:6443"))?;
        let networking = resolve::networking(file);
        let nodes: Vec<_> = layers.nodes.iter().map(|entry| entry.listed(file, &networking)).collect();
        check::nodes(&layers.nodes, &nodes, &networking)?;
        check::own_network(file, &nodes, &networking)?;
        Ok(Self {
            name: name.into(),
            text: bytes.into(),
            tree: tree.clone(),
            cluster_name,
            endpoint: Endpoint { host, port },
            kubernetes_version: resolve::release(file)?.map(|(version, _)| version),
            nodes,
            layers,
            kubezero: None,
        })
    }

    /// The defaults, for a host that has no file.
    pub fn minimal(cluster_name: &str, endpoint: impl ToString) -> Result<Self, ConfigError> {
        let text = format!("clusterName: {}\nendpoint: {}\n", json!(cluster_name), json!(endpoint.to_string()));
        Self::parse("the default config", text.as_bytes())
    }

    /// The bytes that it was read from.
    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn cluster_name(&self) -> &str {
        &self.cluster_name
    }

    pub fn kubernetes_version(&self) -> Option<Version> {
        self.kubernetes_version
    }

    /// What a cluster that is at `running` has after an upgrade. During a trial it stays as it is.
    pub fn version_after(&self, running: Version) -> Version {
        match self.kubernetes_version {
            Some(stated) if !(self.asks_for_trial() && stated.minor > running.minor) => stated,
            _ => running,
        }
    }

    pub fn asks_for_trial(&self) -> bool {
        self.layers.cluster.trial
    }

    /// The programs that run as `version`, if that is the minor before the file's.
    fn trial(&self, version: Version) -> Option<Trial> {
        let (programs, tag) = resolve::release(&self.layers.cluster).ok()??;
        (self.asks_for_trial() && programs.minor == version.minor.saturating_add(1)).then_some(Trial { programs, tag })
    }

    pub fn nodes(&self) -> &[ListedNode] {
        &self.nodes
    }

    pub fn downloads(&self) -> &remote::Downloads {
        &self.layers.cluster.downloads
    }

    /// How to reach a host that is not listed.
    pub fn default_ssh(&self) -> &remote::Ssh {
        &self.layers.cluster.ssh.0
    }

    /// What the config means for a listed host, seen from another machine. An address that its entry lacks is made up.
    pub fn settings_of(&self, node: &ListedNode, version: Version) -> Result<Settings, ConfigError> {
        let (ipv4, ipv6) = (Some([192, 0, 2, 1].into()), Some([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1].into()));
        self.settings(&Identity { hostname: node.key.clone(), ipv4, ipv6, ..Identity::default() }, version)
    }

    /// A hash of what it means with this version. Add-ons are not in it.
    pub fn digest(&self, version: Version) -> String {
        let tag = resolve::images(&self.layers.cluster, version).map(|images| images.kubernetes_tag).ok();
        let meaning = match self.trial(version) {
            Some(trial) => json!([self.layers, tag, trial.tag]),
            None => json!([self.layers, tag]),
        };
        sha256(meaning.to_string().as_bytes())
    }

    pub fn has_addons_of(&self, other: &Self) -> bool {
        json!(self.layers.cluster.addons) == json!(other.layers.cluster.addons)
    }

    pub fn backup(&self) -> Option<Backup> {
        Some(Backup { variables: self.kubezero.clone().unwrap_or_default(), ..resolve::backup(&self.layers.cluster)? })
    }

    /// `kubelet.config` as each role and each listed node has it.
    pub fn kubelet_configs(&self) -> impl Iterator<Item = &Object> {
        let Layers { control_plane, worker, nodes, .. } = &self.layers;
        let files = [control_plane, worker].into_iter().chain(nodes.iter().filter_map(|entry| entry.file.as_deref()));
        files.map(|file| &file.kubelet.config)
    }

    pub fn is_kubezeros(&self) -> bool {
        self.kubezero.is_some()
    }

    /// What the config means for one host. `version` wins over the file's.
    pub fn settings(&self, who: &Identity, version: Version) -> Result<Settings, ConfigError> {
        self.resolve(who, version).map_err(|fault| fault.locate(&self.tree).in_file(&self.name))
    }

    fn resolve(&self, who: &Identity, version: Version) -> Result<Settings, Fault> {
        let networking = resolve::networking(&self.layers.cluster);
        let (node, file) = who.resolve(&self.layers, &networking)?;
        let images = resolve::images(file, version)?;
        Ok(Settings {
            cluster_name: self.cluster_name.clone(),
            kubernetes_version: version,
            trial: self.trial(version),
            endpoint: self.endpoint.clone(),
            virtual_ip: file.virtual_ip.as_ref().map(|address| address.0),
            has_local_balancer: file.local_balancer,
            routes_pods: file.pod_network.is_some(),
            networking,
            node,
            nodes: self.nodes.clone(),
            tuning: resolve::tuning(file),
            shared_tuning: resolve::tuning(&self.layers.control_plane),
            etcd: resolve::etcd(file),
            api_server: resolve::api_server(file),
            certificates: resolve::certificates(file),
            konnectivity: resolve::konnectivity(file),
            backup: self.backup(),
            recovery: resolve::recovery(file),
            notify: file.notify.clone(),
            reboot_window: file.reboot_window.clone(),
            metrics_address: file.metrics_address.as_ref().map(|address| address.0),
            feature_gates: file.feature_gates.iter().map(|(name, on)| (name.0.clone(), *on)).collect(),
            external_cloud_provider: file.cloud_provider.is_some(),
            profiling: file.profiling,
            hardening: file.hardening,
            status_port: file.status_port.0,
            retired: Retired::default(),
            addons: resolve::addons(file)?,
            kube_proxy_config: file.kube_proxy.config.clone(),
            shared_kubelet_config: self.layers.cluster.kubelet.config.clone(),
            digest: self.digest(version),
            images,
        })
    }
}

/// The file may hold secrets.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the config of {} in {}", self.cluster_name, self.name)
    }
}

fn read_tree(bytes: &[u8]) -> Result<Tree, Fault> {
    require!(bytes.len() <= MAX_BYTES, [], "is larger than 1 MiB; is this the right file?");
    let text = std::str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
        Fault::on_line(line, "is not UTF-8; save the file in that encoding")
    })?;
    yaml::tree(text)
}

/// In lower-case hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

#[cfg(test)]
impl Settings {
    /// On a host whose default routes have 192.0.2.10 and 2001:db8::10, at v1.33.4 unless the config says otherwise.
    pub fn for_tests(yaml: &str, hostname: &str) -> Self {
        let config = Config::parse("agent.yaml", yaml.as_bytes()).unwrap_or_else(|error| panic!("{error}"));
        let (ipv4, ipv6) = ("192.0.2.10".parse().ok(), "2001:db8::10".parse().ok());
        let who = Identity { hostname: hostname.into(), ipv4, ipv6, ..Identity::default() };
        let version = config.kubernetes_version().unwrap_or(Version::new(1, 33, 4));
        config.settings(&who, version).unwrap_or_else(|error| panic!("{error}"))
    }
}
