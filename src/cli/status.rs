//! `status` as one screen.

use anyhow::Result;

use super::show::{Shown, mebibytes, member_state, or_dash, table};
use crate::{
    base::clock,
    cluster::nodes::NodeFacts,
    etcd::{
        Cluster, Member,
        records::{BackupRecord, Failure},
    },
    health::{Component, Facts, Finding, PartState, Standing, Status},
    host::{Disk, services::KUBELET},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER},
};

/// With more Nodes than this, workers are only counted.
const LISTED_NODES: usize = 10;

pub fn show(status: &Status) -> Result<Shown> {
    let facts = &status.facts;
    let finding = |label: &str, finding: &Finding| {
        format!("{label}: {}\n  -> {}\n", finding.problem.trim_end().replace('\n', "\n  "), finding.remedy)
    };
    let warnings = status.warnings.iter().map(|warning| finding("warning", warning));
    let unchecked = status.unchecked.iter().map(|what| format!("not checked: {what}\n"));
    let findings: String =
        unchecked.chain(warnings).chain(status.faults.iter().map(|fault| finding("FAULT", fault))).collect();
    let verdict = match status.faults.len() {
        0 if facts.has_never_been_backed_up() => "Healthy, but it has no backup.".into(),
        0 if status.unchecked.is_empty() => "Healthy.".into(),
        0 => "Healthy, as far as it could be checked.".into(),
        1 => "Not healthy: 1 fault.".into(),
        count => format!("Not healthy: {count} faults."),
    };
    let sections = [
        overview(facts),
        facts.cluster().map(members).unwrap_or_default(),
        other_hosts(facts),
        facts.nodes.as_deref().map(nodes).unwrap_or_default(),
        findings + &verdict,
    ];
    let text = sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n");
    Ok(Shown::new(&status.json(), text)?.failing_if(!status.is_healthy()))
}

fn trial(facts: &Facts) -> Option<String> {
    let (programs, old) = facts.trial_programs.zip(facts.version)?;
    let age = facts.trial_since().map(|since| format!(", for {}", clock::age(since))).unwrap_or_default();
    Some(format!("{programs} runs as {old}{age}; remove `trial` to finish, or set {old} to go back"))
}

fn overview(facts: &Facts) -> String {
    let standing = match facts.standing {
        Standing::Blank => "blank",
        Standing::ControlPlane => "control plane",
        Standing::Worker => "worker",
        Standing::Stopped => "stopped control plane",
        Standing::Left => "former member",
        Standing::Rehearsal => "rehearsal",
    };
    let version = facts.version.map(|version| format!(" {version}")).unwrap_or_default();
    let components = |wanted| {
        let names = facts.components.iter().filter(|it| it.health.is_healthy() == wanted);
        Some(names.map(|it| it.name.as_str()).collect::<Vec<_>>().join(", ")).filter(|names| !names.is_empty())
    };
    let expiry = facts.nearest_expiry().map(|(path, time)| format!("{}, {}", time.strftime("%F %RZ"), path.display()));
    let ago = |good: &Option<BackupRecord>, failure: Option<&Failure>| {
        let good = good.as_ref().map_or("none".into(), |good| format!("{} ago, {:.8}", clock::age(good.time), good.id));
        failure.map_or(good.clone(), |it| format!("failed {} ago; the last good one: {good}", clock::age(it.time)))
    };
    let config = facts.is_at_config().map(|applied| if applied { "applied" } else { "not applied" }.into());
    let stream = facts.streaming().map(|streaming| {
        let Some((node, progress)) = streaming.streamer.as_ref().zip(streaming.progress.as_ref()) else {
            return "no host streams".into();
        };
        let (lag, bound) = (streaming.lag_seconds(facts.now).unwrap_or(0.0), progress.bound_seconds);
        format!("by {node}, {lag:.1} s behind; this repository's bound is {bound} s")
    });
    let lines = [
        ("Host", Some(format!("{}, {standing}{version}", facts.node))),
        ("Cluster", facts.cluster_name.clone()),
        ("Trial", trial(facts)),
        ("Running", components(Some(true))),
        ("Unhealthy", components(Some(false))),
        ("Not seen", components(None)),
        ("Services", services(facts)),
        ("Config", config),
        ("Next expiry", expiry),
        ("Last backup", facts.records.as_ref().map(|records| ago(&records.backup, facts.failed_backup()))),
        ("Stream", stream),
        ("Restorable", restorable(facts)),
        ("Last drill", facts.records.as_ref().map(|records| ago(&records.drill, facts.failed_drill()))),
    ];
    lines.into_iter().filter_map(|(label, value)| Some(format!("{label:<13}{}\n", value?))).collect()
}

