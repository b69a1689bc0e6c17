//! Addresses and routes of the host's network interfaces.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, TryStreamExt};
use ipnet::IpNet;
use nix::{
    ifaddrs::{InterfaceAddress, getifaddrs},
    sys::socket::{LinkAddr, SockaddrStorage},
};
use rtnetlink::{
    Handle, MulticastGroup, RouteMessageBuilder,
    packet_route::{
        address::{AddressAttribute, AddressFlags, CacheInfo},
        route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol},
    },
};

use crate::base::{Refusal, refuse, simulated};

/// Marks the agent's routes and rules. No routing daemon is registered under this number.
pub(super) const OWN_ROUTES: RouteProtocol = RouteProtocol::Other(91);

/// An Ethernet interface.
pub struct Link {
    pub(super) index: u32,
    pub(super) mac: [u8; 6],
    pub(super) broadcast: LinkAddr,
}

/// An address of this host, with the length of its subnet.
#[derive(Clone, Debug)]
pub struct Network {
    pub interface: String,
    pub subnet: IpNet,
}

pub fn networks() -> Result<Vec<Network>> {
    Ok(getifaddrs()?.filter_map(|it| Some(Network { subnet: subnet(&it)?, interface: it.interface_name })).collect())
}

pub(super) fn own_macs() -> Result<Vec<[u8; 6]>> {
    Ok(getifaddrs()?.filter_map(|it| it.address?.as_link_addr()?.addr()).collect())
}

/// Whether the host has it as a virtual IP, which is an address with no subnet.
pub fn holds(address: IpAddr) -> bool {
    networks().is_ok_and(|all| all.iter().any(|it| it.subnet == IpNet::from(address)))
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
        for subnet in all.iter().filter_map(subnet).filter(|it| it.prefix_len() < it.max_prefix_len()) {
            if subnet.addr() == virtual_ip {
                refuse!("the virtual IP {virtual_ip} is one of this host's own addresses; choose a free one");
            }
            if subnet.network() == virtual_ip || (virtual_ip.is_ipv4() && subnet.broadcast() == virtual_ip) {
                refuse!("the virtual IP {virtual_ip} is a reserved address of {}; choose a free one", subnet.trunc());
            }
        }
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

    /// Yields whenever an interface or a route has changed.
    pub fn changes() -> Result<impl Stream<Item = ()>> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Route, Link};
        // The kernel reports no IPv4 route that goes with its interface or its address.
        let (connection, _, messages) = rtnetlink::new_multicast_connection(&[Link, Ipv4Ifaddr, Ipv4Route, Ipv6Route])?;
        tokio::spawn(connection);
        Ok(messages.map(drop))
    }

    async fn routes(&self, is_meant: impl Fn(&RouteMessage) -> bool) -> Result<Vec<RouteMessage>> {
        let all = self.0.route().get(RouteMessageBuilder::<IpAddr>::new().build()).execute();
        Ok(all.try_filter(|it| std::future::ready(is_meant(it))).try_collect().await?)
    }

    /// Every destination that is reached through a gateway, with that gateway.
    pub async fn gateways(&self) -> Result<Vec<(IpNet, IpAddr)>> {
        Ok(self.routes(|route| ends(route).is_some()).await?.iter().filter_map(ends).collect())
    }

    /// Makes these the agent's routes, each to its gateway. Returns those that the kernel has refused.
    pub async fn set_routes(&self, wanted: &BTreeMap<IpNet, IpAddr>) -> Result<Vec<String>> {
        let own = self.routes(|route| route.header.protocol == OWN_ROUTES).await?;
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
    if !holds(virtual_ip) {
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
