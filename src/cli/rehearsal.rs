//! Which commands run on a host that holds a rehearsal.
//!
//! The driver refuses the others too. But some reach the cluster or the repository before they come to it, or without it.

use anyhow::Result;

use super::args::{Backup, Certs, Command};
use crate::{
    base::refuse_unless,
    node::{Agent, Lifecycle, rehearsal},
};

pub fn admit(agent: &Agent, command: &Command) -> Result<()> {
    // Only root can look, and only root can read the rehearsal or change the host.
    let is_rehearsal = || Lifecycle::read(&agent.host).is_ok_and(|lifecycle| lifecycle == Lifecycle::Rehearsal);
    refuse_unless!(is_harmless(command) || !is_rehearsal(), rehearsal::refusal());
    Ok(())
}

/// A new command is refused until it is listed here.
fn is_harmless(command: &Command) -> bool {
    matches!(
        command,
        Command::Restore { rehearse: true, .. }
            | Command::Reset { .. }
            | Command::DebugShell { .. }
            | Command::Status { .. }
            | Command::Log { .. }
            | Command::Jobs { .. }
            | Command::Dismantle(_)
            | Command::Metrics { .. }
            | Command::SupportBundle { .. }
            | Command::History(_)
            | Command::Top(_)
            | Command::Backup { command: Some(Backup::List { .. } | Backup::Verify(_) | Backup::Mirror(_)), .. }
            | Command::Certs(Certs::Check)
            | Command::Config(_)
            | Command::Render { .. }
            | Command::Bundle(_)
            | Command::Completions { .. }
    )
}
