//! Which commands are logged, and which run until they are stopped.

use super::{Backup, Certs, Command, Etcd};
use crate::cli::maintenance::Maintenance;

impl Command {
    /// Whether `agent log` lists it: it changes something, or hands out a credential.
    pub fn is_logged(&self) -> bool {
        if let Self::History(history) = self {
            return history.shows_secrets();
        }
        if let Self::Rotate(rotate) = self {
            return !rotate.only_reads();
        }
        if let Self::Remote(remote) = self {
            return remote.is_logged();
        }
        !matches!(
            self,
            Self::Backup { command: Some(Backup::List { .. } | Backup::Mirror(_)), .. }
                | Self::Apply(_)
                | Self::Bundle(_)
                | Self::Destroy(_)
                | Self::Dismantle(_)
                | Self::Reboot(_)
                | Self::Maintenance(Maintenance::Status)
                | Self::Relay { .. }
                | Self::Jobs { command: None }
                | Self::Status { .. }
                | Self::Log { .. }
                | Self::Top(_)
                | Self::Serve { .. }
                | Self::Metrics { .. }
                | Self::SupportBundle { .. }
                | Self::Render { .. }
                | Self::Config(_)
                | Self::Certs(Certs::Check | Certs::Approve { watch: true })
                | Self::Etcd(Etcd::Members)
                | Self::Completions { .. }
        )
    }

    /// The operation's name, if a signal is its normal end. A stopped unit must not count as failed.
    pub fn endless_operation(&self) -> Option<&'static str> {
        match self {
            Self::Serve { .. } => Some("serve"),
            Self::Backup { command: Some(Backup::Mirror(mirror)), .. } if mirror.is_endless() => Some("backup mirror"),
            Self::Metrics { listen: Some(_), .. } => Some("metrics"),
            Self::Certs(Certs::Approve { watch: true }) => Some("certs approve"),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::cli::args::Cli;

    #[test]
    fn a_signal_is_the_normal_end_only_of_commands_that_have_no_other() {
        for (line, expected) in [
            ("agent serve", Some("serve")),
            ("agent metrics --listen 127.0.0.1:9479", Some("metrics")),
            ("agent certs approve --watch", Some("certs approve")),
            ("agent metrics", None),
            ("agent certs approve", None),
            ("agent backup", None),
        ] {
            assert_eq!(Cli::parse_from(line.split(' ')).command.endless_operation(), expected, "{line}");
        }
    }
}
