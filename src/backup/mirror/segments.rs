//! Pulling the streams. A revision is taken once, from the first segment that brings it, so no later file can replace it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use super::{
    ledger::Alarm,
    link::{Arrival, Link, Mirror},
};
use crate::{
    backup::stream::{Stamp, Storage, bundle, index::Index, segment::Name, storage::is_id},
    base::clock,
};

/// Each round lists only the streams that have grown within this time. The others are listed this often.
const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// The source's retention removes no stream that has grown since.
const RECENT: SignedDuration = SignedDuration::from_hours(1);
/// Two streamers may overlap for a while, and a listing during a merge can show a gap.
const LONGEST_STALL: Duration = Duration::from_secs(40);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct StreamPath {
    pub cluster: String,
    pub id: String,
}

type Segments = BTreeMap<Name, Stamp>;

#[derive(Default)]
pub(super) struct Positions {
    streams: BTreeMap<StreamPath, Position>,
    swept: Option<Instant>,
}

#[derive(Default)]
struct Position {
    /// The mirror's last segment.
    held: Option<Name>,
    /// The latest first revision that the source has had, and since when it moves on while `held` does not.
    latest: i64,
    stalled: Option<Instant>,
}

impl StreamPath {
    fn folder(&self) -> String {
        format!("stream/{}/{}", self.cluster, self.id)
    }

    pub fn file(&self, name: &Name) -> String {
        format!("{}/{name}", self.folder())
    }

    /// At least the segments that begin at `revision` or later.
    pub async fn list(&self, storage: &Storage, revision: i64) -> Result<Segments> {
        let after = (revision > 0).then(|| format!("{revision:019}"));
        let listed = storage.list(&self.folder(), after.as_deref()).await?.into_iter();
        Ok(listed.filter_map(|(name, stamp)| Some((name.parse().ok()?, stamp))).collect())
    }

    /// The source chooses these names, and they become paths in the mirror.
    async fn folders(storage: &Storage, parent: &str) -> Result<impl Iterator<Item = String> + use<>> {
        let is_plain = |name: &str| {
            !name.starts_with('.') && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
        };
        let listed = storage.list(parent, None).await?.into_iter();
        Ok(listed.filter(move |(name, stamp)| *stamp == Stamp::Folder && is_plain(name)).map(|(name, _)| name))
    }

    async fn of_clusters(storage: &Storage, clusters: impl Iterator<Item = String>) -> Result<BTreeSet<Self>> {
        let mut all = BTreeSet::new();
        for cluster in clusters {
            let ids = Self::folders(storage, &format!("stream/{cluster}")).await?.filter(|id| is_id(id));
            all.extend(ids.map(|id| Self { cluster: cluster.clone(), id }));
        }
        Ok(all)
    }

    pub async fn all(storage: &Storage) -> Result<BTreeSet<Self>> {
        Self::of_clusters(storage, Self::folders(storage, "stream").await?).await
    }
}

/// The segments that continue `held`. With `may_skip` also those after a gap.
fn to_copy(offered: &Index, held: Option<Name>, may_skip: bool) -> Vec<Name> {
    let (mut next, mut wanted) = (held.map_or(0, |name| name.last + 1), Vec::<Name>::new());
    loop {
        wanted.extend(offered.run_from(next).into_iter().map(|(name, _)| name));
        next = wanted.last().map_or(next, |name| name.last + 1);
        match offered.names().iter().find(|name| name.first > next).filter(|_| may_skip || held.is_none()) {
            Some(resumed) => next = resumed.first,
            None => return wanted,
        }
    }
}

/// What one round has found of one stream.
struct Offer {
    path: StreamPath,
    segments: Segments,
    wanted: Vec<Name>,
}

impl Mirror {
    pub(super) async fn pull_segments(&self, link: &Link, positions: &mut Positions) -> Result<()> {
        let is_sweep = positions.swept.is_none_or(|when| when.elapsed() > SWEEP_EVERY);
        // All is listed before anything is noted, so that the order of the listings cannot look like an order of events.
        let mut offers = Vec::new();
        for path in self.due_streams(link, is_sweep).await? {
            if !positions.streams.contains_key(&path) {
                let held = path.list(&link.target, 0).await?.into_keys().max_by_key(|name| name.last);
                positions.streams.insert(path.clone(), Position { held, ..Position::default() });
            }
            let position = positions.streams.entry(path.clone()).or_default();
            offers.push(self.look(link, path, position).await?);
        }
        if self.note_offers(&offers, clock::now())? {
            self.save(&link.target).await?;
        }
        for offer in offers.iter().rev() {
            self.copy_offer(link, offer, positions.streams.entry(offer.path.clone()).or_default()).await?;
        }
        if is_sweep {
            let listed = Vec::from_iter(offers.iter().map(|offer| offer.path.folder()));
            self.keep_rejected("stream/", |path| listed.iter().any(|folder| path.starts_with(folder)));
            positions.swept = Some(Instant::now());
        }
        Ok(())
    }

