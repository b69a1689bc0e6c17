//! The release at which every member of etcd must be before any goes on to the next minor.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::Instant;

use super::plan::Facts;
use crate::{
    base::{Hopeless, Refusal, wait_for},
    config::Version,
    etcd::{v2store, versions},
    fleet::Session,
    node::Agent,
};

const OTHER_HOSTS: Duration = Duration::from_secs(3600);
/// For which no host may have had the cluster lock, before nobody is taken to be upgrading.
const IDLE: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stop {
    pub version: Version,
    pub goal: Version,
}

impl Stop {
    /// With data of the v2 API the way is closed, and the plan says so.
    pub fn next(facts: &Facts) -> Option<Self> {
        let (own, goal) = facts.etcd.filter(|_| !facts.has_v2_data)?;
        let members = facts.quorum.cluster().into_iter().flat_map(|cluster| cluster.statuses()).map(|it| it.version);
        let oldest = members.chain(facts.etcd_before_swap).fold(own, Version::min);
        match versions::stop_between(oldest, goal).filter(|stop| own.minor <= stop.minor) {
            Some(stop) => Some(Self { version: stop.max(own), goal }),
            None => facts.has_v2_requests.then_some(Self { version: own, goal }),
        }
    }

    pub fn keys(self) -> serde_json::Value {
        versions::keys_of_stop(self.version, self.goal)
    }

    /// Waits for as long as other hosts are at work.
    pub async fn await_members(self, agent: &Agent) -> Result<()> {
        let (session, mut last_work) = (Session::open(agent)?, Instant::now());
        let have_arrived = async || {
            let cluster = session.quorate_cluster().await?;
            let is_behind = |version| version < self.version && versions::stop_between(version, self.goal).is_some();
            let behind = cluster.members.iter().filter(|it| it.status.as_ref().is_none_or(|it| is_behind(it.version)));
            let behind = Vec::from_iter(behind.map(|member| member.label())).join(", ");
            if behind.is_empty() {
                let has_old_entries =
                    self.version.minor == 6 && v2store::has_requests(&agent.host, (&session.settings.etcd).into())?;
                ensure!(!has_old_entries, "this member has yet to take a raft snapshot");
                return Ok(());
            }
            if session.store().await?.lock_holder().await?.is_some() {
                last_work = Instant::now();
            }
            ensure!(last_work.elapsed() < IDLE, Hopeless(format!("it has not on {behind}")));
            bail!("it has not on {behind}")
        };
        let what = format!("etcd to reach {} on every host", self.version);
        Ok(wait_for(&what, OTHER_HOSTS, have_arrived).await.map_err(|error| {
            Refusal::new(format!(
                "this host is not done, since etcd cannot go on to {} yet ({error:#}). Run `agent upgrade` on the other \
                 control-plane hosts, and then here again",
                self.goal
            ))
        })?)
    }
}
