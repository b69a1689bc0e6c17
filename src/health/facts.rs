//! All that `status` has seen. `None` is "could not tell", which is no fault by itself.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    restorable::{Lack, Restorable, Shortfall},
    streaming::Streaming,
};
use crate::{
    cluster::nodes::NodeFacts,
    config::{ListedNode, Version},
    etcd::{
        Cluster, Member, Survey,
        records::{BackupRecord, EncryptionRecord, Failure, HostRecord, MaintenanceRecord, RolloutRecord, TrialRecord},
    },
    fleet::{Fence, rivals::Verdict, rotation::Progress},
    host::Disk,
    node::{maintenance::Maintenance, parts::Part, rehearsal::Rehearsal},
    pki,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    #[default]
    Blank,
    ControlPlane,
    Worker,
    /// By `agent stop`.
    Stopped,
    /// By `agent leave`.
    Left,
    /// A spare host, after `agent restore --rehearse`.
    Rehearsal,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Health {
    Healthy,
    Unhealthy(String),
    #[default]
    Unknown,
}

impl Health {
    pub fn of<T>(result: anyhow::Result<T>) -> Self {
        result.map_or_else(|error| Self::Unhealthy(format!("{error:#}")), |_| Self::Healthy)
    }

    pub fn is_healthy(&self) -> Option<bool> {
        (*self != Self::Unknown).then_some(*self == Self::Healthy)
    }
}

/// The container runtime, the kubelet or a static pod.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Component {
    pub name: String,
    pub health: Health,
    pub restarts: Option<u32>,
    /// It runs, and failed soon after its start within the last minutes.
    pub has_just_crashed: bool,
}

#[derive(Clone, Debug)]
pub struct PartState {
    pub part: Part,
    /// It does not if it is stopped, or hangs.
    pub runs: bool,
    pub troubles: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    /// For programs; the other two are for people.
    pub kind: String,
    pub problem: String,
    pub remedy: String,
}

/// What the host's service has found that `status` cannot afford to look for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Watch {
    pub version: u32,
    /// The member whose data differs, if that is this host's.
    pub differing_member: Option<u64>,
    pub are_members_split: bool,
    /// Why self-repair does nothing about a fault.
    pub needs_person: Option<String>,
}

impl Watch {
    pub const FORMAT: u32 = 1;
    /// It goes when the service stops.
    pub const PATH: &str = "/run/agent-serve/watch.json";
}

/// What a check has found of the credentials that the last rotation has ended.
#[derive(Debug, Default)]
pub struct OldCredentials {
    /// An aggregated API server has yet to drop a CA, which it does by itself.
    pub has_pod_behind: bool,
    pub working: Vec<Finding>,
    /// Servers that may take one, and that gave no answer.
    pub unproven: Vec<Finding>,
    /// Ports that this host cannot reach, on hosts that have restarted them without the old key.
    pub unreached: Vec<String>,
}

/// Whether pods reach each other, Services and DNS.
#[derive(Debug, Default)]
pub struct Workloads {
    pub faults: Vec<Finding>,
    /// What does not work yet, and may still be starting.
    pub starting: Vec<String>,
    pub unchecked: Vec<String>,
}

/// Hashes of the keys that all control-plane hosts must share.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Keys {
    pub files: BTreeMap<PathBuf, String>,
    /// The API server's encryption config, the keys that it reads with, and those that it writes with.
    pub encryption: Option<(PathBuf, Vec<String>, Vec<String>)>,
    #[serde(skip)]
    pub is_rotating: bool,
}

/// What a control-plane host says of itself at its status port.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostReport {
    pub version: u32,
    pub time: Timestamp,
    pub faults: Vec<Finding>,
    pub warnings: Vec<Finding>,
    pub components: Vec<Component>,
    pub disks: Vec<Disk>,
    pub keys: Keys,
    /// Of its config file.
    pub digest: Option<String>,
}