    /// The followed streams are among them, also if the source has them no longer.
    async fn due_streams(&self, link: &Link, is_sweep: bool) -> Result<BTreeSet<StreamPath>> {
        let known = self.ledger.borrow().streams.clone();
        let mut due = match is_sweep || known.is_empty() {
            true => StreamPath::all(&link.source).await?,
            false => StreamPath::of_clusters(&link.source, known.keys().cloned()).await?,
        };
        let is_quiet = |path: &StreamPath| {
            let sighting = known.get(&path.cluster).and_then(|streams| streams.0.get(&path.id));
            sighting.is_some_and(|it| clock::now().duration_since(it.grew).unsigned_abs() > SWEEP_EVERY)
        };
        due.retain(|path| is_sweep || !is_quiet(path));
        let followed =
            known.iter().filter_map(|(cluster, streams)| Some((cluster.clone(), streams.followed()?.0.clone())));
        due.extend(followed.map(|(cluster, id)| StreamPath { cluster, id }));
        Ok(due)
    }

    async fn look(&self, link: &Link, path: StreamPath, position: &mut Position) -> Result<Offer> {
        let (held, streams) =
            (position.held, self.ledger.borrow().streams.get(&path.cluster).cloned().unwrap_or_default());
        let sighting = streams.0.get(&path.id).copied().unwrap_or_default();
        let is_live = streams.followed().is_some_and(|(id, _)| *id == path.id)
            && clock::now().duration_since(sighting.grew) < RECENT;
        let (mut offer, mut end) = (Offer { path, segments: Segments::new(), wanted: Vec::new() }, None);
        // The last segment may have been merged into one that begins earlier, even while it was listed.
        for from in [held.map_or(0, |name| name.first), 0, 0] {
            offer.segments = offer.path.list(&link.source, from).await?;
            let usable = offer.segments.iter().filter(|(name, stamp)| !self.is_rejected(&offer.path.file(name), stamp));
            offer.wanted = to_copy(&usable.map(|(name, _)| *name).collect(), held, sighting.is_accepted);
            end = offer.segments.keys().map(|name| name.last).max();
            if !offer.wanted.is_empty() || end == held.map(|name| name.last) || (from == 0 && !is_live) {
                break;
            }
        }
        let StreamPath { cluster, id } = &offer.path;
        let alarm = |problem: String| Err(Alarm::new(clock::now(), problem).into());
        let last = held.map_or(0, |name| name.last);
        if is_live && end.unwrap_or(0) < last && !sighting.is_accepted {
            return alarm(format!(
                "the source has lost the end of stream {id} of {cluster}, which had revision {last}"
            ));
        }
        let latest = offer.segments.keys().next_back().map_or(0, |name| name.first);
        let has_moved = std::mem::replace(&mut position.latest, latest) != latest;
        if !offer.wanted.is_empty() || held.is_none() {
            position.stalled = None;
        } else if (has_moved || end > Some(last))
            && is_live
            && position.stalled.get_or_insert_with(Instant::now).elapsed() > LONGEST_STALL
        {
            return alarm(format!(
                "the source's new segments of stream {id} of {cluster} do not follow revision {last}"
            ));
        }
        Ok(offer)
    }

    /// Returns whether a stream is new.
    fn note_offers(&self, offers: &[Offer], now: Timestamp) -> Result<bool> {
        let (ledger, mut is_any_new) = (&mut *self.ledger.borrow_mut(), false);
        for Offer { path, wanted, .. } in offers {
            if let Some(end) = wanted.last() {
                let streams = ledger.streams.entry(path.cluster.clone()).or_default();
                is_any_new |= !streams.0.contains_key(&path.id);
                streams.note(&path.id, end, now);
            }
        }
        ledger.streams.iter().try_for_each(|(cluster, streams)| streams.require_no_fork(cluster, now))?;
        Ok(is_any_new)
    }

    async fn copy_offer(
        &self,
        link: &Link,
        Offer { path, segments, wanted }: &Offer,
        position: &mut Position,
    ) -> Result<()> {
        for name in wanted {
            let file = (path.file(name), &segments[name]);
            match self.copy(link, (&file.0, file.1), |file| bundle::is_segment_or_bundle(&file.start)).await? {
                Arrival::Stored => position.held = Some(*name),
                // The next round looks for another segment with those revisions.
                Arrival::Vanished | Arrival::Rejected => return Ok(()),
            }
        }
        let ledger = &mut *self.ledger.borrow_mut();
        if let Some(sighting) = ledger.streams.get_mut(&path.cluster).and_then(|streams| streams.0.get_mut(&path.id)) {
            sighting.is_accepted &= wanted.is_empty();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::stream::index::tests::index;

    #[test]
    fn only_segments_that_continue_the_mirror_are_copied() {
        for (case, offered, last, may_skip, expected) in [
            ("at first", vec![(5, 9), (10, 12), (20, 29)], None, false, vec![5, 10, 20]),
            ("the next", vec![(5, 9), (10, 12)], Some(9), false, vec![10]),
            ("a merge of what it has", vec![(1, 9)], Some(9), false, vec![]),
            ("a merge that goes further", vec![(1, 12), (13, 14)], Some(9), false, vec![1, 13]),
            ("after a gap", vec![(10, 12), (999, 999)], Some(9), false, vec![10]),
            ("an accepted gap", vec![(20, 29)], Some(9), true, vec![20]),
        ] {
            let held = last.map(|last| index(&[(last, last)]).names()[0]);
            let firsts = to_copy(&index(&offered), held, may_skip).into_iter().map(|name| name.first);
            assert_eq!(Vec::from_iter(firsts), expected, "{case}");
        }
    }
}
