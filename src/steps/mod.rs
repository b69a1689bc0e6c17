//! The steps that several operations share. A step of one operation is in that operation's folder.

mod access;
mod addons;
mod backup;
mod cluster;
mod data;
mod defrag;
mod host;
mod install;
mod journal;
mod lone_member;
mod members;
mod nodes;
mod pods;
mod service;
mod shutdown;
mod stable;
mod swap;
mod timeline;
mod watch;

pub use access::*;
pub use addons::*;
pub use backup::*;
pub use cluster::*;
pub use data::*;
pub use defrag::*;
pub use host::*;
pub use install::*;
pub use journal::*;
pub use lone_member::*;
pub use members::*;
pub use nodes::*;
pub use pods::*;
pub use service::*;
pub use stable::*;
pub use swap::*;
pub use watch::*;
