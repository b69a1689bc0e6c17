//! The API servers behind the balancer, and which of them are ready.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use anyhow::{Result, ensure};
use futures::future::join_all;
use http::StatusCode;
use tokio::{
    net::lookup_host,
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use crate::{
    base::within,
    cluster::{Api, Credentials, answered, complaint_in},
    config::Endpoint,
    host::Host,
    node::api_servers::Backends,
    services::support::Trouble,
};

const CHECK: Duration = Duration::from_secs(1);
const LOOKUP: Duration = Duration::from_secs(10);
/// The connections to a server that has been silent for this long are closed, so that clients dial again.
const DEAD: Duration = Duration::from_secs(5);
/// Every API server's certificate has this name.
const SERVER_NAME: &str = "kubernetes";

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Ready,
    Unchecked,
    Unready,
    Silent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Server,
    Fallback,
    /// It only has connections from before.
    Unlisted,
}

pub struct Server {
    rank: Cell<Rank>,
    state: Cell<State>,
    last_heard: Cell<Instant>,
    dead: Notify,
    api: RefCell<Option<Api>>,
}

impl Server {
    pub async fn found_dead(&self) {
        self.dead.notified().await;
    }

    async fn ask(&self, address: SocketAddr, ca: &str) -> Result<()> {
        let known = self.api.borrow().clone();
        let api = match known {
            Some(api) => api,
            None => {
                let (endpoint, anonymous) =
                    (Endpoint::new(address.ip(), address.port()), Credentials::Anonymous { ca: ca.as_bytes() });
                Api::with_server_name(&endpoint, SERVER_NAME, &anonymous).await?
            }
        };
        self.api.replace(Some(api.clone()));
        within(CHECK * 2, api.ready()).await
    }

    async fn check(&self, address: SocketAddr, ca: &str) {
        let state = match self.ask(address, ca).await {
            Ok(()) => State::Ready,
            // Where anonymous requests are off, an answer is all that can be had.
            Err(error) if answered(&error, StatusCode::UNAUTHORIZED) || answered(&error, StatusCode::FORBIDDEN) => {
                State::Ready
            }
            Err(error) if complaint_in(&error).is_some() => State::Unready,
            Err(_) => State::Silent,
        };
        self.state.set(state);
        if state != State::Silent {
            self.last_heard.set(Instant::now());
        }
    }
}

#[derive(Default)]
pub struct Servers {
    all: RefCell<BTreeMap<SocketAddr, Rc<Server>>>,
    backends: RefCell<Backends>,
    /// The last answer for each `HOST:PORT`. It stays while the resolver fails.
    addresses: RefCell<BTreeMap<String, Vec<SocketAddr>>>,
    listed: Notify,
}

impl Servers {
    pub fn at(&self, address: SocketAddr) -> Rc<Server> {
        let new = || Server {
            rank: Rank::Unlisted.into(),
            state: State::Unchecked.into(),
            last_heard: Instant::now().into(),
            dead: Notify::new(),
            api: RefCell::default(),
        };
        self.all.borrow_mut().entry(address).or_insert_with(|| new().into()).clone()
    }

    /// Those of one state and rank take turns. Just after the start it waits for the list.
    pub async fn best_first(&self, turn: usize) -> Vec<SocketAddr> {
        if self.addresses.borrow().is_empty() {
            _ = timeout(CHECK, self.listed.notified()).await;
        }
        let all = self.all.borrow();
        let listed = all.iter().filter(|(_, server)| server.rank.get() != Rank::Unlisted);
        let mut order = Vec::from_iter(listed.map(|(address, it)| ((it.state.get(), it.rank.get()), *address)));
        order.sort();
        for equals in order.chunk_by_mut(|one, other| one.0 == other.0) {
            equals.rotate_left(turn % equals.len());
        }
        order.into_iter().map(|(_, address)| address).collect()
    }

    fn has_ready(&self, is_meant: impl Fn(Rank) -> bool) -> bool {
        self.all.borrow().values().any(|it| it.state.get() == State::Ready && is_meant(it.rank.get()))
    }

