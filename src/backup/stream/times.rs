//! Which revision a time means. A clock that has jumped makes some times occur twice, and others never.

use std::ops::RangeInclusive;

use jiff::{SignedDuration, Timestamp};

use super::{Moment, index::Index};
use crate::base::Refusal;

/// An idle cluster's last segment can be this old, with nothing missing but the renewals of leases.
const QUIET_END: SignedDuration = SignedDuration::from_secs(35);
/// The streamer itself writes to etcd every 10 s, so a longer step is an outage or a jump of the clock.
const LONGEST_STEP: SignedDuration = SignedDuration::from_secs(60);

/// How long a clock can have run on after a revision, before it was set back.
const UNSEEN_RUN: SignedDuration = SignedDuration::from_secs(10);

/// A place in a window where the times pass the one that is asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Crossing {
    /// The next revision has a later time.
    Exact(Moment),
    /// The window ends shortly before that time.
    End(Moment),
    /// The next revision has a much later time, so the true time of either is in doubt.
    Jump { before: Moment, after: Moment },
}

/// The revisions that must be read to find every crossing of the window from `start` to `end`, the lowest first.
///
/// Names give only the first and the last time of a segment. A clock that was set back inside one shows either there, or
/// as a crossing in the next segment.
pub fn to_read(index: &Index, start: Moment, end: i64, time: Timestamp) -> Vec<RangeInclusive<i64>> {
    let mut run = index.run_from(start.revision + 1);
    run.retain(|(_, part)| *part.start() <= end);
    let (limit, mut previous) = (time.as_millisecond(), start.time.as_millisecond());
    let mut ranges = Vec::<RangeInclusive<i64>>::new();
    for (at, (name, part)) in run.iter().enumerate() {
        let is_crossed = previous.min(name.from) <= limit && limit < name.from.max(name.to);
        let may_have_run_on = (previous..=previous + UNSEEN_RUN.as_secs() * 1000).contains(&limit);
        let is_set_back = name.to < name.from || (name.from < previous && may_have_run_on);
        let is_quiet_end = at + 1 == run.len() && (name.to..=name.to + QUIET_END.as_secs() * 1000).contains(&limit);
        previous = name.to;
        if is_crossed || is_set_back || is_quiet_end {
            let mut first = *run[at.saturating_sub(1)].1.start();
            first = ranges.pop_if(|last| *last.end() + 1 >= first).map_or(first, |last| *last.start());
            ranges.push(first..=end.min(*part.end()));
        }
    }
    ranges
}

/// A place before that revision where the stream had passed the time already. It may lie in a part that cannot be restored.
pub fn passed_before(index: &Index, revision: i64, time: Timestamp) -> Option<Moment> {
    let ends = index.names().iter().filter(|name| name.last < revision).map(Moment::at_end);
    ends.filter(|end| end.time > time).find(|end| end.time.duration_since(time) <= LONGEST_STEP)
}

/// Finds the crossings of one window from its moments, the newest first. Moments may be left out where none lies.
pub struct Search {
    time: Timestamp,
    end: Moment,
    later: Option<Moment>,
    found: Vec<Crossing>,
}

impl Search {
    pub fn new(time: Timestamp, end: Moment) -> Self {
        Self { time, end, later: None, found: Vec::new() }
    }

    pub fn see(&mut self, moment: Moment) {
        let is_set_back = self.later.is_some_and(|it| it.revision == moment.revision + 1 && it.time < moment.time);
        if is_set_back && (SignedDuration::ZERO..=UNSEEN_RUN).contains(&self.time.duration_since(moment.time)) {
            self.found.push(Crossing::Exact(moment));
        }
        self.pass(moment);
    }

    fn pass(&mut self, moment: Moment) {
        if moment.revision == self.end.revision {
            self.end = moment;
        }
        let next = self.later.replace(moment).filter(|later| later.revision == moment.revision + 1);
        if let Some(after) = next.filter(|after| moment.time <= self.time && self.time < after.time) {
            self.found.push(match after.time.duration_since(moment.time) > LONGEST_STEP {
                true => Crossing::Jump { before: moment, after },
                false => Crossing::Exact(moment),
            });
        }
    }

    /// A base gets its time after its snapshot, so it may be later than the next revision's with no clock set back.
    pub fn finish(mut self, base: Moment) -> Vec<Crossing> {
        self.pass(base);
        if self.end.time <= self.time {
            // The times have passed it and are before it again, so the clock was set back.
            if self.found.iter().any(|it| matches!(it, Crossing::Exact(_))) {
                self.found.push(Crossing::Exact(self.end));
            } else if self.time.duration_since(self.end.time) <= QUIET_END {
                self.found.push(Crossing::End(self.end));
            }
        }
        self.found
    }
}

