//! What a restore looks at before it downloads anything.

use anyhow::Result;

use super::{Request, decide::Facts, own_data};
use crate::{
    backup::{Choice, catalog},
    base::{events, first_line},
    fleet::Catalog,
    node::{Admission, Agent, Lifecycle, Local, Wanted, streamed::Streamed},
};

pub struct Observed {
    /// `None` on a host that has none. The backup's own is used then.
    pub config: Option<Wanted>,
    pub catalog: Catalog,
    /// Why the catalog has no streams. A backup that is named can be restored without them.
    pub streams_error: Option<anyhow::Error>,
    pub streamed: Option<Streamed>,
    /// Why the stream lacks writes that this host has. It is looked for only if the restore goes back.
    pub lag: Option<String>,
    pub facts: Facts,
}

pub async fn observe(agent: &Agent, request: &Request, admission: Admission) -> Result<Observed> {
    let config = Wanted::to_apply(agent, admission)?;
    let mut catalog = Catalog::open(agent, config.as_deref(), request.cluster.as_deref()).await?;
    let streams_error = catalog.list_streams().await.err();
    follow(&mut catalog, request)?;
    let mut lag = None;
    if request.goes_back() && streams_error.is_none() {
        let unknown = |error| Some(format!("cannot compare it with this host's etcd: {}", first_line(&error)));
        lag = Box::pin(own_data::lag(agent, &mut catalog)).await.unwrap_or_else(unknown);
    }
    let streamed =
        Streamed::load(&agent.host).inspect_err(|error| events::warn(format!("{error:#}"))).unwrap_or_default();
    let local = |config| Local::observe(&agent.host, &agent.current_settings(config)?);
    let facts = Facts {
        interrupted: Lifecycle::read(&agent.host)?.intent().cloned(),
        local: config.as_deref().map(local).transpose()?,
        backups: catalog.entries.iter().map(|entry| entry.id.clone()).collect(),
    };
    Ok(Observed { config, catalog, streams_error, streamed, lag, facts })
}

/// At a fork, a request that names no timeline follows none. It is refused later, unless it needs none.
fn follow(catalog: &mut Catalog, request: &Request) -> Result<()> {
    if request.timeline.is_some() || catalog.timelines.only_current().is_ok() {
        catalog.follow_one(request.timeline.as_deref())?;
    } else if let Choice::Id(_) = request.choice {
        let named = catalog::choose(&catalog.entries, &request.choice)?.swap_remove(0).timeline;
        if let Some(id) = named.filter(|id| catalog.timelines.get(id).is_some_and(|it| it.is_current)) {
            catalog.follow_one(Some(&id))?;
        }
    }
    Ok(())
}
