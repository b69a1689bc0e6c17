//! What a restore looks at before it downloads anything.

use anyhow::Result;

use super::{Request, decide::Facts};
use crate::{
    fleet::Catalog,
    node::{Admission, Agent, Lifecycle, Local, Wanted},
};

pub struct Observed {
    /// `None` on a host that has none. The backup's own is used then.
    pub config: Option<Wanted>,
    pub catalog: Catalog,
    pub facts: Facts,
}

pub async fn observe(agent: &Agent, request: &Request, admission: Admission) -> Result<Observed> {
    let config = Wanted::to_apply(agent, admission)?;
    let catalog = Catalog::open(agent, config.as_deref(), request.cluster.as_deref()).await?;
    let local = |config| Local::observe(&agent.host, &agent.current_settings(config)?);
    let facts = Facts {
        interrupted: Lifecycle::read(&agent.host)?.intent().cloned(),
        local: config.as_deref().map(local).transpose()?,
        backups: catalog.entries.iter().map(|entry| entry.id.clone()).collect(),
    };
    Ok(Observed { config, catalog, facts })
}
