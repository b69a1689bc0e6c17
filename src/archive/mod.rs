//! Kubernetes objects as they were, read from the backups and the stream. Nothing here changes the cluster.

mod decoder;
mod encoding;
pub mod hidden;
mod id;
pub mod kinds;
pub mod outline;
mod programs;
mod scope;
mod search;
mod source;
mod spans;
mod state;
pub mod undo;

pub use decoder::Decoder;
pub use encoding::Head;
pub use id::Id;
pub use programs::Release;
pub use scope::{Asked, Scope};
pub use search::Living;
pub use source::{Archive, Which};
pub use spans::{Place, Span};
pub use state::State;
