//! Watches the repository itself for what would make the stream useless. Two listings tell whether anything has changed
//! that the streamer did not change; only then is restic run.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use tokio::time::Instant;

use super::access::Term;
use crate::{
    backup::stream::{Access, Damage, Reader, Stamp, Storage, Writer, index::Index, segment::Name},
    base::first_line,
    fleet::Catalog,
    health::{Expected, Lack, Restorable, SEGMENTS_TO_READ, Shortfall},
};

const LIST_EVERY: Duration = Duration::from_secs(10);
/// Where each request costs money. `status` looks for itself, so only the repair waits this long.
const PAID_LIST_EVERY: Duration = Duration::from_secs(120);
/// Each listing of batches is a run of restic.
const BATCHES_EVERY: Duration = Duration::from_mins(10);
const LOOK_EVERY: Duration = Duration::from_hours(4);
/// In one round. After a takeover, the rest follows in the next rounds.
const MOST_READS: usize = 400;

#[derive(Default)]
pub struct Audit {
    storage: Option<Storage>,
    listed: Option<Instant>,
    /// The revision of the last base at that time.
    base: i64,
    snapshots: Option<BTreeSet<String>>,
    /// Those that have been read and were authentic.
    segments: BTreeMap<Name, Stamp>,
    /// When the whole check last found nothing that the streamer can repair.
    passed: Option<Instant>,
}

fn is_older(when: Option<Instant>, age: Duration) -> bool {
    when.is_none_or(|when| when.elapsed() >= age)
}

impl Audit {
    /// What a new base or a new stream would cure. `base` is the revision of the last base.
    pub async fn run(&mut self, writer: &Writer<Term>, base: i64) -> Result<Option<Shortfall>> {
        let every = match writer.access.repository.charges_for_requests() {
            _ if writer.stream.is_batched => BATCHES_EVERY,
            true => PAID_LIST_EVERY,
            false => LIST_EVERY,
        };
        if self.passed.is_some() && self.base == base && !is_older(self.listed, every) {
            return Ok(None);
        }
        if writer.stream.is_batched {
            self.passed = None;
        } else if let Some(damage) = self.list(writer, base).await? {
            return Ok(Some(damage));
        }
        (self.listed, self.base) = (Some(Instant::now()), base);
        if !is_older(self.passed, LOOK_EVERY) {
            return Ok(None);
        }
        let looked = Box::pin(look(writer)).await;
        let (of_all, of_own) =
            looked.inspect_err(|error| drop(writer.access.shortfall.replace(Some(first_line(error)))))?;
        // The streamer reports its own lag, and that changes faster than this.
        writer.access.shortfall.replace(of_all.filter(|it| it.lack != Lack::RecentWrites).map(|it| it.problem));
        let curable = of_own.filter(|it| matches!(it.lack, Lack::Backup | Lack::Segments));
        self.passed = curable.is_none().then(Instant::now);
        Ok(curable)
    }

    /// Clears `passed` if the whole check is due. Returns the damage of a segment that is not authentic.
    async fn list(&mut self, writer: &Writer<Term>, base: i64) -> Result<Option<Shortfall>> {
        let storage = match self.storage.take() {
            Some(storage) => storage,
            None => writer.access.storage(writer.stream.is_batched).await?,
        };
        let stored = writer.stored_revision.get();
        let (snapshots, segments) = tokio::try_join!(storage.snapshot_files(), storage.stamps(&writer.stream.id))?;
        let index = Index::from_iter(segments.keys().copied());
        let reached = index.reach(base).map_or(base, |name| name.last);
        if snapshots != self.snapshots || Some(reached) < stored {
            self.passed = None;
        }
        let reader = Reader { storage: &storage, stream: writer.stream.clone(), index };
        self.segments.retain(|name, _| segments.contains_key(name));
        for (name, stamp) in self.to_read(segments, base, writer.access.repository.charges_for_requests()) {
            match reader.segment(&name).await {
                Err(error) if error.is::<Damage>() => {
                    return Ok(Some(Shortfall { lack: Lack::Segments, problem: first_line(&error) }));
                }
                read => drop(read?),
            }
            self.segments.insert(name, stamp);
        }
        (self.snapshots, self.storage) = (snapshots, Some(storage));
        Ok(None)
    }

    /// The segments after the base that have not been read as they are now, the newest first.
    fn to_read(&self, listed: BTreeMap<Name, Stamp>, base: i64, is_paid: bool) -> Vec<(Name, Stamp)> {
        let is_due = |(name, stamp): &(Name, Stamp)| name.last >= base && self.segments.get(name) != Some(stamp);
        let due = listed.into_iter().rev().enumerate().filter(|(_, segment)| is_due(segment));
        // `status` reads these. An idle cluster has merged them by the time that they are older, which saves the requests.
        let left_to_status = if is_paid { SEGMENTS_TO_READ * 3 / 4 } else { 0 };
        due.filter(|(age, _)| *age >= left_to_status).map(|(_, segment)| segment).take(MOST_READS).collect()
    }
}

/// The shortfall for a blank host, and that of the cluster's own timeline, which must stay whole also during a fork.
async fn look(writer: &Writer<Term>) -> Result<(Option<Shortfall>, Option<Shortfall>)> {
    let member = writer.access.member();
    let session = &member.session;
    let expected = Expected::read(session, &session.quorate_cluster().await?).await?;
    let mut catalog = Catalog::of_cluster(member.repository().await?, &session.settings.cluster_name).await?;
    catalog.list_streams().await?;
    let of_all = Restorable::look(session, &expected, &mut catalog).await?.shortfall;
    let of_own = match of_all.as_ref().map(|it| it.lack) {
        Some(Lack::OwnTimeline | Lack::Listing) => {
            Restorable::of_own_timeline(session, &expected, &mut catalog).await?
        }
        _ => of_all.clone(),
    };
    Ok((of_all, of_own))
}
