//! A file an operation. Each observes, plans without side effects, and has the engine run the plan.

pub mod addons;
pub mod adopt;
mod agent;
pub mod approve;
pub mod backup;
pub mod bootstrap;
mod changes;
pub mod credentials;
pub mod debug_shell;
pub mod defrag;
mod fixed;
mod install;
pub mod join;
pub mod leave;
mod local;
pub mod metrics;
mod output;
pub mod recover;
mod refusal;
pub mod render;
pub mod renew;
mod report;
pub mod restore;
mod session;
mod start;
mod state;
pub mod status;
mod steps;
pub mod support_bundle;
mod target;
pub mod up;
pub mod upgrade;
mod worker;

pub use agent::{Agent, Options, Usage};
pub use refusal::Refusal;
pub use report::Report;
