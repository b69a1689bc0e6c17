//! The one way that an operation runs: admit, lock, observe, plan, ask, plan again, run, record.

mod consent;
mod drive;
mod plan;
mod proposal;
mod report;
mod runner;
mod work;

pub use consent::Consent;
pub use drive::drive;
pub use plan::{Plan, Recovery, Step};
pub use proposal::Proposal;
pub use report::{PlannedStep, Report};
pub use runner::{report_step, run_unjournalled};
pub use work::Work;
