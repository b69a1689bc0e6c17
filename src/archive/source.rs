//! The repository, opened for reading objects.

use std::{cell::RefCell, collections::BTreeMap, fs, ops::RangeInclusive, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::{
    Place, State,
    encoding::Encoding,
    excerpt::Excerpt,
    member::Member,
    spans::{Span, spans},
    state::Keys,
};
use crate::{
    backup::{
        Choice, Contents, Entry, SNAPSHOT_FILE, catalog,
        stream::{Goal, Moment, Reader, windows},
        timeline::Timeline,
    },
    base::{Refusal, refuse, within},
    cluster::Api,
    config::paths,
    etcd::{
        Cluster,
        streams::{Stream, timeline},
        watch::Revision,
    },
    fleet::{Catalog, Diagnosis, Session},
    host::{FileSet, Staging},
    kubeadm::static_pod::{API_SERVER, ETCD},
    node::{Agent, Wanted, running},
};

/// A cluster that is down must cost little time.
const GLANCE: Duration = Duration::from_millis(700);
const MEMBER: Duration = Duration::from_secs(10);

/// A stream's ID, and the hash of the keys that the cluster had in that part of it.
type Part = (String, Option<String>);

pub struct Archive {
    /// This host, whether or not it has a cluster.
    pub session: Session,
    /// Its own API server, if that answers.
    pub(super) api: Option<Api>,
    catalog: Catalog,
    /// Newest first, and never none.
    pub spans: Vec<Span>,
    pub(super) staging: Staging,
    keys: RefCell<BTreeMap<Part, (Stream, Encoding)>>,
    /// The backup whose snapshot is in `staging`.
    fetched: RefCell<Option<String>>,
    /// What is known of backups besides their snapshots, by their IDs.
    contents: RefCell<BTreeMap<String, Contents>>,
    /// If the cluster runs, and writes the newest stream.
    member: Option<Member>,
}

/// Which cluster and which of its timelines to read, where the repository has several.
#[derive(Clone, Debug, Default)]
pub struct Which {
    pub cluster: Option<String>,
    pub timeline: Option<String>,
}

/// The cluster that runs on this host.
struct Living {
    cluster: Cluster,
    timeline: Option<Timeline>,
    stream: Option<Stream>,
}

impl Living {
    /// It tells which timeline to read and whether the stream is behind, so a member that runs is waited for.
    async fn find(session: &Session) -> Option<Self> {
        let runs_here = session.has_credentials() && !session.is_own_member_down().await;
        within(if runs_here { MEMBER } else { GLANCE }, Self::look(session)).await.ok()
    }

    async fn look(session: &Session) -> Result<Self> {
        let cluster = session.quorate_cluster().await?;
        let (store, name) = (session.etcd()?.store(&cluster), timeline(cluster.id));
        let (timeline, stream) = tokio::try_join!(store.get(&name), store.get(&name))?;
        Ok(Self { cluster, timeline, stream })
    }

    fn member(&self, session: &Session, newest: &Span) -> Option<Member> {
        let own = session.own_member(&self.cluster).filter(|member| member.is_serving());
        let url = &own.or(self.cluster.serving().next())?.status.as_ref()?.url;
        let member =
            Member::new(session.etcd().ok()?.past_at(url), self.stream.as_ref()?.id.clone(), newest.end.revision);
        member.continues(&newest.base).then_some(member)
    }

    /// Reads its own timeline, whatever else the repository has. Returns why the stream ends too early, if it does.
    async fn follow(&self, session: &Session, catalog: &mut Catalog) -> Result<Option<String>> {
        catalog.follow_living(&self.cluster, self.timeline.clone());
        match self.stream.as_ref().filter(|_| session.settings.has_continuous_backup()) {
            Some(stream) => session.stream_lag(&self.cluster, catalog, stream.is_batched).await,
            None => Ok(None),
        }
    }
}

/// For a cluster that is down or slow: the timeline of this host's data, unless that has been replaced.
fn timeline_of_data(session: &Session, catalog: &Catalog) -> Option<String> {
    let id = timeline(session.local().ok()?.owner()?.cluster);
    catalog.timelines.get(&id).is_some_and(|extent| extent.is_current).then_some(id)
}

impl Archive {
    pub async fn open(agent: &Agent, which: &Which) -> Result<Self> {
        let (session, wanted) = (Diagnosis::find(agent)?.session, Wanted::if_any(agent)?);
        let api = async {
            let api = session.api().await?;
            api.ready().await.map(|()| api)
        };
        let (catalog, living, api) = tokio::join!(
            Box::pin(Catalog::open(agent, wanted.as_deref(), which.cluster.as_deref())),
            Box::pin(Living::find(&session)),
            Box::pin(within(GLANCE, api))
        );
        let (mut catalog, living) = (catalog?, living.filter(|_| which.timeline.is_none()));
        catalog.list_streams().await?;
        let lag = match &living {
            Some(living) => Box::pin(living.follow(&session, &mut catalog)).await?,
            None => {
                let named = which.timeline.clone().or_else(|| timeline_of_data(&session, &catalog));
                catalog.follow_one(named.as_deref()).map(|()| None)?
            }
        };
        let backups = catalog.readable()?;
        let mut spans = spans(&backups, &catalog.streams.indexes, |entry| catalog.share_of(entry));
        spans[0].gap = catalog.latest().err().map(|gap| gap.problem).or(lag).or(spans[0].gap.take());
        let (own, member) =
            (Encoding::of_host(&agent.host)?, living.as_ref().and_then(|it| it.member(&session, &spans[0])));
        let known = living.and_then(|it| it.stream).map(|it| ((it.id.clone(), backups[0].keys.clone()), (it, own)));
        Ok(Self {
            spans,
            staging: agent.host.stage_with_room(backups[0].bytes.unwrap_or(0) * 3)?,
            keys: BTreeMap::from_iter(known).into(),
            fetched: RefCell::default(),
            contents: RefCell::default(),
            member,
            api: api.ok(),
            session,
            catalog,
        })
    }

    /// With the encoding of its values. `None` for a plain backup.
    async fn reader(&self, base: &Entry) -> Result<Option<(Reader<'_>, Encoding)>> {
        let Some(id) = &base.stream.as_ref().map(|stream| (stream.id.clone(), base.keys.clone())) else {
            return Ok(None);
        };
        if !self.keys.borrow().contains_key(id) {
            self.learn(&self.contents_of(base).await?)?;
        }
        let known = self.keys.borrow().get(id).cloned();
        Ok(known.and_then(|(stream, encoding)| Some((self.catalog.streams.reader_of(stream)?, encoding))))
    }

    async fn contents_of(&self, base: &Entry) -> Result<Contents> {
        if let Some(known) = self.contents.borrow().get(&base.id) {
            return Ok(known.clone());
        }
        let contents = self.catalog.repository.fetch_files(base, self.staging.path()).await?;
        self.contents.borrow_mut().insert(base.id.clone(), contents.clone());
        Ok(contents)
    }

    /// This host's manifests, if they and its keys serve as well as that base's. That spares a run of restic.
    fn contents_on_host(&self, base: &Entry) -> Result<Option<Contents>> {
        let host = self.session.host();
        let is_current = self.member_for(base).is_some() && base.keys == self.spans[0].base.keys;
        if !is_current || running::version(host)? != base.kubernetes_version {
            return Ok(None);
        }
        let mut files = FileSet::new();
        for path in [API_SERVER, ETCD].map(paths::manifest) {
            let Some(file) = host.read(&path)? else { return Ok(None) };
            files.insert(path.into(), file);
        }
        Ok(Some(Contents { manifest: None, files }))
    }

    /// The etcd that runs, if that base is part of its history.
    pub(super) fn member_for(&self, base: &Entry) -> Option<&Member> {
        self.member.as_ref().filter(|member| member.continues(base))
    }

    pub(super) fn has_fetched(&self, base: &Entry) -> bool {
        self.fetched.borrow().as_ref() == Some(&base.id)
    }

    fn learn(&self, base: &Contents) -> Result<Encoding> {
        let encoding = Encoding::new(self.session.host(), &base.files)?;
        let part = base.manifest.as_ref().and_then(|manifest| Some((manifest.stream.clone()?, manifest.keys.clone())));
        self.keys.borrow_mut().extend(part.map(|(it, keys)| ((it.id.clone(), keys), (it, encoding.clone()))));
        Ok(encoding)
    }

    /// Gives `visit` these revisions of a base's stream, the newest first, for as long as it returns true.
    pub async fn read_backwards(
        &self,
        base: &Entry,
        revisions: RangeInclusive<i64>,
        mut visit: impl FnMut(&Encoding, Revision) -> bool,
    ) -> Result<()> {
        if revisions.is_empty() {
            return Ok(());
        }
        let Some((mut reader, encoding)) = self.reader(base).await? else { return Ok(()) };
        reader.read_backwards(revisions, |revision| Ok(visit(&encoding, revision))).await
    }

    /// The first segment of that span with a time of `since` or later, as its first and its last revision.
    pub fn first_segment_since(&self, span: &Span, since: Timestamp) -> Option<RangeInclusive<i64>> {
        let run = windows::index_of(&span.base, &self.catalog.streams.indexes)?.run_from(span.start().revision + 1);
        let mut own = run.into_iter().take_while(|(_, part)| *part.start() <= span.end.revision);
        own.find(|(name, _)| name.from.max(name.to) >= since.as_millisecond()).map(|(_, part)| part)
    }

    /// If no stream covers a time, the latest backup before it is used. A time in a gap of the stream is refused.
    pub async fn place(&self, goal: Goal) -> Result<Place> {
        match goal {
            Goal::Latest => Ok(self.spans[0].at_end()?),
            Goal::Revision(number) => self.at_revision(number).await,
            Goal::Time(time) => {
                let stream_of = async |base: &Entry| Ok(self.reader(base).await?.map(|(reader, _)| reader.stream));
                match Box::pin(self.catalog.moment_at(time, "the revision", stream_of)).await? {
                    Some(moment) => Ok(self.span_of(moment.revision)?.at(moment)),
                    None => self.before(time),
                }
            }
        }
    }

    pub(super) fn span_of(&self, revision: i64) -> Result<&Span, Refusal> {
        self.spans.iter().find(|span| span.holds(revision)).ok_or_else(|| self.nothing_there())
    }

    pub(super) fn span_at(&self, place: &Place) -> Result<&Span, Refusal> {
        Ok(&self.spans[self.index_of_span(place, place.moment.revision)?])
    }

    /// The span of that place comes first, since KubeZero's backups all have the revision 0.
    pub(super) fn index_of_span(&self, near: &Place, revision: i64) -> Result<usize, Refusal> {
        let own = self.spans.iter().position(|span| span.base.id == near.base.id && span.holds(revision));
        own.or_else(|| self.spans.iter().position(|span| span.holds(revision))).ok_or_else(|| self.nothing_there())
    }

    fn nothing_there(&self) -> Refusal {
        let oldest = self.spans[self.spans.len() - 1].start();
        Refusal::new(format!(
            "no backup or stream covers that moment; the earliest is {oldest}. `agent backup list` shows what it has"
        ))
    }

    async fn at_revision(&self, number: i64) -> Result<Place> {
        let span = self.span_of(number)?;
        let reader = if number < span.end.revision { self.reader(&span.base).await? } else { None };
        Ok(span.at(match reader {
            Some((mut reader, _)) => reader.moment(span.start(), number).await?,
            None => span.end,
        }))
    }

    fn before(&self, time: Timestamp) -> Result<Place> {
        let bases = Vec::from_iter(self.spans.iter().map(|span| span.base.clone()));
        if bases.iter().all(|base| base.time > time) {
            refuse!(self.nothing_there());
        }
        let limit = time.checked_add(jiff::SignedDuration::from_nanos(1))?;
        let base = catalog::choose(&bases, &Choice::Before(limit))?.swap_remove(0);
        let span = self.spans.iter().find(|span| span.base == base).context("there is no backup")?;
        Ok(if span.end.time <= time { span.at_end()? } else { span.at(span.start()) })
    }

    /// With all the keys. It costs a whole backup.
    pub async fn state(&self, place: &Place) -> Result<State> {
        let (Place { base, moment }, staging) = (place, self.staging.path());
        if !self.has_fetched(base) {
            self.fetched.take();
            let contents = self.catalog.repository.fetch(base, staging).await?;
            self.contents.borrow_mut().insert(base.id.clone(), contents);
            self.fetched.replace(Some(base.id.clone()));
        }
        let mut state = self.state_with(place, self.contents_of(base).await?)?;
        // A replay replaces the link and leaves the base as it is.
        let snapshot = state.dir.path().join(SNAPSHOT_FILE);
        fs::hard_link(staging.join(SNAPSHOT_FILE), &snapshot).context("cannot stage the snapshot")?;
        if *moment != Moment::of(base) {
            let (mut reader, _) = self.reader(base).await?.context("the backup names no stream")?;
            reader.replay(&snapshot, moment.revision).await?;
        }
        state.keys.snapshot = Some(snapshot);
        Ok(state)
    }

    /// One that objects can be added to. A plain backup is fetched whole, since there is no other way into it.
    pub(super) async fn empty_state(&self, place: &Place) -> Result<State> {
        match self.contents_on_host(&place.base)? {
            Some(contents) => self.state_with(place, contents),
            None if place.base.stream.is_none() => self.state(place).await,
            None => self.state_with(place, self.contents_of(&place.base).await?),
        }
    }

    fn state_with(&self, place: &Place, contents: Contents) -> Result<State> {
        let (encoding, dir) = (self.learn(&contents)?, tempfile::tempdir_in(self.staging.path())?);
        let keys = Keys { snapshot: None, excerpt: Excerpt::create(dir.path())? };
        Ok(State { place: place.clone(), encoding, contents, keys, dir })
    }
}
