//! The part of `destroy` that runs on a host. After `reset`, it removes what `apply` has put there, and nothing of the
//! host's owner.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;

use crate::{
    base::{events, refuse_unless},
    config::paths,
    host::{Host, kernel, process::Run},
    node::{
        Agent,
        delivered::STARTED_UNITS,
        parts::{POD_NETWORK_STATE, PROGRAM_DIR},
    },
    remote::parcel::Receipts,
    steps,
    supply::Package,
};

const UNITS: &str = "/etc/systemd/system";
const PROGRAM_FOLDERS: [&str; 2] = ["/usr/local/bin", "/opt/bin"];
const OF_CONTAINERD: [&str; 4] = ["/var/lib/containerd", "/run/containerd", "/etc/containerd", "/opt/containerd"];
/// `reset` or this step deletes all that is in them, as in etcd's folder.
pub const DELETED_FOLDERS: [&str; 10] = [
    paths::STATE,
    paths::PKI,
    paths::KUBEADM_INPUT,
    paths::KUBELET_DIR,
    PROGRAM_DIR,
    POD_NETWORK_STATE,
    OF_CONTAINERD[0],
    OF_CONTAINERD[1],
    OF_CONTAINERD[2],
    OF_CONTAINERD[3],
];
/// A cluster's network add-on or the host's owner may have put others beside them.
const CNI_PLUGINS: &str = "bandwidth bridge dhcp dummy firewall host-device host-local ipvlan loopback macvlan portmap ptp \
                           sbr static tap tuning vlan vrf";
const COMMAND: Duration = Duration::from_secs(600);

/// So that no timer runs beside the next steps, and no boot restores the cluster. The container runtime starts if it can,
/// since only it can end the pods.
pub async fn disable_units(host: &Host) -> Result<()> {
    for unit in STARTED_UNITS {
        // A worker lacks some.
        host.command("systemctl")?.args(["disable", "--now", unit]).capture(COMMAND).await?;
    }
    host.command("systemctl")?.args(["start", "containerd"]).capture(COMMAND).await.map(drop)
}

/// It can be run again after a kill, since the record of the packages and the agent go last.
pub async fn uninstall(agent: &Agent, data_dir: &Path, cri_socket: &Path, secrets: &[PathBuf]) -> Result<()> {
    let host = &agent.host;
    agent.claim_host()?;
    for part in [&data_dir.join("member"), Path::new(paths::CA_CERT), Path::new(paths::KUBELET_CONF)] {
        refuse_unless!(!host.exists(part)?, "this host still has {}; run `agent reset` first", part.display());
    }
    let receipts = host.read(Receipts::PATH)?.map(|file| Receipts::parse(&file.content)).transpose()?;
    let mut packages = BTreeSet::from_iter(receipts.unwrap_or_default().packages.into_keys());
    if packages.contains(&Package::Containerd) && has_other_users(host, cri_socket).await {
        events::warn("containerd stays, since something besides Kubernetes uses it");
        packages.retain(|package| !matches!(package, Package::Containerd | Package::Runc | Package::CniPlugins));
    }
    steps::remove_service(host).await?;
    remove_units(host, packages.contains(&Package::Containerd)).await?;
    remove_files(host, &packages, data_dir, secrets)
}

/// Docker and nerdctl have namespaces of their own.
async fn has_other_users(host: &Host, socket: &Path) -> bool {
    let list =
        async { host.command("ctr")?.arg("--address").arg(socket).args(["namespaces", "ls", "-q"]).run(COMMAND).await };
    list.await.is_ok_and(|names| String::from_utf8_lossy(&names).split_whitespace().any(|name| name != "k8s.io"))
}

async fn remove_units(host: &Host, with_runtime: bool) -> Result<()> {
    let timers = STARTED_UNITS.into_iter().map(String::from);
    let mut units = Vec::from_iter(timers.flat_map(|unit| [unit.replace(".timer", ".service"), unit]).rev());
    units.dedup();
    for unit in ["kubelet.service"].into_iter().chain(with_runtime.then_some("containerd.service")) {
        let text = host.read(format!("{UNITS}/{unit}"))?.map(|file| file.content).unwrap_or_default();
        units.extend(String::from_utf8_lossy(&text).contains("installed by controlplane-agent").then(|| unit.into()));
    }
    for unit in units {
        if host.exists(format!("{UNITS}/{unit}"))? {
            host.command("systemctl")?.args(["disable", "--now", &unit]).run(COMMAND).await?;
            host.remove(format!("{UNITS}/{unit}"))?;
        }
    }
    host.services()?.reload().await
}

