//! `backup pin` and `backup unpin`: whether retention may remove a backup.

use anyhow::{Context, Result, ensure};

use crate::{
    backup::Choice,
    driver::Report,
    fleet::{self, Catalog},
    node::{Agent, Wanted},
};

pub async fn set_pinned(agent: &Agent, cluster: Option<&str>, id: &str, pins: bool) -> Result<Report> {
    let catalog = Catalog::open(agent, Wanted::if_any(agent)?.as_deref(), cluster).await?;
    catalog.require_writable()?;
    fleet::require_writable(agent, &catalog.repository).await?;
    let entry = catalog.choose(&Choice::Id(id.into()))?.pop().context("there is no backup")?;
    let (operation, state) = if pins { ("backup pin", "pinned") } else { ("backup unpin", "not pinned") };
    let (id, dry_run, repository) = (entry.short_id(), agent.options.dry_run, &catalog.repository);
    let is_due = entry.pins.is_empty() == pins;
    let changed = is_due && !dry_run;
    if changed && pins {
        repository.pin(&entry, agent.host.stage()?.path()).await?;
        let is_there = repository.list().await?.entries.iter().any(|listed| listed.id == entry.id);
        ensure!(is_there, "retention has just removed backup {id}; choose another from `agent backup list`");
    } else if changed {
        repository.forget(&entry.pins).await?;
    }
    let summary = match is_due && dry_run {
        true => "Dry run: nothing was changed.".into(),
        false => format!("Backup {id} is {state}."),
    };
    Ok(Report { changed, dry_run, backup: Some(entry.id.clone()), ..Report::idle(operation, summary) })
}
