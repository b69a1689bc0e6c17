//! Which segments may go, and which bases the others need.

use std::{collections::BTreeSet, time::Duration};

use jiff::SignedDuration;

use super::{
    Moment,
    index::{Index, Indexes},
    segment::Name,
    windows::index_of,
};
use crate::backup::{Entry, FORMAT};

/// A merged segment covers 10 minutes, or 30 where restic writes it. A longer step is an outage or a jump of the clock.
const LONGEST_STEP: SignedDuration = SignedDuration::from_mins(12);
const LONGEST_BATCHED_STEP: SignedDuration = SignedDuration::from_mins(40);
/// From one backup to the next, where nothing is streamed any more.
const LONGEST_PLAIN_STEP: SignedDuration = SignedDuration::from_hours(26);

/// Something deleted on a Friday evening can be brought back on Monday.
pub const DEFAULT_WINDOW: Duration = Duration::from_hours(72);

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// By stream, the oldest first.
    pub expired: Vec<(String, Vec<Name>)>,
    /// The IDs of backups.
    pub needed: BTreeSet<String>,
}

/// The moments of the history of `newest`, the latest first, each with the longest step that can lead to it.
fn history(entries: &[Entry], newest: &Entry, indexes: &Indexes) -> Vec<(Moment, SignedDuration)> {
    let own = || entries.iter().filter(|it| !it.superseded && it.uid() == newest.uid());
    let mut moments = Vec::new();
    for stream in BTreeSet::from_iter(own().filter_map(|it| it.stream.as_ref())) {
        let step = if stream.is_batched { LONGEST_BATCHED_STEP } else { LONGEST_STEP };
        let names = indexes.get(&stream.id).map_or(&[][..], Index::names);
        moments.extend(names.iter().flat_map(|name| [(Moment::at_start(name), step), (Moment::at_end(name), step)]));
    }
    let streamed = moments.iter().map(|(moment, _)| moment.revision).max();
    let later = own().filter(|it| it.stream.is_none() && it.revision > streamed);
    moments.extend(later.map(|it| (Moment::of(it), LONGEST_PLAIN_STEP)));
    moments.retain(|(moment, _)| Some(moment.revision) <= newest.revision);
    moments.sort_by_key(|(moment, _)| std::cmp::Reverse(moment.revision));
    moments
}

/// The latest moment that is a whole window before `newest`. The time is added up step by step, and a step that is too
/// long to be true counts as none. So neither an outage nor a jump of the clock shortens the window.
fn window_start(entries: &[Entry], newest: &Entry, indexes: &Indexes, window: Duration) -> Option<Moment> {
    let mut passed = SignedDuration::ZERO;
    for pair in history(entries, newest, indexes).windows(2) {
        let [(later, longest), (earlier, _)] = *pair else { continue };
        let step = later.time.duration_since(earlier.time);
        passed += if step.abs() <= longest { step } else { SignedDuration::ZERO };
        if passed.as_secs_f64() >= window.as_secs_f64() {
            return Some(earlier);
        }
    }
    None
}

/// `newest` is the backup that has just been taken, and `superseded` is set by its timeline.
pub fn judge(entries: &[Entry], newest: &Entry, indexes: &Indexes, window: Duration) -> Verdict {
    let (start, mut verdict) = (window_start(entries, newest, indexes, window), Verdict::default());
    for (id, index) in indexes {
        let bases = Vec::from_iter(entries.iter().filter(|it| it.stream.as_ref().is_some_and(|of| of.id == *id)));
        if bases.iter().any(|base| base.uid() != newest.uid() || base.format > FORMAT) {
            continue;
        }
        let is_current = newest.stream.as_ref().is_some_and(|stream| stream.id == *id);
        let is_own = bases.iter().any(|base| !base.superseded);
        let is_past = |name: &Name| match start {
            Some(start) if is_own => name.last < start.revision,
            // The revisions of a timeline that was given up say nothing of its age.
            Some(start) => Moment::at_end(name).time < start.time,
            None => false,
        };
        let mut expired = index.names().to_vec();
        if is_current || !index.newest().is_some_and(is_past) {
            let bases = from_anchor(bases, index, start.filter(|_| is_own));
            // Backups may overlap, so `entries` can lack a recent base that is older than the anchor.
            expired.retain(|name| is_past(name) && bases.first().is_some_and(|it| Some(name.last) < it.revision));
            verdict.needed.extend(needed(bases, indexes).into_iter().map(|base| base.id.clone()));
        }
        if !expired.is_empty() {
            verdict.expired.push((id.clone(), expired));
        }
    }
    verdict
}

/// The last base before the window, and all after it.
fn from_anchor<'a>(mut bases: Vec<&'a Entry>, index: &Index, start: Option<Moment>) -> Vec<&'a Entry> {
    bases.sort_by_key(|base| base.revision);
    bases.retain(|base| index.names().first().is_none_or(|oldest| base.revision >= Some(oldest.first - 1)));
    let anchor = bases.iter().rposition(|base| base.revision <= start.map(|start| start.revision));
    bases.split_off(anchor.unwrap_or(0))
}

/// A later base is needed if it has other files, or if a gap lies before it.
fn needed<'a>(mut bases: Vec<&'a Entry>, indexes: &Indexes) -> Vec<&'a Entry> {
    bases.dedup_by_key(|base| {
        let end = base.revision.and_then(|revision| index_of(base, indexes)?.reach(revision));
        (base.kubernetes_version, base.keys.clone(), end)
    });
    bases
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
            assert!(!removed.is_empty() || unseen + later - (window as i64) < 130);
        });
    }

    #[test]
    fn a_clock_that_jumps_does_not_shorten_the_window() {
        let entries = [105, 205, 305, 399].map(|revision| base(revision, "e", "a"));
        let verdict = |jump: i64| {
            let shifted = |name: &Name| Name { from: name.from + jump, to: name.to + jump, ..*name };
            let (before, after) = (index(&tens(100, 350)), index(&tens(350, 400)));
            let index = Index::from_iter(before.names().iter().copied().chain(after.names().iter().map(shifted)));
            let newest = Entry { time: entries[3].time + SignedDuration::from_millis(jump), ..entries[3].clone() };
            judge(&entries, &newest, &[("a".into(), index)].into(), Duration::from_secs(150))
        };
        assert_eq!(verdict(0).expired[0].1.len(), 10);
        for jump in [86_400_000 * 365, 3_600_000, -3_600_000] {
            assert_eq!(verdict(jump), verdict(0), "{jump}");
        }
    }
}
