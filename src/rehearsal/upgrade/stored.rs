//! The built-in kinds of which a snapshot has objects. A server says nothing of those that it no longer knows.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;

use crate::{
    cluster::{kinds::Kind, stored::Type},
    etcd::snapshot::keys,
};

/// The API server's own notes of used addresses and ports, which it never serves.
const INTERNAL: &str = "RangeAllocation";

#[derive(Default)]
pub struct Stored(BTreeMap<Type, Objects>);

struct Objects {
    count: usize,
    example: String,
}

impl Stored {
    pub fn read(snapshot: &Path, prefix: &str) -> Result<Self> {
        let (prefix, mut stored) = (format!("{prefix}/"), Self::default());
        keys::current(snapshot, |pair| {
            if let Some((key, of)) = pair.key.strip_prefix(prefix.as_bytes()).zip(Type::of(&pair.value)) {
                let first = || Objects { count: 0, example: String::from_utf8_lossy(key).into() };
                stored.0.entry(of).or_insert_with(first).count += 1;
            }
            Ok(true)
        })?;
        Ok(stored)
    }

    /// A line for each kind that is not `served`. What the cluster does not serve `today` either is left over from long ago.
    pub fn unserved(&self, served: &[Kind], today: &[Kind]) -> Vec<String> {
        let is_among = |kinds: &[Kind], of: &Type| kinds.iter().any(|kind| kind.is(of.group(), &of.kind));
        let is_lost =
            |of: &Type| of.kind != INTERNAL && !is_among(served, of) && (today.is_empty() || is_among(today, of));
        let describe = |(of, Objects { count, example }): (&Type, &Objects)| {
            format!("{} of {} is no longer served, and etcd has {count}, such as {example}", of.kind, of.api_version)
        };
        self.0.iter().filter(|(of, _)| is_lost(of)).map(describe).collect()
    }
}
