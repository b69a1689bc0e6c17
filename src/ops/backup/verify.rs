//! `backup verify`: the drill, and its record for `status` and the metrics.

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;
use tokio::time::Instant;

use super::replay::{self, Replayed};
use crate::{
    backup::{Choice, drill},
    base::{clock, events},
    etcd::{
        records::{BackupRecord, FAILED_DRILL, Failure, LAST_DRILL},
        request::Request,
        streams::{Stream, timeline},
    },
    fleet::{Catalog, Session},
    node::{Agent, Wanted},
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

pub async fn verify(agent: &Agent, cluster: Option<&str>, choice: Choice) -> Result<Verified> {
    let began = Instant::now();
    let catalog = Catalog::open(agent, Wanted::if_any(agent)?.as_deref(), cluster).await?;
    let drilling = async {
        let entry = catalog.choose(&choice)?.into_iter().next().context("there is no backup")?;
        let staging =
            agent.host.stage_with_room(entry.bytes.unwrap_or(0) * if entry.stream.is_some() { 3 } else { 2 })?;
        let contents = catalog.repository.fetch(&entry, staging.path()).await?;
        let drill = drill::run(staging.path(), &contents, clock::now()).await?;
        let stream =
            Box::pin(replay::check(&catalog, (&entry, &contents), staging.path(), choice == Choice::Newest)).await?;
        anyhow::Ok(Verified { id: entry.id, time: entry.time, drill, seconds: began.elapsed().as_secs_f64(), stream })
    };
    let result = drilling.await;
    // That an older backup fails says nothing of the newest.
    if !agent.options.dry_run && (result.is_ok() || choice == Choice::Newest) {
        record(agent, &catalog, &result)
            .await
            .unwrap_or_else(|error| events::warn(format!("cannot record the drill: {error:#}")));
    }
    result
}

/// Only where the drill runs beside the cluster that it is about.
async fn record(agent: &Agent, catalog: &Catalog, result: &Result<Verified>) -> Result<()> {
    let Ok(session) = Session::on_control_plane(agent, "backup verify") else { return Ok(()) };
    if catalog.entries.first().is_none_or(|entry| entry.cluster != session.settings.cluster_name) {
        return Ok(());
    }
    let (Ok(store), time) = (session.store().await, clock::now()) else { return Ok(()) };
    match result {
        Ok(verified) => {
            store
                .put(
                    LAST_DRILL,
                    &BackupRecord { id: verified.id.clone(), time, repository: catalog.repository.to_string() },
                )
                .await
        }
        Err(error) => {
            store.put(FAILED_DRILL, &Failure::of(&session.settings, error)).await?;
            if replay::is_damage(error) && session.settings.has_continuous_backup() {
                let cluster = session.quorate_cluster().await?;
                let stream = Stream::new(cluster.revision(), catalog.repository.needs_batches());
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
