//! What the host's network says: its name and addresses, and who listens where.

use std::{
    io::ErrorKind,
    net::{IpAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::net::TcpStream;

use super::Host;
use crate::{base::simulated, config::Endpoint};

impl Host {
    /// A container has a host name of its own, so from one the host's is read from its files.
    pub fn hostname(&self) -> Result<String> {
        let from_file = if self.is_own_root() { None } else { self.read("/etc/hostname")? };
        let name = match from_file {
            Some(file) => String::from_utf8_lossy(&file.content).into_owned(),
            None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        };
        Ok(name.trim().to_lowercase())
    }
}

/// The address from which the host would reach `target`. Connecting a UDP socket sends nothing.
fn source_address(any: &str, target: &str) -> Option<IpAddr> {
    let socket = UdpSocket::bind(any).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// The IPv4 and IPv6 addresses on the default routes, found by asking the way to a documentation address.
pub fn default_addresses() -> (Option<IpAddr>, Option<IpAddr>) {
    simulated!(default_addresses());
    let global = |ip: &IpAddr| !matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local());
    (source_address("0.0.0.0:0", "203.0.113.1:9"), source_address("[::]:0", "[2001:db8::1]:9").filter(global))
}

pub fn is_own_address(address: IpAddr) -> bool {
    simulated!(is_own_address(address));
    UdpSocket::bind((address, 0)).is_ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Open,
    /// The host is up and says that nothing listens there.
    Closed,
    /// No answer, which proves nothing.
    Silent,
}

pub async fn probe(endpoint: &Endpoint, limit: Duration) -> Port {
    simulated!(probe(endpoint, limit).await);
    match tokio::time::timeout(limit, TcpStream::connect((endpoint.host.as_str(), endpoint.port))).await {
        Ok(Ok(_)) => Port::Open,
        Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => Port::Closed,
        _ => Port::Silent,
    }
}

/// Whether another machine has an established connection to this port of the host.
pub fn has_visitor(port: u16) -> Result<bool> {
    simulated!(has_visitor());
    let ipv4 = std::fs::read_to_string("/proc/net/tcp").context("cannot read /proc/net/tcp")?;
    // A kernel without IPv6 has no such table.
    let ipv6 = std::fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    Ok(ipv4.lines().chain(ipv6.lines()).any(|line| is_visit(line, port)))
}

fn is_visit(row: &str, port: u16) -> bool {
    const ESTABLISHED: &str = "01";
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, local, remote, ESTABLISHED, ..] = fields[..] else { return false };
    local.strip_suffix(&format!("{port:04X}")).is_some_and(|own_address| !remote.starts_with(own_address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_established_connection_from_elsewhere_is_a_visit() {
        for (row, visit) in [
            ("0: 0C004D0A:094C 0B004D0A:C350 01 0:0", true),
            ("0: 0C004D0A:094C 0C004D0A:C350 01 0:0", false),
            ("0: 0C004D0A:094C 00000000:0000 0A 0:0", false),
            ("0: 0C004D0A:C350 0B004D0A:094C 01 0:0", false),
            ("sl local_address rem_address st", false),
        ] {
            assert_eq!(is_visit(row, 2380), visit, "{row}");
        }
    }

    #[tokio::test]
    async fn a_port_is_open_while_it_is_listened_on_and_closed_after() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = Endpoint::new("127.0.0.1", listener.local_addr().unwrap().port());
        assert_eq!(probe(&endpoint, Duration::from_secs(30)).await, Port::Open);
        drop(listener);
        assert_eq!(probe(&endpoint, Duration::from_secs(30)).await, Port::Closed);
    }
}
