//! What the host is set to run, read from its manifests and programs and never from a config.

use std::path::Path;

use anyhow::Result;

use crate::{
    config::{self, Version, paths},
    host::{Host, process},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, CORE, ETCD, SCHEDULER, StaticPod},
};

pub const DEFAULT_QUOTA: u64 = 2 << 30;

/// One of the host's static pods, running or parked. The kubelet ignores a manifest that is not valid, and so does this.
pub fn pod(host: &Host, name: &str) -> Result<Option<StaticPod>> {
    for dir in [paths::MANIFESTS, paths::PARKED] {
        let path = Path::new(dir).join(format!("{name}.yaml"));
        if let Some(file) = host.read(&path)? {
            return Ok(StaticPod::parse(&file).ok().filter(|pod| pod.images().next().is_some()));
        }
    }
    Ok(None)
}

pub fn quota_of(etcd: &StaticPod) -> u64 {
    let set = etcd.flag("quota-backend-bytes").and_then(|bytes| bytes.parse().ok());
    set.filter(|&bytes| bytes > 0).unwrap_or(DEFAULT_QUOTA)
}

pub fn etcd_quota(host: &Host) -> Result<u64> {
    Ok(pod(host, ETCD)?.as_ref().map_or(DEFAULT_QUOTA, quota_of))
}

pub async fn kubelet_version(host: &Host) -> Result<Version> {
    process::version(host.command("kubelet")?.arg("--version")).await
}

/// Of this host's API server, or if that has lost its manifest, of what runs beside it. During a trial
/// it is the emulated one.
pub fn version(host: &Host) -> Result<Option<Version>> {
    for name in [API_SERVER, CONTROLLER_MANAGER, SCHEDULER] {
        if let Some(pod) = pod(host, name)? {
            return Ok(pod.runs_as());
        }
    }
    Ok(None)
}

/// The version of the API server's program, if it runs as an older one.
pub fn trial_programs(host: &Host) -> Result<Option<Version>> {
    Ok(pod(host, API_SERVER)?.filter(|pod| pod.version() != pod.runs_as()).and_then(|pod| pod.version()))
}

/// These settings with the folders that a manifest of etcd really uses.
pub fn with_folders_of(etcd: &StaticPod, settings: &config::Etcd) -> config::Etcd {
    let (mut found, on_host) = (settings.clone(), |flag| crate::backup::named_by(&etcd.0, flag));
    if let Some((in_pod, data)) = etcd.flag("data-dir").zip(on_host("data-dir")) {
        (found.data_dir_in_pod, found.data_dir, found.wal_dir) = (in_pod.into(), data, on_host("wal-dir"));
    }
    found
}

/// The same for this host's own etcd, if it has one.
pub fn etcd_folders(host: &Host, settings: &config::Etcd) -> Result<config::Etcd> {
    Ok(pod(host, ETCD)?.map_or_else(|| settings.clone(), |etcd| with_folders_of(&etcd, settings)))
}

/// Whether some manifest of the control plane is where the kubelet runs it.
pub fn is_started(host: &Host) -> Result<bool> {
    let manifests = host.list(paths::MANIFESTS)?;
    Ok(CORE.iter().any(|pod| manifests.contains(&paths::manifest(pod).into())))
}

pub fn is_parked(host: &Host) -> Result<bool> {
    Ok(!host.list(paths::PARKED)?.is_empty())
}

/// The manifests that the agent put on the host, by name.
pub fn own_pods(host: &Host) -> std::collections::BTreeSet<String> {
    let written = super::state::HostState::load(host).unwrap_or_default().files;
    written.keys().filter_map(|path| pod_name(path)).chain(CORE.map(String::from)).collect()
}

pub fn pod_name(path: &Path) -> Option<String> {
    let name = path.strip_prefix(paths::MANIFESTS).ok()?.to_str()?;
    name.strip_suffix(".yaml").map(String::from)
}

/// Whether the pod is one of kubeadm's four.
pub fn is_core(name: &str) -> bool {
    CORE.contains(&name)
}
