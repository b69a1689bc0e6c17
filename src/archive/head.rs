//! The few fields of a stored object that are needed to select it. They are read without an API server.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prost::Message;
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use super::{
    Id,
    kinds::{CLAIMS, SNAPSHOT_CONTENTS, SNAPSHOTS, VOLUMES},
};

const ACCOUNT_UID: &str = "kubernetes.io/service-account.uid";
/// How the field managers of the tools that people type begin.
const PEOPLES_TOOLS: [&str; 4] = ["kubectl", "helm", "k9s", "agent-undelete"];

#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Head {
    #[prost(string, tag = "5")]
    pub uid: String,
    #[prost(message, optional, tag = "9")]
    #[serde(deserialize_with = "is_set")]
    deletion_timestamp: Option<()>,
    #[prost(message, repeated, tag = "13")]
    pub owner_references: Vec<Owner>,
}

#[derive(Clone, PartialEq, Message, Deserialize)]
pub struct Owner {
    #[prost(string, tag = "4")]
    pub uid: String,
}

/// More of the metadata. It can be large, so it is not kept.
#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Marks {
    #[prost(btree_map = "string, string", tag = "11")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")]
    annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "17")]
    managed_fields: Vec<Manager>,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Manager {
    #[prost(string, tag = "1")]
    manager: String,
    #[prost(message, optional, tag = "4")]
    #[serde(deserialize_with = "time")]
    time: Option<Time>,
    #[prost(string, tag = "8")]
    subresource: String,
}

#[derive(Clone, Copy, Message)]
struct Time {
    #[prost(int64, tag = "1")]
    seconds: i64,
}

fn is_set<'de, D: Deserializer<'de>>(field: D) -> Result<Option<()>, D::Error> {
    Ok(Option::<String>::deserialize(field)?.map(drop))
}

fn time<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Time>, D::Error> {
    Ok(Option::<Timestamp>::deserialize(field)?.map(|time| Time { seconds: time.as_second() }))
}

#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = "2")]
    object: Option<Sections>,
}

/// Of a built-in kind, each still in protobuf.
#[derive(Message)]
struct Sections {
    #[prost(bytes, tag = "1")]
    metadata: Vec<u8>,
}

#[derive(Message)]
struct ClaimEnvelope {
    #[prost(message, optional, tag = "2")]
    claim: Option<Claim>,
}

#[derive(Message)]
struct Claim {
    #[prost(message, optional, tag = "2")]
    spec: Option<ClaimSpec>,
}

#[derive(Message)]
struct ClaimSpec {
    #[prost(string, tag = "3")]
    volume_name: String,
}

fn metadata<T: Message + Default + DeserializeOwned>(plain: &[u8]) -> Option<T> {
    #[derive(Deserialize)]
    struct Object<T> {
        metadata: T,
    }
    match plain.strip_prefix(b"k8s\0") {
        Some(protobuf) => T::decode(&*Envelope::decode(protobuf).ok()?.object?.metadata).ok(),
        None => serde_json::from_slice::<Object<T>>(plain).ok().map(|object| object.metadata),
    }
}

/// The volume of a claim, or the content of a VolumeSnapshot.
pub(super) fn storage_of(id: &Id, plain: &[u8]) -> Option<Id> {
    let in_json = |pointer| Some(serde_json::from_slice::<Value>(plain).ok()?.pointer(pointer)?.as_str()?.to_owned());
    let (folder, name) = match (&*id.folder, plain.strip_prefix(b"k8s\0")) {
        (CLAIMS, Some(protobuf)) => (VOLUMES, ClaimEnvelope::decode(protobuf).ok()?.claim?.spec?.volume_name),
        (CLAIMS, None) => (VOLUMES, in_json("/spec/volumeName")?),
        (SNAPSHOTS, _) => (SNAPSHOT_CONTENTS, in_json("/status/boundVolumeSnapshotContentName")?),
        _ => return None,
    };
    (!name.is_empty()).then(|| Id::new(folder, "", &name))
}

