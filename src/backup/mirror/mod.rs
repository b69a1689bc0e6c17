//! A mirror: a copy of a repository's files, pulled by a machine for which the cluster has no credential.
//!
//! It needs no password, so it cannot tell a true file from a false one by its content. It goes by the order in which it
//! saw them, by its own clock. It replaces no file, keeps each for a while after the source has dropped it, and stops for
//! good at the first sign that the source has been tampered with.

mod backups;
mod doubt;
mod expiry;
mod growth;
pub mod ledger;
mod link;
mod rewind;
mod segments;
mod service;
mod shrinkage;

pub use expiry::DEFAULT_KEEP;
pub use ledger::{Alarm, Ledger};
pub use link::Mirror;
