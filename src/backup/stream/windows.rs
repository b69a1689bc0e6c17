//! Which moments can be restored, and from which backup.

use std::cmp::Reverse;

use jiff::Timestamp;
use serde::Serialize;

use super::{
    Moment,
    index::{Index, Indexes},
};
use crate::{
    backup::{
        Entry, catalog,
        timeline::{Timeline, Timelines},
    },
    base::{Refusal, refuse_unless},
};

/// Every moment between the two can be restored.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    pub stream: String,
    pub timeline: Option<String>,
    pub etcd_cluster_id: Option<String>,
    pub from: Moment,
    pub to: Moment,
    /// The backup at `from`.
    #[serde(skip)]
    pub base: Entry,
}

/// The cluster has come further than the repository can restore it.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{problem}")]
pub struct Gap {
    pub problem: String,
    /// The last moment before the gap, and the backup that leads there.
    pub reached: Moment,
    pub backup: Box<Entry>,
    /// The last revision of the stream after the gap, if that stream has no base.
    pub without_base: Option<i64>,
}

impl From<Gap> for Refusal {
    fn from(Gap { problem, reached, backup, .. }: Gap) -> Self {
        let option = match backup.revision == Some(reached.revision) {
            true => format!("--snapshot {}", backup.short_id()),
            false => format!("--revision {}", reached.revision),
        };
        Self::new(format!("{problem}. To restore the last undamaged moment, {:.3}, pass {option}", reached.time))
    }
}

pub fn index_of<'a>(base: &Entry, indexes: &'a Indexes) -> Option<&'a Index> {
    indexes.get(&base.stream.as_ref()?.id)
}

/// The last moment that this backup leads to.
pub fn reach(backup: &Entry, indexes: &Indexes) -> Moment {
    let own = Moment::of(backup);
    index_of(backup, indexes).and_then(|index| index.reach(own.revision)).map_or(own, |last| Moment::at_end(&last))
}

/// The highest revisions first.
pub fn windows(entries: &[Entry], indexes: &Indexes) -> Vec<Window> {
    let (mut bases, mut windows) = (Vec::from_iter(entries), Vec::<Window>::new());
    bases.sort_by_key(|base| base.revision);
    for (base, stream) in bases.into_iter().filter_map(|base| Some((base, &base.stream.as_ref()?.id))) {
        let (from, to) = (Moment::of(base), reach(base, indexes));
        if from != to && !windows.iter().any(|it| it.stream == *stream && it.to.revision == to.revision) {
            let (timeline, etcd_cluster_id) = (base.timeline.clone(), base.etcd_cluster_id.clone());
            windows.push(Window { stream: stream.clone(), timeline, etcd_cluster_id, from, to, base: base.clone() });
        }
    }
    windows.sort_by_key(|window| (window.base.superseded, Reverse(window.to.revision)));
    windows
}

/// The backups that lead to the end of a timeline, best first. All lead to the same data. None if it has no backup.
pub fn latest(entries: &[Entry], indexes: &Indexes, all: &Timelines, timeline: &Timeline) -> Result<Vec<Entry>, Gap> {
    let is_own = |it: &&Entry| it.timeline.as_ref() == Some(&timeline.id) && it.uid() == all.uid.as_deref();
    let own = catalog::ranked(entries.iter().filter(is_own));
    let Some(end) = own.iter().map(|it| reach(it, indexes).revision).max() else { return Ok(Vec::new()) };
    let mut best = Vec::from_iter(own.iter().copied().filter(|it| reach(it, indexes).revision == end));
    best.sort_by_key(|it| it.stream.is_none());
    let (backup, reached) = (best[0], reach(best[0], indexes));
    let gap = |problem, without_base| Err(Gap { problem, reached, backup: backup.clone().into(), without_base });
    if let Some(problem) = later_segments(&own, indexes, end).or_else(|| missing_stream(backup, indexes)) {
        return gap(problem, None);
    }
    if let Some((id, last)) = all.streams_without_base(timeline, end).max_by_key(|(_, last)| last.revision) {
        let problem = format!(
            "the stream has a gap: the cluster ran until at least {last}, but stream {id} has no base in the repository, \
             so those writes cannot be restored"
        );
        return gap(problem, Some(last.revision));
    }
    Ok(with_same_keys(&best))
}

fn later_segments(backups: &[&Entry], indexes: &Indexes, end: i64) -> Option<String> {
    let segments = backups.iter().filter_map(|it| index_of(it, indexes)).flat_map(Index::names);
    let next = segments.filter(|name| name.last > end).min()?;
    Some(format!(
        "the stream has a gap: revisions {} to {} are missing from the repository, and later ones cannot be replayed \
         without them",
        end + 1,
        (next.first - 1).max(end + 1)
    ))
}

/// A stream begins before its base and passes it within a second. Batches may be a minute behind it.
fn missing_stream(base: &Entry, indexes: &Indexes) -> Option<String> {
    let (stream, newest) = (base.stream.as_ref()?, index_of(base, indexes).and_then(Index::newest));
    let is_there = newest.is_some_and(|name| stream.is_batched || Some(name.last) >= base.revision);
    (!is_there).then(|| {
        format!(
            "the stream that goes on from backup {} is missing from the repository, and with it every later write. \
             Either no host was streaming then, or the folder stream/ was lost, as by `restic copy` or a lifecycle rule",
            base.short_id()
        )
    })
}

/// The first, and the other bases of its stream. An earlier base with other keys may not open the data.
fn with_same_keys(ranked: &[&Entry]) -> Vec<Entry> {
    let Some((best, others)) = ranked.split_first() else { return Vec::new() };
    let same = others.iter().filter(|it| it.stream.is_some() && (&it.stream, &it.keys) == (&best.stream, &best.keys));
    [best].into_iter().chain(same).map(|it| (*it).clone()).collect()
}

