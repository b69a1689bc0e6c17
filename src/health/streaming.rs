//! How the continuous backup is doing.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::etcd::{records::Failure, streams::Progress};

/// A streamer reports every 10 s, and its clock may differ from this host's.
const SILENT_SECONDS: f64 = 60.0;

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
        let progress = self.progress.as_ref()?;
        let age = now.duration_since(progress.time).as_secs_f64().max(0.0);
        let is_current = self.streamer.is_some() && age < SILENT_SECONDS;
        Some(progress.lag_seconds() + if is_current { 0.0 } else { age })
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
