//! etcd: who its members are, what a change of them would cost, and the calls that make it.

pub mod backlog;
mod client;
pub mod data;
pub mod hashes;
pub mod last_words;
pub mod lock;
pub mod members;
pub mod pace;
pub mod past;
pub mod records;
pub mod request;
pub mod snapshot;
mod store;
pub mod streams;
pub mod survey;
pub mod throwaway;
pub mod tools;
mod turn;
pub mod v2store;
pub mod versions;
pub mod wal;
pub mod watch;

pub use client::Etcd;
pub use members::{Cluster, Member, MemberStatus};
pub use store::Store;
pub use survey::Survey;
