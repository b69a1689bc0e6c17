//! The servers of a rehearsal. They run only as children of a command, in a network namespace with no way out. Those
//! of a restore have a certificate of their own in place of the cluster's keys.

mod access;
mod check;
mod isolation;
mod objects;
mod servers;
pub mod upgrade;

pub use access::{Access, with_access};
#[cfg(test)]
pub use check::Checked;
pub use check::check;
pub use servers::{DATA_DIR, configure};
