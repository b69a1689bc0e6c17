//! Arguments in; text, JSON and exit codes out.

mod apply;
pub mod args;
mod commands;
mod destroy;
mod diagnostics;
mod fetch_config;
mod fleet;
mod fleet_status;
mod help;
mod jobs;
mod keys;
mod laptop;
mod maintenance;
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
