//! What a binding or a role has granted and no longer does.

use std::collections::BTreeSet;

use serde_json::Value;

use super::json::{items, text};
use crate::archive::Id;

pub struct Binding {
    role: Id,
    subjects: BTreeSet<Subject>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Account(Id),
    /// A user or a group, with its kind.
    Other(String),
}

impl Binding {
    pub fn new(id: &Id, object: &Value) -> Self {
        let name = text(&object["roleRef"]["name"]).unwrap_or_default();
        let role = match text(&object["roleRef"]["kind"]) {
            Some("Role") => Id::new("roles", &id.namespace, name),
            _ => Id::new("clusterroles", "", name),
        };
        let subject = |subject: &Value| {
            let (kind, name) = (text(&subject["kind"])?, text(&subject["name"])?);
            let namespace = text(&subject["namespace"]).unwrap_or(&id.namespace);
            Some(match kind {
                "ServiceAccount" => Subject::Account(Id::new("serviceaccounts", namespace, name)),
                _ => Subject::Other(format!("{kind} {name}")),
            })
        };
        Self { role, subjects: items(&object["subjects"]).filter_map(subject).collect() }
    }

    pub fn needs(&self) -> Vec<Id> {
        let accounts =
            self.subjects.iter().filter_map(|it| if let Subject::Account(id) = it { Some(id) } else { None });
        accounts.chain([&self.role]).cloned().collect()
    }

    /// In words. `later` is `None` if it was deleted.
    pub fn revoked(&self, later: Option<&Self>) -> Option<String> {
        let remains = |subject| later.is_some_and(|it| it.role == self.role && it.subjects.contains(subject));
        let name = |subject: &Subject| match subject {
            Subject::Account(id) => format!("ServiceAccount {}/{}", id.namespace, id.name),
            Subject::Other(name) => name.clone(),
        };
        let names = Vec::from_iter(self.subjects.iter().filter(|it| !remains(*it)).map(name));
        (!names.is_empty()).then(|| format!("gives {} to {} again", self.role, some_of(&names)))
    }
}

pub struct Rule {
    verbs: Vec<String>,
    groups: Vec<String>,
    resources: Vec<String>,
    /// Empty for all.
    names: Vec<String>,
    paths: Vec<String>,
}

fn has(list: &[String], word: &str) -> bool {
    list.iter().any(|it| it == word || it == "*")
}

impl Rule {
    pub fn new(rule: &Value) -> Self {
        let [verbs, groups, resources, names, paths] =
            ["verbs", "apiGroups", "resources", "resourceNames", "nonResourceURLs"]
                .map(|field| items(&rule[field]).filter_map(Value::as_str).map(String::from).collect());
        Self { verbs, groups, resources, names, paths }
    }

    /// What this rule allows of that verb, and none of the others does.
    fn beyond(&self, verb: &str, others: &[Self]) -> Vec<String> {
        let others = Vec::from_iter(others.iter().filter(|it| has(&it.verbs, verb)));
        let mut found = self.paths.clone();
        found.retain(|path| !others.iter().any(|it| has(&it.paths, path)));
        for group in &self.groups {
            for resource in &self.resources {
                let same =
                    Vec::from_iter(others.iter().filter(|it| has(&it.groups, group) && has(&it.resources, resource)));
                let is_named = |name| same.iter().any(|it| it.names.contains(name));
                let remains = same.iter().any(|it| it.names.is_empty())
                    || (!self.names.is_empty() && self.names.iter().all(is_named));
                if !remains {
                    found.push(format!("{resource}.{group}").trim_end_matches('.').into());
                }
            }
        }
        found
    }
}

/// In words.
pub fn revoked_rules(earlier: &[Rule], later: &[Rule]) -> Option<String> {
    let mut found = Vec::new();
    for rule in earlier {
        for verb in &rule.verbs {
            found.extend(rule.beyond(verb, later).into_iter().map(|what| format!("`{verb} {what}`")));
        }
    }
    (!found.is_empty()).then(|| format!("allows {} again", some_of(&found)))
}

fn some_of(words: &[String]) -> String {
    match words.split_at_checked(8) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => words.join(", "),
    }
}
