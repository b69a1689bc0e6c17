//! Which moments can be restored, and from which backup.

use std::{cmp::Reverse, collections::BTreeMap, fmt};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{index::Index, segment::Name};
use crate::{
    backup::{Entry, catalog},
    base::{Refusal, refuse_unless},
};

/// An idle cluster's last segment can be this old, with nothing missing but the renewals of leases.
const QUIET_END: SignedDuration = SignedDuration::from_secs(35);

/// By the stream's ID.
pub type Indexes = BTreeMap<String, Index>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    Latest,
    Time(Timestamp),
    Revision(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Moment {
    pub revision: i64,
    pub time: Timestamp,
}

impl Moment {
    pub fn of(backup: &Entry) -> Self {
        Self { revision: backup.revision.unwrap_or(0), time: backup.time }
    }

    fn at_end(segment: &Name) -> Self {
        Self { revision: segment.last, time: Timestamp::from_millisecond(segment.to).unwrap_or_default() }
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.3} (revision {})", self.time, self.revision)
    }
}

/// Every moment between the two can be restored.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    pub stream: String,
    /// The timeline. Each restore starts a new one.
    pub etcd_cluster_id: Option<String>,
    pub from: Moment,
    pub to: Moment,
}

fn index_of<'a>(base: &Entry, indexes: &'a Indexes) -> Option<&'a Index> {
    indexes.get(&base.stream.as_ref()?.id)
}

/// The last moment that this backup leads to.
pub fn reach(backup: &Entry, indexes: &Indexes) -> Moment {
    let own = Moment::of(backup);
    let last = index_of(backup, indexes).and_then(|index| index.reach(own.revision));
    last.map_or(own, |last| Moment { time: Moment::at_end(&last).time.max(own.time), ..Moment::at_end(&last) })
}

/// Newest first.
pub fn windows(entries: &[Entry], indexes: &Indexes) -> Vec<Window> {
    let (mut bases, mut windows) = (Vec::from_iter(entries), Vec::<Window>::new());
    bases.sort_by_key(|base| base.revision);
    for (base, stream) in bases.into_iter().filter_map(|base| Some((base, &base.stream.as_ref()?.id))) {
        let (from, to) = (Moment::of(base), reach(base, indexes));
        if from != to && !windows.iter().any(|it| it.stream == *stream && it.to.revision == to.revision) {
            windows.push(Window { stream: stream.clone(), etcd_cluster_id: base.etcd_cluster_id.clone(), from, to });
        }
    }
    windows.sort_by_key(|window| Reverse(window.to.time));
    windows
}

/// The backups that lead to the goal, best first, among the result of `catalog::of_cluster`. All lead to the same data.
/// `newest` is the one that a plain restore would take.
pub fn bases(entries: &[Entry], newest: &Entry, indexes: &Indexes, goal: Goal) -> Result<Vec<Entry>, Refusal> {
    let mut all = Vec::from_iter(catalog::ranked(entries.iter()).into_iter().map(|it| (it, reach(it, indexes))));
    match goal {
        Goal::Latest => {
            all.retain(|(it, _)| it.etcd_cluster_id == newest.etcd_cluster_id && it.uid() == newest.uid());
            let end = all.iter().map(|(_, end)| *end).max_by_key(|end| end.revision).unwrap_or(Moment::of(newest));
            let later = all.iter().filter_map(|(it, _)| index_of(it, indexes)).flat_map(Index::names);
            if let Some(next) = later.filter(|name| name.first > end.revision).min() {
                return Err(Refusal::new(format!(
                    "the stream has a gap: revisions {} to {} are missing from the repository, and later ones cannot be \
                     replayed without them. To go to the last moment before the gap, {:.3}, pass --revision {}",
                    end.revision + 1,
                    next.first - 1,
                    end.time,
                    end.revision
                )));
            }
            all.retain(|(it, own)| own.revision == end.revision && (it.stream.is_some() || *it == newest));
        }
        Goal::Revision(number) => {
            let outside = outside(&all, format!("revision {number}"), |moment| moment.revision < number);
            all.retain(|(it, end)| it.revision.is_some_and(|own| (own..=end.revision).contains(&number)));
            refuse_unless!(!all.is_empty(), outside);
        }
        Goal::Time(time) => {
            let outside = outside(&all, format!("{time:.3}"), |moment| moment.time < time);
            let slack = |it: &Entry| if it.stream.is_some() { QUIET_END } else { SignedDuration::ZERO };
            all.retain(|(it, end)| it.time <= time && time.duration_since(end.time) <= slack(it));
            // Where a host of an abandoned timeline went on streaming, the newer timeline has the higher revisions.
            all.sort_by_key(|(it, end)| (it.superseded, time > end.time && it.uid() != newest.uid()));
            refuse_unless!(!all.is_empty(), outside);
        }
    }
    // An earlier base with other keys may not open the data.
    let best = all.first().map(|(best, _)| (&best.stream, &best.keys)).filter(|(stream, _)| stream.is_some());
    let same = all.iter().enumerate().filter(|(rank, (it, _))| *rank == 0 || best == Some((&it.stream, &it.keys)));
    Ok(same.map(|(_, (it, _))| (*it).clone()).collect())
}

