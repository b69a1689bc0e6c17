//! The virtual IP. A record in etcd names its holder, and any ready host takes it over when it stops answering.
//!
//! An etcd lease would be too slow: each new leader renews all leases, and the holder may have been the leader. So the
//! holder only reads the record, and each read extends the lifetime that the address has in the kernel.

use std::{
    cell::Cell,
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    time::{Instant, sleep, timeout},
};

use super::support::{Trouble, keys_change};
use crate::{
    base::{clock, events, within},
    cluster::{Api, Credentials, complaint_in},
    config::Endpoint,
    etcd::{Store, records::Record},
    fleet::Session,
    host::{
        links::{Link, Netlink},
        network,
    },
    node::Agent,
};

const TICK: Duration = Duration::from_millis(150);
const REQUEST: Duration = Duration::from_millis(700);
/// Longer than an election in etcd. The kernel may take one second more.
const LIFETIME_SECONDS: u32 = 4;
/// For how long the address must not have answered.
const SILENCE: Duration = Duration::from_secs(2);
/// A new holder announces itself for this long, since one packet can be lost.
const ANNOUNCING: Duration = Duration::from_secs(5);
/// After that it announces itself this often: a host of an old cluster may have drawn the neighbours to itself.
const REMINDER: Duration = Duration::from_secs(3);
/// For the answers to a stopping server's last requests.
const LAST_ANSWERS: Duration = Duration::from_millis(200);
/// For another host to take the address, before this host's API server needs its port again.
const TAKE_OVER: Duration = Duration::from_millis(800);
/// The credentials are read again this often.
const ROUND: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Holder {
    node: String,
    /// It asks another host to take over, and keeps the address until one has.
    is_leaving: bool,
    /// Makes each record differ from earlier ones.
    since: Timestamp,
}

impl Record for Holder {
    const KIND: &str = "virtual-ip";
}

#[derive(Debug, PartialEq)]
enum Move {
    Hold,
    Claim,
    Offer,
    StandBy,
}

fn next_move(holder: Option<&Holder>, node: &str, is_ready: bool, is_silent: bool) -> Move {
    match holder {
        Some(holder) if holder.node == node && holder.is_leaving != is_ready => Move::Hold,
        Some(holder) if holder.node == node && !is_ready => Move::Offer,
        _ if is_ready && holder.is_none_or(|holder| holder.is_leaving || is_silent) => Move::Claim,
        _ => Move::StandBy,
    }
}

struct Candidate {
    address: IpAddr,
    node: String,
    link: Link,
    netlink: Netlink,
    /// This host's own member: one that is cut off must lose the address.
    store: Store,
    held_since: Cell<Option<Instant>>,
    announced: Cell<Option<Instant>>,
}

impl Candidate {
    fn new(session: &Session, address: IpAddr) -> Result<Self> {
        Ok(Self {
            address,
            node: session.settings.node.name.clone(),
            link: Link::toward(address, session.settings.node.address)?,
            netlink: Netlink::open()?,
            store: session.etcd()?.store_at(session.settings.etcd_client_url()),
            held_since: Cell::default(),
            announced: Cell::default(),
        })
    }

    async fn step(&self, is_ready: bool, is_silent: bool) -> Result<Move> {
        let name = self.address.to_string();
        let holder: Option<Holder> = within(REQUEST, self.store.get(&name)).await?;
        let mut next = next_move(holder.as_ref(), &self.node, is_ready, is_silent);
        if matches!(next, Move::Claim | Move::Offer) {
            let own = Holder { node: self.node.clone(), is_leaving: next == Move::Offer, since: clock::now() };
            let has_won = within(REQUEST, self.store.replace(&name, holder.as_ref(), &own)).await?;
            next = if has_won { Move::Hold } else { Move::StandBy };
        }
        if next == Move::Hold {
            if !network::is_own_address(self.address) {
                events::note(format!("this host holds the virtual IP {name}"));
                self.held_since.set(Some(Instant::now()));
            }
            self.netlink.hold(&self.link, self.address, LIFETIME_SECONDS).await?;
            let is_new = self.held_since.get().is_some_and(|since| since.elapsed() < ANNOUNCING);
            if is_new || self.announced.get().is_none_or(|last| last.elapsed() >= REMINDER) {
                self.announced.set(Some(Instant::now()));
                self.link.announce(self.address)?;
            }
        } else if network::is_own_address(self.address) {
            self.netlink.release(&self.link, self.address).await?;
            events::note(format!("another host holds the virtual IP {name} now"));
        }
        Ok(next)
    }
}

/// Notes when a server last served, and whether it has refused since. A slow answer counts for neither. One that only
/// drains counts as serving for that long: moving the address would break its connections.
async fn watch(
    api: &Api,
    pause: Duration,
    drain: Duration,
    last: &Cell<(Instant, bool)>,
    on_drain: impl AsyncFn(),
) -> Infallible {
    let mut was_ready = Instant::now();
    loop {
        match timeout(SILENCE / 2, api.ready()).await {
            Ok(Ok(())) => {
                was_ready = Instant::now();
                last.set((was_ready, true));
            }
            Ok(Err(error)) if only_drains(&error) && was_ready.elapsed() < drain + SILENCE => {
                last.set((Instant::now(), last.get().1));
                on_drain().await;
            }
            Ok(Err(_)) => last.set((last.get().0, false)),
            Err(_) => {}
        }
        sleep(pause).await;
    }
}

