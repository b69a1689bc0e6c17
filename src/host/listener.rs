//! Serving a TCP port with a limit that idle or slow clients cannot use up.
//!
//! A new connection is always accepted. At the limit, the ones that have done the least are closed to make room.

use std::{
    cell::{Cell, RefCell},
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Notify,
};

pub fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// One connection's place.
pub struct Slot {
    source: Option<IpAddr>,
    progress: Cell<u64>,
    evicted: Notify,
}

impl Slot {
    /// By any measure that a real client soon has more of than an idle one.
    pub fn add_progress(&self, amount: u64) {
        self.progress.set(self.progress.get().saturating_add(amount));
    }
}

/// In the order of their arrival.
type Slots = BTreeMap<u64, Rc<Slot>>;

/// The newest quarter has not had its chance yet. Of the others, those of the busiest source go first.
fn least_useful(slots: &Slots) -> Vec<u64> {
    let mut counts = HashMap::<_, usize>::new();
    slots.values().for_each(|slot| *counts.entry(slot.source).or_default() += 1);
    let mut older = Vec::from_iter(slots.iter().take(slots.len() - slots.len() / 4));
    older.sort_by_cached_key(|(_, slot)| (Reverse(counts[&slot.source]), slot.progress.get()));
    older.into_iter().take(slots.len().div_ceil(16)).map(|(id, _)| *id).collect()
}

pub struct Connections {
    limit: usize,
    slots: RefCell<Slots>,
    arrivals: Cell<u64>,
}

impl Connections {
    pub fn at_most(limit: usize) -> Self {
        Self { limit, slots: RefCell::default(), arrivals: Cell::default() }
    }

    /// Gives each connection to `converse`, and first those in `open`, which an earlier process has accepted.
    pub async fn serve<C: From<TcpStream> + AsRef<TcpStream>>(
        &self,
        listener: &TcpListener,
        open: Vec<C>,
        converse: impl AsyncFn(C, &Slot),
    ) -> Infallible {
        let mut running = FuturesUnordered::from_iter(open.into_iter().map(|it| self.admit(it, &converse)));
        loop {
            tokio::select! {
                // Evicted connections must close before more are accepted.
                biased;
                Some(()) = running.next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((client, _)) => running.push(self.admit(client.into(), &converse)),
                    Err(_) => {
                        self.make_room();
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                },
            }
        }
    }

    fn admit<C: AsRef<TcpStream>>(&self, client: C, converse: &impl AsyncFn(C, &Slot)) -> impl Future<Output = ()> {
        if self.slots.borrow().len() >= self.limit {
            self.make_room();
        }
        let source = client.as_ref().peer_addr().ok().map(|address| address.ip());
        let slot = Rc::new(Slot { source, progress: Cell::default(), evicted: Notify::new() });
        let id = self.arrivals.replace(self.arrivals.get() + 1);
        self.slots.borrow_mut().insert(id, slot.clone());
        async move {
            tokio::select! {
                biased;
                () = slot.evicted.notified() => {}
                () = converse(client, &slot) => {}
            }
            self.slots.borrow_mut().remove(&id);
        }
    }

    fn make_room(&self) {
        let mut slots = self.slots.borrow_mut();
        for id in least_useful(&slots) {
            slots.remove(&id).inspect(|slot| slot.evicted.notify_one());
        }
    }
}

/// A connection with nothing else to it.
pub struct Client(pub TcpStream);

impl From<TcpStream> for Client {
    fn from(socket: TcpStream) -> Self {
        Self(socket)
    }
}

impl AsRef<TcpStream> for Client {
    fn as_ref(&self) -> &TcpStream {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    async fn echo(Client(mut socket): Client, slot: &Slot) {
        while let Ok(byte) = socket.read_u8().await {
            slot.add_progress(1);
            _ = socket.write_u8(byte).await;
        }
    }

    async fn exchange(socket: &mut TcpStream, count: u8) {
        for byte in 0..count {
            socket.write_u8(byte).await.unwrap();
            assert_eq!(socket.read_u8().await.unwrap(), byte);
        }
    }

    #[tokio::test]
    async fn idle_and_slow_clients_displace_neither_an_old_client_nor_a_new_one() {
        let (listener, connections) = (listen(([127, 0, 0, 1], 0).into()).unwrap(), Connections::at_most(16));
        let connect = async || TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let clients = async {
            let (mut old, mut flood) = (connect().await, Vec::new());
            exchange(&mut old, 5).await;
            for number in 0..200 {
                let mut socket = connect().await;
                exchange(&mut socket, number % 2).await;
                flood.push(socket);
            }
            exchange(&mut connect().await, 1).await;
            exchange(&mut old, 1).await;
            assert!(flood[0].read_u8().await.is_err());
            assert!(connections.slots.borrow().len() <= 16);
        };
        tokio::select! { () = clients => {}, never = connections.serve(&listener, Vec::new(), echo) => match never {} }
    }

    #[test]
    fn a_flood_from_one_address_evicts_only_its_own() {
        let slot = |source: u8, progress: u64| {
            Rc::new(Slot { source: Some([10, 0, 0, source].into()), progress: progress.into(), evicted: Notify::new() })
        };
        let slots = Slots::from_iter((0..32).map(|id| (id, if id < 4 { slot(1, 0) } else { slot(2, 100 - id) })));
        assert_eq!(least_useful(&slots), [23, 22]);
    }
}
