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
const DISARM: &str = "debug-shell -- etcdctl alarm disarm";
/// By how much each may cost.
const REMEDIES: [&[&str]; 4] = [
    &[
        "up",
        "join",
        "upgrade",
        "addons",
        "backup",
        "certs renew",
        "bootstrap",
        "rotate",
        "etcd defrag",
        "maintenance end",
        DISARM,
    ],
    &["leave", "stop --lose-quorum", "etcd remove", "reset"],
    &["etcd recover"],
    &["restore"],
];

/// The host that a refusal names first, by its name or its address.
fn host_named_in(message: &str) -> Option<usize> {
    let number = |word: &str| word.strip_prefix("cp").or(word.strip_prefix("10.0.0."))?.parse::<usize>().ok();
    message.split([' ', ';', ',']).find_map(number).map(|number| number - 1)
}

/// As `ID` in `--snapshot ID`.
fn is_placeholder(word: &str) -> bool {
    word.chars().all(|letter| letter.is_ascii_uppercase())
}

/// The refused `restore` or `etcd recover` once more, with each option that its refusal names outside of a command.
fn with_named_options(line: &str, refusal: &str) -> Vec<String> {
    let (switches, with_value): (&[&str], &[&str]) = match line {
        _ if line.starts_with("restore") => {
            (&["--replace", "--take-over"], &["--timeline", "--revision", "--snapshot"])
        }
        _ if line.starts_with("etcd recover") => (&["--lose-data"], &[]),
        _ => return Vec::new(),
    };
    let prose = refusal.split('`').filter(|part| !part.starts_with("agent ")).flat_map(str::split_whitespace);
    let words = Vec::from_iter(prose.map(|word| word.trim_matches(['.', ',', ';', ':', '(', ')'])).chain([""]));
    let option = |pair: &[&str]| match *pair {
        [flag, _] if line.contains(flag) => None,
        [flag, _] if switches.contains(&flag) => Some(format!("{line} {flag}")),
        // Two options that each name the data do not go together.
        [flag, value] if with_value.contains(&flag) && !is_placeholder(value) => {
            let earlier = ["--revision", "--snapshot", "--at"].iter().filter_map(|it| line.find(it)).min();
            Some(format!("{} {flag} {value}", line[..earlier.unwrap_or(line.len())].trim_end()))
        }
        _ => None,
    };
    words.windows(2).filter_map(option).collect()
}

/// The commands that a message on this host names, as far as they are complete and within that level, with their hosts.
fn named(machine: usize, message: &str, level: usize) -> Vec<(usize, String)> {
    let level_of = |line: &str| {
        REMEDIES.iter().position(|lines| lines.iter().any(|it| line == *it || line.starts_with(&format!("{it} "))))
    };
    let is_whole = |line: &&str| {
        !line.split(' ').any(is_placeholder)
            && !["--dry-run", "--rehearse", "backup list", "backup verify"].iter().any(|word| line.contains(word))
    };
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
        if line == DISARM {
            with(|world| world.disarm_all(*machine));
            return Ok(true);
        }
        let outcome = run(*machine, &format!("{} --yes", line.replace(" --yes", "")), None).await?;
        if outcome.code == Some(0) && outcome.json["changed"] == true {
            let Some(cause) = cause.filter(|_| line.starts_with("stop")) else { return Ok(true) };
            tried.remove(&cause);
            queue.push_front((cause, None));
            continue;
        }
        let mut next = named(*machine, &outcome.message, level);
        next.extend(with_named_options(line, &outcome.message).into_iter().map(|line| (*machine, line)));
        queue.extend(with_cause(next, Some(command)));
    }
    Ok(false)
}

/// Runs that command, and after a refusal whatever that names.
pub async fn insist(machine: usize, line: &str) -> Result<()> {
    follow(machine, &format!("`agent {line}`"), REMEDIES.len() - 1).await.map(drop)
}

/// A spare host that is blank, and that no fault so far names.
fn is_unused(machine: usize, faults: &[Vec<String>]) -> bool {
    with(|world| {
        let machine = &world.machines[machine];
        let is_named = faults.iter().flatten().any(|fault| fault.contains(&machine.name));
        machine.is_spare && !is_named && !machine.path(paths::CA_KEY).exists()
    })
}

/// Without the words that change by themselves, such as ages and revisions.
fn gist(faults: &[Vec<String>]) -> Vec<Vec<&str>> {
    let is_steady = |word: &&str| word.starts_with("cp") || !word.contains(|letter: char| letter.is_ascii_digit());
    faults.iter().map(|own| own.iter().flat_map(|fault| fault.split(' ')).filter(is_steady).collect()).collect()
}

/// For each host, its faults with their remedies.
async fn faults() -> Result<Vec<Vec<String>>> {
    let mut all = Vec::new();
    for machine in 0..with(|world| world.machines.len()) {
        if is_unused(machine, &all) {
            all.push(Vec::new());
            continue;
        }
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
        level = if gist(&earlier) == gist(&found) { (level + 1).min(REMEDIES.len() - 1) } else { 0 };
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
        if run(machine, "rotate --no-wait", None).await?.message.contains("run `agent rotate abort`") {
            run(machine, "rotate abort --no-wait", None).await?;
        }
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
