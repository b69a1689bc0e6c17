//! What the host's own disk says.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Refusal, refusal::require};
use crate::{
    config::{Settings, Version, paths},
    engine::{
        events::State,
        journal::{Journal, Outcome},
    },
    etcd::data::{self, Data, Owner},
    host::{Host, process},
    kubeadm::static_pod::{CORE, ETCD, StaticPod},
};

/// Where `agent stop` keeps the manifests, out of the kubelet's sight.
pub const PARKED: &str = "/etc/kubernetes/manifests.stopped";
pub const DEFAULT_QUOTA: u64 = 2 << 30;

#[derive(Clone, Debug)]
pub struct Local {
    pub data: Data,
    /// Some manifest of the control plane is where the kubelet runs it.
    pub started: bool,
    /// `agent stop` has put some away.
    pub parked: bool,
    pub journal: Option<Journal>,
    pub missing_volume: Option<PathBuf>,
}

impl Local {
    pub fn observe(host: &Host, settings: &Settings) -> Result<Self> {
        let mut missing_volume = None;
        if let Some(volume) = &settings.etcd.volume {
            missing_volume = (!host.is_mount_point(volume)?).then(|| volume.clone());
        }
        let manifests = host.list(paths::MANIFESTS)?;
        Ok(Self {
            data: data::inspect(host, &settings.etcd.data_dir)?,
            started: CORE.iter().any(|pod| manifests.contains(&paths::manifest(pod).into())),
            parked: !host.list(PARKED)?.is_empty(),
            journal: Journal::load(host)?,
            missing_volume,
        })
    }

    pub fn owner(&self) -> Option<Owner> {
        if let Data::Of(owner) = self.data { Some(owner) } else { None }
    }

    pub fn is_blank(&self) -> bool {
        self.data == Data::None && !self.started && !self.parked
    }

    pub fn is_resuming(&self, operation: &str) -> bool {
        self.unfinished() == Some(operation)
    }

    pub fn unfinished(&self) -> Option<&str> {
        self.journal.as_ref().filter(|journal| journal.outcome == Outcome::Unfinished).map(|j| j.operation.as_str())
    }

    /// Whether the unfinished operation got past this step.
    pub fn has_done(&self, step: &str) -> bool {
        self.unfinished().is_some() && self.journal.as_ref().is_some_and(|journal| journal.has(step, State::Done))
    }

    /// Old data is set aside before that step starts, so whatever is there afterwards is the new.
    pub fn has_placed_data(&self) -> bool {
        let began = self.journal.as_ref().is_some_and(|journal| journal.has("place-data", State::Started));
        self.unfinished().is_some() && began && self.owner().is_some()
    }

    pub fn has_left(&self) -> bool {
        self.journal.as_ref().is_some_and(|journal| journal.operation == "leave" && journal.outcome == Outcome::Done)
    }

    /// An unmounted volume looks exactly like a blank disk.
    pub fn require_volume(&self) -> Result<(), Refusal> {
        self.missing_volume.clone().map_or(Ok(()), |volume| Err(Refusal::VolumeMissing(volume)))
    }

    /// Another operation would overwrite the journal, and with it the knowledge of how to finish that one.
    pub fn require_settled(&self, operation: &str) -> Result<(), Refusal> {
        let other = self.unfinished().filter(|unfinished| *unfinished != operation);
        require(other.is_none(), || Refusal::Unfinished(other.unwrap_or_default().into()))
    }
}

/// With room for etcd's first log files, and the database's growth as it starts.
pub fn require_room(host: &Host, path: impl AsRef<Path>, bytes: u64) -> Result<()> {
    let (free, needed) = (host.free_space(&path)?, bytes + bytes / 10 + (160 << 20));
    Ok(require(free >= needed, || Refusal::NoRoom { path: path.as_ref().into(), free, needed })?)
}

pub fn etcd_quota(host: &Host) -> Result<u64> {
    let set = pod(host, ETCD)?.and_then(|pod| pod.flag("quota-backend-bytes")?.parse().ok());
    Ok(set.filter(|&bytes| bytes > 0).unwrap_or(DEFAULT_QUOTA))
}

pub async fn kubelet_version(host: &Host) -> Result<Version> {
    process::version(host.command("kubelet")?.arg("--version")).await
}

/// One of the host's static pods, running or parked.
pub fn pod(host: &Host, name: &str) -> Result<Option<StaticPod>> {
    for dir in [paths::MANIFESTS, PARKED] {
        let path = Path::new(dir).join(format!("{name}.yaml"));
        if let Some(file) = host.read(&path)? {
            return StaticPod::parse(&file).map(Some).with_context(|| format!("{} is not valid YAML", path.display()));
        }
    }
    Ok(None)
}

#[cfg(test)]
impl Local {
    pub fn blank() -> Self {
        Self { data: Data::None, started: false, parked: false, journal: None, missing_volume: None }
    }

    pub fn member(cluster: u64, member: u64) -> Self {
        Self { data: Data::Of(Owner { member, cluster }), started: true, ..Self::blank() }
    }

    pub fn interrupted(self, operation: &str, done: &[&str]) -> Self {
        let time = "2026-01-01T00:00:00Z";
        let entry =
            |state| done.iter().map(move |step| serde_json::json!({"step": step, "state": state, "time": time}));
        let steps: Vec<_> = entry("started").chain(entry("done")).collect();
        let journal = serde_json::json!({
            "version": 1, "operation": operation, "started": time, "outcome": "unfinished", "steps": steps,
        });
        Self { journal: Some(serde_json::from_value(journal).unwrap()), ..self }
    }
}
