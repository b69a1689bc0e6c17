//! The folder of kubeadm's patches: the agent's own, then the operator's.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::{compact, document, documents};
use crate::{
    config::{
        Patch, PatchKind, PatchTarget, PathType, Role, Settings, Volume, paths, sha256,
        values::{HostPath, ObjectName},
    },
    host::{File, FileSet},
};

/// `rendered` has the host's other files.
pub fn files(settings: &Settings, rendered: &FileSet) -> Result<FileSet> {
    let theirs = settings.tuning.patches.iter().cloned();
    let patches: Vec<_> = match settings.node.role {
        Role::ControlPlane => {
            etcd_volumes(settings).into_iter().chain(restart_trigger(rendered)).chain(theirs).collect()
        }
        Role::Worker => {
            // `kubeadm join` takes the cluster's kubelet config, so the host's own layers come as a patch.
            let own =
                Patch { target: PatchTarget::Kubelet, kind: PatchKind::Merge, patch: documents::own_kubelet(settings) };
            [own].into_iter().chain(theirs.filter(|patch| patch.target == PatchTarget::Kubelet)).collect()
        }
    };
    let folder = Path::new(paths::KUBEADM_PATCHES);
    // kubeadm fails without the folder, and ignores this file.
    let note = File::public("Written by the agent from `patches` in its config. Changes made here are lost.\n");
    let mut files = FileSet::from([(folder.join("README"), note)]);
    if settings.node.role == Role::ControlPlane && settings.tuning.core_dns {
        files.insert(folder.join("corednsdeployment+strategic.yaml"), document(&[core_dns_spread()])?);
    }
    for (index, Patch { target, kind, patch }) in patches.into_iter().enumerate() {
        let (target, kind) = (json!(target), json!(kind));
        // kubeadm applies them in the order of their names.
        let name =
            format!("{}{index:05}+{}.yaml", target.as_str().unwrap_or_default(), kind.as_str().unwrap_or_default());
        files.insert(folder.join(name), document(&[patch])?);
    }
    Ok(files)
}

/// kubeadm has no `extraVolumes` for etcd.
fn etcd_volumes(settings: &Settings) -> Option<Patch> {
    // The kubelet starts no pod while a `Directory` is missing. So on a host whose data volume did not mount, etcd
    // waits, where it would otherwise found an empty cluster.
    let guard = settings.etcd.data_guard.then(|| Volume {
        name: ObjectName("etcd-data-guard".into()),
        host_path: HostPath(settings.etcd.data_dir.join("member")),
        mount_path: Some(HostPath("/etcd-data-guard".into())),
        read_only: true,
        path_type: Some(PathType::Directory),
    });
    let (volumes, mounts): (Vec<Value>, Vec<Value>) = guard
        .iter()
        .chain(&settings.tuning.etcd.extra_volumes)
        .map(|it| {
            let volume = compact(json!({"name": it.name, "hostPath": {"path": it.host_path, "type": it.path_type}}));
            (volume, json!({"name": it.name, "mountPath": it.mounted_at(), "readOnly": it.read_only}))
        })
        .unzip();
    let patch = json!({"spec": {"volumes": volumes, "containers": [{"name": "etcd", "volumeMounts": mounts}]}});
    (!volumes.is_empty()).then_some(Patch { target: PatchTarget::Etcd, kind: PatchKind::Strategic, patch })
}

/// The API server reads its files only as it starts, so a change in them has to change its manifest.
fn restart_trigger(rendered: &FileSet) -> Option<Patch> {
    let mounted = rendered.iter().filter(|(path, _)| path.starts_with(paths::API_SERVER_FILES));
    let listing: String =
        mounted.map(|(path, file)| format!("{} {}\n", sha256(&file.content), path.display())).collect();
    let patch = json!({"metadata": {"annotations": {"controlplane-agent/files": sha256(listing.as_bytes())}}});
    (!listing.is_empty()).then_some(Patch { target: PatchTarget::KubeApiserver, kind: PatchKind::Strategic, patch })
}

/// Keeps CoreDNS on different hosts. As a patch it is part of each of kubeadm's rewrites, so an upgrade rolls it once.
pub fn core_dns_spread() -> Value {
    json!({"spec": {
        // Rounds down: a single replica stays until its successor is ready.
        "strategy": {"rollingUpdate": {"maxUnavailable": "50%"}},
        "template": {"spec": {"topologySpreadConstraints": [{
            "topologyKey": "kubernetes.io/hostname",
            "maxSkew": 1,
            "whenUnsatisfiable": "DoNotSchedule",
            // Otherwise a tainted, cordoned or dead node counts as a free place, and replicas wait for it.
            "nodeTaintsPolicy": "Honor",
            "labelSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
            "matchLabelKeys": ["pod-template-hash"],
        }]}},
    }})
}
