//! What is wrong with the repository, the backups and the drills.

use jiff::SignedDuration;

use super::Findings;
use crate::health::facts::{Facts, RepositoryState};

/// A daily backup that runs late is not overdue yet.
const OVERDUE: SignedDuration = SignedDuration::from_hours(26);

impl Findings {
    pub(super) fn backups(&mut self, facts: &Facts) {
        const CORRECT: &str = "correct that, then run `agent backup`";
        let last = facts.records.as_ref().and_then(|records| records.backup.as_ref());
        match &facts.repository {
            RepositoryState::Fails(why) => {
                self.fault("repository", format!("the repository does not open: {why}"), CORRECT)
            }
            // The first backup creates it.
            RepositoryState::Absent(why) if last.is_some() => self.fault("repository", why, CORRECT),
            RepositoryState::Slow => {
                let remedy = "run `agent backup list`, which waits longer and says why";
                self.warn("repository", "the repository has not opened within 4 s", remedy)
            }
            RepositoryState::Unchecked(why) => self.unchecked.push(format!("whether the repository opens: {why}")),
            RepositoryState::Opens | RepositoryState::Absent(_) | RepositoryState::NotConfigured => {}
        }
        if let Some(failed) = facts.failed_backup() {
            let problem = format!("the last backup failed on {}: {}", failed.node, failed.reason);
            self.fault("backup", problem, format!("on {}: {CORRECT}", failed.node));
        }
        if let Some(failed) = facts.failed_drill() {
            let problem = format!("the last drill failed on {}: {}", failed.node, failed.reason);
            let remedy = "run `agent backup`, then `agent backup verify`. If it fails again on damaged data, first run \
                          `agent debug-shell -- restic check --read-data` and do what that says";
            self.fault("drill", problem, remedy);
        }
        match last.map(|backup| facts.now.duration_since(backup.time)) {
            Some(age) if age > OVERDUE => {
                let problem = format!("the last backup is {} h old", age.as_hours());
                self.fault("backup", problem, "run `agent backup`, and look at its timer or CronJob");
            }
            None if facts.records.is_some() && facts.repository == RepositoryState::NotConfigured => {
                let remedy = "set backup.repository in the config, then run `agent backup`";
                self.warn("backup", "no backup is on record, and the config names no repository", remedy);
            }
            None if facts.records.is_some() => self.warn("backup", "no backup is on record", "run `agent backup`"),
            _ => {}
        }
    }
}
