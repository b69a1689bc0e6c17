//! Steps that prepare the host, or return it to how it was.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;

use super::{Work, control_plane::START};
use crate::{
    cluster::{Api, ticket},
    config::{PullPolicy, paths},
    engine::{events, wait_for},
    host::{File, Host, process::Run, services::KUBELET},
    kubeadm::{SYSTEM_VERIFICATION, static_pod::CORE},
    ops::{
        Refusal, kubelet,
        local::{PARKED, kubelet_version},
        session::Session,
        state::HostState,
    },
    pki,
};

const APPROVER: &str = "agent-approver";
const APPROVER_PROGRAM: &str = "/opt/controlplane-agent/agent";
/// A worker's JoinConfiguration has the token, so it stays in staging, under this name.
pub const JOIN_CONFIG: &str = "join.yaml";

pub fn install_components(work: &Work) -> Result<()> {
    work.target()?
        .components
        .iter()
        .try_for_each(|(component, copy)| work.session.host().install_component(component, copy))
}

pub async fn apply_sysctls(session: &Session<'_>) -> Result<()> {
    for (name, value) in &session.settings.tuning.sysctls {
        // As for sysctl itself, a name with slashes is a path, and its dots belong to an interface's name.
        let path = session
            .host()
            .locate(format!("/proc/sys/{}", if name.contains('/') { name.clone() } else { name.replace('.', "/") }))?;
        let failed = || format!("cannot set the sysctl {name}; is it spelt right, and its kernel module loaded?");
        if !std::fs::read_to_string(&path).with_context(failed)?.split_whitespace().eq(value.split_whitespace()) {
            std::fs::write(&path, value).with_context(failed)?;
        }
    }
    Ok(())
}

/// kubeadm's checks that fail on what the agent itself has put on a host, or judges by better rules.
fn ignored_checks(session: &Session, in_use: bool) -> Vec<String> {
    let settings = &session.settings;
    let named = |kind: &str, path: &str| format!("{kind}-{}", path.replace('/', "-"));
    let mut checks = settings.tuning.ignore_preflight_errors.clone();
    if checks.iter().any(|check| check == "all") {
        return Vec::new();
    }
    // From 1.35 this check fails on cgroup v1 even where the kubelet is told to start there.
    if settings.kubernetes_version.minor >= 35 && kubelet::has_cgroup_v1(session.host()).unwrap_or(false) {
        checks.push(SYSTEM_VERIFICATION.into());
    }
    checks.push(named("DirAvailable", &settings.etcd.data_dir.to_string_lossy()));
    if in_use {
        checks.extend([settings.api_server.port, 2379, 2380, 10250, 10257, 10259].map(|port| format!("Port-{port}")));
        let files = [paths::KUBELET_CONF, paths::CA_CERT, "/etc/kubernetes/bootstrap-kubelet.conf"].map(String::from);
        checks.extend(CORE.map(paths::manifest).iter().chain(&files).map(|path| named("FileAvailable", path)));
    }
    checks
}

pub async fn preflight(work: &Work<'_>, in_use: bool) -> Result<()> {
    let target = work.target()?;
    // A host that was a member once may still run its kubelet.
    let in_use = in_use || work.session.host().exists(paths::KUBELET_CONF)?;
    target
        .kubeadm
        .preflight(&target.input, &ignored_checks(work.session, in_use))
        .await?
        .into_iter()
        .for_each(events::warn);
    Ok(())
}

pub async fn pull_images(work: &Work<'_>) -> Result<()> {
    let (runtime, policy) = (work.session.runtime().await?, work.session.settings.tuning.pull_policy);
    let pull = async |image: String| match policy {
        PullPolicy::Always => runtime.pull(&image).await,
        _ if runtime.has_image(&image).await? => Ok(()),
        PullPolicy::IfNotPresent => runtime.pull(&image).await,
        PullPolicy::Never => Err(Refusal::MissingImage(image).into()),
    };
    try_join_all(work.target()?.images()?.into_iter().map(pull)).await.map(drop)
}

/// One that is anything but a copy of this cluster's `admin.conf` is the operator's, and is kept beside the new one.
pub fn root_kubeconfig(session: &Session) -> Result<()> {
    let host = session.host();
    let admin = File::private(host.require(paths::ADMIN_CONF)?);
    host.make_private_dir("/root/.kube")?;
    if let Some(old) = host.read(paths::ROOT_KUBECONFIG)?
        && !pki::is_issued_by(&old.content, &session.credentials)
    {
        let kept = format!("{}.before-{}", paths::ROOT_KUBECONFIG, &pki::sha256_hex(&old.content)[..8]);
        host.rename(paths::ROOT_KUBECONFIG, &kept)?;
        events::note(format!("root's earlier kubeconfig is kept as {kept}"));
    }
    host.write(paths::ROOT_KUBECONFIG, &admin).map(drop)
}

