//! `reset` on a host that holds a rehearsal. Its data is a copy, so there is no question, and no cluster is asked.

use anyhow::Result;

use crate::{
    base::refuse_unless,
    driver::{Plan, Proposal, Recovery, Step, Work},
    fleet::{Diagnosis, Session},
    host::FileSet,
    node::{Agent, rehearsal},
};

pub fn propose_removal(agent: &Agent) -> Result<Proposal> {
    refuse_unless!(!agent.host.is_locked(rehearsal::DIR)?, rehearsal::in_use());
    let remove =
        Step::new("remove-rehearsal", "delete the rehearsal", Recovery::Keep, async |Work { session, .. }| {
            let lock = rehearsal::lock(session.host())?;
            rehearsal::clear(session.host(), &lock)?;
            session.host().remove(rehearsal::DIR)
        });
    // New staging also clears the download that a killed rehearsal has left.
    let work = Work::new(Session::new(agent, Diagnosis::find(agent)?.session.settings, FileSet::new())?)?;
    Ok(Proposal::unjournalled(Plan::new("reset").then([remove]), work).saying("The rehearsal is removed.", ""))
}
