//! An old cluster fences itself when it sees its successor.
//!
//! At once, each of its hosts drops the virtual IP, stops streaming, and cuts its API server off from other machines.
//! Later it stops the control plane as `agent stop` does. The data stays.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::support::Trouble;
use crate::{
    base::{clock, events},
    config::paths,
    driver::{Plan, Proposal, Work, drive},
    fleet::{
        Diagnosis, Disruption, Fence, Session,
        rivals::{self, Outlook, Verdict},
    },
    host::{links, port_block},
    node::{Agent, Command, Local, Options},
    steps,
};

const INTERVAL: Duration = Duration::from_secs(4);
/// While the gate is closed. The virtual IP and the stream are waiting then, or `agent up` may lift the fence.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);
/// Until the control plane is stopped, kubectl on the host itself can still read the old cluster.
const UNTIL_STOP: Duration = Duration::from_secs(90);
/// How long the gate stays closed for a later cluster that answers without quorum. It may only be slow, or starting.
const DOUBT: Duration = Duration::from_secs(20);
/// After this long without quorum, the cluster may have been restored or recovered elsewhere.
const OUTAGE: Duration = Duration::from_secs(10);

/// Open while this host may hold the virtual IP and stream. It is closed until a first look has found no successor.
#[derive(Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    fn is_open(&self) -> bool {
        *self.0.borrow()
    }

    fn set_open(&self, is_open: bool) {
        self.0.send_replace(is_open);
    }

    pub async fn opens(&self) {
        _ = self.0.subscribe().wait_for(|is_open| *is_open).await;
    }

    pub async fn closes(&self) {
        _ = self.0.subscribe().wait_for(|is_open| !*is_open).await;
    }

    /// Starts the service whenever the gate opens, and drops it when the gate closes.
    pub async fn run<F: Future<Output = Infallible>>(&self, service: impl Fn() -> F) -> Infallible {
        loop {
            self.opens().await;
            tokio::select! {
                biased;
                () = self.closes() => {}
                never = Box::pin(service()) => match never {},
            }
        }
    }
}

/// A look that has found no successor.
#[derive(Clone, Copy)]
struct Seen {
    /// If not, the network may have come back only after the other hosts were asked.
    began_with_quorum: bool,
    has_quorum: bool,
    /// A later cluster has answered without quorum.
    is_in_doubt: bool,
}

/// Decides on the gate while no successor is seen.
#[derive(Default)]
struct Keeper {
    in_doubt_since: Option<Instant>,
    without_quorum_since: Option<Instant>,
}

impl Keeper {
    fn is_open_after(&mut self, was_open: bool, seen: Seen, now: Instant) -> bool {
        self.in_doubt_since = seen.is_in_doubt.then(|| self.in_doubt_since.unwrap_or(now));
        self.without_quorum_since = (!seen.has_quorum).then(|| self.without_quorum_since.unwrap_or(now));
        if was_open {
            return self.without_quorum_since.is_none_or(|since| now - since < OUTAGE);
        }
        seen.began_with_quorum && seen.has_quorum && self.in_doubt_since.is_none_or(|since| now - since >= DOUBT)
    }
}

struct Sentry<'a> {
    agent: &'a Agent,
    gate: &'a Gate,
    /// Otherwise it only closes its own gate.
    acts_on_host: bool,
    /// When this process first saw the fence. The wall clock may jump.
    fenced_since: Option<Instant>,
    keeper: Keeper,
    /// A rule from before may be left, by a process that was killed.
    may_have_rule: bool,
}

/// Only opens and closes the gate. A part that has one looks by itself, so that it does not depend on the control part.
pub async fn watch(agent: &Agent, gate: &Gate) -> Infallible {
    serve(agent, gate, false).await
}

pub async fn serve(agent: &Agent, gate: &Gate, acts_on_host: bool) -> Infallible {
    let mut sentry =
        Sentry { agent, gate, acts_on_host, fenced_since: None, keeper: Keeper::default(), may_have_rule: true };
    let mut trouble = Trouble::default();
    loop {
        trouble.report("cannot check for a second cluster, or cannot fence this host", Box::pin(sentry.round()).await);
        sleep(if gate.is_open() || sentry.is_at_rest() { INTERVAL } else { SHORT_INTERVAL }).await;
    }
}

