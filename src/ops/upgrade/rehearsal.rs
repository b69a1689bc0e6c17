//! The rehearsal before a new minor: whether this host can hold one, its step, and its report.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use serde::Serialize;
use tokio::time::Instant;

use crate::{
    base::{Refusal, clock, first_line, simulated, task},
    cluster::kinds::{self, Kind},
    config::{Version, paths},
    driver::{Recovery, Step, Work},
    etcd::{Cluster, tools::Job},
    fleet::{Session, peers},
    host::memory,
    kubeadm::static_pod::{API_SERVER, ETCD},
    node::{
        audit::callers::{self, Caller, Query, Resource},
        require_room,
        risks::Risk,
    },
    rehearsal::upgrade::{self, Concern, Finding},
    remote::questions::Verdict,
    steps,
};

const CALLS_SINCE: Duration = Duration::from_hours(7 * 24);
/// Each as an archive of its image, and by itself.
const PROGRAMS: u64 = 1 << 30;
const NEVER_SEEN: &str =
    "pods, kubelets and the network; what webhooks and aggregated APIs would answer; behaviour under load";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rehearsed {
    /// The tags of the API server's image and of etcd's.
    pub kubernetes: Option<Version>,
    pub etcd: Option<Version>,
    pub findings: Vec<Finding>,
    pub objects: usize,
    pub writes: Vec<String>,
    pub not_seen: Vec<String>,
    pub seconds: f64,
    pub peak_memory_bytes: u64,
}

/// Why this host cannot run a rehearsal.
pub async fn obstacle(session: &Session, cluster: &Cluster) -> Result<Option<String>> {
    simulated!(nothing_found());
    let database = cluster.statuses().map(|status| status.size).max().unwrap_or(0);
    let needed = upgrade::memory_needed(database);
    if let Some(available) = memory::available().filter(|available| *available < needed) {
        return Ok(Some(format!("it needs {} MiB of memory, and {} MiB are available", needed >> 20, available >> 20)));
    }
    if session.host().find_program("ctr").is_none() {
        return Ok(Some("it takes the programs out of their images with containerd's `ctr`, which is missing".into()));
    }
    let room = require_room(session.host(), paths::STATE, 2 * database + PROGRAMS);
    Ok(room.and(Job::Unpack.find(None).await).err().map(|error| first_line(&error)))
}

/// It refuses for each finding that the operator has not accepted.
pub fn step() -> Step {
    Step::new("rehearse", DESCRIPTION, Recovery::Check, async |work| {
        let cannot =
            |error| Refusal::new(format!("{error:#}\nTo go on without one, pass {}", Risk::NoRehearsal.option()));
        Ok(rehearse(work).await.map_err(cannot)?.verdict().allow_upgrade(&work.session.agent.options.accepted_risks)?)
    })
}

pub const DESCRIPTION: &str = "rehearse on a copy of the data, with no network";

fn risk(concern: Concern) -> Option<Risk> {
    match concern {
        Concern::Start => None,
        Concern::UnreadObjects => Some(Risk::UnreadObjects),
        Concern::Callers => Some(Risk::Callers),
        Concern::Webhooks => Some(Risk::Webhooks),
    }
}

fn with_remedy(Finding { concern, text }: &Finding) -> String {
    let remedy = match concern {
        Concern::Start => "correct the config",
        Concern::UnreadObjects => "delete those objects while the cluster still serves them",
        Concern::Callers => "move that client to a newer version",
        Concern::Webhooks => "exempt system:apiserver from it",
    };
    format!("{text}; {remedy}{}", risk(*concern).map(|risk| format!(", or pass {}", risk.option())).unwrap_or_default())
}