/// Names the nearest moments on both sides.
fn outside(all: &[(&Entry, Moment)], goal: String, is_before: impl Fn(&Moment) -> bool) -> Refusal {
    let ends = all.iter().filter(|(it, _)| it.revision.is_some()).flat_map(|(it, end)| [Moment::of(it), *end]);
    let (before, after): (Vec<_>, Vec<_>) = ends.partition(is_before);
    let nearest =
        [("before", before.iter().max_by_key(|it| it.time)), ("after", after.iter().min_by_key(|it| it.time))];
    let offers = nearest.into_iter().filter_map(|(side, moment)| {
        moment.map(|Moment { revision, time }| {
            format!(" The nearest moment {side} it is {time:.3}: --revision {revision}.")
        })
    });
    let offers: String = offers.collect();
    Refusal::new(format!("the repository has nothing of {goal}.{offers} `agent backup list` shows what it has"))
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::backup::{catalog::tests::entry, entry::StreamId, stream::index::tests::index};

    pub fn second(number: i64) -> Timestamp {
        Timestamp::from_second(number).unwrap()
    }

    /// Named `b` and its revision, and taken in that second. `-` is no stream.
    pub fn base(revision: i64, timeline: &str, stream: &str) -> Entry {
        let stream = (stream != "-").then(|| StreamId { id: stream.into(), is_batched: false });
        Entry { time: second(revision), stream, ..entry(&format!("b{revision}"), 0, timeline, revision) }
    }

    fn chosen(entries: &[Entry], indexes: &Indexes, goal: Goal) -> String {
        let entries = catalog::of_cluster(entries, "lab");
        let newest = &catalog::choose(&entries, &catalog::Choice::Newest).unwrap()[0];
        let ids = |found: Vec<Entry>| Vec::from_iter(found.into_iter().map(|it| it.id)).join(" ") + ".";
        bases(&entries, newest, indexes, goal).map_or_else(|refusal| refusal.to_string(), ids)
    }

    #[test]
    fn each_goal_has_its_bases_or_its_gap_is_named() {
        let entries = [base(50, "old", "-"), base(100, "old", "a"), base(200, "old", "a"), base(1000, "new", "b")];
        let indexes =
            Indexes::from([("a".into(), index(&[(95, 150), (151, 300)])), ("b".into(), index(&[(990, 1100)]))]);
        for (goal, expected) in [
            (Goal::Latest, "b1000."),
            (Goal::Revision(50), "b50."),
            (Goal::Revision(199), "b100."),
            (Goal::Revision(300), "b200 b100."),
            (
                Goal::Revision(301),
                "--revision 300. The nearest moment after it is 1970-01-01T00:16:40.000Z: --revision 1000",
            ),
            (Goal::Time(second(97)), "before it is 1970-01-01T00:00:50.000Z: --revision 50"),
            (Goal::Time(second(250)), "b200 b100."),
            (Goal::Time(second(330)), "b200 b100."),
            (Goal::Time(second(400)), "nothing of 1970-01-01T00:06:40.000Z"),
            (Goal::Time(second(1050)), "b1000."),
            (Goal::Time(second(9999)), "--revision 1100. `agent"),
        ] {
            let chosen = chosen(&entries, &indexes, goal);
            assert!(chosen.contains(expected), "{goal:?}: {chosen}");
        }
        let spans = windows(&entries, &indexes).into_iter().map(|it| (it.from.revision, it.to.revision));
        assert_eq!(Vec::from_iter(spans), [(1000, 1100), (100, 300)]);
    }

    #[test]
    fn the_latest_moment_is_never_before_a_gap_or_a_newer_backup() {
        let (one, plain) = (base(100, "e", "a"), |revision| base(revision, "e", "-"));
        for (entries, ranges, expected) in [
            (vec![one.clone()], vec![], "b100."),
            (vec![one.clone(), plain(150)], vec![(90, 200)], "b100."),
            (vec![one.clone(), plain(250)], vec![(90, 200)], "b250."),
            (vec![one.clone()], vec![(90, 200), (210, 300)], "revisions 201 to 209 are missing"),
            (vec![one.clone()], vec![(110, 200)], "revisions 101 to 109 are missing"),
            (vec![one.clone(), base(205, "e", "a")], vec![(90, 200), (203, 300)], "b205."),
        ] {
            let chosen = chosen(&entries, &Indexes::from([("a".into(), index(&ranges))]), Goal::Latest);
            assert!(chosen.contains(expected), "{ranges:?}: {chosen}");
        }
    }
}
