//! Timelines: the histories of one cluster, and which of them counts.
//!
//! A restore or a recovery begins a new timeline. Each backup carries the record of its own, which says how far the other
//! timelines had come when it took their place. One that has come further since has lived on. Then neither replaces the
//! other, and that is a *fork*. Only revisions are compared, so no clock decides.

mod record;
mod stored;

pub use record::{Cause, Ends, Origin, Timeline};
pub use stored::{Extent, Timelines};
