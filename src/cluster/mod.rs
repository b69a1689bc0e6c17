//! The Kubernetes API.

mod api;
pub mod leaders;
pub mod marks;
pub mod nodes;
pub mod objects;
pub mod records;
pub mod ticket;

#[cfg(test)]
pub use api::Answer;
pub use api::{Api, Credentials, answered, is_blocked, probe};
