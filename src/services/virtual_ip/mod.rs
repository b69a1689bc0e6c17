//! The virtual IP. A record in etcd names its holder, and any ready host takes it over when it stops answering.
//!
//! An etcd lease would be too slow: each new leader renews all leases, and the holder may have been the leader. So the
//! holder only reads the record, and each read extends the lifetime that the address has in the kernel.

mod candidate;
mod holder;
mod readiness;

use std::{cell::Cell, convert::Infallible, net::IpAddr, time::Duration};

use anyhow::{Result, anyhow};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use self::{
    candidate::{Candidate, Move, Sight},
    readiness::{Readiness, SILENCE},
};
use super::{
    fence::{self, Gate},
    heartbeat,
    support::{Trouble, keys_change, supervise},
};
use crate::{
    base::within,
    config::{Endpoint, Settings, paths},
    fleet::Session,
    host::links::{self, Link},
    node::Agent,
};

const TICK: Duration = Duration::from_millis(150);
/// The credentials are read again this often.
const ROUND: Duration = Duration::from_secs(60);

/// The virtual IP, and the addresses that may be earlier ones: those stay for as long as they are under `extraSANs`.
fn addresses(settings: &Settings) -> Vec<IpAddr> {
    let Some(current) = settings.virtual_ip else { return Vec::new() };
    let may_be_earlier = |it: &IpAddr| *it != current && Link::toward(*it, settings.node.address).is_ok();
    [current].into_iter().chain(settings.extra_addresses().filter(may_be_earlier)).collect()
}

pub async fn serve(agent: &Agent) -> Infallible {
    let gate = Gate::default();
    let holding = supervise("cannot read the config", SILENCE, async || {
        gate.opens().await;
        let held = addresses(&Session::open(agent)?.settings);
        tokio::select! {
            () = gate.closes() => give_up(agent, &held).await,
            dropped = config_changes(agent, &held) => retire(agent, &dropped).await,
            _ = join_all(held.iter().map(|it| Box::pin(keep(agent, *it)))), if !held.is_empty() => Ok(()),
        }
    });
    // The address outlives the moment in which the new build starts.
    let updating = supervise("the virtual IP's service is not updated", SILENCE, async || {
        heartbeat::new_build().await;
        Err(heartbeat::start_new_build(&[]))
    });
    tokio::select! {
        never = Box::pin(fence::watch(agent, &gate)) => never,
        never = Box::pin(holding) => never,
        never = updating => never,
    }
}

/// Ends when the config has other addresses than these. Returns those that it has lost.
async fn config_changes(agent: &Agent, held: &[IpAddr]) -> Vec<IpAddr> {
    let mut seen = None;
    loop {
        let text = agent.host.read(paths::APPLIED_CONFIG).ok().flatten();
        if text != seen
            && let Ok(session) = Session::open(agent)
        {
            let wanted = addresses(&session.settings);
            if wanted != held {
                return held.iter().copied().filter(|it| !wanted.contains(it)).collect();
            }
            seen = text;
        }
        sleep(TICK * 3).await;
    }
}

/// The candidates for those addresses that this cluster may have put on this host.
async fn candidates(agent: &Agent, addresses: &[IpAddr]) -> Result<Vec<Candidate>> {
    let (session, mut own) = (Session::open(agent)?, Vec::new());
    for address in addresses.iter().filter(|it| links::holds(**it)) {
        let candidate = Candidate::new(&session, *address)?;
        if session.settings.virtual_ip == Some(*address) || within(SILENCE, candidate.register.read()).await?.is_some()
        {
            own.push(candidate);
        }
    }
    Ok(own)
}

async fn give_up(agent: &Agent, addresses: &[IpAddr]) -> Result<()> {
    for candidate in candidates(agent, addresses).await? {
        candidate.release().await?;
    }
    Ok(())
}

async fn retire(agent: &Agent, addresses: &[IpAddr]) -> Result<()> {
    for candidate in candidates(agent, addresses).await? {
        within(SILENCE, candidate.retire()).await?;
    }
    Ok(())
}

/// What this host knows of one address, from one round to the next.
struct Watch {
    own: Readiness,
    shared: Readiness,
    /// Whoever takes over from this host gets its own time to answer.
    last_held: Cell<Option<Instant>>,
}

impl Watch {
    fn sight(&self) -> Sight {
        let silence = self.shared.silence().min(self.last_held.get().map_or(Duration::MAX, |it| it.elapsed()));
        Sight {
            is_ready: self.own.is_ready(),
            is_silent: silence > SILENCE,
            is_long_silent: silence > SILENCE * 4,
            is_served: self.shared.has_served_within(SILENCE),
        }
    }
}

async fn keep(agent: &Agent, address: IpAddr) -> Infallible {
    let watch = Watch { own: Readiness::unknown(), shared: Readiness::unknown(), last_held: Cell::default() };
    let mut troubles = Troubles::default();
    supervise(&format!("this host cannot hold the virtual IP {address}"), SILENCE, async || {
        let session = Session::on_control_plane(agent, "serve")?;
        let (candidate, server) = (Candidate::new(&session, address)?, &session.settings.api_server);
        if session.settings.virtual_ip != Some(address) && candidate.register.read().await?.is_none() {
            // It has never been this cluster's to hold.
            sleep(ROUND).await;
            return Ok(());
        }
        let (own_api, shared_api) = (session.api().await?, session.api_at(&Endpoint::new(address, server.port)).await?);
        // A service that has just started must not offer the address only because it has not asked yet.
        if !watch.own.has_served_within(ROUND) && within(SILENCE, own_api.ready()).await.is_ok() {
            watch.own.note_serving();
        }
        tokio::select! {
            () = decide(&candidate, address, &watch, &mut troubles) => Ok(()),
            () = keys_change(agent) => Ok(()),
            never = candidate.watch_for_rival(|| watch.sight().is_served) => match never {},
            never = watch.own.watch(&own_api, TICK * 2, server.drain, Some((address, server.port).into())) => match never {},
            never = watch.shared.watch(&shared_api, TICK * 3, server.drain, None) => match never {},
        }
    })
    .await
}

#[derive(Default)]
struct Troubles {
    renewal: Trouble,
    conflict: Trouble,
}

async fn decide(candidate: &Candidate, address: IpAddr, watch: &Watch, troubles: &mut Troubles) {
    let began = Instant::now();
    while began.elapsed() < ROUND || candidate.is_announcing() || watch.own.is_draining() || candidate.rival().is_some()
    {
        let made = candidate.step(watch.sight()).await;
        if matches!(made, Ok(Move::Hold)) {
            watch.last_held.set(Some(Instant::now()));
        }
        troubles.renewal.report(&format!("cannot renew the virtual IP {address}"), made);
        let rival = candidate.rival().map(|mac| anyhow!("another machine, with the MAC address {mac}, answers for it"));
        troubles.conflict.report(&format!("the virtual IP {address} is in use"), rival.map_or(Ok(()), Err));
        sleep(TICK).await;
    }
}

/// When the service ends, as before a reboot. A fenced host holds none, and so does not take one again.
pub async fn hand_over(agent: &Agent) -> Result<()> {
    let offer = async |candidate: Candidate| {
        let began = Instant::now();
        while began.elapsed() < SILENCE / 2 && candidate.step(Sight::default()).await? == Move::Hold {
            sleep(TICK / 3).await;
        }
        Ok(())
    };
    let held = candidates(agent, &addresses(&Session::open(agent)?.settings)).await?;
    join_all(held.into_iter().map(offer)).await.into_iter().collect()
}
