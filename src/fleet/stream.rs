//! Beginning a cluster's stream.

use anyhow::Result;

use super::Session;
use crate::{
    backup::Repository,
    etcd::{
        Cluster,
        streams::{Stream, timeline},
    },
};

impl Session {
    /// It is begun here if the cluster has none.
    pub async fn current_stream(&self, cluster: &Cluster, repository: &Repository) -> Result<Stream> {
        let (store, name) = (self.etcd()?.store(cluster), timeline(cluster.id));
        if let Some(stream) = store.get(&name).await? {
            return Ok(stream);
        }
        let is_batched = repository.starts_in_batches(&self.settings.cluster_name).await;
        store.get_or_put(&name, &Stream::new(cluster.revision(), is_batched)).await
    }
}
