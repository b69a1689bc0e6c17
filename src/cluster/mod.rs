//! The Kubernetes API.

mod api;
pub mod kinds;
pub mod leaders;
pub mod marks;
pub mod nodes;
pub mod objects;
pub mod records;
pub mod stored;
pub mod throwaway;
pub mod ticket;
pub mod trust;

#[cfg(test)]
pub use api::Answer;
pub use api::{Api, Credentials, answered, complaint_in, escape, is_blocked, probe};
