//! Makes each host's parcel.

use anyhow::Result;
use serde_json::json;

use super::{
    machine::{AGENT, Machine, agent_path, repository_secrets},
    needs::{KUBELET_UNIT, replaces_runtime},
    secrets::Secrets,
    stock::Stock,
};
use crate::{
    base::events,
    config::{Config, PullPolicy, Settings, paths},
    host::FileSet,
    node::delivered::{self, Delivered, Program},
    remote::{
        Standing,
        parcel::{NewRuntime, Order, Parcel, Receipts},
    },
    supply::{self, Package, bundle},
};

/// The config for the next operation, which puts it in its place only if it goes through with it.
pub const CONFIG: &str = "agent.yaml";
const UNITS: [(&str, &str); 7] = [
    ("agent-up.service", include_str!("../../../examples/systemd/agent-up.service")),
    ("agent-renew.service", include_str!("../../../examples/systemd/agent-renew.service")),
    ("agent-renew.timer", include_str!("../../../examples/systemd/agent-renew.timer")),
    ("agent-backup.service", include_str!("../../../examples/systemd/agent-backup.service")),
    ("agent-backup.timer", include_str!("../../../examples/systemd/agent-backup.timer")),
    ("agent-drill.service", include_str!("../../../examples/systemd/agent-drill.service")),
    ("agent-drill.timer", include_str!("../../../examples/systemd/agent-drill.timer")),
];

pub struct Packer<'a> {
    pub config: &'a Config,
    pub stock: &'a Stock<'a>,
    pub secrets: &'a Secrets,
    pub config_files: &'a FileSet,
}

impl Packer<'_> {
    /// If the host `applies_config`, that operation puts the config in its place.
    pub fn parcel(&self, host: &Machine, applies_config: bool) -> Result<Parcel> {
        let (Machine { facts, settings, needs, .. }, mut parcel) = (host, Parcel::default());
        parcel.text(delivered::path(CONFIG), 0o600, self.config.text());
        add_units(&mut parcel, host);
        self.add_programs(&mut parcel, host)?;
        if !facts.has(&settings.node.cri_socket) || needs.starts_runtime {
            parcel.add(Order::StartRuntime, None);
        }
        self.add_bundled(&mut parcel, host)?;
        self.add_secrets(&mut parcel, host);
        add_registries(&mut parcel, host, self.config);
        if needs.files {
            let files = self.config_files.keys().cloned().collect();
            parcel.add(Order::KeepOnly { folder: paths::CONFIG_FILES.into(), files }, None);
            self.config_files.iter().for_each(|(path, file)| parcel.text(path, file.mode, &*file.content));
        }
        if host.is_blank() || !applies_config {
            parcel.text(paths::CONFIG, 0o600, self.config.text());
        }
        if host.is_blank() && self.stock.bundle.is_none() && settings.tuning.pull_policy == PullPolicy::IfNotPresent {
            parcel.add(Order::Pull { node: host.name().into() }, None);
        }
        Ok(parcel)
    }

    pub fn add_bundled(&self, parcel: &mut Parcel, Machine { needs, settings, .. }: &Machine) -> Result<()> {
        let socket = &settings.node.cri_socket;
        for name in &needs.images {
            parcel.add(Order::Import { socket: socket.clone() }, Some(self.stock.bundled(name)?));
        }
        if !needs.pinned.is_empty() {
            parcel.add(Order::Pin { socket: socket.clone(), images: needs.pinned.clone() }, None);
        }
        for name in &needs.downloads {
            let path = name.replace(bundle::DOWNLOADS, &format!("{}/", paths::BUNDLED)).into();
            parcel.add(Order::Write { path, mode: 0o600 }, Some(self.stock.bundled(name)?));
        }
        Ok(())
    }

    fn add_secrets(&self, parcel: &mut Parcel, host: &Machine) {
        let secrets = self.secrets.due_for(host);
        let is_for_streamer = repository_secrets(&host.settings).iter().any(|path| secrets.contains_key(path));
        secrets.into_iter().for_each(|(path, content)| parcel.text(path, 0o600, content));
        if is_for_streamer && !host.is_blank() {
            parcel.add(Order::RestartStreamer, None);
        }
    }

    /// On a node that runs, the kubelet, kubeadm and the runtime wait for their operations.
    fn add_programs(&self, parcel: &mut Parcel, host: &Machine) -> Result<()> {
        let (mut receipts, mut later, mut runtime) = (host.facts.receipts.clone(), Vec::new(), NewRuntime::default());
        for release in &host.needs.releases {
            let is_replacement = replaces_runtime(host, release);
            let records = if is_replacement { &mut runtime.packages } else { &mut receipts };
            records.insert(release.package, release.version.clone());
            if release.package == Package::Containerd && !is_replacement {
                add_runtime(parcel, host);
            }
            // A package's own program comes last, since the next look takes it as the sign of the whole package.
            let mut programs = self.stock.programs(release)?;
            programs.sort_by_key(|(name, _)| name == release.package.program());
            for (name, blob) in &programs {
                let installed = match release.package {
                    Package::CniPlugins => format!("{}/{name}", paths::CNI_PLUGINS),
                    _ => host.path_of(name),
                };
                let path = match release.package {
                    _ if is_replacement => {
                        runtime.programs.insert(NewRuntime::path(name).into(), installed.into());
                        NewRuntime::path(name)
                    }
                    Package::Kubelet | Package::Kubeadm if host.facts.standing != Standing::Blank => {
                        later.push(Program { name: name.clone(), sha256: blob.sha256.clone(), path: installed.into() });
                        delivered::path(name)
                    }
                    _ => installed,
                };
                parcel.add(Order::Write { path: path.into(), mode: 0o755 }, Some(blob.clone()));
            }
        }
        let kubernetes_version = host.settings.kubernetes_version;
        let list = Delivered { version: delivered::FORMAT, kubernetes_version, programs: later };
        parcel.text(delivered::path(delivered::LIST), 0o600, serde_json::to_vec(&list)?);
        if !runtime.packages.is_empty() {
            parcel.text(NewRuntime::path(delivered::LIST), 0o600, serde_json::to_vec(&runtime)?);
        }
        parcel.text(Receipts::PATH, 0o600, Receipts::encode(receipts)?);
        Ok(())
    }
}

