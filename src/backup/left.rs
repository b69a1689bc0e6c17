//! Repositories that a cluster has left by `backup move`, and must never use again.
//!
//! The cluster's timeline lists them, so they are in etcd and in each backup, and outlast a restore. Each host keeps a copy
//! for when etcd is down. The old repository itself gets a marker, for blank hosts whose config still names it.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};

use super::{
    environment::{credentials, folder_of},
    stream::location::Location,
};
use crate::{base::versioned, host::Host};

const PATH: &str = "/var/lib/controlplane-agent/left-repositories.json";
const FORMAT: u32 = 1;
/// Marks a snapshot which says that the cluster of its host name has left the repository.
pub(super) const MARKER_TAG: &str = "controlplane-agent-left";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Left {
    /// In one spelling, and without credentials.
    pub location: String,
    /// The hash of its file `config`, which is the same under any other name of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    left: BTreeSet<Left>,
}

/// One spelling for all that restic takes to be the same place.
pub fn plain_location(location: &str) -> String {
    let location = location.trim();
    if let Some(folder) = folder_of(location) {
        return std::path::PathBuf::from_iter(Path::new(folder).components()).display().to_string();
    }
    let location = credentials(location).map_or(location.into(), |secret| location.replace(secret, "***"));
    match Location::parse(&location) {
        Location::S3 { endpoint, bucket, prefix } => format!("s3:{}/{bucket}/{prefix}", endpoint.to_lowercase()),
        _ => location.replace("***@", ""),
    }
    .trim_end_matches('/')
    .into()
}

impl Left {
    /// Those that this host has heard of.
    pub fn known_to(host: &Host) -> Result<BTreeSet<Self>> {
        let file = match host.read(PATH) {
            // Anybody may list a repository, and only root can read the agent's state.
            Err(_) if !nix::unistd::geteuid().is_root() => None,
            file => file?,
        };
        let Some(file) = file else { return Ok(BTreeSet::new()) };
        let stored = versioned::read::<Stored>(PATH, &file.content, FORMAT);
        Ok(stored.map_err(|error| error.with_remedy("delete it, and the agent writes it again"))?.left)
    }

    pub fn remember(host: &Host, more: &BTreeSet<Self>) -> Result<()> {
        if more.is_empty() {
            return Ok(());
        }
        let known = Self::known_to(host)?;
        if more.is_subset(&known) {
            return Ok(());
        }
        let stored = Stored { version: FORMAT, left: &known | more };
        host.write_from(PATH, serde_json::to_vec(&stored)?.as_slice(), 0o600)
    }

    pub(super) fn to_tag(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(self).to_string())
    }

    pub(super) fn from_tag(text: &str) -> Option<Self> {
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).ok()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_has_one_spelling() {
        for (spellings, plain) in [
            (["/srv/repo/", "local:/srv/./repo", " /srv//repo"], "/srv/repo"),
            (["s3:S3.test/b/k8s/", "s3:https://s3.test/b//k8s", "s3://s3.test/b/x/../k8s"], "s3:https://s3.test/b/k8s"),
            (
                ["rest:https://me:a@r.test/x/", "rest:https://you:b@r.test/x", "rest:https://r.test/x"],
                "rest:https://r.test/x",
            ),
        ] {
            assert_eq!(spellings.map(plain_location), [plain; 3]);
        }
    }
}
