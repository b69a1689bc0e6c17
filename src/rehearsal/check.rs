//! The proof of a rehearsal: etcd serves the restored revision, and the API server reads every object.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etcd_client::{Client, GetOptions};

use super::{
    isolation::without_network,
    objects::{self, Objects, count},
    servers::{Ports, Servers},
};
use crate::{
    base::{events, first_line, simulated, wait_for},
    cluster::Api,
    host::Host,
    node::rehearsal::Read,
};

/// Every port is free in a new namespace.
const PORTS: Ports = Ports { etcd: 2379, api: 6443 };
const READY_LIMIT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Checked {
    pub read: Read,
    pub start_etcd: Duration,
    pub start_api_server: Duration,
}

/// Starts both servers on the rehearsal's data, which must be of that revision, and stops them again.
pub async fn check(host: &Host, revision: i64) -> Result<Checked> {
    let servers = Servers::find(host)?;
    simulated!(check_rehearsal(&servers.dir, revision).await);
    without_network(async move || start_and_read(&servers, revision).await).await
}

async fn start_and_read(servers: &Servers, revision: i64) -> Result<Checked> {
    let began = Instant::now();
    let (mut etcd, mut client) = servers.start_etcd(PORTS).await?;
    let start_etcd = began.elapsed();
    let stored_secrets = count_secrets(&mut client, servers.prefix(), revision).await?;

    let began = Instant::now();
    let mut server = servers.start_api(PORTS, &etcd).await?;
    let api = server.api.clone().with_limit(objects::PAGE_LIMIT);
    // First, since a server that cannot decrypt a Secret never gets ready, and would not say why.
    let secrets = count(&api, "/api/v1/secrets").await.context("the restored Secrets cannot be read")?;
    ensure!(secrets == stored_secrets, "etcd has {stored_secrets} Secrets, and the API server lists {secrets}");
    wait_for("the rehearsal's API server", READY_LIMIT, async || api.text("/readyz").await).await?;
    let start_api_server = began.elapsed();

    let read = Read { secrets, ..read_objects(&api).await? };
    server.stop().await?;
    etcd.stop().await?;
    Ok(Checked { read, start_etcd, start_api_server })
}

async fn count_secrets(etcd: &mut Client, prefix: &str, revision: i64) -> Result<usize> {
    let options = GetOptions::new().with_prefix().with_count_only();
    let answer =
        etcd.get(format!("{prefix}/secrets/"), Some(options)).await.context("cannot read the restored keys")?;
    // Leases that run out add revisions.
    let served = answer.header().map_or(0, |header| header.revision());
    ensure!(served >= revision, "etcd serves revision {served}, and the restored data has {revision}");
    Ok(answer.count().try_into()?)
}

async fn read_objects(api: &Api) -> Result<Read> {
    let Objects { count, failures, need_webhook } = objects::read_all(api).await?;
    if let Some((name, error)) = failures.into_iter().next() {
        return Err(error.context(format!("the restored {name} cannot be read")));
    }
    for (name, error) in &need_webhook {
        events::warn(format!("{name} were not read: they need their conversion webhook ({})", first_line(error)));
    }
    Ok(Read {
        objects: count,
        unread_kinds: need_webhook.into_iter().map(|(name, _)| name).collect(),
        ..Read::default()
    })
}
