//! What the host is set to run, read from its manifests and programs and never from a config.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{
    config::{Version, paths},
    host::{Host, process},
    kubeadm::static_pod::{API_SERVER, CORE, ETCD, StaticPod},
};

pub const DEFAULT_QUOTA: u64 = 2 << 30;

/// One of the host's static pods, running or parked.
pub fn pod(host: &Host, name: &str) -> Result<Option<StaticPod>> {
    for dir in [paths::MANIFESTS, paths::PARKED] {
        let path = Path::new(dir).join(format!("{name}.yaml"));
        if let Some(file) = host.read(&path)? {
            return StaticPod::parse(&file).map(Some).with_context(|| format!("{} is not valid YAML", path.display()));
        }
    }
    Ok(None)
}

pub fn etcd_quota(host: &Host) -> Result<u64> {
    let set = pod(host, ETCD)?.and_then(|pod| pod.flag("quota-backend-bytes")?.parse().ok());
    Ok(set.filter(|&bytes| bytes > 0).unwrap_or(DEFAULT_QUOTA))
}

pub async fn kubelet_version(host: &Host) -> Result<Version> {
    process::version(host.command("kubelet")?.arg("--version")).await
}

/// Of this host's API server.
pub fn version(host: &Host) -> Result<Option<Version>> {
    Ok(pod(host, API_SERVER)?.and_then(|pod| pod.version()))
}

/// Where on the host its etcd keeps its data.
pub fn data_dir(host: &Host) -> Result<Option<PathBuf>> {
    Ok(pod(host, ETCD)?.and_then(|pod| crate::backup::named_by(&pod.0, "data-dir")))
}

/// Whether some manifest of the control plane is where the kubelet runs it.
pub fn is_started(host: &Host) -> Result<bool> {
    let manifests = host.list(paths::MANIFESTS)?;
    Ok(CORE.iter().any(|pod| manifests.contains(&paths::manifest(pod).into())))
}

pub fn is_parked(host: &Host) -> Result<bool> {
    Ok(!host.list(paths::PARKED)?.is_empty())
}

pub fn pod_name(path: &Path) -> Option<String> {
    let name = path.strip_prefix(paths::MANIFESTS).ok()?.to_str()?;
    name.strip_suffix(".yaml").map(String::from)
}

/// Whether the pod is one of kubeadm's four.
pub fn is_core(name: &str) -> bool {
    CORE.contains(&name)
}
