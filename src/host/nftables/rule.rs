//! A rule, and the expressions that the kernel runs for it.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

use super::wire::Attributes;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Ipv4 = 2,
    Ipv6 = 10,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::Ipv4, Self::Ipv6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    pub(super) fn address_bytes(self) -> u32 {
        if self == Self::Ipv4 { 4 } else { 16 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Source,
    Destination,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Match {
    /// For a chain that sees both families.
    Family(Family),
    In(End, IpNet),
    NotIn(End, IpNet),
    /// By its place among the table's sets.
    InSet(End, usize),
    Protocol(u8),
    Port(RangeInclusive<u16>),
    /// It belongs to a connection that has been let through.
    Established,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Accept,
    Drop,
    Masquerade,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule(pub Vec<Match>, pub Verdict);

const VERDICT_REGISTER: u32 = 0;
const REGISTER: u32 = 1;

enum Comparison {
    Equal = 0,
    NotEqual = 1,
    AtMost = 3,
    AtLeast = 5,
}

pub(super) fn set_name(index: usize) -> String {
    format!("addresses-{index}")
}

pub(super) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub(super) fn value(bytes: &[u8]) -> Attributes {
    Attributes::default().bytes(1, bytes)
}

fn expression(name: &str, data: Attributes) -> Attributes {
    Attributes::default().text(1, name).nested(2, data)
}

/// Each expression that loads or tests names its register first.
fn on_register() -> Attributes {
    Attributes::default().number(1, REGISTER)
}

fn load_address(family: Family, end: End) -> Attributes {
    const NETWORK_HEADER: u32 = 1;
    let (source, length) = (if family == Family::Ipv4 { 12 } else { 8 }, family.address_bytes());
    let offset = if end == End::Source { source } else { source + length };
    expression("payload", on_register().number(2, NETWORK_HEADER).number(3, offset).number(4, length))
}

fn load_port() -> Attributes {
    const TRANSPORT_HEADER: u32 = 2;
    expression("payload", on_register().number(2, TRANSPORT_HEADER).number(3, 2).number(4, 2))
}

fn compare(comparison: Comparison, bytes: &[u8]) -> Attributes {
    expression("cmp", on_register().number(2, comparison as u32).nested(3, value(bytes)))
}

fn mask(bytes: &[u8]) -> Attributes {
    let sized = on_register().number(2, REGISTER).number(3, bytes.len() as u32);
    expression("bitwise", sized.nested(4, value(bytes)).nested(5, value(&vec![0; bytes.len()])))
}

fn subnet(end: End, comparison: Comparison, subnet: &IpNet) -> Vec<Attributes> {
    let load = load_address(Family::of(subnet.addr()), end);
    vec![load, mask(&octets(subnet.netmask())), compare(comparison, &octets(subnet.network()))]
}

impl Match {
    fn expressions(&self, family: Family) -> Vec<Attributes> {
        const META_FAMILY: u32 = 15;
        const META_PROTOCOL: u32 = 16;
        const CONNECTION_STATE: u32 = 0;
        const ESTABLISHED_OR_RELATED: u32 = 2 | 4;
        let meta =
            |key, byte| vec![expression("meta", on_register().number(2, key)), compare(Comparison::Equal, &[byte])];
        match self {
            Self::Family(family) => meta(META_FAMILY, *family as u8),
            Self::Protocol(protocol) => meta(META_PROTOCOL, *protocol),
            Self::In(end, net) => subnet(*end, Comparison::Equal, net),
            Self::NotIn(end, net) => subnet(*end, Comparison::NotEqual, net),
            Self::InSet(end, index) => {
                let lookup = Attributes::default().text(1, &set_name(*index)).number(2, REGISTER);
                vec![load_address(family, *end), expression("lookup", lookup)]
            }
            Self::Port(ports) => vec![
                load_port(),
                compare(Comparison::AtLeast, &ports.start().to_be_bytes()),
                compare(Comparison::AtMost, &ports.end().to_be_bytes()),
            ],
            Self::Established => vec![
                expression("ct", on_register().number(2, CONNECTION_STATE)),
                mask(&ESTABLISHED_OR_RELATED.to_ne_bytes()),
                compare(Comparison::NotEqual, &[0; 4]),
            ],
        }
    }
}

impl Rule {
    pub(super) fn expressions(&self, family: Family) -> Vec<Attributes> {
        let decide = |code| {
            let verdict = Attributes::default().nested(2, Attributes::default().number(1, code));
            expression("immediate", Attributes::default().number(1, VERDICT_REGISTER).nested(2, verdict))
        };
        let verdict = match self.1 {
            Verdict::Drop => decide(0),
            Verdict::Accept => decide(1),
            Verdict::Masquerade => expression("masq", Attributes::default()),
        };
        self.0.iter().flat_map(|it| it.expressions(family)).chain([verdict]).collect()
    }
}
