//! From facts to faults and warnings, each with its remedy. A remedy for another host starts with `on NAME:`.

mod backups;
mod etcd;
mod host;
mod kubernetes;
mod maintenance;
mod peers;

use super::facts::{Facts, Finding, Standing};

#[derive(Default)]
pub struct Findings {
    pub faults: Vec<Finding>,
    pub warnings: Vec<Finding>,
    pub unchecked: Vec<String>,
}

/// Causes come before their effects.
pub fn judge(facts: &Facts) -> Findings {
    let mut found = Findings { unchecked: facts.unchecked.clone(), ..Findings::default() };
    found.on_disk(facts);
    found.peers(facts);
    found.clusters(facts);
    if let Some(cluster) = facts.cluster() {
        found.members(facts, cluster);
        found.space(facts, cluster);
    }
    found.components(facts);
    if let Some(report) = &facts.own_report {
        add_new(&mut found.faults, &report.faults);
        add_new(&mut found.warnings, &report.warnings);
    }
    found.objects(facts);
    found.workloads(facts);
    if is_settled(facts) {
        found.drift(facts);
    }
    found.backups(facts);
    found.stream(facts);
    found.restorable(facts);
    found.maintenance(facts);
    found.self_repair(facts);
    found
}

/// For the other hosts, which judge the cluster themselves.
pub fn judge_host(facts: &Facts) -> Findings {
    let mut found = Findings::default();
    found.on_disk(facts);
    found.components(facts);
    found.self_repair(facts);
    found
}

/// Half-way through an operation, or with its manifests moved away, a host is bound to differ from its records.
fn is_settled(facts: &Facts) -> bool {
    facts.operation.is_none() && matches!(facts.standing, Standing::ControlPlane | Standing::Worker)
}

fn add_new(known: &mut Vec<Finding>, reported: &[Finding]) {
    for finding in reported {
        if known.iter().all(|it| it.problem != finding.problem) {
            known.push(finding.clone());
        }
    }
}

fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.as_ref().to_owned()).collect();
    match items.split_at_checked(5) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

impl Findings {
    fn fault(&mut self, kind: &str, problem: impl Into<String>, remedy: impl Into<String>) {
        self.faults.push(Finding { kind: kind.into(), problem: problem.into(), remedy: remedy.into() });
    }

    fn warn(&mut self, kind: &str, problem: impl Into<String>, remedy: impl Into<String>) {
        self.warnings.push(Finding { kind: kind.into(), problem: problem.into(), remedy: remedy.into() });
    }
}
