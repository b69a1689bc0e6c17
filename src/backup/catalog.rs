//! Which backups are a cluster's, and which of them to restore.
//!
//! Within the history of one timeline, revisions tell the order of events even where the hosts' clocks do not.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use super::{Entry, stream::index::Indexes, timeline::Timelines};
use crate::base::refuse;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    Newest,
    /// An ID, or the start of one.
    Id(String),
    Before(Timestamp),
}

/// The names of the clusters that have backups, sorted.
pub fn clusters(entries: &[Entry]) -> Vec<String> {
    let mut names: Vec<_> = entries.iter().map(|entry| entry.cluster.clone()).collect();
    names.sort();
    names.dedup();
    names
}

/// One cluster's backups, newest first by time, with `superseded` set as far as the backups alone can tell.
pub fn of_cluster(entries: &[Entry], name: &str) -> Vec<Entry> {
    let mut own = Vec::from_iter(entries.iter().filter(|entry| entry.cluster == name).cloned());
    own.sort_by(|a, b| (b.time, b.revision, &b.id).cmp(&(a.time, a.revision, &a.id)));
    let timelines = Timelines::of(&own, &Indexes::new());
    timelines.mark_superseded(&mut own, &Vec::from_iter(timelines.current().map(|it| &it.timeline)));
    own
}

/// Best first: the cluster that was backed up last, and within one cluster the highest revision.
pub fn ranked<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<&'a Entry> {
    let mut entries: Vec<_> = entries.collect();
    let mut latest = BTreeMap::new();
    for entry in &entries {
        let time = latest.entry(entry.uid()).or_insert(entry.time);
        *time = entry.time.max(*time);
    }
    entries.sort_by_key(|entry| Reverse((latest[&entry.uid()], entry.uid(), entry.revision, entry.time, &entry.id)));
    entries
}

/// The candidates for a restore among the result of `of_cluster`, best first; never none.
pub fn choose(entries: &[Entry], choice: &Choice) -> Result<Vec<Entry>> {
    let Some(oldest) = entries.iter().map(|entry| entry.time).min() else {
        bail!("the repository has no backup of this cluster; check the repository and the cluster's name");
    };
    let current = entries.iter().filter(|entry| !entry.superseded);
    let chosen = match choice {
        Choice::Newest => ranked(current),
        Choice::Before(limit) => {
            ensure!(oldest < *limit, "no backup is from before {limit}; the oldest is from {oldest:.0}");
            before(ranked(current), *limit)?
        }
        Choice::Id(id) => {
            let prefix = id.trim().to_lowercase();
            let found: Vec<_> =
                entries.iter().filter(|entry| !prefix.is_empty() && entry.id.starts_with(&prefix)).collect();
            ensure!(!found.is_empty(), "this cluster has no backup `{id}`; see `agent backup list`");
            ensure!(found.len() == 1, "{} backups start with `{id}`; give more of the ID", found.len());
            found
        }
    };
    ensure!(!chosen.is_empty(), "all matching backups are of superseded timelines; choose one by its ID");
    Ok(chosen.into_iter().cloned().collect())
}

/// Those of `ranked` that are from before that time, unless the clocks contradict the revisions there.
fn before(mut ranked: Vec<&Entry>, limit: Timestamp) -> Result<Vec<&Entry>> {
    let earlier = ranked.split_off(ranked.iter().position(|entry| entry.time < limit).unwrap_or(ranked.len()));
    if let Some(misplaced) = earlier.iter().find(|entry| entry.time >= limit && entry.uid() == earlier[0].uid()) {
        refuse!(
            "backup {} is labelled as from before {limit}, but has later data than backup {}, which is labelled as from \
             after it. A clock has jumped; choose from `agent backup list`, and pass --snapshot ID",
            earlier[0].short_id(),
            misplaced.short_id()
        );
    }
    Ok(earlier.into_iter().filter(|entry| entry.time < limit).collect())
}

