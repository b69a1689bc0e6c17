//! The host service that runs `agent serve`. It has its own copy of the agent: the one that runs now may be in a
//! container that is about to end.

use std::{path::Path, time::Duration};

use anyhow::Result;

use crate::{
    base::{events, simulated, task},
    config::Settings,
    driver::{Recovery, Step, Work},
    host::{Host, process::Run, services::SERVE},
};

/// The service of earlier releases, whose work `agent serve` does.
const APPROVER: &str = "agent-approver";
const PROGRAM: &str = "/opt/controlplane-agent/agent";

pub fn approves(settings: &Settings) -> bool {
    settings.certificates.approver && settings.api_server.verify_kubelets
}

fn is_needed(settings: &Settings) -> bool {
    approves(settings) || settings.status_port.is_some() || settings.has_continuous_backup()
}

async fn is_outdated(host: &Host) -> Result<bool> {
    let host = host.clone();
    let compare = move || Ok(host.sha256(PROGRAM)? != Host::open(Path::new("/"))?.sha256(std::env::current_exe()?)?);
    task::blocking(compare).await?
}

/// Whether the service is stopped, or is not of this build.
pub async fn is_service_due(host: &Host, settings: &Settings) -> Result<bool> {
    simulated!(is_service_due());
    let services = host.services()?;
    let is_expected = services.is_installed(SERVE)? || settings.has_continuous_backup();
    Ok(is_needed(settings) && (is_outdated(host).await? || (is_expected && !services.is_running(SERVE).await?)))
}

pub async fn remove_service(host: &Host) -> Result<()> {
    host.services()?.uninstall(APPROVER).await?;
    host.services()?.uninstall(SERVE).await
}

async fn install(host: &Host) -> Result<()> {
    simulated!(install_service());
    let services = host.services()?;
    if is_outdated(host).await? {
        let host = host.clone();
        task::blocking(move || host.write_from(PROGRAM, std::fs::File::open("/proc/self/exe")?, 0o755)).await??;
    }
    if let Err(error) = host.command(PROGRAM)?.arg("--version").run(Duration::from_secs(30)).await {
        events::warn(format!(
            "this build of the agent does not run on the host, so this host reports to no other, approves no worker's \
             certificate and streams no backup. Set the chart's `serve.enabled`: {error:#}"
        ));
        return remove_service(host).await;
    }
    services.uninstall(APPROVER).await?;
    let description = "Streams the backup, reports this host's status, and approves kubelets' certificates";
    services.install(SERVE, description, &[PROGRAM, "serve"]).await?;
    // It may have started with another config, address or CA.
    services.restart(SERVE).await
}

pub fn service() -> Step {
    Step::new("approver", format!("set up the service {SERVE}"), Recovery::Keep, async |Work { session, .. }| {
        if is_needed(&session.settings) { install(session.host()).await } else { remove_service(session.host()).await }
    })
}
