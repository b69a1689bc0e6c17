//! What receivers are told.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    base::{clock, secrets},
    config::Settings,
    health::causes::Cause,
    node::repairs::Attempt,
};

/// One incident.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Alert {
    pub cluster: String,
    /// The host's name, or else the kind. It stays the same while the incident lasts.
    pub subject: String,
    pub host: Option<String>,
    pub kind: String,
    pub problem: String,
    pub remedy: String,
    pub effects: Vec<String>,
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum News {
    Firing,
    Resolved,
    Repaired,
    RepairFailed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub status: News,
    pub time: Timestamp,
    #[serde(flatten)]
    pub alert: Alert,
}

impl Alert {
    pub fn of(cluster: &str, cause: &Cause) -> Self {
        Self {
            cluster: cluster.into(),
            subject: cause.host.as_ref().unwrap_or(&cause.finding.kind).clone(),
            host: cause.host.clone(),
            kind: cause.finding.kind.clone(),
            problem: secrets::scrub(&cause.finding.problem),
            remedy: secrets::scrub(&cause.finding.remedy),
            effects: cause.effects.iter().map(|it| secrets::scrub(it)).collect(),
            since: clock::now(),
        }
    }
}

impl Event {
    pub fn new(status: News, alert: Alert) -> Self {
        Self { status, time: clock::now(), alert }
    }

    /// `None` for one that has not ended.
    pub fn of_repair(settings: &Settings, attempt: &Attempt) -> Option<Self> {
        let (status, result) = match attempt.result.as_ref()? {
            Ok(summary) => (News::Repaired, summary),
            Err(error) => (News::RepairFailed, error),
        };
        let alert = Alert {
            cluster: settings.cluster_name.clone(),
            subject: settings.node.name.clone(),
            host: Some(settings.node.name.clone()),
            kind: "repair".into(),
            problem: secrets::scrub(&attempt.cause),
            remedy: secrets::scrub(result),
            effects: Vec::new(),
            since: attempt.time,
        };
        Some(Self::new(status, alert))
    }

    pub fn headline(&self) -> String {
        let Alert { cluster, host, problem, .. } = &self.alert;
        let news = match self.status {
            News::Firing => "Fault",
            News::Resolved => "Resolved",
            News::Repaired => "Repaired",
            News::RepairFailed => "Repair failed",
        };
        let place = host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        format!("{news} in {cluster}{place}: {problem}")
    }
}
