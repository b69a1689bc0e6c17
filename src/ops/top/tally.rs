//! Adds up keys and writes by kind, namespace, writer and object.

use std::collections::HashMap;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::{
    archive::{
        Id,
        outline::{self, Opener},
    },
    etcd::snapshot::keys::KeyValue,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    /// The keys that exist, and their size with their values.
    pub keys: u64,
    pub bytes: u64,
    /// Of earlier revisions, which a compaction frees.
    pub old_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Default)]
pub struct Table {
    open: HashMap<String, Usage>,
    /// Rows to which nothing more is added. Those that cannot be among the top ones may be gone.
    complete: Vec<Row>,
}

/// Whether other changes of the same key are still to be added.
#[derive(Clone, Copy)]
pub enum More {
    MayFollow,
    /// With the number of rows that will be shown.
    None(usize),
}

#[derive(Default)]
pub struct Tally {
    pub total: Usage,
    pub kinds: Table,
    pub namespaces: Table,
    pub writers: Table,
    pub objects: Table,
    /// The plurals of the kinds.
    pub resources: std::collections::BTreeSet<String>,
    /// The latest time that an object names for a write.
    pub last_write: Option<Timestamp>,
}

pub fn size(change: &KeyValue) -> u64 {
    (change.key.len() + change.value.len()) as u64
}

impl Usage {
    pub fn of_write(change: &KeyValue) -> Self {
        Self { writes: 1, written_bytes: size(change), ..Self::default() }
    }

    fn add(&mut self, other: Self) {
        self.keys += other.keys;
        self.bytes += other.bytes;
        self.old_bytes += other.old_bytes;
        self.writes += other.writes;
        self.written_bytes += other.written_bytes;
    }
}

impl Table {
    fn add(&mut self, name: String, usage: Usage) {
        self.open.entry(name).or_default().add(usage);
    }

    fn add_last(&mut self, name: String, mut usage: Usage, limit: usize) {
        usage.add(self.open.remove(&name).unwrap_or_default());
        self.complete.push(Row { name, usage });
        if self.complete.len() > limit.saturating_mul(4).max(1000) {
            self.complete = top(std::mem::take(&mut self.complete), limit);
        }
    }

    pub fn top(mut self, limit: usize) -> Vec<Row> {
        self.complete.extend(self.open.into_iter().map(|(name, usage)| Row { name, usage }));
        top(self.complete, limit)
    }
}

/// The `limit` largest and the `limit` most written, the largest first.
fn top(mut rows: Vec<Row>, limit: usize) -> Vec<Row> {
    let by_size = |one: &Row, other: &Row| {
        let size = |row: &Row| row.usage.bytes + row.usage.old_bytes;
        size(other).cmp(&size(one)).then_with(|| one.name.cmp(&other.name))
    };
    rows.sort_by(by_size);
    let mut busiest = Vec::from_iter((0..rows.len()).filter(|at| rows[*at].usage.writes > 0));
    busiest.sort_by_key(|at| std::cmp::Reverse(rows[*at].usage.writes));
    busiest.truncate(limit);
    busiest.sort();
    let is_shown = |at: &usize| *at < limit || busiest.binary_search(at).is_ok();
    rows.into_iter().enumerate().filter(|(at, _)| is_shown(at)).map(|(_, row)| row).collect()
}

impl Tally {
    pub fn add(&mut self, opener: &Opener, change: &KeyValue, usage: Usage, more: More) {
        let (id, key) = (opener.id(&change.key), String::from_utf8_lossy(&change.key));
        let writer = match &id {
            _ if change.is_deletion() => "(deletions)".into(),
            Some(_) => self.writer(opener, change),
            None if key.starts_with("/controlplane-agent/") => "controlplane-agent".into(),
            None => "(not an object)".into(),
        };
        let kind = |id: &Id| id.definition().map_or(id.plural().into(), |definition| definition.name);
        self.total.add(usage);
        self.writers.add(writer, usage);
        self.kinds.add(id.as_ref().map_or_else(|| folder(&key), kind), usage);
        self.namespaces.add(id.as_ref().and_then(Id::home).map_or("(none)".into(), |home| home.name), usage);
        let object = id.as_ref().map_or_else(|| key.escape_debug().to_string(), Id::arguments);
        match more {
            More::MayFollow => self.objects.add(object, usage),
            More::None(limit) => self.objects.add_last(object, usage, limit),
        }
        self.resources.extend(id.map(|id| id.plural().to_owned()));
    }

