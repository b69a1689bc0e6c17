//! The last moment before an object's deletion began.

use anyhow::Result;
use jiff::Timestamp;

use super::{Archive, Head, Id, Place, encoding::Encoding, member::Answer, spans::Span};
use crate::{
    backup::stream::Goal,
    base::{clock, events},
    etcd::snapshot::keys::KeyValue,
};

/// The object that has the name today, and is not terminating. Its own versions are not the ones that are looked for.
#[derive(Clone)]
pub struct Living {
    pub uid: String,
    pub created: Timestamp,
}

/// Goes back through the versions of one key.
struct Search<'a> {
    living: Option<&'a Living>,
    has_passed_deletion: bool,
    /// The oldest change seen so far that follows without a gap.
    next: Option<i64>,
}

/// Where the reading of the stream has stopped.
enum Seen {
    Nothing,
    Wanted,
    /// At a change that replaced a version which may be the wanted one.
    Successor(Encoding),
}

impl Search<'_> {
    /// Whether that change left the wanted version. It was current at `time`.
    fn takes(&mut self, encoding: &Encoding, change: &KeyValue, time: Timestamp) -> bool {
        self.has_passed_deletion |= change.is_deletion();
        !change.is_deletion() && self.is_wanted(encoding.head(change), time)
    }

    /// `head` is `None` if the value cannot be decrypted here. The value was current at `time`.
    fn is_wanted(&self, head: Option<Head>, time: Timestamp) -> bool {
        match head {
            Some(head) => !head.is_terminating() && self.living.is_none_or(|living| living.uid != head.uid),
            None => self.has_passed_deletion || self.living.is_none_or(|living| living.created > time),
        }
    }
}

fn warn_of_gaps(id: &Id, gaps: &[&String]) {
    for gap in gaps {
        events::warn(format!("{gap}; if {id} was made and deleted in that time, that version cannot be found"));
    }
}

impl Archive {
    /// Where it was last whole. `None` if the repository has no version of it.
    pub async fn last_version(&self, id: &Id) -> Result<Option<Place>> {
        self.last_whole(id, None, i64::MAX).await
    }

    /// `None` if the repository has no version of it, or only those of the living object.
    pub(super) async fn before_deletion(&self, id: &Id, living: Option<&Living>) -> Result<Option<Place>> {
        let Some(mut place) = self.last_whole(id, living, i64::MAX).await? else { return Ok(None) };
        // It may have gone with its namespace or its CRD, and then other objects went before it.
        for container in id.home().into_iter().chain(id.definition()) {
            let head = self.value(&place, &container).await?.and_then(|(stored, encoding)| encoding.head(&stored));
            if head.is_some_and(|head| head.is_terminating())
                && let Some(earlier) = self.last_whole(&container, None, place.moment.revision).await?
                && self.value(&earlier, id).await?.is_some()
            {
                place = earlier;
            }
        }
        Ok(Some(place))
    }

    async fn last_whole(&self, id: &Id, living: Option<&Living>, up_to: i64) -> Result<Option<Place>> {
        let mut search = Search { living, has_passed_deletion: false, next: None };
        let spans = self.spans.iter().filter(|span| span.start().revision <= up_to);
        let mut gaps = Vec::new();
        for (index, span) in spans.enumerate() {
            let is_continued = span.is_continued && index > 0;
            search.next = search.next.filter(|_| is_continued);
            let end = span.end.revision.min(up_to);
            gaps.extend(span.gap.as_ref().filter(|_| up_to > end));
            if self.is_in_span(id, &mut search, (span, end), is_continued).await? {
                let place = match search.next.map_or(end, |next| next - 1) {
                    revision if revision == span.end.revision && up_to > revision => span.at_end()?,
                    revision => self.place(Goal::Revision(revision)).await?,
                };
                warn_of_gaps(id, &gaps);
                return Ok(Some(place));
            }
            if index == 1 {
                events::note(format!("looking for {id} in what is older than {}", clock::age(span.base.time)));
            }
        }
        warn_of_gaps(id, &gaps);
        Ok(None)
    }

    /// Whether the backups' times rise with their revisions, up to now.
    fn has_steady_clock(&self) -> bool {
        [clock::now()]
            .into_iter()
            .chain(self.spans.iter().map(|span| span.base.time))
            .is_sorted_by(|new, old| new >= old)
    }

    async fn is_in_span(
        &self,
        id: &Id,
        search: &mut Search<'_>,
        (span, end): (&Span, i64),
        is_continued: bool,
    ) -> Result<bool> {
        // Fetching a backup takes seconds, so it is done only where the stream does not tell what the backup has.
        let (mut last, mut may_be_in_base) = (end, !is_continued);
        let member = self.member_for(&span.base);
        loop {
            let mut seen = Seen::Nothing;
            let reading = self.read_backwards(&span.base, span.start().revision + 1..=last, |encoding, revision| {
                let key = encoding.key(id);
                let Some(change) = revision.changes.iter().find(|change| change.key == key.as_bytes()) else {
                    return true;
                };
                if search.takes(encoding, change, Timestamp::from_millisecond(revision.time).unwrap_or_default()) {
                    seen = Seen::Wanted;
                    return false;
                }
                (last, may_be_in_base) = (revision.number - 1, change.version != 1);
                search.next = Some(revision.number);
                // The version before a deletion may be days old, and etcd can still have it.
                if member.is_some() && may_be_in_base && (search.has_passed_deletion || search.living.is_none()) {
                    seen = Seen::Successor(encoding.clone());
                }
                matches!(seen, Seen::Nothing)
            });
            reading.await?;
            match (seen, member) {
                (Seen::Wanted, _) => return Ok(true),
                (Seen::Successor(encoding), Some(member)) => {
                    if let Answer::Known(Some(earlier)) = member.value(&encoding.key(id), last).await
                        && search.takes(&encoding, &earlier, span.base.time)
                    {
                        return Ok(true);
                    }
                }
                _ => break,
            }
        }
        // A backup from well after its creation has the living object, even if the clocks differ.
        let is_of_living =
            |living: &Living| span.base.time.duration_since(living.created).as_secs() > 60 && self.has_steady_clock();
        if !may_be_in_base || (!search.has_passed_deletion && search.living.is_some_and(is_of_living)) {
            return Ok(false);
        }
        let in_base = self.value(&span.at(span.start()), id).await?;
        Ok(in_base.is_some_and(|(stored, encoding)| search.takes(&encoding, &stored, span.base.time)))
    }
}