/// The one moment that the crossings of all windows stand for. `None` if no window has that time. `flag` is the option that
/// takes a revision.
pub fn only_moment(crossings: &[Crossing], time: Timestamp, flag: &str) -> Result<Option<Moment>, Refusal> {
    let (mut exact, mut ends, mut jump) = (Vec::new(), Vec::new(), None);
    for crossing in crossings {
        match *crossing {
            Crossing::Exact(moment) => exact.push(moment),
            Crossing::End(moment) => ends.push(moment),
            Crossing::Jump { before, after } => jump = Some((before, after)),
        }
    }
    exact.sort_by_key(|moment| moment.revision);
    match (&exact[..], jump) {
        ([one], _) => Ok(Some(*one)),
        ([], None) => Ok(ends.into_iter().max_by_key(|moment| moment.revision)),
        ([], Some((before, after))) => Err(Refusal::new(format!(
            "no backup or stream covers {time:.3}: the stream's timestamps jump from {before} to {after}. The stream has paused, \
             or a clock was set forward. For the last moment before that, pass {flag} {}",
            before.revision
        ))),
        (several, _) => {
            let choices = Vec::from_iter(several.iter().map(|it| format!("{flag} {}", it.revision))).join(" or ");
            Err(Refusal::new(format!(
                "{time:.3} occurs more than once in the stream, as a clock was set back. Name the one that you mean, \
                 the earliest first: {choices}"
            )))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::backup::stream::segment::Name;

    /// Revision N has the time `seconds[N]`. Revision 0 is the base, and each segment has `length` revisions.
    fn meaning(seconds: &[i64], length: usize, asked: i64) -> String {
        let moments =
            Vec::from_iter((0..).zip(seconds).map(|(revision, time)| Moment::labelled(revision, time * 1000)));
        let name = |part: &[Moment]| {
            let (first, last) = (part[0], part[part.len() - 1]);
            let [from, to] = [first, last].map(|it| it.time.as_millisecond());
            Name { first: first.revision, last: last.revision, from, to }
        };
        let (index, end) = (Index::from_iter(moments[1..].chunks(length).map(name)), moments[moments.len() - 1]);
        let time = Timestamp::from_second(asked).unwrap();
        let mut search = Search::new(time, end);
        let read = to_read(&index, moments[0], end.revision, time).into_iter().flatten();
        read.rev().for_each(|revision| search.see(moments[revision as usize]));
        match only_moment(&search.finish(moments[0]), time, "-r") {
            Ok(found) => found.map_or("none".into(), |moment| moment.revision.to_string()),
            Err(refusal) => format!("refused, {}", &refusal.to_string()[refusal.to_string().find("-r").unwrap()..]),
        }
    }

    #[test]
    fn a_time_means_one_revision_or_is_refused() {
        for (case, seconds, asked, expected) in [
            ("steady", vec![100, 110, 120, 130, 140], 125, "2"),
            ("the base", vec![100, 110, 120], 105, "0"),
            ("too early", vec![100, 110, 120], 99, "none"),
            ("a quiet end", vec![100, 110, 120], 150, "2"),
            ("too late", vec![100, 110, 120], 160, "none"),
            ("set back", vec![100, 110, 120, 30, 40], 115, "refused, -r 1 or -r 4"),
            ("set back, and passed again", vec![100, 110, 120, 105, 112, 119], 115, "refused, -r 1 or -r 4"),
            ("set back just after it", vec![100, 110, 120, 112, 119, 126], 121, "refused, -r 2 or -r 4"),
            ("a base that is labelled late", vec![112, 110, 114, 118], 115, "2"),
            ("before it was set back", vec![90, 100, 110, 120, 105, 112], 95, "0"),
            ("set forward", vec![100, 110, 900, 910], 500, "refused, -r 1"),
            ("after a false reading", vec![100, 110, 900, 120, 130, 140], 135, "4"),
        ] {
            for length in [1, 2] {
                assert_eq!(meaning(&seconds, length, asked), expected, "{case}, in segments of {length}");
            }
        }
    }

    #[test]
    fn no_revision_is_chosen_that_follows_one_of_a_later_time() {
        let steps = prop::collection::vec(1..12i64, 2..60);
        crate::fuzz::run((steps, any::<prop::sample::Index>(), 0..200i64, 1..9usize, 0..500i64), |input| {
            let (mut steps, place, back, length, asked) = input;
            let place = 2 + place.index(steps.len() - 1);
            steps.insert(place, -back);
            let seconds =
                Vec::from_iter(steps.iter().scan(1000, |time, step| Some(std::mem::replace(time, *time + step))));
            let found = meaning(&seconds, length, 1000 + asked);
            if let Ok(revision) = found.parse::<usize>() {
                assert!(seconds[..=revision].iter().all(|time| *time <= 1000 + asked), "{seconds:?} gives {found}");
            }
        });
    }
}
