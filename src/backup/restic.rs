//! One run of restic. It retries a failing backend for 15 minutes, so its stderr is watched and the run cut short.

use std::{collections::BTreeMap, io, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Error, Result, anyhow, ensure};
use nix::{
    libc,
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, ChildStdout, Command},
    sync::OnceCell,
    time::{Instant, timeout, timeout_at},
};

use super::{Fault, environment::Environment};
use crate::{
    base::{Meter, Unit, secrets, simulated},
    config::{Version, values::OLDEST_RESTIC},
    host::process::{self, WrongVersion},
};

/// How long one request to the backend may keep failing.
pub(super) const RETRY_PATIENCE: Duration = Duration::from_secs(20);
/// For restic to remove its lock when it is told to stop.
const STOP_GRACE: Duration = Duration::from_secs(3);
const QUICK_LIMIT: Duration = Duration::from_secs(60);
const TRANSFER_LIMIT: Duration = Duration::from_secs(2 * 3600);
const KEPT_LINES: usize = 4;
/// A tenth of the usual share: at the lowest priority a busy host would starve restic while it holds its lock.
const NICENESS: i32 = 10;
const INCOMPLETE: i32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work<'a> {
    /// Little data, so silence means that the backend is gone.
    Quick,
    Download,
    /// Beside a live etcd, so at a low priority; from a staging folder, if it has one.
    Background(Option<&'a Path>),
}

#[derive(Clone)]
pub(super) struct Restic {
    pub environment: Environment,
    pub retry_patience: Duration,
    pub version: OnceCell<Version>,
    /// This host knows that the cluster has left the repository.
    pub is_left: bool,
}

pub struct Output {
    pub stdout: Vec<u8>,
    /// restic's complaints, if it saved a snapshot without being able to read everything.
    pub incomplete: Option<String>,
    /// It printed something on stderr.
    pub warned: bool,
}

impl Restic {
    /// Fails if it is too old.
    pub async fn version(&self) -> Result<Version> {
        let ask = async || process::version(process::command("restic")?.arg("version")).await;
        let found = *self.version.get_or_try_init(ask).await?;
        ensure!(
            found >= OLDEST_RESTIC,
            WrongVersion(format!("restic {found} is too old; install {OLDEST_RESTIC} or later"))
        );
        Ok(found)
    }

    fn command(&self, arguments: &[&str], work: Work) -> Result<Command> {
        let mut command = process::command("restic")?;
        let variables = &self.environment.variables;
        command.envs(variables).env("TZ", "UTC").stdout(Stdio::piped()).stderr(Stdio::piped());
        // The default cache is in a home folder that may be missing or read-only.
        if !variables.contains_key("RESTIC_CACHE_DIR") {
            command.arg("--no-cache");
        }
        // It prints its status then, in spite of `--quiet`.
        if transfer(arguments).is_some() {
            command.env("RESTIC_PROGRESS_FPS", "2");
        }
        if let Work::Background(staging) = work {
            if let Some(staging) = staging {
                command.current_dir(staging).env("TMPDIR", ".");
            }
            // SAFETY: setpriority is a plain system call. If it fails, restic only runs at the usual priority.
            unsafe {
                command.pre_exec(|| {
                    libc::setpriority(libc::PRIO_PROCESS, 0, NICENESS);
                    Ok(())
                })
            };
        }
        process::trace(command.args(arguments));
        Ok(command)
    }

    #[tracing::instrument(name = "child", skip_all, fields(program = "restic", verb = arguments.first()))]
    pub async fn run(&self, arguments: &[&str], work: Work<'_>) -> Result<Output> {
        ensure!(!self.is_left, Fault::Left);
        simulated!(restic(arguments, work).await);
        self.version().await?;
        let mut child = self.command(arguments, work)?.spawn().context("cannot start restic")?;
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("restic has no pipes")?;
        let limit = if work == Work::Quick { QUICK_LIMIT } else { TRANSFER_LIMIT };
        let end = Instant::now() + limit;
        let mut log = Log::default();

        let mut output = Vec::new();
        let read = async { read_output(stdout, transfer(arguments), &mut output).await.map_err(|_| None) };
        let mut lines = BufReader::new(stderr).split(b'\n');
        let watch = async {
            loop {
                let deadline = log.failing_since().map_or(end, |since| end.min(since + self.retry_patience));
                match timeout_at(deadline, lines.next_segment()).await {
                    Ok(Ok(Some(line))) => log.note(&secrets::scrub(&String::from_utf8_lossy(&line)))?,
                    Ok(_) => return Ok(()),
                    Err(_) => {
                        if deadline == end {
                            log.keep(format!("no result within {limit:?}"));
                        }
                        return Err(log.fault.or(Some(Fault::Unreachable)));
                    }
                }
            }
        };
        if let Err(fault) = tokio::try_join!(read, watch) {
            stop(&mut child).await;
            return Err(self.failure(fault, &log, work));
        }

        let status = timeout_at(end, child.wait()).await.context("restic did not exit")??;
        match status.code() {
            Some(0) => Ok(Output { stdout: output, incomplete: None, warned: !log.lines.is_empty() }),
            // Before 0.18 restic cannot be told to leave extended attributes out. The files themselves are whole.
            Some(1) if work == Work::Download && log.only_attributes_failed() => {
                Ok(Output { stdout: output, incomplete: None, warned: true })
            }
            Some(INCOMPLETE) if arguments.first() == Some(&"backup") => {
                Ok(Output { stdout: output, incomplete: Some(log.text()), warned: true })
            }
            code => {
                if log.lines.is_empty() {
                    log.keep(status.to_string());
                }
                Err(self.failure(code.and_then(Fault::from_exit_code).or(log.fault), &log, work))
            }
        }
    }

