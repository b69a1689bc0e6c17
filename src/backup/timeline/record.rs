//! What is recorded of a timeline: in etcd while its cluster lives, and in each of its backups.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{backup::Left, etcd::records::Record};

/// A revision for each timeline's ID. A stream that has no base counts as a timeline with the stream's ID.
pub type Ends = BTreeMap<String, i64>;

/// It has the format version of the record or the backup that carries it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Timeline {
    /// etcd's cluster ID in hex, unless the cause is [`Cause::WentBack`].
    pub id: String,
    /// `None` for a cluster's first timeline, and for one that was begun by hand or by version 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// What this cluster was before, each up to the revision at which it ended.
    #[serde(default, skip_serializing_if = "Ends::is_empty")]
    pub follows: Ends,
    /// What was given up for this timeline, each up to the revision that it had then.
    #[serde(default, skip_serializing_if = "Ends::is_empty")]
    pub replaces: Ends,
    /// The repositories that the cluster has moved away from.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub left: BTreeSet<Left>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    pub cause: Cause,
    pub host: String,
    pub time: Timestamp,
    /// The timeline that the data came from. KubeZero's backups have none.
    pub parent: Option<String>,
    /// The parent's revision that the data had.
    pub revision: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    Restore,
    Recover,
    /// etcd has kept its cluster ID and lost revisions, as when every host is reset to a snapshot of its disk.
    WentBack,
}

impl Record for Timeline {
    const KIND: &str = "timelines";
}

/// Keeps the higher revision where both have one.
fn raise(ends: &mut Ends, others: &Ends) {
    for (id, revision) in others {
        ends.entry(id.clone()).and_modify(|own| *own = *revision.max(own)).or_insert(*revision);
    }
}

impl Timeline {
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), ..Self::default() }
    }

    pub fn also_replace(&mut self, ends: &Ends) {
        raise(&mut self.replaces, ends);
        self.replaces.remove(&self.id);
    }

    /// Makes `earlier`, up to that revision, and all that it followed the past of this timeline.
    pub fn follow(&mut self, earlier: &Self, end: i64) {
        let end = Ends::from([(earlier.id.clone(), end)]);
        raise(&mut self.follows, &end);
        self.also_replace(&end);
        self.inherit(earlier);
    }

    /// Takes over what `other` follows, replaces and has left.
    pub fn inherit(&mut self, other: &Self) {
        raise(&mut self.follows, &other.follows);
        self.follows.remove(&self.id);
        self.also_replace(&other.replaces);
        self.left.extend(other.left.iter().cloned());
    }

    pub fn has_replaced(&self, id: &str, revision: i64) -> bool {
        self.replaces.get(id).is_some_and(|end| revision <= *end)
    }

    /// The last revision of that timeline which is part of this one's history. `None` if no revision is.
    pub fn share_of(&self, id: &str) -> Option<i64> {
        if id == self.id { Some(i64::MAX) } else { self.follows.get(id).copied() }
    }

    /// restic splits tags at commas, so JSON cannot stand there as it is.
    pub fn to_tag(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(self).to_string())
    }

    pub fn from_tag(text: &str) -> Option<Self> {
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok()
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let cause = match self.cause {
            Cause::Restore => "a restore",
            Cause::Recover => "`etcd recover`",
            Cause::WentBack => "etcd going back to older data",
        };
        write!(f, "{cause} on {} at {:.0}", self.host, self.time)
    }
}
