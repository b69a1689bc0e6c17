//! What people and workloads have written according to this host's audit log, for the review after a leak.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use super::{Line, log_files};
use crate::host::Host;

/// They fit in one of etcd's values.
const MOST: usize = 1000;
/// The control plane and the kubelets write all the time.
const ROUTINE: [&str; 7] = [
    "system:apiserver",
    "system:kube-controller-manager",
    "system:kube-scheduler",
    "system:node:",
    "system:serviceaccount:kube-system:",
    "system:kube-proxy",
    "controlplane-agent",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Act {
    pub time: Timestamp,
    /// `created`, `changed`, or `opened` for a connection into a pod or a node.
    pub verb: String,
    /// The plural, and after a slash any subresource.
    pub resource: String,
    pub namespace: String,
    pub name: String,
    /// `None` if no audit log has the request.
    pub user: Option<String>,
    pub source: Option<String>,
}

fn parse(line: &[u8]) -> Option<Act> {
    let line: Line = serde_json::from_slice(line).ok()?;
    let object = &line.object_ref;
    let verb = match (&*line.verb, &*object.subresource) {
        (_, "exec" | "attach" | "portforward" | "proxy") => "opened",
        (_, "status") => return None,
        ("create", _) => "created",
        ("patch", _) if line.response_status.code == 201 => "created",
        ("update" | "patch", _) => "changed",
        _ => return None,
    };
    let is_passing = object.resource.ends_with("reviews") || ["events", "leases"].contains(&&*object.resource);
    let is_routine = verb != "opened" && ROUTINE.iter().any(|name| line.user.username.starts_with(name));
    if is_passing || is_routine || line.response_status.code >= 300 || line.request_uri.contains("dryRun=") {
        return None;
    }
    Some(Act {
        time: line.request_received_timestamp,
        verb: verb.into(),
        resource: format!("{}/{}", object.resource, object.subresource).trim_end_matches('/').into(),
        namespace: object.namespace.clone(),
        name: object.name.clone(),
        source: line.source_ips.last().cloned(),
        user: Some(line.user.username),
    })
}

/// The latest of each kind of act, oldest first, and a note if some may be missing.
pub fn acts(host: &Host, since: Timestamp) -> Result<(Vec<Act>, Option<String>)> {
    let (files, mut latest, mut begins) = (log_files(host)?, BTreeMap::new(), None);
    ensure!(!files.is_empty(), "the API server keeps none");
    // A log has hundreds of MB, and parsing is the slow part.
    let is_candidate = Regex::new(r#""verb":"(create|update|patch)"|"subresource":"(exec|attach|portforward|proxy)""#)?;
    let is_rotated = files.len() > 1;
    for path in files {
        let file = fs::File::open(host.locate(&path)?).with_context(|| format!("cannot read {}", path.display()))?;
        for line in BufReader::new(file).split(b'\n') {
            let line = line?;
            if begins.is_none() {
                begins = serde_json::from_slice::<Line>(&line).ok().map(|it| it.request_received_timestamp);
            }
            if let Some(act) =
                is_candidate.is_match(&line).then(|| parse(&line)).flatten().filter(|it| it.time >= since)
            {
                let kind = [&act.verb, &act.resource, &act.namespace, &act.name].map(String::clone);
                latest.insert((kind, act.user.clone()), act);
            }
        }
    }
    let mut acts = Vec::from_iter(latest.into_values());
    acts.sort_by_key(|act| act.time);
    let dropped = acts.drain(..acts.len().saturating_sub(MOST)).count();
    let begins = if dropped > 0 { Some(acts[0].time) } else { begins.filter(|time| is_rotated && *time > since) };
    Ok((acts, begins.map(|time| format!("it was reviewed only from {time:.0}"))))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_could_give_lasting_access_is_an_act_and_routine_is_not() {
        for (user, verb, resource, subresource, code, expected) in [
            ("kubernetes-admin", "create", "clusterrolebindings", "", 201, Some("created clusterrolebindings")),
            ("kubernetes-admin", "patch", "deployments", "", 200, Some("changed deployments")),
            ("kubernetes-admin", "create", "serviceaccounts", "token", 201, Some("created serviceaccounts/token")),
            (
                "system:bootstrap:abc",
                "create",
                "certificatesigningrequests",
                "",
                201,
                Some("created certificatesigningrequests"),
            ),
            ("system:node:w6", "get", "pods", "exec", 101, Some("opened pods/exec")),
            ("system:node:w6", "create", "serviceaccounts", "token", 201, None),
            ("kubernetes-admin", "create", "secrets", "", 401, None),
            ("kubernetes-admin", "create", "selfsubjectreviews", "", 201, None),
            ("operator", "update", "pods", "status", 200, None),
        ] {
            let line = json!({
                "stage": "ResponseComplete", "verb": verb, "requestURI": "/", "responseStatus": {"code": code},
                "user": {"username": user}, "sourceIPs": ["10.0.0.9"],
                "objectRef": {"resource": resource, "subresource": subresource},
                "requestReceivedTimestamp": "2026-03-01T12:00:00Z", "stageTimestamp": "2026-03-01T12:00:01Z",
            });
            let act = parse(line.to_string().as_bytes()).map(|it| format!("{} {}", it.verb, it.resource));
            assert_eq!(act.as_deref(), expected, "{line}");
        }
    }
}
