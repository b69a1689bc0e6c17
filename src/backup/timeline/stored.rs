//! The timelines that a repository holds of one cluster.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::{Ends, Origin, Timeline};
use crate::{
    backup::{
        Entry, Left,
        stream::{Moment, index::Indexes},
    },
    base::Refusal,
};

/// A restore takes less than this from choosing its new revision to its first backup.
const RESTORE_TIME: SignedDuration = SignedDuration::from_mins(30);
/// A restore raises the revision to the time in microseconds. No cluster counts this far by itself.
const RAISED_REVISIONS: i64 = 1_500_000_000_000_000;

/// One timeline, as far as the repository has it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Extent {
    #[serde(flatten)]
    pub timeline: Timeline,
    /// Its oldest backup.
    pub first: Moment,
    /// Its highest revision, in a backup or a segment: when it was last seen alive.
    pub last: Moment,
    /// No other timeline has replaced it.
    pub is_current: bool,
    /// The end of each of its backups and segments, by revision.
    #[serde(skip)]
    moments: Vec<Moment>,
}

#[derive(Clone, Debug, Default)]
pub struct Timelines {
    /// Of the cluster that was backed up last. Another cluster may have had its name before.
    pub uid: Option<String>,
    /// By their first revision.
    pub all: Vec<Extent>,
    /// The last moment of each stream that has no base, and so cannot be read.
    without_base: BTreeMap<String, Moment>,
    /// The repositories that any of them has left.
    pub left: BTreeSet<Left>,
}

/// Several timelines of which none has replaced the others.
#[derive(Clone, Debug, PartialEq)]
pub struct Fork(pub Vec<Extent>);

impl Extent {
    /// `backups` are those of one timeline, at least one, by revision.
    fn of(id: &str, backups: &[&Entry], indexes: &Indexes) -> Self {
        let streams = BTreeSet::from_iter(backups.iter().filter_map(|it| Some(&it.stream.as_ref()?.id)));
        let segments = streams.into_iter().filter_map(|id| indexes.get(id)).flat_map(|index| index.names());
        let mut moments = Vec::from_iter(backups.iter().map(|it| Moment::of(it)).chain(segments.map(Moment::at_end)));
        moments.sort_by_key(|moment| moment.revision);
        let mut timeline = Timeline::new(id);
        for recorded in backups.iter().filter_map(|it| it.timeline_record.as_ref()) {
            timeline.inherit(recorded);
            timeline.origin = recorded.origin.clone().or(timeline.origin);
        }
        Self { timeline, first: Moment::of(backups[0]), last: moments[moments.len() - 1], is_current: true, moments }
    }

    pub fn id(&self) -> &str {
        &self.timeline.id
    }

    /// The highest revision that is labelled with that time or an earlier one.
    fn revision_at(&self, time: Timestamp) -> Option<i64> {
        self.moments.iter().rfind(|moment| moment.time <= time).map(|moment| moment.revision)
    }
}

impl std::fmt::Display for Extent {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "timeline {} (", self.id())?;
        match &self.timeline.origin {
            Some(origin) => write!(f, "begun by {origin}"),
            None => write!(f, "first backup at {:.0}", self.first.time),
        }?;
        write!(f, ", last seen at {:.0})", self.last.time)
    }
}

/// The latest time at which a timeline with this oldest backup can have begun. Retention may have removed older ones.
fn latest_beginning(first: Moment) -> Timestamp {
    let raised = Timestamp::from_microsecond(first.revision).ok().filter(|_| first.revision >= RAISED_REVISIONS);
    raised.and_then(|time| time.checked_add(RESTORE_TIME).ok()).map_or(first.time, |time| time.min(first.time))
}

