//! etcd

pub mod snapshot;
