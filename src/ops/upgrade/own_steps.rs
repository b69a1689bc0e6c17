//! The steps that only an upgrade has.

use std::path::{Path, PathBuf};

use crate::{
    base::{clock, events, retry},
    cluster::marks::Marks,
    config::{Version, paths},
    driver::{Recovery, Step, Work},
    etcd::versions,
    fleet::{Disruption, Rollout, Session},
    host::services::KUBELET,
    kubeadm::{
        flag_history,
        static_pod::{ETCD, StaticPod},
    },
    node::{
        Milestone,
        changes::{Changes, restarts},
        rollback, running,
        state::{self, HostState},
    },
    steps,
};

pub fn save_rollback(changes: Changes) -> Step {
    let undo = Recovery::Undo(roll_back().into());
    Step::new("save-rollback", "save the rollback files", undo, async move |work| {
        rollback::save(work.session.host(), changes.files.keys(), &work.target()?.components)
    })
    .marking(Milestone::Swapping)
}

pub fn commit() -> Step {
    Step::new("commit", "delete the rollback files", Recovery::NoReturn, async |work| {
        rollback::discard(work.session.host())
    })
    .marking(Milestone::SwapIsProven)
}

/// Once every member runs a new minor, etcd moves the whole cluster to it, and the old one refuses to start.
async fn has_outgrown(session: &Session, etcd: Version) -> bool {
    session.cluster().await.is_ok_and(|cluster| versions::has_left(&cluster, etcd))
        || session.etcd_floor().is_some_and(|floor| floor > etcd)
}

fn roll_back() -> Step {
    Step::new("roll-back", "roll back", Recovery::Keep, async move |Work { session, .. }| {
        let host = session.host();
        let rollback::Before { mut files, binaries } = rollback::read(host)?;
        let manifest = PathBuf::from(paths::manifest(ETCD));
        let old_etcd = files.get(&manifest).cloned().flatten().and_then(|file| StaticPod::parse(&file).ok());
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
        let replaces_kubelet = binaries.keys().any(|path| path.ends_with(KUBELET));
        if let Some(Some(flags)) = files.get_mut(Path::new(paths::KUBELET_FLAGS)).filter(|_| !replaces_kubelet)
            && let Ok(staying) = running::kubelet_version(host).await
        {
            flags.content = flag_history::kubelet_flags_for(staying, &String::from_utf8_lossy(&flags.content)).into();
        }
        // The swap may have stopped these and failed before it changed a file.
        let mut awaited = restarts(files.keys(), &host.read_tree(paths::MANIFESTS)?);
        let mut changes = Changes::between(host, files)?;
        if replaces_kubelet {
            changes.restart.extend(steps::own_pods(host).into_iter().chain([KUBELET.into()]));
        }
        let put_back = async || binaries.iter().try_for_each(|(path, copy)| rollback::copy_binary(host, copy, path));
        steps::swap_files(session, &changes, Disruption::Repair, put_back).await?;
        awaited.extend(changes.restart);
        steps::wait_for_pods(session, &Vec::from_iter(awaited)).await?;
        rollback::discard(host)
    })
}

pub fn relabel(earlier: Marks) -> Step {
    Step::new(
        "relabel",
        "bring the Nodes' labels and taints up to date",
        Recovery::Keep,
        async move |Work { session, .. }| {
            let api = session.api().await?;
            retry("the API server to mark the Node", async || api.mark_node(&session.settings, &earlier).await).await?;
            retry("the API server to mark the workers", async || steps::mark_workers(session, &api, None).await).await
        },
    )
}

pub fn note_backed_up() -> Step {
    Step::new("note-backup", "record the backup for the other hosts", Recovery::Harmless, async |work| {
        Rollout::update(&work.session, |rollout| rollout.backed_up = Some(clock::now())).await
    })
}
