//! Plans, their journalled execution, bounded waits and events. Knows nothing of Kubernetes.

pub mod events;
pub mod journal;
mod plan;
mod run;
mod wait;

pub use plan::{Plan, Recovery, Step};
pub use run::{Performer, run, termination};
pub use wait::{Hopeless, wait_for, within};
