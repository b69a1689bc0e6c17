//! Steps that write to the Kubernetes API and to the agent's records.

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::watch::START;
use crate::{
    addons::core_dns,
    base::{clock, events, retry, wait_for},
    cluster::{Api, is_blocked, objects::PUBLISHED, records::Progress},
    config::{Version, paths},
    driver::{Recovery, Step, Work},
    etcd::records::{CLUSTER, TrialRecord},
    fleet::{Rollout, Session},
    kubeadm::render,
    pki,
};

async fn run_phases(work: &Work, phases: &[&[&str]]) -> Result<()> {
    let (target, kubeconfig) = (work.target()?, work.kubeconfig()?);
    try_join_all(phases.iter().map(|phase| target.kubeadm.publish(&target.input, phase, &kubeconfig))).await.map(drop)
}

/// So that recovery does not depend on a webhook whose pods cannot run yet. `undone` says what is left, and its remedy.
pub fn unless_blocked(result: Result<()>, undone: &str) -> Result<()> {
    match result {
        Err(error) if is_blocked(&error) => {
            events::warn(format!("{undone}, when this admission check no longer blocks it: {error:#}"));
            Ok(())
        }
        other => other,
    }
}

async fn upload(work: &Work) -> Result<()> {
    let (session, api) = (&work.session, work.session.api().await?);
    let phases = run_phases(work, &[&["upload-config", "kubeadm"], &["upload-config", "kubelet"]]);
    futures::try_join!(
        phases,
        retry("the API server to accept a role binding", async || api.bind_kubelet_client().await)
    )?;
    let ca = session.host().require(paths::CA_CERT)?;
    retry("the API server to publish the endpoint", async || api.advertise(&session.settings.endpoint, &ca).await).await
}

const PUBLISH: &str = "write kubeadm's records to the cluster";

/// For a cluster that has had them before. Access that its owner has taken away is not granted again.
pub fn publish() -> Step {
    Step::new("publish", PUBLISH, Recovery::Keep, upload)
}

/// With the bindings for admins and for joining hosts.
pub fn publish_first() -> Step {
    Step::new("publish", PUBLISH, Recovery::Keep, async |work| {
        let api = work.session.api().await?;
        let admins = retry("the API server to accept a role binding", async || api.bind_admins().await);
        futures::try_join!(run_phases(work, &[&["bootstrap-token", "--skip-token-print"]]), admins, upload(work))
            .map(drop)
    })
}

/// After a restore or a recovery. The cluster's records stay as they are, unless the config differs from theirs.
pub fn republish(is_other_config: bool) -> Step {
    Step::new("publish", PUBLISH, Recovery::Keep, async move |work| {
        let (session, api) = (&work.session, work.session.api().await?);
        // The files of a backup from the middle of a rollout can be ahead of its data, or behind.
        let is_other_config = is_other_config || Rollout::has_other_records(session).await?;
        let version = session.settings.kubernetes_version;
        let (progress, mut is_published) = (Progress { reached: version, target: version }, false);
        let publishing = async || {
            let writing = async {
                if is_other_config {
                    // kubeadm would retry for a minute.
                    api.try_writing(&PUBLISHED).await?;
                    api.effects_of_writing(&PUBLISHED).await?.iter().for_each(|it| events::warn(format!("this {it}")));
                    upload(work).await?;
                }
                if is_other_config || api.progress().await.ok() != Some(progress) {
                    api.publish_progress(progress).await?;
                }
                is_published = true;
                Ok(())
            };
            unless_blocked(writing.await, "kubeadm's records are still the backup's; run `agent upgrade`")
        };
        wait_for("the API server to accept the records", START, publishing).await?;
        let is_finished = is_published && !is_other_config;
        Rollout::update(session, |rollout| (rollout.published, rollout.finished) = (is_published, is_finished)).await
    })
}

/// `is_needed` says that the API server is about to depend on it.
pub fn bind_kubelet_client(is_needed: bool) -> Step {
    Step::new(
        "bind-kubelet-client",
        "let the API servers use the kubelet API",
        Recovery::Harmless,
        async move |Work { session, .. }| {
            retry("an API server to accept the role binding", async || {
                let bound =
                    session.api_of(session.quorate_cluster().await?.serving()).await?.bind_kubelet_client().await;
                if is_needed { bound } else { unless_blocked(bound, "`kubectl logs` may fail; run `agent upgrade`") }
            })
            .await
        },
    )
}