/// The backups that lead to that revision, best first. All lead to the same data.
pub fn leading_to(entries: &[Entry], indexes: &Indexes, number: i64) -> Result<Vec<Entry>, Refusal> {
    let mut all = catalog::ranked(entries.iter());
    all.retain(|it| it.revision.is_some_and(|own| (own..=reach(it, indexes).revision).contains(&number)));
    all.sort_by_key(|it| it.superseded);
    let Some(best) = all.first() else {
        return Err(outside(entries, indexes, format!("revision {number}"), |moment| moment.revision < number));
    };
    let is_rival = |it: &&Entry| !it.superseded && it.uid() == best.uid() && it.timeline != best.timeline;
    refuse_unless!(
        !all.iter().any(is_rival),
        "several timelines have a revision {number}; name one of `agent backup list --timelines` with --timeline"
    );
    Ok(with_same_keys(&all))
}

pub fn outside_time(entries: &[Entry], indexes: &Indexes, time: Timestamp) -> Refusal {
    outside(entries, indexes, format!("{time:.3}"), |moment| moment.time < time)
}

/// Names the nearest moments on both sides.
fn outside(entries: &[Entry], indexes: &Indexes, goal: String, is_before: impl Fn(&Moment) -> bool) -> Refusal {
    let backups = entries.iter().filter(|it| it.revision.is_some() && !it.superseded);
    let (before, after): (Vec<_>, Vec<_>) =
        backups.flat_map(|it| [Moment::of(it), reach(it, indexes)]).partition(is_before);
    let nearest =
        [("before", before.iter().max_by_key(|it| it.revision)), ("after", after.iter().min_by_key(|it| it.revision))];
    let offers = nearest.into_iter().filter_map(|(side, moment)| {
        moment.map(|Moment { revision, time }| {
            format!(" The nearest moment {side} it is {time:.3}: --revision {revision}.")
        })
    });
    let offers: String = offers.collect();
    Refusal::new(format!("no backup or stream covers {goal}.{offers} `agent backup list` shows what it has"))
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

    fn said(found: Result<Vec<Entry>, Refusal>) -> String {
        let ids = |found: Vec<Entry>| Vec::from_iter(found.into_iter().map(|it| it.id)).join(" ") + ".";
        found.map_or_else(|refusal| refusal.to_string(), ids)
    }

    #[test]
    fn each_revision_has_its_bases_or_the_nearest_moments_are_named() {
        let entries = [base(50, "old", "-"), base(100, "old", "a"), base(200, "old", "a"), base(1000, "new", "b")];
        let indexes =
            Indexes::from([("a".into(), index(&[(95, 150), (151, 300)])), ("b".into(), index(&[(990, 1100)]))]);
        for (revision, expected) in [
            (50, "b50."),
            (199, "b100."),
            (300, "b200 b100."),
            (301, "--revision 300. The nearest moment after it is 1970-01-01T00:16:40.000Z: --revision 1000"),
            (9999, "--revision 1100. `agent"),
        ] {
            let found = said(leading_to(&entries, &indexes, revision));
            assert!(found.contains(expected), "{revision}: {found}");
        }
        let refusal = outside_time(&entries, &indexes, second(97)).to_string();
        assert!(refusal.contains("before it is 1970-01-01T00:00:50.000Z: --revision 50"), "{refusal}");
        let spans = windows(&entries, &indexes).into_iter().map(|it| (it.from.revision, it.to.revision));
        assert_eq!(Vec::from_iter(spans), [(1000, 1100), (100, 300)]);
        let twice = [base(100, "old", "a"), base(120, "went back", "-")];
        assert!(said(leading_to(&twice, &indexes, 120)).contains("several timelines"));
    }

    #[test]
    fn the_latest_moment_is_never_before_a_gap_or_a_newer_backup() {
        let (one, plain) = (base(100, "e", "a"), |revision| base(revision, "e", "-"));
        let batched = Entry { stream: Some(StreamId { id: "a".into(), is_batched: true }), ..one.clone() };
        for (entries, ranges, expected) in [
            (vec![one.clone()], vec![(90, 100)], "b100."),
            (vec![one.clone()], vec![], "is missing from the repository"),
            (vec![one.clone()], vec![(90, 99)], "pass --snapshot b100"),
            (vec![batched.clone()], vec![(90, 99)], "b100."),
            (vec![batched], vec![], "pass --snapshot b100"),
            (vec![one.clone(), plain(150)], vec![(90, 200)], "b100."),
            (vec![one.clone(), plain(250)], vec![(90, 200)], "b250."),
            (vec![one.clone()], vec![(90, 200), (210, 300)], "revisions 201 to 209 are missing"),
            (vec![one.clone()], vec![(90, 200), (210, 300)], "pass --revision 200"),
            (vec![one.clone()], vec![(110, 200)], "revisions 101 to 109 are missing"),
            (vec![one.clone(), base(205, "e", "a")], vec![(90, 200), (203, 300)], "b205."),
            (vec![plain(80)], vec![(90, 200)], "stream a has no base"),
            (vec![plain(200)], vec![(90, 200)], "b200."),
        ] {
            let indexes = Indexes::from([("a".into(), index(&ranges))]);
            let all = Timelines::of(&entries, &indexes);
            let found = said(latest(&entries, &indexes, &all, &all.all[0].timeline).map_err(Into::into));
            assert!(found.contains(expected), "{ranges:?}: {found}");
        }
    }
}
