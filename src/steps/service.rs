//! The host's services that run the parts of `agent serve`.

use std::{net::Ipv4Addr, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use super::watch::START;
use crate::{
    base::{clock, events, retry, simulated, task, wait_for},
    cluster::{Api, Credentials},
    config::{BALANCER_PORT, Endpoint, Role, Settings, paths, yaml},
    driver::{Recovery, Step, Work},
    fleet::Session,
    host::{Host, links, pod_traffic, process::Run, services::KUBELET},
    kubeadm::render,
    node::{
        api_servers::Backends,
        parts::{POD_NETWORK_STATE, PROGRAM, PROGRAM_DIR, Part, shutdown_hook},
    },
    pki,
};

const PART_START: Duration = Duration::from_secs(30);

fn wanted_parts(settings: &Settings) -> Vec<Part> {
    Part::ALL.into_iter().filter(|part| part.is_wanted(settings)).collect()
}

async fn is_outdated(host: &Host) -> Result<bool> {
    let host = host.clone();
    let compare = move || Ok(host.sha256(PROGRAM)? != Host::open(Path::new("/"))?.sha256(std::env::current_exe()?)?);
    task::blocking(compare).await?
}

/// Whether a part is missing, stopped, or not of this build.
pub async fn is_service_due(host: &Host, settings: &Settings) -> Result<bool> {
    simulated!(is_service_due());
    let (services, parts) = (host.services()?, wanted_parts(settings));
    for part in &parts {
        if !services.is_defined_as(&part.definition(settings))? || !part.is_current(host)? {
            return Ok(true);
        }
    }
    let lacks_hook = settings.node.role == Role::ControlPlane && !services.has_shutdown_hook(&shutdown_hook()).await?;
    Ok(lacks_hook || (!parts.is_empty() && is_outdated(host).await?))
}

/// Ends every part, and removes what they have set in the kernel.
pub async fn remove_service(host: &Host) -> Result<()> {
    simulated!(install_service());
    for part in Part::ALL {
        remove(host, part).await?;
    }
    host.services()?.uninstall(shutdown_hook().name).await
}

async fn remove(host: &Host, part: Part) -> Result<()> {
    let services = host.services()?;
    // The service's definition goes last, so that a run after a kill still finds that there is work to do.
    if part == Part::PodNetwork && (services.is_installed(part.service())? || host.exists(paths::POD_NETWORK)?) {
        if services.is_installed(part.service())? {
            services.stop(part.service()).await?;
        }
        pod_traffic::remove(host).await.context("cannot remove the pod network's routes and rules")?;
        host.remove(POD_NETWORK_STATE)?;
    }
    services.uninstall(part.service()).await
}

/// Puts this build beside the installed one. It fails if the build does not run on the host.
async fn stage_program(host: &Host) -> Result<Result<String>> {
    let (staged, target) = (format!("{PROGRAM}.new"), host.clone());
    let path = staged.clone();
    task::blocking(move || target.write_from(path, std::fs::File::open("/proc/self/exe")?, 0o755)).await??;
    // The balancer does not run as root.
    std::fs::set_permissions(host.locate(PROGRAM_DIR)?, std::fs::Permissions::from_mode(0o755))?;
    match host.command(&staged)?.arg("--version").run(Duration::from_secs(30)).await {
        Ok(_) => Ok(Ok(staged)),
        Err(error) => host.remove(staged).map(|()| Err(error)),
    }
}

async fn install(session: &Session) -> Result<()> {
    simulated!(install_service());
    let (host, settings) = (session.host(), &session.settings);
    let (services, parts) = (host.services()?, wanted_parts(settings));
    let is_new = !parts.is_empty() && is_outdated(host).await?;
    let staged = match if is_new { Some(stage_program(host).await?) } else { None }.transpose() {
        Ok(staged) => staged,
        Err(error) => return do_without(host, &parts, error).await,
    };
    if parts.contains(&Part::Balancer) {
        Backends::of(&session.agent, settings)?.save(host)?;
    }
    services.install(&Vec::from_iter(parts.iter().map(|part| part.definition(settings)))).await?;
    staged.map_or(Ok(()), |staged| host.rename(staged, PROGRAM))?;
    if settings.node.role == Role::ControlPlane {
        services.set_shutdown_hook(&shutdown_hook()).await?;
    }
    // The network's parts run before `agent-serve` restarts, which in 0.1.0 does their work too.
    let (network, others): (Vec<_>, Vec<_>) = parts.iter().partition(|part| part.is_of_network());
    try_join_all(network.into_iter().map(|part| start(host, part))).await?;
    keep_virtual_ip(host, settings).await?;
    try_join_all(others.into_iter().map(|part| start(host, part))).await?;
    for part in Part::ALL.into_iter().filter(|part| !parts.contains(part) && *part != Part::Balancer) {
        remove(host, part).await?;
    }
    Ok(())
}

/// The `agent-serve` of 0.1.0, which has no heartbeat, hands the address over when it is asked to stop. That would end
/// the clients' connections.
async fn keep_virtual_ip(host: &Host, settings: &Settings) -> Result<()> {
    if settings.virtual_ip.is_some_and(links::holds) && Part::Control.heartbeat(host)?.is_none() {
        // It may not be running.
        _ = host.services()?.kill(Part::Control.service()).await;
    }
    Ok(())
}

async fn do_without(host: &Host, parts: &[Part], error: anyhow::Error) -> Result<()> {
    const CAUSE: &str = "this build of the agent does not run on the host";
    if parts.iter().any(|part| part.is_of_network()) {
        return Err(error.context(format!("{CAUSE}, and the config's network needs it there; use a static build")));
    }
    events::warn(format!(
        "{CAUSE}, so this host reports to no other, approves no worker's certificate, streams no backup and follows no \
         rotation by itself. Use a static build, or the chart's `serve.enabled`: {error:#}"
    ));
    remove_service(host).await
}

async fn start(host: &Host, part: Part) -> Result<()> {
    let (services, name) = (host.services()?, part.service());
    if !part.replaces_itself() || part.heartbeat(host)?.is_none() {
        services.restart(name).await?;
    }
    let runs = async || {
        ensure!(part.is_current(host)?, "it has not reported");
        Ok(())
    };
    let Err(error) = wait_for(&format!("the service {name}"), PART_START, runs).await else { return Ok(()) };
    anyhow::bail!("{error:#}\n{}", services.log(name, 10).await.unwrap_or_default())
}

pub fn service() -> Step {
    Step::new("approver", "set up the agent's services", Recovery::Keep, async |Work { session, .. }| {
        let (host, settings) = (session.host(), &session.settings);
        install(session).await?;
        if !settings.routes_pods {
            host.remove(paths::POD_NETWORK)?;
        }
        match settings.node.role {
            Role::Worker => point_kubelet(host, settings).await?,
            Role::ControlPlane => grant_network_access(session).await,
        }
        // Only now, since the kubelet has used it.
        if settings.has_local_balancer { Ok(()) } else { remove(host, Part::Balancer).await }
    })
}

/// A new build may need more than the cluster has granted. An API server that is still starting gets it from a later step.
async fn grant_network_access(session: &Session) {
    let objects = render::network_access(&session.settings);
    if objects.is_empty() || !session.is_api_ready().await {
        return;
    }
    let granting = async {
        let api = session.api().await?;
        try_join_all(objects.iter().map(|object| api.apply(object))).await
    };
    if let Err(error) = granting.await {
        events::warn(format!("cannot let the nodes read what their network needs; run `agent upgrade`: {error:#}"));
    }
}

/// Fails if no host of this cluster can take the address, as when another machine has it.
pub fn await_virtual_ip() -> Step {
    Step::new("await-virtual-ip", "wait for the virtual IP", Recovery::Keep, async |Work { session, .. }| {
        let Some(address) = session.settings.virtual_ip else { return Ok(()) };
        let api = session.api_at(&Endpoint::new(address, session.settings.api_server.port)).await?;
        let answers = async || {
            let troubles = Part::VirtualIp.heartbeat(session.host())?.map(|it| it.troubles).unwrap_or_default();
            api.ready().await.map_err(|error| troubles.into_iter().fold(error, anyhow::Error::context))
        };
        wait_for(&format!("an API server at the virtual IP {address}"), START, answers).await
    })
}

/// Where a kubelet that dials `server` should go instead. An address that its owner has chosen stays.
fn better_server(settings: &Settings, server: &str) -> Option<Endpoint> {
    let balancer = Endpoint::new(Ipv4Addr::LOCALHOST, BALANCER_PORT);
    let wanted = settings.balancer().unwrap_or(settings.endpoint.clone());
    let is_virtual_ip = settings.virtual_ip.is_some()
        && settings.extra_addresses().any(|address| Endpoint::new(address, settings.api_server.port).url() == server);
    let is_ours = settings.has_local_balancer || server == balancer.url() || is_virtual_ip;
    (is_ours && wanted.url() != server).then_some(wanted)
}

/// Makes a worker's kubelet use the balancer, or else the endpoint.
async fn point_kubelet(host: &Host, settings: &Settings) -> Result<()> {
    let Some(mut file) = host.read(paths::KUBELET_CONF)? else { return Ok(()) };
    let mut kubeconfig: serde_json::Value = yaml::parse(&file.content)?;
    let Some(server) = kubeconfig.pointer_mut("/clusters/0/cluster/server") else { return Ok(()) };
    let Some(wanted) = better_server(settings, server.as_str().unwrap_or_default()) else { return Ok(()) };
    let identity = pki::api_identity(&pki::read(host)?, clock::now())?;
    let api = Api::new(&wanted, &Credentials::Certificate(&identity)).await?;
    retry(&format!("an API server at {wanted}; every control-plane host needs this config first"), async || {
        api.ready().await
    })
    .await?;
    *server = wanted.url().into();
    file.content = yaml::to_string(&kubeconfig)?.into();
    host.write(paths::KUBELET_CONF, &file)?;
    host.services()?.restart(KUBELET).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelet_leaves_the_balancer_or_an_earlier_virtual_ip_and_keeps_its_owners_choice() {
        let (moved, balanced) =
            ("virtualIP: 10.0.0.101\napiServer: {extraSANs: [10.0.0.100, a]}", "localBalancer: true");
        for (config, server, expected) in [
            (moved, "10.0.0.100:6443", Some("api:6443")),
            (moved, "127.0.0.1:7445", Some("api:6443")),
            (moved, "a:6443", None),
            (moved, "api:6443", None),
            ("apiServer: {extraSANs: [10.0.0.100]}", "10.0.0.100:6443", None),
            (balanced, "api:6443", Some("127.0.0.1:7445")),
            (balanced, "127.0.0.1:7445", None),
        ] {
            let found = better_server(
                &Settings::for_tests(&format!("clusterName: a\nendpoint: api\n{config}"), "w1"),
                &format!("https://{server}"),
            );
            assert_eq!(found.map(|it| it.to_string()).as_deref(), expected, "{config} {server}");
        }
    }
}
