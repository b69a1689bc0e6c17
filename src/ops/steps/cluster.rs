//! Steps that write to the cluster's records.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use jiff::Timestamp;

use super::{Work, control_plane::START};
use crate::{
    addons::core_dns,
    cluster::{Api, Credentials, records::Progress},
    config::{Version, paths},
    engine::wait_for,
    etcd::records::{HostRecord, ROLLOUT, RolloutRecord},
    host::{File, services::KUBELET},
    kubeadm::render,
    ops::{session::Session, worker},
};

const RETRY: Duration = Duration::from_secs(60);

/// For a change that is safe to repeat, beside an API server that has only just started.
async fn insist<T>(what: &str, change: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    wait_for(what, RETRY, change).await
}

pub async fn delete_node(session: &Session<'_>, name: &str) -> Result<()> {
    insist(&format!("an API server to delete {name}"), async || {
        session.api_of(session.quorate_cluster().await?.serving()).await?.delete_node(name).await
    })
    .await
}

/// After a restore the other control-plane hosts are no members, and this one may be a new machine under an old name.
pub async fn forget_lost_hosts(session: &Session<'_>) -> Result<()> {
    let (api, own) = (session.api().await?, &session.settings.node);
    let cluster = session.quorate_cluster().await?;
    if cluster.members.len() > 1 {
        // An earlier try got past this, or no host could have joined.
        return Ok(());
    }
    session.etcd()?.store(&cluster).forget_hosts().await?;
    insist("the API server to drop them", async || {
        api.free_leader_leases(&format!("{}_", session.host().hostname()?)).await?;
        for node in api.nodes().await? {
            let replaced = node.name == own.name && own.provider_id.is_some() && node.provider_id != own.provider_id;
            if replaced {
                // A kubelet registers only when it starts. Paused, it starts again also if the agent dies here.
                let services = session.host().services()?;
                let _pause = services.pause_kubelet().await?;
                api.delete_node(&node.name).await?;
                services.start(KUBELET).await?;
            } else if node.control_plane && node.name != own.name {
                api.delete_node(&node.name).await?;
            }
        }
        Ok(())
    })
    .await
}

pub async fn mark_node(work: &Work<'_>) -> Result<()> {
    let (api, settings) = (work.session.api().await?, &work.session.settings);
    let marked = wait_for("the kubelet to register", START, async || {
        // A Node from a backup, or from before a restart, says nothing of this kubelet.
        let heard = api.last_heard(&settings.node.name).await?.context("there is no Node yet")?;
        ensure!(heard.as_second() >= work.began.as_second(), "the kubelet has not reported yet");
        api.mark_node(settings).await
    });
    match marked.await {
        Err(error) => {
            let log = work.session.host().services()?.log(KUBELET, 8).await.unwrap_or_default();
            anyhow::bail!("{error:#}\nThe last log lines of the kubelet:\n{log}")
        }
        done => done,
    }
}

impl Work<'_> {
    /// For this host's own API server: the endpoint may not lead anywhere yet. Returns its path on the host.
    pub fn kubeconfig(&self) -> Result<PathBuf> {
        let (session, path) = (self.session, self.staging.host_path()?.join("kubeconfig"));
        let text = Credentials::Certificate(session.api_identity()?).kubeconfig(&session.settings.local_api())?;
        session.host().write(&path, &File::private(text))?;
        Ok(path)
    }

    async fn phases(&self, phases: &[&[&str]]) -> Result<()> {
        let (target, kubeconfig) = (self.target()?, self.kubeconfig()?);
        try_join_all(phases.iter().map(|phase| target.kubeadm.publish(&target.input, phase, &kubeconfig)))
            .await
            .map(drop)
    }
}

pub async fn publish(work: &Work<'_>) -> Result<()> {
    let (session, api) = (work.session, work.session.api().await?);
    let phases = work.phases(&[
        &["upload-config", "kubeadm"],
        &["upload-config", "kubelet"],
        &["bootstrap-token", "--skip-token-print"],
    ]);
    let bindings = async || api.bind_admins().await.and(api.bind_kubelet_client().await);
    futures::try_join!(phases, insist("the API server to take the role bindings", bindings))?;
    let ca = session.host().require(paths::CA_CERT)?;
    insist("the API server to publish the endpoint", async || api.advertise(&session.settings.endpoint, &ca).await)
        .await
}

