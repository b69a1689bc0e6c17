//! `-v`, `RUST_LOG` and `DEBUG`: what the agent does, on stderr, for whoever looks for a fault in it.

use std::io::Write;

use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt::format::FmtSpan,
    prelude::*,
};

use crate::{
    base::{events, secrets},
    host::process,
};

/// Libraries may log a URL or a header.
struct ScrubbedStderr;

impl Write for ScrubbedStderr {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        super::progress::say(secrets::scrub(&String::from_utf8_lossy(line)).trim_end());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn start(verbosity: u8) {
    if std::env::var("DEBUG").is_ok_and(|value| !["", "0", "false"].contains(&value.as_str())) {
        process::trace_to(events::note);
    }
    let mut targets = Targets::new();
    if let Some(text) = std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty()) {
        match text.parse() {
            Ok(parsed) => targets = parsed,
            Err(error) => events::warn(format!("RUST_LOG is ignored: {error}. It takes a value such as agent=debug")),
        }
    }
    if verbosity > 0 {
        targets = targets
            .with_target(env!("CARGO_CRATE_NAME"), if verbosity == 1 { LevelFilter::INFO } else { LevelFilter::DEBUG });
    }
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| ScrubbedStderr)
        .with_span_events(FmtSpan::CLOSE)
        .with_target(false);
    tracing_subscriber::registry().with(targets).with(lines).init();
}
