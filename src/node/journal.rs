//! The durable record of the last operation on this host, from which the next command knows what it finds.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    base::{clock, events::State, versioned},
    host::Host,
};

pub const PATH: &str = "/var/lib/controlplane-agent/journal.json";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    version: u32,
    pub operation: String,
    /// What a rerun must repeat exactly, such as the backup being restored.
    pub subject: Option<String>,
    /// The SHA-256 of the config that it applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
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
    pub fn new(operation: &str, subject: Option<String>) -> Self {
        let (operation, started) = (operation.into(), clock::now());
        Self {
            version: FORMAT,
            operation,
            subject,
            config: None,
            started,
            outcome: Outcome::Unfinished,
            steps: Vec::new(),
        }
    }

    pub fn load(host: &Host) -> Result<Option<Self>> {
        Ok(host.read(PATH)?.map(|file| versioned::read(PATH, &file.content, FORMAT)).transpose()?)
    }

    pub fn has_failed(&self) -> bool {
        self.steps.iter().any(|entry| entry.state == State::Failed)
    }

    pub fn record(&mut self, step: &str, state: State) {
        self.steps.push(Entry { step: step.into(), state, time: clock::now() });
    }

    pub fn close(&mut self, host: &Host, outcome: Outcome) -> Result<()> {
        self.outcome = outcome;
        self.save(host)
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        host.write_from(PATH, serde_json::to_vec_pretty(self)?.as_slice(), 0o600)
    }
}
