//! One object, and what becomes of it.

use serde::Serialize;
use serde_json::Value;

use super::{
    delivery::Delivery,
    finished::is_finished,
    json::{list, text},
};
use crate::archive::Id;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Create,
    Overwrite,
    /// It exists and gets its owners: an interrupted run has made it, or the garbage collector has not taken it yet.
    Finish,
    /// A volume that is given to its claim again, or a content to its snapshot.
    Rebind,
    /// It exists as it was.
    Same,
    /// It exists, has changed, and is left alone.
    Differs,
    Skip,
    /// It should come back and cannot.
    Blocked,
    /// It was written, and has not stayed.
    Gone,
}

impl Action {
    pub fn writes(self) -> bool {
        matches!(self, Self::Create | Self::Overwrite | Self::Finish | Self::Rebind)
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Item {
    #[serde(flatten)]
    pub id: Id,
    pub action: Action,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// From the live object to the stored one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub diff: String,
    #[serde(rename = "dataLost", skip_serializing_if = "std::ops::Not::not")]
    pub has_lost_data: bool,
    /// What the rules read. The whole object is decoded again when it is written, so that memory stays small.
    #[serde(skip)]
    pub(super) outline: Outline,
    /// Lower ones are made first.
    #[serde(skip)]
    pub(super) rank: usize,
    /// Of the object that has its place in the cluster now.
    #[serde(skip)]
    pub(super) live_uid: Option<String>,
    #[serde(skip)]
    pub(super) live_owners: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Outline {
    pub api_version: String,
    pub kind: String,
    pub uid: String,
    pub owners: Vec<String>,
    /// Of a claim, its volume. Of a StatefulSet, how the names of its claims begin.
    pub storage: Vec<String>,
    /// Of a volume, the claim that it is for.
    pub claim: Option<Id>,
    /// Of a token Secret, its ServiceAccount.
    pub account: Option<Id>,
    pub has_replicas: bool,
    pub is_paused: bool,
    pub is_finished: bool,
    pub has_status: bool,
    pub status_way: StatusWay,
    pub delivery: Option<Delivery>,
    /// Fields that come back otherwise than they were stored, by JSON pointer. Null leaves one out.
    amendments: Vec<(String, Value)>,
    /// An object that was never stored.
    pub whole: Option<Value>,
}

/// How a custom resource gets its status back.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum StatusWay {
    /// Its status is no subresource, or it has none to get back.
    #[default]
    InObject,
    /// At once, in the version that its CRD stores.
    ThroughEtcd { api_version: String },
    /// By a second request.
    Afterwards,
}

impl Outline {
    fn of(id: &Id, object: &Value) -> Self {
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let templates = list(&spec["volumeClaimTemplates"]).filter(|_| id.folder == "statefulsets");
        let claims = templates.map(|template| format!("{}-{}-", text(&template["metadata"]["name"]), id.name));
        let is_token = id.folder == "secrets" && object["type"] == "kubernetes.io/service-account-token";
        let account = text(&metadata["annotations"]["kubernetes.io/service-account.name"]);
        Self {
            api_version: text(&object["apiVersion"]).into(),
            kind: text(&object["kind"]).into(),
            uid: text(&metadata["uid"]).into(),
            owners: list(&metadata["ownerReferences"]).map(|owner| text(&owner["uid"]).into()).collect(),
            storage: claims.chain(spec["volumeName"].as_str().map(String::from)).collect(),
            account: is_token.then(|| Id::new("serviceaccounts", &id.namespace, account)),
            has_replicas: spec["replicas"].as_u64() > Some(0),
            is_paused: spec["paused"] == true,
            is_finished: is_finished(id, object),
            has_status: !object["status"].is_null(),
            delivery: Delivery::of(metadata),
            ..Self::default()
        }
    }
}

impl Item {
    pub(super) fn new(id: Id, object: &Value) -> Self {
        Self {
            outline: Outline::of(&id, object),
            id,
            action: Action::Create,
            reason: String::new(),
            diff: String::new(),
            has_lost_data: false,
            rank: 0,
            live_uid: None,
            live_owners: Vec::new(),
        }
    }

    pub(super) fn set(&mut self, action: Action, reason: impl Into<String>) {
        (self.action, self.reason) = (action, reason.into());
    }

    pub(super) fn remark(&mut self, remark: &str) {
        if !self.reason.contains(remark) {
            self.reason = if self.reason.is_empty() { remark.into() } else { format!("{}; {remark}", self.reason) };
        }
    }

    pub(super) fn amend(&mut self, pointer: &str, value: Value) {
        self.outline.amendments.push((pointer.into(), value));
    }

    pub(super) fn amended(&self, mut object: Value) -> Value {
        for (pointer, value) in &self.outline.amendments {
            let (parent, key) = pointer.rsplit_once('/').unwrap_or_default();
            let Some(parent) = object.pointer_mut(parent).and_then(Value::as_object_mut) else { continue };
            match (key.replace("~1", "/"), value) {
                (key, Value::Null) => parent.remove(&key),
                (key, value) => parent.insert(key, value.clone()),
            };
        }
        object
    }

    /// Whether the operator has something left to do.
    pub fn is_incomplete(&self) -> bool {
        matches!(self.action, Action::Blocked | Action::Gone) || self.has_lost_data
    }
}
