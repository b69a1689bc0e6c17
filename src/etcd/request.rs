//! Every request that the agent sends to a member, as data.

use std::time::Duration;

use super::members::Alarm;

#[derive(Clone, Debug)]
pub enum Request {
    Get(String),
    /// The values under a prefix.
    List(String),
    Put {
        key: String,
        stored: Stored,
        only_if: Option<Condition>,
    },
    /// At most `limit` keys from `from` and before `end`, each with the start of its value.
    Page {
        from: String,
        end: String,
        limit: i64,
    },
    Delete(String),
    DeletePrefix(String),
    GrantLease {
        seconds: i64,
    },
    RenewLease(i64),
    RevokeLease(i64),
    AddLearner {
        peer_url: String,
    },
    Promote(u64),
    RemoveMember(u64),
    /// Only the leader takes this.
    MoveLeader(u64),
    /// Drops the history before that revision, so that defragmenting can free its space.
    Compact(i64),
    /// Blocks the member until it is done.
    Defragment,
    /// Of this member's own keys, up to that revision. It reads them all.
    Hash(i64),
    Disarm(Alarm),
    /// Roles can be added and deleted under an alarm. Doing either twice is no error.
    AddRole(String),
    DeleteRole(String),
    ListRoles,
}

#[derive(Clone, PartialEq)]
pub struct Stored {
    pub value: Vec<u8>,
    /// 0 for none.
    pub lease: i64,
}

impl std::fmt::Debug for Stored {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} bytes", self.value.len())
    }
}

#[derive(Clone, Debug)]
pub enum Condition {
    /// The key to be written does not exist.
    Absent,
    /// The key to be written has this value.
    Holds(Vec<u8>),
    /// That key is attached to that lease.
    Leased { key: String, lease: i64 },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Done,
    /// The condition does not hold, or the lease has ended.
    Rejected,
    Value(Option<Stored>),
    Values(Vec<Vec<u8>>),
    Page(Vec<(String, Vec<u8>)>),
    Lease(i64),
    Roles(Vec<String>),
    Hash {
        hash: u32,
        compacted: i64,
    },
}

impl Request {
    pub fn limit(&self) -> Duration {
        Duration::from_secs(match self {
            Self::Defragment => 900,
            Self::Compact(_) => 600,
            Self::Hash(_) => 60,
            Self::MoveLeader(_) => 10,
            Self::RenewLease(_) => 3,
            _ => 5,
        })
    }
}
