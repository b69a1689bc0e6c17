//! The operations that `apply` has hosts run.

use super::machine::Machine;
use crate::remote::questions::RestorePoint;

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    Bootstrap,
    Join,
    /// Finishes what was interrupted, starts what is down, and gives the services the new agent.
    Up,
    Upgrade {
        drains: bool,
    },
    /// Replaces the container runtime, runc or the CNI plugins.
    Runtime,
    Addons,
    Backup,
    /// Before a restore on another host.
    Stop,
    Restore(RestorePoint),
    /// A Node or a member that is not in the config.
    Remove(String),
}

/// Its tasks run on their hosts, so many at a time.
pub struct Stage<'a> {
    pub tasks: Vec<(&'a Machine, Task)>,
    pub at_once: usize,
}

impl Task {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Bootstrap => "bootstrap",
            Self::Join => "join",
            Self::Up => "up",
            Self::Upgrade { .. } => "upgrade",
            Self::Runtime => "runtime",
            Self::Addons => "addons",
            Self::Backup => "backup",
            Self::Stop => "stop",
            Self::Restore(_) => "restore",
            Self::Remove(_) => "remove",
        }
    }

    /// Otherwise the host only acts for the cluster, and needs nothing sent for it.
    pub fn changes_host(&self) -> bool {
        !matches!(self, Self::Remove(_) | Self::Backup)
    }

    pub fn describe(&self, host: &Machine) -> String {
        let what = match self {
            Self::Bootstrap => format!("make the new cluster {}", host.settings.cluster_name),
            Self::Join if host.has_data() && !host.is_new() => "set its etcd data aside, and join".into(),
            Self::Join => format!("join as a {}", if host.is_control_plane() { "control plane" } else { "worker" }),
            Self::Up => {
                with_reasons("start what is down or out of date, and finish what was interrupted", &host.review.down)
            }
            Self::Upgrade { drains } => describe_upgrade(host, *drains),
            Self::Runtime if host.is_control_plane() => "upgrade the container runtime's programs".into(),
            Self::Runtime => "drain if needed, and upgrade the container runtime's programs".into(),
            Self::Addons => with_reasons("apply the add-ons", &host.review.addons),
            Self::Backup => "take a backup".into(),
            Self::Stop => "stop its control plane".into(),
            Self::Restore(RestorePoint::Latest) => "restore the latest state in the repository".into(),
            Self::Restore(RestorePoint::At(time)) => format!("restore the cluster as it was at {time}"),
            Self::Restore(RestorePoint::Snapshot(id)) => format!("restore the backup {id}"),
            Self::Remove(name) => return format!("{name}: drain it, and remove it from the cluster"),
        };
        format!("{}: {what}", host.name())
    }
}

fn with_reasons(what: &str, reasons: &[String]) -> String {
    if reasons.is_empty() { what.into() } else { format!("{what} ({})", reasons.join("; ")) }
}

fn describe_upgrade(host: &Machine, drains: bool) -> String {
    let drain = if drains { "drain, and " } else { "" };
    let restarts = host.preview().map(|preview| match Vec::from_iter(preview.restarts.iter().cloned()).join(", ") {
        names if names.is_empty() => "; nothing restarts".into(),
        names => format!("; this restarts {names}"),
    });
    let version = host.settings.kubernetes_version;
    let what = match host.settings.trial.as_ref().filter(|_| host.is_control_plane()) {
        Some(trial) => format!("upgrade to this config, with a trial of {} as {version}", trial.programs),
        None if host.finishes_trial() => format!("finish the trial, and upgrade to {version}"),
        None if host.facts.is_in_trial => format!("go back from the trial to {version}"),
        None => format!("upgrade to this config, with {version}"),
    };
    format!("{drain}{what}{}", restarts.unwrap_or_default())
}
