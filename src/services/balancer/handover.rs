//! Passing the balancer's sockets to a new build, which takes the place of this process.

use std::{
    cell::OnceCell,
    fs::File,
    io::{Read, Seek, Write},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    rc::Rc,
};

use anyhow::Result;
use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};

use super::connection::Connection;
use crate::{base::versioned, services::heartbeat};

/// Has the descriptor of a file in memory, with the [`Sockets`].
const VARIABLE: &str = "AGENT_BALANCER_SOCKETS";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Sockets {
    version: u32,
    listener: RawFd,
    /// Each client's, and its server's once it has one.
    connections: Vec<(RawFd, Option<RawFd>)>,
}

fn keep_across_exec(descriptor: BorrowedFd) -> Result<RawFd> {
    fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
    Ok(descriptor.as_raw_fd())
}

/// It returns only if it fails.
pub fn to_new_build(listener: &TcpListener, connections: &[Rc<Connection>]) -> Result<()> {
    let keep = |it: &Rc<Connection>| {
        let server = it.server.get().map(|server| keep_across_exec(server.as_fd())).transpose()?;
        Ok((keep_across_exec(it.client.as_fd())?, server))
    };
    let connections = connections.iter().map(keep).collect::<Result<_>>()?;
    let sockets = Sockets { version: FORMAT, listener: keep_across_exec(listener.as_fd())?, connections };
    let mut file = File::from(memfd_create("sockets", MFdFlags::empty())?);
    file.write_all(&serde_json::to_vec(&sockets)?)?;
    file.rewind()?;
    Err(heartbeat::start_new_build(&[(VARIABLE, file.as_raw_fd().to_string())]))
}

#[derive(Default)]
pub struct Inherited {
    pub listener: Option<TcpListener>,
    pub connections: Vec<Connection>,
}

impl Inherited {
    /// Only once in a process.
    pub fn take() -> Result<Self> {
        let Ok(number) = std::env::var(VARIABLE) else { return Ok(Self::default()) };
        // SAFETY: the last build has left each of these open for this process, and has named it once.
        let own = |descriptor: RawFd| unsafe { OwnedFd::from_raw_fd(descriptor) };
        let mut json = Vec::new();
        File::from(own(number.parse()?)).read_to_end(&mut json)?;
        let sockets: Sockets = versioned::read("the list of the balancer's sockets", &json, FORMAT)?;
        let stream = |descriptor| TcpStream::from_std(own(descriptor).into());
        let connection = |(client, server): (RawFd, Option<RawFd>)| {
            let server = server.map(stream).transpose()?.map_or_else(OnceCell::new, OnceCell::from);
            Ok(Connection { client: stream(client)?, server })
        };
        Ok(Self {
            listener: Some(TcpListener::from_std(own(sockets.listener).into())?),
            connections: sockets.connections.into_iter().map(connection).collect::<Result<_>>()?,
        })
    }
}
