//! The progress of long work, with the time that is left.

use std::time::Duration;

use indicatif::HumanBytes;
use tokio::time::Instant;

use super::events::{Event, emit};

/// Work that ends sooner shows nothing.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    Items(&'static str),
}

pub struct Meter {
    what: &'static str,
    unit: Unit,
    began: Instant,
    reported: Instant,
}

impl Meter {
    pub fn new(what: &'static str, unit: Unit) -> Self {
        let began = Instant::now();
        Self { what, unit, began, reported: began }
    }

    /// It may be called at any rate.
    pub fn set(&mut self, done: u64, total: u64) {
        if let Some(event) = self.due(done, total) {
            emit(event);
        }
    }

    fn due(&mut self, done: u64, total: u64) -> Option<Event> {
        if done == 0 || done >= total || self.reported.elapsed() < INTERVAL {
            return None;
        }
        self.reported = Instant::now();
        let seconds_left = (self.began.elapsed().as_secs_f64() * (total - done) as f64 / done as f64).ceil() as u64;
        let amount = match self.unit {
            Unit::Bytes => format!("{} of {}", HumanBytes(done), HumanBytes(total)),
            Unit::Items(name) => format!("{done} of {total} {name}"),
        };
        let message = format!("{}: {amount}, {}", self.what, time_left(seconds_left));
        Some(Event::Progress { message, done, total, seconds_left })
    }
}

/// The last part of a progress message.
pub fn time_left(seconds: u64) -> String {
    match seconds {
        ..120 => format!("about {seconds} s left"),
        _ => format!("about {} min left", seconds.div_ceil(60)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_long_work_is_reported_and_at_most_once_a_second() {
        let mut meter = Meter::new("writing", Unit::Items("objects"));
        for (milliseconds, done, expected) in [
            (900, 1, None),
            (100, 0, None),
            (1000, 10, Some("writing: 10 of 1000 objects, about 4 min left")),
            (500, 100, None),
            (500, 250, Some("writing: 250 of 1000 objects, about 9 s left")),
            (5000, 1000, None),
            (5000, 1001, None),
        ] {
            tokio::time::advance(Duration::from_millis(milliseconds)).await;
            let event = serde_json::to_value(meter.due(done, 1000)).unwrap();
            assert_eq!(event["message"].as_str(), expected, "{done}");
        }
    }
}
