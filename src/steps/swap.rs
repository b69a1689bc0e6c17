//! The one way that files are put in place on a host.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::{
    access::set_access,
    host::put_components,
    pods::{confirm_lock_for, unpark_from},
    shutdown::Shutdown,
};
use crate::{
    base::{clock, events},
    config::paths,
    driver::{Recovery, Step, Work},
    fleet::{Disruption, Session},
    host::{Draft, File, Permissions, services::KUBELET},
    kubeadm::static_pod::API_SERVER,
    node::{backup_settings, changes::Changes, running::pod_name, state::HostState, target::link_pki},
};

/// Stops what the changes restart, writes them, and starts it again.
pub fn swap(changes: Changes, disruption: Disruption) -> Step {
    let mut description = describe_writing(&changes);
    if !changes.restart.is_empty() {
        let verb = if changes.previous.is_empty() { "start" } else { "restart" };
        let names = Vec::from_iter(changes.restart.iter().map(|name| name.trim_start_matches("kube-")));
        description += &format!(" and {verb} {}", names.join(", "));
    }
    Step::new("swap", description, Recovery::Keep, async move |work| {
        let install = async || if changes.components { put_components(work) } else { Ok(()) };
        swap_files(&work.session, &changes, disruption, install).await
    })
}

/// For a host on which nothing reads them yet.
pub fn write_files(changes: Changes) -> Step {
    Step::new("write-files", describe_writing(&changes), Recovery::Keep, async move |Work { session, .. }| {
        place(session, &changes, draft(session, &changes)?)
    })
}

fn describe_writing(changes: &Changes) -> String {
    match changes.files.len() {
        1 => "write 1 file".into(),
        count => format!("write {count} files"),
    }
}

/// In place of a swap, if there is nothing to write: an edit by hand may be in the config by now.
pub fn record_files(changes: &Changes) -> Option<Step> {
    let misrecorded = Some(changes.misrecorded.clone()).filter(|it| !it.is_empty())?;
    Some(Step::new("record-files", "record the files that already fit the config", Recovery::Keep, async move |work| {
        let mut state = HostState::load(work.session.host())?;
        state.files.retain(|path, _| !misrecorded.contains_key(path));
        state.files.extend(misrecorded.iter().filter_map(|(path, hash)| Some((path.clone(), hash.clone()?))));
        state.save(work.session.host())
    }))
}

/// In the order of their placing; `None` removes the file.
type Drafts<'a> = Vec<(&'a PathBuf, Option<Draft>)>;

fn draft<'a>(session: &Session, changes: &'a Changes) -> Result<Drafts<'a>> {
    let host = session.host();
    let replaced = changes.to_set_aside();
    if !replaced.is_empty() {
        let dir = format!("{}/aside/{}", paths::STATE, clock::stamp());
        host.make_private_dir(&dir)?;
        replaced.iter().try_for_each(|(path, file)| host.write(format!("{dir}{}", path.display()), file).map(drop))?;
        events::note(format!("the files that were replaced are kept in {dir}"));
    }
    if let Some(Some(config)) = changes.files.get(Path::new(paths::APPLIED_CONFIG)) {
        backup_settings::note_applying(host, &config.content)?;
    }
    link_pki(host, &session.settings.certificates.directory)?;
    if changes.files.contains_key(Path::new(paths::KUBELET_CLIENT)) {
        host.ensure_link(paths::KUBELET_CLIENT, "kubelet-client-issued.pem")?;
    }
    // A key goes before its certificate, which would otherwise look like an external CA after a kill. The kubelet's
    // files and the manifests come after all that they need.
    let turn = |path: &PathBuf| match path.extension().and_then(|extension| extension.to_str()) {
        _ if pod_name(path).is_some() => 3,
        _ if path.starts_with(paths::KUBELET_DIR) => 2,
        Some("key") => 0,
        _ => 1,
    };
    let mut files: Vec<_> = changes.files.iter().collect();
    files.sort_by_key(|(path, _)| turn(path));
    let draft = |path: &PathBuf, file: &File| {
        let draft = host.draft(path, file.content.as_slice(), file.mode)?;
        let has_set_mode = session.settings.tuning.files.get(path).is_some_and(|it| it.mode.is_some());
        let inherited = changes.permissions.get(path).filter(|_| !changes.previous.contains_key(path) && !has_set_mode);
        // As in `keep_modes`, a private file does not become readable for everybody.
        let inherited = inherited.map(|it| Permissions { mode: it.mode & (0o770 | file.mode), ..*it });
        inherited.map_or(Ok(()), |permissions| draft.set(permissions)).map(|()| draft)
    };
    files.into_iter().map(|(path, file)| Ok((path, file.as_ref().map(|file| draft(path, file)).transpose()?))).collect()
}

fn place(session: &Session, changes: &Changes, drafts: Drafts) -> Result<()> {
    let host = session.host();
    drafts.into_iter().try_for_each(|(path, draft)| draft.map_or_else(|| host.remove(path), Draft::place))?;
    for (path, permissions) in &changes.permissions {
        if host.locate(path)?.is_dir() && host.permissions(path)?.is_some_and(|own| own.uid == 0) {
            host.set_permissions(path, *permissions)?;
        }
    }
    set_access(host, &session.settings)?;
    let Some(files) = changes.remember.clone() else { return Ok(()) };
    let mut state = HostState::load(host)?;
    let identity = session.agent.identity()?;
    (state.node, state.files) = (identity.node, files);
    state.role = (!session.settings.node.listed).then_some(session.settings.node.role);
    state.save(host)
}

/// No file changes while what reads it runs, so after a kill whatever runs has the files that are on disk.
pub async fn swap_files(
    session: &Session,
    changes: &Changes,
    disruption: Disruption,
    install: impl AsyncFnOnce() -> Result<()>,
) -> Result<()> {
    // A full disk must show while the control plane still runs, and not between a key and its certificate.
    let drafts = draft(session, changes)?;
    confirm_lock_for(session, disruption).await?;
    let services = session.host().services()?;
    let pods: BTreeSet<_> = changes.restart.iter().filter(|name| *name != KUBELET).cloned().collect();
    let was_running = services.is_running(KUBELET).await?;
    let pause = if was_running && !changes.restart.is_empty() { Some(services.pause_kubelet().await?) } else { None };
    if !pods.is_empty() {
        Shutdown::of(session, &pods).await?.run(session, disruption, || Ok(())).await?;
    }
    install().await?;
    place(session, changes, drafts)?;
    if changes.files.contains_key(Path::new(&paths::manifest(API_SERVER))) {
        unpark_from(session.host(), paths::PARKED_OTHERS)?;
    }
    if changes.components || changes.files.keys().any(|path| path.starts_with("/etc/systemd")) {
        services.reload().await?;
    }
    // One that was not running may be waiting out a restart delay.
    if was_running {
        services.start(KUBELET).await?
    } else {
        services.restart(KUBELET).await?
    }
    drop(pause);
    services.enable(KUBELET).await
}
