//! The way back from an upgrade: the old files, kept on disk until the new version has proven itself.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use super::control_plane;
use crate::{
    config::{Version, paths},
    engine::{events, journal::read_versioned},
    etcd::versions,
    host::{File, Host, services::KUBELET},
    kubeadm::{
        flag_history,
        static_pod::{ETCD, StaticPod},
    },
    ops::{
        changes::{Changes, restarts},
        local::kubelet_version,
        session::Session,
        state::{self, HostState},
        target::Target,
    },
};

const PATH: &str = "/var/lib/controlplane-agent/rollback.json";
const BINARIES: &str = "/var/lib/controlplane-agent/rollback";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    /// Mode and base64 content; `None` for a file that was not there.
    files: BTreeMap<PathBuf, Option<(u32, String)>>,
    /// Where the copy of each replaced component is.
    binaries: BTreeMap<PathBuf, PathBuf>,
}

fn load(host: &Host) -> Result<Saved> {
    let none = Saved { version: FORMAT, files: BTreeMap::new(), binaries: BTreeMap::new() };
    host.read(PATH)?.map_or(Ok(none), |file| read_versioned(PATH, &file.content, FORMAT))
}

pub fn is_pending(host: &Host) -> Result<bool> {
    host.exists(PATH)
}

/// What an interrupted run saved stays: only that is known to have worked.
pub fn save(host: &Host, changes: &Changes, target: &Target) -> Result<()> {
    let mut saved = load(host)?;
    for (component, _) in target.components.iter().filter(|(component, _)| !component.archive) {
        if host.exists(&component.path)? && !saved.binaries.contains_key(&component.path) {
            let copy = PathBuf::from(BINARIES).join(&component.name);
            copy_binary(host, &component.path, &copy)?;
            saved.binaries.insert(component.path.clone(), copy);
        }
    }
    for path in changes.files.keys().cloned().chain([state::PATH.into()]) {
        let old = host.read(&path)?.map(|file| (file.mode, BASE64_STANDARD.encode(file.content)));
        saved.files.entry(path).or_insert(old);
    }
    host.write(PATH, &File::private(serde_json::to_vec(&saved)?)).map(drop)
}

pub fn discard(host: &Host) -> Result<()> {
    host.remove(PATH)?;
    host.remove(BINARIES)
}

fn copy_binary(host: &Host, from: &Path, to: &Path) -> Result<()> {
    host.write_from(to, std::fs::File::open(host.locate(from)?)?, 0o755)
}

/// Once every member runs a new minor, etcd moves the whole cluster to it, and the old one refuses to start.
async fn has_outgrown(session: &Session<'_>, etcd: Version) -> bool {
    session.cluster().await.is_ok_and(|cluster| versions::has_left(&cluster, etcd))
        || session.etcd_floor().is_some_and(|floor| floor > etcd)
}

pub async fn roll_back(session: &Session<'_>) -> Result<()> {
    let host = session.host();
    let mut files = BTreeMap::new();
    let saved = load(host)?;
    for (path, old) in saved.files {
        let decode = |(mode, content)| BASE64_STANDARD.decode(content).map(|content| File { content, mode });
        files.insert(path, old.map(decode).transpose().with_context(|| format!("{PATH} is damaged"))?);
    }
    let manifest = PathBuf::from(paths::manifest(ETCD));
    let old_etcd = files.get(&manifest).cloned().flatten().map(|file| StaticPod::parse(&file)).transpose()?;
    if let Some(old) = old_etcd.and_then(|pod| pod.version())
        && has_outgrown(session, old).await
    {
        events::warn(format!(
            "etcd cannot go back to {old}: the whole cluster has moved to the next minor. It stays as it is, and the \
             rest is rolled back. Only `agent restore` with the backup from before the upgrade brings {old} back"
        ));
        files.remove(&manifest);
        // Or the manifest that stays would pass for one that was edited by hand.
        if let Some(Some(remembered)) = files.get_mut(Path::new(state::PATH)) {
            *remembered =
                HostState::parse(remembered)?.with_file(manifest.clone(), &host.require(&manifest)?).to_file()?;
        }
    }
    let replaces_kubelet = saved.binaries.keys().any(|path| path.ends_with(KUBELET));
    if let Some(Some(flags)) = files.get_mut(Path::new(paths::KUBELET_FLAGS)).filter(|_| !replaces_kubelet)
        && let Ok(staying) = kubelet_version(host).await
    {
        flags.content = flag_history::kubelet_flags_for(staying, &String::from_utf8_lossy(&flags.content)).into();
    }
    // The swap may have stopped these and failed before it changed a file.
    let mut awaited = restarts(files.keys(), &host.read_tree(paths::MANIFESTS)?);
    let mut changes = Changes::between(host, files)?;
    if replaces_kubelet {
        changes.restart.extend(control_plane::own_pods(session)?.into_iter().chain([KUBELET.into()]));
    }
    let put_back = || saved.binaries.iter().try_for_each(|(path, copy)| copy_binary(host, copy, path));
    control_plane::swap(session, &changes, put_back).await?;
    awaited.extend(changes.restart);
    control_plane::await_pods(session, &Vec::from_iter(awaited)).await?;
    discard(host)
}
