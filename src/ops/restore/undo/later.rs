//! What the repository has of the time after the restored moment, and what it lacks.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::inventory::Values;
use crate::{
    archive::outline::Opener,
    backup::{
        Contents, Entry, SNAPSHOT_FILE,
        stream::{Damage, Moment, windows},
    },
    config::{Version, paths},
    etcd::watch::Revision,
    fleet::Catalog,
    host::Host,
    node::require_room,
    ops::restore::{download::Download, observe::Observed},
};

/// The end of the history that counts today, whichever one is restored.
pub struct End {
    base: Entry,
    moment: Moment,
}

/// The objects at that end.
pub struct Last {
    pub moment: Moment,
    pub values: Values,
    pub kubernetes_version: Option<Version>,
    _dir: Option<TempDir>,
}

/// `None` if the repository has nothing later, and cannot tell whether there was anything. It reads no file.
pub fn end(observed: &Observed, download: &Download, unchecked: &mut Vec<String>) -> Option<End> {
    let catalog = &observed.catalog;
    let (base, gap) = last_base(catalog, unchecked).unwrap_or((download.entry.clone(), None));
    let moment = windows::reach(&base, &catalog.streams.indexes);
    let seen = observed.streamed.as_ref().filter(|it| base.timeline.as_ref() == Some(&it.timeline));
    let cause = [
        observed.streams_error.as_ref().map(|error| format!("{error:#}")),
        gap,
        base.stream.is_none().then(|| format!("no continuous backup goes on from backup {}", base.short_id())),
        catalog.gap.clone(),
        observed.lag.clone(),
        seen.filter(|it| it.revision > moment.revision).map(|_| "the end of the stream is missing".into()),
    ];
    let cause = cause.into_iter().flatten().next();
    unchecked.extend(cause.as_ref().map(|cause| format!("what happened after {moment}: {cause}")));
    let is_restored = base.timeline == download.entry.timeline && moment.revision <= download.reached().revision;
    (cause.is_none() || !is_restored).then_some(End { base, moment })
}

/// With the gap that follows what it leads to, if there is one.
fn last_base(catalog: &Catalog, unchecked: &mut Vec<String>) -> Option<(Entry, Option<String>)> {
    let followed = catalog.followed_extent();
    let current = followed.filter(|it| it.is_current).or(catalog.timelines.only_current().ok().flatten()).or(followed);
    let others = catalog.timelines.current().filter(|it| current.is_none_or(|own| own.timeline.id != it.timeline.id));
    unchecked.extend(others.map(|it| format!("timeline {}, which is another side of a fork", it.timeline.id)));
    let latest = match current {
        Some(it) => windows::latest(&catalog.entries, &catalog.streams.indexes, &catalog.timelines, &it.timeline),
        None => catalog.latest(),
    };
    match latest {
        Ok(backups) => Some((backups.into_iter().next()?, None)),
        Err(gap) => Some((*gap.backup, Some(gap.problem))),
    }
}

impl End {
    /// Within the span of the last base, the restored snapshot serves as the start, and no backup is downloaded.
    pub async fn read(
        self,
        host: &Host,
        catalog: &Catalog,
        download: &Download,
        unchecked: &mut Vec<String>,
    ) -> Result<Last> {
        let (Self { base, moment }, restored) = (self, download.reached());
        let is_near = base.id == download.entry.id
            || (base.stream.is_some()
                && base.stream == download.entry.stream
                && base.revision <= Some(restored.revision));
        let (dir, contents, snapshot, start) = if is_near {
            (None, download.contents.clone(), download.snapshot(), restored)
        } else {
            require_room(host, paths::STATE, base.bytes.unwrap_or(0))?;
            let dir = tempfile::tempdir_in(download.staging.path())?;
            let (contents, snapshot) =
                (catalog.repository.fetch(&base, dir.path()).await?, dir.path().join(SNAPSHOT_FILE));
            (Some(dir), contents, snapshot, Moment::of(&base))
        };
        let mut values = Values { snapshot, changes: BTreeMap::new(), opener: Opener::new(host, &contents.files)? };
        let moment = read_whole_part(catalog, &contents, (start, moment), &mut values, unchecked).await?;
        Ok(Last { moment, values, kubernetes_version: base.kubernetes_version, _dir: dir })
    }
}

/// Lays the stream over `values`, up to `end` or to the first damage. Returns the moment that it has reached.
async fn read_whole_part(
    catalog: &Catalog,
    base: &Contents,
    (start, end): (Moment, Moment),
    values: &mut Values,
    unchecked: &mut Vec<String>,
) -> Result<Moment> {
    let mut last = end.revision;
    while last > start.revision {
        let (mut reader, mut reached) = (catalog.streams.reader(base).context("the backup names no stream")?, None);
        let visit = |revision: Revision| {
            reached.get_or_insert(Moment::labelled(revision.number, revision.time));
            for change in revision.changes.into_iter().rev() {
                if !values.changes.contains_key(&change.key) && values.id(&change.key).is_some() {
                    values.changes.insert(change.key.clone(), change);
                }
            }
            Ok(true)
        };
        let Err(error) = reader.read_backwards(start.revision + 1..=last, visit).await else {
            return Ok(reached.unwrap_or(end));
        };
        let damage = error.downcast::<Damage>()?;
        unchecked.push(format!("what happened after revision {}: {damage}", damage.last_good));
        values.changes.clear();
        last = damage.last_good.min(last - 1);
    }
    Ok(start)
}
