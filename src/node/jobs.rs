//! The commands that run on this host now: those of the log, and the work that `apply` has started.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::history::{self, Entry, Outcome};
use crate::{base::secrets, host::Host};

/// Of the log.
const LATEST_ENTRIES: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Of its process.
    pub id: i32,
    pub command: String,
    pub user: String,
    pub started: Timestamp,
}

/// Oldest first, and without this process.
pub fn list(host: &Host) -> Result<Vec<Job>> {
    let has_open_entry = history::read(host, LATEST_ENTRIES)?.iter().any(|entry| entry.outcome == Outcome::Running);
    let mut jobs = Vec::new();
    for process in fs::read_dir("/proc")?.flatten().map(|entry| entry.path()) {
        let id = process.file_name().and_then(|name| name.to_str()?.parse::<i32>().ok());
        let Some(id) = id.filter(|id| id.unsigned_abs() != std::process::id()) else { continue };
        let logged = has_open_entry.then(|| open_entry(host, &process)).flatten();
        let logged = logged.map(|entry| Job { id, command: entry.command, user: entry.user, started: entry.time });
        jobs.extend(logged.or_else(|| host.is_own_root().then(|| of_apply(id, &process)).flatten()));
    }
    jobs.sort_by_key(|job| job.started);
    Ok(jobs)
}

/// The ID in an entry's name may be that of a container, so the process is found by the file that it is writing.
fn open_entry(host: &Host, process: &Path) -> Option<Entry> {
    const OPEN_FOR_WRITING: u32 = 0o200;
    let entry_behind = |descriptor: PathBuf| {
        let target =
            fs::read_link(&descriptor).ok().filter(|it| it.parent().is_some_and(|dir| dir.ends_with("log")))?;
        let path = host.locate(Path::new(history::DIR).join(target.file_name()?)).ok()?;
        let (own, open) = (path.metadata().ok()?, descriptor.metadata().ok()?);
        let writes = descriptor.symlink_metadata().ok()?.mode() & OPEN_FOR_WRITING != 0;
        let entry: Entry = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        (writes && (own.dev(), own.ino()) == (open.dev(), open.ino()) && entry.outcome == Outcome::Running)
            .then_some(entry)
    };
    fs::read_dir(process.join("fd")).ok()?.flatten().map(|descriptor| descriptor.path()).find_map(entry_behind)
}

/// The agent in one of the transient services of `apply`.
fn of_apply(id: i32, process: &Path) -> Option<Job> {
    let read = |name: &str| fs::read_to_string(process.join(name)).ok();
    if read("comm")?.trim() != "agent" || !read("cgroup")?.contains("/agent-job-") {
        return None;
    }
    let command = secrets::scrub(Vec::from_iter(read("cmdline")?.split('\0').skip(1)).join(" ").trim());
    let prefix = format!("{}=", crate::base::operator::VARIABLE);
    let user = read("environ")?.split('\0').find_map(|it| it.strip_prefix(&prefix)).unwrap_or("root").to_owned();
    Some(Job { id, command, user, started: process.metadata().ok()?.modified().ok()?.try_into().ok()? })
}
