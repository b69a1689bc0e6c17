//! Cutting one TCP port of this host off from all other machines, with no firewall program.
//!
//! A policy routing rule discards every packet that the host sends from that port. The kernel looks at its local table
//! first, so programs on the host itself still reach the port. The rule does not outlast a reboot.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use nix::sys::socket::{self, MsgFlags, SockFlag, SockProtocol, SockType};
use rtnetlink::{
    Handle, IpVersion,
    packet_route::{
        IpProtocol,
        rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
    },
};

use super::links::{Netlink, OWN_ROUTES};
use crate::base::simulated;

/// Directly after the local table, and so before the rules of any network plugin.
const PRIORITY: u32 = 1;

/// Also ends the connections that other machines have open. It may be repeated.
pub async fn block(port: u16) -> Result<()> {
    simulated!(block_port(Some(port)));
    let Netlink(handle) = Netlink::open()?;
    if !own_rules(&handle).await?.is_empty() {
        return Ok(());
    }
    // Before the rule exists the clients get a reset, so they connect to another server at once.
    _ = end_connections(port);
    add_rule(&handle, IpVersion::V4, port).await?;
    if std::path::Path::new("/proc/net/if_inet6").exists() {
        add_rule(&handle, IpVersion::V6, port).await?;
    }
    // Linux before 4.17 ignores the port in a rule, and would discard all that the host sends.
    if !own_rules(&handle).await?.iter().all(|rule| rule.attributes.contains(&from_port(port))) {
        unblock().await?;
        bail!("this kernel cannot route by port");
    }
    // A kernel that cannot end a connection still discards what is sent on it.
    _ = end_connections(port);
    Ok(())
}

pub async fn unblock() -> Result<()> {
    simulated!(block_port(None));
    let Netlink(handle) = Netlink::open()?;
    for rule in own_rules(&handle).await? {
        let removed = handle.rule().del(rule.clone()).execute().await;
        // Another agent on this host may have removed it first.
        if own_rules(&handle).await?.contains(&rule) {
            removed.context("cannot remove the routing rule that blocks the API server's port")?;
        }
    }
    Ok(())
}

fn from_port(port: u16) -> RuleAttribute {
    RuleAttribute::SourcePortRange(RulePortRange { start: port, end: port })
}

async fn add_rule(handle: &Handle, version: IpVersion, port: u16) -> Result<()> {
    // For a rule, the interface `lo` means that the packet was made on this host.
    let mut request = handle.rule().add().input_interface("lo").priority(PRIORITY).action(RuleAction::Blackhole);
    let marks = [RuleAttribute::Protocol(OWN_ROUTES), RuleAttribute::IpProtocol(IpProtocol::Tcp), from_port(port)];
    request.message_mut().attributes.extend(marks);
    let added = match version {
        IpVersion::V4 => request.v4().execute().await,
        IpVersion::V6 => request.v6().execute().await,
    };
    added.with_context(|| format!("cannot add a routing rule for port {port}"))
}

/// Linux before 4.17 does not record who has made a rule.
fn is_own(rule: &RuleMessage) -> bool {
    let is_of_another = |it: &RuleAttribute| matches!(it, RuleAttribute::Protocol(maker) if *maker != OWN_ROUTES);
    rule.header.action == RuleAction::Blackhole
        && rule.attributes.contains(&RuleAttribute::Priority(PRIORITY))
        && !rule.attributes.iter().any(is_of_another)
}

async fn own_rules(handle: &Handle) -> Result<Vec<RuleMessage>> {
    let mut rules: Vec<_> = handle.rule().get(IpVersion::V4).execute().try_collect().await?;
    // A kernel without IPv6 has no such list.
    rules.extend(handle.rule().get(IpVersion::V6).execute().try_collect::<Vec<_>>().await.unwrap_or_default());
    rules.retain(is_own);
    Ok(rules)
}

/// The kernel's `inet_diag_sockid`: both ports, both addresses, the interface, and a number that is never used again.
struct Connection([u8; 48]);

impl Connection {
    fn is_visit_to(&self, port: u16) -> bool {
        let (own_port, own_address, peer_address) = (&self.0[..2], &self.0[4..20], &self.0[20..36]);
        own_port == port.to_be_bytes() && own_address != peer_address
    }
}

/// As `ss --kill` does it; see sock_diag(7).
struct Diagnostics(OwnedFd);

impl Diagnostics {
    const LIST: u16 = 20;
    const DESTROY: u16 = 21;
    const HEADER: usize = 16;

    fn open() -> Result<Self> {
        let (family, protocol) = (socket::AddressFamily::Netlink, SockProtocol::NetlinkSockDiag);
        Ok(Self(socket::socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?))
    }

    fn send(&self, kind: u16, flags: i32, family: u8, connection: &Connection) -> Result<()> {
        const ESTABLISHED: u32 = 1 << 1;
        let body =
            [&[family, nix::libc::IPPROTO_TCP as u8, 0, 0][..], &ESTABLISHED.to_ne_bytes(), &connection.0].concat();
        let (length, flags) = ((Self::HEADER + body.len()) as u32, (nix::libc::NLM_F_REQUEST | flags) as u16);
        let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
        socket::send(self.0.as_raw_fd(), &message, MsgFlags::empty())?;
        Ok(())
    }

    fn established(&self, family: u8) -> Result<Vec<Connection>> {
        self.send(Self::LIST, nix::libc::NLM_F_DUMP, family, &Connection([0; 48]))?;
        let (mut found, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
        loop {
            let received = socket::recv(self.0.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
            let mut rest = &buffer[..received];
            while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
                // Any other kind of message ends the list.
                let entry = rest.get(Self::HEADER + 4..).and_then(<[u8]>::first_chunk);
                let Some(entry) = entry.filter(|_| u16::from_ne_bytes([e, f]) == Self::LIST) else { return Ok(found) };
                found.push(Connection(*entry));
                let length = (u32::from_ne_bytes([a, b, c, d]) as usize).max(Self::HEADER);
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn end_connections(port: u16) -> Result<()> {
    for family in [nix::libc::AF_INET as u8, nix::libc::AF_INET6 as u8] {
        let diagnostics = Diagnostics::open()?;
        for connection in diagnostics.established(family)?.iter().filter(|it| it.is_visit_to(port)) {
            diagnostics.send(Diagnostics::DESTROY, 0, family, connection)?;
        }
    }
    Ok(())
}
