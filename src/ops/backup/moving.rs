//! `backup move`: go to the repository that the config names, with the history of the one before.

use anyhow::Result;

use crate::{
    driver::{Plan, Proposal, Report, Work, drive},
    fleet::{Session, refusals},
    node::{Agent, Command, Wanted},
    steps::{self, MoveRequest, RepositoryMove},
};

const OPERATION: &str = "backup move";

pub async fn move_repository(agent: &Agent, request: &MoveRequest) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| propose(agent, request).await).await
}

async fn propose(agent: &Agent, request: &MoveRequest) -> Result<Proposal> {
    // With a typo in the file, an earlier config would say where to go.
    Wanted::if_any(agent)?;
    let session = Session::on_control_plane(agent, OPERATION)?;
    let cluster = session.lock_if_held(OPERATION).await?.held()?.clone();
    super::require_member(&session, &cluster)?;
    refusals::alarm(&cluster).map_or(Ok(()), Err)?;
    let moving = RepositoryMove::observe(&session, &cluster, request).await?;
    let steps = moving.leave().into_iter().chain(moving.take_history());
    let plan = steps.fold(Plan::new(OPERATION), |plan, step| plan.then([step]));
    let question = format!("The cluster moves to {}, and will never use {} again.", moving.new, moving.old);
    let done = format!(
        "The cluster has moved to {}. A host whose config still names {} takes no backups.",
        moving.new, moving.old
    );
    let work = Work::with_room(session, steps::room_for_backup(&cluster))?;
    Ok(Proposal::unjournalled(plan, work).asking(Some(question), None).saying(done, ""))
}
