//! Who has called certain versions of the API, by this host's audit log.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader},
};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

use super::{Status, User, log_files};
use crate::host::Host;

/// Kubernetes' own controllers that go through whatever is served.
const FOLLOW_DISCOVERY: [&str; 6] = [
    "system:apiserver",
    "system:kube-controller-manager",
    "system:kube-scheduler",
    "system:serviceaccount:kube-system:generic-garbage-collector",
    "system:serviceaccount:kube-system:namespace-controller",
    "system:serviceaccount:kube-system:resourcequota-controller",
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    pub since: Timestamp,
    pub resources: Vec<Resource>,
}

/// As the audit log names one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resource {
    pub api_group: String,
    pub api_version: String,
    pub resource: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    pub resource: Resource,
    pub user: String,
    pub program: String,
    pub last_call: Timestamp,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    user: User,
    #[serde(default)]
    user_agent: String,
    object_ref: Resource,
    response_status: Status,
    stage_timestamp: Timestamp,
}

pub fn find(host: &Host, query: &Query) -> Result<Vec<Caller>> {
    let files = log_files(host)?;
    ensure!(!files.is_empty(), "its API server keeps none");
    let mut callers = Vec::new();
    for path in files {
        let file = fs::File::open(host.locate(path)?)?;
        if Timestamp::try_from(file.metadata()?.modified()?)? >= query.since {
            callers = latest(callers.into_iter().chain(scan(BufReader::with_capacity(256 << 10, file), query)?));
        }
    }
    Ok(callers)
}

fn scan(log: impl BufRead, query: &Query) -> Result<Vec<Caller>> {
    // A log has hundreds of MB, and parsing is the slow part.
    let paths = query.resources.iter().map(|it| regex::escape(&format!("{}/{}/", it.api_group, it.api_version)));
    let (may_match, mut callers) = (Regex::new(&Vec::from_iter(paths).join("|"))?, Vec::new());
    for line in log.split(b'\n') {
        let line = line?;
        let parsed = may_match.is_match(&line).then(|| serde_json::from_slice::<Line>(&line).ok()).flatten();
        if let Some(caller) = parsed.and_then(|line| line.caller(query)) {
            callers = latest(callers.into_iter().chain([caller]));
        }
    }
    Ok(callers)
}

impl Line {
    fn caller(self, query: &Query) -> Option<Caller> {
        let is_wanted = query.resources.contains(&self.object_ref)
            && self.stage_timestamp >= query.since
            && !matches!(self.response_status.code, 401 | 403)
            && !FOLLOW_DISCOVERY.contains(&self.user.username.as_str());
        let program = self.user_agent.split(' ').next().unwrap_or_default().into();
        is_wanted.then_some(Caller {
            resource: self.object_ref,
            user: self.user.username,
            program,
            last_call: self.stage_timestamp,
        })
    }
}

/// The last call of each user to each resource.
pub fn latest(calls: impl Iterator<Item = Caller>) -> Vec<Caller> {
    let mut calls = Vec::from_iter(calls);
    calls.sort_by_key(|call| call.last_call);
    BTreeMap::from_iter(calls.into_iter().map(|it| ((it.resource.clone(), it.user.clone()), it)))
        .into_values()
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_recent_calls_of_that_version_by_others_than_kubernetes_count() {
        let line = |user: &str, version: &str, code: u16, day: u8| {
            json!({
                "user": {"username": user}, "userAgent": "tool/v1 (linux)", "requestURI": format!("/apis/g.io/{version}/things"),
                "objectRef": {"apiGroup": "g.io", "apiVersion": version, "resource": "things", "name": "a"},
                "responseStatus": {"code": code}, "stageTimestamp": format!("2027-01-0{day}T00:00:00Z"),
            })
            .to_string()
        };
        let log = [
            line("ci", "v1beta1", 404, 4),
            line("ci", "v1beta1", 200, 3),
            line("reformed", "v1beta1", 200, 1),
            line("reformed", "v1", 200, 3),
            line("stranger", "v1beta1", 403, 3),
            line(FOLLOW_DISCOVERY[3], "v1beta1", 200, 3),
            "cut off g.io/v1beta1/".into(),
        ];
        let resource = Resource { api_group: "g.io".into(), api_version: "v1beta1".into(), resource: "things".into() };
        let query = Query { since: "2027-01-02T00:00:00Z".parse().unwrap(), resources: vec![resource.clone()] };
        let last_call = "2027-01-04T00:00:00Z".parse().unwrap();
        let expected = Caller { resource, user: "ci".into(), program: "tool/v1".into(), last_call };
        assert_eq!(scan(log.join("\n").as_bytes(), &query).unwrap(), [expected]);
    }
}
