//! How the continuous backup is doing.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::etcd::{records::Failure, streams::Progress};

#[derive(Clone, Debug, Default)]
pub struct Streaming {
    /// The host that holds the lease.
    pub streamer: Option<String>,
    /// Its last report, or that of the host before it.
    pub progress: Option<Progress>,
    /// Why some host could not become the streamer.
    pub failure: Option<Failure>,
}

impl Streaming {
    /// How many seconds of writes may be missing from the repository. `None` if no host has ever streamed.
    pub fn lag_seconds(&self, now: Timestamp) -> Option<f64> {
        Some(self.progress.as_ref()?.lag_at(now, self.streamer.is_some()))
    }

    pub fn json(&self, now: Timestamp) -> Value {
        let progress = self.progress.as_ref();
        json!({
            "streamer": self.streamer, "lagSeconds": self.lag_seconds(now),
            "boundSeconds": progress.map(|it| it.bound_seconds), "hasBase": progress.map(|it| it.has_base),
            "storedRevision": progress.and_then(|it| it.stored_revision),
        })
    }
}
