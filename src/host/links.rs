//! Addresses and routes of the host's network interfaces.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv6Addr, SocketAddrV6},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnet::IpNet;
use nix::{
    ifaddrs::{InterfaceAddress, getifaddrs},
    sys::socket::{
        self, AddressFamily, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn6, SockaddrStorage,
        sockopt,
    },
};
use rtnetlink::{
    Handle, RouteMessageBuilder,
    packet_route::{
        address::{AddressAttribute, AddressFlags, CacheInfo},
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol},
    },
};

use super::network;
use crate::base::{Refusal, simulated};

/// Marks the agent's routes and rules. No routing daemon is registered under this number.
pub(super) const OWN_ROUTES: RouteProtocol = RouteProtocol::Other(91);

/// An Ethernet interface.
pub struct Link {
    index: u32,
    mac: [u8; 6],
    broadcast: LinkAddr,
}

fn ip(address: &Option<SockaddrStorage>) -> Option<IpAddr> {
    let address = address.as_ref()?;
    address.as_sockaddr_in().map(|it| it.ip().into()).or(address.as_sockaddr_in6().map(|it| it.ip().into()))
}

fn subnet(interface: &InterfaceAddress) -> Option<IpNet> {
    IpNet::with_netmask(ip(&interface.address)?, ip(&interface.netmask)?).ok()
}

/// Of the interface that has this address.
pub fn mtu_at(address: IpAddr) -> Option<u32> {
    let name = getifaddrs().ok()?.find(|it| ip(&it.address) == Some(address))?.interface_name;
    std::fs::read_to_string(format!("/sys/class/net/{name}/mtu")).ok()?.trim().parse().ok()
}

impl Link {
    /// The one that has a virtual IP in its subnet. `own` is the host's address, for the message.
    pub fn toward(virtual_ip: IpAddr, own: IpAddr) -> Result<Self> {
        let all = Vec::from_iter(getifaddrs()?);
        let is_near = |it: &&InterfaceAddress| {
            subnet(it).is_some_and(|net| net.contains(&virtual_ip) && net.addr() != virtual_ip)
        };
        let name = all.iter().find(is_near).map(|it| &it.interface_name);
        let found = all.iter().filter(|it| Some(&it.interface_name) == name).find_map(|it| {
            let (own, broadcast) = (it.address.as_ref()?.as_link_addr()?, it.broadcast.as_ref()?.as_link_addr()?);
            Some(Self { index: own.ifindex().try_into().ok()?, mac: own.addr()?, broadcast: *broadcast })
        });
        Ok(found.ok_or_else(|| {
            Refusal::new(format!(
                "the virtual IP {virtual_ip} is in no Ethernet subnet of this host, which has {own}; choose a free address \
                 in the subnet that the control-plane hosts share"
            ))
        })?)
    }

    /// Tells the neighbours that the address is here now.
    pub fn announce(&self, address: IpAddr) -> Result<()> {
        let open = |family, protocol| socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol);
        match address {
            IpAddr::V4(address) => {
                const ARP_REQUEST: [u8; 10] = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
                let (mac, address) = (&self.mac[..], &address.octets()[..]);
                let frame = [&[0xff; 6], mac, &ARP_REQUEST, mac, address, &[0; 6], address].concat();
                socket::sendto(
                    open(AddressFamily::Packet, None)?.as_raw_fd(),
                    &frame,
                    &self.broadcast,
                    MsgFlags::empty(),
                )?;
            }
            IpAddr::V6(address) => {
                // With the flag that overrides a cached entry. The kernel fills in the checksum.
                const NEIGHBOUR_ADVERTISEMENT: [u8; 8] = [136, 0, 0, 0, 0x20, 0, 0, 0];
                let packet = [&NEIGHBOUR_ADVERTISEMENT[..], &address.octets(), &[2, 1], &self.mac].concat();
                let all_nodes = SocketAddrV6::new(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1), 0, 0, self.index);
                let sender = open(AddressFamily::Inet6, Some(SockProtocol::IcmpV6))?;
                socket::setsockopt(&sender, sockopt::Ipv6MulticastHops, &255)?;
                socket::sendto(sender.as_raw_fd(), &packet, &SockaddrIn6::from(all_nodes), MsgFlags::empty())?;
            }
        }
        Ok(())
    }
}

pub struct Netlink(pub(super) Handle);

impl Netlink {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    fn address(&self, link: &Link, address: IpAddr) -> rtnetlink::AddressAddRequest {
        self.0.address().add(link.index, address, IpNet::from(address).prefix_len())
    }

    /// The kernel removes it after that time, also if the agent hangs. It is never chosen as a source address.
    pub async fn hold(&self, link: &Link, address: IpAddr, seconds: u32) -> Result<()> {
        let (mut request, mut lifetime) = (self.address(link, address).replace(), CacheInfo::default());
        lifetime.ifa_valid = seconds;
        let flags = AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute);
        request.message_mut().attributes.extend([AddressAttribute::CacheInfo(lifetime), flags]);
        request.execute().await.with_context(|| format!("cannot add the address {address}"))
    }

    pub async fn release(&self, link: &Link, address: IpAddr) -> Result<()> {
        let message = self.address(link, address).message_mut().clone();
        self.0.address().del(message).execute().await.with_context(|| format!("cannot remove the address {address}"))
    }

    /// Makes these the agent's routes, each to its gateway. Returns those that the kernel has refused.
    pub async fn set_routes(&self, wanted: &BTreeMap<IpNet, IpAddr>) -> Result<Vec<String>> {
        let all = self.0.route().get(RouteMessageBuilder::<IpAddr>::new().build()).execute();
        let own: Vec<_> =
            all.try_filter(|it| std::future::ready(it.header.protocol == OWN_ROUTES)).try_collect().await?;
        let (mut missing, mut refused) = (wanted.clone(), Vec::new());
        for route in own {
            match ends(&route).filter(|(subnet, gateway)| wanted.get(subnet) == Some(gateway)) {
                Some((subnet, _)) => drop(missing.remove(&subnet)),
                None => self.0.route().del(route).execute().await?,
            }
        }
        for (subnet, gateway) in missing {
            let route =
                RouteMessageBuilder::<IpAddr>::new().destination_prefix(subnet.network(), subnet.prefix_len())?;
            let added =
                self.0.route().add(route.gateway(gateway)?.protocol(OWN_ROUTES).build()).replace().execute().await;
            refused.extend(added.err().map(|error| format!("{subnet} by {gateway} ({error})")));
        }
        Ok(refused)
    }
}

/// Removes the virtual IP from this host, if it has it. `own` is the host's address.
pub async fn give_up(virtual_ip: IpAddr, own: IpAddr) -> Result<()> {
    simulated!(give_up_address(virtual_ip));
    if !network::is_own_address(virtual_ip) {
        return Ok(());
    }
    Netlink::open()?.release(&Link::toward(virtual_ip, own)?, virtual_ip).await
}

fn ends(route: &RouteMessage) -> Option<(IpNet, IpAddr)> {
    let address = |address: &RouteAddress| match address {
        RouteAddress::Inet(address) => Some(IpAddr::from(*address)),
        RouteAddress::Inet6(address) => Some(IpAddr::from(*address)),
        _ => None,
    };
    let (mut destination, mut gateway) = (None, None);
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(it) => destination = address(it),
            RouteAttribute::Gateway(it) => gateway = address(it),
            _ => {}
        }
    }
    IpNet::new(destination?, route.header.destination_prefix_length).ok().zip(gateway)
}
