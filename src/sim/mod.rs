//! The simulator: the real commands on scratch roots, with tokio's paused clock, against fakes of all that is outside
//! the agent. See docs/testing.md.

mod api;
mod cases;
mod checks;
#[cfg(feature = "real-programs")]
mod contracts;
mod disk;
mod edge;
mod etcd;
mod events;
mod explore;
mod history;
mod keys;
mod kubeadm;
mod kubelet;
mod operator;
mod restic;
mod rotation;
mod stream_edge;
mod streaming;
mod world;

pub use edge::Edge;