fn services(facts: &Facts) -> Option<String> {
    let state = |it: &PartState| format!("{}{}", it.part.service(), if it.runs { "" } else { " (NOT RUNNING)" });
    Some(Vec::from_iter(facts.parts.iter().map(state)).join(", ")).filter(|names| !names.is_empty())
}

/// What a blank host would get from the repository now.
fn restorable(facts: &Facts) -> Option<String> {
    let reached = facts.restorable.as_ref().and_then(|it| it.reached.as_ref());
    let moment = reached.map(|it| format!("to revision {}, of {} ago", it.moment.revision, clock::age(it.moment.time)));
    facts.records.as_ref().map(|_| match (facts.is_restorable(), moment) {
        (None, _) => "not checked".into(),
        (Some(true), moment) => format!("yes, {}", moment.unwrap_or_default()),
        (Some(false), Some(moment)) => format!("NO: a blank host would go {moment}"),
        (Some(false), None) => "NO".into(),
    })
}

fn members(cluster: &Cluster) -> String {
    let row = |member: &Member| {
        let status = member.status.as_ref();
        let alarms = status.into_iter().flat_map(|status| &status.alarms).filter_map(|alarm| alarm.rsplit(':').next());
        let alarms = Some(alarms.map(str::trim).collect::<Vec<_>>().join(",")).filter(|text| !text.is_empty());
        let (version, size) = status.map(|status| (status.version, mebibytes(status.size))).unzip();
        [member.label().into(), member_state(member).into(), or_dash(version), or_dash(size), or_dash(alarms)]
    };
    table(["ETCD", "STATE", "VERSION", "SIZE", "ALARMS"], cluster.members.iter().map(row))
}

/// The components of every control-plane host, where there are several.
fn other_hosts(facts: &Facts) -> String {
    if facts.peers.is_empty() {
        return String::new();
    }
    let row = |name: &str, components: &[Component], disks: &[Disk]| {
        let state = |wanted: &str| {
            let component = components.iter().find(|it| it.name == wanted)?;
            let state = if component.health.is_healthy()? { "ok" } else { "FAILING" };
            Some(
                component
                    .restarts
                    .filter(|count| *count > 0)
                    .map_or(state.into(), |count| format!("{state}, restarts: {count}")),
            )
        };
        let [kubelet, api, controllers, scheduler] =
            [KUBELET, API_SERVER, CONTROLLER_MANAGER, SCHEDULER].map(state).map(or_dash);
        let free = disks
            .iter()
            .map(|disk| disk.free_bytes)
            .min()
            .map(|bytes| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)));
        [name.into(), kubelet, api, controllers, scheduler, or_dash(free)]
    };
    let peers = facts
        .peers
        .iter()
        .map(|it| row(&it.name, &it.components, it.report.as_ref().map_or(&[], |report| &report.disks)));
    let mut rows = Vec::from_iter(peers.chain([row(&facts.node, &facts.components, &facts.disks)]));
    rows.sort();
    table(["HOST", "KUBELET", "API SERVER", "CONTROLLERS", "SCHEDULER", "FREE DISK"], rows)
}

fn nodes(nodes: &[NodeFacts]) -> String {
    let (listed, counted): (Vec<_>, Vec<_>) =
        nodes.iter().partition(|node| node.control_plane || nodes.len() <= LISTED_NODES);
    let row = |node: &NodeFacts| {
        let state = if node.ready { "Ready" } else { "NotReady" };
        let role = if node.control_plane { "control-plane" } else { "worker" };
        let cordon = if node.cordoned { ", cordoned" } else { "" };
        [node.name.clone(), format!("{state}{cordon}"), or_dash(node.kubelet_version), role.into()]
    };
    let mut text = table(["NODE", "STATE", "VERSION", "ROLE"], listed.into_iter().map(row));
    if !counted.is_empty() {
        text += &format!("and {} workers, {} Ready\n", counted.len(), counted.iter().filter(|node| node.ready).count());
    }
    text
}
