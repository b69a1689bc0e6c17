//! The netlink messages of nf_tables. The numbers are those of the kernel's `linux/netfilter/nf_tables.h`.

use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, sockopt},
};

const SUBSYSTEM: u16 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NESTED: u16 = 0x8000;
/// Netlink's own header, and then netfilter's.
const HEADER: usize = 16;
const HEADERS: usize = HEADER + 4;

#[derive(Clone, Copy)]
pub enum Verb {
    NewTable = 0,
    DeleteTable = 2,
    NewChain = 3,
    GetChain = 4,
    NewRule = 6,
    GetRule = 7,
    DeleteRule = 8,
    NewSet = 9,
    NewElements = 12,
    GetGeneration = 16,
}

/// A list of attributes, each with its number.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, number: u16, value: &[u8]) -> Self {
        self.0.extend([(value.len() as u16 + 4).to_ne_bytes(), number.to_ne_bytes()].as_flattened());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, number: u16, value: u32) -> Self {
        self.bytes(number, &value.to_be_bytes())
    }

    pub fn text(self, number: u16, value: &str) -> Self {
        self.bytes(number, &[value.as_bytes(), &[0]].concat())
    }

    /// At most 64 KiB.
    pub fn nested(self, number: u16, inner: Self) -> Self {
        self.bytes(number | NESTED, &inner.0)
    }

    pub fn list(self, number: u16, items: impl IntoIterator<Item = Self>) -> Self {
        self.nested(number, items.into_iter().fold(Self::default(), |list, item| list.nested(1, item)))
    }

    fn all(&self) -> impl Iterator<Item = (u16, &[u8])> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let &[a, b, c, d] = rest.first_chunk()?;
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([c, d]) & !NESTED, value))
        })
    }

    pub fn get(&self, number: u16) -> Option<&[u8]> {
        self.all().find(|(own, _)| *own == number).map(|(_, value)| value)
    }

    pub fn get_number(&self, number: u16) -> Option<u32> {
        Some(u32::from_be_bytes(*self.get(number)?.first_chunk()?))
    }

    pub fn get_text(&self, number: u16) -> String {
        String::from_utf8_lossy(self.get(number).unwrap_or_default()).trim_end_matches('\0').into()
    }

    pub fn get_nested(&self, number: u16) -> Self {
        Self(self.get(number).unwrap_or_default().into())
    }

    pub fn items(&self) -> Vec<Self> {
        self.all().map(|(_, value)| Self(value.into())).collect()
    }
}

fn message(kind: u16, flags: i32, family: u8, resource: u16, Attributes(body): &Attributes) -> Vec<u8> {
    let (length, flags) = ((HEADERS + body.len()) as u32, (libc::NLM_F_REQUEST | flags) as u16);
    let own = [&[family, 0][..], &resource.to_be_bytes()].concat();
    [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &own, body].concat()
}

fn request(verb: Verb, flags: i32, family: u8, attributes: &Attributes) -> Vec<u8> {
    message(SUBSYSTEM << 8 | verb as u16, flags, family, 0, attributes)
}

/// Changes that take effect all together or not at all.
#[derive(Default)]
pub struct Batch(Vec<u8>);

impl Batch {
    pub fn add(&mut self, verb: Verb, flags: i32, family: u8, attributes: &Attributes) {
        self.0.extend(request(verb, flags, family, attributes));
    }

    pub fn commit(self) -> Result<()> {
        let mark = |kind| message(kind, 0, 0, SUBSYSTEM, &Attributes::default());
        if self.0.is_empty() {
            Ok(())
        } else {
            exchange(&[mark(BATCH_BEGIN), self.0, mark(BATCH_END)].concat()).map(drop)
        }
    }
}

/// Each answer with its family. Family 0 asks for all.
pub fn list(verb: Verb, family: u8, filter: &Attributes) -> Result<Vec<(u8, Attributes)>> {
    exchange(&request(verb, libc::NLM_F_DUMP, family, filter))
}

/// It changes with every change to any table.
pub fn generation() -> Result<u32> {
    let answers = exchange(&request(Verb::GetGeneration, 0, 0, &Attributes::default()))?;
    answers.first().and_then(|(_, it)| it.get_number(1)).context("the kernel has not answered")
}

fn open() -> Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    socket::socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkNetFilter)
        .context("this kernel has no nf_tables")
}

/// The kernel answers within the call that sends, and adds to a long list within each call that receives.
fn exchange(request: &[u8]) -> Result<Vec<(u8, Attributes)>> {
    let socket = open()?;
    // Only a batch that is larger than the usual buffer needs this to work.
    _ = socket::setsockopt(&socket, sockopt::SndBufForce, &(request.len() + 4096));
    socket::send(socket.as_raw_fd(), request, MsgFlags::empty())?;
    let (mut answers, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        let mut rest = match socket::recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()) {
            Err(Errno::EAGAIN) => return Ok(answers),
            received => &buffer[..received?],
        };
        while let Some(head) = rest.first_chunk::<HEADERS>() {
            let length = (u32::from_ne_bytes([head[0], head[1], head[2], head[3]]) as usize).clamp(HEADERS, rest.len());
            let code = i32::from_ne_bytes([head[16], head[17], head[18], head[19]]);
            match i32::from(u16::from_ne_bytes([head[4], head[5]])) {
                libc::NLMSG_ERROR if code != 0 => return Err(Errno::from_raw(-code)).context("nf_tables has refused"),
                libc::NLMSG_ERROR | libc::NLMSG_DONE => {}
                _ => answers.push((head[HEADER], Attributes(rest[HEADERS..length].into()))),
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}
