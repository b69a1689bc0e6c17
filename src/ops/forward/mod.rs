//! A command that is typed on the operator's machine, and runs on one host.

mod choose;
mod conversation;
mod files;
mod relay;
mod spare;

pub use choose::{Chosen, Hosts, Needs};
pub use conversation::{Line, converse};
pub use files::Files;
pub use relay::relay;
pub use spare::prepare_rehearsal;
