//! Backups in a restic repository: what goes into one, which to restore, which to keep, and proof that one restores.

pub mod catalog;
mod collect;
mod copy;
pub mod drill;
mod entry;
mod environment;
mod fault;
pub mod format;
pub mod history;
mod init;
mod left;
mod listing;
mod locks;
pub mod mirror;
mod ownership;
mod password;
mod repository;
pub mod restic;
pub mod retention;
pub mod stream;
pub mod timeline;

pub use catalog::Choice;
pub use collect::{collect, encryption_config_path, keys_digest, named_by, pki_dir, referenced};
pub use entry::Entry;
pub use environment::NoPassword;
pub use fault::{Fault, Growth};
pub use format::{Contents, FORMAT, Manifest, MemberRecord, Reason, SNAPSHOT_FILE, stage};
pub use left::{Left, plain_location};
pub use listing::Listing;
pub use ownership::Ownership;
pub use repository::Repository;

#[cfg(all(test, feature = "real-programs"))]
mod tests;
