//! `history`: what has changed, when, and by whom.

mod authors;
mod objects;

use std::ops::RangeInclusive;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

pub use self::objects::{Comparison, diff, show};
use crate::{
    archive::{Archive, Asked, Id, Scope, Span, Which},
    backup::stream::{Damage, Moment},
    base::{events, refuse_unless},
    node::Agent,
};

pub struct Request {
    pub asked: Asked,
    pub which: Which,
}

pub struct Filter {
    pub since: Option<Timestamp>,
    pub only_deleted: bool,
    pub limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Verb {
    Created,
    Changed,
    /// Its deletion has begun, and finalizers or a grace period hold it.
    Deleting,
    Deleted,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub time: Timestamp,
    pub revision: i64,
    pub change: Verb,
    #[serde(flatten)]
    pub id: Id,
    pub user: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    /// Oldest first.
    pub changes: Vec<Change>,
    /// There are older ones than the limit allows.
    pub is_cut: bool,
    /// What may be missing, and why.
    pub unchecked: Vec<String>,
}

pub async fn list(agent: &Agent, request: Request, filter: Filter) -> Result<Listing> {
    let archive = Archive::open(agent, &request.which).await?;
    let spans = Vec::from_iter(archive.spans.iter().filter(|span| span.base.stream.is_some()));
    refuse_unless!(
        !spans.is_empty(),
        "single changes are known only with `backup.continuous: true`. `agent history diff --from TIME` compares two backups"
    );
    let scope = archive.scope(&request.asked).await?;
    let (mut changes, mut unchecked) = (Vec::new(), Vec::new());
    let (first_segment, wanted) = match filter.since {
        Some(since) => recent_spans(&archive, &spans, since),
        None => (None, &spans[..]),
    };
    for (index, span) in spans.iter().enumerate().take(wanted.len() + 1) {
        // The gap before the oldest wanted span matters unless that span's base is older than `since`.
        let newer = index.checked_sub(1).map(|newer| spans[newer]);
        if index < wanted.len() || newer.is_none_or(|newer| Some(newer.base.time) > filter.since) {
            unchecked.extend(missing_after(span, newer));
        }
        if index == wanted.len() {
            break;
        }
        let first_segment = first_segment.as_ref().filter(|_| index + 1 == wanted.len());
        match read(&archive, span, first_segment, (&scope, &filter), &mut changes).await {
            Err(error) if error.is::<Damage>() => {
                unchecked.push(format!("some changes after {:.0}: {error}", span.base.time))
            }
            other => other?,
        }
        if changes.len() > filter.limit {
            break;
        }
    }
    let (is_cut, newest) = (changes.len() > filter.limit, &archive.spans[0]);
    if newest.base.stream.is_none() {
        events::warn(format!("the stream ends at {}; later backups are plain ones", spans[0].end));
    }
    changes.truncate(filter.limit);
    changes.reverse();
    unchecked.extend(authors::fill_in(&archive.session, &scope, &mut changes).await);
    Ok(Listing { changes, is_cut, unchecked })
}

/// The spans from the first segment with a time of `since` or later, with the revisions of that segment. All that follows
/// it is recent, also where a clock that was set back says otherwise.
fn recent_spans<'a>(
    archive: &Archive,
    spans: &'a [&'a Span],
    since: Timestamp,
) -> (Option<RangeInclusive<i64>>, &'a [&'a Span]) {
    let oldest =
        spans.iter().enumerate().rev().find_map(|(at, span)| Some((at, archive.first_segment_since(span, since)?)));
    oldest.map_or((None, &[]), |(at, segment)| (Some(segment), &spans[..=at]))
}

fn missing_after(span: &Span, newer: Option<&Span>) -> Option<String> {
    match (&span.gap, newer) {
        (Some(gap), _) => Some(format!("the changes after {:.0}: {gap}", span.end.time)),
        (None, Some(newer)) if !span.is_continued => Some(format!(
            "from {:.0} to {:.0}: the stream of that time has expired, or the cluster was restored",
            span.end.time, newer.base.time
        )),
        (None, _) => None,
    }
}

/// Adds the span's changes, the newest first, down to those of `first_segment` that are recent.
async fn read(
    archive: &Archive,
    span: &Span,
    first_segment: Option<&RangeInclusive<i64>>,
    (scope, filter): (&Scope, &Filter),
    changes: &mut Vec<Change>,
) -> Result<()> {
    let first = first_segment.map_or(span.start().revision + 1, |segment| *segment.start());
    let reading = archive.read_backwards(&span.base, first..=span.end.revision, |encoding, revision| {
        let Moment { revision: number, time } = Moment::labelled(revision.number, revision.time);
        if Some(time) < filter.since && first_segment.is_some_and(|segment| segment.contains(&number)) {
            return true;
        }
        for stored in revision.changes.iter().rev().filter(|stored| stored.is_deletion() || !filter.only_deleted) {
            let Some(id) = encoding.id(&stored.key).filter(|id| scope.covers(id)) else { continue };
            let change = match stored.version {
                0 => Verb::Deleted,
                1 => Verb::Created,
                _ if encoding.head(stored).is_some_and(|head| head.is_terminating()) => Verb::Deleting,
                _ => Verb::Changed,
            };
            changes.push(Change { time, revision: number, change, id, user: None });
        }
        changes.len() <= filter.limit
    });
    reading.await
}
