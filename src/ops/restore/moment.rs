//! Which moment is restored: a backup as it is, or a backup with the stream replayed on it.

use std::path::Path;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::{Request, decide::Resume, observe::Observed, source};
use crate::{
    backup::{
        Choice, Contents, Entry, Fault, Reason, SNAPSHOT_FILE,
        stream::{Damage, Gap, Goal, Moment, windows},
    },
    base::{Refusal, clock, events, refuse},
    fleet::Catalog,
    host::Staging,
    node::{Replay, Restoring},
};

pub struct Chosen {
    /// Best first. With a replay, each of them leads to the same data.
    pub backups: Vec<Entry>,
    pub replay: Replay,
    /// The time that was asked for, if one was.
    time: Option<Timestamp>,
    /// What an interrupted restore was to keep, if this run goes on with it.
    pub keep: Option<Vec<String>>,
}

impl Chosen {
    fn new(backups: Vec<Entry>, replay: Replay) -> Self {
        let has_stream = backups.first().is_some_and(|best| best.stream.is_some());
        Self { backups, replay: if has_stream { replay } else { Replay::Nothing }, time: None, keep: None }
    }
}

pub async fn choose(observed: &Observed, request: &Request, resume: &Resume) -> Result<Chosen> {
    let chosen = as_asked(observed, request, resume).await?;
    if let Some(named) = request.timeline.as_ref().filter(|_| chosen.backups.iter().all(|it| it.superseded)) {
        refuse!("that backup or revision is not in the history of timeline {named}; drop one of the two options");
    }
    Ok(chosen)
}

async fn as_asked(observed: &Observed, request: &Request, resume: &Resume) -> Result<Chosen> {
    let catalog = &observed.catalog;
    let Some(goal) = request.goal else {
        if !matches!(request.choice, Choice::Id(_)) {
            require_one_timeline(catalog)?;
        }
        return Ok(Chosen::new(catalog.choose(&request.choice)?, Replay::Nothing));
    };
    if let Some(interrupted) = interrupted_choice(observed, resume).filter(|_| goal == Goal::Latest) {
        return Ok(Chosen { keep: resume.interrupted().map(|it| it.keep.clone()), ..interrupted? });
    }
    require_streams(observed)?;
    // It refuses a list that is empty or incomplete.
    catalog.choose(&Choice::Newest)?;
    match goal {
        Goal::Latest => Ok(Chosen::new(latest(observed)?, Replay::ToEnd)),
        Goal::Revision(number) => at_revision(catalog, number),
        Goal::Time(time) => Box::pin(at_time(catalog, time)).await,
    }
}

fn require_one_timeline(catalog: &Catalog) -> Result<(), Refusal> {
    match catalog.followed() {
        Some(_) => Ok(()),
        None => Ok(catalog.timelines.only_current().map(drop)?),
    }
}

fn require_streams(observed: &Observed) -> Result<()> {
    let Some(error) = &observed.streams_error else { return Ok(()) };
    let newest = observed.catalog.readable().ok().and_then(|all| Some(all.first()?.short_id().to_owned()));
    bail!(
        "to restore the newest backup without the stream, pass --snapshot {}: {error:#}",
        newest.unwrap_or("ID".into())
    )
}

fn latest(observed: &Observed) -> Result<Vec<Entry>, Refusal> {
    let catalog = &observed.catalog;
    require_one_timeline(catalog)?;
    let backups = catalog.latest()?;
    let Some((best, streamed)) = backups.first().zip(observed.streamed.as_ref()) else { return Ok(backups) };
    let reached = windows::reach(best, &catalog.streams.indexes);
    if best.timeline.as_ref() == Some(&streamed.timeline) && reached.revision < streamed.revision {
        let problem = format!(
            "the end of the stream is missing from the repository: it ends at revision {}, and this host has seen it \
             stored up to {}",
            reached.revision, streamed.revision
        );
        return Err(Gap { problem, reached, backup: best.clone().into(), without_base: None }.into());
    }
    Ok(backups)
}

fn at_revision(catalog: &Catalog, number: i64) -> Result<Chosen> {
    Ok(Chosen::new(
        windows::leading_to(&catalog.entries, &catalog.streams.indexes, number)?,
        Replay::ToRevision(number),
    ))
}

async fn at_time(catalog: &Catalog, time: Timestamp) -> Result<Chosen> {
    require_one_timeline(catalog)?;
    let stream_of = async |base: &Entry| catalog.stream_of(base).await;
    match catalog.moment_at(time, "--revision", stream_of).await.map_err(with_remedy)? {
        Some(moment) => Ok(Chosen { time: Some(time), ..at_revision(catalog, moment.revision)? }),
        None => refuse!(windows::outside_time(&catalog.entries, &catalog.streams.indexes, time)),
    }
}

