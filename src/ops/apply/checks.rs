//! What stops a run before it has changed anything, by the hosts' facts alone.

use std::collections::BTreeSet;

use super::machine::{Drift, Machine, addon_paths};
use crate::{
    base::{Refusal, refuse, refuse_unless},
    config::{Config, Settings},
    node::{fixed, maintenance, rehearsal},
    pki,
    remote::Standing,
};

/// A join refuses a larger difference.
const CLOCK_SECONDS: i64 = 30;

/// What was found on the hosts. Hosts that say the same share a line.
#[derive(Default)]
pub struct Remarks(Vec<(String, Vec<String>)>);

impl Remarks {
    pub fn add(&mut self, host: &str, remark: impl ToString) {
        let remark = remark.to_string();
        match self.0.iter_mut().find(|(known, _)| *known == remark) {
            Some((_, hosts)) if hosts.iter().any(|known| known == host) => {}
            Some((_, hosts)) => hosts.push(host.into()),
            None => self.0.push((remark, vec![host.into()])),
        }
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.iter().map(|(remark, hosts)| format!("{}: {remark}", list(hosts))).collect()
    }

    pub fn refuse_any(&self, heading: &str) -> Result<(), Refusal> {
        refuse_unless!(self.0.is_empty(), "{heading}:\n  {}", self.lines().join("\n  "));
        Ok(())
    }
}

pub fn list(names: &[String]) -> String {
    match names.split_at_checked(8) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

pub const UNCHANGED: &str = "nothing was changed";

pub fn check(hosts: &[Machine], config: &Config, warnings: &mut Remarks) -> Result<(), Refusal> {
    let mut problems = Remarks::default();
    for host in hosts.iter().filter(|host| host.is_selected) {
        if let Err(problem) = check_one(host, config) {
            problems.add(host.name(), problem);
        }
        warn_of_one(host, warnings);
    }
    hosts.iter().find(|host| host.is_control_plane()).map_or(Ok(()), |host| check_pod_subnets(&host.settings))?;
    check_cas(hosts, &mut problems);
    check_clocks(hosts, &mut problems, warnings);
    problems.refuse_any(UNCHANGED)
}

/// A Node that gets no subnet of its own never becomes Ready.
fn check_pod_subnets(settings: &Settings) -> Result<(), Refusal> {
    for subnet in settings.networking.pod_subnets.iter().filter(|_| settings.routes_pods) {
        let (family, usual) = if subnet.addr().is_ipv4() { ("ipv4", 24) } else { ("ipv6", 64) };
        let flags = settings.tuning.controller_manager.extra_args.iter();
        let mut sizes = flags
            .filter(|(flag, _)| flag.0 == "node-cidr-mask-size" || flag.0 == format!("node-cidr-mask-size-{family}"));
        let size = sizes.find_map(|(_, values)| values.0.last()?.0.parse().ok()).unwrap_or(usual);
        let room = u8::checked_sub(size, subnet.prefix_len()).map_or(0, |bits| 1 << bits.min(16));
        refuse_unless!(
            settings.nodes.len() <= room,
            "each node gets a /{size} of networking.podSubnet, and {subnet} has {room} of those for {} nodes; set a larger one",
            settings.nodes.len()
        );
    }
    Ok(())
}

fn check_cas(hosts: &[Machine], problems: &mut Remarks) {
    let ca = |host: &Machine| host.facts.ca.clone().filter(|ca| !host.is_blank() && pki::ca_pin(ca).is_ok());
    let first = hosts.iter().filter(|host| host.is_control_plane()).find_map(|host| Some((host, ca(host)?)));
    let Some((first, own)) = first else { return };
    for other in hosts.iter().filter(|host| ca(host).is_some_and(|ca| !pki::share_a_ca(&ca, &own))) {
        let remedy = "if that is not wanted, run `agent reset` there";
        problems.add(other.name(), format!("it is in another cluster than {}; {remedy}", first.name()));
    }
}

fn check_clocks(hosts: &[Machine], problems: &mut Remarks, warnings: &mut Remarks) {
    let clocks = BTreeSet::from_iter(hosts.iter().map(|host| (host.facts.clock_seconds, host.name())));
    let Some(((slow, behind), (fast, ahead))) = clocks.first().zip(clocks.last()) else { return };
    let text = format!("its clock is {} s ahead of that of {behind}; set both by NTP", fast.saturating_sub(*slow));
    match fast.saturating_sub(*slow) {
        ..=2 => {}
        3..=CLOCK_SECONDS => warnings.add(ahead, text),
        _ => problems.add(ahead, text),
    }
}

fn check_one(host: &Machine, config: &Config) -> Result<(), Refusal> {
    let facts = &host.facts;
    refuse_unless!(facts.arch.is_some(), "its processor is neither x86-64 nor arm64");
    refuse_unless!(
        facts.has("/run/systemd/system"),
        "it does not run systemd, which `apply` needs; run `agent up` there"
    );
    refuse_unless!(
        facts.standing != Standing::Blank || !facts.has(rehearsal::DIR),
        "it holds a rehearsal; run `agent reset` there first, or take it out of `nodes`"
    );
    refuse_unless!(
        !facts.has(maintenance::PATH),
        "it is in maintenance; run `agent maintenance end` on {}, or leave it out with --skip",
        host.name()
    );
    for unit in ["kubelet.service", "containerd.service"] {
        let is_needed = host.is_blank() && (unit == "kubelet.service" || !facts.has(&host.settings.node.cri_socket));
        refuse_unless!(
            !(is_needed && facts.masked_units.contains(unit)),
            "{unit} is masked, so this host cannot run pods; run `systemctl unmask {unit}`"
        );
    }
    match (facts.standing, host.is_control_plane()) {
        (Standing::Worker, true) => {
            refuse!("it is a worker, and is listed as a control plane; run `agent reset` there first")
        }
        (Standing::ControlPlane | Standing::Stopped, false) => {
            refuse!("it has a control plane or etcd's data, and is listed as a worker; run `agent reset` there first")
        }
        (Standing::ControlPlane, true) if !facts.is_managed() && facts.unfinished.is_none() => {
            refuse!("its control plane was not made by the agent; copy the agent there, and run `agent adopt`")
        }
        _ => {}
    }
    if let Some(path) = addon_paths(&host.settings)
        .into_iter()
        .find(|path| !facts.has(path) && host.drift != Drift::None && !host.is_new())
    {
        refuse!(
            "it lacks {path}, which an add-on names. A path relative to the config sends the file from this machine"
        );
    }
    let Some(applied) = &host.applied else { return Ok(()) };
    let (own, wanted) = (applied.cluster_name(), config.cluster_name());
    refuse_unless!(own == wanted, "it is in the cluster `{own}`, and this config is of `{wanted}`");
    match facts.kubernetes.or(applied.kubernetes_version()).filter(|_| host.is_control_plane()) {
        Some(own) => fixed::check_step(own, host.settings.kubernetes_version, host.facts.unfinished.is_some()),
        None => Ok(()),
    }
}

fn warn_of_one(host: &Machine, warnings: &mut Remarks) {
    if host.is_blank() && !host.facts.firewalls.is_empty() {
        let (firewalls, remedy) = (host.facts.firewalls.join(", "), "docs/commands.md lists those to open");
        warnings
            .add(host.name(), format!("a firewall is on ({firewalls}), and its ports are left as they are; {remedy}"));
    }
    for unit in &host.facts.masked_units {
        warnings.add(host.name(), format!("{unit} is masked, and stays so; `systemctl unmask {unit}` allows it again"));
    }
}
