//! The part of `apply` that runs on a host. Both ends are the same build, so none of it is a public interface.

mod answers;
mod pins;
mod registries;
mod retire;
mod review;
mod workloads;

use std::{
    io::{BufReader, Read},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::future::join_all;

use crate::{
    base::{events, wait_for},
    config::{Config, Role, paths},
    driver::Report,
    host::{File, Host, Staging, kernel, process::Run, proxy::Proxy},
    node::{Agent, Wanted, delivered, parts::Part},
    remote::parcel::Order,
    supply,
};

pub use self::{
    answers::{inspect, try_repository},
    retire::{delete_node, drain},
    review::review,
    workloads::check_workloads,
};

const CUT_SHORT: &str = "the connection has ended in the middle of a file";
const COMMAND: Duration = Duration::from_secs(600);

/// SSH protects the content, but a connection can end anywhere. So nothing is put in place before all of it is there.
pub async fn parcel(agent: &Agent) -> Result<Report> {
    // A timer's command may be running.
    wait_for("another agent on this host", COMMAND, async || agent.claim_host()).await?;
    let (host, staging) = (&agent.host, agent.host.stage()?);
    let mut archive = tar::Archive::new(BufReader::with_capacity(256 << 10, std::io::stdin()));
    let mut items = archive.entries()?;
    let mut next = || items.next().context(CUT_SHORT)?.map_err(anyhow::Error::from);
    let orders: Vec<Order> = serde_json::from_reader(next()?)?;
    for order in orders {
        let item = next()?;
        let mut content = BufReader::with_capacity(256 << 10, Whole { left: item.size(), item });
        match order {
            Order::Write { path, mode } => host.write_from(path, content, mode)?,
            Order::StartRuntime => start_runtime(host).await?,
            Order::KeepOnly { folder, files } => {
                host.read_tree(folder)?
                    .keys()
                    .filter(|path| !files.contains(*path))
                    .try_for_each(|path| host.remove(path))?;
            }
            Order::RestartStreamer => restart_streamer(host).await?,
            Order::UseProxy { direct } => use_proxy(host, direct)?,
            Order::LinkForSudo { agent } => link_for_sudo(host, &agent)?,
            Order::Import { socket } => {
                let (copy, mut ctr) = (staging.path().join("image.tar"), host.command("ctr")?);
                std::io::copy(&mut content, &mut std::fs::File::create(&copy)?)?;
                ctr.arg("--address").arg(socket).args(["-n", "k8s.io", "images", "import"]);
                // Otherwise containerd 1.7 also wants the layers of 386 on amd64, and of arm on arm64.
                ctr.arg(format!("--platform=linux/{}", supply::Arch::OWN)).arg(copy).run(COMMAND).await?;
            }
            Order::Pin { socket, images } => pins::pin_only(host, &socket, &images).await?,
            Order::ConfigureRegistries { config } => {
                registries::configure(host, Config::parse("the config", &host.require(config)?)?.downloads())?;
            }
            // The operation pulls what is still missing, and says why that fails.
            Order::Pull { node } => drop(pull(agent, &staging, &node).await),
        }
    }
    host.services()?.reload().await?;
    Ok(Report { changed: true, ..Report::idle("receive", "The files of `agent apply` are in place.") })
}

/// An item of a tar stream, which by itself would just end early.
struct Whole<R> {
    item: R,
    left: u64,
}

impl<R: Read> Read for Whole<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.item.read(buffer)?;
        self.left -= count as u64;
        if count == 0 && self.left > 0 && !buffer.is_empty() {
            Err(std::io::Error::other(CUT_SHORT))
        } else {
            Ok(count)
        }
    }
}

async fn pull(agent: &Agent, staging: &Staging, node: &str) -> Result<()> {
    let (config, version) = Wanted::of_fleet(agent)?;
    let entry = config.nodes().iter().find(|entry| entry.key == node).context("it is not listed")?;
    let settings = config.settings_of(entry, version)?;
    let mut images = supply::kubeadm_images(agent.host.command("kubeadm")?, &settings, staging.path()).await?;
    images.retain(|image| entry.role == Role::ControlPlane || supply::is_for_workers(image));
    let runtime = agent.host.runtime(&settings.node.cri_socket, &settings.node.name).await?;
    join_all(images.iter().map(|image| runtime.pull(image))).await;
    Ok(())
}

fn use_proxy(host: &Host, direct: Vec<String>) -> Result<()> {
    let Some(proxy) = Proxy::of(host)? else { return Ok(()) };
    // Its URL may have a password.
    host.write("/etc/containerd/proxy.env", &File::private(proxy.environment_file(direct))).map(drop)
}

fn link_for_sudo(host: &Host, agent: &Path) -> Result<()> {
    let mut sudoers = host.read_tree("/etc/sudoers.d")?;
    sudoers.extend(host.read_tree("/etc/sudoers")?);
    let texts = Vec::from_iter(sudoers.values().map(|file| String::from_utf8_lossy(&file.content)));
    let folder = agent.parent().unwrap_or(agent).to_string_lossy();
    let mut lines = texts.iter().flat_map(|text| text.lines()).filter(|line| line.starts_with("Defaults"));
    if lines.any(|line| line.contains("secure_path") && !line.contains(&*folder))
        && let Err(error) = host.ensure_link("/usr/sbin/agent", &agent.to_string_lossy())
    {
        events::warn(format!("sudo does not look in {folder}, so type the agent's whole path there: {error:#}"));
    }
    Ok(())
}

async fn restart_streamer(host: &Host) -> Result<()> {
    let (services, name) = (host.services()?, Part::Streamer.service());
    if services.is_running(name).await? { services.restart(name).await } else { Ok(()) }
}

async fn start_runtime(host: &Host) -> Result<()> {
    kernel::load_modules(host).await?;
    let services = host.services()?;
    services.reload().await?;
    services.enable("containerd").await?;
    services.start("containerd").await
}

/// After the host's operation: starts the units that were brought, and removes what that operation needed.
pub async fn settle(agent: &Agent) -> Result<Report> {
    let (host, services) = (&agent.host, agent.host.services()?);
    for unit in host.list(delivered::path(delivered::UNITS))?.iter().filter_map(|path| path.file_name()?.to_str()) {
        services.enable(unit).await?;
        if unit.ends_with(".timer") {
            services.start(unit).await?;
        }
    }
    host.remove(paths::DELIVERED)?;
    Ok(Report::idle("settle", ""))
}

/// So that a host that has been removed does not come back at its next boot.
pub async fn silence(agent: &Agent) -> Result<Report> {
    for unit in delivered::STARTED_UNITS {
        // A host that `apply` has not set up lacks some.
        agent.host.command("systemctl")?.args(["disable", "--now", unit]).capture(COMMAND).await?;
    }
    Ok(Report::idle("silence", ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_cut_short_replaces_nothing() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.write_from("/kubelet", Whole { item: &b"old"[..], left: 3 }, 0o755).unwrap();
        assert!(host.write_from("/kubelet", Whole { item: &b"ne"[..], left: 3 }, 0o755).is_err());
        assert_eq!(host.require("/kubelet").unwrap(), b"old");
    }
}
