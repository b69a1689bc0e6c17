//! Which moment is restored: a backup as it is, or a backup with the stream replayed on it.

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::{Request, decide::Resume, source};
use crate::{
    backup::{
        Choice, Contents, Entry, Fault, Reason, SNAPSHOT_FILE,
        stream::{Damage, Goal, Moment, Streams, windows},
    },
    base::{Refusal, clock, events, refuse},
    fleet::Catalog,
    host::Staging,
    node::{Replay, Restoring},
};

pub struct Chosen {
    /// Best first. With a goal, each of them leads to it.
    pub backups: Vec<Entry>,
    /// `None` for the backup as it is.
    pub goal: Option<Goal>,
    streams: Streams,
}

/// Going on with an interrupted restore unasked would be wrong if the cluster has run since and the repository has newer
/// data.
pub async fn choose(catalog: &Catalog, request: &Request, resume: &Resume) -> Result<Chosen> {
    let (interrupted, only_finishes) = (resume.interrupted(), matches!(resume, Resume::Finish(_)));
    let as_it_is =
        |choice: &Choice| Ok(Chosen { backups: catalog.choose(choice)?, goal: None, streams: Streams::default() });
    let Some(mut goal) = request.goal else { return as_it_is(&request.choice) };
    let own = interrupted.and_then(|it| Some((catalog.entries.iter().find(|entry| entry.id == it.backup)?, it)));
    let own = own.filter(|(_, it)| goal == Goal::Latest && (only_finishes || it.replay != Replay::ToEnd));
    if let Some((entry, interrupted)) = own.filter(|_| only_finishes) {
        return Ok(Chosen { goal: interrupted.goal(), ..as_it_is(&Choice::Id(entry.id.clone()))? });
    }
    let streams = Streams::list(&catalog.repository, &catalog.entries).await.with_context(|| {
        let newest = catalog.readable().ok().and_then(|all| Some(all.first()?.short_id().to_owned()));
        format!("to restore the newest backup without the stream, pass --snapshot {}", newest.unwrap_or("ID".into()))
    })?;
    if let Some((entry, interrupted)) = own {
        refuse_if_newer(catalog, &streams, entry, interrupted)?;
        let Some(earlier) = interrupted.goal() else { return as_it_is(&Choice::Id(entry.id.clone())) };
        goal = earlier;
    }
    let backups = windows::bases(&catalog.entries, &catalog.choose(&Choice::Newest)?[0], &streams.indexes, goal)?;
    if goal == Goal::Latest {
        warn_of_streams_without_base(catalog, &streams, windows::reach(&backups[0], &streams.indexes).time);
    }
    Ok(Chosen { goal: backups[0].stream.as_ref().map(|_| goal), backups, streams })
}

fn refuse_if_newer(catalog: &Catalog, streams: &Streams, own: &Entry, interrupted: &Restoring) -> Result<()> {
    let wanted = if let Replay::ToRevision(number) = interrupted.replay { Some(number) } else { own.revision };
    let others = catalog.entries.iter().filter(|it| it.reason != Some(Reason::AfterRestore) || it.stream.is_some());
    let ends = others.map(|entry| (entry, windows::reach(entry, &streams.indexes).revision));
    let Some((entry, end)) =
        ends.max_by_key(|(_, end)| *end).filter(|(it, end)| it.revision.is_some() && Some(*end) > wanted)
    else {
        return Ok(());
    };
    let replay = if entry.revision == Some(end) { Replay::Nothing } else { Replay::ToRevision(end) };
    let newer = Restoring { backup: entry.id.clone(), replay, keeps_keys: false };
    refuse!(
        "a restore of {} was interrupted here, and {} is newer. Say which one you mean: `agent restore --replace {}`",
        interrupted.describe(),
        newer.describe(),
        newer.arguments()
    )
}

/// Its key was only in etcd.
fn warn_of_streams_without_base(catalog: &Catalog, streams: &Streams, reached: Timestamp) {
    let has_base = |id: &String| catalog.entries.iter().any(|it| it.stream.as_ref().is_some_and(|of| of.id == *id));
    let ends = streams.indexes.iter().filter(|(id, _)| !has_base(id)).filter_map(|(_, index)| index.newest());
    if let Some(end) =
        ends.filter_map(|name| Timestamp::from_millisecond(name.to).ok()).max().filter(|end| *end > reached)
    {
        events::warn(format!(
            "the stream has a gap after {reached:.3}. The cluster ran until at least {end:.3}, but no backup was taken \
             after the gap, so those writes cannot be restored"
        ));
    }
}

impl Chosen {
    pub fn highest_revision(&self, catalog: &Catalog) -> i64 {
        let streamed = self.streams.indexes.values().filter_map(|index| Some(index.newest()?.last));
        catalog.entries.iter().filter_map(|entry| entry.revision).chain(streamed).max().unwrap_or(0)
    }

    /// A damaged base gives way to an earlier one, since the stream leads from there to the same data.
    pub async fn fetch(&self, catalog: &Catalog, staging: &Staging) -> Result<(&Entry, Contents)> {
        let (last, better) = match self.backups.split_last() {
            Some(split) if self.goal.is_some() => split,
            _ => (&self.backups[0], &[][..]),
        };
        for entry in better {
            match catalog.repository.fetch(entry, staging.path()).await {
                Err(error) if error.downcast_ref() == Some(&Fault::Damaged) => {
                    events::warn(format!("an earlier backup is used, with the same result: {error:#}"))
                }
                fetched => return Ok((entry, fetched?)),
            }
        }
        Ok((last, source::fetch(catalog, last, staging).await?))
    }

    /// Says which moment will be reached. `None` for a backup as it is, and for data that is in place already.
    pub async fn announce(&self, base: &Entry, contents: &Contents) -> Result<Option<Moment>> {
        let Some((goal, mut reader)) = self.goal.zip(self.streams.reader(contents)) else { return Ok(None) };
        if reader.index.names().is_empty() {
            events::warn("the repository has no segment of this backup's stream, so only the backup is restored");
        }
        let moment = reader.find(Moment::of(base), goal).await.map_err(with_remedy)?;
        events::note(format!("the cluster goes back to {moment}, which is {} ago", clock::age(moment.time)));
        if let Goal::Time(time) = goal
            && let Some(stored) = reader.late_revision(moment.revision + 1).await.ok().flatten()
        {
            events::warn(format!(
                "the stream paused then. The next revisions were stored at {stored:.3}, and some may be from before \
                 {time:.3}; --revision reaches each of them"
            ));
        }
        Ok(Some(moment))
    }

    pub async fn replay(&self, contents: &Contents, staging: &Path, moment: Moment) -> Result<()> {
        let mut reader = self.streams.reader(contents).context("the backup names no stream")?;
        reader.replay(&staging.join(SNAPSHOT_FILE), moment.revision).await.map_err(with_remedy)
    }
}

fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    match error.downcast::<Damage>() {
        Ok(damage) => Refusal::new(format!("{damage}; to go that far, pass --revision {}", damage.last_good)).into(),
        Err(other) => other,
    }
}
