//! What is healthy, what is not, and what to do about it. It only reads.

mod facts;
mod findings;
mod observe;
mod status;
#[cfg(test)]
mod tests;

pub use facts::{Facts, Standing};
pub use findings::Finding;
pub use status::Status;
