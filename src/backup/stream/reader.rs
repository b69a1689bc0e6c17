//! Reads a stream's revisions, and replays them on a base.

use std::{ops::RangeInclusive, path::Path};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use jiff::Timestamp;

use super::{
    Moment, Storage,
    bundle::{self, BadPart},
    index::Index,
    segment::{Chain, Name, Segment},
    times::{self, Crossing, Search},
};
use crate::{
    base::{Meter, Unit, task},
    etcd::{
        snapshot::{self, keys, rewrite::Rewrite},
        streams::Stream,
        watch::Revision,
    },
};

/// The streamer merges small segments, so one that was just listed can be gone.
const LISTINGS: usize = 4;

/// A stream that cannot be read past some revision.
#[derive(Debug, thiserror::Error)]
#[error("{problem}. The stream cannot be replayed past revision {last_good}")]
pub struct Damage {
    problem: String,
    pub last_good: i64,
}

pub struct Reader<'a> {
    pub storage: &'a Storage,
    pub stream: Stream,
    pub index: Index,
}

impl Reader<'_> {
    /// `None` if the file is gone.
    pub async fn segment(&self, name: &Name) -> Result<Option<Segment>> {
        let Some(file) = self.storage.get(&self.stream.id, name).await? else { return Ok(None) };
        Ok(Some(self.open(name, name.first..=name.last, file)?))
    }

    /// Gives `visit` each of these revisions, the newest first, for as long as it returns true.
    pub async fn read_backwards(
        &mut self,
        revisions: RangeInclusive<i64>,
        mut visit: impl FnMut(Revision) -> Result<bool>,
    ) -> Result<()> {
        let ((first, mut next), mut expected) = (revisions.into_inner(), None::<Chain>);
        for _ in 0..LISTINGS {
            if next < first {
                return Ok(());
            }
            let mut run = self.index.run_from(first);
            let last_good = run.last().map_or(first - 1, |(name, _)| name.last);
            if last_good < next {
                let resumes = self.index.names().iter().map(|name| name.first).find(|first| *first > last_good);
                let end = resumes.map_or(next, |first| first - 1);
                let problem = format!("the segments with revisions {} to {end} are missing", last_good + 1);
                return Err(Damage { problem, last_good }.into());
            }
            run.retain(|(_, part)| *part.start() <= next);
            let reader = &*self;
            let fetch = async |(name, part): (Name, RangeInclusive<i64>)| {
                anyhow::Ok((name, *part.start(), reader.storage.get(&reader.stream.id, &name).await?))
            };
            let mut files = stream::iter(run.into_iter().rev()).map(fetch).buffered(self.storage.parallelism());
            while let Some((name, start, Some(file))) = files.next().await.transpose()? {
                let segment = reader.open(&name, start..=next, file)?;
                let chain_before = segment.chain_before(start);
                let part = segment.revisions.into_iter().rev().filter(move |it| (start..=next).contains(&it.number));
                for revision in part {
                    if expected.take().is_some_and(|chain| revision.chain != chain) {
                        let path = reader.storage.path(&reader.stream.id, &name);
                        let problem = format!("the segment after {path} is of another history of this cluster");
                        return Err(Damage { problem, last_good: next }.into());
                    }
                    if !visit(revision)? {
                        return Ok(());
                    }
                }
                (next, expected) = (start - 1, Some(chain_before));
            }
            drop(files);
            if next >= first {
                self.index = self.storage.index(&self.stream.id).await?;
            }
        }
        ensure!(next < first, "the segment with revision {next} is listed and cannot be found");
        Ok(())
    }

    fn open(&self, name: &Name, wanted: RangeInclusive<i64>, file: Vec<u8>) -> Result<Segment, Damage> {
        bundle::open(&self.stream, name, file, *wanted.end()).map_err(|error| {
            let problem = format!("the segment {} is not usable: {error}", self.storage.path(&self.stream.id, name));
            let first_bad = error.downcast_ref::<BadPart>().map_or(0, |part| part.first).max(*wanted.start());
            Damage { problem, last_good: first_bad - 1 }
        })
    }

    /// That revision with its time. `base` is a moment that the stream leads there from.
    pub async fn moment(&mut self, base: Moment, number: i64) -> Result<Moment> {
        let mut found = base;
        let visit = |revision: Revision| {
            found = Moment::labelled(revision.number, revision.time);
            Ok(false)
        };
        self.read_backwards(base.revision + 1..=number, visit).await?;
        Ok(found)
    }

    /// The last moment that a replay on that base reaches.
    pub async fn last_moment(&mut self, base: Moment) -> Result<Moment> {
        self.moment(base, self.index.reach(base.revision).map_or(base.revision, |name| name.last)).await
    }

    /// Where the times of the revisions from `start` to `end` pass that time.
    pub async fn crossings(&mut self, start: Moment, end: Moment, time: Timestamp) -> Result<Vec<Crossing>> {
        let mut search = Search::new(time, end);
        for revisions in times::to_read(&self.index, start, end.revision, time).into_iter().rev() {
            let visit = |revision: Revision| {
                search.see(Moment::labelled(revision.number, revision.time));
                Ok(true)
            };
            self.read_backwards(revisions, visit).await?;
        }
        Ok(search.finish(start))
    }

    /// Reads that many of the newest segments after a revision, and fails if one is damaged.
    pub async fn check_newest(&mut self, after: i64, count: usize) -> Result<()> {
        let run = self.index.run_from(after + 1);
        let newest = &run[run.len().saturating_sub(count)..];
        let Some(((_, first), (_, last))) = newest.first().zip(newest.last()) else { return Ok(()) };
        self.read_backwards(*first.start()..=*last.end(), |_| Ok(true)).await
    }

    /// If it was stored late, so that its true time is unknown.
    pub async fn late_revision(&mut self, number: i64) -> Result<Option<Timestamp>> {
        let mut time = None;
        if self.index.reach(number - 1).is_some() {
            let visit = |revision: Revision| {
                time = Timestamp::from_millisecond(revision.time).ok().filter(|_| revision.is_late);
                Ok(false)
            };
            self.read_backwards(number..=number, visit).await?;
        }
        Ok(time)
    }

    /// Replaces a base's snapshot by that of a later revision.
    pub async fn replay(&mut self, snapshot: &Path, revision: i64) -> Result<()> {
        let (base, result) = (snapshot::revision(snapshot)?, snapshot.with_extension("replayed"));
        if revision == base {
            return Ok(());
        }
        self.check_base(snapshot, base).await?;
        let writing = "cannot write the replayed snapshot";
        let mut rewrite = Rewrite::start(snapshot, revision, &result).context(writing)?;
        let mut meter = Meter::new("replaying the stream", Unit::Items("revisions"));
        let add = |it: Revision| {
            meter.set(revision.abs_diff(it.number), revision.abs_diff(base));
            rewrite.add(it.number, &it.changes, &it.leases).context(writing).map(|()| true)
        };
        self.read_backwards(base + 1..=revision, add).await?;
        task::blocking(move || rewrite.finish()).await?.context(writing)?;
        Ok(std::fs::rename(result, snapshot)?)
    }

    /// Data that was put back by hand can have the same cluster ID and revisions as the stream, and other content.
    async fn check_base(&mut self, snapshot: &Path, base: i64) -> Result<()> {
        let mut last = None;
        keys::changes(snapshot, |_, change| Ok(last.replace(change).is_some()))?;
        let Some(last) = last.filter(|last| last.mod_revision == base && self.index.reach(base - 1).is_some()) else {
            return Ok(());
        };
        let compare = |revision: Revision| {
            let problem = "the backup is of another history of this cluster than its stream".into();
            ensure!(revision.changes.last() == Some(&last), Damage { problem, last_good: base });
            Ok(false)
        };
        self.read_backwards(base..=base, compare).await
    }
}
