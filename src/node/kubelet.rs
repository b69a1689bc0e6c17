//! Whether the kubelet will start on this host, with the flags and the config that it is about to get.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use super::{running, target::Target};
use crate::{
    base::{events, refuse, refuse_unless},
    config::{Settings, Version, paths, yaml},
    host::{FileSet, Host, process, services::KUBELET},
    kubeadm::{flag_history, minor},
};

struct Flag {
    file: PathBuf,
    name: String,
    value: Option<String>,
}

/// With `coming` in place of the host's files of the same paths.
fn flags(host: &Host, coming: &FileSet) -> Result<Vec<Flag>> {
    let mut flags = Vec::new();
    for place in paths::KUBELET_FLAG_FILES {
        let mut files: FileSet = host.read_tree(place)?;
        files.retain(|path, _| path == Path::new(place) || path.extension().is_some_and(|it| it == "conf"));
        files.extend(coming.clone().into_iter().filter(|(path, _)| path.starts_with(place)));
        for (path, file) in files {
            let found = flag_history::mentioned(&String::from_utf8_lossy(&file.content));
            flags.extend(found.into_iter().map(|(name, value)| Flag { file: path.clone(), name, value }));
        }
    }
    Ok(flags)
}

/// Whether the host's own files for the kubelet's service give it that flag.
pub fn has_own_flag(host: &Host, name: &str) -> Result<bool> {
    Ok(flags(host, &FileSet::new())?.iter().any(|flag| flag.name == name))
}

/// Of the kubelet that will run once the components are installed. `None` if the host has none yet.
pub async fn version(host: &Host, target: &Target, of_archives: Version) -> Result<Option<Version>> {
    let mut components = target.components.iter();
    if let Some((_, copy)) = components.clone().find(|(it, _)| !it.archive && it.path.ends_with(KUBELET)) {
        return Ok(process::version(process::command(copy)?.arg("--version")).await.ok());
    }
    if components.any(|(component, _)| component.archive) {
        return Ok(Some(of_archives));
    }
    Ok(running::kubelet_version(host).await.ok())
}

pub fn has_cgroup_v1(host: &Host) -> Result<bool> {
    host.exists("/sys/fs/cgroup/memory")
}

/// Refuses what would stop the kubelet now, and warns of what will stop it once it has the cluster's version.
pub async fn check(host: &Host, settings: &Settings, target: &Target) -> Result<()> {
    let wanted = settings.kubernetes_version;
    let flags = flags(host, &target.files)?;
    let read = flags.iter().rfind(|flag| flag.name == "config").and_then(|flag| flag.value.as_deref());
    if let Some(read) =
        read.filter(|read| read.starts_with('/') && !host.is_same(read, paths::KUBELET_CONFIG).unwrap_or(true))
    {
        events::warn(format!(
            "the kubelet reads {read}, which is not in the backups, and `kubelet` in the config has no effect on it; \
             to change that, start it with --config={}",
            paths::KUBELET_CONFIG
        ));
    }
    require_start(host, target, version(host, target, wanted).await?.unwrap_or(wanted))?;
    if let Err(later) = require_start(host, target, wanted) {
        events::warn(format!("before you install the new kubelet: {later}"));
    }
    Ok(())
}

/// Refuses what would stop a kubelet of that version.
pub fn require_start(host: &Host, target: &Target, version: Version) -> Result<()> {
    require_cgroups(host, target, version)?;
    let flags = flags(host, &target.files)?;
    let Some(flag) = flags.iter().find(|flag| flag_history::lacks(KUBELET, version, &flag.name)) else {
        return Ok(());
    };
    let remedy = match flag.file == Path::new(paths::KUBELET_FLAGS) {
        true => "remove it from kubelet.extraArgs".into(),
        false => format!("remove it from {}", flag.file.display()),
    };
    refuse!("{KUBELET} {version} has no --{} and would not start; {remedy}", flag.name)
}

pub fn require_cgroups(host: &Host, target: &Target, version: Version) -> Result<()> {
    let flags = flags(host, &target.files)?;
    let config: Value = match target.files.get(Path::new(paths::KUBELET_CONFIG)) {
        Some(file) => yaml::parse(&file.content)?,
        None => Value::Null,
    };
    let fails = flags.iter().rfind(|flag| flag.name == "fail-cgroupv1");
    let fails = fails.map(|flag| !matches!(flag.value.as_deref(), Some("false" | "False" | "FALSE" | "f" | "F" | "0")));
    refuse_unless!(
        !(has_cgroup_v1(host)? && minor::kubelet_needs_cgroup_v2(version, fails, &config)),
        "this host has cgroup v1, on which the kubelet {version} would not start; boot it with cgroup v2, or set \
         `kubelet: {{config: {{failCgroupV1: false}}}}`. The agent then skips kubeadm's check of this, as \
         `ignorePreflightErrors: [SystemVerification]` would"
    );
    Ok(())
}

/// kubeadm's preflight says this when it installs a host, and an upgrade runs none.
pub async fn warn_of_old_runtime(host: &Host, settings: &Settings) {
    let ask = async { host.runtime(&settings.node.cri_socket, &settings.node.name).await?.tells_its_config().await };
    if settings.kubernetes_version.minor >= 35 && matches!(ask.await, Ok(false)) {
        events::warn(
            "the container runtime lacks the CRI call RuntimeConfig, which Kubernetes plans to require from 1.38; \
             upgrade it before then, for example to containerd 2",
        );
    }
}
