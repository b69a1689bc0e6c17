//! One object, and what becomes of it.

use serde::Serialize;
use serde_json::Value;

use crate::archive::Id;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Action {
    Create,
    Overwrite,
    /// It exists and gets its owners: an interrupted run has made it, or the garbage collector has not taken it yet.
    Finish,
    /// A volume that is given to its claim again.
    Rebind,
    /// It exists as it was.
    Same,
    /// It exists, has changed, and is left alone.
    Differs,
    Skip,
    /// It should come back and cannot.
    Blocked,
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
    pub uid: String,
    pub owners: Vec<String>,
    /// Of a claim, its volume. Of a StatefulSet, how the names of its claims begin.
    pub storage: Vec<String>,
    /// Of a volume, the claim that it is for.
    pub claim: Option<Id>,
}

impl Item {
    pub(super) fn new(id: Id, object: &Value) -> Self {
        let owners = list(&object["metadata"]["ownerReferences"]).map(|owner| text(&owner["uid"]).into()).collect();
        let templates = list(&object["spec"]["volumeClaimTemplates"]).filter(|_| id.folder == "statefulsets");
        let claims = templates.map(|template| format!("{}-{}-", text(&template["metadata"]["name"]), id.name));
        let storage = claims.chain(object["spec"]["volumeName"].as_str().map(String::from)).collect();
        let (api_version, uid) = (text(&object["apiVersion"]).into(), text(&object["metadata"]["uid"]).into());
        Self {
            id,
            action: Action::Create,
            reason: String::new(),
            diff: String::new(),
            has_lost_data: false,
            outline: Outline { api_version, uid, owners, storage, claim: None },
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

    /// Whether the operator has something left to do.
    pub fn is_incomplete(&self) -> bool {
        self.action == Action::Blocked || self.has_lost_data
    }
}

pub(super) fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
