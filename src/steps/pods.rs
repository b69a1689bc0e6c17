//! Stopping the host's static pods, and keeping their manifests out of the kubelet's folder.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use futures::future::try_join_all;

use crate::{
    config::paths,
    driver::{Recovery, Step, Work},
    fleet::{Disruption, DisruptionPermit, Session},
    host::{Host, Runtime, services::KUBELET},
    kubeadm::static_pod::{API_SERVER, CORE, ETCD, StaticPod},
    node::{
        running::{self, is_core, pod_name},
        state::HostState,
    },
};

/// Beyond the drain time: the API server's own limits for watches and requests.
const GRACE: Duration = Duration::from_secs(30);

/// The manifests that the agent put on the host, by name.
pub fn own_pods(host: &Host) -> BTreeSet<String> {
    let written = HostState::load(host).unwrap_or_default().files;
    written.keys().filter_map(|path| pod_name(path)).chain(CORE.map(String::from)).collect()
}

/// The pods in the manifests folder that may hold a virtual IP, whoever wrote them.
fn address_holders(host: &Host) -> Result<Vec<(PathBuf, String)>> {
    let pods = host
        .read_tree(paths::MANIFESTS)?
        .into_iter()
        .filter_map(|(path, file)| Some((path, StaticPod::parse(&file).ok()?)));
    let holders = pods.filter(|(_, pod)| pod.manages_addresses() && !is_core(pod.name()));
    Ok(holders.map(|(path, pod)| (path, pod.name().into())).collect())
}

/// Before the kubelet is paused, so that a run that has lost its lock changes nothing.
pub(super) async fn confirm_lock_for(session: &Session, disruption: Disruption) -> Result<()> {
    let is_guarded = matches!(disruption, Disruption::Stop | Disruption::Restart) && session.holds_lock();
    if is_guarded { session.confirm_lock().await } else { Ok(()) }
}

/// Static pods in the order in which they stop, by their names in the container runtime.
pub(super) struct Shutdown {
    runtime: Runtime,
    grace: Duration,
    /// Those that may hold a virtual IP, the scheduler and the controller manager.
    first: BTreeSet<String>,
    api_server: Option<String>,
    last: Vec<String>,
    etcd: Option<String>,
}

impl Shutdown {
    pub async fn of(session: &Session, names: &BTreeSet<String>) -> Result<Self> {
        let (runtime, grace) = (session.runtime().await?, session.settings.api_server.drain + GRACE);
        let mut shutdown =
            Self { runtime, grace, first: BTreeSet::new(), api_server: None, last: Vec::new(), etcd: None };
        for name in names {
            // One that cannot be read may still be running, under the usual name.
            let pod = running::pod(session.host(), name).ok().flatten();
            let is_first = is_core(name) || pod.as_ref().is_some_and(StaticPod::manages_addresses);
            let pod = pod.map_or(name.clone(), |pod| pod.name().into());
            match name.as_str() {
                API_SERVER => shutdown.api_server = Some(pod),
                ETCD => shutdown.etcd = Some(pod),
                _ if is_first => drop(shutdown.first.insert(pod)),
                _ => shutdown.last.push(pod),
            }
        }
        if shutdown.api_server.is_some() {
            shutdown.first.extend(address_holders(session.host())?.into_iter().map(|(_, name)| name));
        }
        Ok(shutdown)
    }

    /// With the kubelet stopped. `before_etcd` runs once it is certain that etcd stops.
    pub async fn run(
        &self,
        session: &Session,
        disruption: Disruption,
        before_etcd: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.stop(&self.first).await?;
        self.stop(&self.api_server).await?;
        let etcd = async {
            let Some(etcd) = &self.etcd else { return Ok(()) };
            let permit = session.permit(disruption).await?;
            before_etcd()?;
            self.stop_etcd(etcd, permit).await
        };
        futures::try_join!(etcd, self.stop(&self.last))?;
        let all = self.first.iter().chain(&self.api_server).chain(&self.last).chain(&self.etcd);
        try_join_all(all.map(|pod| self.runtime.remove(pod))).await.map(drop)
    }

    async fn stop<'p>(&self, pods: impl IntoIterator<Item = &'p String>) -> Result<()> {
        try_join_all(pods.into_iter().map(|pod| self.runtime.stop(pod, self.grace))).await.map(drop)
    }

    async fn stop_etcd(&self, pod: &str, _permit: DisruptionPermit) -> Result<()> {
        self.runtime.stop(pod, self.grace).await
    }
}

pub fn park(disruption: Disruption) -> Step {
    Step::new("stop", "stop the control plane", Recovery::Keep, async move |Work { session, .. }| {
        park_pods(session, own_pods(session.host()), disruption).await
    })
}

pub async fn park_pods(session: &Session, names: BTreeSet<String>, disruption: Disruption) -> Result<()> {
    confirm_lock_for(session, disruption).await?;
    let (host, services) = (session.host(), session.host().services()?);
    let shutdown = Shutdown::of(session, &names).await?;
    let pause = if services.is_running(KUBELET).await? { Some(services.pause_kubelet().await?) } else { None };
    let park = |path: &Path, dir: &str| match path.file_name() {
        Some(name) if host.exists(path)? => {
            host.make_private_dir(dir).and_then(|_| host.rename(path, Path::new(dir).join(name)))
        }
        _ => Ok(()),
    };
    let park_own = |name: &str| park(paths::manifest(name).as_ref(), paths::PARKED);
    names.iter().filter(|name| *name != ETCD).try_for_each(|name| park_own(name))?;
    address_holders(host)?.iter().try_for_each(|(path, _)| park(path, paths::PARKED_OTHERS))?;
    shutdown.run(session, disruption, || park_own(ETCD)).await?;
    if pause.is_some() {
        services.start(KUBELET).await?;
    }
    Ok(())
}

/// Moves the manifests in `dir` back to where the kubelet runs them.
pub fn unpark_from(host: &Host, dir: &str) -> Result<()> {
    for path in host.list(dir)? {
        // One that is in place was written since, by an operation that did not get to its end.
        let place = Path::new(paths::MANIFESTS).join(path.strip_prefix(dir)?);
        if !host.exists(&place)? {
            host.rename(&path, place)?;
        }
    }
    host.remove(dir)
}

pub fn remove_manifests() -> Step {
    Step::new("remove-manifests", "remove the manifests", Recovery::Keep, async |work| {
        work.session.host().remove(paths::PARKED)
    })
}