pub async fn bind_kubelet_client(session: &Session<'_>) -> Result<()> {
    insist("an API server to take the role binding", async || {
        session.api_of(session.quorate_cluster().await?.serving()).await?.bind_kubelet_client().await
    })
    .await
}

pub async fn core_addons(work: &Work<'_>) -> Result<()> {
    let (session, api) = (work.session, work.session.api().await?);
    let tuning = &session.settings.shared_tuning;
    let kube_proxy = async { if tuning.kube_proxy { work.phases(&[&["addon", "kube-proxy"]]).await } else { Ok(()) } };
    let dns = async { if tuning.core_dns { install_dns(work, &api).await } else { Ok(()) } };
    futures::try_join!(kube_proxy, dns)?;
    for object in render::objects_with_secrets(&session.settings, &work.target()?.material)? {
        insist("the API server to take an object", async || api.apply(&object).await.map(drop)).await?;
    }
    spread_dns(session, false).await
}

async fn install_dns(work: &Work<'_>, api: &Api) -> Result<()> {
    if insist("the API server to show CoreDNS", async || core_dns::needs_migration(api).await).await? {
        return work.phases(&[&["addon", "coredns"]]).await;
    }
    let target = work.target()?;
    let objects = target.kubeadm.core_dns_objects(&target.input).await?;
    insist("the API server to take CoreDNS", async || core_dns::install(api, &objects).await).await
}

/// `joining` waits for this host's Node first.
pub async fn spread_dns(session: &Session<'_>, joining: bool) -> Result<()> {
    if !session.settings.shared_tuning.core_dns {
        return Ok(());
    }
    let api = session.api().await?;
    if joining {
        core_dns::await_node(&api, &session.settings.node.name).await?;
    }
    insist("the API server to scale CoreDNS", async || core_dns::spread(&api, &session.settings).await).await
}

pub async fn relabel(session: &Session<'_>) -> Result<()> {
    let api = session.api().await?;
    insist("the API server to mark the Node", async || api.mark_node(&session.settings).await).await?;
    insist("the API server to mark the workers", async || worker::mark(session, &api, None).await).await
}

pub async fn record_host(session: &Session<'_>) -> Result<()> {
    let record = HostRecord::of(&session.settings);
    insist("etcd to take the record", async || {
        session.store().await?.put(&session.settings.node.etcd_name, &record).await
    })
    .await
}

impl Session<'_> {
    /// Edits the record of the rollout of this config, starting a new one if the last was another's.
    pub async fn update_rollout(&self, edit: impl Fn(&mut RolloutRecord)) -> Result<()> {
        insist("etcd to take the record", async || {
            let store = self.store().await?;
            let mut rollout = RolloutRecord::of(&self.settings, store.get(ROLLOUT).await?);
            edit(&mut rollout);
            store.put(ROLLOUT, &rollout).await
        })
        .await
    }
}

pub async fn progress(session: &Session<'_>, reached: Version, finished: bool) -> Result<()> {
    let (api, target) = (session.api().await?, session.settings.kubernetes_version);
    insist("the API server to take the record", async || api.publish_progress(Progress { reached, target }).await)
        .await?;
    session.update_rollout(|rollout| (rollout.published, rollout.finished) = (true, finished)).await
}

pub async fn note_backed_up(session: &Session<'_>) -> Result<()> {
    session.update_rollout(|rollout| rollout.backed_up = Some(Timestamp::now())).await
}

pub async fn drain(session: &Session<'_>) -> Result<()> {
    let (api, name) = (session.api().await?, &session.settings.node.name);
    api.cordon(name, true).await?;
    api.drain(name, session.runtime().await?.own_pod().await?.as_deref(), Duration::from_secs(900)).await
}

pub async fn uncordon(session: &Session<'_>) -> Result<()> {
    insist("the API server to uncordon", async || session.api().await?.cordon(&session.settings.node.name, false).await)
        .await
}