    fn failure(&self, fault: Option<Fault>, log: &Log, work: Work) -> Error {
        let error = anyhow!("restic, on {}: {}", self.environment.shown(), log.text());
        match fault {
            // A download writes only on this host.
            Some(Fault::Full | Fault::ReadOnly) if work == Work::Download => {
                error.context("cannot store the backup on this host; make room for the staging folder")
            }
            Some(fault) => error.context(fault),
            None => error,
        }
    }
}

/// What a run does, if it moves a backup and can report its progress.
fn transfer(arguments: &[&str]) -> Option<&'static str> {
    match *arguments.first().filter(|_| arguments.contains(&"--json"))? {
        "backup" => Some("uploading the backup"),
        "restore" => Some("downloading the backup"),
        _ => None,
    }
}

/// A line that restic prints during a transfer.
#[derive(Deserialize)]
#[serde(tag = "message_type", rename_all = "snake_case")]
enum Transferring {
    Status {
        #[serde(default, alias = "bytes_restored")]
        bytes_done: u64,
        #[serde(default)]
        total_bytes: u64,
    },
}

/// The status of a transfer becomes events, and is left out of `output`.
async fn read_output(stdout: ChildStdout, transfer: Option<&'static str>, output: &mut Vec<u8>) -> io::Result<()> {
    let (mut stdout, mut meter) = (BufReader::new(stdout), transfer.map(|what| Meter::new(what, Unit::Bytes)));
    loop {
        let start = output.len();
        if stdout.read_until(b'\n', output).await? == 0 {
            return Ok(());
        }
        if let Some(meter) = &mut meter
            && let Ok(Transferring::Status { bytes_done, total_bytes }) = serde_json::from_slice(&output[start..])
        {
            meter.set(bytes_done, total_bytes);
            output.truncate(start);
        }
    }
}

async fn stop(child: &mut Child) {
    if let Some(id) = child.id() {
        // Whatever comes of this, dropping the child kills it.
        _ = kill(Pid::from_raw(id.cast_signed()), Signal::SIGINT);
        _ = timeout(STOP_GRACE, child.wait()).await;
    }
}

/// The gist of restic's stderr, and the requests that it is retrying.
#[derive(Default)]
struct Log {
    lines: Vec<String>,
    failing: BTreeMap<String, Instant>,
    /// The latest, which may have left `lines` since.
    fault: Option<Fault>,
    /// Files whose extended attributes could not be restored.
    attribute_errors: usize,
}

impl Log {
    /// Fails when waiting for restic's retries is of no use.
    fn note(&mut self, line: &str) -> Result<(), Option<Fault>> {
        let line = plain_text(line);
        if line.starts_with("ignoring error for ") && line.contains(": xattr.") {
            self.attribute_errors += 1;
            return Ok(());
        }
        let fault = Fault::from_message(&line);
        self.fault = fault.or(self.fault);
        let Some((request, rest)) = line.split_once(") ").filter(|(request, _)| request.contains('(')) else {
            self.keep(line);
            return Ok(());
        };
        if !rest.starts_with("returned error, retrying") {
            self.failing.remove(request);
            if rest.starts_with("operation successful") {
                self.fault = None;
            }
            self.keep(line);
            return Ok(());
        }
        self.failing.entry(request.to_owned()).or_insert_with(Instant::now);
        // A connection that timed out has had its half minute already.
        let hopeless = line.contains("i/o timeout") && request.starts_with("Stat(<config")
            || matches!(fault, Some(Fault::NoBucket | Fault::Denied | Fault::ReadOnly | Fault::Full));
        let cause = rest.split_once(": ").map_or(rest, |(_, cause)| cause);
        self.keep(format!("{request}): {cause}"));
        if hopeless { Err(fault) } else { Ok(()) }
    }

    fn keep(&mut self, line: String) {
        if !line.is_empty() && !self.lines.contains(&line) {
            self.lines.push(line);
        }
        // The first lines have the cause and the last the verdict; between them come its effects on each file.
        if self.lines.len() > KEPT_LINES {
            self.lines.remove(KEPT_LINES / 2);
        }
    }

    fn only_attributes_failed(&self) -> bool {
        self.lines.last() == Some(&format!("Fatal: There were {} errors", self.attribute_errors))
    }

    fn failing_since(&self) -> Option<Instant> {
        self.failing.values().min().copied()
    }

    fn text(&self) -> String {
        self.lines.join("; ")
    }
}

/// With `--json`, some of restic's errors are JSON and some are not.
fn plain_text(line: &str) -> String {
    let json: Value = serde_json::from_str(line).unwrap_or_default();
    let message = json["message"].as_str().or(json["error"]["message"].as_str()).unwrap_or(line);
    message.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_recovers_is_forgiven() {
        let mut log = Log::default();
        log.note("Save(<data/1a>) returned error, retrying after 1s: connection reset by peer").unwrap();
        log.note("Save(<data/2b>) returned error, retrying after 1s: connection reset by peer").unwrap();
        log.note("Save(<data/1a>) operation successful after 1 retries").unwrap();
        assert!(log.failing_since().is_some());
        log.note("Save(<data/2b>) operation successful after 1 retries").unwrap();
        assert_eq!((log.failing_since(), log.fault), (None, None));
    }

    #[test]
    fn a_refusal_is_not_waited_out() {
        let line = "Stat(<config/>) returned error, retrying after 1s: Stat: Access Denied.";
        assert_eq!(Log::default().note(line), Err(Some(Fault::Denied)));
    }
}
