//! Stopping static pods in an order that clients notice least.

use std::{collections::BTreeSet, future::pending, path::PathBuf, time::Duration};

use anyhow::Result;
use futures::future::try_join_all;
use tokio::time::sleep;

use super::stable::has_started_controllers;
use crate::{
    base::within,
    config::paths,
    fleet::{Disruption, DisruptionPermit, Session},
    host::{
        Host, Runtime,
        network::{self, Port},
    },
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, ETCD, StaticPod},
    node::running::{self, is_core},
};

/// Beyond the drain time: the API server's own limits for watches and requests.
const GRACE: Duration = Duration::from_secs(30);
/// An API server that is not ready has no clients to drain, and without etcd it never exits by itself.
const BROKEN_GRACE: Duration = Duration::from_secs(3);
/// For the last answers, and the notice to reconnect, to reach the clients.
const LAST_PACKETS: Duration = Duration::from_millis(500);
/// For what only saves time.
const GLANCE: Duration = Duration::from_secs(1);

/// The pods in the manifests folder that may hold a virtual IP, whoever wrote them.
pub(super) fn address_holders(host: &Host) -> Result<Vec<(PathBuf, String)>> {
    let pods = host
        .read_tree(paths::MANIFESTS)?
        .into_iter()
        .filter_map(|(path, file)| Some((path, StaticPod::parse(&file).ok()?)));
    let holders = pods.filter(|(_, pod)| pod.manages_addresses() && !is_core(pod.name()));
    Ok(holders.map(|(path, pod)| (path, pod.name().into())).collect())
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
        let has_led = self.first.contains(CONTROLLER_MANAGER) && leads_controllers(session.host()).await;
        self.stop(&self.first).await?;
        if let Some(api_server) = &self.api_server {
            let is_broken =
                matches!(disruption, Disruption::Accepted | Disruption::Repair) && !session.is_api_ready().await;
            tokio::select! {
                biased;
                stopped = self.runtime.stop(api_server, if is_broken { BROKEN_GRACE } else { self.grace }) => stopped?,
                () = await_last_answer(session) => self.runtime.stop(api_server, Duration::ZERO).await?,
            }
        }
        let etcd = async {
            let Some(etcd) = &self.etcd else { return Ok(()) };
            let permit = session.permit(disruption).await?;
            before_etcd()?;
            self.stop_etcd(etcd, permit).await
        };
        futures::try_join!(etcd, self.stop(&self.last))?;
        let all = self.first.iter().chain(&self.api_server).chain(&self.last).chain(&self.etcd);
        let releasing = async {
            if has_led {
                _ = within(GLANCE, release_leadership(session)).await;
            }
        };
        futures::join!(try_join_all(all.map(|pod| self.runtime.remove(pod))), releasing).0.map(drop)
    }

    async fn stop<'p>(&self, pods: impl IntoIterator<Item = &'p String>) -> Result<()> {
        try_join_all(pods.into_iter().map(|pod| self.runtime.stop(pod, self.grace))).await.map(drop)
    }

    async fn stop_etcd(&self, pod: &str, _permit: DisruptionPermit) -> Result<()> {
        self.runtime.stop(pod, self.grace).await
    }
}

/// Returns once the API server has answered its last request. Only watches are open then, on which it would wait 2 s more.
async fn await_last_answer(session: &Session) {
    let pod = running::pod(session.host(), API_SERVER).ok().flatten();
    // With that flag it closes its port after the last answer. Audit events may still wait in a batch.
    let is_idle_once_closed = pod.is_some_and(|pod| {
        pod.flag("shutdown-send-retry-after") == Some("true")
            && pod.flag("audit-webhook-config-file").is_none()
            && pod.flag("audit-log-mode") != Some("batch")
    });
    let server = session.settings.local_api();
    if !is_idle_once_closed || network::probe(&server, GLANCE).await != Port::Open {
        return pending().await;
    }
    sleep(session.settings.api_server.drain).await;
    while network::probe(&server, GLANCE).await != Port::Closed {
        sleep(Duration::from_millis(50)).await;
    }
    sleep(LAST_PACKETS).await;
}

async fn leads_controllers(host: &Host) -> bool {
    let Ok(Some(pod)) = running::pod(host, CONTROLLER_MANAGER) else { return false };
    pod.probe().is_some() && within(GLANCE, has_started_controllers(&pod)).await.unwrap_or(false)
}

/// For a leader that has been stopped. Its successor would otherwise wait 15 s, with no controller running.
async fn release_leadership(session: &Session) -> Result<()> {
    let api = session.api_of(session.quorate_cluster().await?.serving()).await?;
    let hostname = session.host().hostname()?;
    match api.leader(CONTROLLER_MANAGER).await?.filter(|leader| leader.is_on(&hostname)) {
        Some(leader) => api.depose(CONTROLLER_MANAGER, &leader).await,
        None => Ok(()),
    }
}
