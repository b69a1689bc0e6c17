//! What is wrong with the repository, the backups, the drills and the stream.

use jiff::SignedDuration;

use super::Findings;
use crate::{
    etcd::streams::Progress,
    health::{
        facts::{Facts, RepositoryState},
        restorable::{Lack, Shortfall},
    },
};

/// A daily backup that runs late is not overdue yet.
const OVERDUE: SignedDuration = SignedDuration::from_hours(26);

/// Past its bound. A takeover needs about 10 s, and an election of etcd's leader some more.
const LAG_SECONDS: f64 = 30.0;

impl Findings {
    pub(super) fn stream(&mut self, facts: &Facts) {
        const START: &str =
            "run `agent up` on a control-plane host, and read the log of the service agent-streamer there";
        let Some(streaming) = facts.streaming() else { return };
        let (progress, lag) = (streaming.progress.as_ref(), streaming.lag_seconds(facts.now).unwrap_or(0.0));
        let is_late = progress.is_some_and(|it| lag > it.bound_seconds as f64 + LAG_SECONDS);
        for caveat in progress.iter().flat_map(|it| &it.caveats) {
            self.warn("storage", &caveat.problem, &caveat.remedy);
        }
        let failure = streaming.failure.as_ref().filter(|it| facts.now.duration_since(it.time).as_secs() < 60);
        match (&streaming.streamer, progress, failure) {
            (None, _, Some(failed)) => {
                let problem = format!("no host streams the backup, and {} cannot: {}", failed.node, failed.reason);
                self.fault(
                    "stream",
                    problem,
                    format!("on {}: fix that error; the log of the service agent-streamer has details", failed.node),
                );
            }
            (None, ..) if is_late => {
                self.fault("stream", format!("no host has streamed the backup for {lag:.0} s"), START)
            }
            (None, ..) => self.warn("stream", "no host streams the backup yet", format!("if that lasts, {START}")),
            (Some(node), Some(Progress { trouble: Some(trouble), .. }), _) => {
                let problem = format!("the stream is {lag:.0} s behind, as {node} cannot store it: {trouble}");
                self.fault("stream", problem, format!("on {node}: correct that; the stream then goes on by itself"));
            }
            (Some(node), ..) if is_late => {
                let remedy = format!(
                    "on {node}: check the speed of the repository, and read the log of the service agent-streamer"
                );
                self.fault("stream", format!("the stream is {lag:.0} s behind"), remedy);
            }
            _ => {}
        }
    }

    pub(super) fn restorable(&mut self, facts: &Facts) {
        let Some(Shortfall { lack, problem }) = facts.shortfall() else { return };
        let is_streamed = facts.streaming().is_some();
        let remedy = match lack {
            // It has its own warning, and a cluster may be set up before its backups are.
            Lack::Backup if !is_streamed && facts.has_never_been_backed_up() => return,
            Lack::OwnTimeline => {
                let remedy = "run `agent backup settle` if this is the cluster to keep. To take the other timeline, follow \
                              \"A fork in the repository\" in docs/runbooks.md";
                return self.fault("fork", problem, remedy);
            }
            Lack::Listing => "do that, then run `agent backup`",
            Lack::OwnCluster => "give this cluster a repository of its own in the config, then run `agent backup`",
            Lack::Backup | Lack::Segments | Lack::RecentWrites
                if facts.streaming().is_some_and(|it| it.streamer.is_none()) =>
            {
                "no host streams; if that lasts, run `agent up` on a control-plane host"
            }
            Lack::Backup if is_streamed => "the streamer will take a backup; if this persists, run `agent backup`",
            Lack::Backup => "run `agent backup`",
            Lack::BackupData => "run `agent debug-shell -- restic repair index`, then `agent backup`",
            Lack::Segments => "the streamer begins a new stream; if that lasts, run `agent backup`",
            Lack::Unreadable => "correct that; `agent backup list --windows` shows whether it has helped",
            Lack::RecentWrites => "if that lasts, read the log of the service agent-streamer on the host that streams",
            Lack::Unknown => {
                "run `agent status` again on a host that can open the repository, or `agent backup verify`"
            }
        };
        self.fault("restorable", format!("this cluster cannot be restored as it is now: {problem}"), remedy);
    }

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
                self.fault("repository", "the repository does not answer in time", remedy)
            }
            RepositoryState::Unchecked(why) => {
                self.unchecked.push(format!("whether the repository opens and can restore this cluster: {why}"))
            }
            RepositoryState::Opens | RepositoryState::Absent(_) | RepositoryState::NotConfigured => {}
        }
        if facts.has_damaged_repository {
            let remedy = "run `agent debug-shell -- restic check` and do what that says";
            self.warn("repository", "restic finds errors in the repository, so older backups may be damaged", remedy);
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
