//! The name and the addresses that a host has in its cluster. They stay when its host name or its routes change.

use std::net::IpAddr;

use anyhow::Result;

use super::running;
use crate::{
    base::{Refusal, refuse_unless},
    config::{Identity, List, Settings, paths, values},
    host::{Host, network},
    kubeadm::{flag_history, static_pod::API_SERVER},
    pki,
};

const NAME_FLAG: &str = "hostname-override";

/// A host that has left keeps its files, and is free to take another name.
fn is_in_cluster(host: &Host) -> Result<bool> {
    let is_worker = || anyhow::Ok(host.exists(paths::KUBELET_CONF)? && !host.exists(pki::API_SERVER_CERT)?);
    Ok(running::is_started(host)? || running::is_parked(host)? || is_worker()?)
}

fn kubelet_flag(host: &Host, file: &str, name: &str) -> Result<Option<String>> {
    let text = host.read(file)?.map(|file| file.content).unwrap_or_default();
    let flags = flag_history::mentioned(&String::from_utf8_lossy(&text));
    Ok(flags.into_iter().rfind(|(flag, _)| flag == name).and_then(|(_, value)| value))
}

/// The address that this host's API server advertises.
pub fn advertised(host: &Host) -> Result<Option<IpAddr>> {
    let address = running::pod(host, API_SERVER)?.and_then(|pod| pod.flag("advertise-address")?.parse().ok());
    Ok(address.filter(|address: &IpAddr| !address.is_unspecified()))
}

pub fn registered_name(host: &Host) -> Result<Option<String>> {
    let certificate = if is_in_cluster(host)? { host.read(paths::KUBELET_CLIENT)? } else { None };
    Ok(certificate.and_then(|file| pki::node_name(&file.content)))
}

/// Puts the name and the addresses that the host has in its cluster in place of today's.
pub fn keep(host: &Host, identity: &mut Identity) -> Result<()> {
    if !is_in_cluster(host)? {
        return Ok(());
    }
    identity.registered = registered_name(host)?;
    let of_kubelet = kubelet_flag(host, paths::KUBELET_FLAGS, "node-ip")?.unwrap_or_default();
    let addresses = of_kubelet.split(',').filter_map(|text| text.parse().ok()).chain(advertised(host)?);
    for address in addresses.filter(|address| !address.is_unspecified() && network::is_own_address(*address)) {
        *if address.is_ipv4() { &mut identity.ipv4 } else { &mut identity.ipv6 } = Some(address);
    }
    Ok(())
}

/// Whether the kubelet, if it started now, would register as another Node.
pub fn would_be_renamed(host: &Host, name: &str) -> Result<bool> {
    for (_, file) in paths::KUBELET_FLAG_FILES.into_iter().flat_map(|place| host.read_tree(place)).flatten() {
        if String::from_utf8_lossy(&file.content).contains(NAME_FLAG) {
            return Ok(false);
        }
    }
    Ok(host.hostname()? != name)
}

/// Gives the kubelet its Node's name as a flag. One that runs without the flag is not restarted just to get it.
pub fn pin_name(host: &Host, settings: &mut Settings) -> Result<()> {
    let name = settings.node.name.clone();
    let is_new = !host.exists(paths::KUBELET_FLAGS)?;
    if is_new || kubelet_flag(host, paths::KUBELET_FLAGS, NAME_FLAG)?.is_some() || would_be_renamed(host, &name)? {
        settings.tuning.kubelet_args.insert(values::Flag(NAME_FLAG.into()), List(vec![values::Text(name)]));
    }
    Ok(())
}

pub fn address_is_gone(address: IpAddr) -> String {
    format!("this host no longer has {address}, its address in the cluster")
}

pub const NEW_ADDRESS: &str = "give it that address again. To move it, set the new one under `nodes` in the config, then \
    run `agent join`, or on the only control-plane host `agent etcd recover`";

pub fn require_address(settings: &Settings) -> Result<(), Refusal> {
    let address = settings.node.address;
    refuse_unless!(network::is_own_address(address), "{}; {NEW_ADDRESS}", address_is_gone(address));
    Ok(())
}

/// For an operation that keeps the host in its cluster.
pub fn require_name(host: &Host, settings: &Settings) -> Result<()> {
    let (wanted, registered) = (&settings.node.name, registered_name(host)?);
    refuse_unless!(
        registered.as_ref().is_none_or(|registered| registered == wanted),
        "this host is the Node {}, and the config names it {wanted}. Set that back under `nodes`; or to rename the \
         host, run `agent reset --yes` and join it again",
        registered.unwrap_or_default()
    );
    Ok(())
}
