//! Asking and telling the other machines on a link who has an address: ARP for IPv4, neighbour discovery for IPv6.

use std::{
    io::Read,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6},
    os::fd::AsRawFd,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::socket::{self, MsgFlags};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::timeout,
};

use super::links::{self, Link};

const QUESTIONS: usize = 3;
const ANSWER: Duration = Duration::from_millis(80);
const ARP: u16 = 0x0806;
/// The frame's type, Ethernet and IPv4 with the lengths of their addresses, and the operation.
const ARP_REQUEST: [u8; 10] = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
/// The kernel fills in the checksums of these two.
const SOLICITATION: [u8; 8] = [135, 0, 0, 0, 0, 0, 0, 0];
/// With the flag that overrides a cached entry.
const ADVERTISEMENT: [u8; 8] = [136, 0, 0, 0, 0x20, 0, 0, 0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mac([u8; 6]);

impl std::fmt::Display for Mac {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

fn open(address: IpAddr) -> Result<Socket> {
    let raw = Type::RAW.nonblocking();
    if address.is_ipv4() {
        return Ok(Socket::new(Domain::PACKET, raw, Some(i32::from(ARP.to_be()).into()))?);
    }
    let socket = Socket::new(Domain::IPV6, raw, Some(Protocol::ICMPV6))?;
    socket.set_multicast_hops_v6(255)?;
    socket.set_multicast_loop_v6(false)?;
    Ok(socket)
}

impl Link {
    fn send_arp(&self, socket: &Socket, sender: Ipv4Addr, target: Ipv4Addr) -> Result<()> {
        let mac = &self.mac[..];
        let frame = [&[0xff; 6], mac, &ARP_REQUEST, mac, &sender.octets(), &[0; 6], &target.octets()].concat();
        socket::sendto(socket.as_raw_fd(), &frame, &self.broadcast, MsgFlags::empty())?;
        Ok(())
    }

    fn send_to_group(&self, socket: &Socket, group: Ipv6Addr, packet: &[u8]) -> Result<()> {
        socket.send_to(packet, &SocketAddrV6::new(group, 0, 0, self.index).into())?;
        Ok(())
    }

    /// Tells the neighbours that the address is here now.
    pub fn announce(&self, address: IpAddr) -> Result<()> {
        let socket = open(address)?;
        match address {
            IpAddr::V4(address) => self.send_arp(&socket, address, address),
            IpAddr::V6(address) => {
                let packet = [&ADVERTISEMENT[..], &address.octets(), &[2, 1], &self.mac].concat();
                self.send_to_group(&socket, Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), &packet)
            }
        }
    }

    fn ask(&self, socket: &Socket, address: IpAddr) -> Result<()> {
        match address {
            // With no sender's address, as in RFC 5227, so that no cache changes and no proxy answers.
            IpAddr::V4(address) => self.send_arp(socket, Ipv4Addr::UNSPECIFIED, address),
            IpAddr::V6(address) => {
                let [.., high, low] = address.segments();
                let packet = [&SOLICITATION[..], &address.octets(), &[1, 1], &self.mac].concat();
                self.send_to_group(socket, Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00 | high, low), &packet)
            }
        }
    }

    /// Another machine that answers for the address. It takes a quarter of a second if none does.
    pub async fn who_has(&self, address: IpAddr) -> Result<Option<Mac>> {
        let failed = || format!("cannot ask who has {address}");
        let (socket, own) = (open(address).with_context(failed)?, links::own_macs()?);
        // SAFETY: the socket owns its descriptor, and nothing replaces or closes it while it is registered.
        let socket = unsafe { AsyncFd::register(socket) }.map_err(std::io::Error::from)?;
        let answer = async || {
            let mut packet = [0; 256];
            loop {
                let length = socket.async_io(Interest::READABLE, |mut it| it.read(&mut packet)).await?;
                if let Some(mac) = claimant(&packet[..length], address).filter(|mac| !own.contains(&mac.0)) {
                    return anyhow::Ok(mac);
                }
            }
        };
        for _ in 0..QUESTIONS {
            self.ask(socket.get_ref(), address).with_context(failed)?;
            if let Ok(mac) = timeout(ANSWER, answer()).await {
                return mac.map(Some);
            }
        }
        Ok(None)
    }
}

/// The machine that says in this packet that it has the address.
fn claimant(packet: &[u8], address: IpAddr) -> Option<Mac> {
    let (claimed, mac) = match address {
        IpAddr::V4(_) => (IpAddr::from(*packet.get(28..)?.first_chunk::<4>()?), packet.get(22..28)?),
        IpAddr::V6(_) if packet.first() != ADVERTISEMENT.first() => return None,
        IpAddr::V6(_) => (IpAddr::from(*packet.get(8..)?.first_chunk::<16>()?), packet.get(26..32)?),
    };
    (claimed == address).then_some(Mac(mac.try_into().ok()?))
}
