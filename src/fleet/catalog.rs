//! Finding the repository, and this cluster's backups in it.

use anyhow::Result;
use jiff::Timestamp;

use super::Session;
use crate::{
    backup::{
        Choice, Entry, Fault, Left, Listing, Repository, catalog,
        stream::{Gap, Moment, Streams, times, windows},
        timeline::{Extent, Timeline, Timelines},
    },
    base::{Refusal, Usage, events, refuse},
    config::Config,
    etcd::streams::Stream,
    node::Agent,
};

pub struct Catalog {
    pub repository: Repository,
    /// One cluster's, newest first.
    pub entries: Vec<Entry>,
    /// Why `entries` may lack some.
    pub gap: Option<String>,
    /// The IDs of the snapshots that cause `gap`.
    causes_of_gap: Vec<String>,
    /// The backups of a mirror that are not among `entries`, since they may be false. They can still be named.
    doubted: Vec<Entry>,
    /// If the cluster has moved away from this repository.
    pub left: Option<Left>,
    /// Empty until they are listed.
    pub streams: Streams,
    pub timelines: Timelines,
    /// The timeline by which backups count as superseded. Until one is followed, all that are not replaced count.
    followed: Option<Timeline>,
}

pub fn no_repository() -> Usage {
    Usage("no backup repository is named; set backup.repository in the config, or RESTIC_REPOSITORY".into())
}

pub async fn repository(agent: &Agent, config: Option<&Config>) -> Result<Repository> {
    Ok(Repository::open(&agent.host, config.and_then(Config::backup).as_ref()).await?.ok_or_else(no_repository)?)
}

impl Catalog {
    /// The cluster is the one named, the config's, or the only one in the repository.
    pub async fn open(agent: &Agent, config: Option<&Config>, cluster: Option<&str>) -> Result<Self> {
        let configured = config.map(Config::cluster_name);
        if let Some((named, configured)) = cluster.zip(configured).filter(|(named, configured)| named != configured) {
            return Err(
                Usage(format!("--cluster says `{named}` and the config `{configured}`; drop one of them")).into()
            );
        }
        let repository = repository(agent, config).await?;
        let listing = repository.list().await?;
        let clusters = catalog::clusters(&listing.entries);
        let name = match (cluster.or(configured), clusters.as_slice()) {
            (Some(name), _) => name,
            (None, []) => "",
            (None, [only]) => only,
            (None, several) => {
                return Err(
                    Usage(format!("the repository has {}; name one with --cluster", several.join(" and "))).into()
                );
            }
        };
        Ok(Self::new(repository, &listing, name))
    }

    pub async fn of_cluster(repository: Repository, name: &str) -> Result<Self> {
        let listing = repository.list().await?;
        Ok(Self::new(repository, &listing, name))
    }

    pub fn new(repository: Repository, listing: &Listing, cluster: &str) -> Self {
        let entries = catalog::of_cluster(&listing.entries, cluster);
        let (marker, left) = listing.left_by.get(cluster).cloned().unzip();
        let causes_of_gap = listing.unreadable.iter().cloned().chain(marker).collect();
        // The newest backups are in the other repository then.
        let gap = left.as_ref().map(|_| Fault::Left.to_string()).or(listing.gap());
        let (streams, timelines) = Default::default();
        let mut catalog = Self {
            repository,
            entries,
            gap,
            causes_of_gap,
            doubted: Vec::new(),
            left,
            streams,
            timelines,
            followed: None,
        };
        catalog.judge();
        catalog
    }

    fn judge(&mut self) {
        self.timelines = Timelines::of(&self.entries, &self.streams.indexes);
        self.timelines.left.extend(self.left.clone());
        let kept = match &self.followed {
            Some(followed) => vec![followed],
            None => self.timelines.current().map(|extent| &extent.timeline).collect(),
        };
        self.timelines.mark_superseded(&mut self.entries, &kept);
    }

    pub fn require_writable(&self) -> Result<()> {
        anyhow::ensure!(self.left.is_none(), Fault::Left);
        anyhow::ensure!(self.streams.mirror.is_none(), Fault::Mirror);
        Ok(())
    }

    /// Only the segments tell how far each timeline has come.
    pub async fn list_streams(&mut self) -> Result<()> {
        let streams = Streams::list(&self.repository, &self.entries).await?;
        self.set_streams(streams);
        Ok(())
    }

    pub fn set_streams(&mut self, streams: Streams) {
        let is_first = self.streams.mirror.is_none();
        self.streams = streams;
        if let Some(alarm) = self.streams.mirror.as_ref().and_then(|it| it.alarm.as_ref()).filter(|_| is_first) {
            events::warn(format!(
                "{alarm}. If its files do not open, or you know when that began, see `agent backup mirror --as-of`"
            ));
        }
        self.leave_out_doubted();
        self.judge();
    }

