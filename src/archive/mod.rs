//! Kubernetes objects as they were, read from the backups and the stream. Nothing here changes the cluster.

mod decoder;
mod deletion;
mod encoding;
mod excerpt;
mod family;
mod head;
pub mod hidden;
mod id;
pub mod kinds;
mod lives;
mod lookup;
mod member;
pub mod outline;
mod programs;
mod run;
mod scope;
mod search;
mod source;
mod spans;
mod state;
pub mod undo;

pub use decoder::Decoder;
pub use deletion::Deletion;
pub use encoding::Encoding;
pub use family::{Node, with_dependents};
pub use head::Head;
pub use id::Id;
pub use lives::Life;
pub use programs::Release;
pub use run::Leftover;
pub use scope::{Asked, Scope};
pub use search::Living;
pub use source::{Archive, Which};
pub use spans::{Place, Span};
pub use state::State;
