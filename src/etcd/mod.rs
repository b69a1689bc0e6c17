//! etcd: who its members are, what a change of them would cost, and the calls that make it.

mod client;
pub mod data;
pub mod lock;
pub mod members;
pub mod records;
pub mod snapshot;
mod survey;
pub mod throwaway;
pub mod tools;
pub mod v2store;
pub mod versions;
mod wal;

pub use client::{Etcd, Store};
pub use members::{Cluster, Member, Pulse};
pub use survey::Survey;
