//! Gets all that the hosts need and checks it, before any of them is changed. Then makes each host's parcel.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::json;

use super::{
    hosts::{AGENT, Machine, agent_path},
    needs::{Needs, replaces_runtime},
};
use crate::{
    base::{Refusal, events, refuse, task},
    config::{Config, PullPolicy, Settings, paths},
    node::delivered::{self, Delivered, Program},
    remote::{
        Standing, input,
        parcel::{NewRuntime, Order, Parcel, Receipts},
    },
    supply::{self, Blob, Package, Release, bundle, bundle::Bundle},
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

#[derive(Default)]
pub struct Stock {
    programs: BTreeMap<Release, Vec<(String, Blob)>>,
    /// By their names in the bundle.
    bundled: BTreeMap<String, Blob>,
    secrets: BTreeMap<String, Vec<u8>>,
}

/// The first host that has such a need, for a message.
fn first<'a>(hosts: &'a [Machine], needs: &[Needs], has: impl Fn(&Needs) -> bool) -> &'a str {
    needs.iter().position(has).map_or("", |index| hosts[index].name())
}

/// From the operator's files, or from a host that has them.
pub async fn secrets(
    hosts: &[Machine],
    needs: &[Needs],
    given: &[(String, PathBuf)],
) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut found = BTreeMap::new();
    for path in BTreeSet::from_iter(needs.iter().flat_map(|needs| &needs.secrets)) {
        let holder = hosts.iter().find(|host| host.facts.has(path));
        let content = match (given.iter().find(|(own, _)| own == path), holder) {
            (Some((_, file)), _) => std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?,
            (None, Some(host)) => host.remote.run(r#"cat "$1""#, &[path], || input("")).await?.into(),
            (None, None) => {
                let host = first(hosts, needs, |needs| needs.secrets.contains(path));
                refuse!("{host} lacks {path}, which the config names; send it with --secret {path}=FILE")
            }
        };
        found.insert(path.clone(), content);
    }
    Ok(found)
}

impl Stock {
    pub async fn gather(
        hosts: &[Machine],
        needs: &[Needs],
        config: &Config,
        bundle: Option<&Bundle>,
        secrets: BTreeMap<String, Vec<u8>>,
    ) -> Result<Self> {
        for (path, content) in
            secrets.iter().filter(|(path, _)| config.downloads().login_files().any(|it| it == **path))
        {
            supply::registry::Login::parse(path, content)?;
        }
        let get = async |release: &Release| {
            let programs = match bundle {
                Some(bundle) => take_programs(bundle, release),
                None => {
                    events::note(format!("downloading {release}"));
                    let (release, mirror) = (release.clone(), config.downloads().mirror.clone());
                    task::blocking(move || release.download(mirror.as_ref())).await?
                }
            };
            let host = first(hosts, needs, |needs| needs.releases.contains(release));
            let programs = programs.map_err(|error| Refusal::new(format!("{host} needs {release}: {error:#}")))?;
            anyhow::Ok((release.clone(), programs))
        };
        let programs =
            try_join_all(BTreeSet::from_iter(needs.iter().flat_map(|it| &it.releases)).into_iter().map(get)).await?;
        let mut stock = Self { programs: programs.into_iter().collect(), secrets, ..Self::default() };
        for name in BTreeSet::from_iter(needs.iter().flat_map(|needs| needs.images.iter().chain(&needs.downloads))) {
            let host = first(hosts, needs, |needs| needs.images.contains(name) || needs.downloads.contains(name));
            let blob = bundle.context("there is no bundle")?.take(name);
            let blob = blob
                .map_err(|error| Refusal::new(format!("{host} needs an image, a chart or a component: {error:#}")))?;
            stock.bundled.insert(name.clone(), blob);
        }
        Ok(stock)
    }

    pub fn restic(&self, needs: &Needs) -> Option<&Blob> {
        let release = needs.releases.iter().find(|release| release.package == Package::Restic)?;
        self.programs[release].first().map(|(_, blob)| blob)
    }

    pub fn secrets_for(&self, needs: &Needs) -> BTreeMap<String, Vec<u8>> {
        needs.secrets.iter().map(|path| (path.clone(), self.secrets[path].clone())).collect()
    }

