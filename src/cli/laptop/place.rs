//! Where a command runs: on the machine where it is typed, or on a host of the config.

use anyhow::{Result, ensure};

use crate::{
    base::{Usage, operator},
    cli::{
        args::{Backup, Certs, Command, Etcd, Global},
        jobs::Jobs,
        maintenance::Maintenance,
    },
    config::{Config, ListedNode, Password, paths},
    host::{Host, links},
    node::{Agent, Wanted, journal, rehearsal},
};

/// What a command needs when it is typed on the operator's machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// It contacts no host.
    ThisMachine,
    /// It reaches the hosts by itself.
    EveryHost,
    /// Every control-plane host gives the same result.
    AnyHost,
    /// It shows one host, so a guess does no harm.
    OneHost,
    /// It changes one host, so that must be named.
    NamedHost,
}

/// A new command goes to a healthy control-plane host, unless it is named here.
pub fn of(command: &Command) -> Place {
    match command {
        Command::Bundle(_)
        | Command::Remote(_)
        | Command::Relay { .. }
        | Command::Dismantle(_)
        | Command::Serve { .. }
        | Command::Render { .. }
        | Command::Config(_)
        | Command::Backup { command: Some(Backup::Mirror(_)), .. }
        | Command::Completions { .. } => Place::ThisMachine,
        Command::Apply(_) | Command::Destroy(_) | Command::Reboot(_) | Command::Status { all: true, .. } => {
            Place::EveryHost
        }
        Command::Maintenance(Maintenance::Status) => Place::OneHost,
        Command::Up(_)
        | Command::Maintenance(_)
        | Command::Repair
        | Command::Bootstrap(_)
        | Command::Join(_)
        | Command::Restore { .. }
        | Command::Upgrade { .. }
        | Command::Adopt { .. }
        | Command::Leave(_)
        | Command::Stop(_)
        | Command::Reset { .. }
        | Command::Jobs { command: Some(Jobs::Cancel { .. }), .. }
        | Command::Metrics { listen: Some(_), .. }
        | Command::Backup { command: Some(Backup::RotatePassword { .. } | Backup::Move { .. }), .. }
        | Command::Certs(Certs::Renew { .. } | Certs::ExtendCa)
        | Command::Etcd(Etcd::Recover { .. }) => Place::NamedHost,
        Command::Rotate(rotate) if rotate.is_one_hosts_part() => Place::NamedHost,
        Command::Status { .. }
        | Command::SupportBundle { .. }
        | Command::DebugShell { .. }
        | Command::Certs(Certs::Check) => Place::OneHost,
        _ => Place::AnyHost,
    }
}

/// The config whose hosts the command is for. `None` if it runs on this machine.
pub fn config_to_forward_by(agent: &Agent, global: &Global, command: &Command) -> Result<Option<Config>> {
    let is_forwardable = !matches!(of(command), Place::ThisMachine | Place::EveryHost);
    let describes_this_machine = !agent.host.is_own_root() || global.kubeadm.is_some();
    if global.on.is_some() {
        let usage = |text: &str| Usage(text.into());
        ensure!(is_forwardable, usage("this command does not run on one host; drop --on"));
        ensure!(!global.here, usage("--on and --here contradict each other; drop one"));
        ensure!(!describes_this_machine, usage("--host-root and --kubeadm are for this machine; drop them, or --on"));
        let missing = usage("--on needs the config; there is no agent.yaml here, so name one with --config");
        return Ok(Some(Wanted::at_hand(agent)?.ok_or(missing)?));
    }
    let is_told_to_stay =
        global.here || describes_this_machine || global.node.is_some() || operator::remote().is_some();
    if !is_forwardable || is_told_to_stay || is_host(&agent.host) {
        return Ok(None);
    }
    if only_reads_repository(command) && global.config.is_none() && environment_names_repository() {
        return Ok(None);
    }
    let Some(config) = Wanted::at_hand(agent)?.filter(|config| !config.nodes().is_empty()) else { return Ok(None) };
    let hostname = agent.host.hostname().unwrap_or_default();
    let is_listed = config.nodes().iter().any(|node| is_entry_of(node, &hostname));
    let stays = is_listed || (only_reads_repository(command) && has_password(&agent.host, &config));
    Ok((!stays).then_some(config))
}

