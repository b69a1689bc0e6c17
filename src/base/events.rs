//! The one stream of events that feeds the terminal, the log lines and `--output json`.

use std::sync::OnceLock;

use serde::Serialize;

use super::simulated;

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "event", rename_all = "camelCase")]
pub enum Event {
    Step {
        step: &'static str,
        state: State,
        description: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        seconds: Option<f64>,
    },
    /// A wait has gone on for a while; this is the last thing that it saw.
    Waiting {
        what: String,
        seen: String,
    },
    /// Of work that has gone on for a second or more.
    Progress {
        message: String,
        done: u64,
        total: u64,
        #[serde(rename = "secondsLeft")]
        seconds_left: u64,
    },
    Note {
        message: String,
    },
    Warning {
        message: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Started,
    Done,
    Failed,
}

type Sink = Box<dyn Fn(Event) + Send + Sync>;
static SINK: OnceLock<Sink> = OnceLock::new();

/// The first subscriber of the process gets every event.
pub fn subscribe(sink: impl Fn(Event) + Send + Sync + 'static) {
    SINK.get_or_init(|| Box::new(sink));
}

pub fn emit(event: Event) {
    simulated!(event(event));
    if let Some(sink) = SINK.get() {
        sink(event);
    }
}

pub fn note(message: impl Into<String>) {
    emit(Event::Note { message: message.into() });
}

pub fn warn(message: impl Into<String>) {
    emit(Event::Warning { message: message.into() });
}