impl Timelines {
    /// `entries` have one cluster name.
    pub fn of(entries: &[Entry], indexes: &Indexes) -> Self {
        let uid =
            entries.iter().filter(|it| it.uid().is_some()).max_by_key(|it| (it.time, it.uid())).and_then(Entry::uid);
        let mut backups = BTreeMap::<&str, Vec<&Entry>>::new();
        for entry in entries.iter().filter(|it| it.uid() == uid) {
            if let Some(id) = &entry.timeline {
                backups.entry(id).or_default().push(entry);
            }
        }
        backups.values_mut().for_each(|own| own.sort_by_key(|it| (it.revision, it.time)));
        let mut all = Vec::from_iter(backups.iter().map(|(id, own)| Extent::of(id, own, indexes)));
        all.sort_by_key(|extent| extent.first.revision);

        let has_base = |id: &String| entries.iter().any(|it| it.stream.as_ref().is_some_and(|of| of.id == *id));
        let unreadable = indexes.iter().filter(|(id, _)| !has_base(id));
        let without_base = unreadable.filter_map(|(id, index)| Some((id.clone(), Moment::at_end(index.newest()?))));
        let left = all.iter().flat_map(|it| &it.timeline.left).cloned().collect();
        let mut timelines = Self { uid: uid.map(String::from), all, left, without_base: without_base.collect() };
        for at in 0..timelines.all.len() {
            let (id, first) = (timelines.all[at].id(), timelines.all[at].first);
            if backups[id].iter().all(|it| it.timeline_record.is_none()) {
                timelines.all[at].timeline = timelines.infer(id, first);
            }
        }
        timelines.mark_current();
        timelines
    }

    /// The record of a timeline that was begun by hand or by version 0.1.0. It follows those with lower revisions, as
    /// far as they had come when it began. Only here a clock is asked, and a wrong one most often shows as a fork.
    fn infer(&self, id: &str, first: Moment) -> Timeline {
        let (mut timeline, began) = (Timeline::new(id), latest_beginning(first));
        let is_earlier = |other: &&Extent| {
            other.id() != id && other.last.revision < first.revision && !other.timeline.replaces.contains_key(id)
        };
        for earlier in self.all.iter().filter(is_earlier) {
            if let Some(end) = earlier.revision_at(began) {
                timeline.follow(&earlier.timeline, end);
            }
        }
        timeline
    }

    /// The timeline of a living cluster that is at `now`. `recorded` is what its etcd has.
    pub fn of_living(&self, etcd_cluster_id: &str, recorded: Option<Timeline>, now: Moment) -> Timeline {
        let Some(mut own) = recorded else {
            return self
                .get(etcd_cluster_id)
                .map_or_else(|| self.infer(etcd_cluster_id, now), |it| it.timeline.clone());
        };
        if let Some(stored) = self.get(&own.id) {
            own.inherit(&stored.timeline);
        }
        own
    }

    /// The record of a timeline that takes the place of all that the repository holds, without its ID.
    pub fn successor(&self, origin: Origin) -> Timeline {
        let mut new = Timeline { left: self.left.clone(), ..Timeline::default() };
        if let Some(parent) = origin.parent.as_ref().and_then(|id| self.get(id)) {
            new.follow(&parent.timeline, parent.last.revision);
        }
        new.also_replace(&self.ends());
        Timeline { origin: Some(origin), ..new }
    }

    /// The timelines that a blank host would take instead of `own`, or would have to choose between.
    pub fn rivals<'a>(&'a self, own: &'a Timeline) -> impl Iterator<Item = &'a Extent> {
        // Until its first backup, the repository does not know what a new timeline has replaced.
        let is_pending = |it: &Extent| self.get(&own.id).is_none() && own.has_replaced(it.id(), it.last.revision);
        self.current().filter(move |it| it.id() != own.id && !is_pending(it))
    }

    /// The same in words, for the operator of the cluster that is `own`.
    pub fn rivalry(&self, own: &Timeline) -> Option<String> {
        let rivals =
            Some(Vec::from_iter(self.rivals(own).map(Extent::to_string))).filter(|it| !it.is_empty())?.join(" and ");
        Some(match self.only_current() {
            Ok(_) => format!("a restore would take {rivals} and not this cluster, which is timeline {}", own.id),
            Err(_) => {
                format!("the repository has a fork: beside this cluster, which is timeline {}, it has {rivals}", own.id)
            }
        })
    }

    fn mark_current(&mut self) {
        let is_replaced =
            |own: &Extent| self.all.iter().any(|it| it.timeline.has_replaced(own.id(), own.last.revision));
        let replaced = Vec::from_iter(self.all.iter().map(is_replaced));
        // Records can contradict each other only if some were lost. Then a person must choose.
        let is_contradiction = replaced.iter().all(|it| *it);
        for (extent, is_replaced) in self.all.iter_mut().zip(replaced) {
            extent.is_current = !is_replaced || is_contradiction;
        }
    }

    pub fn get(&self, id: &str) -> Option<&Extent> {
        self.all.iter().find(|extent| extent.id() == id)
    }

