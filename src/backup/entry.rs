//! A backup as the repository lists it. Tags carry all that a listing needs, so no backup has to be opened.

use std::str::FromStr;

use jiff::Timestamp;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::{Manifest, Reason, format::KUBEZERO_DIR, timeline::Timeline};
use crate::config::Version;

/// Marks a restic snapshot as ours. Its value is the format's version, and no later format may rename it.
const FORMAT_TAG: &str = "controlplane-agent";
/// Marks a snapshot that only pins the backup with that ID. A tag on the backup itself would change its ID.
pub(super) const PIN_TAG: &str = "controlplane-agent-pin";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub id: String,
    pub time: Timestamp,
    pub cluster: String,
    pub revision: Option<i64>,
    pub etcd_cluster_id: Option<String>,
    /// Its timeline's ID. KubeZero's backups have none.
    pub timeline: Option<String>,
    /// Backups of version 0.1.0 have none.
    #[serde(skip)]
    pub timeline_record: Option<Timeline>,
    pub ca_pin: Option<String>,
    /// Only where it is not `ca_pin`.
    #[serde(skip)]
    pub cluster_uid: Option<String>,
    /// KubeZero records only the minor, so the patch of its backups reads 0.
    pub kubernetes_version: Option<Version>,
    /// The size of the etcd snapshot.
    pub bytes: Option<u64>,
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// The restic snapshots that pin it. In JSON, whether there is one.
    #[serde(rename = "pinned", skip_serializing_if = "Vec::is_empty", serialize_with = "as_true")]
    pub pins: Vec<String>,
    /// Made by KubeZero.
    pub legacy: bool,
    /// No part of the history of the timeline that counts.
    pub superseded: bool,
    /// 0 for KubeZero's.
    #[serde(skip)]
    pub format: u32,
    /// The stream that it is a base of.
    #[serde(skip)]
    pub stream: Option<StreamId>,
    #[serde(skip)]
    pub keys: Option<String>,
    #[serde(skip)]
    pub rotation: Option<String>,
    /// The ID that it had in its first repository, if it is a copy.
    #[serde(skip)]
    pub original: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamId {
    pub id: String,
    pub is_batched: bool,
}

fn as_true<S: serde::Serializer>(_: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(true)
}

/// An item of `restic snapshots --json`.
#[derive(Deserialize)]
pub(super) struct Snapshot {
    pub id: String,
    time: Timestamp,
    #[serde(default)]
    pub hostname: String,
    original: Option<String>,
    paths: Option<Vec<String>>,
    tags: Option<Vec<String>>,
    summary: Option<Summary>,
}

#[derive(Deserialize)]
struct Summary {
    #[serde(default)]
    total_files_processed: usize,
    #[serde(default)]
    total_bytes_processed: u64,
}

/// The host's files, the snapshot and the manifest.
pub(super) fn file_count(manifest: &Manifest) -> usize {
    manifest.files.len() + 2
}

pub(super) fn tags(manifest: &Manifest) -> Vec<String> {
    let tags = [
        format!("{FORMAT_TAG}={}", manifest.version),
        format!("revision={}", manifest.revision),
        format!("etcd-cluster={}", manifest.etcd_cluster_id),
        format!("ca={}", manifest.ca_pin),
        format!("kubernetes={}", manifest.kubernetes_version),
        format!("bytes={}", manifest.snapshot.bytes),
        format!("files={}", file_count(manifest)),
        format!("reason={}", manifest.reason),
    ];
    let uid = manifest.cluster_uid.iter().map(|uid| format!("uid={uid}"));
    // restic splits tags at commas, and trims them.
    let label = manifest.label.iter().map(|label| format!("label={}", utf8_percent_encode(label, NON_ALPHANUMERIC)));
    let stream = manifest.stream.iter().map(|it| format!("{}={}", stream_tag(it.is_batched), it.id));
    let keys = manifest.keys.iter().map(|keys| format!("keys={keys}"));
    let rotation = manifest.rotation.iter().map(|it| format!("rotation={it}"));
    let timeline = manifest.timeline.iter().map(|it| format!("timeline={}", it.to_tag()));
    tags.into_iter().chain(uid).chain(label).chain(stream).chain(keys).chain(rotation).chain(timeline).collect()
}

fn stream_tag(is_batched: bool) -> &'static str {
    if is_batched { "batched-stream" } else { "stream" }
}

impl Snapshot {
    pub(super) fn tag<T: FromStr>(&self, name: &str) -> Option<T> {
        self.tags.iter().flatten().find_map(|tag| tag.strip_prefix(name)?.strip_prefix('='))?.parse().ok()
    }

    /// The ID of the backup that this snapshot pins.
    pub(super) fn pinned(&self) -> Option<String> {
        self.tag(PIN_TAG)
    }

    fn kubezero_version(&self) -> Option<Version> {
        self.tags.iter().flatten().find_map(|tag| tag.parse().or_else(|_| format!("{tag}.0").parse()).ok())
    }