impl Head {
    pub(super) fn parse(plain: &[u8]) -> Option<Self> {
        metadata(plain)
    }

    pub fn of(object: &Value) -> Self {
        Self::deserialize(&object["metadata"]).unwrap_or_default()
    }

    pub fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }
}

impl Marks {
    pub fn parse(plain: &[u8]) -> Option<Self> {
        metadata(plain)
    }

    /// Of a token Secret. Kubernetes deletes it with that ServiceAccount, though it names no owner.
    pub fn account_uid(mut self) -> Option<String> {
        self.annotations.remove(ACCOUNT_UID)
    }

    /// Helm marks the record of a release before it deletes anything, and cannot upgrade it from then on.
    pub fn is_uninstalled_release(&self) -> bool {
        let label = |name| self.labels.get(name).map(String::as_str);
        label("owner") == Some("helm") && matches!(label("status"), Some("uninstalling" | "uninstalled"))
    }

    /// Whether the last write came from a tool that people type, and not from a controller.
    pub fn is_written_by_person(&self) -> bool {
        let is_person = |it: &Manager| PEOPLES_TOOLS.iter().any(|tool| it.manager.starts_with(tool));
        let last = self.managed_fields.iter().max_by_key(|it| (it.time.map(|time| time.seconds), is_person(it)));
        last.is_some_and(|it| is_person(it) && it.subresource != "status")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_head_is_read_from_both_formats_and_nothing_panics() {
        let json = br#"{"metadata": {"uid": "u", "deletionTimestamp": "2026-01-01T00:00:00Z",
            "ownerReferences": [{"uid": "o", "kind": "Till"}]}, "spec": {}}"#;
        let protobuf = b"k8s\0\x0a\x02\x0a\x00\x12\x0e\x0a\x0c\x2a\x01u\x4a\x02\x08\x01\x6a\x03\x22\x01o";
        for bytes in [&json[..], protobuf] {
            let head = Head::parse(bytes).unwrap();
            assert_eq!((&*head.uid, head.is_terminating(), &*head.owner_references[0].uid), ("u", true, "o"));
            let claim = Id::new(CLAIMS, "shop", "data");
            crate::fuzz::text(&String::from_utf8_lossy(bytes), |bytes| {
                drop((Head::parse(bytes), Marks::parse(bytes), storage_of(&claim, bytes)))
            });
        }
        assert!(!Head::of(&json!({"metadata": {"uid": "u"}})).is_terminating());
    }

    #[test]
    fn the_last_field_manager_tells_a_person_from_a_controller() {
        let by = |manager: &str, second: u8, subresource: &str| json!({"manager": manager, "time": format!("2026-01-01T00:00:0{second}Z"), "subresource": subresource});
        for (managers, expected) in [
            (json!([by("kubectl-create", 1, "")]), true),
            (json!([by("operator", 1, ""), by("helm", 2, "")]), true),
            (json!([by("kubectl-edit", 1, ""), by("operator", 2, "status")]), false),
            (json!([by("kubectl-patch", 1, "status")]), false),
            (json!([]), false),
        ] {
            let object = json!({"metadata": {"managedFields": managers}}).to_string();
            assert_eq!(Marks::parse(object.as_bytes()).unwrap().is_written_by_person(), expected, "{object}");
        }
    }

    #[test]
    fn a_claim_and_a_snapshot_name_their_storage() {
        let claim = b"k8s\0\x12\x06\x12\x04\x1a\x02pv";
        assert_eq!(storage_of(&Id::new(CLAIMS, "shop", "a"), claim), Some(Id::new(VOLUMES, "", "pv")));
        assert_eq!(storage_of(&Id::new("pods", "shop", "a"), claim), None);
        let snapshot = br#"{"status": {"boundVolumeSnapshotContentName": "c"}}"#;
        assert_eq!(storage_of(&Id::new(SNAPSHOTS, "shop", "a"), snapshot), Some(Id::new(SNAPSHOT_CONTENTS, "", "c")));
    }
}