    /// In a mirror the order of arrival counts for more than what a backup says of itself.
    fn leave_out_doubted(&mut self) {
        let Streams { mirror: Some(ledger), indexes, .. } = &mut self.streams else { return };
        let Some(yardstick) = ledger.yardstick(&self.entries, indexes) else { return };
        for entry in self.entries.extract_if(.., |it| yardstick.doubts(it)) {
            events::warn(format!(
                "backup {} may be false, by the order in which it reached the mirror; it is used only with --snapshot",
                entry.short_id()
            ));
            self.doubted.push(entry);
        }
        let has_base = |id: &String| self.entries.iter().any(|it| it.stream.as_ref().is_some_and(|of| of.id == *id));
        indexes.retain(|id, _| has_base(id) || !yardstick.doubts_stream(id));
        if self.causes_of_gap.iter().all(|id| yardstick.has_outlasted(id)) {
            (self.gap, self.left) = (None, None);
        }
    }

    /// A backup that has just been stored.
    pub fn add(&mut self, entry: Entry) {
        self.entries.insert(0, entry);
        self.judge();
    }

    pub fn follow(&mut self, timeline: Timeline) {
        self.followed = Some(timeline);
        self.judge();
    }

    /// As a blank host does: the timeline that is named, or else the only one that counts. It refuses at a fork.
    pub fn follow_one(&mut self, named: Option<&str>) -> Result<(), Refusal> {
        let extent = match named {
            Some(text) => Some(self.timelines.named(text)?),
            None => self.timelines.only_current()?,
        };
        if let Some(timeline) = extent.map(|extent| extent.timeline.clone()) {
            self.follow(timeline);
        }
        Ok(())
    }

    pub fn followed(&self) -> Option<&Timeline> {
        self.followed.as_ref()
    }

    /// `None` also if the repository has no backup of the followed timeline.
    pub fn followed_extent(&self) -> Option<&Extent> {
        self.timelines.get(&self.followed.as_ref()?.id)
    }

    /// The backups that lead to the end of the followed timeline, best first.
    pub fn latest(&self) -> Result<Vec<Entry>, Gap> {
        let newest = catalog::choose(&self.entries, &Choice::Newest).unwrap_or_default().into_iter().next();
        match self.followed_extent().filter(|_| newest.as_ref().is_some_and(|it| !it.legacy)) {
            Some(extent) => windows::latest(&self.entries, &self.streams.indexes, &self.timelines, &extent.timeline),
            None => Ok(Vec::from_iter(newest)),
        }
    }

    /// Of any timeline. A new timeline begins above it.
    pub fn highest_revision(&self) -> i64 {
        let backups = self.entries.iter().filter_map(|entry| entry.revision);
        backups.chain(self.timelines.ends().into_values()).max().unwrap_or(0)
    }

    /// A base's stream with its key, from any of its bases that is whole.
    pub async fn stream_of(&self, base: &Entry) -> Result<Option<Stream>> {
        let mut result = Ok(None);
        for entry in self.entries.iter().filter(|entry| entry.stream == base.stream) {
            result = self.repository.fetch_manifest(entry).await.map(|manifest| manifest?.stream);
            if !result.as_ref().is_err_and(|error| error.downcast_ref() == Some(&Fault::Damaged)) {
                break;
            }
        }
        result
    }

    /// The last revision of that backup's timeline that is part of the followed history.
    pub fn share_of(&self, entry: &Entry) -> i64 {
        let followed = self.followed.as_ref().zip(entry.timeline.as_ref());
        followed.and_then(|(followed, id)| followed.share_of(id)).unwrap_or(i64::MAX)
    }

    /// Whether a window from that base ends at a gap, or at a restore before that time, and not because all was quiet.
    fn had_gone_on(&self, base: &Entry, end: Moment, time: Timestamp) -> bool {
        let extent = base.timeline.as_ref().and_then(|id| self.timelines.get(id));
        let is_later = |it: Moment| it.revision > end.revision && it.time <= time;
        let is_given_up = |id: &str| self.base_of(id).is_some_and(|it| it.superseded);
        let streams = self.streams.indexes.iter().filter(|(id, _)| !is_given_up(id));
        let segments = streams.flat_map(|(_, index)| index.names()).map(Moment::at_start);
        let backups = self.entries.iter().filter(|it| !it.superseded).map(Moment::of);
        extent.is_some_and(|it| end.revision < it.last.revision.min(self.share_of(base)))
            || segments.chain(backups).any(is_later)
    }

