//! The one step that deletes data and keys.

use std::{path::Path, time::Duration};

use anyhow::Result;

use crate::{
    base::events,
    config::paths,
    driver::{Recovery, Step, Work},
    etcd::data::Dirs,
    fleet::{Fence, Session},
    host::{File, process::Run, services::KUBELET},
    kubeadm::static_pod::CORE,
    node::{parts::PROGRAM_DIR, state::HostState},
    pki, steps,
};

/// The config and the operator's own files stay, so that the host can be used again.
pub fn erase() -> Step {
    Step::new(
        "erase",
        "delete this host's keys, data and settings",
        Recovery::NoReturn,
        async move |Work { session, .. }| {
            let (host, services, runtime) = (session.host(), session.host().services()?, session.runtime().await?);
            steps::remove_service(host).await?;
            Fence::lift(host).await?;
            services.stop(KUBELET).await?;
            if let Err(error) = runtime.remove_all().await {
                remove_pods_without_network(session, error).await?;
            }
            if host
                .read(paths::ROOT_KUBECONFIG)?
                .is_some_and(|own| pki::is_issued_by(&own.content, &session.credentials))
            {
                host.remove(paths::ROOT_KUBECONFIG)?;
            }
            let written = HostState::load(host).unwrap_or_default().files.into_keys();
            let credentials = session.credentials.keys().filter(|path| pki::is_leaf(path)).cloned();
            let folders =
                [paths::PARKED, paths::KUBEADM_INPUT, paths::BOOTSTRAP_KUBELET_CONF, paths::POD_NETWORK, PROGRAM_DIR];
            // The data goes before the files that say where it is.
            let etcd = Dirs::from(&session.settings.etcd);
            for path in host
                .list(etcd.log())?
                .into_iter()
                .filter(|_| etcd.separate_log.is_some())
                .chain(host.list(etcd.data)?)
                .chain(written)
                .chain(CORE.map(|pod| paths::manifest(pod).into()))
                .chain(credentials)
                .chain(folders.map(Into::into))
                .chain(host.list(paths::PKI)?)
            {
                host.remove(path)?;
            }
            erase_kubelet_dir(session).await?;
            let is_spent = |path: &std::path::PathBuf| {
                // The programs stay, so their record does too.
                !["staging", "components", "packages.json", "journal.json", "log"]
                    .iter()
                    .any(|kept| path.ends_with(kept))
            };
            host.list(paths::STATE)?.into_iter().filter(is_spent).try_for_each(|path| host.remove(path))
        },
    )
}

/// containerd removes no pod while it has no network config, as after a network plugin was uninstalled.
async fn remove_pods_without_network(session: &Session, error: anyhow::Error) -> Result<()> {
    if !error.to_string().contains("cni plugin not initialized") {
        return Err(error);
    }
    let config = serde_json::json!({"cniVersion": "1.0.0", "name": "none", "plugins": [{"type": "loopback"}]});
    session.host().write(paths::POD_NETWORK, &File::public(config.to_string()))?;
    session.runtime().await?.remove_all().await
}

/// A pod's volume may be somebody's only data, so no folder is deleted while anything is mounted in it.
async fn erase_kubelet_dir(session: &Session) -> Result<()> {
    let host = session.host();
    for entry in host.list(paths::KUBELET_DIR)? {
        for mount in host.mounts_below(&entry)? {
            let on_host = Path::new("/").join(mount.strip_prefix(host.root())?);
            // In the host's own mount namespace: a container's unmounts do not reach it.
            let mut unmount = host.command("nsenter")?;
            unmount.args(["--mount=/proc/1/ns/mnt", "umount"]).arg(on_host).capture(Duration::from_secs(30)).await?;
        }
        match host.mounts_below(&entry)?.first() {
            Some(mount) => {
                events::warn(format!("{} stays, since {} is still mounted", entry.display(), mount.display()))
            }
            None => host.remove(entry)?,
        }
    }
    Ok(())
}
