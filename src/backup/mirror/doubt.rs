//! Which backups of a mirror a restore must not choose. Whoever has the password can write a backup with any revision and
//! any time, but cannot change when the mirror saw it, and what the stream said then.

use jiff::{SignedDuration, Timestamp};

use super::ledger::{Ledger, Sighting, Streams};
use crate::backup::{Entry, stream::index::Indexes};

/// A true backup can reach the mirror this long before the segments that lead up to it.
const HEAD_START: SignedDuration = SignedDuration::from_secs(5);
/// Under an alarm, so much of what came before it is suspect.
const SUSPECT: SignedDuration = SignedDuration::from_hours(1);

/// The stream that a mirror has followed, as a measure for one cluster's backups.
pub struct Yardstick<'a> {
    ledger: &'a Ledger,
    streams: Streams,
    sighting: Sighting,
    /// The first of its bases that the mirror saw, and its last revision.
    base: Entry,
    end: i64,
}

impl Ledger {
    /// `None` if the mirror has followed no stream that has a base. It drops the streams that are set aside.
    pub fn yardstick(&self, entries: &[Entry], indexes: &mut Indexes) -> Option<Yardstick<'_>> {
        let mut streams = self.streams.get(&entries.first()?.cluster)?.clone();
        let as_of = self.alarm.as_ref().and_then(|alarm| alarm.as_of).unwrap_or(Timestamp::MAX);
        for (id, _) in streams.0.extract_if(.., |_, it| it.appeared > as_of) {
            indexes.remove(&id);
        }
        let (id, sighting) = streams.followed()?;
        let index = indexes.get(id)?;
        let (sighting, end) = (*sighting, index.newest()?.last);
        let bases = entries.iter().filter(|it| it.stream.as_ref().is_some_and(|stream| stream.id == *id));
        let whole = bases.filter(|it| it.revision.is_some_and(|own| index.reach(own).map_or(own, |it| it.last) == end));
        let base = whole.min_by_key(|it| (self.snapshot_seen(&it.id).unwrap_or(Timestamp::MAX), it.revision))?.clone();
        Some(Yardstick { ledger: self, streams, sighting, base, end })
    }
}

impl Yardstick<'_> {
    /// Whether the stream went on after the mirror saw that snapshot, or ended only with an alarm.
    pub fn has_outlasted(&self, id: &str) -> bool {
        let Some(seen) = self.ledger.snapshot_seen(id) else { return false };
        let lead = self.sighting.grew.duration_since(seen);
        lead > HEAD_START || (self.ledger.alarm.is_some() && lead > -SUSPECT)
    }

    /// Whether a restore would prefer it to the end of the stream.
    fn outranks(&self, entry: &Entry) -> bool {
        if entry.uid() != self.base.uid() {
            return entry.time >= self.base.time;
        }
        let own = self.base.timeline.as_deref().unwrap_or_default();
        let is_replaced = |id: &str| self.base.timeline_record.as_ref().is_some_and(|it| it.replaces.contains_key(id));
        match entry.timeline.as_deref() {
            Some(id) if id != own => !is_replaced(id) && self.is_later_than_base(entry),
            _ => entry.revision > Some(self.end),
        }
    }

    fn is_later_than_base(&self, entry: &Entry) -> bool {
        self.ledger.snapshot_seen(&entry.id) > self.ledger.snapshot_seen(&self.base.id)
    }

    /// It came shortly before an alarm, and an earlier base leads to the same data.
    fn is_needless_risk(&self, entry: &Entry) -> bool {
        let (base, seen) = (&self.base, self.ledger.snapshot_seen(&entry.id));
        let is_recent =
            self.ledger.alarm.as_ref().zip(seen).is_some_and(|(alarm, seen)| alarm.time.duration_since(seen) < SUSPECT);
        let is_alike = (&entry.stream, &entry.keys, entry.kubernetes_version)
            == (&base.stream, &base.keys, base.kubernetes_version);
        is_recent && is_alike && self.is_later_than_base(entry)
    }

    pub fn doubts(&self, entry: &Entry) -> bool {
        (self.outranks(entry) && self.has_outlasted(&entry.id)) || self.is_needless_risk(entry)
    }

    /// Whether that stream began beside the followed one, which went on.
    pub fn doubts_stream(&self, id: &str) -> bool {
        self.streams.0.get(id).is_some_and(|it| it.appeared > self.sighting.appeared)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::{
        mirror::{Alarm, ledger::Receipt},
        stream::{
            index::tests::index,
            windows::tests::{base, second},
        },
    };

    #[test]
    fn a_backup_that_the_stream_contradicts_is_doubted() {
        let namesake = Entry { ca_pin: Some("other".into()), ..base(150, "x", "-") };
        // The stream is at revision 200, and last grew in second 5000.
        for (case, entry, seen, has_alarm, expected) in [
            ("a later base", base(150, "e", "a"), 4000, false, false),
            ("a base just ahead of the stream", base(205, "e", "a"), 4999, false, false),
            ("a backup after the stream's end", base(999, "e", "-"), 6000, false, false),
            ("an earlier backup", base(50, "e", "-"), 4000, true, false),
            ("a base with new keys", Entry { keys: Some("new".into()), ..base(150, "e", "a") }, 4000, true, false),
            ("a backup long after the stream's end", base(999, "e", "-"), 9999, true, false),
            ("a revision that the stream never had", base(999, "e", "a"), 4000, false, true),
            ("another timeline", base(150, "x", "-"), 4000, false, true),
            ("another cluster", namesake, 4000, false, true),
            ("a last backup before an alarm", base(999, "e", "-"), 5001, true, true),
            ("a needless base before an alarm", base(150, "e", "a"), 4000, true, true),
        ] {
            let (entries, mut ledger) = ([base(100, "e", "a"), entry], Ledger::default());
            for (entry, seen) in entries.iter().zip([1, seen]) {
                ledger.files.insert(format!("snapshots/{}", entry.id), Receipt { seen: second(seen), gone: None });
            }
            let sighting = Sighting { appeared: second(1), grew: second(5000), ..Sighting::default() };
            ledger.streams.insert("lab".into(), Streams([("a".into(), sighting)].into()));
            ledger.alarm = has_alarm.then(|| Alarm::new(second(seen.max(5000) + 2), String::new()));
            let yardstick = ledger.yardstick(&entries, &mut [("a".into(), index(&[(90, 200)]))].into()).unwrap();
            assert_eq!(entries.map(|it| yardstick.doubts(&it)), [false, expected], "{case}");
        }
    }
}
