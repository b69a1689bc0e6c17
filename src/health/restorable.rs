//! The check of "this cluster can be restored": a blank host, given only the repository, would choose this cluster's
//! timeline and reach its revision, within the stream's bound.

use anyhow::Result;
use serde::Serialize;

use crate::{
    backup::{
        Entry, Fault,
        stream::{Damage, Gap, Moment, windows},
        timeline::Timeline,
    },
    base::first_line,
    etcd::{
        Cluster,
        records::{BackupRecord, CLUSTER, ClusterRecord, LAST_BACKUP},
        streams::{Stream, timeline},
    },
    fleet::{Catalog, Session},
};

/// How many of the newest segments each look reads. The streamer reads the others.
pub const SEGMENTS_TO_READ: usize = 64;

/// What a plain `restore` on a blank host would give now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restorable {
    /// `None` if it would refuse.
    pub reached: Option<Reached>,
    /// Why that is not this cluster as it is now.
    pub shortfall: Option<Shortfall>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Reached {
    pub timeline: Option<String>,
    pub backup: String,
    #[serde(flatten)]
    pub moment: Moment,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{problem}")]
pub struct Shortfall {
    pub lack: Lack,
    pub problem: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lack {
    /// restic cannot read every snapshot, so `restore` cannot tell which is the newest.
    Listing,
    /// The repository has a cluster of the same name with other keys.
    OwnCluster,
    /// Another timeline counts, or competes with this one.
    OwnTimeline,
    /// A new backup cures it.
    Backup,
    /// The files of the backup are missing or damaged.
    BackupData,
    /// Segments are missing or damaged, and a new stream cures it.
    Segments,
    /// The segments cannot be listed.
    Unreadable,
    /// The stream is whole, and ends too early.
    RecentWrites,
    /// This host could not look for itself.
    Unknown,
}

impl Lack {
    pub(super) fn shown_by(self, problem: impl ToString) -> Shortfall {
        Shortfall { lack: self, problem: problem.to_string() }
    }
}

/// What the living cluster says of itself. It is read before the repository is listed, so it is never the newer of the two.
pub struct Expected {
    cluster: Cluster,
    uid: Option<String>,
    timeline: Option<Timeline>,
    last_backup: Option<BackupRecord>,
    is_continuous: bool,
    stream: Option<Stream>,
}

impl Expected {
    /// `cluster` has quorum.
    pub async fn read(session: &Session, cluster: &Cluster) -> Result<Self> {
        let (store, name) = (session.etcd()?.store(cluster), timeline(cluster.id));
        let (record, timeline, last_backup, stream) = tokio::try_join!(
            store.get::<ClusterRecord>(CLUSTER),
            store.get(&name),
            store.get(LAST_BACKUP),
            store.get(&name)
        )?;
        let (uid, is_continuous) = (record.map(|it| it.uid), session.settings.has_continuous_backup());
        Ok(Self { cluster: cluster.clone(), uid, timeline, last_backup, is_continuous, stream })
    }
}

impl Restorable {
    /// A blank host would refuse.
    pub(super) fn lacking(shortfall: Shortfall) -> Self {
        Self { reached: None, shortfall: Some(shortfall) }
    }

    /// `catalog` has its streams listed. It follows the cluster's own timeline afterwards.
    pub async fn look(session: &Session, expected: &Expected, catalog: &mut Catalog) -> Result<Self> {
        let own = catalog.follow_living(&expected.cluster, expected.timeline.clone());
        let shortfall = match check_choice(catalog, expected, &own) {
            Ok(()) => Self::of_own_timeline(session, expected, catalog).await?,
            Err(shortfall) => Some(shortfall),
        };
        // A damaged segment does not show in the names.
        let is_refused = shortfall.as_ref().is_some_and(|it| it.lack == Lack::Segments);
        Ok(Self { reached: reached_by_a_blank_host(catalog).filter(|_| !is_refused), shortfall })
    }

    /// What a restore that names the cluster's own timeline would lack.
    pub async fn of_own_timeline(
        session: &Session,
        expected: &Expected,
        catalog: &mut Catalog,
    ) -> Result<Option<Shortfall>> {
        catalog.follow_living(&expected.cluster, expected.timeline.clone());
        let first = shortfall(session, expected, catalog).await?;
        if first.as_ref().is_none_or(|it| it.lack != Lack::Segments) {
            return Ok(first);
        }
        // A listing that runs during a merge can miss both the parts and the whole.
        catalog.list_streams().await?;
        shortfall(session, expected, catalog).await
    }

    /// For a repository in which `restic check` has found errors. They matter only if no base of the last moment is whole.
    pub async fn fetch_bases(&mut self, session: &Session, catalog: &Catalog) -> Result<()> {
        let mut first_error = None;
        for base in catalog.latest().unwrap_or_default() {
            let scratch = session.host().stage_with_room(base.bytes.unwrap_or(0))?;
            match catalog.repository.fetch(&base, scratch.path()).await {
                Err(error) if error.downcast_ref() == Some(&Fault::Damaged) => first_error.get_or_insert((base, error)),
                fetched => return fetched.map(drop),
            };
        }
        if let Some((base, error)) = first_error {
            let problem = format!("backup {} cannot be read: {}", base.short_id(), error.root_cause());
            *self = Self::lacking(Lack::BackupData.shown_by(problem));
        }
        Ok(())
    }
}

fn reached_by_a_blank_host(catalog: &Catalog) -> Option<Reached> {
    let extent = catalog.timelines.only_current().ok().filter(|_| catalog.gap.is_none())??;
    let indexes = &catalog.streams.indexes;
    let best =
        windows::latest(&catalog.entries, indexes, &catalog.timelines, &extent.timeline).ok()?.into_iter().next()?;
    Some(Reached { moment: windows::reach(&best, indexes), timeline: best.timeline, backup: best.id })
}

async fn shortfall(session: &Session, expected: &Expected, catalog: &mut Catalog) -> Result<Option<Shortfall>> {
    match Box::pin(compare(session, expected, catalog)).await {
        Ok(()) => Ok(None),
        Err(error) => error.downcast().map(Some),
    }
}

/// Fails with a [`Shortfall`], or because something could not be read.
async fn compare(session: &Session, expected: &Expected, catalog: &mut Catalog) -> Result<()> {
    if catalog.followed_extent().is_none() {
        let what =
            if catalog.entries.is_empty() { "no backup of this cluster" } else { "only backups of other timelines" };
        return Err(Lack::Backup.shown_by(format!("the repository has {what}")).into());
    }
    if session.has_gone_back(&expected.cluster, catalog.stored_revision()).await? {
        let problem = format!(
            "etcd has gone back to older data: the repository has this cluster up to revision {}, and it is at {}",
            catalog.stored_revision(),
            expected.cluster.revision()
        );
        return Err(Lack::Backup.shown_by(problem).into());
    }
    if !expected.is_continuous {
        return Ok(check_last_backup(&best_base(catalog, expected)?, expected)?);
    }
    let is_base = |entry: &Entry| entry.stream.as_ref().map(|it| &it.id) == expected.stream.as_ref().map(|it| &it.id);
    let Some(stream) = expected.stream.clone().filter(|_| catalog.entries.iter().any(is_base)) else {
        return Err(Lack::Backup.shown_by("the stream has no base in the repository").into());
    };
    // First, since a base that has just been stored can be ahead of its stream.
    let lag = session.stream_lag(&expected.cluster, catalog, stream.is_batched).await?;
    let base = best_base(catalog, expected)?;
    if !stream.is_batched {
        check_segments(catalog, &base, stream).await?;
    }
    lag.map_or(Ok(()), |lag| Err(Lack::RecentWrites.shown_by(lag).into()))
}

/// Whether a blank host would choose this cluster and its timeline.
fn check_choice(catalog: &Catalog, expected: &Expected, own: &Timeline) -> Result<(), Shortfall> {
    if let Some(gap) = &catalog.gap {
        return Err(Lack::Listing.shown_by(gap));
    }
    if expected.uid.as_ref().zip(catalog.timelines.uid.as_ref()).is_some_and(|(own, stored)| own != stored) {
        return Err(Lack::OwnCluster.shown_by("the repository has another cluster of this name, with another CA"));
    }
    catalog.timelines.rivalry(own).map_or(Ok(()), |rivalry| Err(Lack::OwnTimeline.shown_by(rivalry)))
}

fn best_base(catalog: &Catalog, expected: &Expected) -> Result<Entry, Shortfall> {
    let lack = |gap: &Gap| match gap.without_base {
        // This cluster has never had such a revision, so another has written it.
        Some(last) if last > expected.cluster.revision() => Lack::OwnTimeline,
        None if expected.is_continuous => Lack::Segments,
        _ => Lack::Backup,
    };
    let best = catalog.latest().map_err(|gap| lack(&gap).shown_by(gap))?.into_iter().next();
    best.filter(|entry| !entry.legacy).ok_or_else(|| Lack::Backup.shown_by("the newest backup is one of KubeZero's"))
}

/// Without a stream, the promise is the last backup that was taken.
fn check_last_backup(newest: &Entry, expected: &Expected) -> Result<(), Shortfall> {
    let Some(last) = &expected.last_backup else { return Ok(()) };
    let is_there = match last.revision {
        Some(revision) => newest.revision >= Some(revision),
        None => newest.id == last.id || newest.time >= last.time,
    };
    match is_there {
        true => Ok(()),
        false => Err(Lack::Backup.shown_by(format!("the last backup, {:.8}, is not in the repository", last.id))),
    }
}

async fn check_segments(catalog: &Catalog, base: &Entry, stream: Stream) -> Result<()> {
    let is_its_stream = base.stream.as_ref().is_some_and(|it| it.id == stream.id);
    let Some(mut reader) = catalog.streams.reader_of(stream).filter(|_| is_its_stream) else { return Ok(()) };
    match reader.check_newest(Moment::of(base).revision, SEGMENTS_TO_READ).await {
        Err(error) if error.is::<Damage>() => Err(Lack::Segments.shown_by(first_line(&error)).into()),
        checked => checked,
    }
}
