//! Work beside the operation's own thread.

use tokio::task::JoinHandle;

use super::simulated;

pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
    simulated!(spawn(work));
    tokio::spawn(work)
}

/// Starts at once, on a thread of its own. It must start no child process.
pub fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    simulated!(blocking(work));
    tokio::task::spawn_blocking(work)
}
