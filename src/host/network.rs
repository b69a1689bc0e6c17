//! What the host's network says: its name and addresses, and who listens where.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::net::TcpStream;

use super::{Host, links};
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

/// Not by binding it: with `ip_nonlocal_bind` every address can be bound.
pub fn is_own_address(address: IpAddr) -> bool {
    simulated!(is_own_address(address));
    address.is_loopback() || links::networks().is_ok_and(|all| all.iter().any(|it| it.subnet.addr() == address))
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
    Ok(visits()?.iter().any(|visit| visit.to.port() == port))
}

/// An established TCP connection between this host and another address.
#[derive(Debug, PartialEq)]
pub struct Visit {
    pub from: IpAddr,
    pub to: SocketAddr,
}

pub fn visits() -> Result<Vec<Visit>> {
    let ipv4 = std::fs::read_to_string("/proc/net/tcp").context("cannot read /proc/net/tcp")?;
    // A kernel without IPv6 has no such table.
    let ipv6 = std::fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    Ok(ipv4.lines().chain(ipv6.lines()).filter_map(visit_in).collect())
}

fn visit_in(row: &str) -> Option<Visit> {
    const ESTABLISHED: &str = "01";
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, local, remote, ESTABLISHED, ..] = fields[..] else { return None };
    let (from, to) = (socket_in(remote)?.ip(), socket_in(local)?);
    (from != to.ip()).then_some(Visit { from, to })
}

/// The kernel prints an address as 32-bit numbers in the processor's byte order.
fn socket_in(field: &str) -> Option<SocketAddr> {
    let (address, port) = field.split_once(':')?;
    let printed = hex::decode(address).ok()?;
    let bytes = Vec::from_iter(printed.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()));
    let ipv4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = ipv4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some((address.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_established_connection_from_elsewhere_is_a_visit() {
        let visit = || Some(Visit { from: [10, 77, 0, 11].into(), to: ([10, 77, 0, 12], 2380).into() });
        for (row, expected) in [
            ("0: 0C004D0A:094C 0B004D0A:C350 01 0:0", visit()),
            ("0: 0000000000000000FFFF00000C004D0A:094C 0000000000000000FFFF00000B004D0A:C350 01 0:0", visit()),
            ("0: 0C004D0A:094C 0C004D0A:C350 01 0:0", None),
            ("0: 0C004D0A:094C 00000000:0000 0A 0:0", None),
            ("sl local_address rem_address st", None),
        ] {
            assert_eq!(visit_in(row), expected, "{row}");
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
