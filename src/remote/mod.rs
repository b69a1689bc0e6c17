//! Other hosts, through the system's `ssh`. It runs on the operator's machine.

mod facts;
mod job;
pub mod parcel;
pub mod questions;
pub mod relay;
mod selection;
mod ssh;
mod turn;

use std::path::Path;

use anyhow::Result;
pub use facts::{Facts, Standing};
use futures::{StreamExt, stream};
pub use selection::Selection;
pub use ssh::{Remote, input};
pub use turn::Turn;

use crate::config::{Config, ListedNode};

/// Connections at a time.
pub const PARALLEL: usize = 32;

/// Gives `work` each listed host, and returns the results in the order of the config.
pub async fn each<T>(
    config: &Config,
    ssh_config: Option<&Path>,
    work: impl AsyncFn(&ListedNode, Remote) -> Result<T>,
) -> Vec<Result<T>> {
    let one = async |node| work(node, Remote::of(node, ssh_config).await?).await;
    stream::iter(config.nodes()).map(one).buffered(PARALLEL).collect().await
}
