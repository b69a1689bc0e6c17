//! Checking that static pods stay up. A program can pass its probe and exit a moment later.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tokio::time::Instant;

use super::watch::{START, Watch, explain};
use crate::{
    base::{Hopeless, clock, wait_for},
    cluster::{Api, probe},
    driver::{Recovery, Step},
    fleet::Session,
    host::{Container, services::KUBELET},
    kubeadm::static_pod::{CONTROLLER_MANAGER, StaticPod},
};

/// For a pod that has no better sign of a complete start.
const SETTLE: Duration = Duration::from_secs(3);
/// A leader renews its lease every 2 s.
const SILENT_LEADER: Duration = Duration::from_secs(5);
/// Longer than a controller manager takes to start its controllers, or to fail at that.
const PROVEN_LEADER: Duration = Duration::from_secs(10);
/// By then there has been a leader, unless something other than this pod prevents one.
const ELECTION: Duration = Duration::from_secs(45);

/// With `proves_leader`, another host's controller manager has the same settings, and counts only once it has led
/// for a while.
pub fn confirm_stable(names: impl IntoIterator<Item = impl ToString>, proves_leader: bool) -> Step {
    let names = Vec::from_iter(names.into_iter().map(|name| name.to_string()).filter(|name| name != KUBELET));
    Step::new("confirm-stable", "check that the control plane stays up", Recovery::Keep, async move |work| {
        try_join_all(names.iter().map(|name| await_stable(&work.session, name, proves_leader))).await.map(drop)
    })
}

async fn await_stable(session: &Session, name: &str, proves_leader: bool) -> Result<()> {
    let Some(pod) = StaticPod::on_host(session.host(), name)? else { return Ok(()) };
    let (runtime, api, hostname) = (session.runtime().await?, session.api().await?, session.host().hostname()?);
    let mut watch = Watch::new(&runtime, pod.name());
    let mut election = Election { api, hostname, proves_leader, leaders: BTreeSet::new() };
    let mut first_seen = BTreeMap::new();
    let stable = async || {
        let container = watch.running().await?;
        // The clock may have been set back since the container started.
        let watched = first_seen.entry(container.created).or_insert_with(Instant::now).elapsed();
        let age = watched.max(clock::now().duration_since(container.created).try_into().unwrap_or_default());
        if name == CONTROLLER_MANAGER && !has_started_controllers(&pod).await? {
            election.find_other_leader(&container, age).await?;
        }
        ensure!(age >= SETTLE, "it has only just started");
        Ok(())
    };
    explain(session, Some(pod.name()), wait_for(&format!("{name} to stay up"), START, stable).await).await
}

/// It reads most of its settings only as the leader, and then lists each controller among its health checks.
pub(super) async fn has_started_controllers(pod: &StaticPod) -> Result<bool> {
    let Some((origin, _)) = pod.probe() else { return Ok(true) };
    Ok(probe(&origin, "/healthz?verbose").await?.contains("-controller"))
}

struct Election {
    api: Api,
    hostname: String,
    proves_leader: bool,
    /// The other hosts' processes that have been seen to lead.
    leaders: BTreeSet<String>,
}

impl Election {
    /// Succeeds if this host's controller manager has no turn to wait for.
    async fn find_other_leader(&mut self, own: &Container, age: Duration) -> Result<()> {
        let (leader, now) = (self.api.leader(CONTROLLER_MANAGER).await?, clock::now());
        if age >= ELECTION {
            let keep_exiting = "each controller manager exits once it leads; its log on the other hosts says why";
            ensure!(self.leaders.len() < 3, Hopeless(keep_exiting.into()));
            return Ok(());
        }
        let leader = leader.context("no controller manager leads yet")?;
        let is_silent = now >= leader.renewed + SILENT_LEADER;
        if leader.is_on(&self.hostname) {
            if is_silent && leader.renewed < own.created {
                self.api.depose(CONTROLLER_MANAGER, &leader).await?;
            }
            anyhow::bail!("it has not started its controllers yet");
        }
        self.leaders.insert(leader.identity.clone());
        let is_proven = !self.proves_leader || leader.renewed >= leader.since + PROVEN_LEADER;
        ensure!(!is_silent && is_proven, "the leader {} has not run for long enough yet", leader.identity);
        Ok(())
    }
}
