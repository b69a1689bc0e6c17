//! `status --all` as one screen.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    jobs,
    laptop::Remedies,
    show::{Shown, or_dash, table},
};
use crate::{
    health::causes::Cause,
    node::Agent,
    ops::status::{Fleet, HostStatus},
};

pub async fn run(agent: &Agent, waits: bool) -> Result<Shown> {
    let mut fleet = if waits { Fleet::wait(agent).await? } else { Fleet::look(agent).await? };
    let remedies = Remedies::new(&fleet.config, &agent.options);
    for cause in &mut fleet.causes {
        cause.finding.remedy = remedies.reword(&cause.finding.remedy, cause.reporter.as_deref());
    }
    let (running, cordoned, unlisted) = (fleet.jobs(), cordoned(&fleet), unlisted(&fleet));
    let sections = [
        table(["HOST", "STATE", "KUBELET", "NODE", "FAULTS"], fleet.hosts.iter().map(|host| row(&fleet, host))),
        if running.is_empty() { String::new() } else { jobs::text(&running) },
        warnings(&remedies, &in_maintenance(&fleet), &cordoned, &unlisted)
            + &String::from_iter(fleet.causes.iter().map(fault))
            + &verdict(&fleet),
    ];
    let host = |host: &HostStatus| match &host.status {
        Ok(status) => json!({"host": host.name, "status": status}),
        Err(error) => json!({"host": host.name, "error": error}),
    };
    let json = json!({
        "healthy": fleet.is_healthy(), "faults": fleet.causes, "cordoned": cordoned, "unlisted": unlisted,
        "jobs": jobs::json(&running), "hosts": Vec::from_iter(fleet.hosts.iter().map(host)),
    });
    let text = Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty())).join("\n");
    Ok(Shown::new(&json, text)?.failing_if(!fleet.is_healthy()))
}

fn names<'a>(nodes: impl Iterator<Item = &'a Value>) -> Vec<&'a str> {
    nodes.filter_map(|node| node["name"].as_str()).collect()
}

fn cordoned(fleet: &Fleet) -> Vec<&str> {
    names(fleet.nodes().iter().filter(|node| node["cordoned"] == true))
}

fn in_maintenance(fleet: &Fleet) -> Vec<&str> {
    names(fleet.nodes().iter().filter(|node| node["maintenance"] == "begun"))
}

fn unlisted(fleet: &Fleet) -> Vec<&str> {
    let is_unlisted = |node: &&Value| fleet.config.nodes().iter().all(|entry| node["name"] != *entry.name);
    names(fleet.nodes().iter().filter(is_unlisted))
}

fn row(fleet: &Fleet, host: &HostStatus) -> [String; 5] {
    let status = host.status.as_ref().ok();
    let name = status.and_then(|status| status["node"].as_str()).unwrap_or(&host.name);
    let node = fleet.nodes().iter().find(|node| node["name"] == name);
    let readiness = node.map(|node| {
        let ready = if node["ready"] == true { "Ready" } else { "NotReady" };
        if node["cordoned"] == true { format!("{ready}, cordoned") } else { ready.into() }
    });
    [
        host.name.clone(),
        status.map_or("unreachable".into(), |status| or_dash(status["state"].as_str())),
        or_dash(node.and_then(|node| node["kubeletVersion"].as_str())),
        or_dash(readiness),
        fleet.causes.iter().filter(|cause| cause.host.as_ref() == Some(&host.name)).count().to_string(),
    ]
}

fn warnings(remedies: &Remedies, in_maintenance: &[&str], cordoned: &[&str], unlisted: &[&str]) -> String {
    let mut text = String::new();
    for name in in_maintenance {
        let remedy = remedies.reword("when the work is done, run `agent maintenance end`", Some(name));
        text += &format!("warning: {name} is in maintenance\n  -> {remedy}\n");
    }
    let cordoned = Vec::from_iter(cordoned.iter().copied().filter(|name| !in_maintenance.contains(name)));
    if !cordoned.is_empty() {
        let names = cordoned.join(" ");
        text += &format!("warning: cordoned Nodes get no new pods: {names}\n  -> run `kubectl uncordon {names}`\n");
    }
    if !unlisted.is_empty() {
        let remedy = remedies.reword("add them to `nodes`, or remove them with `agent apply --prune`", None);
        text += &format!("warning: Nodes are not in the config here: {}\n  -> {remedy}\n", unlisted.join(" "));
    }
    text
}

fn fault(cause: &Cause) -> String {
    let place = cause.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    let effects = match cause.effects.len() {
        0 => String::new(),
        1 => "  1 other check fails because of this.\n".into(),
        count => format!("  {count} other checks fail because of this.\n"),
    };
    let problem = cause.finding.problem.trim_end().replace('\n', "\n  ");
    format!("FAULT{place}: {problem}\n{effects}  -> {}\n", cause.finding.remedy)
}

fn verdict(fleet: &Fleet) -> String {
    match fleet.causes.len() {
        _ if fleet.is_healthy() => "Healthy.".into(),
        0 => "Not healthy.".into(),
        1 => "Not healthy: 1 fault.".into(),
        count => format!("Not healthy: {count} faults."),
    }
}
