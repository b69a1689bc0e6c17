//! What the operator lets an upgrade go on with, although a check has found it.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Risk {
    /// Clients still call an API that the new version removes
    Callers,
    /// The starting API server needs a webhook
    Webhooks,
    /// etcd has objects that the new version cannot read
    UnreadObjects,
    /// `status` has a fault of the workloads, the backups or the keys
    Faults,
    /// Skip the rehearsal
    NoRehearsal,
}

impl Risk {
    pub fn option(self) -> String {
        format!("--accept={}", self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default())
    }
}
