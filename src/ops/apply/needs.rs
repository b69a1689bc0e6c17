//! What a host lacks. What its owner has installed is kept, but for the programs that must have the cluster's version.

use super::machine::{Machine, Needs};
use crate::{
    config::{Config, Settings, addons::Action, paths},
    node::delivered::STARTED_UNITS,
    remote::Standing,
    supply::{Arch, Package, Release, bundle, bundle::Bundle},
};

pub const KUBELET_UNIT: &str = "kubelet.service";

/// The units that `apply` installs, and any other that a node needs at boot and that was disabled.
fn units(host: &Machine) -> Vec<String> {
    let facts = &host.facts;
    let count = if host.is_control_plane() { 2 + 2 * usize::from(host.settings.backup.is_some()) } else { 1 };
    let is_due = |unit: &&str| {
        let service = unit.replace(".timer", ".service");
        let is_stopped = unit.ends_with(".timer") && facts.inactive_units.contains(*unit);
        let is_missing = !facts.units.contains(*unit) || !facts.units.contains(&service);
        host.is_blank() || is_missing || is_stopped || facts.disabled_units.contains(*unit)
    };
    let own = STARTED_UNITS.into_iter().take(count).filter(is_due).map(String::from);
    let is_other = |unit: &&String| !host.is_blank() && !STARTED_UNITS.contains(&unit.as_str());
    let lost = (!host.is_blank() && !facts.units.contains(KUBELET_UNIT)).then(|| KUBELET_UNIT.into());
    let all = own.chain(facts.disabled_units.iter().filter(is_other).cloned()).chain(lost);
    all.filter(|unit| !facts.masked_units.contains(unit)).collect()
}

pub fn releases(host: &Machine, config: &Config) -> Vec<Release> {
    let Machine { facts, settings, .. } = host;
    let release = |package: Package| package.release(settings, config.downloads(), facts.arch.unwrap_or(Arch::OWN));
    let is_due = |wanted: &Release| {
        let is_there = facts.programs.contains_key(wanted.package.program());
        let has_runtime = facts.has(&settings.node.cri_socket) || facts.programs.contains_key("containerd");
        // A runtime that `apply` installs looks for plugins only in its own folder.
        let has_plugins =
            facts.programs.get("host-local").is_some_and(|it| has_runtime || it.starts_with(paths::CNI_PLUGINS));
        let is_outdated = facts.receipts.get(&wanted.package).is_some_and(|own| *own != wanted.version);
        let runs_older = facts.receipts.contains_key(&Package::Containerd)
            && facts.runtime.is_some_and(|running| Some(running) < wanted.version.parse().ok());
        match wanted.package {
            Package::Containerd => !has_runtime || is_outdated || runs_older,
            Package::Runc => (!is_there && !has_runtime) || is_outdated,
            Package::CniPlugins => {
                (!has_plugins && (facts.standing == Standing::Blank || settings.routes_pods)) || is_outdated
            }
            Package::Kubelet => facts.kubelet != Some(settings.kubernetes_version),
            Package::Kubeadm => facts.kubeadm != Some(settings.kubernetes_version),
            _ => !is_there || is_outdated,
        }
    };
    crate::supply::packages_of(settings).into_iter().map(release).filter(is_due).collect()
}

/// Whether it replaces a program that the host's pods depend on, which takes an operation of its own.
pub fn replaces_runtime(host: &Machine, release: &Release) -> bool {
    matches!(release.package, Package::Containerd | Package::Runc | Package::CniPlugins)
        && host.facts.receipts.contains_key(&release.package)
        && host.facts.programs.contains_key(release.package.program())
        && host.facts.has(&host.settings.node.cri_socket)
        && matches!(host.facts.standing, Standing::ControlPlane | Standing::Worker | Standing::Stopped)
}

impl Needs {
    /// `agent` is the checksum of the build that the host is to run.
    pub fn of(host: &Machine, config: &Config, agent: &str, bundle: Option<&Bundle>) -> Self {
        let Machine { facts, settings, .. } = host;
        let mut needs = Self {
            agent: facts.agents.get(host.agent()).is_none_or(|own| own != agent),
            releases: releases(host, config),
            units: units(host),
            starts_runtime: facts.units.contains("containerd.service")
                && facts.inactive_units.contains("containerd.service"),
            ..Self::default()
        };
        let Some(bundle) = bundle else { return needs };
        let folders = [true, false].into_iter().filter(|is_for_workers| *is_for_workers || host.is_control_plane());
        for folder in folders.map(|is_for_workers| bundle::images(facts.arch.unwrap_or(Arch::OWN), is_for_workers)) {
            needs.pinned.extend(bundle.list(&folder).map(String::from));
            needs.images.extend(
                bundle.list(&folder).filter(|it| !facts.images.contains(*it)).map(|it| format!("{folder}{it}")),
            );
        }
        let own = downloads(settings).map(|name| paths::bundled(&name)).filter(|path| !facts.has(path));
        needs.downloads = own.map(|path| path.replace(&format!("{}/", paths::BUNDLED), bundle::DOWNLOADS)).collect();
        needs
    }

    /// Whether the host lacks something without which it may be unable to preview an upgrade.
    pub fn completes_host(&self) -> bool {
        self.starts_runtime || !self.secrets.is_empty() || !self.downloads.is_empty()
    }

    pub fn release(&self, package: Package) -> Option<&Release> {
        self.releases.iter().find(|release| release.package == package)
    }

    /// For the plan.
    pub fn describe(&self) -> Vec<String> {
        let counted = |count: usize, what: &str| (count > 0).then(|| format!("{what} ({count})"));
        let others = [
            counted(self.images.len(), "images"),
            counted(self.downloads.len(), "charts and components"),
            (!self.units.is_empty()).then(|| format!("units to enable ({})", self.units.join(", "))),
            self.starts_runtime.then(|| "the order to start containerd".into()),
            self.files.then(|| "the files beside the config".into()),
        ];
        let programs =
            self.agent.then(|| "the agent".into()).into_iter().chain(self.releases.iter().map(Release::to_string));
        programs.chain(others.into_iter().flatten()).chain(self.secrets.clone()).collect()
    }
}

/// The names of what the host would otherwise download itself.
fn downloads(settings: &Settings) -> impl Iterator<Item = String> {
    let is_control_plane = settings.node.role == crate::config::Role::ControlPlane;
    let charts = settings.addons.iter().filter(move |_| is_control_plane).filter_map(|addon| match &addon.action {
        Action::Helm(chart) if !chart.is_local() => Some(chart.download_name()),
        _ => None,
    });
    let components = settings.tuning.components.iter().filter_map(|component| match &component.source {
        crate::config::Source::Url(url) => Some(url.clone()),
        crate::config::Source::File(_) => None,
    });
    charts.chain(components)
}