    /// The newest backup that names that stream.
    pub(super) fn base_of(&self, stream: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.stream.as_ref().is_some_and(|it| it.id == stream))
    }

    /// The moment of the followed history that has that time. `None` if no stream covers it. `stream_of` gives a base's
    /// stream with its key, and `flag` is the option that takes a revision.
    pub async fn moment_at(
        &self,
        time: Timestamp,
        flag: &str,
        stream_of: impl AsyncFn(&Entry) -> Result<Option<Stream>>,
    ) -> Result<Option<Moment>> {
        let mut crossings = Vec::new();
        let is_own = |base: &Entry| !base.superseded && base.uid() == self.timelines.uid.as_deref();
        for window in windows::windows(&self.entries, &self.streams.indexes).iter().filter(|it| is_own(&it.base)) {
            let end = Moment { revision: window.to.revision.min(self.share_of(&window.base)), ..window.to };
            if times::to_read(&self.streams.indexes[&window.stream], window.from, end.revision, time).is_empty() {
                continue;
            }
            if let Some(mut reader) = stream_of(&window.base).await?.and_then(|it| self.streams.reader_of(it)) {
                let found = reader.crossings(window.from, end, time).await?;
                let may_be_quiet = !self.had_gone_on(&window.base, end, time);
                crossings.extend(found.into_iter().filter(|it| may_be_quiet || !matches!(it, times::Crossing::End(_))));
            }
        }
        let Some(moment) = times::only_moment(&crossings, time, flag)? else { return Ok(None) };
        let passed = |base: &Entry| {
            let index = windows::index_of(base, &self.streams.indexes)?;
            times::passed_before(index, moment.revision.min(self.share_of(base)), time)
        };
        if let Some(earlier) = self.entries.iter().filter(|it| is_own(it)).find_map(passed) {
            refuse!(
                "{time:.3} occurs more than once in the stream, as a clock was set back: it was passed before {earlier}, \
                 where it cannot be restored. For its later occurrence, pass {flag} {}",
                moment.revision
            );
        }
        Ok(Some(moment))
    }

    /// From an incomplete list only a named backup can be chosen: the one that is meant may be missing from it.
    pub fn choose(&self, choice: &Choice) -> Result<Vec<Entry>> {
        let chosen = match choice {
            Choice::Id(_) => catalog::choose(&[&self.entries[..], &self.doubted].concat(), choice),
            _ => catalog::choose(&self.entries, choice),
        };
        match (&self.gap, choice) {
            (None, _) => chosen,
            (Some(gap), Choice::Id(_)) => {
                events::warn(gap);
                chosen
            }
            (Some(gap), _) => {
                let readable = chosen.ok().and_then(|entries| Some(entries.first()?.short_id().to_owned()));
                let remedy = readable.map(|id| format!(". To use the newest readable one, pass --snapshot {id}"));
                refuse!("{gap}{}", remedy.unwrap_or_default())
            }
        }
    }

    /// Best first, for a caller that any of them will do for.
    pub fn readable(&self) -> Result<Vec<Entry>> {
        if self.entries.is_empty() {
            return self.choose(&Choice::Newest);
        }
        self.gap.iter().for_each(events::warn);
        catalog::choose(&self.entries, &Choice::Newest)
    }
}

/// What is known of this cluster's backups. A failure to look is never taken for "there are none".
#[derive(Clone, Debug, PartialEq)]
pub enum BackupState {
    NotConfigured,
    NoRepository,
    Empty,
    /// With the newest one's ID.
    Backups(String),
    Unknown(String),
}

impl BackupState {
    /// For a host that waits for the first backup, and asks often: each run of restic costs half a second of CPU time.
    pub async fn read_while_waiting(session: &Session) -> BackupState {
        match Repository::open(session.host(), session.settings.backup.as_ref()).await {
            Ok(Some(repository)) if repository.is_folder_without_backups() => BackupState::Empty,
            _ => Self::read(session).await,
        }
    }

    pub async fn read(session: &Session) -> BackupState {
        let look = async {
            let Some(repository) = Repository::open(session.host(), session.settings.backup.as_ref()).await? else {
                return anyhow::Ok(BackupState::NotConfigured);
            };
            if repository.is_missing_folder() {
                return Ok(BackupState::NoRepository);
            }
            let listing = repository.list().await?;
            Ok(match catalog::of_cluster(&listing.entries, &session.settings.cluster_name).into_iter().next() {
                Some(newest) => BackupState::Backups(newest.id),
                None => listing.gap().map_or(BackupState::Empty, BackupState::Unknown),
            })
        };
        look.await.unwrap_or_else(|error| match error.downcast_ref() {
            Some(Fault::NoRepository) => BackupState::NoRepository,
            _ => BackupState::Unknown(format!("{error:#}")),
        })
    }
}
