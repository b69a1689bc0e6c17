//! `restore`: bring the cluster back from a backup, on this host.

mod decide;
mod download;
mod keys;
mod moment;
mod observe;
mod others;
mod plan;
mod prepare;
mod rehearse;
mod source;
mod target;

use anyhow::Result;

use self::decide::Decision;
pub use self::rehearse::rehearse;
use crate::{
    backup::{Choice, stream::Goal},
    driver::{Proposal, Report, drive},
    node::{Admission, Agent, Command},
};

pub struct Request {
    /// Counts only without a goal.
    pub choice: Choice,
    pub goal: Option<Goal>,
    pub cluster: Option<String>,
    pub replace: bool,
    pub keep_keys: bool,
    /// Somebody is there to answer a question.
    pub can_ask: bool,
}

/// A plain `agent restore`, unattended: the latest moment.
impl Default for Request {
    fn default() -> Self {
        let (choice, goal) = (Choice::Newest, Some(Goal::Latest));
        Self { choice, goal, cluster: None, replace: false, keep_keys: false, can_ask: false }
    }
}

pub async fn run(agent: &Agent, request: Request) -> Result<Report> {
    drive(agent, Command::Restore, async |admission| propose(agent, &request, admission).await).await
}

async fn propose(agent: &Agent, request: &Request, admission: Admission) -> Result<Proposal> {
    let observed = observe::observe(agent, request, admission).await?;
    let prepared = match decide::decide(&observed.facts, request) {
        Decision::FromBackup(resume) => Box::pin(prepare::from_backup(agent, request, &observed, &resume)).await?,
        Decision::FromHost(restoring) => Box::pin(prepare::from_host(agent, &observed, restoring)).await?,
    };
    Ok(plan::plan(prepared, request))
}
