//! Steps that prepare the host.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use super::watch::{START, explain};
use crate::{
    base::{clock, events, wait_for},
    config::{PullPolicy, paths},
    driver::{Recovery, Step, Work},
    fleet::Session,
    host::{File, kernel},
    kubeadm::{SYSTEM_VERIFICATION, static_pod::CORE},
    node::{kubelet, running::kubelet_version, target::missing_image},
    pki,
};

pub fn put_components(work: &Work) -> Result<()> {
    work.target()?
        .components
        .iter()
        .try_for_each(|(component, copy)| work.session.host().install_component(component, copy))
}

pub fn install_components() -> Step {
    Step::new("install-components", "install the components", Recovery::Harmless, async |work| put_components(work))
}

pub fn apply_sysctls() -> Step {
    Step::new("apply-sysctls", "apply the sysctls", Recovery::Harmless, async move |Work { session, .. }| {
        kernel::load_modules(session.host()).await?;
        if session.settings.tuning.sysctls.contains_key("net.ipv6.conf.all.forwarding") {
            kernel::keep_advertised_routes(session.host())?;
        }
        for (name, value) in &session.settings.tuning.sysctls {
            let path = sysctl_path(session, name)?;
            let failed = || format!("cannot set the sysctl {name}; is it spelt right, and its kernel module loaded?");
            if !has_value(&path, value).with_context(failed)? {
                std::fs::write(&path, value).with_context(failed)?;
            }
        }
        Ok(())
    })
}

/// As for sysctl itself, a name with slashes is a path, and its dots belong to an interface's name.
fn sysctl_path(session: &Session, name: &str) -> Result<PathBuf> {
    session
        .host()
        .locate(format!("/proc/sys/{}", if name.contains('/') { name.into() } else { name.replace('.', "/") }))
}

fn has_value(sysctl: &Path, value: &str) -> std::io::Result<bool> {
    Ok(std::fs::read_to_string(sysctl)?.split_whitespace().eq(value.split_whitespace()))
}

/// The first of the config's sysctls that the kernel has with another value now.
pub fn changed_sysctl(session: &Session) -> Option<&str> {
    let is_changed = |name: &str, value: &str| {
        sysctl_path(session, name).is_ok_and(|path| has_value(&path, value).is_ok_and(|has_it| !has_it))
    };
    session.settings.tuning.sysctls.iter().find(|(name, value)| is_changed(name, value)).map(|(name, _)| name.as_str())
}

/// kubeadm's checks that fail on what the agent itself has put on a host, or judges by better rules.
pub fn ignored_checks(session: &Session, in_use: bool) -> Vec<String> {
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
    // kubeadm looks at this path on the host, also where a volume maps it to another folder.
    checks.push(named("DirAvailable", &settings.etcd.data_dir_in_pod.to_string_lossy()));
    if in_use {
        checks.extend([settings.api_server.port, 2379, 2380, 10250, 10257, 10259].map(|port| format!("Port-{port}")));
        let files = [paths::KUBELET_CONF, paths::CA_CERT, paths::BOOTSTRAP_KUBELET_CONF].map(String::from);
        checks.extend(CORE.map(paths::manifest).iter().chain(&files).map(|path| named("FileAvailable", path)));
    }
    checks
}

/// With `in_use`, what a control plane leaves on a host is no obstacle.
pub fn preflight(in_use: bool) -> Step {
    Step::new("preflight", "run kubeadm's preflight checks", Recovery::Check, async move |work| {
        let target = work.target()?;
        // A host that was a member once may still run its kubelet.
        let in_use = in_use || work.session.host().exists(paths::KUBELET_CONF)?;
        target
            .kubeadm
            .preflight(&target.input, &ignored_checks(&work.session, in_use))
            .await?
            .into_iter()
            .for_each(events::warn);
        Ok(())
    })
}

pub fn pull_images() -> Step {
    Step::new("pull-images", "fetch the images", Recovery::Harmless, async move |work| {
        let (runtime, policy) = (work.session.runtime().await?, work.session.settings.tuning.pull_policy);
        let pull = async |image: String| match policy {
            PullPolicy::Always => runtime.pull(&image).await,
            _ if runtime.has_image(&image).await? => Ok(()),
            PullPolicy::IfNotPresent => runtime.pull(&image).await,
            PullPolicy::Never => Err(missing_image(&image).into()),
        };
        try_join_all(work.target()?.images()?.into_iter().map(pull)).await.map(drop)
    })
}

/// One that is anything but a copy of this cluster's `admin.conf` is the operator's, and is kept beside the new one.
pub fn root_kubeconfig() -> Step {
    Step::new("root-kubeconfig", "give root a kubeconfig", Recovery::Keep, async move |Work { session, .. }| {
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
    })
}

pub fn await_kubelet() -> Step {
    let description = "wait for the kubelet to report";
    Step::new("await-kubelet", description, Recovery::Keep, async |work| wait_for_kubelet(&work.session).await)
}

/// Just after it has started.
pub async fn wait_for_kubelet(session: &Session) -> Result<()> {
    let (began, name) = (clock::now(), &session.settings.node.name);
    let version = kubelet_version(session.host()).await?;
    let api = session.api().await?;
    let reported = wait_for("the kubelet to report", START, async || {
        ensure!(api.last_heard(name).await? > Some(began), "it has not reported since its restart");
        let reported = api.node(name).await?.and_then(|node| node.kubelet_version);
        ensure!(reported == Some(version), "its Node does not say {version} yet");
        Ok(())
    });
    explain(session, None, reported.await).await
}
