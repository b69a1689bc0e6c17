//! What is healthy, what is not, and what to do about it. It only reads.

pub mod causes;
mod components;
mod facts;
mod findings;
mod objects;
mod observe;
mod old_credentials;
mod on_disk;
mod peers;
pub mod repair;
mod repository;
mod restorable;
mod status;
mod streaming;
#[cfg(test)]
mod tests;
mod workloads;

pub use components::failing_pods;
pub use facts::{Component, Facts, Finding, OldCredentials, PartState, Standing, Watch, Workloads};
pub use objects::{Absence, Written, absences};
pub use old_credentials::{Depth, Dropped};
pub use on_disk::{damage, edited};
pub use restorable::{Expected, Lack, Restorable, SEGMENTS_TO_READ, Shortfall};
pub use status::{Status, report};
