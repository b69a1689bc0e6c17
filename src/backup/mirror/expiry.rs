//! The mirror's own housekeeping: removing what has expired, and bundling small segments.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};

use super::{
    backups::FOLDERS,
    ledger::{Ledger, Task},
    link::{Mirror, Received},
    segments::StreamPath,
};
use crate::backup::stream::{
    Stamp, Storage,
    bundle::{self, Packer},
    index::Index,
    segment::Name,
};

pub const DEFAULT_KEEP: Duration = Duration::from_hours(14 * 24);
/// Where `--as-of` puts files.
pub(super) const ASIDE: &str = "aside/";
/// One survey can miss a data file and still list the index file that names it.
const DATA_MARGIN: SignedDuration = SignedDuration::from_hours(24);
const BUNDLE_BYTES: u64 = 4 << 20;
const FEWEST_PARTS: usize = 4;

impl Ledger {
    /// What the source had dropped before this may go. The time stands still while no backup arrives.
    fn horizon(&self, keep: Duration, now: Timestamp) -> Option<Timestamp> {
        let last_backup =
            self.last_backup.filter(|_| self.alarm.is_none() && !self.troubles.contains_key(&Task::Drill))?;
        last_backup.min(now).checked_sub(keep).ok()
    }

    /// Snapshots first, so that a kill leaves none without its data.
    fn expired_files(&self, horizon: Timestamp) -> Vec<String> {
        let mut expired = Vec::new();
        for folder in FOLDERS.into_iter().rev() {
            let margin = if folder == "data/" { DATA_MARGIN } else { SignedDuration::ZERO };
            let is_due = |gone: Timestamp| horizon.duration_since(gone) > margin;
            let files = self.files.iter().filter(|(path, it)| path.starts_with(folder) && it.gone.is_some_and(is_due));
            expired.extend(files.map(|(path, _)| path.clone()));
        }
        expired
    }
}

/// Runs of consecutive segments, each small enough for one bundle.
fn groups(segments: impl Iterator<Item = (Name, u64)>) -> Vec<Vec<Name>> {
    let (mut groups, mut bytes) = (Vec::<Vec<Name>>::new(), 0);
    for (name, size) in segments {
        bytes += size;
        let fits =
            |group: &&mut Vec<Name>| bytes <= BUNDLE_BYTES && group.last().is_some_and(|it| it.last + 1 == name.first);
        match groups.last_mut().filter(fits) {
            Some(group) => group.push(name),
            None => {
                groups.push(vec![name]);
                bytes = size;
            }
        }
    }
    groups.retain(|group| group.len() >= FEWEST_PARTS);
    groups
}

impl Mirror {
    pub(in crate::backup) async fn tidy(&self, keep: Duration, now: Timestamp) -> Result<()> {
        let target = self.open_target().await?;
        // It fails if a person has set an alarm meanwhile.
        self.save(&target).await?;
        let horizon = self.ledger.borrow().horizon(keep, now);
        if let Some(horizon) = horizon {
            self.expire_files(&target, horizon).await?;
        }
        for path in StreamPath::all(&target).await? {
            if let Some(horizon) = horizon {
                self.expire_segments(&target, &path, horizon).await?;
            }
            self.bundle(&target, &path).await?;
        }
        self.save(&target).await
    }

    async fn expire_files(&self, target: &Storage, horizon: Timestamp) -> Result<()> {
        let expired = self.ledger.borrow().expired_files(horizon);
        for path in expired {
            target.remove(&[path.clone(), format!("{ASIDE}{path}")]).await?;
            self.ledger.borrow_mut().files.remove(&path);
        }
        Ok(())
    }

    /// The last segment stays, since it tells how far the stream was copied.
    async fn expire_segments(&self, target: &Storage, path: &StreamPath, horizon: Timestamp) -> Result<()> {
        let is_due = |stamp: &Stamp| matches!(stamp, Stamp::File { modified, .. } if i128::from(*modified) < horizon.as_nanosecond());
        let mut segments = path.list(target, 0).await?;
        segments.pop_last();
        let expired =
            Vec::from_iter(segments.iter().filter(|(_, stamp)| is_due(stamp)).map(|(name, _)| path.file(name)));
        for paths in expired.chunks(1000) {
            target.remove(paths).await?;
        }
        Ok(())
    }

    /// Without this a busy day would leave 200,000 files.
    async fn bundle(&self, target: &Storage, path: &StreamPath) -> Result<()> {
        let sighting = self.ledger.borrow().streams.get(&path.cluster).and_then(|it| it.0.get(&path.id).copied());
        let Some(bundled) = sighting.map(|it| it.bundled) else { return Ok(()) };
        let segments = path.list(target, bundled).await?;
        let index = Index::from_iter(segments.keys().copied().filter(|name| name.first > bundled));
        let size = |name: &Name| if let Stamp::File { size, .. } = segments[name] { size } else { BUNDLE_BYTES };
        for group in groups(index.names().iter().map(|name| (*name, size(name)))) {
            let mut packer = Packer::new(Received::empty())?;
            for name in &group {
                let file = target.read(&path.file(name)).await?.context("a segment has vanished from the mirror")?;
                bundle::unpack(name, file)?.into_iter().try_for_each(|part| packer.add(part))?;
            }
            let (name, file) = packer.finish()?;
            let hash = file.sha256();
            if !segments.contains_key(&name) {
                file.store(target, &path.file(&name)).await?;
            }
            let stored = Received::from(target, &path.file(&name)).await?;
            ensure!(stored.is_some_and(|it| it.sha256() == hash), "a bundle cannot be read back");
            target.remove(&Vec::from_iter(group.iter().map(|name| path.file(name)))).await?;
            let streams = &mut self.ledger.borrow_mut().streams;
            streams
                .entry(path.cluster.clone())
                .or_default()
                .0
                .entry(path.id.clone())
                .and_modify(|it| it.bundled = name.last);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::{
        catalog::tests::at,
        mirror::{Alarm, ledger::Receipt},
    };

    const DAY: i64 = 24 * 60;

    #[test]
    fn a_file_stays_for_the_whole_time_after_the_source_has_dropped_it_and_while_anything_is_wrong() {
        let mut ledger = Ledger::default();
        for (path, gone) in [("data/1", Some(0)), ("index/1", Some(0)), ("snapshots/1", Some(0)), ("snapshots/2", None)]
        {
            ledger.files.insert(path.into(), Receipt { seen: at(-99 * DAY), gone: gone.map(at) });
        }
        let expired = |ledger: &Ledger, last_backup, now| {
            let mut ledger = ledger.clone();
            ledger.last_backup = Some(at(last_backup));
            ledger.horizon(DEFAULT_KEEP, at(now)).map_or(Vec::new(), |it| ledger.expired_files(it)).join(" ")
        };
        assert_eq!(expired(&ledger, 14 * DAY, 14 * DAY), "");
        assert_eq!(expired(&ledger, 15 * DAY, 15 * DAY), "snapshots/1 index/1");
        assert_eq!(expired(&ledger, 16 * DAY, 16 * DAY), "snapshots/1 index/1 data/1");
        assert_eq!(expired(&ledger, DAY, 999 * DAY), "", "no backups arrive, or the clock has jumped");
        assert_eq!(expired(&ledger, 999 * DAY, DAY), "", "the clock was wrong before");
        let mut failing = ledger.clone();
        failing.troubles.insert(Task::Drill, String::new());
        ledger.alarm = Some(Alarm::new(at(0), String::new()));
        assert_eq!([&failing, &ledger].map(|it| expired(it, 99 * DAY, 99 * DAY)), ["", ""]);
    }
}
