//! The Kubernetes API.

mod api;
pub mod nodes;
pub mod records;
pub mod ticket;

pub use api::{Api, Credentials, answered, probe};
