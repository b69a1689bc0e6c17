//! Steps that write to the Kubernetes API and to the agent's records.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use super::watch::{START, explain};
use crate::{
    addons::core_dns,
    base::{retry, wait_for},
    cluster::{Api, records::Progress},
    config::{Identity, Role, Version, paths},
    driver::{Recovery, Step, Work},
    fleet::{Rollout, Session},
    kubeadm::render,
    node::Applied,
};

pub fn delete_node(name: String) -> Step {
    Step::new(
        "delete-node",
        format!("delete the Node {name}"),
        Recovery::Keep,
        async move |Work { session, .. }| {
            retry(&format!("an API server to delete {name}"), async || {
                session.api_of(session.quorate_cluster().await?.serving()).await?.delete_node(&name).await
            })
            .await
        },
    )
}

pub fn mark_node() -> Step {
    Step::new("mark-node", "wait for the Node, and mark it", Recovery::Keep, async move |work| {
        let (api, settings) = (work.session.api().await?, &work.session.settings);
        let marked = wait_for("the kubelet to register", START, async || {
            // A Node from a backup, or from before a restart, says nothing of this kubelet.
            let heard = api.last_heard(&settings.node.name).await?.context("there is no Node yet")?;
            ensure!(heard.as_second() >= work.began.as_second(), "the kubelet has not reported yet");
            api.mark_node(settings).await
        });
        explain(&work.session, None, marked.await).await
    })
}

async fn run_phases(work: &Work, phases: &[&[&str]]) -> Result<()> {
    let (target, kubeconfig) = (work.target()?, work.kubeconfig()?);
    try_join_all(phases.iter().map(|phase| target.kubeadm.publish(&target.input, phase, &kubeconfig))).await.map(drop)
}

pub fn publish() -> Step {
    Step::new("publish", "write kubeadm's records to the cluster", Recovery::Keep, async move |work| {
        let (session, api) = (&work.session, work.session.api().await?);
        let phases = run_phases(
            work,
            &[&["upload-config", "kubeadm"], &["upload-config", "kubelet"], &["bootstrap-token", "--skip-token-print"]],
        );
        let bindings = async || api.bind_admins().await.and(api.bind_kubelet_client().await);
        futures::try_join!(phases, retry("the API server to take the role bindings", bindings))?;
        let ca = session.host().require(paths::CA_CERT)?;
        retry("the API server to publish the endpoint", async || api.advertise(&session.settings.endpoint, &ca).await)
            .await
    })
}

pub fn bind_kubelet_client() -> Step {
    Step::new(
        "bind-kubelet-client",
        "let the API servers use the kubelet API",
        Recovery::Harmless,
        async move |Work { session, .. }| {
            retry("an API server to take the role binding", async || {
                session.api_of(session.quorate_cluster().await?.serving()).await?.bind_kubelet_client().await
            })
            .await
        },
    )
}

pub fn core_addons() -> Step {
    Step::new(
        "core-addons",
        "apply kube-proxy, CoreDNS and the like, where enabled",
        Recovery::Keep,
        async move |work| {
            let (session, api) = (&work.session, work.session.api().await?);
            let tuning = &session.settings.shared_tuning;
            let kube_proxy =
                async { if tuning.kube_proxy { run_phases(work, &[&["addon", "kube-proxy"]]).await } else { Ok(()) } };
            let dns = async { if tuning.core_dns { install_dns(work, &api).await } else { Ok(()) } };
            futures::try_join!(kube_proxy, dns)?;
            for object in render::objects_with_secrets(&session.settings, &work.target()?.material)? {
                retry("the API server to take an object", async || api.apply(&object).await.map(drop)).await?;
            }
            fit_dns(session, false).await
        },
    )
}

async fn install_dns(work: &Work, api: &Api) -> Result<()> {
    if retry("the API server to show CoreDNS", async || core_dns::needs_migration(api).await).await? {
        return run_phases(work, &[&["addon", "coredns"]]).await;
    }
    let target = work.target()?;
    let objects = target.kubeadm.core_dns_objects(&target.input).await?;
    retry("the API server to take CoreDNS", async || core_dns::install(api, &objects).await).await
}

/// `joining` waits for this host's Node first.
async fn fit_dns(session: &Session, joining: bool) -> Result<()> {
    if !session.settings.shared_tuning.core_dns {
        return Ok(());
    }
    let api = session.api().await?;
    if joining {
        core_dns::await_node(&api, &session.settings.node.name).await?;
    }
    retry("the API server to scale CoreDNS", async || core_dns::spread(&api, &session.settings).await).await
}

pub fn spread_dns(joining: bool) -> Step {
    let description = "fit CoreDNS to the number of hosts, where enabled";
    Step::new("spread-dns", description, Recovery::Keep, async move |work| fit_dns(&work.session, joining).await)
}

pub fn record_host() -> Step {
    Step::new("record-host", "record this host's version", Recovery::Keep, async |work| {
        Rollout::record_host(&work.session).await
    })
}

/// Tells the other hosts and the workers how far the rollout is.
pub fn progress(reached: Version, finished: bool) -> Step {
    let (name, description) = match finished {
        true => ("finish-rollout", "record that every host is up to date"),
        false => ("note-rollout", "record that the rollout has begun"),
    };
    Step::new(name, description, Recovery::Keep, async move |Work { session, .. }| {
        let (api, target) = (session.api().await?, session.settings.kubernetes_version);
        retry("the API server to take the record", async || api.publish_progress(Progress { reached, target }).await)
            .await?;
        Rollout::update(session, |rollout| (rollout.published, rollout.finished) = (true, finished)).await
    })
}

/// From a control-plane host: a kubelet may set only some labels itself, and no taint once it has registered.
pub async fn mark_workers(session: &Session, api: &Api, only: Option<&str>) -> Result<()> {
    let (config, own) = (Applied::read(&session.agent)?.for_other_hosts()?, session.agent.identity()?);
    let nodes = match only {
        Some(name) => Vec::from_iter(api.node(name).await?),
        None => api.nodes().await?,
    };
    for node in nodes.into_iter().filter(|node| !node.control_plane) {
        let identity = Identity { hostname: node.name.clone(), node: None, role: Some(Role::Worker), ..own.clone() };
        // It fails for a control-plane host that has not marked itself yet.
        let Ok(settings) = config.settings(&identity, session.settings.kubernetes_version) else { continue };
        if settings.node.name == node.name && !(settings.node.labels.is_empty() && settings.node.taints.is_empty()) {
            api.mark_node(&settings).await?;
        }
    }
    Ok(())
}
