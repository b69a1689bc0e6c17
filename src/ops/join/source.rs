//! Where a joining control plane gets the files that all share: a ticket, or the newest backup.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};

use crate::{
    backup::Fault,
    base::events,
    cluster::ticket::Ticket,
    config::Config,
    etcd::members::url_host,
    fleet::Catalog,
    host::{FileSet, Permissions, Staging},
    node::Agent,
};

pub struct Source {
    pub files: FileSet,
    /// Where members were when the backup was taken.
    pub hosts: Vec<String>,
    pub permissions: BTreeMap<PathBuf, Permissions>,
}

impl Source {
    pub async fn fetch(
        agent: &Agent,
        staging: &Staging,
        config: Option<&Config>,
        ticket: Option<&Ticket>,
    ) -> Result<Self> {
        if let Some(ticket) = ticket {
            let (_, api) = ticket.verify().await?;
            let (files, hosts) = (ticket.shared_files(&api).await?, vec![ticket.server()?.host]);
            return Ok(Self { files, hosts, permissions: BTreeMap::new() });
        }
        let catalog =
            Catalog::open(agent, config, None).await.context("joining needs a backup of the cluster, or --ticket")?;
        let mut first_error = None;
        for entry in catalog.readable()?.iter().take(3) {
            match catalog.repository.fetch_files(entry, staging.path()).await {
                Ok(contents) => {
                    let members = contents.manifest.iter().flat_map(|manifest| &manifest.members);
                    let hosts = members.flat_map(|member| &member.peer_urls).filter_map(|url| url_host(url)).collect();
                    return Ok(Self { permissions: contents.permissions(&agent.host)?, files: contents.files, hosts });
                }
                Err(error) if error.downcast_ref() == Some(&Fault::Damaged) => {
                    events::warn(format!("skipping backup {}: {error:#}", entry.short_id()));
                    first_error.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
        }
        Err(first_error.context("there is no backup")?)
    }
}
