//! Which segments may go, and which bases the others need.

use std::{collections::BTreeSet, time::Duration};

use super::{segment::Name, windows::Indexes};
use crate::backup::{Entry, FORMAT};

/// Something deleted on a Friday evening can be brought back on Monday.
pub const DEFAULT_WINDOW: Duration = Duration::from_hours(72);

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// By stream, the oldest first.
    pub expired: Vec<(String, Vec<Name>)>,
    /// The IDs of backups.
    pub needed: BTreeSet<String>,
}

/// `newest` is the backup that has just been taken.
pub fn judge(entries: &[Entry], newest: &Entry, indexes: &Indexes, window: Duration) -> Verdict {
    let current = newest.stream.as_ref().map(|stream| &stream.id);
    // Two clocks must agree that the time has passed, where there are two.
    let streamed = current.and_then(|id| indexes.get(id)?.newest()).map_or(i64::MAX, |name| name.to);
    let start = newest.time.as_millisecond().min(streamed).saturating_sub_unsigned(window.as_millis() as u64);
    let mut verdict = Verdict::default();
    for (id, index) in indexes {
        let mut bases = Vec::from_iter(entries.iter().filter(|it| it.stream.as_ref().is_some_and(|of| of.id == *id)));
        if bases.iter().any(|base| base.uid() != newest.uid() || base.format > FORMAT) {
            continue;
        }
        let mut expired = index.names().to_vec();
        if Some(id) == current || index.newest().is_some_and(|name| name.to >= start) {
            bases.sort_by_key(|base| base.revision);
            bases.retain(|base| index.names().first().is_none_or(|oldest| base.revision >= Some(oldest.first - 1)));
            let anchor = bases.iter().rposition(|base| base.time.as_millisecond() <= start).unwrap_or(0);
            let bases = &bases[anchor..];
            expired.retain(|name| bases.first().is_some_and(|anchor| Some(name.last) < anchor.revision));
            // Backups may overlap, so `entries` can lack a recent base that is older than the anchor.
            expired.retain(|name| name.to < start);
            // A later base is needed if it has other files, or if a gap lies before it.
            let kind = |base: &Entry| {
                let end = base.revision.and_then(|revision| index.reach(revision));
                (base.kubernetes_version, base.keys.clone(), end)
            };
            let mut needed = bases.to_vec();
            needed.dedup_by_key(|base| kind(base));
            verdict.needed.extend(needed.into_iter().map(|base| base.id.clone()));
        }
        if !expired.is_empty() {
            verdict.expired.push((id.clone(), expired));
        }
    }
    verdict
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backup::stream::{
        index::tests::index,
        windows::{reach, tests::base},
    };

    fn tens(first: i64, last: i64) -> Vec<(i64, i64)> {
        (first..last).step_by(10).map(|start| (start, start + 9)).collect()
    }

    #[test]
    fn the_window_keeps_the_base_before_it_and_each_base_with_other_keys() {
        let rotated = |revision| Entry { keys: Some("new".into()), ..base(revision, "e", "b") };
        let entries = [base(10, "e", "a"), base(105, "e", "b"), base(205, "e", "b"), base(305, "e", "b"), rotated(350)];
        let entries = [&entries[..], &[rotated(395)]].concat();
        let all = [("a", tens(10, 50)), ("b", tens(100, 400)), ("c0", tens(50, 60)), ("c1", tens(390, 400))];
        let indexes = all.map(|(id, ranges)| (id.into(), index(&ranges))).into();
        let verdict = judge(&entries, &entries[5], &indexes, Duration::from_secs(150));
        assert_eq!(Vec::from_iter(&verdict.needed), ["b205", "b350"]);
        let expired = verdict.expired.iter().map(|(id, names)| (id.as_str(), names.len()));
        assert_eq!(Vec::from_iter(expired), [("a", 4), ("b", 10), ("c0", 1)]);
    }

    #[test]
    fn every_moment_of_the_window_stays_restorable_from_the_needed_bases_alone() {
        let inputs =
            (prop::collection::btree_set(100..400i64, 1..8), 0..400u64, prop::collection::vec(0..30usize, 0..3));
        crate::fuzz::run(inputs, |(revisions, window, lost)| {
            let entries = Vec::from_iter(revisions.into_iter().map(|revision| base(revision, "e", "a")));
            let ranges = tens(100, 400).into_iter().enumerate().filter(|(at, _)| !lost.contains(at));
            let before = Indexes::from([("a".into(), index(&Vec::from_iter(ranges.map(|(_, range)| range))))]);
            let newest = entries.last().unwrap();
            let verdict = judge(&entries, newest, &before, Duration::from_secs(window));
            let is_kept = |name: &Name| verdict.expired.iter().all(|(_, names)| !names.contains(name));
            let after = Indexes::from([("a".into(), before["a"].names().iter().copied().filter(is_kept).collect())]);
            let needed = Vec::from_iter(entries.iter().filter(|it| verdict.needed.contains(&it.id)).cloned());
            let replays_to = |entries: &[Entry], indexes, number| {
                entries.iter().any(|it| it.revision < Some(number) && number <= reach(it, indexes).revision)
            };
            for number in newest.revision.unwrap() - window as i64 + 1..400 {
                assert_eq!(replays_to(&entries, &before, number), replays_to(&needed, &after, number), "{number}");
            }
        });
    }

    #[test]
    fn a_backup_keeps_the_segments_of_an_earlier_base_that_it_has_not_seen() {
        let indexes = Indexes::from([("a".into(), index(&tens(100, 400)))]);
        crate::fuzz::run((100..380i64, 1..20i64, 20..400u64), |(unseen, later, window)| {
            let newest = base(unseen + later, "e", "a");
            let verdict = judge(std::slice::from_ref(&newest), &newest, &indexes, Duration::from_secs(window));
            let removed = Vec::from_iter(verdict.expired.iter().flat_map(|(_, names)| names));
            assert!(removed.iter().all(|name| name.last <= unseen), "{removed:?}");
            assert_eq!(!removed.is_empty(), 109 < unseen + later - window as i64);
        });
    }
}
