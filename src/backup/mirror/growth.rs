//! What the names of the source's segments tell: which stream grows, and whether two do.

use jiff::{SignedDuration, Timestamp};

use super::ledger::{Alarm, Sighting, Streams};
use crate::backup::stream::segment::Name;

/// A streamer that has ended stores the rest of its buffer within 30 s.
const HANDOVER: SignedDuration = SignedDuration::from_secs(35);

impl Streams {
    /// The source has that stream without a gap up to the segment `end`.
    pub(super) fn note(&mut self, id: &str, end: &Name, now: Timestamp) {
        // As the history that `backup move` brings in.
        let is_past = self.followed().is_some_and(|(_, it)| end.last < it.revision && end.to < it.label);
        let appeared = if is_past { Timestamp::UNIX_EPOCH } else { now };
        let own = self.0.entry(id.into()).or_insert(Sighting { appeared, ..Sighting::default() });
        if end.last > own.revision {
            (own.revision, own.label) = (end.last, end.to);
            if own.is_accepted {
                own.appeared = now;
            }
            if !is_past || own.appeared != Timestamp::UNIX_EPOCH {
                own.grew = now;
            }
        }
    }

    pub(super) fn require_no_fork(&self, cluster: &str, now: Timestamp) -> Result<(), Alarm> {
        let Some((new, newest)) = self.0.iter().max_by_key(|(_, it)| (it.appeared, it.label)) else { return Ok(()) };
        match self.0.iter().find(|(id, it)| *id != new && it.grew.duration_since(newest.appeared) > HANDOVER) {
            Some((old, _)) => Err(Alarm::new(
                now,
                format!(
                    "the history of {cluster} has forked: stream {old} goes on, although stream {new} has begun after it"
                ),
            )),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_that_goes_on_is_followed_and_two_are_a_fork() {
        // The second of the mirror's clock, the stream, and its last revision, which is also its label.
        for (case, sightings, followed, is_fork) in [
            ("a first look", vec![(9, "b", 50), (9, "a", 20), (9, "c", 30), (99, "b", 60)], "b", false),
            ("a new stream", vec![(1, "a", 10), (99, "a", 20), (99, "b", 30)], "b", false),
            ("a late end", vec![(1, "a", 10), (9, "b", 30), (11, "a", 20), (99, "b", 40)], "b", false),
            ("a copied history", vec![(1, "b", 50), (9, "a", 10), (99, "a", 20), (99, "b", 60)], "b", false),
            ("a false stream", vec![(1, "a", 10), (9, "x", 999), (11, "a", 20)], "a", false),
            ("it stays", vec![(1, "a", 10), (9, "x", 999), (49, "x", 1000), (50, "a", 20)], "a", true),
        ] {
            let (mut streams, time) = (Streams::default(), |second| Timestamp::from_second(second).unwrap());
            for (second, id, last) in sightings {
                streams.note(id, &Name { first: last, last, from: last, to: last }, time(second));
            }
            let found = (streams.followed().unwrap().0.as_str(), streams.require_no_fork("lab", time(99)).is_err());
            assert_eq!(found, (followed, is_fork), "{case}");
        }
    }
}