pub async fn rehearse(work: &Work) -> Result<Rehearsed> {
    let (session, began) = (&work.session, Instant::now());
    let cluster = session.held_cluster().await?;
    let own = session.own_member(&cluster).filter(|own| own.is_serving());
    let url =
        own.or(cluster.serving().next()).and_then(|member| member.client_urls.first()).context("no member serves")?;
    steps::pull_images().perform(work).await?;
    // No API server may be ready on the way back from a trial.
    let today = match session.api_of(cluster.serving()).await {
        Ok(api) => kinds::in_every_version(&api.client()).await?.0,
        Err(_) => Vec::new(),
    };
    let rehearsing = Box::pin(upgrade::rehearse(session, work.target()?, &work.staging, url, today));
    let seen = rehearsing.await.context("the rehearsal could not run")?;
    let (callers, unread_logs) = callers_of(session, &cluster, &seen.going).await;
    let unconverted = seen.unread.iter().map(|name| format!("{name}, which need their conversion webhook"));
    Ok(Rehearsed {
        kubernetes: work.target()?.pod(API_SERVER)?.version(),
        etcd: work.target()?.pod(ETCD)?.version(),
        findings: seen.findings.into_iter().chain(callers.iter().map(describe)).collect(),
        objects: seen.objects,
        not_seen: unconverted
            .chain(unread_logs)
            .chain(seen.has_failed_lists.then(|| "the controller manager and the scheduler".into()))
            .chain([NEVER_SEEN.into()])
            .collect(),
        writes: seen.writes,
        seconds: began.elapsed().as_secs_f64(),
        peak_memory_bytes: seen.peak_memory,
    })
}

/// With the logs that could not be read.
async fn callers_of(session: &Session, cluster: &Cluster, going: &[Kind]) -> (Vec<Caller>, Vec<String>) {
    if going.is_empty() {
        return Default::default();
    }
    let resources = going.iter().map(|kind| kind.resource.clone());
    let resources = resources.map(|it| Resource { api_group: it.group, api_version: it.version, resource: it.plural });
    let query = Query { since: clock::now() - CALLS_SINCE, resources: resources.collect() };
    let own = session.own_member(cluster).map(|own| own.id);
    let ask = async |member: &crate::etcd::Member| {
        if Some(member.id) == own {
            let (host, query) = (session.host().clone(), query.clone());
            return task::blocking(move || callers::find(&host, &query)).await?;
        }
        let host = member.hosts().into_iter().next().context("it has no address")?;
        Ok(session.ask_peer::<peers::Callers>(&host, &peers::callers(&query)).await?.callers)
    };
    let (mut found, mut unread) = (Vec::new(), Vec::new());
    for (member, answer) in cluster.members.iter().zip(join_all(cluster.members.iter().map(ask)).await) {
        match answer {
            Ok(callers) => found.extend(callers),
            Err(error) => unread.push(format!("callers in the audit log of {} ({error:#})", member.label())),
        }
    }
    (callers::latest(found.into_iter()), unread)
}

fn describe(Caller { resource, user, program, last_call }: &Caller) -> Finding {
    let version = format!("{}/{}", resource.api_group, resource.api_version);
    let text = format!(
        "{user} ({program}) called {} of {} {} ago, and that is no longer served",
        resource.resource,
        version.trim_start_matches('/'),
        clock::age(*last_call)
    );
    Finding { concern: Concern::Callers, text }
}

impl Rehearsed {
    pub fn verdict(&self) -> Verdict {
        let all_is_well =
            self.findings.is_empty().then(|| "the rehearsal found no problems with these versions".into());
        Verdict {
            summary: Vec::from_iter(self.summary().into_iter().chain(all_is_well)).join("\n"),
            findings: self.findings.iter().map(|finding| (with_remedy(finding), risk(finding.concern))).collect(),
            report: serde_json::json!(self),
        }
    }

    /// All but the findings.
    fn summary(&self) -> Vec<String> {
        let (objects, seconds, memory) = (self.objects, self.seconds, self.peak_memory_bytes >> 20);
        let programs = [("Kubernetes", self.kubernetes), ("etcd", self.etcd)]
            .map(|(name, version)| version.map_or(name.into(), |version| format!("{name} {version}")))
            .join(" and ");
        let first = format!(
            "the rehearsal has read {objects} objects with {programs}, in {seconds:.0} s and {memory} MiB of memory"
        );
        let writes = self.writes.iter().map(|write| format!("  on the copy: {write}"));
        [first].into_iter().chain(writes).chain(self.not_seen.iter().map(|it| format!("  not seen: {it}"))).collect()
    }
}
