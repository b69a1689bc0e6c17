//! An operator who knows nothing but what `status` and the refusals say, and tries the least drastic remedy first.

use std::collections::{BTreeSet, VecDeque};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{
    events::{OTHER_DATA_DIR, OTHER_ENDPOINT},
    history::{run, wait},
    world::{Edit, Happening, with},
};
use crate::{config::paths, pki};

const ROUNDS: usize = 14;
/// By how much each may cost.
const REMEDIES: [&[&str]; 4] = [
    &["up", "join", "upgrade", "addons", "backup", "certs renew", "bootstrap", "rotate"],
    &["leave", "stop --lose-quorum", "etcd remove", "reset"],
    &["etcd recover"],
    &["restore"],
];

/// The host that a refusal names first, by its name or its address.
fn host_named_in(message: &str) -> Option<usize> {
    let number = |word: &str| word.strip_prefix("cp").or(word.strip_prefix("10.0.0."))?.parse::<usize>().ok();
    message.split([' ', ';', ',']).find_map(number).map(|number| number - 1)
}

/// The commands that a message on this host names, as far as they are complete and within that level, with their hosts.
fn named(machine: usize, message: &str, level: usize) -> Vec<(usize, String)> {
    let level_of = |line: &str| {
        REMEDIES.iter().position(|lines| lines.iter().any(|it| line == *it || line.starts_with(&format!("{it} "))))
    };
    let is_whole =
        |line: &&str| !["NAME", "--dry-run", "backup list", "backup verify"].iter().any(|word| line.contains(word));
    let parts = Vec::from_iter(message.split('`').skip(1));
    let mut lines = Vec::from_iter(parts.as_chunks().0.iter().filter_map(|[quoted, after]| {
        let line = quoted.strip_prefix("agent ").filter(is_whole)?;
        let host = if after.starts_with(" there") { host_named_in(message)? } else { machine };
        Some((level_of(line).filter(|own| *own <= level)?, host, line.to_owned()))
    }));
    lines.sort_by_key(|(own, ..)| std::cmp::Reverse(*own));
    lines.into_iter().map(|(_, host, line)| (host, line)).collect()
}

/// Runs what the message names, and after a refusal what that names, until one has done something.
/// Once a refusal's remedy has stopped a member, the refused command is run again.
async fn follow(machine: usize, message: &str, level: usize) -> Result<bool> {
    let with_cause = |lines: Vec<(usize, String)>, cause: Option<(usize, String)>| {
        lines.into_iter().map(move |command| (command, cause.clone()))
    };
    let (mut queue, mut tried) =
        (VecDeque::from_iter(with_cause(named(machine, message, level), None)), BTreeSet::new());
    while let Some((command, cause)) = queue.pop_front() {
        if !tried.insert(command.clone()) {
            continue;
        }
        let (machine, line) = &command;
        let outcome =
            run(*machine, &format!("{line} --yes").replace("--yes --lose-data --yes", "--yes --lose-data"), None)
                .await?;
        if outcome.code == Some(0) && outcome.json["changed"] == true {
            let Some(cause) = cause.filter(|_| line.starts_with("stop")) else { return Ok(true) };
            tried.remove(&cause);
            queue.push_front((cause, None));
            continue;
        }
        let mut next = named(*machine, &outcome.message, level);
        next.extend(outcome.message.contains("pass --replace").then(|| (*machine, format!("{line} --replace"))));
        queue.extend(with_cause(next, Some(command)));
    }
    Ok(false)
}

/// For each host, its faults with their remedies.
async fn faults() -> Result<Vec<Vec<String>>> {
    let mut all = Vec::new();
    for machine in 0..with(|world| world.machines.len()) {
        let outcome = run(machine, "status", None).await?;
        let faults =
            outcome.json["faults"].as_array().with_context(|| format!("`agent status` fails: {}", outcome.message))?;
        let text = |fault: &Value| {
            format!(
                "{}: {}",
                fault["problem"].as_str().unwrap_or_default(),
                fault["remedy"].as_str().unwrap_or_default()
            )
        };
        all.push(faults.iter().map(text).collect());
    }
    Ok(all)
}

/// Repairs the machines, takes back the edits that cannot be applied, and then follows the messages until every host
/// is a healthy member.
pub async fn heal() -> Result<()> {
    with(|world| {
        world.happen(Happening::Recovery);
        let stays =
            [(Edit::DataDir, world.has_applied(OTHER_DATA_DIR)), (Edit::Endpoint, false), (Edit::BadFlag, false)];
        world.edits.retain(|edit| !stays.contains(&(*edit, false)));
        world.write_configs();
    });
    let (mut level, mut found) = (0, Vec::new());
    for _ in 0..ROUNDS {
        wait(3).await;
        // A restore may have moved the endpoint, and the config must then follow.
        with(|world| {
            if world.has_applied(OTHER_ENDPOINT) {
                world.happen(Happening::Edit(Edit::Endpoint));
            }
        });
        let earlier = std::mem::replace(&mut found, faults().await?);
        if found.iter().all(Vec::is_empty) {
            return Ok(());
        }
        level = if earlier == found { (level + 1).min(REMEDIES.len() - 1) } else { 0 };
        for (machine, faults) in found.iter().enumerate() {
            // The others say what to do on another host, whose own status says it too.
            let is_elsewhere =
                |fault: &str| fault.contains(": on cp") && !fault.contains(&format!(": on cp{}:", machine + 1));
            let is_for_here =
                |fault: &&String| !is_elsewhere(fault) && (level > 0 || !fault.starts_with("the etcd member"));
            let message = Vec::from_iter(faults.iter().filter(is_for_here).cloned()).join("\n");
            if follow(machine, &message, level).await? && level > 0 {
                break;
            }
        }
    }
    bail!("the remedies do not lead to a healthy cluster: {found:#?}")
}

/// On a healthy cluster, whatever has happened before, the rotation can be brought to an end with one set of keys.
pub async fn end_rotation() -> Result<()> {
    let (hosts, mut status) = (with(|world| if world.has_secrets { world.machines.len() } else { 0 }), Value::Null);
    for machine in (0..ROUNDS).flat_map(|_| 0..hosts) {
        run(machine, "rotate --no-wait", None).await?;
        status = run(machine, "rotate status", None).await?.json;
        let is_followed = status["dependents"].as_array().is_some_and(|all| all.iter().all(|it| it["blocks"] == false));
        if status["underWay"] == false && is_followed {
            let bundles = with(|world| Vec::from_iter(world.machines.iter().map(|it| it.host.require(paths::CA_CERT))));
            let pins = bundles.into_iter().map(|bundle| pki::ca_pins(&bundle?)).collect::<Result<Vec<_>>>()?;
            ensure!(BTreeSet::from_iter(pins.concat()).len() == 1, "the hosts trust more than one CA: {pins:?}");
            return Ok(());
        }
        match status["phase"].as_str() {
            Some("switch") => drop(run(machine, "rotate finish --no-wait", None).await?),
            Some("revert") => drop(run(machine, "rotate abort --no-wait", None).await?),
            _ => {}
        }
    }
    ensure!(hosts == 0, "it does not end: {status}");
    Ok(())
}