fn add_units(parcel: &mut Parcel, host: &Machine) {
    let wanted = &host.needs.units;
    wanted.iter().for_each(|unit| parcel.text(delivered::path(&format!("{}/{unit}", delivered::UNITS)), 0o600, ""));
    let is_wanted = |unit: &str| wanted.iter().any(|own| own.split('.').next() == unit.split('.').next());
    for (unit, text) in UNITS.iter().filter(|(unit, _)| is_wanted(unit)) {
        add_unit(parcel, host, unit, &text.replace(AGENT, host.program()));
    }
    add_unit(parcel, host, KUBELET_UNIT, &include_str!("kubelet.service").replace("KUBELET_PATH", &kubelet_path(host)));
    if host.is_blank() {
        parcel.add(Order::LinkForSudo { agent: agent_path(&host.facts).into() }, None);
    }
}

fn kubelet_path(host: &Machine) -> String {
    let own = host.settings.tuning.components.iter().find(|own| own.path.ends_with("kubelet"));
    let own = own.map(|own| own.path.to_string_lossy().into());
    own.unwrap_or(host.path_of("kubelet"))
}

fn add_unit(parcel: &mut Parcel, host: &Machine, unit: &str, text: &str) {
    if !host.facts.units.contains(unit) {
        parcel.text(format!("/etc/systemd/system/{unit}"), 0o644, text);
    }
}

/// After the logins' files. A runtime that `apply` has not installed is its owner's.
fn add_registries(parcel: &mut Parcel, host: &Machine, config: &Config) {
    let is_installed_now = host.needs.release(Package::Containerd).is_some();
    if is_installed_now || host.facts.receipts.contains_key(&Package::Containerd) {
        parcel.add(Order::ConfigureRegistries { config: delivered::path(CONFIG).into() }, None);
    } else if !config.downloads().registries.is_empty() {
        events::warn(format!("{} has its own container runtime, which does not get downloads.registries", host.name()));
    }
}

fn add_runtime(parcel: &mut Parcel, host: &Machine) {
    let unit = include_str!("containerd.service").replace("/usr/local/bin/containerd", &host.path_of("containerd"));
    add_unit(parcel, host, "containerd.service", &unit);
    let Settings { networking, nodes, .. } = &host.settings;
    let subnets = networking.pod_subnets.iter().chain(&networking.service_subnets).map(ToString::to_string);
    let direct = ["localhost", "127.0.0.1"].map(String::from).into_iter().chain(subnets);
    parcel.add(Order::UseProxy { direct: direct.chain(nodes.iter().map(|node| node.host.clone())).collect() }, None);
    if host.facts.has("/etc/containerd/config.toml") {
        return;
    }
    // A JSON string is a TOML string too.
    let text = include_str!("containerd.toml")
        .replace("\"PAUSE\"", &json!(supply::pause_image(&host.settings)).to_string())
        .replace("\"SOCKET\"", &json!(host.settings.node.cri_socket).to_string());
    parcel.text("/etc/containerd/config.toml", 0o644, text);
}
