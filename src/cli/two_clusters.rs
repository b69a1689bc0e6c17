//! Which commands may run while there are two clusters.

use anyhow::Result;

use super::{
    apply::Remote,
    args::{Backup, Certs, Command, Etcd},
    maintenance::Maintenance,
};
use crate::{
    base::refuse,
    config::Role,
    fleet::{
        Diagnosis, Fence,
        rivals::{self, Verdict},
    },
    node::Agent,
};

#[derive(Debug, PartialEq)]
enum Allowed {
    Always,
    OnTheLaterCluster,
    Never,
}

/// A new command that changes something is refused, unless it is named here.
fn allowed(command: &Command) -> Allowed {
    match command {
        // The ways out. Each checks for itself which clusters answer, and so does `apply`.
        Command::Up(_)
        | Command::Join(_)
        | Command::Stop(_)
        | Command::Reset { .. }
        | Command::Restore { .. }
        | Command::Etcd(Etcd::Recover { .. }) => Allowed::Always,
        // Certificates must never run out, and the operator must be able to look into both clusters.
        Command::Certs(Certs::Renew { .. } | Certs::ExtendCa)
        | Command::Kubeconfig { .. }
        | Command::DebugShell { .. }
        | Command::Jobs { .. }
        | Command::Maintenance(Maintenance::HandOver)
        | Command::History(_) => Allowed::Always,
        Command::Backup { command: Some(Backup::RotatePassword { .. } | Backup::Move { .. }), .. } => Allowed::Never,
        Command::Remote(Remote::Drain { .. } | Remote::DeleteNode { .. } | Remote::UpgradeRuntime) => Allowed::Never,
        Command::Remote(_) => Allowed::Always,
        _ if !command.is_logged() => Allowed::Always,
        // The cluster that stays needs its backups, and an old host needs a backup or a ticket to join it.
        Command::Backup { .. } => Allowed::OnTheLaterCluster,
        Command::Ticket { role, .. } if *role == Role::ControlPlane => Allowed::OnTheLaterCluster,
        _ => Allowed::Never,
    }
}

pub async fn admit(agent: &Agent, command: &Command) -> Result<()> {
    let allowed = allowed(command);
    if allowed == Allowed::Always {
        return Ok(());
    }
    // If the host's files cannot be read, the command itself says so, with the remedy.
    let Ok(Diagnosis { session, .. }) = Diagnosis::find(agent) else { return Ok(()) };
    let Ok(local) = session.local() else { return Ok(()) };
    if let Some(fence) = Fence::in_force(&agent.host, &local)? {
        refuse!("{}; {}", fence.problem(), Fence::REMEDY);
    }
    let Ok(Some(outlook)) = rivals::look(&session).await else { return Ok(()) };
    let is_exempt = allowed == Allowed::OnTheLaterCluster && matches!(outlook.verdict, Verdict::Predecessor(_));
    match outlook.verdict.explain().filter(|_| !is_exempt) {
        Some((problem, remedy)) => refuse!("{problem}; {remedy}"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::{Allowed::*, *};
    use crate::cli::args::Cli;

    #[test]
    fn only_the_ways_out_and_what_must_always_work_run_beside_a_second_cluster() {
        let ways_out = "up,join,stop,reset,restore,etcd recover,certs renew,certs extend-ca,kubeconfig";
        let changes = "upgrade,addons,leave,etcd defrag,etcd remove cp2,rotate all,rotate finish,ticket,certs approve,\
                       undelete cm/a,backup rotate-password --new-password-file f,remote drain w1,adopt,bootstrap";
        for (lines, expected) in [
            (ways_out, Always),
            ("status,log,backup list,rotate status,etcd members,serve,metrics", Always),
            ("backup,backup verify,ticket --role control-plane", OnTheLaterCluster),
            (changes, Never),
        ] {
            for line in lines.split(',') {
                let Cli { command, .. } = Cli::parse_from(["agent"].into_iter().chain(line.split(' ')));
                assert_eq!(allowed(&command), expected, "{line}");
            }
        }
    }
}
