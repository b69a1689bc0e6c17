//! Runs the agent on a host.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::time::Instant;

use super::{Remote, input, ssh::Disconnected};
use crate::{
    base::{Refusal, events},
    pki,
};

/// For how long a lost connection is tried again.
const RECONNECTING: Duration = Duration::from_secs(120);

pub struct Answer {
    code: i32,
    pub json: Value,
    complaints: String,
}

impl Answer {
    fn new((code, printed, complaints): (i32, String, String)) -> Self {
        Self { code, json: serde_json::from_str(&printed).unwrap_or_default(), complaints }
    }

    pub fn succeeded(self) -> Result<Value> {
        let said = self.json["error"].as_str().unwrap_or(&self.complaints);
        let said = if said.is_empty() { "it was killed, or the host has restarted" } else { said }.to_owned();
        match self.code {
            0 => Ok(self.json),
            3 => Err(Refusal::new(said).into()),
            _ => Err(anyhow::Error::msg(said)),
        }
    }
}

impl Remote {
    /// For a command that changes nothing, or whose result is secret. `words` begin with the agent's path.
    pub async fn ask(&self, words: &[&str]) -> Result<Answer> {
        let words = [words, &["--output=json"]].concat();
        self.exchange(r#"exec "$@""#, &words, input(""), |line| line.starts_with('{')).await.map(Answer::new)
    }

    /// It goes on if the connection or this process ends. Its events become this process's.
    pub async fn perform(&self, words: &[&str], stdin: &[u8]) -> Result<Value> {
        let (id, mut seen, mut lost) = (pki::random_hex(6), 0, None::<Instant>);
        loop {
            let (began, seen_before) = (Instant::now(), seen.to_string());
            let arguments = [&[&*id, &seen_before], words, &["--output=json"]].concat();
            let hear = |line: &str| {
                serde_json::from_str(line).inspect(|event| self.relay(event)).inspect(|_| seen += 1).is_ok()
            };
            match self.exchange(include_str!("job.sh"), &arguments, input(stdin), hear).await {
                Err(error) if error.is::<Disconnected>() => {
                    if lost.is_none() || began.elapsed() > RECONNECTING / 6 {
                        events::warn(format!("{}: {error}; the work there goes on, and SSH is tried again", self.name));
                        lost = Some(Instant::now());
                    }
                    if lost.is_some_and(|since| since.elapsed() > RECONNECTING) {
                        return Err(error)
                            .context("the work there may still be going on; run this again when the host answers");
                    }
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                ended => return Answer::new(ended?).succeeded(),
            }
        }
    }

    fn relay(&self, event: &Value) {
        let text = |key: &str| event[key].as_str().unwrap_or_default();
        let own = |text: &str| format!("{}: {text}", self.name);
        match text("event") {
            "step" if text("state") == "started" => events::note(own(text("description"))),
            "waiting" => events::emit(events::Event::Waiting { what: own(text("what")), seen: text("seen").into() }),
            "progress" => {
                let [done, total, seconds_left] =
                    ["done", "total", "secondsLeft"].map(|key| event[key].as_u64().unwrap_or_default());
                events::emit(events::Event::Progress { message: own(text("message")), done, total, seconds_left });
            }
            "note" => events::note(own(text("message"))),
            "warning" => events::warn(own(text("message"))),
            _ => {}
        }
    }
}
