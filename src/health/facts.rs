//! All that `status` has seen. `None` is "could not tell", which is no fault by itself.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    cluster::nodes::NodeFacts,
    config::Version,
    etcd::{
        Cluster, Survey,
        records::{BackupRecord, Failure, HostRecord, RolloutRecord},
    },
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
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Health {
    Healthy,
    Unhealthy(String),
    #[default]
    Unknown,
}

impl Health {
    pub fn is_healthy(&self) -> Option<bool> {
        (*self != Self::Unknown).then_some(*self == Self::Healthy)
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
    pub failed_drill: Option<Failure>,
    pub rollout: Option<RolloutRecord>,
    /// By member.
    pub hosts: BTreeMap<String, HostRecord>,
}

#[derive(Debug, Default)]
pub struct Facts {
    pub now: Timestamp,
    pub standing: Standing,
    pub node: String,
    pub cluster_name: Option<String>,
    pub version: Option<Version>,
    /// Why the config cannot be used.
    pub config_error: Option<String>,
    /// Of the config as `upgrade` would apply it.
    pub digest: Option<String>,
    pub has_repository: bool,
    /// Errors in reading what should be readable.
    pub unreadable: Vec<String>,
    pub operation: Option<Operation>,
    pub missing_volume: Option<PathBuf>,
    /// Files that are no longer as the agent wrote them.
    pub edited: Vec<PathBuf>,
    pub certificates: Vec<pki::Report>,
    /// The container runtime, the kubelet and the static pods.
    pub components: Vec<(String, Health)>,
    pub endpoint: Health,
    pub nodes: Option<Vec<NodeFacts>>,

    /// Why `nodes` has only the control plane.
    pub workers_error: Option<String>,
    pub survey: Option<Survey>,
    /// The cluster that this host's data is of, whether or not it answers.
    pub cluster_id: Option<u64>,
    /// This host's name and peer URL in etcd.
    pub member: (String, String),
    pub quota: Option<u64>,
    pub records: Option<Records>,
}

impl Facts {
    pub fn cluster(&self) -> Option<&Cluster> {
        self.survey.as_ref()?.cluster(self.cluster_id?)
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
