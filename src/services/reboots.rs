//! Ends a maintenance after its reboot, and takes turns with the other hosts in the config's window.
//!
//! A host that needs a reboot labels its Node. The host of etcd's leader grants one turn at a time.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::support::{Trouble, is_host_busy, run_agent_outside};
use crate::{
    base::clock,
    cluster::nodes::{NodeFacts, Turn},
    config::Role,
    fleet::{Diagnosis, Session},
    node::{
        Agent,
        maintenance::{self, End, Maintenance},
    },
};

const UNIT: &str = "agent-maintenance";
const INTERVAL: Duration = Duration::from_secs(3);
const WINDOW_INTERVAL: Duration = Duration::from_secs(10);
/// A reboot that has not begun by then was blocked, and the host goes back into service.
const REBOOT_BEGINS: Duration = Duration::from_mins(5);
/// A sign that outlasts a reboot must not reboot the host again and again.
const BETWEEN_REBOOTS: Duration = Duration::from_hours(12);
const AFTER_FAILURE: Duration = Duration::from_mins(10);

pub async fn end_after_reboot(agent: &Agent) -> Infallible {
    let mut trouble = Trouble::default();
    loop {
        sleep(INTERVAL).await;
        if is_to_end(agent).unwrap_or(false) && !is_host_busy(agent) {
            trouble.report("cannot end the maintenance", run_agent_outside(agent, UNIT, &["maintenance", "end"]).await);
        }
    }
}

fn is_to_end(agent: &Agent) -> Result<bool> {
    let Some(own) = Maintenance::load(&agent.host)?.filter(|it| it.end == End::AfterReboot) else { return Ok(false) };
    let is_overdue = maintenance::last_reboot(&agent.host).is_some_and(|time| clock::now() > time + REBOOT_BEGINS);
    Ok(own.has_rebooted(&agent.host)? || is_overdue)
}

struct Turns {
    /// Its Node may have a label that nobody else would remove.
    may_have_asked: bool,
    not_before: Instant,
}

pub async fn take_turns(agent: &Agent) -> Infallible {
    let (mut turns, mut trouble) = (Turns { may_have_asked: true, not_before: Instant::now() }, Trouble::default());
    loop {
        sleep(WINDOW_INTERVAL).await;
        trouble.report("cannot take part in the reboot window", Box::pin(turns.round(agent)).await);
    }
}

impl Turns {
    async fn round(&mut self, agent: &Agent) -> Result<()> {
        let session = Diagnosis::find(agent)?.session;
        let is_open = session.settings.reboot_window.as_ref().map_or(Ok(false), |it| it.is_open(clock::now()))?;
        if is_open && session.settings.node.role == Role::ControlPlane {
            grant_next(&session).await?;
        }
        if Maintenance::load(&agent.host)?.is_some() || is_host_busy(agent) {
            return Ok(());
        }
        let wants = is_open && Instant::now() >= self.not_before && wants_reboot(&session).await?;
        if !wants && !self.may_have_asked {
            return Ok(());
        }
        let (api, name) = (session.any_api().await?, &session.settings.node.name);
        match (wants, api.node(name).await?.and_then(|node| node.turn)) {
            (true, None) => api.set_turn(name, Some(Turn::Requested)).await?,
            (true, Some(Turn::Granted)) => {
                self.not_before = Instant::now() + AFTER_FAILURE;
                run_agent_outside(agent, UNIT, &["maintenance", "reboot"]).await?;
            }
            (false, Some(Turn::Requested | Turn::Granted)) => api.set_turn(name, None).await?,
            _ => {}
        }
        self.may_have_asked = wants;
        Ok(())
    }
}

/// With fewer than three, a control-plane host's reboot is an outage, which needs the operator's word.
async fn wants_reboot(session: &Session) -> Result<bool> {
    let has_just_rebooted =
        maintenance::last_reboot(session.host()).is_some_and(|it| clock::now() < it + BETWEEN_REBOOTS);
    if has_just_rebooted || !maintenance::is_reboot_required(session.host()).await? {
        return Ok(false);
    }
    Ok(session.settings.node.role == Role::Worker || session.quorate_cluster().await?.voters().count() >= 3)
}

async fn grant_next(session: &Session) -> Result<()> {
    let Ok(cluster) = session.quorate_cluster().await else { return Ok(()) };
    let leads = session.own_member(&cluster).is_some_and(|own| own.is_leader());
    if !leads || !cluster.unhealthy_members().is_empty() || cluster.has_alarm() {
        return Ok(());
    }
    let api = session.api().await?;
    match next(&api.nodes_with_turns().await?, &session.settings.node.name) {
        Some(node) => api.set_turn(&node.name, Some(Turn::Granted)).await,
        None => Ok(()),
    }
}

/// A host that does not come back keeps its turn, and so stops the rest. The leader goes last, so that the
/// leadership moves only once.
fn next<'n>(nodes: &'n [NodeFacts], leader: &str) -> Option<&'n NodeFacts> {
    let is_free = nodes.iter().all(|node| node.turn == Some(Turn::Requested));
    nodes
        .iter()
        .filter(|node| is_free && node.ready)
        .min_by_key(|node| (node.name == leader, !node.control_plane, &node.name))
}
