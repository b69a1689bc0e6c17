//! The durable record of the last operation on this host, from which the next command knows what it finds.

mod version1;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Intent, Milestone};
use crate::{
    base::{
        clock,
        events::State,
        versioned::{self, Unreadable},
    },
    host::Host,
};

pub const PATH: &str = "/var/lib/controlplane-agent/journal.json";
const FORMAT: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Journal {
    version: u32,
    /// Its name, for people and for `apply`.
    pub operation: String,
    /// What it is about and how far it has come.
    pub intent: Intent,
    /// The SHA-256 of the config that it applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config: Option<String>,
    pub started: Timestamp,
    pub outcome: Outcome,
    /// What has run. No decision depends on these names.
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
    pub fn new(operation: &str, intent: Intent) -> Self {
        let (operation, started) = (operation.into(), clock::now());
        Self {
            version: FORMAT,
            operation,
            intent,
            config: None,
            started,
            outcome: Outcome::Unfinished,
            steps: Vec::new(),
        }
    }

    pub fn load(host: &Host) -> Result<Option<Self>> {
        Ok(host.read(PATH)?.map(|file| Self::parse(&file.content)).transpose()?)
    }

    /// One of an earlier format is migrated in memory, and stays as it is on disk until it is saved.
    pub fn parse(json: &[u8]) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Format {
            version: u32,
        }
        match versioned::read::<Format>(PATH, json, FORMAT)?.version {
            FORMAT => versioned::read(PATH, json, FORMAT),
            _ => version1::migrate(json),
        }
    }

    pub fn unfinished(&self) -> Option<&Intent> {
        (self.outcome == Outcome::Unfinished).then_some(&self.intent)
    }

    pub fn has_failed(&self) -> bool {
        self.steps.iter().any(|entry| entry.state == State::Failed)
    }

    pub fn record(&mut self, step: &str, state: State, milestone: Option<Milestone>) {
        if let Some(milestone) = milestone.filter(|it| it.counts_at() == state) {
            self.intent.reach(milestone);
        }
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::{Replay, Restoring, Stage};

    #[test]
    fn the_intent_is_stored_as_data_and_the_names_of_steps_mean_nothing() {
        let restoring = Restoring { replay: Replay::ToRevision(7), keeps_keys: true, ..Restoring::of("ab12") };
        let mut journal = Journal::new("restore", Intent::restore(restoring.clone()));
        journal.record("renamed", State::Started, Some(Milestone::PlacingData));
        journal.record("swap", State::Done, None);
        journal.record("start", State::Failed, Some(Milestone::FilesInPlace));
        let stored = serde_json::to_value(&journal).unwrap();
        let expected = json!({"backup": "ab12", "replay": {"toRevision": 7}, "keepsKeys": true});
        assert_eq!(stored["intent"], json!({"restore": {"restoring": expected, "stage": "placing"}}));
        // An agent that knows only format 1 refuses it, and does not take it for damaged and replace it.
        let text = stored.to_string();
        assert!(matches!(versioned::read::<()>(PATH, text.as_bytes(), 1), Err(Unreadable::Newer { .. })));
        assert_eq!(Journal::parse(text.as_bytes()).unwrap().intent, Intent::restore(restoring).at(Stage::Placing));
    }
}
