//! The etcd and the API server of a rehearsal. They run only as children of a command, in a network namespace with no
//! way out, and with a certificate of their own in place of the cluster's keys.

mod access;
mod check;
mod isolation;
mod servers;

pub use access::{Access, with_access};
#[cfg(test)]
pub use check::Checked;
pub use check::check;
pub use servers::{DATA_DIR, configure};
