//! The repository, opened for reading objects.

use std::{cell::RefCell, collections::BTreeMap, fs, ops::RangeInclusive, time::Duration};

use anyhow::{Context, Result};

use super::{
    Place, State,
    encoding::Encoding,
    spans::{Span, spans},
};
use crate::{
    backup::{
        Contents, Entry, SNAPSHOT_FILE,
        stream::{Goal, Moment, Reader, Streams},
    },
    base::{refuse, within},
    cluster::Api,
    etcd::{
        streams::{Stream, timeline},
        watch::Revision,
    },
    fleet::{Catalog, Diagnosis, Session},
    host::{FileSet, Staging},
    node::{Agent, Wanted},
};

/// The cluster only saves time here, so one that is down must cost little.
const GLANCE: Duration = Duration::from_millis(700);

/// A stream's ID, and the hash of the keys that the cluster had in that part of it.
type Part = (String, Option<String>);

pub struct Archive {
    /// This host, whether or not it has a cluster.
    pub session: Session,
    /// Its own API server, if that answers.
    pub(super) api: Option<Api>,
    catalog: Catalog,
    streams: Streams,
    /// Newest first, and never none.
    pub spans: Vec<Span>,
    pub(super) staging: Staging,
    keys: RefCell<BTreeMap<Part, (Stream, Encoding)>>,
    /// The backup whose snapshot is in `staging`.
    fetched: RefCell<Option<(String, Contents)>>,
}

impl Archive {
    pub async fn open(agent: &Agent, cluster: Option<&str>) -> Result<Self> {
        let (session, wanted) = (Diagnosis::find(agent)?.session, Wanted::if_any(agent)?);
        let stream = async {
            let cluster = session.quorate_cluster().await?;
            session.etcd()?.store(&cluster).get::<Stream>(&timeline(cluster.id)).await
        };
        let api = async {
            let api = session.api().await?;
            api.ready().await.map(|()| api)
        };
        let (catalog, stream, api) = tokio::join!(
            Box::pin(Catalog::open(agent, wanted.as_deref(), cluster)),
            Box::pin(within(GLANCE, stream)),
            Box::pin(within(GLANCE, api))
        );
        let catalog = catalog?;
        let backups = catalog.readable()?;
        let streams = Streams::list(&catalog.repository, &catalog.entries).await?;
        let own = Encoding::new(&agent.host, &FileSet::new())?;
        Ok(Self {
            spans: spans(&backups, &streams.indexes),
            staging: agent.host.stage_with_room(backups[0].bytes.unwrap_or(0) * 3)?,
            keys: BTreeMap::from_iter(
                stream.ok().flatten().map(|it| ((it.id.clone(), backups[0].keys.clone()), (it, own))),
            )
            .into(),
            fetched: RefCell::default(),
            api: api.ok(),
            session,
            catalog,
            streams,
        })
    }

    /// With the encoding of its values. `None` for a plain backup.
    async fn reader(&self, base: &Entry) -> Result<Option<(Reader<'_>, Encoding)>> {
        let Some(id) = &base.stream.as_ref().map(|stream| (stream.id.clone(), base.keys.clone())) else {
            return Ok(None);
        };
        if !self.keys.borrow().contains_key(id) {
            self.learn(&self.catalog.repository.fetch_files(base, self.staging.path()).await?)?;
        }
        let known = self.keys.borrow().get(id).cloned();
        Ok(known.and_then(|(stream, encoding)| Some((self.streams.reader_of(stream)?, encoding))))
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
        let Some((mut reader, encoding)) = self.reader(base).await? else { return Ok(()) };
        reader.read_backwards(revisions, |revision| Ok(visit(&encoding, revision))).await
    }

    /// For a time that the repository has nothing of, the last moment before it.
    pub async fn place(&self, goal: Goal) -> Result<Place> {
        let fits = |span: &&Span| match goal {
            Goal::Latest => true,
            Goal::Time(time) => span.base.time <= time,
            Goal::Revision(number) => (span.start().revision..=span.end.revision).contains(&number),
        };
        let Some(span) = self.spans.iter().find(fits) else {
            let oldest = self.spans.last().context("there is no backup")?.start();
            refuse!(
                "the repository has nothing of that moment; it begins at {oldest}. `agent backup list` shows what it has"
            )
        };
        let is_inside = match goal {
            Goal::Latest => false,
            Goal::Time(time) => time < span.end.time,
            Goal::Revision(number) => number < span.end.revision,
        };
        let reader = if is_inside { self.reader(&span.base).await? } else { None };
        Ok(span.at(match reader {
            Some((mut reader, _)) => reader.find(span.start(), goal).await?,
            None => span.end,
        }))
    }

    pub async fn state(&self, place: &Place) -> Result<State> {
        let (Place { base, moment }, staging) = (place, self.staging.path());
        let contents = match self.fetched.take().filter(|(id, _)| *id == base.id) {
            Some((_, contents)) => contents,
            None => self.catalog.repository.fetch(base, staging).await?,
        };
        self.fetched.replace(Some((base.id.clone(), contents.clone())));
        let (encoding, dir) = (self.learn(&contents)?, tempfile::tempdir_in(staging)?);
        // A replay replaces the link and leaves the base as it is.
        let snapshot = dir.path().join(SNAPSHOT_FILE);
        fs::hard_link(staging.join(SNAPSHOT_FILE), &snapshot).context("cannot stage the snapshot")?;
        if *moment != Moment::of(base) {
            let (mut reader, _) = self.reader(base).await?.context("the backup names no stream")?;
            reader.replay(&snapshot, moment.revision).await?;
        }
        Ok(State { place: place.clone(), encoding, contents, snapshot, _dir: dir })
    }
}