    /// By its ID, or the start of it.
    pub fn named(&self, text: &str) -> Result<&Extent, Refusal> {
        let prefix = text.trim().to_lowercase();
        let found = Vec::from_iter(self.all.iter().filter(|it| !prefix.is_empty() && it.id().starts_with(&prefix)));
        match (self.get(&prefix), &found[..]) {
            (Some(one), _) | (None, &[one]) => Ok(one),
            (None, []) => Err(Refusal::new(format!(
                "this cluster has no timeline `{text}`; `agent backup list --timelines` shows those that it has"
            ))),
            (None, _) => Err(Refusal::new(format!("several timelines start with `{text}`; give more of the ID"))),
        }
    }

    pub fn current(&self) -> impl Iterator<Item = &Extent> {
        self.all.iter().filter(|extent| extent.is_current)
    }

    /// The one that counts. `None` if there are no backups, or only KubeZero's.
    pub fn only_current(&self) -> Result<Option<&Extent>, Fork> {
        match self.current().count() {
            0 | 1 => Ok(self.current().next()),
            _ => Err(Fork(self.current().cloned().collect())),
        }
    }

    /// The streams that cannot be read, go past that revision, and have not been given up for `own`.
    pub fn streams_without_base<'a>(
        &'a self,
        own: &'a Timeline,
        past: i64,
    ) -> impl Iterator<Item = (&'a String, &'a Moment)> {
        self.without_base.iter().filter(move |(id, last)| last.revision > past && !own.has_replaced(id, last.revision))
    }

    /// How far all that the repository holds has come.
    pub fn ends(&self) -> Ends {
        let streams = self.without_base.iter().map(|(id, last)| (id.clone(), last.revision));
        self.all.iter().map(|it| (it.id().to_owned(), it.last.revision)).chain(streams).collect()
    }

    /// The ends of those that have been replaced.
    pub fn replaced(&self) -> Ends {
        self.all.iter().filter(|it| !it.is_current).map(|it| (it.id().to_owned(), it.last.revision)).collect()
    }

    /// Sets `superseded` on each backup that is in the history of none of `kept`.
    pub fn mark_superseded(&self, entries: &mut [Entry], kept: &[&Timeline]) {
        for entry in entries {
            let is_judged = entry.uid() == self.uid.as_deref();
            let is_kept = |id: &str| kept.iter().any(|timeline| entry.revision <= timeline.share_of(id));
            entry.superseded = is_judged && entry.timeline.as_deref().is_some_and(|id| !is_kept(id));
        }
    }
}

impl std::fmt::Display for Fork {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let each = Vec::from_iter(self.0.iter().map(Extent::to_string)).join(", and ");
        write!(f, "the cluster's history has forked in the repository, into {each}")
    }
}

