//! What a node needs of its kernel, now and after a reboot.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;

use super::{File, Host, process::Run};

/// kube-proxy exits where nf_conntrack is not loaded, and some distributions do not load it on demand.
const MODULES: [&str; 3] = ["overlay", "br_netfilter", "nf_conntrack"];
const MODULES_AT_BOOT: &str = "/etc/modules-load.d/controlplane-agent.conf";
/// Before the file that turns forwarding on.
const ADVERTISEMENTS_AT_BOOT: &str = "/etc/sysctl.d/89-kubernetes-agent-accept-ra.conf";
pub const FILES_FOR_BOOT: [&str; 2] = [MODULES_AT_BOOT, ADVERTISEMENTS_AT_BOOT];

/// One that cannot be loaded may be built in. The inspection has refused a host that lacks one that it needs.
pub async fn load_modules(host: &Host) -> Result<()> {
    if host.find_program("modprobe").is_none() {
        return Ok(());
    }
    let mut loaded = String::new();
    for name in MODULES {
        if host.command("modprobe")?.arg(name).capture(Duration::from_secs(60)).await?.status.success() {
            loaded += &format!("{name}\n");
        }
    }
    host.write(MODULES_AT_BOOT, &File::public(loaded)).map(drop)
}

/// The interfaces whose default route the kernel has from a router's advertisement.
fn advertised_interfaces(ipv6_routes: &str) -> BTreeSet<&str> {
    const FROM_ADVERTISEMENT: u32 = 0x0004_0000;
    let rows = ipv6_routes.lines().map(|row| Vec::from_iter(row.split_whitespace()));
    rows.filter_map(|row| match row[..] {
        [_, "00", .., flags, name] if u32::from_str_radix(flags, 16).ok()? & FROM_ADVERTISEMENT != 0 => Some(name),
        _ => None,
    })
    .collect()
}

/// A kernel that begins to forward drops such routes, unless accept_ra is 2.
pub fn keep_advertised_routes(host: &Host) -> Result<()> {
    let routes = host.read("/proc/net/ipv6_route")?.map(|file| file.content).unwrap_or_default();
    let mut lines = String::new();
    for interface in advertised_interfaces(&String::from_utf8_lossy(&routes)) {
        let name = format!("net/ipv6/conf/{interface}/accept_ra");
        std::fs::write(host.locate(format!("/proc/sys/{name}"))?, "2")?;
        lines += &format!("{name} = 2\n");
    }
    if lines.is_empty() { Ok(()) } else { host.write(ADVERTISEMENTS_AT_BOOT, &File::public(lines)).map(drop) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_default_route_from_an_advertisement_counts() {
        let routes = "0 00 0 00 fe80 400 1 0 00450003 eth0\n0 00 0 00 fd77 400 1 0 00000003 eth1\nfd 40 0 00 0 1 1 0 004c0001 eth2";
        assert_eq!(advertised_interfaces(routes), ["eth0"].into());
    }
}