/// A service with its own copy of the agent: the one that runs now may be in a container that is about to end.
pub async fn approver(session: &Session<'_>) -> Result<()> {
    let (host, settings) = (session.host(), &session.settings);
    let services = host.services()?;
    if !(settings.certificates.approver && settings.api_server.verify_kubelets) {
        return services.uninstall(APPROVER).await;
    }
    let copying = {
        let host = host.clone();
        move || {
            let own = Host::open(Path::new("/"))?.sha256(std::env::current_exe()?)?;
            let outdated = host.sha256(APPROVER_PROGRAM)? != own;
            if outdated {
                host.write_from(APPROVER_PROGRAM, std::fs::File::open("/proc/self/exe")?, 0o755)?;
            }
            anyhow::Ok(outdated)
        }
    };
    let replaced = tokio::task::spawn_blocking(copying).await??;
    if let Err(error) = host.command(APPROVER_PROGRAM)?.arg("--version").run(Duration::from_secs(30)).await {
        events::warn(format!(
            "this build of the agent does not run on the host, so nothing approves workers' certificates; \
             use the chart's approver, and set certificates.approver to false: {error:#}"
        ));
        return Ok(());
    }
    let command = [APPROVER_PROGRAM, "certs", "approve", "--watch"];
    let redefined = services.install(APPROVER, "Approves kubelets' serving certificates", &command).await?;
    if replaced || redefined { services.restart(APPROVER).await } else { services.start(APPROVER).await }
}

pub async fn join_worker(work: &Work<'_>, in_use: bool, by_ticket: &Api) -> Result<()> {
    let (host, target, ignored) = (work.session.host(), work.target()?, ignored_checks(work.session, in_use));
    let config = File::private(std::fs::read(work.staging.path().join(JOIN_CONFIG))?);
    tokio::select! {
        joined = target.kubeadm.join_worker(&target.input, &config, &ignored) => joined?,
        () = ticket_ends_too_soon(host, by_ticket) => {
            bail!("{} before the kubelet had its certificate; join again with a new one from `agent ticket`", ticket::ENDED)
        }
    }
    host.services()?.enable(KUBELET).await
}

/// kubeadm would go on trying a dead token for five minutes, in silence.
async fn ticket_ends_too_soon(host: &Host, by_ticket: &Api) {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let ended = matches!(ticket::admits(by_ticket).await, Ok(false));
        if ended && matches!(host.exists(paths::KUBELET_CLIENT), Ok(false)) {
            return;
        }
    }
}

/// Just after it has started.
pub async fn await_kubelet(session: &Session<'_>) -> Result<()> {
    let (began, name) = (jiff::Timestamp::now(), &session.settings.node.name);
    let version = kubelet_version(session.host()).await?;
    let api = session.api().await?;
    let reported = wait_for("the kubelet to report", START, async || {
        ensure!(api.last_heard(name).await? > Some(began), "it has not reported since its restart");
        let reported = api.node(name).await?.and_then(|node| node.kubelet_version);
        ensure!(reported == Some(version), "its Node does not say {version} yet");
        Ok(())
    });
    let Err(error) = reported.await else { return Ok(()) };
    let log = session.host().services()?.log(KUBELET, 8).await.unwrap_or_default();
    bail!("{error:#}\nThe last log lines of the kubelet:\n{log}")
}

/// The config and the operator's own files stay, so that the host can be used again.
pub async fn erase(session: &Session<'_>) -> Result<()> {
    let (host, services, runtime) = (session.host(), session.host().services()?, session.runtime().await?);
    services.uninstall(APPROVER).await?;
    services.stop(KUBELET).await?;
    runtime.remove_all().await?;
    if host.read(paths::ROOT_KUBECONFIG)?.is_some_and(|own| pki::is_issued_by(&own.content, &session.credentials)) {
        host.remove(paths::ROOT_KUBECONFIG)?;
    }
    let written = HostState::load(host)?.files.into_keys();
    let credentials = session.credentials.keys().filter(|path| pki::is_leaf(path)).cloned();
    let folders = [PARKED, paths::KUBEADM_INPUT, "/etc/kubernetes/bootstrap-kubelet.conf", "/opt/controlplane-agent"];
    let contents = [host.list(&session.settings.etcd.data_dir)?, host.list(paths::PKI)?].concat();
    for path in written
        .chain(CORE.map(|pod| paths::manifest(pod).into()))
        .chain(credentials)
        .chain(folders.map(Into::into))
        .chain(contents)
    {
        host.remove(path)?;
    }
    erase_kubelet_dir(session).await?;
    let is_spent = |path: &std::path::PathBuf| {
        !(path.ends_with("staging") || path.ends_with("components") || path.ends_with("journal.json"))
    };
    host.list(paths::STATE)?.into_iter().filter(is_spent).try_for_each(|path| host.remove(path))
}

/// A pod's volume may be somebody's only data, so no folder is deleted while anything is mounted in it.
async fn erase_kubelet_dir(session: &Session<'_>) -> Result<()> {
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
