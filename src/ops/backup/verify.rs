//! `backup verify`: the drill, and its record for `status` and the metrics.

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;

use super::replay::{self, Replayed};
use crate::{
    backup::{Choice, Entry, drill},
    base::{clock, events},
    etcd::{
        records::{FAILED_DRILL, Failure, LAST_DRILL},
        request::Request,
        streams::{Stream, timeline},
    },
    fleet::{Catalog, Session},
    health::{Expected, Restorable},
    node::{Agent, Wanted},
    steps,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Verified {
    pub id: String,
    pub time: Timestamp,
    #[serde(flatten)]
    pub drill: drill::Drill,
    pub seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stream: Option<Replayed>,
}

/// Which backup to drill.
pub struct Drilling<'a> {
    pub cluster: Option<&'a str>,
    pub timeline: Option<&'a str>,
    pub choice: Choice,
}

pub async fn verify(agent: &Agent, request: Drilling<'_>) -> Result<Verified> {
    let living = living_cluster(agent).await;
    let mut catalog = Catalog::open(agent, Wanted::if_any(agent)?.as_deref(), request.cluster).await?;
    let is_about_it = |session: &Session| request.cluster.is_none_or(|name| name == session.settings.cluster_name);
    let living = living.filter(|(session, _)| is_about_it(session));
    let is_plain = request.choice == Choice::Newest && request.timeline.is_none();
    let drilling = async {
        match catalog.list_streams().await {
            Err(error) if matches!(request.choice, Choice::Id(_)) => events::warn(format!("{error:#}")),
            listed => listed?,
        }
        let entry = choose(&mut catalog, &request)?;
        let verified = run(agent, &catalog, &entry, request.choice == Choice::Newest).await?;
        if let Some((session, expected)) = living.as_ref().filter(|_| is_plain) {
            let shortfall = Restorable::look(session, expected, &mut catalog).await?.shortfall;
            shortfall.map_or(Ok(()), Err).context("a restore would not give this cluster; see `agent status`")?;
        }
        anyhow::Ok((entry, verified))
    };
    let result = Box::pin(drilling).await;
    // That an older backup fails says nothing of the newest.
    if let Some((session, _)) = living.filter(|_| !agent.options.dry_run && (result.is_ok() || is_plain)) {
        let recorded = record(&session, &catalog, result.as_ref().map(|(entry, _)| entry)).await;
        recorded.unwrap_or_else(|error| events::warn(format!("cannot record the drill: {error:#}")));
    }
    result.map(|(_, verified)| verified)
}

/// The cluster that runs on this host, if one does and has quorum.
async fn living_cluster(agent: &Agent) -> Option<(Session, Expected)> {
    let session = Session::on_control_plane(agent, "backup verify").ok()?;
    let expected = Expected::read(&session, &session.quorate_cluster().await.ok()?).await.ok()?;
    Some((session, expected))
}

/// The backup that `restore` would take on a blank host.
fn choose(catalog: &mut Catalog, request: &Drilling) -> Result<Entry> {
    if !matches!(request.choice, Choice::Id(_)) {
        catalog.follow_one(request.timeline)?;
    }
    let mut candidates = catalog.choose(&request.choice)?;
    if request.choice == Choice::Newest {
        candidates = catalog.latest()?;
    }
    candidates.into_iter().next().context("there is no backup")
}

async fn run(agent: &Agent, catalog: &Catalog, entry: &Entry, is_newest: bool) -> Result<Verified> {
    let began = Instant::now();
    let staging = agent.host.stage_with_room(entry.bytes.unwrap_or(0) * if entry.stream.is_some() { 3 } else { 2 })?;
    let contents = catalog.repository.fetch(entry, staging.path()).await?;
    let drill = drill::run(staging.path(), &contents, clock::now()).await?;
    let stream = Box::pin(replay::check(catalog, (entry, &contents), staging.path(), is_newest)).await?;
    Ok(Verified { id: entry.id.clone(), time: entry.time, drill, seconds: began.elapsed().as_secs_f64(), stream })
}

async fn record(session: &Session, catalog: &Catalog, result: Result<&Entry, &anyhow::Error>) -> Result<()> {
    let store = session.store().await?;
    match result {
        Ok(entry) => {
            steps::note_backup(&store, LAST_DRILL, entry, &catalog.repository).await;
            store.forget_failure(FAILED_DRILL).await
        }
        Err(error) => {
            store.note_failure(FAILED_DRILL, Failure::of(&session.settings, error), LAST_DRILL).await?;
            if replay::is_damage(error) && session.settings.has_continuous_backup() {
                let cluster = session.quorate_cluster().await?;
                let is_batched = catalog.repository.starts_in_batches(&session.settings.cluster_name).await;
                let stream = Stream::new(cluster.revision(), is_batched);
                store.put(&timeline(cluster.id), &stream).await?;
                // Else it would add to the old stream for some seconds, which looks like a gap after the new base.
                if let Some((_, lease)) = store.streamer().await? {
                    store.call(Request::RevokeLease(lease)).await?;
                }
                events::note("a new stream begins, and gets a new base");
            }
            Ok(())
        }
    }
}
