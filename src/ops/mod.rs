//! A folder for each operation. None imports another, and each runs through the driver.

pub mod addons;
pub mod adopt;
pub mod apply;
pub mod backup;
pub mod bootstrap;
pub mod bundle;
pub mod credentials;
pub mod debug_shell;
pub mod defrag;
pub mod history;
pub mod join;
pub mod leave;
pub mod log;
pub mod metrics;
pub mod receive;
pub mod recover;
pub mod render;
pub mod renew;
pub mod restore;
pub mod rotate;
pub mod start;
pub mod status;
pub mod support_bundle;
pub mod undelete;
pub mod up;
pub mod upgrade;