/// Whether it is, has been, or is about to be part of a cluster. A folder that cannot be read counts as a sign too.
fn is_host(host: &Host) -> bool {
    host.find_program("kubelet").is_some()
        || !host.list(paths::KUBERNETES).is_ok_and(|files| files.is_empty())
        || [journal::PATH, rehearsal::DIR].iter().any(|path| host.exists(path).unwrap_or(false))
}

fn is_entry_of(node: &ListedNode, hostname: &str) -> bool {
    let short = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    [&node.key, &node.name].iter().any(|name| short(name) == short(hostname))
        || node.host.parse().is_ok_and(|address: std::net::IpAddr| !address.is_loopback() && links::holds(address))
}

fn only_reads_repository(command: &Command) -> bool {
    matches!(
        command,
        Command::History(_) | Command::Backup { command: Some(Backup::List { .. } | Backup::Verify(_)), .. }
    )
}

fn environment_names_repository() -> bool {
    ["RESTIC_REPOSITORY", "RESTIC_REPOSITORY_FILE"].iter().any(|name| is_set(name))
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

fn has_password(host: &Host, config: &Config) -> bool {
    match config.backup().map(|backup| backup.password) {
        Some(Some(Password::File(path))) => host.exists(path).unwrap_or(false),
        Some(Some(Password::Command(_))) => false,
        _ => ["RESTIC_PASSWORD", "RESTIC_PASSWORD_FILE", "RESTIC_PASSWORD_COMMAND"].iter().any(|name| is_set(name)),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::{Place::*, *};
    use crate::{cli::args::Cli, host::File};

    #[test]
    fn a_command_that_changes_one_host_needs_its_name() {
        let named = "repair,maintenance begin,maintenance end,up,bootstrap,join,restore,restore --rehearse,upgrade,adopt,leave,stop,reset,jobs cancel,certs renew,\
                     certs extend-ca,etcd recover,backup move,backup rotate-password --new-password-file f,rotate,\
                     rotate all --no-wait,metrics --listen 127.0.0.1:1";
        let any = "backup,backup list,backup verify,log,history,undelete cm/a,kubeconfig,ticket,rotate all,rotate status,\
                   rotate --leaked,etcd members,etcd remove cp2,etcd defrag,addons,metrics,jobs";
        for (lines, expected) in [
            (named, NamedHost),
            (any, AnyHost),
            ("status,status --wait,support-bundle,debug-shell,certs check", OneHost),
            ("apply,reboot,destroy,status --all,status --all --wait", EveryHost),
            ("bundle,serve,config check,config fetch,render --out a,completions bash,relay", ThisMachine),
        ] {
            for line in lines.split(',') {
                let Cli { command, .. } = Cli::parse_from(["agent"].into_iter().chain(line.split(' ')));
                assert_eq!(of(&command), expected, "{line}");
            }
        }
    }

    #[test]
    fn any_part_of_a_cluster_makes_a_machine_a_host_and_a_log_of_commands_does_not() {
        for (file, expected) in [
            ("/usr/local/bin/kubeadm", false),
            ("/var/lib/controlplane-agent/log/1.json", false),
            ("/usr/bin/kubelet", true),
            (paths::CONFIG, true),
            ("/etc/kubernetes/kubeadm-values.yaml", true),
            (journal::PATH, true),
            ("/var/lib/controlplane-agent/rehearsal/rehearsal.json", true),
        ] {
            let root = tempfile::tempdir().unwrap();
            let host = Host::open(root.path()).unwrap();
            host.write(file, &File::public("x")).unwrap();
            assert_eq!(is_host(&host), expected, "{file}");
        }
    }

    #[test]
    fn a_blank_machine_is_a_host_if_the_config_lists_its_name() {
        let config = "{clusterName: a, endpoint: a, nodes: {cp1: {address: 192.0.2.7}}}";
        let config = Config::parse("agent.yaml", config.as_bytes()).unwrap();
        for (hostname, expected) in [("cp1", true), ("CP1.example.org", true), ("cp10", false), ("laptop", false)] {
            assert_eq!(is_entry_of(&config.nodes()[0], hostname), expected, "{hostname}");
        }
    }
}
