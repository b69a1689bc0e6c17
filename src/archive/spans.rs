//! The parts of the past that the repository holds.

use std::{cmp::Reverse, fmt};

use crate::{
    backup::{
        Entry,
        stream::{Moment, index::Indexes, windows},
    },
    base::{Refusal, clock},
};

/// A backup, and the stream from there up to the next one.
#[derive(Clone, Debug)]
pub struct Span {
    pub base: Entry,
    pub end: Moment,
    /// The next newer span begins where this one ends.
    pub is_continued: bool,
    /// Why the changes that followed `end` are not known, though they were to be streamed.
    pub gap: Option<String>,
}

/// A moment that can be read.
#[derive(Clone, Debug)]
pub struct Place {
    pub base: Entry,
    pub moment: Moment,
}

impl Span {
    pub fn start(&self) -> Moment {
        Moment::of(&self.base)
    }

    pub(super) fn holds(&self, revision: i64) -> bool {
        (self.start().revision..=self.end.revision).contains(&revision)
    }

    /// For a reader that wants a later moment. It refuses if that lies in a gap.
    pub(super) fn at_end(&self) -> Result<Place, Refusal> {
        let Some(gap) = &self.gap else { return Ok(self.at(self.end)) };
        Err(Refusal::new(format!(
            "{gap}, so what happened then is not known. To use the last moment before that, name the revision {} as the \
             moment, as in --at {0}",
            self.end.revision
        )))
    }

    pub(super) fn at(&self, moment: Moment) -> Place {
        Place { base: self.base.clone(), moment }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.moment == Moment::of(&self.base) {
            true => write!(f, "backup {} of {:.0}", self.base.short_id(), self.base.time)?,
            false => write!(f, "the stream at {}", self.moment)?,
        }
        write!(f, ", {} ago", clock::age(self.moment.time))
    }
}

/// Newest first. `backups` are those of one cluster, best first. `share_of` gives the last revision that
/// counts of a backup's timeline.
pub(super) fn spans(backups: &[Entry], indexes: &Indexes, share_of: impl Fn(&Entry) -> i64) -> Vec<Span> {
    let mut own = Vec::from_iter(backups.iter().filter(|it| it.legacy || it.uid() == backups[0].uid()));
    own.sort_by_key(|it| Reverse((it.revision, it.stream.is_some(), it.time)));
    // A plain backup in the middle of a stream adds nothing to it.
    let is_covered = |plain: &Entry| {
        let covers = |base: &&Entry| {
            base.revision <= plain.revision && Some(windows::reach(base, indexes).revision) >= plain.revision
        };
        plain.stream.is_none() && own.iter().filter(|base| base.stream.is_some()).any(covers)
    };
    let mut spans = Vec::<Span>::new();
    for base in own.iter().filter(|it| !is_covered(it)) {
        let reach = reach_within(base, indexes, share_of(base));
        let newer = spans.last().filter(|it| base.stream.is_some() && it.base.stream == base.stream).map(Span::start);
        let joint = newer.filter(|start| start.revision <= reach.revision);
        let mut span =
            Span { base: (*base).clone(), end: joint.unwrap_or(reach), is_continued: joint.is_some(), gap: None };
        span.gap = gap_after(&span, spans.last(), indexes, share_of(base));
        spans.push(span);
    }
    spans
}

/// A timeline that has lived on counts only up to `share`, which was the end of one of its segments then.
fn reach_within(base: &Entry, indexes: &Indexes, share: i64) -> Moment {
    let reach = windows::reach(base, indexes);
    let mut names = windows::index_of(base, indexes).into_iter().flat_map(|index| index.names());
    match names.find(|name| (name.first..=name.last).contains(&share)).filter(|_| share < reach.revision) {
        Some(name) => Moment::labelled(share, if name.last == share { name.to } else { name.from }),
        None => Moment { revision: reach.revision.min(share), ..reach },
    }
}

/// A base whose segments have expired is a plain backup, so nothing is missing after it.
fn gap_after(span: &Span, newer: Option<&Span>, indexes: &Indexes, share: i64) -> Option<String> {
    let stored = windows::index_of(&span.base, indexes)?.newest()?.last.min(share);
    let goes_on = stored > span.end.revision || newer.is_some_and(|it| it.base.timeline == span.base.timeline);
    (goes_on && !span.is_continued && span.end.revision > span.start().revision).then(|| match newer {
        Some(newer) => format!("the stream has a gap from {} to {}", span.end, newer.start()),
        None => format!("the stream has a gap after {}", span.end),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::stream::{index::tests::index, windows::tests::base};

    #[test]
    fn spans_hold_each_stored_revision_once() {
        let backups = [(1000, "b"), (400, "-"), (350, "a"), (200, "a"), (150, "-"), (100, "a"), (50, "-")];
        let backups = backups.map(|(revision, stream)| base(revision, "e", stream));
        let indexes = [("a".into(), index(&[(95, 300), (340, 360)])), ("b".into(), index(&[(990, 1100)]))];
        let found = spans(&backups, &indexes.into(), |_| i64::MAX);
        assert_eq!(Vec::from_iter(found.iter().filter(|it| it.gap.is_some()).map(|it| it.end.revision)), [360, 300]);
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| (it.start().revision, it.end.revision, it.is_continued))),
            [
                (1000, 1100, false),
                (400, 400, false),
                (350, 360, false),
                (200, 300, false),
                (100, 200, true),
                (50, 50, false)
            ]
        );
    }
}