/// Another member's host.
#[derive(Debug)]
pub struct Peer {
    pub name: String,
    /// The error says why there is none.
    pub report: Result<HostReport, String>,
    /// From its report, or else as far as they can be seen from outside.
    pub components: Vec<Component>,
    /// How far its clock is ahead of this host's.
    pub clock_skew: SignedDuration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum RepositoryState {
    #[default]
    NotConfigured,
    Opens,
    Absent(String),
    Fails(String),
    Slow,
    Unchecked(String),
}

impl RepositoryState {
    pub fn opens(&self) -> Option<bool> {
        matches!(self, Self::Opens | Self::Absent(_) | Self::Fails(_)).then_some(*self == Self::Opens)
    }
}

/// One that the journal calls unfinished.
#[derive(Debug, Serialize)]
pub struct Operation {
    pub command: String,
    #[serde(skip)]
    pub remedy: String,
    pub started: Timestamp,
    pub step: Option<String>,
    /// Else it was interrupted.
    pub running: bool,
}

#[derive(Debug, Default)]
pub struct Records {
    pub backup: Option<BackupRecord>,
    pub drill: Option<BackupRecord>,
    pub failed_backup: Option<Failure>,
    pub failed_drill: Option<Failure>,
    pub encryption: Option<EncryptionRecord>,
    pub rotation: Option<Progress>,
    /// `None` unless the config asks for a continuous backup.
    pub streaming: Option<Streaming>,
    /// The names of hosts that have been members.
    pub former: Vec<String>,
    pub rollout: Option<RolloutRecord>,
    /// By member.
    pub hosts: BTreeMap<String, HostRecord>,
    pub permits: Vec<MaintenanceRecord>,
    pub trial: Option<TrialRecord>,
}

#[derive(Debug, Default)]
pub struct Facts {
    pub now: Timestamp,
    pub standing: Standing,
    /// `None` also for one that has not finished.
    pub rehearsal: Option<Rehearsal>,
    pub node: String,
    pub cluster_name: Option<String>,
    pub version: Option<Version>,
    /// Of this host's API server, if that is newer than `version`.
    pub trial_programs: Option<Version>,
    /// Why the config cannot be used.
    pub config_error: Option<String>,
    /// Of the config as `upgrade` would apply it.
    pub digest: Option<String>,
    pub repository: RepositoryState,
    /// `None` if this host could not check it.
    pub restorable: Option<Restorable>,
    /// `restic check` finds errors, though none in what a plain restore needs.
    pub has_damaged_repository: bool,
    /// The control-plane hosts under `nodes`.
    pub listed: Vec<ListedNode>,
    /// Errors in reading what should be readable.
    pub unreadable: Vec<String>,
    pub operation: Option<Operation>,
    pub missing_volume: Option<PathBuf>,
    /// Files that are no longer as the agent wrote them.
    pub edited: Vec<PathBuf>,
    pub certificates: Vec<pki::Report>,
    /// What the API server's certificate names and the config does not.
    pub unlisted_names: Vec<String>,
    /// Files that a component reads and the host lacks.
    pub missing_inputs: Vec<PathBuf>,
    pub keys: Keys,
    /// Its address in the cluster, if the host no longer has it.
    pub lost_address: Option<IpAddr>,
    /// The host name, if the kubelet would take it in place of its Node's name.
    pub new_hostname: Option<String>,
    /// Why etcd cannot start on this host's data.
    pub damaged_data: Option<String>,
    pub watch: Option<Watch>,
    pub maintenance: Option<Maintenance>,
    pub disks: Vec<Disk>,
    /// The devices among them that hold etcd's files.
    pub etcd_devices: Vec<u64>,
    pub components: Vec<Component>,
    /// The name and the version of the container runtime that runs.
    pub runtime: Option<(String, Version)>,
    /// The command that starts the container runtime.
    pub runtime_start: Option<String>,
    /// The agent's own services.
    pub parts: Vec<PartState>,
    pub workloads: Option<Workloads>,
    /// From this host's service, where only a part of the host is in sight.
    pub own_report: Option<HostReport>,
    pub peers: Vec<Peer>,
    /// ConfigMaps that the cluster must have and lacks.
    pub missing_records: Vec<String>,
    /// What could not be looked at, and why.
    pub unchecked: Vec<String>,
    pub endpoint: Health,
    pub nodes: Option<Vec<NodeFacts>>,
    /// Why `nodes` has only the control plane.
    pub workers_error: Option<String>,
    pub survey: Option<Survey>,
    /// The cluster that this host's data is of, whether or not it answers.
    pub cluster_id: Option<u64>,
    pub fence: Option<Fence>,
    /// Of a look for a second cluster, which asks more hosts than the survey does.
    pub rivalry: Option<Verdict>,
    /// This host's name and peer URL in etcd.
    pub member: (String, String),
    pub old_credentials: OldCredentials,
    pub quota: Option<u64>,
    pub records: Option<Records>,
}

fn latest<'a>(failure: &'a Option<Failure>, success: &Option<BackupRecord>) -> Option<&'a Failure> {
    failure.as_ref().filter(|failure| success.as_ref().is_none_or(|success| success.time < failure.time))
}

