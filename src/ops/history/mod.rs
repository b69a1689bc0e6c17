//! `history`: what has changed, when, and by whom.

mod authors;
mod objects;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

pub use self::objects::{Comparison, diff, show};
use crate::{
    archive::{Archive, Asked, Id},
    backup::stream::Damage,
    base::{events, refuse_unless},
    node::Agent,
};

pub struct Request {
    pub asked: Asked,
    pub cluster: Option<String>,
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
    let archive = Archive::open(agent, request.cluster.as_deref()).await?;
    let spans = Vec::from_iter(archive.spans.iter().filter(|span| span.base.stream.is_some()));
    refuse_unless!(
        !spans.is_empty(),
        "single changes are known only with `backup.continuous: true`. `agent history diff --from TIME` compares two backups"
    );
    let scope = archive.scope(&request.asked).await?;
    let (mut changes, mut unchecked) = (Vec::new(), Vec::new());
    let is_recent = |time: Timestamp| filter.since.is_none_or(|since| time >= since);
    for (index, span) in spans.iter().enumerate().take_while(|(_, span)| is_recent(span.end.time)) {
        if index > 0 && !span.is_continued {
            let (from, to) = (span.end.time, spans[index - 1].base.time);
            unchecked.push(format!("from {from:.0} to {to:.0}: the stream has a gap, or the cluster was restored"));
        }
        let reading =
            archive.read_backwards(&span.base, span.start().revision + 1..=span.end.revision, |encoding, it| {
                let time = Timestamp::from_millisecond(it.time).unwrap_or_default();
                let wanted = it
                    .changes
                    .iter()
                    .filter(|stored| is_recent(time) && (stored.is_deletion() || !filter.only_deleted));
                for stored in wanted.rev() {
                    let Some(id) = encoding.id(&stored.key).filter(|id| scope.covers(id)) else { continue };
                    let change = match stored.version {
                        0 => Verb::Deleted,
                        1 => Verb::Created,
                        _ if encoding.head(stored).is_some_and(|head| head.is_terminating()) => Verb::Deleting,
                        _ => Verb::Changed,
                    };
                    changes.push(Change { time, revision: it.number, change, id, user: None });
                }
                is_recent(time) && changes.len() <= filter.limit
            });
        match reading.await {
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
