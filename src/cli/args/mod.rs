//! The command line.

mod backup;
mod groups;
mod kinds;

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

pub use self::{
    backup::{Backup, OneBackup, WhichBackup},
    groups::{Certs, Config, Etcd},
};
use super::{
    apply,
    destroy::{Destroy, Dismantle},
    fleet,
    jobs::Jobs,
    keys::Rotate,
    maintenance::{Maintenance, Reboot},
    objects::{History, Undelete},
    progress::Output,
    top::Top,
};
use crate::{
    config::{Role, parse_duration},
    node::parts::Part,
    ops::restore::Selector,
};

/// Bootstraps, joins, upgrades, backs up and restores kubeadm control planes.
#[derive(Parser)]
#[command(name = "agent", version = crate::base::VERSION, max_term_width = 110)]
#[command(after_help = "On your own machine, beside agent.yaml, a command runs on a host over SSH; see --on.\n\
    Exit codes: 0 done or nothing to do, 1 failed, 2 bad usage or config, 3 refused as unsafe.")]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// The config [default: ./agent.yaml on your own machine, and /etc/kubernetes/agent.yaml on a host]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Run on this host, over SSH [default: on your own machine, a healthy control-plane host]
    #[arg(long, global = true, value_name = "HOST")]
    pub on: Option<String>,
    /// Run on this machine, although it is not a host of the config
    #[arg(long, global = true)]
    pub here: bool,
    /// In place of ~/.ssh/config
    #[arg(long, global = true, value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
    /// Where the host's root is mounted
    #[arg(long, global = true, value_name = "DIR", env = "HOSTFS", hide_env_values = true, default_value = "/")]
    pub host_root: PathBuf,
    /// The kubeadm to run [default: the one under `components`, or on PATH]
    #[arg(long, global = true, value_name = "PATH")]
    pub kubeadm: Option<PathBuf>,
    /// Which entry under `nodes` this host is [default: by its host name]
    #[arg(long, global = true, value_name = "NAME")]
    pub node: Option<String>,
    /// With json, the result goes to stdout as one document and events to stderr as lines
    #[arg(long, short, global = true, value_enum, default_value_t)]
    pub output: Output,
    /// Show the plan, and change nothing
    #[arg(long, global = true)]
    pub dry_run: bool,
    /// Answer questions with yes; it overrides no refusal
    #[arg(long, short, global = true)]
    pub yes: bool,
    /// Log each step and child process with its time; twice, each request too
    #[arg(long, short, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
}

