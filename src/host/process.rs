//! Child processes: a clean environment, a bounded time, the tail of stderr on failure, and no life after the agent's.

use std::{
    ffi::{CString, OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    sync::OnceLock,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::{prctl, signal::Signal};
use tokio::process::Command;

use super::Host;
use crate::{
    base::{secrets, simulated},
    config::Version,
};

/// Flatcar keeps what is installed by hand in `/opt/bin`, which is not on the `PATH` of its services.
pub const HOST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";

/// A program whose version cannot do the job. It is found before the program has done anything.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongVersion(pub String);

/// The caller's `PATH`, and then the usual folders: sudo on RHEL leaves out `/usr/local/bin`.
pub fn search_path() -> OsString {
    let own = std::env::var_os("PATH").filter(|path| !path.is_empty());
    Vec::from_iter(own.into_iter().chain([HOST_PATH.into()])).join(OsStr::new(":"))
}

/// Where a program beside the agent is.
pub fn find(program: impl AsRef<OsStr>) -> Option<PathBuf> {
    simulated!(find(program.as_ref()));
    which::which_in(&program, Some(search_path()), std::env::current_dir().unwrap_or("/".into())).ok()
}

/// The first word of the command's output that is a version.
pub async fn version(command: &mut Command) -> Result<Version> {
    let printed = command.run(Duration::from_secs(30)).await?;
    let found = String::from_utf8_lossy(&printed).split_whitespace().find_map(|word| word.parse().ok());
    found.with_context(|| format!("{} does not print its version; is it the right program?", name(command)))
}

/// A program beside the agent, with an empty environment. Dropping its future kills it.
///
/// The kernel ties a child's death signal to the thread that started it, so never spawn from `spawn_blocking`.
pub fn command(program: impl AsRef<OsStr>) -> Result<Command> {
    let program = program.as_ref();
    let path =
        find(program).ok_or_else(|| anyhow!("cannot find {}; install it, or put it on PATH", program.display()))?;
    Ok(tethered(&path))
}

fn tethered(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", HOST_PATH).stdin(Stdio::null()).kill_on_drop(true);
    // SAFETY: prctl is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    command
}

impl Host {
    /// The host path of one of the host's own programs.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let candidates = HOST_PATH.split(':').map(|dir| Path::new(dir).join(name));
        candidates.into_iter().find(|path| self.locate(path).is_ok_and(|located| located.is_file()))
    }

    /// Like [`command`], for a program of the host, which runs inside the host root.
    pub fn command(&self, name: &str) -> Result<Command> {
        let program = self.find_program(name).with_context(|| format!("the host has no {name}; install it there"))?;
        let mut command = tethered(&program);
        if !self.is_own_root() {
            let root = CString::new(self.root().as_os_str().as_bytes())?;
            // SAFETY: chroot and chdir are async-signal-safe, and their arguments are allocated beforehand.
            unsafe {
                command.pre_exec(move || Ok(nix::unistd::chroot(root.as_c_str()).and(nix::unistd::chdir(c"/"))?))
            };
        }
        Ok(command)
    }
}

pub trait Run {
    /// The outcome, whatever the exit code.
    async fn capture(&mut self, limit: Duration) -> Result<Output>;

    /// The outcome of a success, or an error with the end of stderr.
    async fn succeed(&mut self, limit: Duration) -> Result<Output>;

    /// The stdout of a success.
    async fn run(&mut self, limit: Duration) -> Result<Vec<u8>> {
        Ok(self.succeed(limit).await?.stdout)
    }
}

impl Run for Command {
    #[tracing::instrument(name = "child", skip_all, fields(program = name(self)))]
    async fn capture(&mut self, limit: Duration) -> Result<Output> {
        simulated!(run(self.as_std()).await);
        trace(self);
        let name = name(self);
        tokio::time::timeout(limit, self.output())
            .await
            .map_err(|_| anyhow!("{name} did not finish within {limit:?}"))?
            .with_context(|| format!("cannot start {name}"))
    }

    async fn succeed(&mut self, limit: Duration) -> Result<Output> {
        let output = self.capture(limit).await?;
        if !output.status.success() {
            bail!("{} failed ({}):\n{}", name(self), output.status, tail(&output.stderr, 15));
        }
        Ok(output)
    }
}

fn name(command: &Command) -> String {
    Path::new(command.as_std().get_program()).file_name().unwrap_or_default().display().to_string()
}

static TRACE: OnceLock<fn(String)> = OnceLock::new();

/// From now on each child is announced to `sink`.
pub fn trace_to(sink: fn(String)) {
    TRACE.get_or_init(|| sink);
}

/// For a child that is started other than by [`Run`].
pub fn trace(command: &Command) {
    tracing::debug!("running {}", shown(command));
    TRACE.get().inspect(|sink| sink(format!("running {}", shown(command))));
}

/// Without its environment, logins in URLs, or the arguments of a program that the operator named.
fn shown(command: &Command) -> String {
    const OURS: &[&str] =
        &["kubeadm", "restic", "etcd", "helm", "kubectl", "systemctl", "systemd-run", "journalctl", "rc-", "sysctl"];
    let name = name(command);
    if !OURS.iter().any(|ours| name.starts_with(ours)) {
        return format!("{name} (arguments hidden)");
    }
    let words = command.as_std().get_args().map(|word| format!(" {}", word.display()));
    name + &secrets::scrub(&words.collect::<String>())
}

/// The last lines of a program's output, scrubbed.
pub fn tail(output: &[u8], lines: usize) -> String {
    let text = secrets::scrub(&String::from_utf8_lossy(output));
    let all: Vec<_> = text.trim_end().lines().collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_shows_no_secret() {
        for (program, argument, expected) in [
            (
                "/bin/helm",
                "--repo=https://me:hunter2@charts/a?key=hunter2",
                "helm --repo=https://(hidden)@charts/a?(hidden)",
            ),
            ("/bin/echo", "hunter2", "echo (arguments hidden)"),
            ("/bin/restic", "snapshots", "restic snapshots"),
        ] {
            assert_eq!(shown(Command::new(program).arg(argument).env("RESTIC_PASSWORD", "hunter2")), expected);
        }
    }
}
