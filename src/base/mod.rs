//! What every layer uses: time, events, waits, refusals, stored formats, and secrets with their one redactor.

pub mod clock;
pub mod events;
pub mod operator;
mod refusal;
pub mod secrets;
pub mod signals;
mod simulated;
pub mod task;
pub mod versioned;
mod wait;

pub use refusal::{Refusal, Usage, first_line};
pub(crate) use refusal::{refuse, refuse_unless};
pub(crate) use simulated::simulated;
pub use wait::{Hopeless, retry, wait_for, within};
