//! This host: its lifecycle, its configs, what was applied to it and what it should have.

pub mod adopted;
mod agent;
pub mod api_servers;
mod applied;
pub mod as_stored;
pub mod audit;
pub mod backup_settings;
pub mod changes;
pub mod delivered;
pub mod fixed;
pub mod history;
pub mod identity;
pub mod inspection;
mod intent;
pub mod jobs;
pub mod journal;
pub mod kubelet;
mod lifecycle;
mod local;
pub mod maintenance;
pub mod parts;
pub mod rehearsal;
pub mod repairs;
pub mod risks;
pub mod rollback;
pub mod running;
pub mod state;
pub mod streamed;
pub mod target;
mod wanted;

pub use agent::{Agent, Options};
pub use applied::Applied;
pub use intent::{Intent, Milestone, Replay, Restoring, Stage};
pub use lifecycle::{Admission, Command, Lifecycle, admit};
pub use local::{Local, require_room};
pub use wanted::{Wanted, config_among};
