//! Calls to etcd. Each goes to one member: a balanced client would hide which of them answered.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Certificate, Client, CompactionOptions, ConnectOptions, Identity,
    MemberAddOptions, TlsOptions,
};

use super::{Cluster, snapshot};
use crate::{engine::within, pki};

const REQUEST: Duration = Duration::from_secs(5);

/// Credentials for a cluster's members.
#[derive(Clone)]
pub struct Etcd {
    pub(super) tls: TlsOptions,
}

/// The gRPC message and its root cause, without the library's framing.
pub(super) fn plain(error: etcd_client::Error) -> anyhow::Error {
    match error {
        etcd_client::Error::GRpcStatus(status) => match std::error::Error::source(&status) {
            Some(source) => anyhow!("{}", anyhow::Chain::new(source).last().unwrap_or(source)),
            None => anyhow!("{}", status.message()),
        },
        other => other.into(),
    }
}

impl Etcd {
    pub fn new(identity: &pki::Identity) -> Self {
        let tls = TlsOptions::new()
            .ca_certificate(Certificate::from_pem(&identity.ca))
            .identity(Identity::from_pem(&identity.cert, &identity.key));
        Self { tls }
    }

    /// Runs `request` on a new connection to the member at `url`.
    pub(super) async fn ask<T, F: Future<Output = Result<T, etcd_client::Error>>>(
        &self,
        url: &str,
        limit: Duration,
        request: impl FnOnce(Client) -> F,
    ) -> Result<T> {
        let options = ConnectOptions::new().with_connect_timeout(Duration::from_secs(2)).with_tls(self.tls.clone());
        within(limit, async {
            request(Client::connect([url], Some(options)).await.map_err(plain)?).await.map_err(plain)
        })
        .await
    }

    /// Streams a member's snapshot into a file, checking its digest on the way.
    pub async fn save_snapshot(&self, url: &str, path: &Path) -> Result<snapshot::Digest> {
        let open = |mut client: Client| async move { client.snapshot().await.map(|stream| (stream, client)) };
        let (mut stream, _connection) = self.ask(url, REQUEST, open).await?;
        let mut writer = snapshot::Writer::create(path)?;
        let broken = || format!("the snapshot stream from {url} broke");
        while let Some(part) = within(Duration::from_secs(30), async { stream.message().await.map_err(plain) })
            .await
            .with_context(broken)?
        {
            writer.write(part.blob())?;
        }
        writer.finish()
    }

    /// Only the leader can do this, so `url` must be its own.
    pub async fn move_leader(&self, url: &str, successor: u64) -> Result<()> {
        self.ask(url, REQUEST * 2, |mut client| async move { client.move_leader(successor).await.map(drop) }).await
    }

    /// Blocks that member until it is done.
    pub async fn defragment(&self, url: &str) -> Result<()> {
        self.ask(url, Duration::from_secs(900), |mut client| async move { client.defragment().await.map(drop) }).await
    }

    pub fn store(&self, cluster: &Cluster) -> Store {
        let mut members: Vec<_> = cluster.voters().collect();
        members.sort_by_key(|member| !member.is_serving());
        let urls = members.iter().filter_map(|m| m.pulse.as_ref().map(|p| &p.url).or(m.client_urls.first()));
        Store { etcd: self.clone(), urls: urls.cloned().collect() }
    }
}

/// A cluster as a whole: a request goes to the first voter that answers it.
#[derive(Clone)]
pub struct Store {
    pub(super) etcd: Etcd,
    pub(super) urls: Vec<String>,
}

impl Store {
    /// Only for requests that may be repeated.
    pub(super) async fn ask<T, F: Future<Output = Result<T, etcd_client::Error>>>(
        &self,
        request: impl Fn(Client) -> F,
    ) -> Result<T> {
        let mut first_error = None;
        for url in &self.urls {
            match self.etcd.ask(url, REQUEST, &request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => first_error.get_or_insert(error),
            };
        }
        Err(first_error.unwrap_or_else(|| anyhow!("no etcd member is known")))
    }

    /// The same cluster without asking this member, which is about to go.
    pub fn without(mut self, urls: &[String]) -> Self {
        self.urls.retain(|url| !urls.contains(url));
        self
    }

    pub async fn add_learner(&self, peer_url: &str) -> Result<()> {
        let options = || Some(MemberAddOptions::new().with_is_learner());
        self.ask(|mut client| async move { client.member_add([peer_url], options()).await.map(drop) }).await
    }

    pub async fn promote(&self, id: u64) -> Result<()> {
        self.ask(|mut client| async move { client.member_promote(id).await.map(drop) }).await
    }

    pub async fn remove_member(&self, id: u64) -> Result<()> {
        self.ask(|mut client| async move { client.member_remove(id).await.map(drop) }).await
    }

    /// Drops history before `revision`, so that defragmenting can free its space.
    pub async fn compact(&self, revision: i64) -> Result<()> {
        let url = self.urls.first().context("no etcd member is known")?;
        let options = Some(CompactionOptions::new().with_physical());
        let compact = |mut client: Client| async move { client.compact(revision, options).await.map(drop) };
        match self.etcd.ask(url, Duration::from_secs(600), compact).await {
            Err(error) if error.to_string().contains("has been compacted") => Ok(()),
            other => other,
        }
    }

    /// Clears NOSPACE, and no other alarm.
    pub async fn disarm_no_space(&self) -> Result<()> {
        self.ask(|mut client| async move {
            for alarm in client.alarm(AlarmAction::Get, AlarmType::Nospace, None).await?.alarms() {
                let mut options = AlarmOptions::new();
                options.with_member(alarm.member_id());
                client.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options)).await?;
            }
            Ok(())
        })
        .await
    }
}