    pub async fn keep_checking(&self, host: &Host) -> Infallible {
        let following = async {
            let (mut trouble, mut looked_up) = (Trouble::default(), Instant::now());
            loop {
                let has_changed = self.read_list(host);
                if has_changed.as_ref().is_ok_and(|it| *it) || looked_up.elapsed() > LOOKUP {
                    self.look_up().await;
                    looked_up = Instant::now();
                }
                trouble.report("cannot read the list of API servers", has_changed);
                sleep(CHECK).await;
            }
        };
        let checking = async {
            let mut trouble = Trouble::default();
            loop {
                if !self.addresses.borrow().is_empty() {
                    trouble.report("the balancer has no server", self.check().await);
                }
                _ = timeout(CHECK, self.listed.notified()).await;
            }
        };
        tokio::select! { never = checking => never, never = following => never }
    }

    /// Returns whether it has changed.
    fn read_list(&self, host: &Host) -> Result<bool> {
        let old = self.backends.replace(Backends::load(host)?);
        if old.ca != self.backends.borrow().ca {
            self.all.borrow().values().for_each(|server| drop(server.api.take()));
        }
        Ok(old != *self.backends.borrow())
    }

    /// No connection ever waits for a resolver.
    async fn look_up(&self) {
        let Backends { servers, fallbacks, .. } = self.backends.borrow().clone();
        let resolve = async |name: &String| {
            if let Ok(found) = within(LOOKUP, lookup_host(name.as_str())).await {
                self.addresses.borrow_mut().insert(name.clone(), found.collect());
                self.rank(&servers, &fallbacks);
            }
        };
        join_all(servers.union(&fallbacks).map(resolve)).await;
        self.addresses.borrow_mut().retain(|name, _| servers.contains(name) || fallbacks.contains(name));
    }

    fn rank(&self, servers: &BTreeSet<String>, fallbacks: &BTreeSet<String>) {
        self.all.borrow().values().for_each(|server| server.rank.set(Rank::Unlisted));
        for (names, rank) in [(fallbacks, Rank::Fallback), (servers, Rank::Server)] {
            let addresses = self.addresses.borrow();
            names.iter().filter_map(|name| addresses.get(name)).flatten().for_each(|it| self.at(*it).rank.set(rank));
        }
        let is_in_use = |server: &Rc<Server>| Rc::strong_count(server) > 1;
        self.all.borrow_mut().retain(|_, server| server.rank.get() != Rank::Unlisted || is_in_use(server));
        self.listed.notify_waiters();
    }

    async fn check(&self) -> Result<()> {
        let (needs_fallback, ca) = (!self.has_ready(|rank| rank == Rank::Server), self.backends.borrow().ca.clone());
        let mut due = Vec::new();
        for (address, server) in self.all.borrow().iter() {
            // Thousands of nodes would otherwise ask the endpoint every second.
            if server.rank.get() == Rank::Server || needs_fallback || Rc::strong_count(server) > 1 {
                due.push((*address, server.clone()));
            } else {
                server.state.set(State::Unchecked);
                server.last_heard.set(Instant::now());
            }
        }
        join_all(due.iter().map(|(address, server)| server.check(*address, &ca))).await;
        let names = Vec::from_iter(due.iter().map(|(address, _)| address.to_string()));
        ensure!(self.has_ready(|rank| rank != Rank::Unlisted), "no API server is ready at {}", names.join(", "));
        let dead = due.iter().filter(|(_, it)| it.state.get() == State::Silent && it.last_heard.get().elapsed() > DEAD);
        dead.for_each(|(_, server)| server.dead.notify_waiters());
        Ok(())
    }
}

#[cfg(test)]
impl Servers {
    pub fn know_only(&self, addresses: &[SocketAddr]) {
        self.addresses.replace([(String::new(), addresses.into())].into());
        self.rank(&[String::new()].into(), &BTreeSet::new());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn ready_servers_take_turns_and_a_ready_fallback_beats_every_other_server() {
        let (servers, address) = (Servers::default(), |port| SocketAddr::from(([127, 0, 0, 1], port)));
        servers.know_only(&[1, 2, 3, 4, 5].map(address));
        let states = [State::Silent, State::Unready, State::Ready, State::Ready, State::Ready];
        states.into_iter().zip(1..).for_each(|(state, port)| servers.at(address(port)).state.set(state));
        servers.at(address(3)).rank.set(Rank::Fallback);
        servers.at(address(6)).state.set(State::Ready);
        assert_eq!(servers.best_first(0).await, [4, 5, 3, 2, 1].map(address));
        assert_eq!(servers.best_first(1).await, [5, 4, 3, 2, 1].map(address));
    }
}
