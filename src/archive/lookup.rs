//! Finds single objects at the least cost: in the etcd that runs, then in the stream, and only then in a whole backup.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Archive, Id, Place, State, encoding::Encoding, member::Answer, spans::Span};
use crate::{
    backup::stream::Damage,
    etcd::{snapshot::keys::KeyValue, watch::Revision},
};

/// The least that [`Budget::instead_of`] allows.
const LEAST_BUDGET: u64 = 32 << 20;

/// How many more bytes of a stream are worth reading.
pub(super) struct Budget(u64);

impl Budget {
    pub fn of(bytes: u64) -> Self {
        Self(bytes)
    }

    /// For a search that can also be done in that span's base.
    pub fn instead_of(span: &Span) -> Self {
        Self(LEAST_BUDGET.max(span.base.bytes.unwrap_or(0) / 4))
    }

    /// False once it is used up.
    pub fn spend(&mut self, revision: &Revision) -> bool {
        let bytes: usize = revision.changes.iter().map(|change| change.key.len() + change.value.len()).sum();
        self.0 = self.0.saturating_sub(bytes as u64);
        self.0 > 0
    }
}

/// The objects that are still looked for, each with the revision at which it is wanted.
struct Search<'a> {
    open: BTreeMap<Id, i64>,
    state: &'a mut State,
    failure: Option<anyhow::Error>,
}

impl Search<'_> {
    /// Revisions come newest first. False when no more are needed.
    fn see(&mut self, encoding: &Encoding, revision: &Revision) -> bool {
        for change in revision.changes.iter().rev() {
            let is_due = |id: &Id| self.open.get(id).is_some_and(|wanted| revision.number <= *wanted);
            if let Some(id) = encoding.id(&change.key).filter(is_due) {
                self.open.remove(&id);
                self.failure = self.failure.take().or(self.state.keys.excerpt.put(id, Some(change)).err());
            }
        }
        !self.open.is_empty() && self.failure.is_none()
    }
}

impl Archive {
    /// These objects of that moment, with their CRDs.
    pub async fn part(&self, place: &Place, ids: impl IntoIterator<Item = Id>) -> Result<State> {
        let mut state = self.empty_state(place).await?;
        self.add(&mut state, ids.into_iter().map(|id| (id, place.moment.revision)).collect()).await?;
        Ok(state)
    }

    /// With the encoding of its value.
    pub(super) async fn value(&self, place: &Place, id: &Id) -> Result<Option<(KeyValue, Encoding)>> {
        let mut state = self.empty_state(place).await?;
        self.look_up(&mut state, [(id.clone(), place.moment.revision)].into()).await?;
        Ok(state.get(id)?.map(|stored| (stored, state.encoding)))
    }

    /// Adds each object as it was at its revision, and its CRD. What has been added before stays as it is.
    pub(super) async fn add(&self, state: &mut State, mut wanted: BTreeMap<Id, i64>) -> Result<()> {
        for (id, revision) in wanted.clone() {
            if let Some(definition) = id.definition() {
                wanted.entry(definition).or_insert(revision);
            }
        }
        Box::pin(self.look_up(state, wanted)).await
    }

    pub(super) async fn look_up(&self, state: &mut State, mut wanted: BTreeMap<Id, i64>) -> Result<()> {
        let is_in_snapshot = |revision| state.keys.snapshot.is_some() && revision == state.place.moment.revision;
        wanted.retain(|id, revision| !state.keys.excerpt.knows(id) && !is_in_snapshot(*revision));
        let mut by_span = BTreeMap::<usize, BTreeMap<Id, i64>>::new();
        for (id, revision) in wanted {
            let span = self.index_of_span(&state.place, revision)?;
            let answer = match self.member_for(&self.spans[span].base) {
                Some(member) => member.value(&state.encoding.key(&id), revision).await,
                None => Answer::Unknown,
            };
            match answer {
                Answer::Known(stored) => state.keys.excerpt.put(id, stored.as_ref())?,
                Answer::Unknown => _ = by_span.entry(span).or_default().insert(id, revision),
            }
        }
        for (span, open) in by_span {
            self.search_span(&self.spans[span], Search { open, state, failure: None }).await?;
        }
        Ok(())
    }

    async fn search_span(&self, span: &Span, mut search: Search<'_>) -> Result<()> {
        let (start, last) = (span.start().revision, search.open.values().copied().max().unwrap_or(0));
        self.read_backwards(&span.base, start + 1..=last, |encoding, revision| search.see(encoding, &revision)).await?;
        if !search.open.is_empty() && !self.has_fetched(&span.base) {
            // The stream from before the base may have it too, and the base is there if that part is damaged.
            let mut budget = Budget::instead_of(span);
            let visit = |encoding: &Encoding, it: Revision| search.see(encoding, &it) && budget.spend(&it);
            match self.read_back_from(span, start, visit).await {
                Err(error) if error.is::<Damage>() => {}
                other => _ = other?,
            }
        }
        let Search { open, state, failure } = search;
        failure.map_or(Ok(()), Err)?;
        if open.is_empty() {
            return Ok(());
        }
        let (base, excerpt) = (self.state(&span.at(span.start())).await?, &mut state.keys.excerpt);
        open.keys().try_for_each(|id| excerpt.put(id.clone(), None))?;
        base.select(open.into_keys(), |id, stored| excerpt.put(id.clone(), Some(&stored)))?.into_values().collect()
    }

    /// Gives `visit` the revisions from `last` backwards, beginning in that span and going on through the older ones for
    /// as long as the stream has no gap. Returns false if `visit` has stopped it.
    pub(super) async fn read_back_from(
        &self,
        span: &Span,
        last: i64,
        mut visit: impl FnMut(&Encoding, Revision) -> bool,
    ) -> Result<bool> {
        let mut spans = self.spans.iter().skip_while(|it| it.base.id != span.base.id);
        let (mut next, mut goes_on) = (spans.next(), true);
        while let Some(span) = next.filter(|_| goes_on) {
            let revisions = span.start().revision + 1..=span.end.revision.min(last);
            let each = |encoding: &Encoding, revision| {
                goes_on = visit(encoding, revision);
                goes_on
            };
            self.read_backwards(&span.base, revisions, each).await?;
            next = spans.next().filter(|older| older.is_continued);
        }
        Ok(goes_on)
    }

    /// Gives `visit` the revisions after that place, the newest first, as far as the stream goes on from there without
    /// a gap. Returns the newest of them, or `None` if `visit` has stopped it.
    pub(super) async fn read_after(
        &self,
        place: &Place,
        mut visit: impl FnMut(&Encoding, Revision) -> bool,
    ) -> Result<Option<i64>> {
        let own = self.index_of_span(place, place.moment.revision)?;
        let newest = (0..=own).rev().find(|index| !self.spans[*index].is_continued).unwrap_or(0);
        let mut goes_on = true;
        for span in &self.spans[newest..=own] {
            let revisions = span.start().revision.max(place.moment.revision) + 1..=span.end.revision;
            let each = |encoding: &Encoding, revision| {
                goes_on = visit(encoding, revision);
                goes_on
            };
            self.read_backwards(&span.base, revisions, each).await?;
            if !goes_on {
                return Ok(None);
            }
        }
        Ok(Some(self.spans[newest].end.revision))
    }
}
