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
    let summary = Summary::of(replayed)?;
    if summary == Summary::of(expected)? { Ok(summary.keys) } else { compare_each(replayed, expected) }
}

/// It does not depend on the order of the keys, and needs no memory for their values.
#[derive(Default, PartialEq)]
struct Summary {
    keys: usize,
    sum: u128,
}

impl Summary {
    fn of(snapshot: &Path) -> Result<Self> {
        let mut summary = Self::default();
        keys::current(snapshot, |pair| {
            summary.keys += 1;
            summary.sum = summary.sum.wrapping_add(u128::from_le_bytes(fingerprint(&pair.encode_to_vec())));
            Ok(true)
        })?;
        Ok(summary)
    }
}

/// Names the first difference.
fn compare_each(replayed: &Path, expected: &Path) -> Result<usize> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::snapshot::{bolt_writer::Writer, keys::KeyValue, rewrite::position};

    fn snapshot(pairs: &[(&str, &str)]) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::create(file.path(), 4096).unwrap();
        for (index, &(key, value)) in pairs.iter().enumerate().rev() {
            let pair = KeyValue { key: key.into(), value: value.into(), version: 1, ..KeyValue::default() };
            writer.put(&position(1, index), pair.encode_to_vec()).unwrap();
        }
        writer.end_bucket(b"key").unwrap();
        writer.finish().unwrap();
        file
    }

    #[test]
    fn only_the_order_and_earlier_values_may_differ() {
        let expected = snapshot(&[("a", "1"), ("b", "2")]);
        for (replayed, difference) in [
            (&[("b", "old"), ("b", "2"), ("a", "1")][..], None),
            (&[("a", "1"), ("b", "3")], Some("b differs")),
            (&[("a", "2"), ("b", "1")], Some("b differs")),
            (&[("b", "2")], Some("a is missing")),
            (&[("a", "1"), ("b", "2"), ("c", "3")], Some("1 keys are left over")),
        ] {
            let found = compare(snapshot(replayed).path(), expected.path());
            let found = found.map_err(|error| error.downcast::<Mismatch>().unwrap().0);
            assert_eq!(found, difference.map_or(Ok(2), |it| Err(it.to_owned())));
        }
    }
}
