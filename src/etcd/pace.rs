//! Reads a busy watch in batches. Waking two threads for each revision would cost far more than storing it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::runtime::{Builder, Handle, Runtime};

/// How long a revision of a busy cluster may wait in the socket.
pub const BATCH: Duration = Duration::from_millis(100);
/// In revisions a second. Below this, exact times cost little.
const BUSY: f64 = 50.0;

/// A thread for one connection. While the cluster is busy, it sleeps before it looks at its socket again.
pub(super) struct Pace {
    runtime: Option<Runtime>,
    pub thread: Handle,
    sleeps: Arc<AtomicBool>,
    rate: Rate,
}

impl Pace {
    pub fn new() -> Result<Self> {
        let sleeps = Arc::new(AtomicBool::new(false));
        let is_due = sleeps.clone();
        let sleep = move || {
            if is_due.load(Ordering::Relaxed) {
                std::thread::sleep(BATCH);
            }
        };
        let runtime = Builder::new_multi_thread().worker_threads(1).on_thread_park(sleep).enable_all().build()?;
        Ok(Self { thread: runtime.handle().clone(), runtime: Some(runtime), sleeps, rate: Rate::since(Instant::now()) })
    }

    pub fn count(&mut self, revisions: usize) {
        self.sleeps.store(self.rate.add(revisions, Instant::now()) > BUSY, Ordering::Relaxed);
    }

    /// Before a request, whose answer must not wait. It lasts until the next [`Self::count`].
    pub fn suspend(&self) {
        self.sleeps.store(false, Ordering::Relaxed);
    }
}

impl Drop for Pace {
    /// A plain drop would block, which async code must not.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

struct Rate {
    began: Instant,
    count: usize,
    last: f64,
}

impl Rate {
    fn since(began: Instant) -> Self {
        Self { began, count: 0, last: 0.0 }
    }

    /// Returns how many came each second, in the last period of a second or more that has ended.
    fn add(&mut self, count: usize, now: Instant) -> f64 {
        self.count += count;
        let seconds = (now - self.began).as_secs_f64();
        if seconds >= 1.0 {
            *self = Self { last: self.count as f64 / seconds, ..Self::since(now) };
        }
        self.last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_busy_second_turns_batches_on_and_a_quiet_one_turns_them_off() {
        let began = Instant::now();
        let mut rate = Rate::since(began);
        for (milliseconds, count, is_busy) in [
            (10, 150, false),
            (1000, 50, true),
            (1500, 0, true),
            (2000, 10, false),
            (2100, 90, false),
            (9000, 1, false),
        ] {
            assert_eq!(rate.add(count, began + Duration::from_millis(milliseconds)) > BUSY, is_busy, "{milliseconds}");
        }
    }
}
