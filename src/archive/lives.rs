//! What came before and after one version of an object: earlier objects of its name, and its own last version.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::{Archive, Id, Place, State, encoding::Encoding, lookup::Budget, run::Remains};
use crate::{
    backup::stream::{Damage, Moment},
    base::events,
    etcd::{snapshot::keys::KeyValue, watch::Revision},
};

/// Earlier lives are only mentioned, so the search must not take long.
const SEARCH_BYTES: u64 = 32 << 20;
const MOST_LIVES: usize = 3;

/// An earlier object of the same name.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Life {
    /// The last moment before its deletion began, as `--at` takes it.
    pub revision: i64,
    /// About when it was last seen.
    pub time: Timestamp,
}

impl Archive {
    /// Those before the one in that state, the latest first.
    pub async fn earlier_lives(&self, state: &State, id: &Id) -> Result<Vec<Life>> {
        let created = state.get(id)?.map_or(0, |stored| stored.create_revision);
        let Some(span) = self.spans.iter().find(|span| span.start().revision < created) else { return Ok(Vec::new()) };
        if created > span.end.revision {
            // Whoever has a stream does not wait for a whole backup.
            let is_there = state.place.base.stream.is_none() && self.value(&span.at(span.end), id).await?.is_some();
            return Ok(Vec::from_iter(is_there.then_some(Life { revision: span.end.revision, time: span.end.time })));
        }
        // The moments at which deletions began. A terminating version moves the last one back.
        let (mut ends, mut budget) = (Vec::<Moment>::new(), Budget::of(SEARCH_BYTES));
        let visit = |encoding: &Encoding, revision: Revision| {
            let (key, moment) = (encoding.key(id), Moment::labelled(revision.number, revision.time));
            if let Some(change) = revision.changes.iter().find(|change| change.key == key.as_bytes()) {
                let is_terminating = encoding.head(change).is_some_and(|head| head.is_terminating());
                ends.pop_if(|_| is_terminating);
                ends.extend((is_terminating || change.is_deletion()).then_some(moment));
            }
            budget.spend(&revision) && ends.len() <= MOST_LIVES
        };
        self.read_back_from(span, created - 1, visit).await?;
        let mut lives = Vec::new();
        for end in ends.into_iter().take(MOST_LIVES) {
            let last = Moment { revision: end.revision - 1, ..end };
            let place = self.span_of(last.revision)?.at(last);
            let start = match id.is_container() {
                true => self.run_before(id, &place, Remains::Leftovers).await?.start,
                false => None,
            };
            lives.push(Life { revision: start.unwrap_or(last.revision), time: end.time });
        }
        Ok(lives)
    }

    /// Of those objects that changed after the state's moment, the last version before their deletion began.
    pub async fn last_versions(&self, state: &State, ids: BTreeSet<Id>) -> Result<(State, BTreeSet<Id>)> {
        // A pod's owner outlives it, and tells what became of the work.
        let has_own_outcome = |id: &Id, stored: &KeyValue| {
            id.folder != "pods" || state.encoding.head(stored).is_none_or(|head| head.owner_references.is_empty())
        };
        let mut created =
            state.select(ids, |id, stored| has_own_outcome(id, &stored).then_some(stored.create_revision))?;
        created.retain(|_, revision| revision.is_some());
        let mut last = BTreeMap::new();
        if !created.is_empty() {
            let visit = |encoding: &Encoding, revision: Revision| {
                for change in &revision.changes {
                    let id =
                        encoding.id(&change.key).filter(|id| created.get(id) == Some(&Some(change.create_revision)));
                    if let Some(id) = id.filter(|_| encoding.head(change).is_some_and(|head| !head.is_terminating())) {
                        last.entry(id).or_insert(revision.number);
                    }
                }
                true
            };
            match self.read_after(&state.place, visit).await {
                Err(error) if error.is::<Damage>() => {
                    events::warn(format!("work that finished after that moment may be started again: {error}"))
                }
                other => _ = other?,
            }
        }
        let place = self.place_near(&state.place, last.values().copied().max())?;
        let (mut later, ids) = (self.empty_state(&place).await?, last.keys().cloned().collect());
        self.add(&mut later, last).await?;
        Ok((later, ids))
    }

    /// For a state whose time is not shown.
    fn place_near(&self, place: &Place, revision: Option<i64>) -> Result<Place> {
        let revision = revision.unwrap_or(place.moment.revision);
        Ok(self.spans[self.index_of_span(place, revision)?].at(Moment { revision, ..place.moment }))
    }
}
