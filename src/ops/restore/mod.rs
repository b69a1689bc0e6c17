//! `restore`: bring the cluster back from a backup, on this host.

mod decide;
mod download;
mod keys;
mod moment;
mod observe;
mod others;
mod own_data;
mod plan;
mod prepare;
mod rehearse;
mod source;
mod succession;
mod target;
mod undo;

use std::collections::BTreeSet;

use anyhow::Result;

use self::{
    decide::{Decision, Resume},
    observe::Observed,
    plan::Prepared,
};
pub use self::{rehearse::rehearse, undo::Selector};
use crate::{
    backup::{Choice, stream::Goal},
    base::events,
    driver::{Proposal, Report, drive},
    node::{Admission, Agent, Command},
};

pub struct Request {
    /// Counts only without a goal.
    pub choice: Choice,
    pub goal: Option<Goal>,
    pub cluster: Option<String>,
    pub timeline: Option<String>,
    /// What stays as it was last.
    pub keep: BTreeSet<Selector>,
    pub replace: bool,
    /// Go on although the cluster still lives.
    pub take_over: bool,
    /// Bring back the backup's keys, also if they have been retired since.
    pub old_keys: bool,
    /// For the dry run in the plan of `apply`, which stops the other hosts before it restores.
    pub others_will_stop: bool,
}

/// A plain `agent restore`, unattended: the latest moment.
impl Default for Request {
    fn default() -> Self {
        let (choice, goal) = (Choice::Newest, Some(Goal::Latest));
        Self {
            choice,
            goal,
            cluster: None,
            timeline: None,
            keep: BTreeSet::new(),
            replace: false,
            take_over: false,
            old_keys: false,
            others_will_stop: false,
        }
    }
}

impl Request {
    /// Whether it names a moment, a backup or a timeline, and may so give up writes that the repository has.
    fn goes_back(&self) -> bool {
        self.goal != Some(Goal::Latest) || self.timeline.is_some()
    }
}

pub async fn run(agent: &Agent, request: Request) -> Result<Report> {
    drive(agent, Command::Restore, async |admission| propose(agent, &request, admission).await).await
}

async fn propose(agent: &Agent, request: &Request, admission: Admission) -> Result<Proposal> {
    let observed = observe::observe(agent, request, admission).await?;
    let prepared = match decide::decide(&observed.facts, request) {
        Decision::FromBackup(resume) => Box::pin(from_backup(agent, request, observed, &resume)).await?,
        Decision::FromHost(restoring) => Box::pin(prepare::from_host(agent, &observed, restoring)).await?,
    };
    Ok(plan::plan(prepared, request))
}

/// The repository is watched for signs of life meanwhile, so that this costs little time.
async fn from_backup(agent: &Agent, request: &Request, mut observed: Observed, resume: &Resume) -> Result<Prepared> {
    let preparing = Box::pin(prepare::from_backup(agent, request, &observed, resume));
    let watching = Box::pin(succession::require_loss(agent, request, &observed, resume));
    let (prepared, grown) = if agent.options.dry_run && request.goes_back() {
        // The operator wants to know what would be undone before the cluster is stopped for it.
        let (prepared, grown) = tokio::join!(preparing, watching);
        let prepared = prepared?;
        prepared.outcome.iter().filter(|_| grown.is_err()).for_each(|it| events::note(it.undo.to_string()));
        (prepared, grown?)
    } else {
        tokio::try_join!(preparing, watching)?
    };
    let Some(streams) = grown else { return Ok(prepared) };
    drop(prepared);
    events::note("the stream has got its last segment only now, so the restore begins again");
    observed.catalog.set_streams(streams);
    Box::pin(prepare::from_backup(agent, request, &observed, resume)).await
}
