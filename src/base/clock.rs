//! The time of day.

use jiff::Timestamp;

use super::simulated;

pub fn now() -> Timestamp {
    simulated!(now());
    Timestamp::now()
}

/// For the name of a folder.
pub fn stamp() -> String {
    now().strftime("%Y%m%dT%H%M%S%.3fZ").to_string()
}

/// How long ago, in the one unit that suits.
pub fn age(time: Timestamp) -> String {
    match now().duration_since(time).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds @ ..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}
