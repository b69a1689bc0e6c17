//! Clearing the locks of restic runs that died, and no others.
//!
//! `restic unlock` takes a lock for stale when it is 30 minutes old, or when it has this host's name and no process
//! has its ID. Containers on the host's network share the name but not the IDs, so that test errs both ways: it would
//! clear a live lock of another container, and keep a dead one whose ID is in use again. So the host's whole process
//! table is asked first.

use std::{fs, path::Path};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::restic::{Restic, Work};
use crate::host::Host;

/// A live restic renews its lock every five minutes.
const UNRENEWED: SignedDuration = SignedDuration::from_mins(11);
const EXPIRED: SignedDuration = SignedDuration::from_mins(30);

#[derive(Deserialize)]
struct Lock {
    time: Timestamp,
    exclusive: bool,
    hostname: String,
    pid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Holder {
    /// Old enough to be stale wherever it came from.
    Expired,
    OtherHost,
    /// On this host, and running or not known to be dead.
    Running,
    Dead {
        exclusive: bool,
        /// Whether restic would find some other process under the ID, and signal it.
        id_reused: bool,
    },
}

#[derive(Debug, PartialEq, Eq)]
enum Clear {
    Nothing,
    Stale,
    All,
}

fn decide(holders: &[Holder]) -> Clear {
    let any = |test: fn(&Holder) -> bool| holders.iter().any(test);
    if any(|holder| *holder == Holder::Running) {
        Clear::Nothing
    } else if any(|holder| matches!(holder, Holder::Dead { id_reused: true, .. })) {
        // Nobody gets a lock while an exclusive one stands, so "all" cannot have grown since it was listed.
        let frozen = any(|holder| matches!(holder, Holder::Dead { exclusive: true, .. }));
        if frozen && !any(|holder| *holder == Holder::OtherHost) { Clear::All } else { Clear::Nothing }
    } else if any(|holder| *holder != Holder::OtherHost) {
        Clear::Stale
    } else {
        Clear::Nothing
    }
}

/// Whether a restic on the host has this ID in its own namespace; `None` if the host's processes cannot be seen.
fn restic_runs(host: &Host, pid: u32) -> Option<bool> {
    let table = host.locate("/proc").ok().filter(|table| table.join("1/status").exists())?;
    let pid = pid.to_string();
    let is_holder = |status: String| {
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let own_id = field("NSpid:").or(field("Pid:")).and_then(|ids| ids.split_whitespace().last());
        own_id == Some(&pid)
            && field("Name:").is_some_and(|name| name.contains("restic"))
            && !field("State:").is_some_and(|state| state.starts_with('Z'))
    };
    let processes = fs::read_dir(table).ok()?.flatten();
    Some(processes.filter_map(|process| fs::read_to_string(process.path().join("status")).ok()).any(is_holder))
}

fn holder(host: &Host, lock: &Lock) -> Result<Holder> {
    let age = Timestamp::now().duration_since(lock.time);
    Ok(if age > EXPIRED {
        Holder::Expired
    } else if nix::unistd::gethostname()? != *lock.hostname {
        Holder::OtherHost
    } else if restic_runs(host, lock.pid).unwrap_or(age < UNRENEWED) {
        Holder::Running
    } else {
        Holder::Dead { exclusive: lock.exclusive, id_reused: Path::new(&format!("/proc/{}", lock.pid)).exists() }
    })
}

/// Returns whether there was anything to clear.
pub(super) async fn clear_stale(host: &Host, restic: &Restic) -> Result<bool> {
    let listing = restic.run(&["list", "locks", "--no-lock", "--quiet"], Work::Quick).await?;
    let mut holders = Vec::new();
    for id in String::from_utf8_lossy(&listing.stdout).split_whitespace() {
        let lock = restic.run(&["cat", "lock", id, "--no-lock", "--quiet"], Work::Quick).await;
        // It was released or renewed since the listing, so its holder lives.
        let Some(lock) = lock.ok().and_then(|lock| serde_json::from_slice(&lock.stdout).ok()) else { return Ok(false) };
        holders.push(holder(host, &lock)?);
    }
    let arguments: &[_] = match decide(&holders) {
        Clear::Nothing => return Ok(false),
        Clear::Stale => &["unlock"],
        Clear::All => &["unlock", "--remove-all"],
    };
    restic.run(arguments, Work::Quick).await?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::{Holder::*, *};
    use crate::host::File;

    #[test]
    fn only_locks_of_the_dead_are_cleared() {
        let dead = |exclusive, id_reused| Dead { exclusive, id_reused };
        for (holders, expected) in [
            (vec![], Clear::Nothing),
            (vec![OtherHost], Clear::Nothing),
            (vec![OtherHost, Expired], Clear::Stale),
            (vec![OtherHost, dead(false, false)], Clear::Stale),
            (vec![Running, Expired], Clear::Nothing),
            (vec![dead(true, false)], Clear::Stale),
            (vec![dead(true, true), Expired], Clear::All),
            (vec![dead(true, true), OtherHost], Clear::Nothing),
            (vec![dead(false, true)], Clear::Nothing),
        ] {
            assert_eq!(decide(&holders), expected, "{holders:?}");
        }
    }

    #[test]
    fn a_holder_in_another_container_is_found_by_its_own_id() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        assert_eq!(restic_runs(&host, 7), None);
        host.write("/proc/1/status", &File::public("Name:\tinit\nPid:\t1\nNSpid:\t1\n")).unwrap();
        host.write("/proc/900/status", &File::public("Name:\trestic\nPid:\t900\nNSpid:\t900\t7\n")).unwrap();
        assert_eq!([7, 900, 1].map(|pid| restic_runs(&host, pid)), [Some(true), Some(false), Some(false)]);
    }
}
