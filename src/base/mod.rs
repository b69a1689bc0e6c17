//! What every layer uses: time, events, waits, refusals, stored formats, and secrets with their one redactor.

pub mod clock;
pub mod events;
mod meter;
pub mod operator;
mod refusal;
pub mod secrets;
pub mod signals;
mod simulated;
pub mod task;
pub mod versioned;
mod wait;

pub use meter::{Meter, Unit, time_left};
pub use refusal::{Refusal, Usage, first_line};
pub(crate) use refusal::{refuse, refuse_unless};
pub(crate) use simulated::simulated;
pub use wait::{Hopeless, retry, wait_for, within};

/// The release, and the commit that it was built from.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("COMMIT"), ")");