impl From<Fork> for Refusal {
    fn from(fork: Fork) -> Self {
        let flags = Vec::from_iter(fork.0.iter().map(|it| format!("--timeline {}", it.id()))).join(" or ");
        Self::new(format!(
            "{fork}. If the right one still runs, run `agent backup settle` on one of its hosts. Else name it: {flags}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backup::{
        catalog::tests::{at, entry},
        stream::{index::tests::index, windows::tests::base},
    };

    /// With the record that a restore or `backup settle` leaves.
    fn replacing(ends: &[(&str, i64)], entry: Entry) -> Entry {
        let replaces = ends.iter().map(|(id, end)| (id.to_string(), *end)).collect();
        Entry {
            timeline_record: Some(Timeline { replaces, ..Timeline::new(entry.timeline.clone().unwrap()) }),
            ..entry
        }
    }

    fn current(entries: &[Entry], indexes: &Indexes) -> String {
        Vec::from_iter(Timelines::of(entries, indexes).current().map(Extent::id)).join(" ")
    }

    #[test]
    fn a_timeline_is_replaced_only_as_far_as_its_successor_has_seen_it() {
        let old = |minute, revision| replacing(&[], entry("", minute, "old", revision));
        let restored = |minute| replacing(&[("old", 200)], entry("", minute, "new", 9000));
        let settled = || replacing(&[("new", 9000)], old(40, 300));
        for (case, entries, expected) in [
            ("a restore", vec![old(10, 200), restored(20)], "new"),
            ("with a slow clock", vec![old(10, 200), restored(-999)], "new"),
            ("the old cluster lives on", vec![old(10, 200), restored(20), old(30, 201)], "old new"),
            ("with a slow clock", vec![old(10, 200), restored(20), old(-999, 201)], "old new"),
            ("it is settled for the old one", vec![old(10, 200), restored(20), settled()], "old"),
            ("the new one lives on", vec![restored(20), settled(), entry("", 50, "new", 9001)], "old new"),
            ("a backup without a record", vec![old(10, 200), restored(20), entry("", 30, "new", 9001)], "new"),
            ("two restores", vec![restored(20), replacing(&[("old", 200)], entry("", 30, "third", 9999))], "new third"),
            ("lost records", vec![restored(20), replacing(&[("new", 9000)], old(10, 200))], "old new"),
        ] {
            assert_eq!(current(&entries, &Indexes::new()), expected, "{case}");
        }
    }

    #[test]
    fn segments_show_that_a_timeline_has_lived_on() {
        let entries = [base(100, "old", "a"), replacing(&[("old", 200)], base(9000, "new", "b"))];
        for (last, expected) in [(200, "new"), (201, "old new")] {
            assert_eq!(current(&entries, &[("a".into(), index(&[(90, last)]))].into()), expected);
        }
    }

    #[test]
    fn timelines_without_a_record_go_by_what_was_stored_before_they_began() {
        let (old, new) = (|minute, revision| entry("", minute, "old", revision), entry("", 20, "new", 9000));
        let retained = entry("", 9999, "new", at(20).as_microsecond() + 5000);
        for (case, entries, expected) in [
            ("a restore", vec![old(10, 200), new.clone()], "new"),
            ("a rehearsal", vec![old(10, 200), new.clone(), old(30, 300)], "old new"),
            ("it is settled", vec![new.clone(), replacing(&[("new", 9000)], old(15, 300))], "old"),
            ("its first backups have expired", vec![old(10, 200), old(90, 300), retained], "old new"),
            ("no revision was raised", vec![old(10, 200), entry("", 20, "new", 150)], "new old"),
        ] {
            assert_eq!(current(&entries, &Indexes::new()), expected, "{case}");
        }
    }

    #[test]
    fn a_successor_follows_its_parent_and_gives_up_all_others() {
        let entries = [entry("", 10, "old", 200), replacing(&[("old", 200)], entry("", 20, "new", 9000))];
        let (cause, parent) = (crate::backup::timeline::Cause::Restore, Some("old".into()));
        let origin = Origin { cause, host: "cp1".into(), time: at(30), parent, revision: 150 };
        let successor = Timelines::of(&entries, &Indexes::new()).successor(origin);
        assert_eq!([successor.share_of("old"), successor.share_of("new")], [Some(200), None]);
        assert!(successor.has_replaced("old", 200) && successor.has_replaced("new", 9000));
    }

    #[test]
    fn a_timeline_is_named_by_the_start_of_its_id() {
        let timelines = Timelines::of(&["ab", "abc", "b1"].map(|id| entry("", 0, id, 1)), &Indexes::new());
        let named = |text| timelines.named(text).map_or_else(|refusal| refusal.to_string(), |it| it.id().into());
        assert_eq!([named("ab"), named(" B\n")], ["ab", "b1"]);
        assert!(
            named("a").contains("give more") && named("").contains("no timeline") && named("c").contains("no timeline")
        );
    }

    /// Each action is a backup of some timeline, a restore, or a settlement, at any time of day.
    #[test]
    fn one_timeline_counts_exactly_if_no_other_has_written_since_it_was_chosen() {
        crate::fuzz::run(prop::collection::vec((0..3u8, any::<prop::sample::Index>(), 0..999i64), 1..20), |actions| {
            let (mut entries, mut living, mut expected) = (Vec::new(), vec![Timeline::new("t0")], BTreeSet::new());
            for ((action, which, minute), revision) in actions.into_iter().zip(1..) {
                let mut at = which.index(living.len());
                if action == 1 {
                    at = living.len();
                    living.push(Timeline::new(format!("t{at}")));
                }
                if action > 0 {
                    living[at].also_replace(&Timelines::of(&entries, &Indexes::new()).ends());
                    expected.clear();
                }
                let own = &living[at];
                entries.push(Entry { timeline_record: Some(own.clone()), ..entry("", minute, &own.id, revision) });
                expected.insert(own.id.clone());
                let timelines = Timelines::of(&entries, &Indexes::new());
                assert_eq!(BTreeSet::from_iter(timelines.current().map(|it| it.id().to_owned())), expected);
            }
        });
    }
}
