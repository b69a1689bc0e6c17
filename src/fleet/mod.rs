//! The cluster as a whole: how to reach it, its quorum, its lock, its rollouts and its backups.

mod catalog;
mod diagnosis;
mod fence;
mod former_node;
pub mod kubeconfigs;
mod left;
mod life;
mod lock;
mod lookout;
mod maintenance;
pub mod peers;
mod permit;
pub mod probes;
mod quorum;
pub mod refusals;
pub mod rivals;
mod rollout;
pub mod rotation;
mod session;
mod stream;
mod timeline;

pub use catalog::{BackupState, Catalog, no_repository, repository};
pub use diagnosis::Diagnosis;
pub use fence::Fence;
pub use left::require_writable;
pub use lookout::Lookout;
pub use permit::{Disruption, DisruptionPermit, may_restart, outage};
pub use quorum::Quorum;
pub use rollout::Rollout;
pub use session::Session;