#[cfg(test)]
pub mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::backup::{FORMAT, Reason, timeline::Timeline};

    pub fn at(minute: i64) -> Timestamp {
        // A Monday, at midnight.
        "2026-03-02T00:00:00Z".parse::<Timestamp>().unwrap() + jiff::SignedDuration::from_mins(minute)
    }

    pub fn entry(id: &str, minute: i64, etcd: &str, revision: i64) -> Entry {
        Entry {
            id: id.into(),
            time: at(minute),
            cluster: "lab".into(),
            revision: Some(revision),
            etcd_cluster_id: Some(etcd.into()),
            timeline: Some(etcd.into()),
            ca_pin: Some("ca".into()),
            reason: Some(Reason::Regular),
            format: FORMAT,
            ..Entry::default()
        }
    }

    /// With the record of a timeline that follows `old` up to `end`, and has given up all that `old` wrote later.
    pub fn after(old: &str, end: i64, entry: Entry) -> Entry {
        let mut timeline = Timeline::new(entry.timeline.clone().unwrap());
        timeline.follow(&Timeline::new(old), end);
        timeline.also_replace(&[(old.into(), entry.revision.unwrap())].into());
        Entry { timeline_record: Some(timeline), ..entry }
    }

    pub fn legacy(id: &str, minute: i64) -> Entry {
        Entry { id: id.into(), time: at(minute), cluster: "lab".into(), legacy: true, ..Entry::default() }
    }

    /// Three generations of a cluster, with any clocks at all.
    pub fn histories() -> impl Strategy<Value = Vec<Entry>> {
        prop::collection::vec((0..20_000i64, 0..3i64, 0..1000i64, 0..12u8), 1..40).prop_map(|backups| {
            let entries = backups.into_iter().enumerate().map(|(index, (minute, generation, revision, kind))| {
                let id = format!("{index:02}");
                let own = entry(&id, minute, &generation.to_string(), generation * 1000 + revision);
                match kind {
                    0 => legacy(&id, minute),
                    1 => Entry { format: FORMAT + 1, ..own },
                    2 => Entry { reason: Some(Reason::BeforeUpgrade), ..own },
                    _ => own,
                }
            });
            of_cluster(&entries.collect::<Vec<_>>(), "lab")
        })
    }

    fn chosen(entries: &[Entry], choice: Choice) -> String {
        match choose(&of_cluster(entries, "lab"), &choice) {
            Ok(entries) => entries.iter().map(|entry| entry.id.as_str()).collect::<Vec<_>>().join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn choices() {
        let entries = [
            legacy("0k", 0),
            entry("a1", 10, "old", 100),
            entry("a2", 20, "old", 200),
            after("old", 200, entry("b1", 30, "new", 9000)),
            entry("a3", 40, "old", 300),
            Entry { cluster: "other".into(), ..entry("c1", 50, "other", 99_999) },
        ];
        assert_eq!(clusters(&entries), ["lab", "other"]);
        for (choice, expected) in [
            (Choice::Newest, "b1 a2 a1 0k"),
            (Choice::Before(at(30)), "a2 a1 0k"),
            (Choice::Before(at(0)), "no backup is from before"),
            (Choice::Id(" A3\n".into()), "a3"),
            (Choice::Id("a".into()), "3 backups start with `a`"),
            (Choice::Id("c1".into()), "this cluster has no backup `c1`"),
            (Choice::Id(String::new()), "this cluster has no backup ``"),
        ] {
            let chosen = chosen(&entries, choice);
            assert!(chosen.starts_with(expected), "{chosen}");
        }
        assert!(chosen(&[], Choice::Newest).contains("no backup of this cluster"));
    }

    #[test]
    fn a_wrong_clock_does_not_make_old_data_the_newest() {
        assert_eq!(chosen(&[entry("ahead", 99, "e", 1), entry("true", 5, "e", 2)], Choice::Newest), "true ahead");
        let set_back = [entry("good", 10, "e", 1), entry("bad", 30, "e", 2), entry("later", 15, "e", 3)];
        assert_eq!(chosen(&set_back, Choice::Before(at(12))), "good");
        assert!(chosen(&set_back, Choice::Before(at(20))).contains("A clock has jumped"));
    }

    #[test]
    fn a_new_ca_does_not_make_another_cluster() {
        let (ca_pin, cluster_uid) = (Some("new".into()), Some("ca".into()));
        let restored = Entry { ca_pin, cluster_uid, ..after("old", 4, entry("restored", 10, "new", 9000)) };
        assert_eq!(chosen(&[restored, entry("straggler", 20, "old", 5)], Choice::Newest), "restored");
    }

    #[test]
    fn a_new_cluster_of_the_same_name_is_not_superseded() {
        let rebuilt = Entry { ca_pin: Some("another".into()), ..entry("rebuilt", 20, "new", 5) };
        assert_eq!(chosen(&[entry("former", 10, "old", 9000), rebuilt], Choice::Newest), "rebuilt former");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_highest_revision_is_the_first_of_our_candidates(entries in histories()) {
            let candidates = choose(&entries, &Choice::Newest).unwrap();
            prop_assert!(candidates.iter().all(|entry| !entry.superseded));
            let highest = entries.iter().filter_map(|entry| entry.revision).max();
            prop_assert_eq!(candidates.iter().find_map(|entry| entry.revision), highest);
        }

        #[test]
        fn the_order_of_the_listing_does_not_matter(entries in histories()) {
            let reversed: Vec<_> = entries.iter().rev().cloned().collect();
            prop_assert_eq!(of_cluster(&reversed, "lab"), entries);
        }
    }
}
