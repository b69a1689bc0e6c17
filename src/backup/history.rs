//! Taking one cluster's history from an old repository to a new one: its backups, their pins, and its streams.
//!
//! Timelines come along in the backups. The old repository is only read, and a second run copies only what is missing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::{
    Entry, Repository, catalog,
    stream::{Storage, segment::Name},
    timeline::Timeline,
};
use crate::base::{events, first_line};

/// What the living cluster knows of its own past. A thief may have added anything else to the old repository.
pub struct Witness {
    pub uid: Option<String>,
    pub timeline: Timeline,
    /// Just before the cluster's newest backup in the new repository.
    pub revision: i64,
    pub time: Timestamp,
}

impl Witness {
    /// The highest revision that the backup's timeline has reached. `None` if the cluster has never heard of it.
    fn end_of(&self, entry: &Entry) -> Option<i64> {
        if entry.uid() != self.uid.as_deref() {
            // A former cluster of this name, or KubeZero's. Only its time ranks it.
            return (entry.time < self.time).then_some(self.revision);
        }
        let id = entry.timeline.as_ref()?;
        if *id == self.timeline.id { Some(self.revision) } else { self.timeline.replaces.get(id).copied() }
    }

    /// Whether the backup can be of this cluster's past, and so cannot outrank its present.
    fn vouches_for(&self, entry: &Entry) -> bool {
        let is_modest = |record: &Timeline| {
            !record.has_replaced(&self.timeline.id, self.revision) && record.left.is_subset(&self.timeline.left)
        };
        self.end_of(entry).is_some_and(|end| entry.revision <= Some(end))
            && entry.timeline_record.as_ref().is_none_or(is_modest)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Copied {
    pub backups: usize,
    pub segments: usize,
}

pub struct History<'a> {
    pub old: &'a Repository,
    pub new: &'a Repository,
    pub cluster: &'a str,
    /// Only where the old repository is stolen.
    pub witness: Option<Witness>,
}

impl History<'_> {
    /// It copies all that can be read, and then fails if something could not.
    pub async fn copy(&self) -> Result<Copied> {
        let listing = self.old.list().await.context("cannot list the old repository")?;
        let wanted = self.vouched(catalog::of_cluster(&listing.entries, self.cluster));
        // Bases go first: a stream that has none looks like a gap to a restore, and to retention like waste.
        let (backups, failure) = self.copy_backups(&wanted).await?;
        let copies = self.copies().await?;
        let (arrived, lost): (Vec<_>, Vec<_>) = wanted.iter().partition(|it| copies.contains_key(it.first_id()));
        for entry in arrived.iter().filter(|it| !it.pins.is_empty()) {
            let copy = &copies[entry.first_id()];
            if copy.pins.is_empty() {
                self.new.pin(copy, self.new.host.stage()?.path()).await?;
            }
        }
        let segments = self.copy_streams(&arrived).await?;
        if !lost.is_empty() {
            let ids = Vec::from_iter(lost.iter().map(|it| it.short_id())).join(", ");
            bail!(
                "everything else was copied, but not the backups {ids}: {}",
                failure.as_deref().unwrap_or("they have expired")
            );
        }
        listing.gap().map_or(Ok(Copied { backups, segments }), |gap| bail!("everything else was copied, but {gap}"))
    }

    fn vouched(&self, mut entries: Vec<Entry>) -> Vec<Entry> {
        let Some(witness) = &self.witness else { return entries };
        for entry in entries.extract_if(.., |it| !witness.vouches_for(it)) {
            events::warn(format!(
                "backup {} is not of this cluster's past, so it stays behind; the thief may have written it",
                entry.short_id()
            ));
        }
        entries
    }

    /// The new repository's backups, by the ID that each had first.
    async fn copies(&self) -> Result<BTreeMap<String, Entry>> {
        let entries = catalog::of_cluster(&self.new.list().await?.entries, self.cluster);
        Ok(entries.into_iter().map(|entry| (entry.first_id().to_owned(), entry)).collect())
    }

