//! A restore deletes the other control planes' Nodes. Their labels, taints and cordons wait in etcd until the hosts join.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Session;
use crate::{
    cluster::{
        Api,
        marks::{FormerMarks, Marks},
    },
    etcd::records::Record,
};

/// Named after the Node.
#[derive(Serialize, Deserialize)]
struct FormerNode {
    node: FormerMarks,
}

impl Record for FormerNode {
    const KIND: &str = "former-nodes";
}

impl Session {
    pub async fn keep_marks_of(&self, api: &Api, name: &str) -> Result<()> {
        let Some(node) = api.former_marks(name).await? else { return Ok(()) };
        self.store().await?.put(name, &FormerNode { node }).await
    }

    /// Then it applies what has changed in the config since.
    pub async fn put_own_marks_back(&self, api: &Api) -> Result<()> {
        let (store, name) = (self.etcd()?.store_at(self.settings.etcd_client_url()), &self.settings.node.name);
        let Some(former) = store.get::<FormerNode>(name).await? else { return Ok(()) };
        api.put_marks_back(name, &former.node).await?;
        api.mark_node(&self.settings, &Marks::usual()).await?;
        store.delete::<FormerNode>(name).await
    }
}
