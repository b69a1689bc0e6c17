//! Arguments in; text, JSON and exit codes out.

pub mod args;
mod commands;
mod diagnostics;
mod fleet;
mod keys;
mod mirror;
mod objects;
mod progress;
mod rehearsal;
mod repository;
mod show;
mod start;
mod status;
mod time;
mod top;
mod two_clusters;

#[cfg(test)]
pub use commands::{execute, exit_code, options};
pub use start::main;
