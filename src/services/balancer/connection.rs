//! One client's connection through the balancer.
//!
//! Bytes stay in the kernel until the other side has taken them. So a connection is nothing but its two sockets: it
//! costs no buffer, and a new build can take it over at any moment.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::HashMap,
    io::{self, ErrorKind},
    net::{Shutdown, SocketAddr},
    os::fd::{AsRawFd, RawFd},
    pin::pin,
    rc::{Rc, Weak},
    time::Duration,
};

use nix::sys::socket::{self, MsgFlags};
use socket2::SockRef;
use tokio::{io::Interest, net::TcpStream, time::timeout};

use super::servers::Servers;
use crate::host::listener::Slot;

const BUFFER: usize = 256 << 10;
/// For a client's first byte.
const GREETING: Duration = Duration::from_secs(60);
const DIAL: Duration = Duration::from_secs(1);
/// For a client to close after its server has.
const LINGER: Duration = Duration::from_secs(10);

pub struct Connection {
    pub client: TcpStream,
    pub server: OnceCell<TcpStream>,
}

impl From<TcpStream> for Connection {
    fn from(client: TcpStream) -> Self {
        Self { client, server: OnceCell::new() }
    }
}

impl AsRef<TcpStream> for Connection {
    fn as_ref(&self) -> &TcpStream {
        &self.client
    }
}

pub struct Relay {
    pub servers: Servers,
    buffer: RefCell<Vec<u8>>,
    /// By the client's descriptor. Those are used again, which bounds the entries of ended connections.
    connections: RefCell<HashMap<RawFd, Weak<Connection>>>,
    turn: Cell<usize>,
}

impl Default for Relay {
    fn default() -> Self {
        Self {
            servers: Servers::default(),
            buffer: vec![0; BUFFER].into(),
            connections: RefCell::default(),
            // Hosts start at different servers.
            turn: usize::from(crate::pki::random(1)[0]).into(),
        }
    }
}

/// What one try to move bytes has found.
enum Flow {
    /// There may be more.
    Busy,
    Drained,
    /// The receiver takes no more for now.
    Blocked,
    Ended,
}

impl Relay {
    pub fn connections(&self) -> Vec<Rc<Connection>> {
        self.connections.borrow().values().filter_map(Weak::upgrade).collect()
    }

    pub async fn carry(&self, connection: Connection, slot: &Slot) -> io::Result<()> {
        let connection = Rc::new(connection);
        let client = &connection.client;
        self.connections.borrow_mut().insert(client.as_raw_fd(), Rc::downgrade(&connection));
        let server = match connection.server.get() {
            Some(server) => server,
            None => {
                let Some(server) = Box::pin(self.connect(client)).await? else { return Ok(()) };
                connection.server.get_or_init(|| server)
            }
        };
        let health = self.servers.at(server.peer_addr()?);
        let (mut requests, mut answers) =
            (pin!(self.pump(client, server, slot)), pin!(self.pump(server, client, slot)));
        let both = async {
            tokio::select! {
                biased;
                ended = &mut requests => { ended?; answers.await }
                ended = &mut answers => { ended?; Box::pin(timeout(LINGER, requests)).await? }
            }
        };
        tokio::select! {
            biased;
            ended = both => ended,
            () = health.found_dead() => Ok(()),
        }
    }

    /// A client that says nothing never reaches an API server.
    async fn connect(&self, client: &TcpStream) -> io::Result<Option<TcpStream>> {
        if timeout(GREETING, client.peek(&mut [0])).await?? == 0 {
            return Ok(None);
        }
        let turn = self.turn.replace(self.turn.get().wrapping_add(1));
        for address in self.servers.best_first(turn).await {
            if let Some(server) = dial(address).await {
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                return Ok(Some(server));
            }
        }
        Ok(None)
    }

    /// Until `from` has ended, which it passes on.
    async fn pump(&self, from: &TcpStream, to: &TcpStream, slot: &Slot) -> io::Result<()> {
        loop {
            from.readable().await?;
            let mut flow = Flow::Drained;
            // "Would block" makes the runtime wait for more, which saves a read that finds nothing.
            let moved = from.try_io(Interest::READABLE, || {
                flow = self.move_bytes(from, to, slot)?;
                if matches!(flow, Flow::Drained) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
            });
            match (moved, flow) {
                (Err(error), _) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                (_, Flow::Drained) => {}
                (_, Flow::Busy) => tokio::task::yield_now().await,
                (_, Flow::Blocked) => to.writable().await?,
                // It fails if the other side has gone too.
                (_, Flow::Ended) => return SockRef::from(to).shutdown(Shutdown::Write).or(Ok(())),
            }
        }
    }

    fn move_bytes(&self, from: &TcpStream, to: &TcpStream, slot: &Slot) -> io::Result<Flow> {
        let mut buffer = self.buffer.borrow_mut();
        let seen = socket::recv(from.as_raw_fd(), &mut buffer, MsgFlags::MSG_PEEK)?;
        if seen == 0 {
            return Ok(Flow::Ended);
        }
        let sent = match to.try_write(&buffer[..seen]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Flow::Blocked),
            sent => sent?,
        };
        // This discards them without a copy.
        socket::recv(from.as_raw_fd(), &mut buffer[..sent], MsgFlags::MSG_TRUNC)?;
        slot.add_progress(sent as u64);
        Ok(if sent == seen && seen < BUFFER { Flow::Drained } else { Flow::Busy })
    }
}

async fn dial(address: SocketAddr) -> Option<TcpStream> {
    timeout(DIAL, TcpStream::connect(address)).await.ok()?.ok()
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::host::listener::{Connections, listen};

    #[tokio::test]
    async fn every_byte_arrives_in_order_past_a_dead_server_and_a_slow_reader() {
        let [front, back, dead] = [(); 3].map(|()| listen(([127, 0, 0, 1], 0).into()).unwrap());
        let relay = Relay::default();
        relay.servers.know_only(&[dead.local_addr().unwrap(), back.local_addr().unwrap()]);
        drop(dead);
        let sent = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(12 << 20));
        let server = async {
            let (mut socket, mut received) = (back.accept().await.unwrap().0, Vec::new());
            tokio::time::sleep(Duration::from_millis(100)).await;
            socket.read_to_end(&mut received).await.unwrap();
            socket.write_all(&received).await.unwrap();
        };
        let client = async {
            let (mut socket, mut received) =
                (TcpStream::connect(front.local_addr().unwrap()).await.unwrap(), Vec::new());
            socket.write_all(&sent).await.unwrap();
            socket.shutdown().await.unwrap();
            socket.read_to_end(&mut received).await.unwrap();
            assert!(received == sent);
        };
        let (limit, carry) = (Connections::at_most(4), async |it, slot: &Slot| relay.carry(it, slot).await.unwrap());
        tokio::select! {
            _ = async { tokio::join!(server, client) } => {}
            never = limit.serve(&front, Vec::new(), carry) => match never {},
        }
    }
}
