//! The signals that end a command, and the one that must not.

use nix::sys::signal::{self, SigHandler, Signal};
use tokio::signal::unix::{SignalKind, signal as listen};

#[derive(Debug, thiserror::Error)]
#[error("stopped by a signal; run the command again to continue")]
pub struct Stopped;

/// Completes on SIGTERM, SIGINT or SIGHUP. A SIGHUP that was ignored at the start, as under nohup, stays ignored.
pub async fn termination() -> anyhow::Error {
    let wait = async {
        let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        let mut hangup = (!ignore_hangup()).then(|| listen(SignalKind::hangup())).transpose()?;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
        anyhow::Ok(Stopped.into())
    };
    wait.await.unwrap_or_else(|error| error)
}

/// SIGINT and SIGTERM, for a process that passes them on.
pub struct Interruptions([tokio::signal::unix::Signal; 2]);

impl Interruptions {
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self([listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

/// Ctrl-C on the terminal then does not reach that child.
pub fn shield_from_interrupt(command: &mut tokio::process::Command) {
    // SAFETY: signal is async-signal-safe, and this installs no handler.
    unsafe { command.pre_exec(|| Ok(signal::signal(Signal::SIGINT, SigHandler::SigIgn).map(drop)?)) };
}

/// From now on a dropped SSH session ends neither the agent nor its children. Returns whether that was so already.
pub fn ignore_hangup() -> bool {
    // SAFETY: this installs no handler.
    matches!(unsafe { signal::signal(Signal::SIGHUP, SigHandler::SigIgn) }, Ok(SigHandler::SigIgn))
}
