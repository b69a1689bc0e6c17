//! Proof that a stream is complete: one base, replayed to the revision of the next, must equal it in every key.

use std::{collections::HashMap, path::Path};

use anyhow::Result;
use prost::Message;

use crate::etcd::snapshot::keys::{self, fingerprint};

#[derive(Debug, thiserror::Error)]
#[error("the stream does not lead from one backup to the next: {0}")]
pub struct Mismatch(String);

/// Returns the number of keys. Values, revisions, versions and leases are compared.
pub fn compare(replayed: &Path, expected: &Path) -> Result<usize> {
    let mut values = HashMap::new();
    keys::current(replayed, |pair| {
        Ok(values.insert(fingerprint(&pair.key), fingerprint(&pair.encode_to_vec())).is_none())
    })?;
    let count = values.len();
    keys::current(expected, |pair| match values.remove(&fingerprint(&pair.key)) {
        Some(value) if value == fingerprint(&pair.encode_to_vec()) => Ok(true),
        Some(_) => Err(Mismatch(format!("{} differs", pair.key.escape_ascii())).into()),
        None => Err(Mismatch(format!("{} is missing", pair.key.escape_ascii())).into()),
    })?;
    anyhow::ensure!(values.is_empty(), Mismatch(format!("{} keys are left over", values.len())));
    Ok(count)
}