impl Sentry<'_> {
    fn is_at_rest(&self) -> bool {
        self.fenced_since.is_some() && !self.may_have_rule
    }

    async fn round(&mut self) -> Result<()> {
        let session = Diagnosis::find(self.agent)?.session;
        let local = session.local()?;
        if Fence::in_force(session.host(), &local)?.is_some() {
            return self.enforce(&session, &local).await;
        }
        let began_with_quorum = self.gate.is_open() || rivals::is_own_member_serving(&session).await;
        let outlook = Box::pin(rivals::look(&session)).await;
        if let Ok(Some(Outlook { own, verdict: Verdict::Successor(successor), .. })) = &outlook {
            let fence = Fence::new(own.id, successor.names.clone(), successor.hosts.clone(), clock::now());
            return self.begin(&session, &fence).await;
        }
        let forgotten = self.forget_ended_fence(&session, &local).await;
        let Some(outlook) = outlook? else { return forgotten };
        let is_in_doubt = matches!(outlook.verdict, Verdict::LaterWithoutQuorum(_));
        let seen = Seen { began_with_quorum, has_quorum: outlook.own.has_quorum, is_in_doubt };
        self.gate.set_open(self.keeper.is_open_after(self.gate.is_open(), seen, Instant::now()));
        forgotten.and(outlook.publish_address(&session).await)
    }

    async fn begin(&mut self, session: &Session, fence: &Fence) -> Result<()> {
        self.gate.set_open(false);
        // A command may have replaced the data during the look.
        let local = session.local()?;
        if !self.acts_on_host || !fence.is_for(local.owner().map(|owner| owner.cluster)) {
            return Ok(());
        }
        if self.fenced_since.is_none() {
            events::warn(format!("{}; {}", fence.problem(), Fence::REMEDY));
        }
        let saved = fence.save(session.host());
        self.enforce(session, &local).await.and(saved)
    }

    async fn enforce(&mut self, session: &Session, local: &Local) -> Result<()> {
        self.gate.set_open(false);
        let since = *self.fenced_since.get_or_insert_with(Instant::now);
        if !self.acts_on_host {
            return Ok(());
        }
        let settings = &session.settings;
        let released = match settings.virtual_ip {
            Some(address) => links::give_up(address, settings.node.address).await,
            None => Ok(()),
        };
        if !local.started {
            return self.unblock().await.and(released);
        }
        self.may_have_rule = true;
        let blocked = port_block::block(settings.api_server.port).await;
        // An API server that cannot be cut off must not serve until then.
        if blocked.is_err() || since.elapsed() >= UNTIL_STOP {
            stop_control_plane(self.agent).await?;
        }
        blocked.and(released)
    }

    async fn unblock(&mut self) -> Result<()> {
        if self.may_have_rule && self.acts_on_host {
            port_block::unblock().await?;
        }
        self.may_have_rule = false;
        Ok(())
    }

    async fn forget_ended_fence(&mut self, session: &Session, local: &Local) -> Result<()> {
        self.fenced_since = None;
        self.unblock().await?;
        // A host with no data may only lack its volume.
        let is_outdated = self.acts_on_host && local.owner().is_some() && Fence::stored(session.host())?.is_some();
        if is_outdated { Fence::lift(session.host()).await } else { Ok(()) }
    }
}

/// As a run of its own, which frees the host's lock when it ends. While another agent works here, the next round tries again.
async fn stop_control_plane(service: &Agent) -> Result<()> {
    if service.host.is_locked(paths::STATE)? {
        return Ok(());
    }
    let agent = &Agent::new(service.host.clone(), Options::clone(&service.options), |_| Box::pin(async { false }));
    let report = Box::pin(drive(agent, Command::Unjournalled, async |_| {
        let session = Diagnosis::find(agent)?.session;
        let is_fenced = Fence::in_force(session.host(), &session.local()?)?.is_some();
        let plan = Plan::new("fence").then(is_fenced.then(|| steps::park(Disruption::Accepted)));
        Ok(Proposal::unjournalled(plan, Work::new(session)?).saying("", ""))
    }))
    .await?;
    if report.changed {
        events::note("this host is fenced, so its control plane has been stopped; its data is kept");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One look every 6 s: `q` with quorum, `r` with a quorum that returns during the look, `n` with none, and `d` in doubt.
    #[test]
    fn the_gate_opens_after_a_whole_look_with_quorum_and_closes_after_a_long_outage() {
        for (looks, expected) in [
            ("q", "O"),
            ("nrq", "--O"),
            ("qnnq", "OOOO"),
            ("qnnnrq", "OOO--O"),
            ("ddddd", "----O"),
            ("dq", "-O"),
            ("qd", "OO"),
        ] {
            let (mut keeper, mut is_open, mut now, mut found) =
                (Keeper::default(), false, Instant::now(), String::new());
            for look in looks.chars() {
                let seen =
                    Seen { began_with_quorum: "qd".contains(look), has_quorum: look != 'n', is_in_doubt: look == 'd' };
                is_open = keeper.is_open_after(is_open, seen, now);
                found.push(if is_open { 'O' } else { '-' });
                now += Duration::from_secs(6);
            }
            assert_eq!(found, expected, "{looks}");
        }
    }
}
