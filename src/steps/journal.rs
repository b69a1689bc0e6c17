//! Ending another operation's journal.

use crate::{
    driver::{Recovery, Step, Work},
    node::{
        Wanted,
        journal::{Journal, Outcome},
    },
};

/// `Undone` gives the interrupted operation up, and `Done` says that its work is complete.
pub fn close_journal(outcome: Outcome) -> Step {
    let verb = if outcome == Outcome::Done { "finished" } else { "given up" };
    let description = format!("record that the interrupted operation is {verb}");
    Step::new("close-journal", description, Recovery::Keep, async move |Work { session, .. }| {
        Journal::load(session.host())?.map_or(Ok(()), |mut journal| journal.close(session.host(), outcome))?;
        session.host().remove(Wanted::OF_INTENT)
    })
}
