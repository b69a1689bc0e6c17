//! What `apply` asks the agent on a host before it installs anything there.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Remote, input, parcel::OWN_SCRATCH};
use crate::{
    base::{Refusal, events, refuse_unless},
    config::Version,
    node::{
        inspection::{Installation, Purpose},
        risks::Risk,
    },
};

/// Of a blank host. The answer is a list of objections.
#[derive(Serialize, Deserialize)]
pub struct Inspect {
    pub config: String,
    pub purpose: Purpose,
    pub installation: Installation,
}

/// The version of Kubernetes in the backup that is to be restored, or why the repository cannot be used.
pub type TriedRepository = Result<Option<Version>, String>;

#[derive(Serialize, Deserialize)]
pub struct TryRepository {
    pub config: String,
    /// The files that the host is about to get, by their paths there.
    pub secrets: BTreeMap<String, Vec<u8>>,
    pub if_missing: IfMissing,
    pub backups: WantedBackups,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum IfMissing {
    Fail,
    /// It is created later.
    Pass,
    Create,
}

/// Of this cluster's name.
#[derive(Clone, Serialize, Deserialize)]
pub enum WantedBackups {
    Any,
    None,
    For(RestorePoint),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum RestorePoint {
    #[default]
    Latest,
    At(Timestamp),
    Snapshot(String),
}

/// Of a host that is in the cluster. The answer is a [`Review`].
#[derive(Serialize, Deserialize)]
pub struct ReviewHost {
    pub config: String,
    /// Otherwise the host previews one only if its files differ from what the agent wrote.
    pub is_upgrade_due: bool,
    pub delivery: Delivery,
    pub compares_addons: bool,
}

/// What the host gets before its upgrade.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Delivery {
    /// The cluster's afterwards. During a trial that is not the config's.
    pub version: Version,
    /// That of the last rollout of this `apply`.
    pub last_version: Version,
    pub has_kubelet: bool,
    pub has_images: bool,
}

/// How a host differs from the config, as it is now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Review {
    /// By its kubelet's certificate.
    pub node_name: Option<String>,
    /// What `agent up` would repair.
    pub down: Vec<String>,
    /// One of the agent's services is stopped or out of date.
    pub has_service_due: bool,
    /// Of the files that travel with the config.
    pub files_digest: String,
    pub addons: Vec<String>,
    pub upgrade: Option<Result<Preview, Obstacle>>,
    /// A worker's own, each with its remedy.
    pub faults: Vec<String>,
}

/// What an upgrade would do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Preview {
    /// Apart from the host's copy of the config.
    pub has_changes: bool,
    pub diffs: BTreeMap<PathBuf, String>,
    pub restarts: BTreeSet<String>,
    /// By hand. The upgrade asks before it replaces them.
    pub edited: Vec<PathBuf>,
    pub outage: Option<String>,
    /// If it is the first host of the rollout.
    pub rehearses: bool,
    /// Why not, although one is due.
    pub cannot_rehearse: Option<String>,
}

/// Of the rehearsal of an upgrade.
#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub summary: String,
    /// Each with its remedy, and the risk by which it can be accepted.
    pub findings: Vec<(String, Option<Risk>)>,
    /// As `upgrade --rehearse` prints it.
    pub report: Value,
}

impl Verdict {
    /// The findings that stand. The others become warnings.
    pub fn standing(&self, accepted: &[Risk]) -> Vec<String> {
        let is_accepted = |(_, risk): &&(String, Option<Risk>)| risk.is_some_and(|risk| accepted.contains(&risk));
        let (passed, standing): (Vec<_>, Vec<_>) = self.findings.iter().partition(is_accepted);
        passed.iter().for_each(|(text, _)| events::warn(format!("accepted: {}", text)));
        standing.into_iter().map(|(text, _)| text.clone()).collect()
    }

    pub fn allow_upgrade(&self, accepted: &[Risk]) -> Result<(), Refusal> {
        self.summary.lines().for_each(events::note);
        let standing = self.standing(accepted);
        refuse_unless!(standing.is_empty(), "the rehearsal has found:\n  {}", standing.join("\n  "));
        Ok(())
    }
}

/// Why an upgrade would not begin.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Obstacle {
    pub message: String,
    /// It does not follow from the config, so a repair may remove it.
    pub may_pass: bool,
}

pub struct Consulted<T> {
    pub answer: T,
    pub warnings: Vec<String>,
}

impl Remote {
    /// Runs `agent remote WORD` as a dry run with the request on stdin. A kubeadm or a restic in the scratch folder wins.
    pub async fn consult<T: DeserializeOwned>(
        &self,
        agent: &str,
        word: &str,
        request: &impl Serialize,
    ) -> Result<Consulted<T>> {
        const SCRIPT: &str = r#"PATH=$1:$PATH "$2" remote "$3" --node "$4" --dry-run --output=json 2>&1 || true"#;
        let request = serde_json::to_vec(request)?;
        let printed = self.run(SCRIPT, &[&OWN_SCRATCH, agent, word, &self.name], || input(request.clone())).await?;
        let (events, result): (Vec<_>, Vec<_>) = printed.lines().partition(|line| line.starts_with("{\""));
        let result = result.join("\n");
        let result: Value = serde_json::from_str(&result).with_context(|| format!("its agent has said: {result}"))?;
        if let Some(error) = result["error"].as_str() {
            anyhow::bail!("{error}");
        }
        let events = events.into_iter().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let warnings =
            events.filter(|it| it["event"] == "warning").filter_map(|it| Some(it["message"].as_str()?.into()));
        Ok(Consulted { warnings: warnings.collect(), answer: serde_json::from_value(result)? })
    }
}

/// What `agent maintenance status` says of a host.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Readiness {
    pub cluster: Option<String>,
    pub node: String,
    /// `None` unless it is in maintenance.
    pub end: Option<crate::node::maintenance::End>,
    pub has_rebooted: bool,
    pub leads_etcd: bool,
    pub is_reboot_required: bool,
    /// The run of `agent reboot` that has yet to do this host.
    pub due_for: Option<String>,
}