fn only_drains(error: &anyhow::Error) -> bool {
    complaint_in(error).is_some_and(|it| it.starts_with("[-]shutdown ") && it.matches("[-]").count() == 1)
}

/// Fails while the API server listens. Afterwards new connections get no answer instead of a refusal, so that their
/// next SYN reaches the next holder.
async fn take_port(server: SocketAddr) -> std::io::Result<(TcpListener, TcpStream)> {
    let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(server)?;
    // One connection fills this queue.
    let listener = socket.listen(0)?;
    Ok((listener, timeout(TICK, TcpStream::connect(server)).await??))
}

/// A stopping server tells its clients to reconnect as it closes its port. The address moves just after that.
async fn follow_drain(server: SocketAddr, drain: Duration, own: &Cell<(Instant, bool)>) {
    let (began, mut port) = (Instant::now(), None);
    while port.is_none() && network::is_own_address(server.ip()) && began.elapsed() < drain + SILENCE {
        own.set((Instant::now(), true));
        sleep(Duration::from_millis(1)).await;
        port = take_port(server).await.ok();
    }
    if port.is_some() {
        sleep(LAST_ANSWERS).await;
    }
    own.set((Instant::now(), false));
    sleep(TAKE_OVER).await;
}

pub async fn serve(agent: &Agent, address: IpAddr) -> Infallible {
    let (own, shared) = (Cell::new((Instant::now(), true)), Cell::new((Instant::now(), true)));
    let (mut trouble, mut is_known) = (Trouble::default(), false);
    loop {
        let round = async {
            let session = Session::on_control_plane(agent, "serve")?;
            let (candidate, own_api) = (Candidate::new(&session, address)?, session.api().await?);
            let identity = Credentials::Certificate(session.api_identity()?);
            let shared_api = Api::new(&Endpoint::new(address, session.settings.api_server.port), &identity).await?;
            if !std::mem::replace(&mut is_known, true) {
                own.set((Instant::now(), within(SILENCE, own_api.ready()).await.is_ok()));
            }
            let (api_server, is_draining) = (&session.settings.api_server, Cell::new(false));
            let on_drain = async || {
                is_draining.set(true);
                follow_drain((address, api_server.port).into(), api_server.drain, &own).await;
                is_draining.set(false);
            };
            let deciding = async {
                let began = Instant::now();
                let is_announcing = || candidate.held_since.get().is_some_and(|it| it.elapsed() < ANNOUNCING);
                while began.elapsed() < ROUND || is_announcing() || is_draining.get() {
                    let is_ready = own.get().1 && own.get().0.elapsed() < SILENCE * 2;
                    match candidate.step(is_ready, shared.get().0.elapsed() > SILENCE).await {
                        // Whoever takes over from this host gets its own time to answer.
                        Ok(Move::Hold) => shared.set((Instant::now(), true)),
                        Ok(_) => trouble.clear(),
                        Err(error) => trouble.say("the virtual IP is not looked after", &error),
                    }
                    sleep(TICK).await;
                }
            };
            tokio::select! {
                () = deciding => anyhow::Ok(()),
                () = keys_change(agent) => Ok(()),
                never = watch(&own_api, TICK * 2, api_server.drain, &own, on_drain) => match never {},
                never = watch(&shared_api, TICK * 3, api_server.drain, &shared, async || ()) => match never {},
            }
        };
        if let Err(error) = Box::pin(round).await {
            trouble.say("this host cannot hold the virtual IP", &error);
            sleep(SILENCE).await;
        }
    }
}

/// When the service ends, as before a reboot.
pub async fn hand_over(session: &Session, address: IpAddr) -> Result<()> {
    let (candidate, began) = (Candidate::new(session, address)?, Instant::now());
    while began.elapsed() < SILENCE / 2 && candidate.step(false, false).await? == Move::Hold {
        sleep(TICK / 3).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_port_is_taken_only_after_its_server_and_then_refuses_nobody() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = listener.local_addr().unwrap();
        assert!(take_port(server).await.is_err());
        drop(listener);
        let _port = take_port(server).await.unwrap();
        assert!(timeout(TICK, TcpStream::connect(server)).await.is_err());
    }

    #[test]
    fn only_a_ready_host_claims_and_only_an_address_that_is_free_offered_or_silent() {
        use Move::*;
        // For a host that is ready, ready and hears silence, and not ready.
        for (holder, expected) in [
            (None, [Claim, Claim, StandBy]),
            (Some(("cp1", false)), [Hold, Hold, Offer]),
            (Some(("cp1", true)), [Claim, Claim, Hold]),
            (Some(("cp2", false)), [StandBy, Claim, StandBy]),
            (Some(("cp2", true)), [Claim, Claim, StandBy]),
        ] {
            let holder =
                holder.map(|(node, is_leaving)| Holder { node: node.into(), is_leaving, since: Timestamp::MIN });
            let moves =
                [(true, false), (true, true), (false, true)].map(|it| next_move(holder.as_ref(), "cp1", it.0, it.1));
            assert_eq!(moves, expected, "{holder:?}");
        }
    }
}