    fn writer(&mut self, opener: &Opener, change: &KeyValue) -> String {
        let Some(plain) = opener.plain(change) else { return "(encrypted)".into() };
        let Some((time, manager)) = outline::read(&plain).and_then(|it| last_manager(&it)) else {
            return "(unknown)".into();
        };
        self.last_write = self.last_write.max(time);
        manager
    }
}

/// For a key that is no object: up to its second folder.
fn folder(key: &str) -> String {
    let end = key.match_indices('/').take(3).last().map(|(at, _)| at + 1).filter(|end| *end > 1);
    format!("(key) {}", key[..end.unwrap_or(key.len())].escape_debug())
}

/// Times have whole seconds. Within one, a status is taken to follow the write that has caused it.
fn last_manager(object: &Value) -> Option<(Option<Timestamp>, String)> {
    let time = |entry: &Value| entry["time"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
    let entries = object["metadata"]["managedFields"].as_array()?;
    let last = entries.iter().max_by_key(|entry| (time(entry), entry["subresource"] == "status"))?;
    Some((time(last), last["manager"].as_str()?.escape_debug().to_string()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_writer_is_the_manager_with_the_latest_time() {
        let entry = |(manager, second, subresource): &(&str, u8, &str)| json!({"manager": manager, "time": format!("2026-01-01T00:00:0{second}Z"), "subresource": subresource});
        for (entries, expected) in [
            (&[("helm", 1, ""), ("operator", 3, ""), ("kubelet", 2, "status")][..], Some("operator")),
            (&[("kubelet", 1, "status"), ("kubectl", 1, "")], Some("kubelet")),
            (&[], None),
        ] {
            let object = json!({"metadata": {"managedFields": Vec::from_iter(entries.iter().map(entry))}});
            assert_eq!(last_manager(&object).map(|(_, name)| name).as_deref(), expected);
        }
    }

    #[test]
    fn a_small_row_is_shown_if_it_is_written_most() {
        let mut table = Table::default();
        for (name, bytes, old_bytes, writes) in
            [("big", 50, 0, 0), ("old", 1, 90, 2), ("idle", 9, 0, 0), ("busy", 1, 1, 7)]
        {
            table.add(name.into(), Usage { bytes, old_bytes, writes, ..Usage::default() });
        }
        assert_eq!(Vec::from_iter(table.top(2).into_iter().map(|row| row.name)), ["old", "big", "busy"]);
    }

    #[test]
    fn dropping_complete_rows_early_changes_no_result() {
        let (mut whole, mut bounded) = (Table::default(), Table::default());
        for n in 0..10_000u64 {
            let usage = Usage { bytes: n * 7919 % 1013, writes: n * 31 % 17, ..Usage::default() };
            if n % 5 == 0 {
                whole.add(n.to_string(), usage);
                bounded.add(n.to_string(), usage);
            }
            whole.add(n.to_string(), usage);
            bounded.add_last(n.to_string(), usage, 10);
        }
        assert!(bounded.open.len() + bounded.complete.len() <= 1000);
        let rows = |table: Table| Vec::from_iter(table.top(10).into_iter().map(|row| (row.name, row.usage)));
        assert_eq!(rows(bounded), rows(whole));
    }

    #[test]
    fn a_key_that_is_no_object_counts_under_its_folder() {
        for (key, expected) in [
            ("filler", "filler"),
            ("/filler", "/filler"),
            ("junk/1", "junk/"),
            ("/calico/ipam/v2/a", "/calico/ipam/"),
            ("/registry/masterleases/10.0.0.1", "/registry/masterleases/"),
        ] {
            assert_eq!(folder(key), format!("(key) {expected}"));
        }
    }
}
