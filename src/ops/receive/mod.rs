//! The part of `apply` that runs on a host. Both ends are the same build, so none of it is a public interface.

use std::{
    io::{BufReader, Read},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::{
    base::{events, task, wait_for},
    config::{paths, sha256},
    driver::Report,
    fleet::Session,
    host::{File, Host, copy_hashing, process::Run},
    node::{Agent, delivered},
    remote::parcel::Order,
};

const COMMAND: Duration = Duration::from_secs(600);
/// Larger items pass through staging.
const LARGEST_IN_MEMORY: u64 = 2 << 20;

/// Nothing is put in place before its checksum is known to be right, since a connection can end anywhere.
pub async fn parcel(agent: &Agent) -> Result<Report> {
    let (host, staging) = (&agent.host, agent.host.stage()?);
    let mut archive = tar::Archive::new(BufReader::with_capacity(256 << 10, std::io::stdin()));
    let mut items = archive.entries()?;
    let mut next = || items.next().context("the parcel is cut short")?.map_err(anyhow::Error::from);
    let orders: Vec<(Order, String)> = serde_json::from_reader(next()?)?;
    for (order, expected) in orders {
        let (mut item, mut content, copy) = (next()?, Vec::new(), staging.path().join("item"));
        let is_small = item.size() <= LARGEST_IN_MEMORY && !matches!(order, Order::Import { .. });
        let checksum = match is_small {
            true => item.read_to_end(&mut content).map(|_| sha256(&content))?,
            false => copy_hashing(item, std::fs::File::create(&copy)?)?,
        };
        ensure!(checksum == expected, "the parcel is cut short or damaged");
        match order {
            Order::Write { path, mode } if is_small => host.write(path, &File { content, mode }).map(drop)?,
            Order::Write { path, mode } => {
                let host = host.clone();
                task::blocking(move || host.write_from(path, std::fs::File::open(copy)?, mode)).await??
            }
            Order::StartRuntime => start_runtime(host).await?,
            Order::Import { socket } => {
                let mut ctr = host.command("ctr")?;
                ctr.arg("--address")
                    .arg(socket)
                    .args(["-n", "k8s.io", "images", "import"])
                    .arg(copy)
                    .run(COMMAND)
                    .await?;
            }
        }
    }
    host.services()?.reload().await?;
    Ok(Report::idle("receive", ""))
}

async fn start_runtime(host: &Host) -> Result<()> {
    // They may be built in. If one is really missing, kubeadm's checks or the runtime say so.
    if let Ok(mut modprobe) = host.command("modprobe") {
        modprobe.args(["-a", "overlay", "br_netfilter"]).capture(COMMAND).await?;
    }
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

pub async fn await_nodes(agent: &Agent, names: &[String], limit: Duration) -> Result<Report> {
    let session = Session::on_control_plane(agent, "apply")?;
    wait_for("the Nodes to be Ready", limit, async || {
        let nodes = session.any_api().await?.nodes().await?;
        let late =
            Vec::from_iter(names.iter().filter(|name| !nodes.iter().any(|it| it.name == **name && it.ready)).cloned());
        ensure!(late.is_empty(), "not yet {}", late.join(", "));
        Ok(())
    })
    .await?;
    Ok(Report::idle("await-nodes", ""))
}

/// Evicts a Node's pods if its kubelet can end them, or deletes the Node.
pub async fn retire(agent: &Agent, name: &str, only_drains: bool) -> Result<Report> {
    let api = Session::on_control_plane(agent, "apply")?.any_api().await?;
    if !only_drains {
        api.delete_node(name).await?;
    } else if api.node(name).await?.is_some_and(|node| node.ready) {
        events::note(format!("evicting the pods of {name}"));
        api.cordon(name, true).await?;
        api.drain(name, None, Duration::from_secs(900)).await?;
    }
    Ok(Report::idle("retire", ""))
}

/// So that a host that has been removed does not come back at its next boot.
pub async fn silence(agent: &Agent) -> Result<Report> {
    for unit in delivered::STARTED_UNITS {
        // A host that `apply` has not set up lacks some.
        agent.host.command("systemctl")?.args(["disable", "--now", unit]).capture(COMMAND).await?;
    }
    Ok(Report::idle("silence", ""))
}
