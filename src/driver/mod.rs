//! The one way that an operation runs: admit, lock, observe, plan, ask, plan again, run, record.

mod drive;
mod plan;
mod proposal;
mod report;
mod runner;
mod work;

pub use drive::drive;
pub use plan::{Plan, Recovery, Step};
pub use proposal::Proposal;
pub use report::{PlannedStep, Report};
pub use runner::run_unjournalled;
pub use work::Work;
