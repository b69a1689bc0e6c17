//! The continuous backup: every revision of etcd, in segments beside the repository's backups.
//!
//! A *stream* is one unbroken run of revisions, with its own key. A *base* is a backup that names a stream and holds that
//! key. A restore, or a gap in etcd's history, starts a new stream.

mod batches;
mod buffer;
pub(super) mod bundle;
pub mod drill;
pub mod index;
pub(super) mod location;
mod moment;
mod objects;
mod reader;
pub mod retention;
pub mod segment;
mod sftp;
pub(super) mod storage;
mod streams;
pub mod times;
pub mod windows;
mod writer;

pub use buffer::{Cadence, is_heartbeat};
pub use moment::{Goal, Moment};
pub use reader::{Damage, Reader};
#[cfg(test)]
pub use storage::Listed;
pub use storage::{Stamp, Storage};
pub use streams::Streams;
pub use windows::{Gap, Window};
pub use writer::{Access, ETCD_ROOM, Writer};
