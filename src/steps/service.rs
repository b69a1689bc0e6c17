//! The host service that runs `agent serve`. It has its own copy of the agent: the one that runs now may be in a
//! container that is about to end.

use std::{net::Ipv4Addr, path::Path, time::Duration};

use anyhow::Result;

use crate::{
    base::{clock, events, retry, simulated, task},
    cluster::{Api, Credentials},
    config::{BALANCER_PORT, Endpoint, Role, Settings, paths, yaml},
    driver::{Recovery, Step, Work},
    host::{
        Host,
        process::Run,
        services::{KUBELET, SERVE},
    },
    pki,
};

pub const SERVICE_PROGRAM: &str = "/opt/controlplane-agent/agent";

pub fn approves(settings: &Settings) -> bool {
    settings.certificates.approver && settings.api_server.verify_kubelets
}

pub fn runs_on_every_node(settings: &Settings) -> bool {
    settings.has_local_balancer || settings.routes_pods
}

/// Whether the cluster depends on it, so that it must run even if somebody has removed it.
fn is_essential(settings: &Settings) -> bool {
    let on_control_plane = settings.has_continuous_backup() || settings.virtual_ip.is_some();
    runs_on_every_node(settings) || (on_control_plane && settings.node.role == Role::ControlPlane)
}

/// On a control-plane host it always runs, since it fences the host if a successor of the cluster appears.
fn is_needed(settings: &Settings) -> bool {
    settings.node.role == Role::ControlPlane
        || is_essential(settings)
        || approves(settings)
        || settings.status_port.is_some()
}

async fn is_outdated(host: &Host) -> Result<bool> {
    let host = host.clone();
    let compare =
        move || Ok(host.sha256(SERVICE_PROGRAM)? != Host::open(Path::new("/"))?.sha256(std::env::current_exe()?)?);
    task::blocking(compare).await?
}

/// Whether the service is stopped, or is not of this build.
pub async fn is_service_due(host: &Host, settings: &Settings) -> Result<bool> {
    simulated!(is_service_due());
    let services = host.services()?;
    let is_expected = services.is_installed(SERVE)? || is_essential(settings);
    Ok(is_needed(settings) && (is_outdated(host).await? || (is_expected && !services.is_running(SERVE).await?)))
}

pub async fn remove_service(host: &Host) -> Result<()> {
    host.services()?.uninstall(SERVE).await
}

async fn install(host: &Host) -> Result<()> {
    simulated!(install_service());
    let services = host.services()?;
    if is_outdated(host).await? {
        let host = host.clone();
        task::blocking(move || host.write_from(SERVICE_PROGRAM, std::fs::File::open("/proc/self/exe")?, 0o755))
            .await??;
    }
    if let Err(error) = host.command(SERVICE_PROGRAM)?.arg("--version").run(Duration::from_secs(30)).await {
        events::warn(format!(
            "this build of the agent does not run on the host, so this host reports to no other, approves no worker's \
             certificate, streams no backup, follows no rotation by itself and runs no part of the network. Use a static build, or the chart's \
             `serve.enabled`: {error:#}"
        ));
        return remove_service(host).await;
    }
    let description = "The long-running part of controlplane-agent";
    services.install(SERVE, description, &[SERVICE_PROGRAM, "serve"]).await?;
    // It may have started with another config, address or CA.
    services.restart(SERVE).await
}

pub fn service() -> Step {
    Step::new("approver", format!("set up the service {SERVE}"), Recovery::Keep, async |Work { session, .. }| {
        let (host, settings) = (session.host(), &session.settings);
        if !settings.routes_pods {
            host.remove(paths::POD_NETWORK)?;
        }
        if is_needed(settings) { install(host).await } else { remove_service(host).await }?;
        if settings.node.role == Role::Worker { point_kubelet(host, settings).await } else { Ok(()) }
    })
}

/// Makes a worker's kubelet use the balancer, or the endpoint again once there is none.
async fn point_kubelet(host: &Host, settings: &Settings) -> Result<()> {
    let Some(mut file) = host.read(paths::KUBELET_CONF)? else { return Ok(()) };
    let mut kubeconfig: serde_json::Value = yaml::parse(&file.content)?;
    let Some(server) = kubeconfig.pointer_mut("/clusters/0/cluster/server") else { return Ok(()) };
    let balancer = Endpoint::new(Ipv4Addr::LOCALHOST, BALANCER_PORT);
    let wanted = match (settings.has_local_balancer && host.services()?.is_installed(SERVE)?, *server == balancer.url())
    {
        (true, false) => &balancer,
        (false, true) => &settings.endpoint,
        _ => return Ok(()),
    };
    let identity = pki::api_identity(&pki::read(host)?, clock::now())?;
    let api = Api::new(wanted, &Credentials::Certificate(&identity)).await?;
    retry(&format!("an API server at {wanted}; every control-plane host needs this config first"), async || {
        api.ready().await
    })
    .await?;
    *server = wanted.url().into();
    file.content = yaml::to_string(&kubeconfig)?.into();
    host.write(paths::KUBELET_CONF, &file)?;
    host.services()?.restart(KUBELET).await
}