impl Facts {
    pub fn trial_since(&self) -> Option<Timestamp> {
        Some(self.records.as_ref()?.trial.as_ref()?.since)
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.survey.as_ref()?.cluster(self.cluster_id?)
    }

    /// Listed control-plane hosts that are no members, each with whether it has been one.
    pub fn absent_hosts(&self) -> Vec<(&ListedNode, bool)> {
        let Some((cluster, records)) = self.cluster().zip(self.records.as_ref()) else { return Vec::new() };
        let is_absent = |host: &&ListedNode| {
            let is_it = |member: &Member| member.name == host.etcd_name || member.hosts().contains(&host.etcd_host);
            host.name != self.node && !cluster.members.iter().any(is_it)
        };
        let was_member = |host: &ListedNode| {
            records.former.contains(&host.etcd_name)
                || self.nodes.iter().flatten().any(|node| node.control_plane && node.name == host.name)
        };
        self.listed.iter().filter(is_absent).map(|host| (host, was_member(host))).collect()
    }

    /// The failure of the last backup or drill, unless one has succeeded since.
    pub fn failed_backup(&self) -> Option<&Failure> {
        self.records.as_ref().and_then(|records| latest(&records.failed_backup, &records.backup))
    }

    pub fn failed_drill(&self) -> Option<&Failure> {
        self.records.as_ref().and_then(|records| latest(&records.failed_drill, &records.drill))
    }

    pub fn streaming(&self) -> Option<&Streaming> {
        self.records.as_ref()?.streaming.as_ref()
    }

    pub fn has_never_been_backed_up(&self) -> bool {
        self.records.as_ref().is_some_and(|records| records.backup.is_none()) && self.is_restorable() != Some(true)
    }

    /// Where this host cannot look at the repository, what the streamer has reported of it.
    pub fn shortfall(&self) -> Option<Shortfall> {
        match (&self.restorable, &self.repository) {
            (Some(restorable), _) => restorable.shortfall.clone(),
            (None, RepositoryState::Unchecked(_)) => {
                let progress = self.streaming()?.progress.as_ref();
                match progress.and_then(|it| it.shortfall.as_ref()) {
                    Some(reported) => Some(Lack::Unknown.shown_by(reported)),
                    None if progress.is_some_and(|it| it.has_base) => None,
                    None => Some(Lack::Backup.shown_by("the stream has no base in the repository")),
                }
            }
            (None, _) => None,
        }
    }

    /// Whether a blank host would restore this cluster from the repository. Only this host's own look says yes.
    pub fn is_restorable(&self) -> Option<bool> {
        match self.repository {
            RepositoryState::NotConfigured => None,
            RepositoryState::Absent(_) | RepositoryState::Fails(_) | RepositoryState::Slow => Some(false),
            _ if self.shortfall().is_some() => Some(false),
            _ => self.restorable.as_ref().map(|_| true),
        }
    }

    pub fn nearest_expiry(&self) -> Option<(&Path, Timestamp)> {
        let ends = self.certificates.iter().filter_map(|report| Some((report.path.as_path(), report.expires?)));
        ends.min_by_key(|(_, time)| *time)
    }

    /// Whether this host was last brought to the config that it has now.
    pub fn is_at_config(&self) -> Option<bool> {
        Some(self.records.as_ref()?.hosts.get(&self.member.0)?.config_digest == *self.digest.as_ref()?)
    }
}