/// What a plain `restore` goes on with after an interrupted one. `None` if it simply takes the latest moment.
fn interrupted_choice(observed: &Observed, resume: &Resume) -> Option<Result<Chosen>> {
    let (catalog, interrupted) = (&observed.catalog, resume.interrupted()?);
    let backup = catalog.entries.iter().find(|entry| entry.id == interrupted.backup)?;
    let same = || Chosen::new(vec![backup.clone()], interrupted.replay);
    match (resume, interrupted.replay) {
        (Resume::Finish(_), _) => Some(Ok(same())),
        (_, Replay::ToEnd) => None,
        (_, Replay::Nothing) => Some(refuse_if_newer(observed, backup, interrupted).map(|()| same())),
        (_, Replay::ToRevision(number)) => {
            Some(refuse_if_newer(observed, backup, interrupted).and_then(|()| at_revision(catalog, number)))
        }
    }
}

/// Going on with an interrupted restore unasked would be wrong if the cluster has run since.
fn refuse_if_newer(observed: &Observed, own: &Entry, interrupted: &Restoring) -> Result<()> {
    require_streams(observed)?;
    let catalog = &observed.catalog;
    let wanted = if let Replay::ToRevision(number) = interrupted.replay { Some(number) } else { own.revision };
    let has_data = |it: &&Entry| !it.superseded && (it.reason != Some(Reason::AfterRestore) || it.stream.is_some());
    let ends =
        catalog.entries.iter().filter(has_data).map(|it| (it, windows::reach(it, &catalog.streams.indexes).revision));
    let Some((entry, end)) =
        ends.max_by_key(|(_, end)| *end).filter(|(it, end)| it.revision.is_some() && Some(*end) > wanted)
    else {
        return Ok(());
    };
    let replay = if entry.revision == Some(end) { Replay::Nothing } else { Replay::ToRevision(end) };
    let newer = Restoring { backup: entry.id.clone(), replay, reached: None, keeps_keys: false, keep: Vec::new() };
    refuse!(
        "a restore of {} was interrupted here, and {} is newer. Say which one you mean: `agent restore --replace {}`",
        interrupted.describe(),
        newer.describe(),
        newer.arguments()
    )
}

impl Chosen {
    /// A damaged base gives way to an earlier one, since the stream leads from there to the same data.
    pub async fn fetch(&self, catalog: &Catalog, staging: &Staging) -> Result<(&Entry, Contents)> {
        let (last, better) = match self.backups.split_last() {
            Some(split) if self.replay != Replay::Nothing => split,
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

    /// Says which moment will be reached. `None` for a backup as it is. `placed` is the revision of data that an
    /// interrupted run has put in place.
    pub async fn announce(
        &self,
        catalog: &Catalog,
        base: &Entry,
        contents: &Contents,
        placed: Option<i64>,
    ) -> Result<Option<Moment>> {
        let Some(mut reader) = catalog.streams.reader(contents) else { return Ok(None) };
        let found = match placed.map_or(self.replay, Replay::ToRevision) {
            Replay::Nothing => return Ok(None),
            Replay::ToEnd => reader.last_moment(Moment::of(base)).await,
            Replay::ToRevision(number) => reader.moment(Moment::of(base), number).await,
        };
        let moment = found.map_err(with_remedy)?;
        events::note(format!("the cluster goes back to {moment}, which is {} ago", clock::age(moment.time)));
        if let Some(time) = self.time
            && let Some(stored) = reader.late_revision(moment.revision + 1).await.ok().flatten()
        {
            events::warn(format!(
                "the stream paused then. The next revisions were stored at {stored:.3}, and some may be from before \
                 {time:.3}; --revision reaches each of them"
            ));
        }
        Ok(Some(moment))
    }
}

pub async fn replay(catalog: &Catalog, contents: &Contents, staging: &Path, moment: Moment) -> Result<()> {
    let mut reader = catalog.streams.reader(contents).context("the backup names no stream")?;
    reader.replay(&staging.join(SNAPSHOT_FILE), moment.revision).await.map_err(with_remedy)
}

fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    match error.downcast::<Damage>() {
        Ok(damage) => Refusal::new(format!("{damage}; to go that far, pass --revision {}", damage.last_good)).into(),
        Err(other) => other,
    }
}
