//! Starting, stopping and swapping the host's static pods.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;

use crate::{
    cluster,
    config::paths,
    engine::{Hopeless, events, wait_for},
    host::{Draft, File, Runtime, services::KUBELET},
    kubeadm::static_pod::{API_SERVER, CORE, ETCD, StaticPod},
    ops::{
        changes::{Changes, is_core, pod_name},
        local::{self, PARKED},
        session::Session,
        state::HostState,
    },
    pki,
};

pub const START: Duration = Duration::from_secs(240);
/// Beyond the drain time: the API server's own limits for watches and requests.
const GRACE: Duration = Duration::from_secs(30);
/// A component may well die once while the one below it starts.
const CRASHES: usize = 3;

pub fn write(session: &Session, changes: &Changes) -> Result<()> {
    place(session, changes, draft(session, changes)?)
}

/// In the order of their placing; `None` removes the file.
type Drafts<'a> = Vec<(&'a PathBuf, Option<Draft>)>;

fn draft<'a>(session: &Session, changes: &'a Changes) -> Result<Drafts<'a>> {
    let host = session.host();
    let precious = changes.to_set_aside();
    if !precious.is_empty() {
        let dir = format!("{}/aside/{}", paths::STATE, jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"));
        host.make_private_dir(&dir)?;
        precious.iter().try_for_each(|(path, file)| host.write(format!("{dir}{}", path.display()), file).map(drop))?;
        events::note(format!("the files that were replaced are kept in {dir}"));
    }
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
    let draft = |path, file: &File| host.draft(path, file.content.as_slice(), file.mode);
    files.into_iter().map(|(path, file)| Ok((path, file.as_ref().map(|file| draft(path, file)).transpose()?))).collect()
}

fn place(session: &Session, changes: &Changes, drafts: Drafts) -> Result<()> {
    let host = session.host();
    drafts.into_iter().try_for_each(|(path, draft)| draft.map_or_else(|| host.remove(path), Draft::place))?;
    let Some(files) = changes.remember.clone() else { return Ok(()) };
    let mut state = HostState::load(host)?;
    let identity = session.agent.identity()?;
    (state.node, state.files) = (identity.node, files);
    state.role = (!session.settings.node.listed).then_some(session.settings.node.role);
    state.save(host)
}

/// The manifests that the agent put on the host, by name.
pub fn own_pods(session: &Session) -> Result<BTreeSet<String>> {
    let written = HostState::load(session.host())?.files;
    Ok(written.keys().filter_map(|path| pod_name(path)).chain(CORE.map(String::from)).collect())
}

/// With the kubelet stopped. A virtual IP moves first, then the API server drains, and etcd goes last.
async fn stop_pods(session: &Session<'_>, runtime: &Runtime, names: &BTreeSet<String>) -> Result<()> {
    let mut pods = Vec::new();
    for name in own_pods(session)?.union(names) {
        // One that cannot be read may still be running, under the usual name.
        let pod = local::pod(session.host(), name).ok().flatten();
        let holds_address = !is_core(name) && pod.as_ref().is_some_and(StaticPod::manages_addresses);
        let turn = match name.as_str() {
            API_SERVER => 1,
            ETCD => 2,
            name if is_core(name) || holds_address => 0,
            _ => 2,
        };
        if names.contains(name) || (holds_address && names.contains(API_SERVER)) {
            pods.push((turn, pod.map_or(name.clone(), |pod| pod.name().into())));
        }
    }
    let grace = session.settings.api_server.drain + GRACE;
    for turn in 0..3 {
        try_join_all(pods.iter().filter(|pod| pod.0 == turn).map(|(_, name)| runtime.stop(name, grace))).await?;
    }
    try_join_all(pods.iter().map(|(_, name)| runtime.remove(name))).await.map(drop)
}

/// No file changes while what reads it runs, so after a kill whatever runs has the files that are on disk.
pub async fn swap(session: &Session<'_>, changes: &Changes, install: impl FnOnce() -> Result<()>) -> Result<()> {
    // A full disk must show while the control plane still runs, and not between a key and its certificate.
    let drafts = draft(session, changes)?;
    let services = session.host().services()?;
    let pods: BTreeSet<_> = changes.restart.iter().filter(|name| *name != KUBELET).cloned().collect();
    let running = services.is_running(KUBELET).await?;
    let pause = if running && !changes.restart.is_empty() { Some(services.pause_kubelet().await?) } else { None };
    if !pods.is_empty() {
        stop_pods(session, &session.runtime().await?, &pods).await?;
    }
    install()?;
    place(session, changes, drafts)?;
    if changes.components || changes.files.keys().any(|path| path.starts_with("/etc/systemd")) {
        services.reload().await?;
    }
    // One that was not running may be waiting out a restart delay.
    if running {
        services.start(KUBELET).await?
    } else {
        services.restart(KUBELET).await?
    }
    drop(pause);
    services.enable(KUBELET).await
}