    /// Returns how many were missing, and why one could not be copied.
    async fn copy_backups(&self, wanted: &[Entry]) -> Result<(usize, Option<String>)> {
        let copies = self.copies().await?;
        let missing = Vec::from_iter(wanted.iter().filter(|it| !copies.contains_key(it.first_id())));
        let mut failure = None;
        if self.new.copy_backups(self.old, &missing).await.is_err() {
            // One damaged backup ends a whole run of restic.
            for entry in &missing {
                let Err(error) = self.new.copy_backups(self.old, &[entry]).await else { continue };
                tokio::try_join!(self.old.check(), self.new.check())?;
                failure = Some(first_line(&error));
            }
        }
        Ok((missing.len(), failure))
    }

    /// Segments stay under the keys of their streams, which are in their bases.
    async fn copy_streams(&self, backups: &[&Entry]) -> Result<usize> {
        let mut count = 0;
        for stream in BTreeSet::from_iter(backups.iter().filter_map(|it| it.stream.as_ref())) {
            let bases = backups.iter().filter(|it| it.stream.as_ref() == Some(stream));
            let end = self.witness.as_ref().and_then(|witness| bases.filter_map(|it| witness.end_of(it)).max());
            let from = Storage::open(self.old, self.cluster, stream.is_batched).await?;
            let to = Storage::open(self.new, self.cluster, stream.is_batched || self.new.needs_batches()).await?;
            count += copy_stream(&from, &to, &stream.id, end.unwrap_or(i64::MAX)).await?;
        }
        Ok(count)
    }
}

async fn missing_segments(from: &Storage, to: &Storage, stream: &str, end: i64) -> Result<Vec<Name>> {
    let (there, here) = (from.index(stream).await?, to.index(stream).await?);
    let is_missing = |name: &Name| name.last <= end && here.names().binary_search(name).is_err();
    Ok(there.names().iter().copied().filter(is_missing).collect())
}

async fn copy_stream(from: &Storage, to: &Storage, stream: &str, end: i64) -> Result<usize> {
    let copy = async |name: Name| match from.get(stream, &name).await? {
        Some(file) => to.put(stream, &name, file).await,
        None => Ok(()),
    };
    let mut count = 0;
    // The last streamer may store the rest of its buffer meanwhile.
    for _ in 0..3 {
        let missing = missing_segments(from, to, stream, end).await?;
        if missing.is_empty() {
            return Ok(count);
        }
        count += missing.len();
        let copying = stream::iter(missing).map(copy).buffered(from.parallelism().min(to.parallelism()));
        copying.try_collect::<()>().await?;
    }
    ensure!(
        missing_segments(from, to, stream, end).await?.is_empty(),
        "stream {stream} still grows in the old repository; update the agent on every host, and run this again"
    );
    Ok(count)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::{
        Left,
        catalog::tests::{after, at, entry, legacy},
    };

    #[test]
    fn only_backups_that_cannot_outrank_the_cluster_leave_a_stolen_repository() {
        let mut timeline = Timeline::new("own");
        timeline.follow(&Timeline::new("parent"), 100);
        let witness = Witness { uid: Some("ca".into()), timeline, revision: 9000, time: at(50) };
        let left = [Left { location: "/new".into(), fingerprint: None }].into();
        let retiring = Some(Timeline { left, ..Timeline::new("own") });
        let namesake = |minute| Entry { ca_pin: Some("other".into()), ..entry("", minute, "x", 1) };
        for (case, entry, expected) in [
            ("its own", entry("", 10, "own", 8000), true),
            ("with a fast clock", entry("", 99, "own", 8000), true),
            ("from before a restore", entry("", 10, "parent", 100), true),
            ("KubeZero's", legacy("", 10), true),
            ("a former cluster", namesake(10), true),
            ("a later cluster", namesake(60), false),
            ("a later revision", entry("", 10, "own", 9001), false),
            ("a parent that lives on", entry("", 10, "parent", 101), false),
            ("an unknown timeline", entry("", 10, "other", 5), false),
            ("a successor", after("own", 99_999, entry("", 10, "parent", 50)), false),
            ("it closes the new repository", Entry { timeline_record: retiring, ..entry("", 10, "own", 1) }, false),
        ] {
            assert_eq!(witness.vouches_for(&entry), expected, "{case}");
        }
    }
}