#[derive(Subcommand)]
pub enum Command {
    /// From your own machine, bring every host under `nodes` to the config over SSH
    #[command(after_help = "Example: agent apply --config agent.yaml --kubeconfig-out admin.conf")]
    Apply(apply::Apply),
    /// Write one file with the programs, images and charts that `apply` needs without internet
    #[command(after_help = "Example: agent bundle --config agent.yaml --out prod.tar")]
    Bundle(fleet::Bundle),
    #[command(subcommand, hide = true)]
    Remote(apply::Remote),
    /// From your own machine, remove the cluster and all that `apply` has put on its hosts
    #[command(after_help = "Example: agent destroy --dry-run")]
    Destroy(Destroy),
    #[command(subcommand, hide = true)]
    Dismantle(Dismantle),
    /// From your own machine, patch and reboot the hosts one after the other
    #[command(after_help = "Example: agent reboot --run 'apt-get update && apt-get -y upgrade' --if-required")]
    Reboot(Reboot),
    /// Take this host out of service for work by hand, and back
    #[command(subcommand, after_help = "Example: agent maintenance begin --on cp2")]
    Maintenance(Maintenance),
    /// Repair now what this host would repair by itself
    #[command(after_help = "Example: agent repair --dry-run")]
    Repair,
    /// The host's end of a command that is typed on another machine
    #[command(hide = true)]
    Relay {
        #[arg(long)]
        check_health: bool,
    },
    /// List the commands that are running, or cancel one
    #[command(after_help = "Example: agent jobs")]
    Jobs {
        #[command(subcommand)]
        command: Option<Jobs>,
    },
    /// Do whichever of bootstrap, join and restore this host needs, or nothing
    #[command(after_help = "Example: agent up --node cp2")]
    Up(Joining),
    /// Make a new cluster on this host
    #[command(after_help = "Example: agent bootstrap --dry-run")]
    Bootstrap(SkipAddons),
    /// Add this host, with the PKI from the newest backup or by a ticket
    #[command(after_help = "Example: agent join --ticket ticket.yaml")]
    Join(Joining),
    /// Bring the cluster back on this host, by default to the last moment that was stored
    #[command(after_help = "Example: agent restore --at '10m ago' --keep namespace/payments --dry-run")]
    #[command(group(clap::ArgGroup::new("moment").args(["at", "revision", "snapshot", "before"])))]
    Restore {
        #[command(flatten)]
        which: WhichBackup,
        /// That moment of the continuous backup: 2026-03-01T12:00:00Z, local time as in 13:00:30, or '10m ago'
        #[arg(long, value_name = "TIME", conflicts_with_all = ["snapshot", "before"])]
        at: Option<String>,
        /// That revision of etcd
        #[arg(long, value_name = "N", conflicts_with_all = ["snapshot", "before", "at"], value_parser = clap::value_parser!(i64).range(1..))]
        revision: Option<i64>,
        /// Leave this as it was last, with what it needs: namespace/NAME, KIND/NAME, NAMESPACE/KIND/NAME or KIND. May be repeated
        #[arg(long, value_name = "SELECTOR", value_delimiter = ',', requires = "moment")]
        keep: Vec<Selector>,
        /// The namespace of what --keep names [default: `default` for one object, and all for a kind]
        #[arg(long, short, value_name = "NAME", requires = "keep")]
        namespace: Option<String>,
        /// Set this host's etcd data aside
        #[arg(long)]
        replace: bool,
        /// After a rotation: bring back the retired keys that this backup had. Leaked credentials then work again
        #[arg(long)]
        old_keys: bool,
        /// Keep today's keys, which is the default
        #[arg(long, hide = true, conflicts_with = "old_keys")]
        keep_keys: bool,
        /// Continue although the repository shows that the cluster is still running
        #[arg(long)]
        take_over: bool,
        /// Only rehearse, on a spare host: write nothing to the repository, and contact no other host
        #[arg(long, conflicts_with_all = ["replace", "take_over"])]
        rehearse: bool,
        /// With --rehearse --on: use FILE for PATH, a secret that the config names [default: a control-plane host's]
        #[arg(long = "secret", value_name = "PATH=FILE", requires = "rehearse", value_parser = fleet::parse_secret)]
        lent_secrets: Vec<(String, PathBuf)>,
    },
    /// Bring back a deleted namespace or object, and change nothing else
    #[command(after_help = "Example: agent undelete namespace/shop --dry-run")]
    Undelete(Undelete),
    /// List the changes of objects, with who made them; or show and compare objects as they were
    #[command(after_help = "Example: agent history -n shop --since '1h ago' --deleted")]
    History(History),
    /// Show which kinds, namespaces and writers fill etcd; it works under NOSPACE, and with no API server
    #[command(after_help = "Example: agent top --since 1h")]
    Top(Top),
    /// Take this host to the config's version and settings
    #[command(alias = "node-upgrade", after_help = "Example: agent upgrade --dry-run")]
    Upgrade {
        /// Evict this host's pods before its kubelet changes
        #[arg(long)]
        drain: bool,
        /// Only start the config's programs on a copy of the data, and report what would break
        #[arg(long, conflicts_with = "drain")]
        rehearse: bool,
        /// Go on although a check before a new minor finds this
        #[arg(long, value_name = "RISK", value_delimiter = ',')]
        accept: Vec<crate::node::risks::Risk>,
        #[command(flatten)]
        addons: SkipAddons,
    },
    /// Take a backup, or create, list, verify or pin them
    #[command(after_help = "Example: agent backup")]
    Backup {
        /// A note that `backup list` shows beside this backup
        #[arg(long, value_name = "TEXT", value_parser = backup::parse_label)]
        label: Option<String>,
        #[command(subcommand)]
        command: Option<Backup>,
    },
    /// Say what is healthy, what is not, and what to do; exits 1 on a fault
    #[command(after_help = "Example: agent status --wait")]
    Status {
        /// Until it is healthy, at most for recovery.patience
        #[arg(long)]
        wait: bool,
        /// From your own machine, ask every host under `nodes` over SSH
        #[arg(long)]
        all: bool,
    },
    /// List who ran which command on which host, and how it ended
    #[command(after_help = "Example: agent log --limit 20")]
    Log {
        /// How many of the latest entries
        #[arg(long, short = 'n', value_name = "COUNT", default_value = "100")]
        limit: usize,
    },
    /// Stream the backup, report to other hosts and approve certificates, as the host's services do
    #[command(after_help = "Example: agent serve")]
    Serve {
        /// Run only this part, as each of the host's services does [default: control and streamer]
        #[arg(long)]
        part: Option<Part>,
    },
    /// Print Prometheus metrics of backups, certificates and etcd
    #[command(after_help = "Example: agent metrics --textfile /var/lib/node_exporter/controlplane-agent.prom")]
    Metrics {
        /// Write them to this file, for the node exporter
        #[arg(long, value_name = "PATH", conflicts_with = "listen")]
        textfile: Option<PathBuf>,
        /// Keep serving /metrics at this address, as in 127.0.0.1:9479 or [::]:9479
        #[arg(long, value_name = "ADDR")]
        listen: Option<std::net::SocketAddr>,
    },
    /// Open a shell with kubectl, etcdctl and restic ready
    #[command(alias = "debug_shell", after_help = "Example: agent debug-shell -- etcdctl endpoint status --cluster")]
    DebugShell {
        /// From a container, enter the host's namespaces
        #[arg(long)]
        host: bool,
        /// Run this instead of a shell, and exit with its code
        #[arg(last = true)]
        command: Vec<std::ffi::OsString>,
    },
    /// Pack status, journal, manifests and logs into one archive, without secrets
    #[command(after_help = "Example: agent support-bundle --out cp1.tar.gz")]
    SupportBundle {
        /// [default: support-HOST-TIME.tar.gz]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Apply the config's add-ons
    #[command(after_help = "Example: agent addons")]
    Addons,
    /// Take over a running kubeadm cluster: write its config, and restart nothing
    #[command(after_help = "Example: agent adopt --dry-run")]
    Adopt {
        /// First turn a control plane that runs as DaemonSets into static pods; this does restart it
        #[arg(long)]
        self_hosted: bool,
    },
    /// Write what this host would get into a folder
    #[command(after_help = "Example: agent render --config agent.yaml --node cp1 --out rendered")]
    Render {
        /// The folder to write into; other files in it stay
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        /// For a host that is not under `nodes`: control-plane or worker
        #[arg(long)]
        role: Option<Role>,
    },
    /// Check the config, print its schema, or get it back from a backup
    #[command(subcommand, after_help = "Example: agent config check --config agent.yaml")]
    Config(Config),
    /// Check, renew and approve certificates
    #[command(subcommand, after_help = "Example: agent certs check")]
    Certs(Certs),
    /// Replace the cluster's CAs and keys while it serves
    #[command(after_help = "Example: agent rotate all")]
    Rotate(Rotate),
    /// Print a kubeconfig, by default for an admin
    #[command(after_help = "Example: agent kubeconfig --user ci --group deployers --ttl 8h")]
    Kubeconfig {
        /// [default: CLUSTER-admin, in kubeadm:cluster-admins]
        #[arg(long)]
        user: Option<String>,
        /// May be repeated
        #[arg(long)]
        group: Vec<String>,
        /// [default: certificates.validity]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// List the issued kubeconfigs that still work, and issue none
        #[arg(long, conflicts_with_all = ["user", "group", "ttl"])]
        list: bool,
    },
    /// Print what a host needs to join with no access to the backups
    #[command(after_help = "Example: agent ticket --role worker --ttl 30m > ticket.yaml")]
    Ticket {
        /// control-plane or worker
        #[arg(long, default_value = "worker")]
        role: Role,
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_duration)]
        ttl: Duration,
        /// Store it in this Secret, under the key `ticket`, instead of printing it
        #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parse_secret)]
        secret: Option<(String, String)>,
    },
    /// Look at etcd's members, and repair them
    #[command(subcommand, after_help = "Example: agent etcd members")]
    Etcd(Etcd),
    /// Take this host out of the cluster, and set its data aside
    #[command(after_help = "Example: agent leave")]
    Leave(LoseQuorum),
    /// Keep this host's control plane down, with its data, until `up`
    #[command(after_help = "Example: agent stop")]
    Stop(LoseQuorum),
    /// Leave the cluster, and delete this host's data and keys
    #[command(after_help = "Example: agent reset --yes")]
    Reset {
        #[command(flatten)]
        quorum: LoseQuorum,
        /// Continue although this may be the last copy of the data
        #[arg(long)]
        lose_data: bool,
        /// Leave the repository's password and credentials, for a host that will join or restore again
        #[arg(long)]
        keep_password: bool,
    },
    /// Print the completions for a shell
    #[command(after_help = "Example: agent completions bash > /etc/bash_completion.d/agent")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Joining {
    /// The output of `agent ticket` or a `kubeadm join` command; - reads standard input
    #[arg(long, value_name = "FILE")]
    pub ticket: Option<PathBuf>,
    /// For a host that is not under `nodes`: control-plane or worker
    #[arg(long)]
    pub role: Option<Role>,
    #[command(flatten)]
    pub addons: SkipAddons,
}

#[derive(Args)]
pub struct SkipAddons {
    /// Leave out the config's add-ons
    #[arg(long)]
    pub skip_addons: bool,
}

#[derive(Args)]
pub struct LoseQuorum {
    /// Continue although the cluster loses its quorum
    #[arg(long)]
    pub lose_quorum: bool,
}

fn parse_secret(text: &str) -> Result<(String, String), String> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c))
    };
    let parts = text.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
    parts
        .map(|(namespace, name)| (namespace.into(), name.into()))
        .ok_or_else(|| "expected NAMESPACE/NAME, as in kube-system/ticket".into())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        fn check(command: &clap::Command) {
            for command in command.get_subcommands().filter(|command| !command.is_hide_set()) {
                let help = command.get_after_help().unwrap_or_else(|| panic!("{command} has no example")).to_string();
                let example = help.strip_prefix("Example: ").unwrap().split(" > ").next().unwrap();
                assert!(Cli::try_parse_from(shlex::split(example).unwrap()).is_ok(), "{example}");
                check(command);
            }
        }
        check(&Cli::command());
    }
}