fn remove_files(host: &Host, packages: &BTreeSet<Package>, data_dir: &Path, secrets: &[PathBuf]) -> Result<()> {
    secrets.iter().try_for_each(|path| remove_secret(host, path))?;
    for package in packages {
        programs_of(*package).iter().try_for_each(|path| remove_program(host, path))?;
    }
    if packages.contains(&Package::Containerd) {
        OF_CONTAINERD.iter().try_for_each(|folder| remove_folder(host, folder))?;
    }
    for path in [paths::CONFIG, paths::SYSCTLS, paths::POD_NETWORK].into_iter().chain(kernel::FILES_FOR_BOOT) {
        host.remove(path)?;
    }
    [paths::KUBEADM_INPUT, PROGRAM_DIR, POD_NETWORK_STATE].iter().try_for_each(|folder| remove_folder(host, folder))?;
    let shared = [paths::KUBERNETES, paths::KUBELET_DIR, "/opt/cni", "/etc/cni"].map(Path::new);
    for folder in shared.into_iter().chain([data_dir]) {
        remove_empty_folders(&host.locate(folder)?);
    }
    if let Some(path) = host.list(paths::KUBERNETES)?.first() {
        events::warn(format!("{} stays, since the agent has not made {}", paths::KUBERNETES, path.display()));
    }
    remove_agent(host)?;
    remove_folder(host, paths::STATE)
}

fn remove_secret(host: &Host, path: &Path) -> Result<()> {
    let located = host.locate(path)?;
    if !located.is_file() {
        return Ok(());
    }
    if host.is_mounted_in(path)? {
        events::warn(format!("the secret {} is on another mount, so it stays", path.display()));
        return Ok(());
    }
    // If it is a link, the secret is in what it leads to.
    host.remove(Path::new("/").join(located.strip_prefix(host.root())?))?;
    host.remove(path)
}

fn programs_of(package: Package) -> Vec<String> {
    let names = match package {
        Package::CniPlugins => {
            return CNI_PLUGINS.split(' ').map(|it| format!("{}/{it}", paths::CNI_PLUGINS)).collect();
        }
        Package::Containerd => "containerd-shim containerd-shim-runc-v1 containerd-shim-runc-v2 ctr containerd",
        Package::Etcd => "etcd etcdctl etcdutl",
        other => other.program(),
    };
    names.split(' ').flat_map(|name| PROGRAM_FOLDERS.map(|folder| format!("{folder}/{name}"))).collect()
}

/// A folder for programs may be read-only, so nothing is tried where there is none.
fn remove_program(host: &Host, path: &str) -> Result<()> {
    if host.exists(path)? { host.remove(path) } else { Ok(()) }
}

fn remove_agent(host: &Host) -> Result<()> {
    const FOR_SUDO: &str = "/usr/sbin/agent";
    for path in PROGRAM_FOLDERS.map(|folder| format!("{folder}/agent")) {
        if host.exists(&path)? && host.locate(FOR_SUDO)? == host.locate(&path)? {
            host.remove(FOR_SUDO)?;
        }
        remove_program(host, &path)?;
    }
    Ok(())
}

/// What is mounted in it may be somebody's only data, and stays. If it is a mount point itself, it is emptied.
fn remove_folder(host: &Host, folder: &str) -> Result<()> {
    for entry in host.list(folder)? {
        match host.mounts_below(&entry)?.first() {
            Some(mount) => events::warn(format!("{} stays, since {} is mounted", entry.display(), mount.display())),
            None => host.remove(entry)?,
        }
    }
    _ = std::fs::remove_dir(host.locate(folder)?);
    Ok(())
}

/// A repository has empty folders that belong to it, so none is entered.
fn remove_empty_folders(located: &Path) {
    let is_repository = |path: &Path| path.join("config").is_file() && path.join("keys").is_dir();
    let walk = walkdir::WalkDir::new(located).same_file_system(true).into_iter();
    let walk = walk.filter_entry(|entry| entry.file_type().is_dir() && !is_repository(entry.path()));
    for folder in Vec::from_iter(walk.flatten()).iter().rev() {
        _ = std::fs::remove_dir(folder.path());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::File;

    #[test]
    fn only_what_apply_has_installed_is_removed() {
        let ours = [
            "/usr/local/bin/agent",
            "/usr/local/bin/etcdctl",
            "/opt/cni/bin/ptp",
            "/root/password",
            paths::CONFIG,
            paths::SYSCTLS,
            Receipts::PATH,
        ];
        let owners = [
            "/etc/containerd/config.toml",
            "/etc/kubernetes/notes",
            "/etc/kubernetes/repository/config",
            "/etc/kubernetes/repository/keys/1",
            "/opt/cni/bin/calico",
            "/usr/bin/kubelet",
            "/usr/local/bin/restic",
        ];
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        ours.iter().chain(&owners).for_each(|path| _ = host.write(path, &File::public("x")).unwrap());
        host.ensure_link("/usr/sbin/agent", "/usr/local/bin/agent").unwrap();
        let locks = host.make_private_dir("/etc/kubernetes/repository/locks").unwrap();
        let unused = host.make_private_dir("/etc/kubernetes/manifests").unwrap();
        let packages = [Package::Etcd, Package::CniPlugins, Package::Kubelet].into();
        remove_files(&host, &packages, Path::new("/var/lib/etcd"), &["/root/password".into()]).unwrap();
        assert!(locks.exists() && !unused.exists());
        let files = walkdir::WalkDir::new(root.path()).sort_by_file_name().into_iter().flatten();
        let path = |entry: walkdir::DirEntry| Path::new("/").join(entry.path().strip_prefix(root.path()).unwrap());
        assert_eq!(Vec::from_iter(files.filter(|it| !it.file_type().is_dir()).map(path)), owners.map(PathBuf::from));
    }
}
