//! What runs for long.

pub mod approver;