    /// `None` for somebody else's snapshot, and for one of ours that lacks a file.
    pub(super) fn entry(&self) -> Option<Entry> {
        let entry = Entry {
            id: self.id.clone(),
            time: self.time,
            cluster: self.hostname.clone(),
            original: self.original.clone(),
            ..Entry::default()
        };
        let Some(format) = self.tag::<String>(FORMAT_TAG) else {
            return self.paths.as_ref().is_some_and(|paths| paths == &[KUBEZERO_DIR]).then(|| Entry {
                kubernetes_version: self.kubezero_version(),
                bytes: self.summary.as_ref().map(|summary| summary.total_bytes_processed),
                legacy: true,
                ..entry
            });
        };
        let format = format.parse().unwrap_or(u32::MAX);
        // restic saves a snapshot even when it could not read a file, and the run may die before forgetting it.
        let counts = self.summary.as_ref().zip(self.tag::<usize>("files"));
        let incomplete = counts.is_some_and(|(summary, expected)| summary.total_files_processed < expected);
        let timeline_record = self.tag::<String>("timeline").and_then(|text| Timeline::from_tag(&text));
        (format > super::FORMAT || !incomplete).then(|| Entry {
            revision: self.tag("revision"),
            etcd_cluster_id: self.tag("etcd-cluster"),
            timeline: timeline_record.as_ref().map(|it| it.id.clone()).or(self.tag("etcd-cluster")),
            timeline_record,
            ca_pin: self.tag("ca"),
            cluster_uid: self.tag("uid"),
            kubernetes_version: self.tag("kubernetes"),
            bytes: self.tag("bytes"),
            reason: self.tag::<String>("reason").and_then(|reason| serde_json::from_value(reason.into()).ok()),
            label: self.tag::<String>("label").map(|label| percent_decode_str(&label).decode_utf8_lossy().into()),
            format,
            stream: [false, true]
                .into_iter()
                .find_map(|is_batched| Some(StreamId { id: self.tag(stream_tag(is_batched))?, is_batched })),
            keys: self.tag("keys"),
            rotation: self.tag("rotation"),
            ..entry
        })
    }
}

impl Entry {
    /// What the listing will say of a backup that has just been stored.
    pub fn of(id: String, manifest: &Manifest) -> Option<Self> {
        let (hostname, tags) = (manifest.cluster.clone(), Some(tags(manifest)));
        Snapshot { id, time: manifest.time, hostname, original: None, paths: None, tags, summary: None }.entry()
    }

    /// The same in all backups of one cluster, across restores and a change of its CA. KubeZero's have none.
    pub fn uid(&self) -> Option<&str> {
        self.cluster_uid.as_deref().or(self.ca_pin.as_deref())
    }

    /// Whether it is the base of a stream that restic writes.
    pub fn is_batched(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.is_batched)
    }

    /// The same in each copy of it.
    pub fn first_id(&self) -> &str {
        self.original.as_ref().unwrap_or(&self.id)
    }

    /// As restic shows it.
    pub fn short_id(&self) -> &str {
        self.id.get(..8).unwrap_or(&self.id)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::backup::format::tests::manifest;

    fn listed(path: &str, tags: Value, files: usize) -> Option<Entry> {
        let snapshot = json!({
            "id": "abc", "time": "2026-03-01T13:00:00+01:00", "hostname": "lab", "paths": [path], "tags": tags,
            "summary": {"total_files_processed": files, "total_bytes_processed": 9},
        });
        serde_json::from_value::<Snapshot>(snapshot).unwrap().entry()
    }

    #[test]
    fn tags_carry_the_listing() {
        let manifest = manifest();
        assert_eq!(
            json!(listed("/stage", json!(tags(&manifest)), 3)),
            json!({
                "id": "abc", "time": "2026-03-01T12:00:00Z", "cluster": "lab", "revision": 4711,
                "etcdClusterId": "cdf818194e3a8c32", "caPin": manifest.ca_pin, "kubernetesVersion": "v1.33.4",
                "bytes": 2097184, "reason": "beforeUpgrade", "legacy": false, "superseded": false,
                "timeline": "cdf818194e3a8c32",
            })
        );
        let timeline = Some(Timeline { replaces: [("a,b".into(), 7)].into(), ..Timeline::new("own") });
        let entry = listed("/stage", json!(tags(&Manifest { timeline: timeline.clone(), ..manifest })), 3).unwrap();
        assert_eq!((entry.timeline.as_deref(), entry.timeline_record), (Some("own"), timeline));
    }

    #[test]
    fn foreign_and_incomplete_snapshots_are_no_backups() {
        assert_eq!(listed("/home", json!(null), 3), None);
        assert_eq!(listed("/home", json!(["v1.31"]), 3), None);
        assert_eq!(listed("/stage", json!(tags(&manifest())), 2), None);
    }

    #[test]
    fn kubezeros_and_newer_backups_are_listed() {
        let legacy = listed("/tmp/kubezero", json!(["v1.31"]), 3).unwrap();
        assert_eq!((legacy.legacy, legacy.kubernetes_version), (true, Some(Version::new(1, 31, 0))));
        assert!(listed("/tmp/kubezero", json!(null), 3).unwrap().legacy);
        assert_eq!(listed("/stage", json!(["controlplane-agent=2", "files=9"]), 3).unwrap().format, 2);
    }
}
