//! How much memory the machine has left, and what a process takes of it.

use std::fs;

use anyhow::{Context, Result};

/// In bytes. `None` if the kernel does not tell.
pub fn available() -> Option<u64> {
    field("/proc/meminfo", "MemAvailable:")
}

/// Without the pages of files, which the kernel can take back.
pub fn of_process(id: u32) -> Option<u64> {
    field(&format!("/proc/{id}/status"), "RssAnon:")
}

/// Makes it the first that the kernel kills when memory runs out.
pub fn sacrifice(id: u32) -> Result<()> {
    match fs::write(format!("/proc/{id}/oom_score_adj"), "1000") {
        // It has ended already.
        Err(error) if error.raw_os_error() == Some(nix::libc::ESRCH) => Ok(()),
        other => other.context("cannot set its oom_score_adj"),
    }
}

fn field(file: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let kibibytes: u64 =
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}
