//! The parts of the past that the repository holds.

use std::{cmp::Reverse, fmt};

use crate::{
    backup::{
        Entry,
        stream::{
            Moment,
            windows::{self, Indexes},
        },
    },
    base::clock,
};

/// A backup, and the stream from there up to the next one.
#[derive(Clone, Debug)]
pub struct Span {
    pub base: Entry,
    pub end: Moment,
    /// The next newer span begins where this one ends.
    pub is_continued: bool,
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

/// Newest first. `backups` are those of one cluster, best first.
pub(super) fn spans(backups: &[Entry], indexes: &Indexes) -> Vec<Span> {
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
        let reach = windows::reach(base, indexes);
        let newer = spans.last().filter(|it| base.stream.is_some() && it.base.stream == base.stream).map(Span::start);
        let joint = newer.filter(|start| start.revision <= reach.revision);
        spans.push(Span { base: (*base).clone(), end: joint.unwrap_or(reach), is_continued: joint.is_some() });
    }
    spans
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
        let found = spans(&backups, &indexes.into());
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
