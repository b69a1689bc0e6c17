//! The Kubernetes API.

mod api;
pub mod nodes;
pub mod records;
pub mod ticket;

#[cfg(test)]
pub use api::Answer;
pub use api::{Api, Credentials, answered, probe};
