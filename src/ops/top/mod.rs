//! `top`: what fills etcd. It only reads, and needs no API server.

mod database;
mod stream;
mod tally;
mod users;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use self::{database::Database, tally::Tally};
pub use self::{
    tally::{Row, Usage},
    users::User,
};
use crate::{
    archive::outline::Opener,
    base::{clock, task},
    etcd::{Cluster, snapshot},
    fleet::{Diagnosis, Session},
    host::FileSet,
    node::{Agent, audit::Query, running},
};

/// How far before the last write the audit logs are read. Under NOSPACE, that write can be hours ago.
const AUDITED: SignedDuration = SignedDuration::from_mins(10);

pub struct Request {
    /// Count the writes of the stream from then on, and not those that etcd remembers.
    pub since: Option<Timestamp>,
    pub limit: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Top {
    pub source: String,
    pub revision: i64,
    pub database_bytes: u64,
    pub quota_bytes: u64,
    /// `None` if no member answers.
    pub is_out_of_space: Option<bool>,
    pub writes_since: WritesSince,
    pub total: Usage,
    pub kinds: Vec<Row>,
    pub namespaces: Vec<Row>,
    pub writers: Vec<Row>,
    pub objects: Vec<Row>,
    pub users_since: Timestamp,
    pub users: Vec<User>,
    pub unchecked: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum WritesSince {
    /// That of etcd's last compaction.
    Revision(i64),
    Time(Timestamp),
}

pub async fn run(agent: &Agent, Request { since, limit }: Request) -> Result<Top> {
    let Diagnosis { session, .. } = Diagnosis::find(agent)?;
    session.require_control_plane("top")?;
    let (opener, mut tally) = (Opener::new(&agent.host, &FileSet::new())?, Tally::default());
    let mut unchecked = match since {
        Some(since) => Box::pin(stream::read(agent, &opener, since, &mut tally)).await?,
        None => Vec::new(),
    };
    let database = Box::pin(Database::find(&session)).await?;
    let (path, compacted) = (database.path.clone(), database::compacted_at(&database.path)?);
    let writes_after = if since.is_some() { i64::MAX } else { compacted };
    let reading =
        task::blocking(move || database::read(&path, &opener, writes_after, limit, &mut tally).map(|()| tally));
    let tally = reading.await?.with_context(|| format!("cannot read the database of {}", database.source))?;

    let now = clock::now();
    let users_since = since.unwrap_or(tally.last_write.map_or(now, |last| last.min(now)) - AUDITED);
    let (mut users, unread) = users(&session, &database, &tally, users_since).await;
    users.truncate(limit);
    unchecked.extend(unread);
    Ok(Top {
        revision: snapshot::revision(&database.path)?,
        database_bytes: std::fs::metadata(&database.path)?.len(),
        quota_bytes: running::etcd_quota(&agent.host)?,
        is_out_of_space: database.cluster.as_ref().map(Cluster::is_out_of_space),
        source: database.source,
        writes_since: since.map_or(WritesSince::Revision(compacted), WritesSince::Time),
        total: tally.total,
        kinds: tally.kinds.top(limit),
        namespaces: tally.namespaces.top(limit),
        writers: tally.writers.top(limit),
        objects: tally.objects.top(limit),
        users_since,
        users,
        unchecked,
    })
}

async fn users(session: &Session, database: &Database, tally: &Tally, from: Timestamp) -> (Vec<User>, Vec<String>) {
    let resources = tally.resources.iter().cloned().collect();
    let query = Query { from, to: clock::now(), deletions_from: from, resources, names: Vec::new() };
    users::count(session, database.cluster.as_ref(), &query).await
}