pub fn core_addons() -> Step {
    Step::new(
        "core-addons",
        "apply kube-proxy, CoreDNS and Konnectivity, where enabled",
        Recovery::Keep,
        async move |work| {
            let (session, api) = (&work.session, work.session.api().await?);
            let tuning = &session.settings.shared_tuning;
            let kube_proxy = async { if tuning.kube_proxy { install_kube_proxy(work, &api).await } else { Ok(()) } };
            let dns = async { if tuning.core_dns { install_dns(work, &api).await } else { Ok(()) } };
            futures::try_join!(kube_proxy, dns)?;
            for object in render::objects_with_secrets(&session.settings, &work.target()?.material)? {
                retry("the API server to accept an object", async || api.apply(&object).await.map(drop)).await?;
            }
            fit_dns(session, false).await
        },
    )
}

async fn install_kube_proxy(work: &Work, api: &Api) -> Result<()> {
    const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kube-proxy";
    const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
    let read = async || {
        let found: Option<Value> =
            retry("the API server to show kube-proxy", async || api.get(CONFIG_MAP).await).await?;
        anyhow::Ok(found.map(|mut it| it["data"].take()))
    };
    let (target, before) = (work.target()?, read().await?);
    match work.session.settings.balancer() {
        Some(own) => target.kubeadm.publish_kube_proxy(&target.input, &own, &work.kubeconfig()?).await?,
        None => run_phases(work, &[&["addon", "kube-proxy"]]).await?,
    }
    // A running kube-proxy would go on dialling its old server.
    if before.is_some() && before != read().await? {
        let annotations = json!({"controlplane-agent/restart": clock::stamp()});
        let patch = json!({"spec": {"template": {"metadata": {"annotations": annotations}}}});
        retry("the API server to restart kube-proxy", async || api.merge(DAEMON_SET, &patch).await).await?;
    }
    Ok(())
}

async fn install_dns(work: &Work, api: &Api) -> Result<()> {
    if retry("the API server to show CoreDNS", async || core_dns::needs_migration(api).await).await? {
        return run_phases(work, &[&["addon", "coredns"]]).await;
    }
    let target = work.target()?;
    if !target.kubeadm.can_print_core_dns() {
        let own = retry("the API server to show the Corefile", async || core_dns::corefile(api).await).await?;
        run_phases(work, &[&["addon", "coredns"]]).await?;
        let Some(own) = own else { return Ok(()) };
        return retry("the API server to accept the Corefile", async || core_dns::set_corefile(api, &own).await).await;
    }
    let objects = target.kubeadm.core_dns_objects(&target.input).await?;
    retry("the API server to accept CoreDNS", async || core_dns::install(api, &objects).await).await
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
    retry("the API server to scale CoreDNS", async || {
        unless_blocked(core_dns::spread(&api, &session.settings).await, "CoreDNS is not scaled; run `agent addons`")
    })
    .await
}

pub fn spread_dns(joining: bool) -> Step {
    let description = "scale CoreDNS to the number of hosts, where enabled";
    Step::new("spread-dns", description, Recovery::Keep, async move |work| fit_dns(&work.session, joining).await)
}

/// After the host's CAs have changed.
pub fn publish_keys(tells_nodes: bool) -> Step {
    let description = format!("publish the CA in cluster-info{}", if tells_nodes { ", and to the nodes" } else { "" });
    Step::new("publish-keys", description, Recovery::Keep, async move |Work { session, .. }| {
        let (api, files) = (session.api().await?, pki::read(session.host())?);
        let (ca, trust) = (session.host().require(paths::CA_CERT)?, pki::NodeTrust::of(&files, clock::now())?);
        retry("the API server to publish the CA", async || {
            api.advertise(&session.settings.endpoint, &ca).await?;
            if tells_nodes { api.publish_trust(&trust).await } else { Ok(()) }
        })
        .await
    })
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
        retry("the API server to accept the record", async || api.publish_progress(Progress { reached, target }).await)
            .await?;
        retry("etcd to accept the record", async || record_trial(session, finished).await).await?;
        Rollout::update(session, |rollout| (rollout.published, rollout.finished) = (true, finished)).await
    })
}

/// A trial begins with its first host, and ends with its last.
async fn record_trial(session: &Session, is_last_host: bool) -> Result<()> {
    let (store, runs_as) = (session.store().await?, session.settings.kubernetes_version);
    let known = store.get::<TrialRecord>(CLUSTER).await?;
    match (&session.settings.trial, known) {
        (Some(trial), known) => {
            let since = known.filter(|known| known.runs_as.minor == runs_as.minor).map_or(clock::now(), |it| it.since);
            store.put(CLUSTER, &TrialRecord { programs: trial.programs, runs_as, since }).await
        }
        (None, Some(_)) if is_last_host => store.delete::<TrialRecord>(CLUSTER).await,
        (None, _) => Ok(()),
    }
}
