//! Which `etcd` and `etcdutl` beside the agent may work on data of a given minor.
//!
//! Neither program compares its version with the data's before it starts work. The rules here are what 3.5, 3.6 and 3.7
//! did on each other's data; a newer minor must match.

use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::{
    config::{Version, values::OLDEST_ETCDUTL},
    host::process::{self, WrongVersion},
};

const NEWEST_TESTED_MINOR: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Job {
    /// `etcdutl` turns a snapshot into a data folder.
    Unpack,
    /// `etcd` serves an unpacked snapshot, which is then thrown away.
    Read,
    /// `etcd` replays a member's log, and the member's own etcd gets the result.
    Replay,
}

impl Job {
    fn program(self) -> &'static str {
        if self == Self::Unpack { "etcdutl" } else { "etcd" }
    }

    fn fits(self, program: Version, data: Option<Version>) -> bool {
        if self == Self::Unpack && program < OLDEST_ETCDUTL {
            return false;
        }
        let Some(data) = data.filter(|data| data.minor != program.minor) else { return true };
        let (program, data) = (program.minor, data.minor);
        let works = match self {
            Self::Unpack => true,
            // 3.5 does not look at the storage version, and 3.6 refuses a newer one.
            Self::Read => program > data || program == 5,
            // An older etcd refuses the log. 3.7 raises the data to its own version, which the member then refuses.
            Self::Replay => (program, data) == (6, 5),
        };
        works && program.min(data) >= 5 && program.max(data) <= NEWEST_TESTED_MINOR
    }

    /// The program that is named for the data's minor, as in `etcd-3.6`, or else the plain one.
    pub async fn find(self, data: Option<Version>) -> Result<PathBuf> {
        let plain = self.program();
        let of_minor = data.map(|Version { major, minor, .. }| format!("{major}.{minor}"));
        let named = of_minor.as_ref().and_then(|minor| process::find(format!("{plain}-{minor}")));
        let mut command = process::command(named.unwrap_or(plain.into()))?;
        let found = process::version(command.arg(if self == Self::Unpack { "version" } else { "--version" })).await?;
        match of_minor {
            _ if self.fits(found, data) => Ok(command.as_std().get_program().into()),
            Some(minor) if self.fits(found, None) => bail!(WrongVersion(format!(
                "{plain} {found} cannot do this with data of etcd {minor}; put an {plain} {minor} on PATH, as \
                 `{plain}` or as `{plain}-{minor}`"
            ))),
            _ => bail!(WrongVersion(format!("{plain} {found} is too old; install {OLDEST_ETCDUTL} or later"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_job_takes_the_minors_that_were_seen_to_work() {
        // For data of 3.5, 3.6, 3.7 and 3.8.
        for (job, program, fits) in [
            (Job::Unpack, "3.5.9", "----"),
            (Job::Unpack, "3.5.10", "yyy-"),
            (Job::Unpack, "3.7.0", "yyy-"),
            (Job::Unpack, "3.8.0", "---y"),
            (Job::Read, "3.4.30", "----"),
            (Job::Read, "3.5.16", "yyy-"),
            (Job::Read, "3.6.5", "yy--"),
            (Job::Read, "3.7.0", "yyy-"),
            (Job::Replay, "3.5.16", "y---"),
            (Job::Replay, "3.6.5", "yy--"),
            (Job::Replay, "3.7.0", "--y-"),
        ] {
            let fit = |minor| job.fits(program.parse().unwrap(), Some(Version::new(3, minor, 0)));
            let found: String = (5..=8).map(|minor| if fit(minor) { 'y' } else { '-' }).collect();
            assert_eq!(found, fits, "{job:?} by {program}");
        }
    }
}
