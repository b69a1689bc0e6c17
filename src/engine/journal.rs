//! The durable record of the last operation on this host, from which a rerun knows what it finds.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::events::State;
use crate::host::Host;

pub const PATH: &str = "/var/lib/controlplane-agent/journal.json";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    version: u32,
    pub operation: String,
    /// What a rerun must repeat exactly, such as the backup being restored.
    pub subject: Option<String>,
    pub started: Timestamp,
    pub outcome: Outcome,
    pub steps: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// Under way, killed, or failed with its work still in place.
    Unfinished,
    /// Failed, and took back what it had done.
    Undone,
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub step: String,
    pub state: State,
    pub time: Timestamp,
}

impl Journal {
    /// A rerun of an unfinished operation continues its journal, so that a second kill forgets nothing.
    pub fn begin(host: &Host, operation: &str, subject: Option<String>) -> Result<Self> {
        let earlier = Self::load(host)?.filter(|old| old.is_unfinished(operation) && old.subject == subject);
        Ok(earlier.unwrap_or_else(|| Self {
            version: FORMAT,
            operation: operation.into(),
            subject,
            started: Timestamp::now(),
            outcome: Outcome::Unfinished,
            steps: Vec::new(),
        }))
    }

    pub fn load(host: &Host) -> Result<Option<Self>> {
        host.read(PATH)?.map(|file| read_versioned(PATH, &file.content, FORMAT)).transpose()
    }

    pub fn is_unfinished(&self, operation: &str) -> bool {
        self.outcome == Outcome::Unfinished && self.operation == operation
    }

    pub fn has(&self, step: &str, state: State) -> bool {
        self.steps.iter().any(|entry| entry.step == step && entry.state == state)
    }

    pub(super) fn record(&mut self, step: &str, state: State) {
        self.steps.push(Entry { step: step.into(), state, time: Timestamp::now() });
    }

    pub(super) fn close(&mut self, host: &Host, outcome: Outcome) -> Result<()> {
        self.outcome = outcome;
        self.save(host)
    }

    pub(super) fn save(&self, host: &Host) -> Result<()> {
        host.write_from(PATH, serde_json::to_vec_pretty(self)?.as_slice(), 0o600)
    }
}

/// Reads stored JSON that has a `version`, refusing a newer format before looking at anything else in it.
pub fn read_versioned<T: serde::de::DeserializeOwned>(name: &str, json: &[u8], known: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let damaged = || format!("{name} is damaged");
    let Versioned { version } = serde_json::from_slice(json).with_context(damaged)?;
    ensure!(version <= known, "{name} has format {version}, and this agent knows {known}; use a newer agent");
    serde_json::from_slice(json).with_context(damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version": 1, "operation": "restore", "subject": "4f2a", "outcome": "unfinished",
        "started": "2026-01-01T00:00:00Z",
        "steps": [{"step": "restore-data", "state": "done", "time": "2026-01-01T00:00:01Z"}]}"#;

    #[test]
    fn version_1_opens_and_a_newer_one_is_refused() {
        let journal: Journal = read_versioned(PATH, VERSION_1.as_bytes(), FORMAT).unwrap();
        assert!(journal.is_unfinished("restore") && journal.has("restore-data", State::Done));
        let error = read_versioned::<Journal>(PATH, br#"{"version": 2}"#, FORMAT).unwrap_err();
        assert!(error.to_string().contains("use a newer agent"));
    }
}