    /// On a node that runs, the kubelet, kubeadm and the runtime wait for their operations.
    fn add_programs(&self, parcel: &mut Parcel, host: &Machine, needs: &Needs) -> Result<()> {
        let (mut receipts, mut later, mut runtime) = (host.facts.receipts.clone(), Vec::new(), NewRuntime::default());
        for release in &needs.releases {
            let is_replacement = replaces_runtime(host, release);
            let records = if is_replacement { &mut runtime.packages } else { &mut receipts };
            records.insert(release.package, release.version.clone());
            if release.package == Package::Containerd && !is_replacement {
                add_runtime(parcel, host);
            }
            // A package's own program comes last, since the next look takes it as the sign of the whole package.
            let mut programs = Vec::from_iter(&self.programs[release]);
            programs.sort_by_key(|(name, _)| name == release.package.program());
            for (name, blob) in programs {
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

    pub fn parcel(&self, host: &Machine, needs: &Needs, config: &Config, has_task: bool) -> Result<Parcel> {
        let (Machine { facts, settings, .. }, mut parcel) = (host, Parcel::default());
        let is_blank = facts.standing == Standing::Blank;
        parcel.text(delivered::path(CONFIG), 0o600, config.text());
        needs
            .units
            .iter()
            .for_each(|unit| parcel.text(delivered::path(&format!("{}/{unit}", delivered::UNITS)), 0o600, ""));
        let stem = |unit: &'static str| unit.split('.').next();
        for (unit, text) in UNITS.iter().filter(|(unit, _)| needs.units.iter().any(|own| stem(own) == stem(unit))) {
            let agent = if needs.agent { agent_path(facts) } else { host.agent() };
            add_unit(&mut parcel, host, unit, &text.replace(AGENT, agent));
        }
        if is_blank {
            let unit = include_str!("kubelet.service").replace("KUBELET_PATH", &kubelet_path(host));
            add_unit(&mut parcel, host, "kubelet.service", &unit);
            parcel.add(Order::LinkForSudo { agent: agent_path(facts).into() }, None);
        }
        self.add_programs(&mut parcel, host, needs)?;
        if !facts.has(&settings.node.cri_socket) {
            parcel.add(Order::StartRuntime, None);
        }
        for name in &needs.images {
            parcel.add(Order::Import { socket: settings.node.cri_socket.clone() }, Some(self.bundled[name].clone()));
        }
        if !needs.pinned.is_empty() {
            parcel.add(Order::Pin { socket: settings.node.cri_socket.clone(), images: needs.pinned.clone() }, None);
        }
        for name in &needs.downloads {
            let path = name.replace(bundle::DOWNLOADS, &format!("{}/", paths::BUNDLED)).into();
            parcel.add(Order::Write { path, mode: 0o600 }, Some(self.bundled[name].clone()));
        }
        needs.secrets.iter().for_each(|path| parcel.text(path, 0o600, &*self.secrets[path]));
        add_registries(&mut parcel, host, needs, config);
        if is_blank || !has_task {
            parcel.text(paths::CONFIG, 0o600, config.text());
        }
        if is_blank && self.bundled.is_empty() && settings.tuning.pull_policy == PullPolicy::IfNotPresent {
            parcel.add(Order::Pull { node: host.name().into() }, None);
        }
        Ok(parcel)
    }
}

fn take_programs(bundle: &Bundle, release: &Release) -> Result<Vec<(String, Blob)>> {
    let folder = bundle::programs(release);
    let programs = bundle.list(&folder).map(|name| Ok((name.to_owned(), bundle.take(&format!("{folder}{name}"))?)));
    let programs: Vec<_> = programs.collect::<Result<_>>()?;
    let remedy = format!("make one from this config with `agent bundle --arch {}`", release.arch);
    anyhow::ensure!(!programs.is_empty(), "the bundle lacks it; {remedy}");
    Ok(programs)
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
fn add_registries(parcel: &mut Parcel, host: &Machine, needs: &Needs, config: &Config) {
    let is_installed_now = needs.releases.iter().any(|release| release.package == Package::Containerd);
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
