//! From the faults of each look to the beginnings and ends of incidents.

use std::{cell::RefCell, collections::BTreeMap, convert::Infallible, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::alerts::{Alert, Event, News};
use crate::{
    cluster::nodes::Turn,
    config::Settings,
    fleet::Diagnosis,
    health::{
        Finding, Status,
        causes::{self, Cause, Witness},
    },
    host::process::Run,
    node::Agent,
    services::support::agent_command,
};

/// Longer than a planned restart of a control plane. Such a fault must also be gone for this long.
const OF_HOST: Duration = Duration::from_secs(20);
/// Longer than the cluster needs to get over the loss of a host, which is then the one alert.
const OF_CLUSTER: Duration = Duration::from_secs(60);
/// A host in maintenance raises no alert for this long.
const EXCUSED: Duration = Duration::from_mins(30);
const NO_QUORUM: &str = "no-quorum";
const WORKERS: &str = "workers";
/// Only a look that opens the repository finds these.
const OF_FULL_LOOK: [&str; 4] = ["repository", "restorable", "fork", "old-credentials"];
const FULL_LOOK_WHEN_WELL: Duration = Duration::from_mins(5);
const FULL_LOOK_OTHERWISE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Watcher {
    /// Since when each subject is not as the open alerts say.
    changing: BTreeMap<String, Instant>,
    in_maintenance: BTreeMap<String, Instant>,
    /// When the last glance has found no fault.
    seen_well: Option<Instant>,
    full_look: Option<FullLook>,
}

struct FullLook {
    time: Instant,
    faults: Vec<Finding>,
    keeps_promises: bool,
}

impl FullLook {
    /// In a process of its own, since a repository can hang.
    async fn take(agent: &Agent) -> Self {
        let asking = async {
            let printed = agent_command(agent, &["status", "--output=json"])?.capture(Duration::from_secs(90)).await?;
            Result::<Value>::Ok(serde_json::from_slice(&printed.stdout)?)
        };
        let status = asking.await.unwrap_or_default();
        let mut faults: Vec<Finding> = serde_json::from_value(status["faults"].clone()).unwrap_or_else(|_| {
            let problem = "`agent status` gives no answer, so the repository could not be checked".into();
            vec![Finding { kind: "repository".into(), problem, remedy: "run `agent status`".into() }]
        });
        faults.retain(|fault| OF_FULL_LOOK.contains(&fault.kind.as_str()));
        let has_repository = Diagnosis::find(agent).map_or(true, |it| it.session.settings.backup.is_some());
        let keeps_promises = status["healthy"] == true && (status["restorable"] == true || !has_repository);
        Self { time: Instant::now(), faults, keeps_promises }
    }

    fn is_old(&self) -> bool {
        self.time.elapsed() > if self.keeps_promises { FULL_LOOK_WHEN_WELL } else { FULL_LOOK_OTHERWISE }
    }
}

impl Watcher {
    pub async fn look_in_full(watcher: &RefCell<Self>, agent: &Agent, is_sender: impl Fn() -> bool) -> Infallible {
        loop {
            if is_sender() && watcher.borrow().full_look.as_ref().is_none_or(FullLook::is_old) {
                let look = FullLook::take(agent).await;
                watcher.borrow_mut().full_look = Some(look);
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// What was not checked does not count as well.
    pub fn is_all_well(&self) -> bool {
        self.seen_well.is_some_and(|it| it.elapsed() < OF_HOST)
            && self.full_look.as_ref().is_some_and(|it| it.keeps_promises)
    }

    pub fn observe(&mut self, status: &Status, settings: &Settings, open: &mut BTreeMap<String, Alert>) -> Vec<Event> {
        self.seen_well =
            (status.is_healthy() && status.unchecked.iter().all(|it| !it.starts_with("workloads"))).then(Instant::now);
        let excused = self.excused_hosts(status);
        let mut causes = self.causes(status, settings);
        causes.extend(lost_workers(status, &excused));
        causes.retain(|cause| cause.host.as_ref().is_none_or(|host| !excused.contains(host)));
        let alerts = causes.iter().map(|cause| Alert::of(&settings.cluster_name, cause));
        self.follow(alerts.unique_by(|it| it.subject.clone()).collect(), open)
    }

    fn causes(&self, status: &Status, settings: &Settings) -> Vec<Cause> {
        let mut own = status.json();
        let unseen = self
            .full_look
            .iter()
            .flat_map(|it| &it.faults)
            .filter(|it| status.faults.iter().all(|seen| seen.kind != it.kind));
        own["faults"] = json!(Vec::from_iter(status.faults.iter().chain(unseen)));
        let listed = settings.control_planes().map(|host| (&host.name, &host.etcd_name));
        let hosts = listed.chain(status.facts.peers.iter().map(|peer| (&peer.name, &peer.name)));
        let others = hosts.unique_by(|(name, _)| *name).filter(|(name, _)| **name != settings.node.name);
        let others = others.map(|(name, member)| Witness::of_member(name, member, &Value::Null));
        let own = Witness::of_member(&settings.node.name, &settings.node.etcd_name, &own);
        causes::find(&Vec::from_iter(others.chain([own])))
    }

    fn excused_hosts(&mut self, status: &Status) -> Vec<String> {
        if let Some(nodes) = &status.facts.nodes {
            let marked = nodes.iter().filter(|node| node.turn == Some(Turn::Begun));
            let since = |name: &String| self.in_maintenance.get(name).copied().unwrap_or_else(Instant::now);
            self.in_maintenance = marked.map(|node| (node.name.clone(), since(&node.name))).collect();
        }
        self.in_maintenance
            .iter()
            .filter(|(_, since)| since.elapsed() < EXCUSED)
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Without a quorum little can be seen, so that is the only new alert, and no other ends.
    fn follow(&mut self, mut seen: Vec<Alert>, open: &mut BTreeMap<String, Alert>) -> Vec<Event> {
        let is_blind = seen.iter().any(|alert| alert.subject == NO_QUORUM);
        seen.retain(|alert| !is_blind || alert.subject == NO_QUORUM);
        let has_looked = |alert: &Alert| self.full_look.is_some() || !OF_FULL_LOOK.contains(&alert.kind.as_str());
        let is_gone =
            |alert: &&Alert| !is_blind && has_looked(alert) && seen.iter().all(|it| it.subject != alert.subject);
        let ended = open.values().filter(is_gone).map(|alert| Event::new(News::Resolved, alert.clone()));
        let begun =
            seen.iter().filter(|it| !open.contains_key(&it.subject)).map(|it| Event::new(News::Firing, it.clone()));
        let mut events = Vec::from_iter(begun.chain(ended));

        let since = |subject: &String| self.changing.get(subject).copied().unwrap_or_else(Instant::now);
        self.changing = events.iter().map(|it| (it.alert.subject.clone(), since(&it.alert.subject))).collect();
        events.retain(|event| self.changing[&event.alert.subject].elapsed() >= patience(event));
        for Event { status, alert, .. } in &events {
            self.changing.remove(&alert.subject);
            match status {
                News::Firing => open.insert(alert.subject.clone(), alert.clone()),
                _ => open.remove(&alert.subject),
            };
        }
        events
    }
}

fn patience(Event { status, alert, .. }: &Event) -> Duration {
    match (status, alert.subject.as_str()) {
        // Kubernetes has waited already, before it called them not Ready.
        (News::Firing, WORKERS) => Duration::ZERO,
        (News::Firing, subject) if alert.host.is_none() && subject != NO_QUORUM => OF_CLUSTER,
        _ => OF_HOST,
    }
}

/// For `status` these are only a warning. A worker that has never been Ready is still joining.
fn lost_workers(status: &Status, excused: &[String]) -> Option<Cause> {
    let workers = status.facts.nodes.iter().flatten().filter(|node| !node.control_plane && node.is_silent);
    let names = workers.map(|node| &node.name).filter(|name| !excused.contains(name)).collect_vec();
    let problem = format!("{} workers do not report: {}", names.len(), names.iter().take(10).join(", "));
    let finding = Finding { kind: WORKERS.into(), problem, remedy: "run `agent status --all`".into() };
    (!names.is_empty()).then_some(Cause { host: None, finding, effects: Vec::new(), reporter: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each look takes 10 s, and is a list of subjects.
    async fn told(looks: &str) -> String {
        let (mut watcher, mut open, mut told) = (Watcher::default(), BTreeMap::new(), Vec::new());
        for look in looks.split('|') {
            let alert = |subject: &str| Alert {
                subject: subject.into(),
                host: subject.starts_with("cp").then(|| subject.into()),
                ..Alert::default()
            };
            let events = watcher.follow(look.split_whitespace().map(alert).collect(), &mut open);
            told.extend(
                events
                    .iter()
                    .map(|it| format!("{}{}", if it.status == News::Firing { '+' } else { '-' }, it.alert.subject)),
            );
            tokio::time::advance(Duration::from_secs(10)).await;
        }
        told.join(" ")
    }

    #[tokio::test(start_paused = true)]
    async fn an_incident_is_told_once_as_it_begins_and_once_as_it_ends() {
        for (looks, expected) in [
            ("cp1|cp1||cp1|cp1|", ""),
            ("cp1|cp1|cp1|cp1||cp1|cp1|||||", "+cp1 -cp1"),
            ("cp1 stream|cp1 stream|cp1 stream|cp1 stream|cp1", "+cp1"),
            ("stream|stream|stream|stream|stream|stream|stream", "+stream"),
            (
                "cp1|cp1|cp1|no-quorum cp2|no-quorum cp2|no-quorum cp2|no-quorum|cp1|cp1|cp1",
                "+cp1 +no-quorum -no-quorum",
            ),
            ("workers|||", "+workers -workers"),
        ] {
            assert_eq!(told(looks).await, expected, "{looks}");
        }
    }
}
