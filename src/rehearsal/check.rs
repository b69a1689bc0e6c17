//! The proof of a rehearsal: etcd serves the restored revision, and the API server reads every object.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etcd_client::{Client, GetOptions};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{
    isolation::without_network,
    servers::{Ports, Servers},
};
use crate::{
    base::{events, first_line, retry, simulated, wait_for},
    cluster::{Api, kinds},
    host::Host,
    node::rehearsal::Read,
};

/// Every port is free in a new namespace.
const PORTS: Ports = Ports { etcd: 2379, api: 6443 };
const READY_LIMIT: Duration = Duration::from_secs(300);
const PAGE_LIMIT: Duration = Duration::from_secs(120);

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
    let api = server.api.clone().with_limit(PAGE_LIMIT);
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

/// The server decodes each object that it lists.
async fn count(api: &Api, collection: &str) -> Result<usize> {
    Ok(api.list::<IgnoredAny>(collection).await?.len())
}

async fn read_objects(api: &Api) -> Result<Read> {
    let definitions = api.list_parts("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", Custom::of).await?;
    let customs = Vec::from_iter(definitions.into_iter().flatten());
    let mut read = Read::default();
    for kind in kinds::all(&api.client()).await?.into_iter().filter(|kind| kind.removable) {
        let kind = kind.resource;
        if customs.iter().all(|custom| custom.group != kind.group || custom.plural != kind.plural) {
            let root = if kind.group.is_empty() { "api" } else { "apis" };
            let listed = count(api, &format!("/{root}/{}/{}", kind.api_version, kind.plural)).await;
            read.objects += listed.with_context(|| format!("the restored {} cannot be read", kind.plural))?;
        }
    }
    for custom in customs {
        let name = format!("{}.{}", custom.plural, custom.group);
        match custom.count(api).await {
            Ok(listed) => read.objects += listed,
            Err(error) if custom.has_webhook => {
                events::warn(format!(
                    "{name} were not read: they need their conversion webhook ({})",
                    first_line(&error)
                ));
                read.unread_kinds.push(name);
            }
            Err(error) => return Err(error.context(format!("the restored {name} cannot be read"))),
        }
    }
    Ok(read)
}

/// A custom resource that the cluster serves.
struct Custom {
    group: String,
    plural: String,
    /// The stored one if that is served, since it needs no conversion.
    version: String,
    has_webhook: bool,
}

impl Custom {
    fn of(CustomResourceDefinition { spec, status, .. }: CustomResourceDefinition) -> Option<Self> {
        status?.conditions?.iter().find(|it| it.type_ == "Established" && it.status == "True")?;
        let version = spec.versions.into_iter().filter(|it| it.served).max_by_key(|it| it.storage)?.name;
        let has_webhook = spec.conversion.is_some_and(|it| it.strategy == "Webhook");
        Some(Self { group: spec.group, plural: spec.names.plural, version, has_webhook })
    }

    async fn count(&self, api: &Api) -> Result<usize> {
        let root = format!("/apis/{}/{}", self.group, self.version);
        // A server that has just started publishes its custom resources one by one.
        retry(&format!("the rehearsal's API server to serve {root}"), async || {
            let served: Value = api.get(&root).await?.unwrap_or_default();
            let mut resources = served["resources"].as_array().into_iter().flatten();
            ensure!(resources.any(|it| it["name"] == *self.plural), "it does not list {}", self.plural);
            Ok(())
        })
        .await?;
        count(api, &format!("{root}/{}", self.plural)).await
    }
}
