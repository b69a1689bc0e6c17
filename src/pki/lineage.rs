//! What a control-plane host keeps of its cluster's rotations. The file lies in the PKI, so backups and tickets have it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Problem,
    layout::{Ca, content},
    x509::{Cert, Chain},
};
use crate::{
    base::versioned,
    config::paths,
    host::{File, FileSet},
};

const FORMAT: u32 = 1;
/// Clients limit the length of a chain. Three let a pod outlast three rotations.
const MOST_CROSS_CERTIFICATES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Key {
    Ca,
    EtcdCa,
    FrontProxyCa,
    ServiceAccount,
    Encryption,
}

impl Key {
    pub const ALL: [Self; 5] = [Self::Ca, Self::EtcdCa, Self::FrontProxyCa, Self::ServiceAccount, Self::Encryption];

    pub(super) fn ca(self) -> Option<Ca> {
        match self {
            Self::Ca => Some(Ca::Cluster),
            Self::EtcdCa => Some(Ca::Etcd),
            Self::FrontProxyCa => Some(Ca::FrontProxy),
            Self::ServiceAccount | Self::Encryption => None,
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// A host works with any host that is one phase away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// The old keys are used, and both are accepted.
    Trust,
    /// The new keys are used, and both are accepted.
    Switch,
    /// Only the new keys are left.
    Finish,
    /// After an abort, the old keys are used again, and both are accepted.
    Revert,
    /// After an abort, only the old keys are left.
    Withdraw,
}

impl Phase {
    pub fn uses_new(self) -> bool {
        matches!(self, Self::Switch | Self::Finish)
    }

    pub fn is_last(self) -> bool {
        matches!(self, Self::Finish | Self::Withdraw)
    }

    /// What a host does in it.
    pub fn purpose(self) -> &'static str {
        match self {
            Self::Trust => "trust the new keys",
            Self::Switch => "use the new keys",
            Self::Finish => "drop the old keys",
            Self::Revert => "use the old keys again",
            Self::Withdraw => "drop the new keys",
        }
    }

    /// Whether a host in this phase works beside hosts that are in `current`, or on their way to it.
    pub fn fits(self, current: Self) -> bool {
        !current.is_last() || self.uses_new() == current.uses_new()
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// All of a rotation that decides a host's files, and is no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    pub id: String,
    pub keys: BTreeSet<Key>,
    pub phase: Phase,
    pub started: Timestamp,
    /// For a backup without a quorum, which cannot ask etcd.
    pub cluster_uid: String,
    /// The `kid` in the tokens of each side.
    pub old_token_keys: Vec<String>,
    pub new_token_keys: Vec<String>,
    /// Some object could not be written again, so the key that it is stored with stays for reading.
    pub keeps_encryption_keys: bool,
}

impl Rotation {
    /// Begins the ID of one that stands for the change from an older backup's keys to today's.
    pub const OF_RESTORE: &str = "restore-";

    pub fn has(&self, key: Key) -> bool {
        self.keys.contains(&key)
    }

    /// Whether workers and pods hold anything of these keys.
    pub fn reaches_nodes(&self) -> bool {
        self.has(Key::Ca) || self.has(Key::ServiceAccount)
    }

    pub fn unused_token_keys(&self) -> &[String] {
        if self.phase.uses_new() { &self.old_token_keys } else { &self.new_token_keys }
    }

    /// By a token's `kid`. One that names no key is from before any rotation.
    pub fn has_retired_token(&self, id: &str) -> bool {
        let unused = self.unused_token_keys();
        unused.iter().any(|it| it == id) || (id.is_empty() && self.phase.uses_new() && !unused.is_empty())
    }

    pub fn names(&self) -> String {
        Vec::from_iter(self.keys.iter().map(Key::to_string)).join(", ")
    }
}

/// Shared files by their usual path. The encryption config has its usual path here, wherever the host keeps it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct KeySet(pub(super) BTreeMap<PathBuf, String>);

impl KeySet {
    pub(super) fn get(&self, path: impl AsRef<Path>) -> Option<&str> {
        self.0.get(path.as_ref()).map(String::as_str)
    }

    pub(super) fn files(&self) -> FileSet {
        self.0.iter().map(|(path, text)| (path.clone(), File::private(text.as_str()))).collect()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sides {
    pub old: KeySet,
    pub new: KeySet,
}

impl Sides {
    /// The keys in use in that phase, and the others.
    pub(super) fn in_phase(&self, phase: Phase) -> (&KeySet, &KeySet) {
        if phase.uses_new() { (&self.new, &self.old) } else { (&self.old, &self.new) }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lineage {
    pub(super) version: u32,
    /// The latest, in the phase that this host is in or on its way to.
    pub rotation: Option<Rotation>,
    /// Until this host has ended the rotation.
    pub sides: Option<Sides>,
    /// Each cluster CA, signed by the one before it; the newest first.
    pub cross_certificates: String,
    /// A rotation has turned encryption on, whatever the config says.
    pub encrypts: bool,
}

impl Lineage {
    pub fn among(files: &FileSet) -> Result<Self, Problem> {
        let read = |text| versioned::read("it", text, FORMAT).map_err(|error| Problem::unusable(paths::LINEAGE, error));
        content(files, paths::LINEAGE).map_or(Ok(Self::default()), read)
    }

    pub fn to_file(&self) -> Result<File> {
        Ok(File::private(serde_json::to_vec_pretty(&Self { version: FORMAT, ..self.clone() })?))
    }

    /// What a server adds to its certificate, so that clients that only know an earlier CA still verify it.
    pub(super) fn chain_of(&self, is_signer: impl Fn(&Cert) -> bool, now: Timestamp) -> String {
        let all = Chain::parse(self.cross_certificates.as_bytes());
        let own = all.iter().flat_map(Chain::all).skip_while(|cert| !is_signer(cert));
        own.take_while(|cert| now < cert.not_after).take(MOST_CROSS_CERTIFICATES).map(|cert| cert.pem()).collect()
    }
}
