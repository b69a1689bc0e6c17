//! The requests that a watch sends to its member, on one connection.

use std::time::Duration;

use anyhow::{Context, Result};
use etcd_client::{Client, GetOptions, WatchOptions, WatchStream, proto::PbWatchResponse};

use crate::{
    base::{simulated, within},
    etcd::{Etcd, client::plain, pace::Pace},
};

const REQUEST: Duration = Duration::from_secs(2);
/// A fragment is about as large as the largest request that etcd is set to accept.
const MAX_MESSAGE: usize = 128 << 20;

pub struct Feed {
    etcd: Etcd,
    pub url: String,
    /// The first request makes it.
    connection: Option<Connection>,
    stream: Option<WatchStream>,
    /// In place of the stream, under the simulator.
    #[cfg(test)]
    watched: Option<crate::sim::Watched>,
}

struct Connection {
    client: Client,
    pace: Pace,
}

impl Connection {
    async fn open(etcd: &Etcd, url: &str) -> Result<Self> {
        let (pace, etcd, url) = (Pace::new()?, Etcd { kept: None, ..etcd.clone() }, url.to_owned());
        // A connection's tasks stay on the runtime that has made it.
        let connecting = async move { etcd.ask(&url, REQUEST, |client| async { Ok(client) }).await };
        Ok(Self { client: pace.thread.spawn(connecting).await??, pace })
    }
}

impl Feed {
    pub fn new(etcd: &Etcd, url: &str) -> Self {
        Self {
            etcd: etcd.clone(),
            url: url.into(),
            connection: None,
            stream: None,
            #[cfg(test)]
            watched: None,
        }
    }

    /// For a request, whose answer must not wait for the next batch.
    async fn client(&mut self) -> Result<&mut Client> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => Box::pin(Connection::open(&self.etcd, &self.url)).await?,
        };
        connection.pace.suspend();
        Ok(&mut self.connection.insert(connection).client)
    }

    /// The cluster's ID and its revision, by a linearizable read.
    pub async fn latest(&mut self) -> Result<(u64, i64)> {
        simulated!(latest_revision(&self.url, REQUEST).await);
        let client = self.client().await?;
        let read = async { client.get("health", Some(GetOptions::new().with_count_only())).await.map_err(plain) };
        let answer = within(REQUEST, read).await?;
        answer.header().map(|header| (header.cluster_id(), header.revision())).context("etcd's answer has no header")
    }

    pub async fn is_compacted(&mut self, revision: i64) -> Result<bool> {
        let (client, options) = (self.client().await?, GetOptions::new().with_count_only().with_revision(revision));
        match within(REQUEST, async { client.get("health", Some(options)).await.map_err(plain) }).await {
            Err(error) if error.to_string().contains("has been compacted") => Ok(true),
            read => read.map(|_| false),
        }
    }

    pub async fn database_bytes(&mut self) -> Result<u64> {
        let client = self.client().await?;
        Ok(within(REQUEST, async { client.status().await.map_err(plain) }).await?.db_size().unsigned_abs())
    }

    /// Asks for every change from that revision on.
    pub async fn start(&mut self, first: i64) -> Result<()> {
        simulated!(start_watch(&self.url, first, &mut self.watched).await);
        let options = WatchOptions::new().with_all_keys().with_fragment().with_start_revision(first);
        let mut watches = self.client().await?.watch_client().max_decoding_message_size(MAX_MESSAGE);
        self.stream = Some(within(REQUEST, async { watches.watch("", Some(options)).await.map_err(plain) }).await?);
        Ok(())
    }

    /// Waits without a limit. Dropping the wait loses no message.
    pub async fn message(&mut self) -> Result<PbWatchResponse> {
        simulated!(watch_message(&mut self.watched).await);
        let stream = self.stream.as_mut().context("the watch has not started")?;
        Ok(stream.message().await.map_err(plain)?.context("the member has ended the watch")?.0)
    }

    /// The time that the lease was granted for. It is not positive for a lease that has ended.
    pub async fn lease_seconds(&mut self, id: i64) -> Result<i64> {
        simulated!(lease_seconds(&self.url, id, REQUEST).await);
        let client = self.client().await?;
        Ok(within(REQUEST, async { client.lease_time_to_live(id, None).await.map_err(plain) }).await?.granted_ttl())
    }

    /// After each message: how many of its revisions were new.
    pub fn count(&mut self, revisions: usize) {
        if let Some(connection) = &mut self.connection {
            connection.pace.count(revisions);
        }
    }
}
