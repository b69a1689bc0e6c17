//! Owners and modes that the control plane needs, or that `hardening: cis` asks for.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{
    backup,
    config::{Hardening, Role, Settings, paths},
    etcd::data::{Dirs, member_dir},
    host::{Host, Permissions},
    kubeadm::static_pod::{CORE, ETCD},
    node::running,
};

/// The kubelet's service files, wherever a distribution or an operator puts them.
const KUBELET_SERVICE: [&str; 5] = [
    "/etc/systemd/system/kubelet.service",
    "/etc/systemd/system/kubelet.service.d",
    "/usr/lib/systemd/system/kubelet.service",
    "/usr/lib/systemd/system/kubelet.service.d",
    "/lib/systemd/system/kubelet.service",
];

pub fn set_access(host: &Host, settings: &Settings) -> Result<()> {
    if settings.hardening == Some(Hardening::Cis) {
        harden(host, settings)?;
    }
    if settings.node.role == Role::ControlPlane { let_components_read(host, settings) } else { Ok(()) }
}

fn restrict(host: &Host, path: &Path, mode: u32) -> Result<()> {
    match host.permissions(path)?.filter(|old| old.mode & !mode != 0) {
        Some(old) => host.set_permissions(path, Permissions { mode: old.mode & mode, ..old }),
        None => Ok(()),
    }
}

fn harden(host: &Host, settings: &Settings) -> Result<()> {
    for place in [paths::PKI, paths::KUBELET_CONFIG, paths::KUBELET_CONF] {
        host.read_tree(place)?.keys().try_for_each(|path| restrict(host, path, 0o600))?;
    }
    for path in KUBELET_SERVICE.into_iter().flat_map(|place| host.read_tree(place)).flat_map(|files| files.into_keys())
    {
        // /usr is read-only on some distributions.
        if let Err(error) = restrict(host, &path, 0o600) {
            crate::base::events::warn(format!("CIS check 4.1.1 fails: {error:#}"));
        }
    }
    let data = &settings.etcd.data_dir;
    let id = |file| anyhow::Ok(host.names(file)?.into_iter().find(|(_, name)| name == "etcd").map(|(id, _)| id));
    if let Some(old) = host.permissions(data)?.filter(|_| settings.node.role == Role::ControlPlane) {
        let (uid, gid) = id("/etc/passwd")?.zip(id("/etc/group")?).unwrap_or((old.uid, old.gid));
        host.set_permissions(data, Permissions { mode: 0o700, uid, gid })?;
    }
    Ok(())
}

/// A component that does not run as root gets the files that were made for it and that it cannot read.
fn let_components_read(host: &Host, settings: &Settings) -> Result<()> {
    let mut readers: Vec<(PathBuf, u32, Vec<u32>)> = Vec::new();
    for name in CORE {
        let Some((pod, (uid, groups))) = running::pod(host, name)?.and_then(|pod| Some((pod.clone(), pod.user()?)))
        else {
            continue;
        };
        let dirs = Dirs::from(&settings.etcd);
        let folders = [member_dir(dirs.data), dirs.log()].into_iter().filter(|_| name == ETCD);
        for folder in
            folders.filter(|folder| host.permissions(folder).is_ok_and(|it| it.is_some_and(|it| it.uid != uid)))
        {
            let gid = groups.last().copied().unwrap_or(0);
            host.set_permissions(dirs.data, Permissions { mode: 0o700, uid, gid })?;
            host.give_tree(folder, uid, gid)?;
        }
        readers.extend(backup::referenced(&pod.0).into_iter().map(|path| (path, uid, groups.clone())));
    }
    for (path, uid, groups) in &readers {
        let Some(old) = host.permissions(path)?.filter(|old| !old.lets_read(*uid, groups)) else { continue };
        let others = Vec::from_iter(readers.iter().filter(|(other, user, _)| other == path && user != uid));
        let shared = groups.iter().find(|group| others.iter().all(|(_, _, theirs)| theirs.contains(group)));
        let is_certificate = path.extension().is_some_and(|extension| extension == "crt" || extension == "pub");
        let new = match shared {
            _ if others.is_empty() => Permissions { uid: *uid, mode: old.mode | 0o400, ..old },
            Some(gid) => Permissions { gid: *gid, mode: old.mode | 0o040, ..old },
            None if is_certificate => Permissions { mode: old.mode | 0o044, ..old },
            // Two users with no group in common: one becomes the owner, and the other's group may read.
            None if old.uid == 0 => Permissions { uid: *uid, ..old },
            None => Permissions { gid: groups.last().copied().unwrap_or(0), mode: old.mode | 0o040, ..old },
        };
        host.set_permissions(path, new)?;
    }
    Ok(())
}
