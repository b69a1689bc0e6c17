//! The writes in this host's audit log. etcd does not record who has made a change, and the API server does.

mod acts;
pub mod callers;

use std::{
    collections::VecDeque,
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use regex::bytes::Regex;
use serde::{Deserialize, Serialize};

pub use self::acts::{Act, acts};
use super::running;
use crate::{backup::named_by, host::Host, kubeadm::static_pod::API_SERVER};

/// Of one answer. The latest are kept.
const MAX_WRITES: usize = 20_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    pub from: Timestamp,
    pub to: Timestamp,
    /// Deletions are wanted from this earlier time, since an object can take long to go.
    pub deletions_from: Timestamp,
    /// Plurals.
    pub resources: Vec<String>,
    /// Words of which a line must have one, if there are any.
    pub names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verb {
    Create,
    Update,
    Delete,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Write {
    pub began: Timestamp,
    pub ended: Timestamp,
    pub user: String,
    pub verb: Verb,
    #[serde(flatten)]
    pub object: Object,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Object {
    pub api_group: String,
    pub resource: String,
    pub namespace: String,
    /// Empty if a collection was deleted, or the server made the name.
    pub name: String,
    #[serde(skip_serializing)]
    subresource: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    stage: String,
    verb: String,
    #[serde(rename = "requestURI")]
    request_uri: String,
    user: User,
    #[serde(default, rename = "sourceIPs")]
    source_ips: Vec<String>,
    impersonated_user: Option<User>,
    object_ref: Object,
    response_status: Status,
    request_received_timestamp: Timestamp,
    stage_timestamp: Timestamp,
}

#[derive(Deserialize)]
struct User {
    username: String,
}

#[derive(Deserialize)]
struct Status {
    code: u16,
}

fn parse(line: &[u8]) -> Option<Write> {
    let line = serde_json::from_slice(line).ok().filter(Line::has_written)?;
    let mut object_ref = line.object_ref;
    let verb = match (&*line.verb, &*std::mem::take(&mut object_ref.subresource)) {
        ("create", "") => Verb::Create,
        ("delete" | "deletecollection", "") | ("create", "eviction") => Verb::Delete,
        ("update" | "patch", _) | ("create", "binding") => Verb::Update,
        _ => return None,
    };
    if object_ref.resource == "namespaces" && object_ref.api_group.is_empty() {
        object_ref.namespace.clear();
    }
    // Server-side apply creates by a patch.
    let verb = if line.verb == "patch" && line.response_status.code == 201 { Verb::Create } else { verb };
    let user =
        line.user.username + &line.impersonated_user.map(|it| format!(" as {}", it.username)).unwrap_or_default();
    Some(Write { began: line.request_received_timestamp, ended: line.stage_timestamp, user, verb, object: object_ref })
}

impl Line {
    fn has_written(&self) -> bool {
        self.stage == "ResponseComplete" && self.response_status.code < 300 && !self.request_uri.contains("dryRun=")
    }
}

/// Oldest first. None if the API server keeps no log on this host.
fn log_files(host: &Host) -> Result<Vec<PathBuf>> {
    let log = running::pod(host, API_SERVER)?.and_then(|pod| named_by(&pod.0, "audit-log-path"));
    let Some((dir, stem)) = log.as_deref().and_then(|log| log.parent().zip(log.file_stem()?.to_str())) else {
        return Ok(Vec::new());
    };
    // Rotated files have their time between the stem and the extension, so they sort before the current one.
    let mut files = host.list(dir)?;
    files.retain(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(stem)));
    files.sort();
    Ok(files)
}

/// Oldest first.
pub fn writes(host: &Host, query: &Query) -> Result<Vec<Write>> {
    let mut found = VecDeque::new();
    for file in log_files(host)? {
        scan(&host.locate(&file)?, query, &mut found).with_context(|| format!("cannot read {}", file.display()))?;
    }
    Ok(found.into())
}

fn scan(path: &Path, query: &Query, found: &mut VecDeque<Write>) -> Result<()> {
    let file = fs::File::open(path)?;
    if Timestamp::try_from(file.metadata()?.modified()?)? < query.deletions_from {
        return Ok(());
    }
    // A log has hundreds of MB, and parsing is the slow part.
    let any_of = |words: &[String]| Vec::from_iter(words.iter().map(|word| regex::escape(word))).join("|");
    let resource = Regex::new(&format!(r#""resource":"({})""#, any_of(&query.resources)))?;
    let (name, deletion) = (Regex::new(&any_of(&query.names))?, Regex::new(r#""verb":"delete|"eviction""#)?);
    let stamp = Regex::new(r#""stageTimestamp":"[^"]+"#)?;
    let (mut reader, mut line) = (BufReader::with_capacity(256 << 10, file), Vec::new());
    while reader.read_until(b'\n', &mut line)? > 0 {
        let time =
            stamp.find(&line).and_then(|it| str::from_utf8(it.as_bytes()).ok()?.rsplit('"').next()?.parse().ok());
        let is_in_time = |time: Timestamp| {
            time <= query.to && (time >= query.from || (time >= query.deletions_from && deletion.is_match(&line)))
        };
        if time.is_some_and(is_in_time) && resource.is_match(&line) && name.is_match(&line) {
            found.extend(parse(&line));
            found.drain(..found.len().saturating_sub(MAX_WRITES));
        }
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_request_that_has_written_counts() {
        for (verb, subresource, code, query, expected) in [
            ("create", "", 201, "", Some(Verb::Create)),
            ("patch", "", 201, "", Some(Verb::Create)),
            ("patch", "scale", 200, "", Some(Verb::Update)),
            ("create", "eviction", 201, "", Some(Verb::Delete)),
            ("deletecollection", "", 200, "", Some(Verb::Delete)),
            ("create", "token", 201, "", None),
            ("delete", "", 403, "", None),
            ("update", "", 200, "?dryRun=All", None),
            ("get", "", 200, "", None),
        ] {
            let line = json!({
                "stage": "ResponseComplete", "verb": verb, "requestURI": query, "responseStatus": {"code": code},
                "user": {"username": "ci"}, "impersonatedUser": {"username": "admin"},
                "objectRef": {"resource": "pods", "subresource": subresource},
                "requestReceivedTimestamp": "2026-03-01T12:00:00.000001Z", "stageTimestamp": "2026-03-01T12:00:01Z",
            });
            let write = parse(line.to_string().as_bytes());
            assert_eq!(write.map(|it| (it.verb, it.user)), expected.map(|verb| (verb, "ci as admin".into())), "{line}");
            crate::fuzz::text(&line.to_string(), |line| drop(parse(line)));
        }
    }
}
