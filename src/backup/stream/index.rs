//! Which revisions a stream's segments hold, by their names. Segments overlap after a takeover and during a merge.

use std::{collections::BTreeMap, ops::RangeInclusive};

use super::segment::Name;

/// By the stream's ID.
pub type Indexes = BTreeMap<String, Index>;

#[derive(Clone, Debug, Default)]
pub struct Index(Vec<Name>);

impl FromIterator<Name> for Index {
    fn from_iter<I: IntoIterator<Item = Name>>(names: I) -> Self {
        let mut names = Vec::from_iter(names);
        names.sort();
        names.dedup();
        Self(names)
    }
}

impl Index {
    /// By their first revision.
    pub fn names(&self) -> &[Name] {
        &self.0
    }

    pub fn newest(&self) -> Option<&Name> {
        self.0.iter().max_by_key(|name| name.last)
    }

    /// The fewest segments that hold `first` and all that follow it without a gap, each with the revisions to take from it.
    pub fn run_from(&self, first: i64) -> Vec<(Name, RangeInclusive<i64>)> {
        let (mut run, mut next, mut names) = (Vec::new(), first, self.0.iter().peekable());
        loop {
            let started = std::iter::from_fn(|| names.next_if(|name| name.first <= next));
            let Some(longest) = started.max_by_key(|name| name.last).filter(|name| name.last >= next) else {
                return run;
            };
            run.push((*longest, next..=longest.last));
            next = longest.last + 1;
        }
    }

    /// The last segment that a backup of that revision can be replayed to.
    pub fn reach(&self, revision: i64) -> Option<Name> {
        self.run_from(revision.saturating_add(1)).last().map(|(name, _)| *name)
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Revision N is written in second N.
    pub fn index(ranges: &[(i64, i64)]) -> Index {
        ranges.iter().map(|&(first, last)| Name { first, last, from: first * 1000, to: last * 1000 }).collect()
    }

    #[test]
    fn a_run_has_each_revision_once_and_ends_only_at_a_gap() {
        crate::fuzz::run((prop::collection::vec((1..60i64, 0..12i64), 0..14), 1..40i64), |(ranges, first)| {
            let ranges = Vec::from_iter(ranges.into_iter().map(|(first, more)| (first, first + more)));
            let run = index(&ranges).run_from(first);
            let is_stored = |number: &i64| ranges.iter().any(|(first, last)| (first..=last).contains(&number));
            assert!(run.iter().all(|(name, part)| name.first <= *part.start() && *part.end() == name.last));
            let taken = Vec::from_iter(run.into_iter().flat_map(|(_, part)| part));
            assert_eq!(taken, Vec::from_iter((first..).take_while(is_stored)));
        });
    }
}