pub async fn park(session: &Session<'_>, except: Option<&str>) -> Result<()> {
    let (host, services) = (session.host(), session.host().services()?);
    let pause = if services.is_running(KUBELET).await? { Some(services.pause_kubelet().await?) } else { None };
    let mut names = own_pods(session)?;
    names.retain(|name| Some(name.as_str()) != except);
    host.make_private_dir(PARKED)?;
    for name in &names {
        if host.exists(paths::manifest(name))? {
            host.rename(paths::manifest(name), format!("{PARKED}/{name}.yaml"))?;
        }
    }
    stop_pods(session, &session.runtime().await?, &names).await?;
    if pause.is_some() {
        services.start(KUBELET).await?;
    }
    Ok(())
}

pub async fn unpark(session: &Session<'_>) -> Result<()> {
    let host = session.host();
    for path in host.list(PARKED)? {
        // One that is in place was written since, by an operation that did not get to its end.
        let place = Path::new(paths::MANIFESTS).join(path.strip_prefix(PARKED)?);
        if !host.exists(&place)? {
            host.rename(&path, place)?;
        }
    }
    host.remove(PARKED)?;
    host.services()?.start(KUBELET).await
}

pub fn remove_manifests(session: &Session) -> Result<()> {
    session.host().remove(PARKED)
}

pub async fn await_pods(session: &Session<'_>, names: &[String]) -> Result<()> {
    let runtime = session.runtime().await?;
    let names = names.iter().filter(|name| *name != KUBELET);
    try_join_all(names.map(|name| await_pod(session, &runtime, name))).await.map(drop)
}

async fn await_pod(session: &Session<'_>, runtime: &Runtime, name: &str) -> Result<()> {
    let Some(pod) = StaticPod::on_host(session.host(), name)? else { return Ok(()) };
    let api = session.api().await?;
    let mut watch = Watch::new(runtime, pod.name());
    let ready = async || {
        let image = watch.running().await?;
        ensure!(image.is_empty() || pod.images().any(|wanted| wanted == image), "it runs {image}");
        match (name, pod.probe()) {
            (API_SERVER, _) => {
                api.ready().await?;
                let version = api.version().await?;
                ensure!(pod.version().is_none_or(|wanted| wanted == version), "it serves {version}");
                Ok(())
            }
            (_, Some((origin, path))) => cluster::probe(&origin, &path).await,
            (_, None) => Ok(()),
        }
    };
    let result = wait_for(name, START, ready).await;
    watch.explain(session, result).await
}

/// Follows a static pod through its start.
pub struct Watch<'a> {
    runtime: &'a Runtime,
    pod: &'a str,
    crashed: BTreeSet<String>,
}

impl<'a> Watch<'a> {
    pub fn new(runtime: &'a Runtime, pod: &'a str) -> Self {
        Self { runtime, pod, crashed: BTreeSet::new() }
    }

    /// The image that it runs now.
    pub async fn running(&mut self) -> Result<String> {
        let container = self.runtime.container(self.pod).await?.context("the kubelet has not started it yet")?;
        if container.exited {
            self.crashed.insert(container.id);
            ensure!(self.crashed.len() < CRASHES, Hopeless("it keeps exiting".into()));
            bail!("it has exited");
        }
        ensure!(container.running, "it is starting");
        Ok(container.image)
    }

    /// Adds the pod's last log lines to a failure, or the kubelet's if the pod has none.
    pub async fn explain(&self, session: &Session<'_>, result: Result<()>) -> Result<()> {
        let Err(error) = result else { return Ok(()) };
        let (whose, log) = match self.runtime.log(self.pod, 8).await.unwrap_or_default() {
            none if none.is_empty() => (KUBELET, session.host().services()?.log(KUBELET, 8).await.unwrap_or_default()),
            log => (self.pod, log),
        };
        let lines: Vec<_> = log.lines().map(|line| format!("  {:.400}", line)).collect();
        Err(anyhow!("{error:#}\nThe last log lines of {whose}:\n{}", lines.join("\n")))
    }
}

pub async fn check_served(session: &Session<'_>) -> Result<()> {
    let served = pki::served(&session.settings, &pki::read(session.host())?);
    let check = async |(name, server, certificate): &(&str, _, Vec<u8>)| {
        wait_for(&format!("{name} to serve its new certificate"), START, async || {
            ensure!(pki::presented(server).await? == *certificate, "it serves another one");
            Ok(())
        })
        .await
    };
    try_join_all(served.iter().map(check)).await.map(drop)
}
