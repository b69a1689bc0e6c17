//! The simulator: the real commands on scratch roots, with tokio's paused clock, against fakes of all that is outside
//! the agent. See docs/testing.md.

mod alarms;
mod api;
mod background;
mod burial;
mod cases;
mod checks;
mod clients;
#[cfg(feature = "real-programs")]
mod contracts;
mod disaster_cases;
mod disasters;
mod disk;
mod edge;
mod etcd;
mod events;
mod explore;
mod history;
mod keeping;
mod keys;
mod kubeadm;
mod kubelet;
mod ledger;
mod losses;
mod operator;
mod repairs;
mod restic;
mod restorable;
mod rotation;
mod streaming;
mod trials;
mod watch;
mod world;

pub use edge::Edge;
pub use watch::Watched;
