//! This host's part in holding one address.

use std::{cell::Cell, convert::Infallible, net::IpAddr, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::holder::{Entry, Holder, Register};
use crate::{
    base::{clock, events, within},
    fleet::Session,
    host::{
        links::{self, Link, Netlink},
        neighbours::Mac,
    },
};

const REQUEST: Duration = Duration::from_millis(700);
/// Longer than an election in etcd. The kernel may take one second more.
const LIFETIME_SECONDS: u32 = 4;
/// A new holder announces itself for this long, since one packet can be lost.
const ANNOUNCING: Duration = Duration::from_secs(5);
/// After that it announces itself this often: a host of an old cluster may have drawn the neighbours to itself.
const REMINDER: Duration = Duration::from_secs(3);
/// A holder by role tries this often whether etcd takes a record again.
const RECORD_AGAIN: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub enum Move {
    Hold,
    Claim,
    Offer,
    StandBy,
}

#[derive(Clone, Copy, Default)]
pub struct Sight {
    /// This host's own API server is.
    pub is_ready: bool,
    /// Nothing has served at the address for a while.
    pub is_silent: bool,
    /// Nor for much longer than a holder takes to notice that its own server has failed.
    pub is_long_silent: bool,
    /// An API server of this cluster has just served at the address.
    pub is_served: bool,
}

fn next_move(holder: Option<&Holder>, node: &str, is_ready: bool, is_silent: bool) -> Move {
    match holder {
        Some(holder) if holder.node == node && holder.is_leaving != is_ready => Move::Hold,
        Some(holder) if holder.node == node && !is_ready => Move::Offer,
        _ if is_ready && holder.is_none_or(|holder| holder.is_leaving || is_silent) => Move::Claim,
        _ => Move::StandBy,
    }
}

pub struct Candidate {
    address: IpAddr,
    node: String,
    link: Link,
    netlink: Netlink,
    /// Through this host's own member: one that is cut off must lose the address.
    pub register: Register,
    held_since: Cell<Option<Instant>>,
    announced: Cell<Option<Instant>>,
    tried_record: Cell<Instant>,
    /// Another machine that has answered for the address while it was this host's to hold.
    rival: Cell<Option<Mac>>,
}

impl Candidate {
    pub fn new(session: &Session, address: IpAddr) -> Result<Self> {
        Ok(Self {
            address,
            node: session.settings.node.name.clone(),
            link: Link::toward(address, session.settings.node.address)?,
            netlink: Netlink::open()?,
            register: Register::new(session.etcd()?.store_at(session.settings.etcd_client_url()), address),
            held_since: Cell::default(),
            announced: Cell::default(),
            tried_record: Instant::now().into(),
            rival: Cell::default(),
        })
    }

    pub fn is_announcing(&self) -> bool {
        self.held_since.get().is_some_and(|since| since.elapsed() < ANNOUNCING)
    }

    pub fn rival(&self) -> Option<Mac> {
        self.rival.get()
    }

    fn own_record(&self, is_leaving: bool) -> Holder {
        Holder { node: self.node.clone(), is_leaving, since: clock::now() }
    }

    pub async fn step(&self, sight: Sight) -> Result<Move> {
        let entry = within(REQUEST, self.register.read()).await?;
        let holder = entry.as_ref().map(Entry::holder);
        // Taking over is no cure for a silence that another machine causes.
        let mut next =
            next_move(holder.as_ref(), &self.node, sight.is_ready, sight.is_silent && self.rival().is_none());
        let (is_offered, is_kept) =
            holder.map_or((false, false), |it| (it.is_leaving, !it.is_leaving && it.node != self.node));
        // A holder that has offered the address still answers for it, until it sees the new record.
        let mut is_free = next == Move::Claim && is_offered && sight.is_served;
        // A holder that is only slow keeps its clients' connections.
        if next == Move::Claim && is_kept && !sight.is_long_silent {
            is_free = self.link.who_has(self.address).await?.is_none();
            next = if is_free { Move::Claim } else { Move::StandBy };
        }
        if matches!(next, Move::Claim | Move::Offer) {
            let own = self.own_record(next == Move::Offer);
            let has_won = within(REQUEST * 2, self.register.replace(entry.as_ref(), &own)).await?;
            next = if has_won { Move::Hold } else { Move::StandBy };
        } else if next == Move::Hold && matches!(entry, Some(Entry::Role(_))) {
            self.try_record(entry.as_ref(), sight).await;
        }
        if next == Move::Hold { self.hold(is_free).await } else { self.release().await }?;
        Ok(next)
    }

    /// Each look at the roles is a write to etcd's log.
    async fn try_record(&self, entry: Option<&Entry>, sight: Sight) {
        if self.tried_record.get().elapsed() > RECORD_AGAIN {
            self.tried_record.set(Instant::now());
            _ = within(REQUEST, self.register.write_record(entry, &self.own_record(!sight.is_ready))).await;
        }
    }

    /// `is_free` says that no other machine has the address, but for a holder that is handing it over.
    async fn hold(&self, is_free: bool) -> Result<()> {
        if !links::holds(self.address) {
            self.rival.set(if is_free { None } else { self.link.who_has(self.address).await? });
            if self.rival().is_some() {
                return Ok(());
            }
            events::note(format!("this host holds the virtual IP {}", self.address));
            self.held_since.set(Some(Instant::now()));
        }
        self.netlink.hold(&self.link, self.address, LIFETIME_SECONDS).await?;
        let is_due = self.is_announcing() || self.announced.get().is_none_or(|last| last.elapsed() >= REMINDER);
        if is_due {
            self.announced.set(Some(Instant::now()));
            self.link.announce(self.address)?;
        }
        Ok(())
    }

    pub async fn release(&self) -> Result<()> {
        if links::holds(self.address) {
            self.netlink.release(&self.link, self.address).await?;
            self.rival.set(None);
            events::note(format!("this host no longer holds the virtual IP {}", self.address));
        }
        Ok(())
    }

    /// When the address has left the config.
    pub async fn retire(&self) -> Result<()> {
        self.release().await?;
        let is_own = self.register.read().await?.is_some_and(|entry| entry.holder().node == self.node);
        if is_own { self.register.forget().await } else { Ok(()) }
    }

    /// Notices a machine that takes the address from this host, and the end of a rival. `is_served` says whether an
    /// API server of this cluster serves at the address.
    pub async fn watch_for_rival(&self, is_served: impl Fn() -> bool) -> Infallible {
        loop {
            sleep(if self.rival().is_some() { REMINDER / 6 } else { REMINDER }).await;
            let is_held = links::holds(self.address);
            if !is_held && is_served() {
                self.rival.set(None);
            } else if (is_held || self.rival().is_some())
                && let Ok(found) = self.link.who_has(self.address).await
                // Else it has moved meanwhile, and the answer is the new holder's.
                && is_held == links::holds(self.address)
            {
                self.rival.set(found);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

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
