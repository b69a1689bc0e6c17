//! The record on a host that its cluster has been replaced by a later restore or recovery.

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    base::versioned,
    host::{File, Host, port_block},
    node::Local,
};

const PATH: &str = "/var/lib/controlplane-agent/fence.json";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fence {
    version: u32,
    /// The ID of the etcd cluster that is fenced. The fence ends when the host's data is no longer of that cluster.
    cluster: u64,
    pub since: Timestamp,
    /// The names of the successor's members, for a message.
    pub successor: String,
    /// Where the successor's members are.
    pub hosts: Vec<String>,
}

impl Fence {
    pub const REMEDY: &str = "run `agent join` on this host, which sets its data aside and adds it to the later cluster. \
        To keep this host's data instead, follow \"Two clusters\" in docs/runbooks.md";

    pub fn new(cluster: u64, successor: String, hosts: Vec<String>, since: Timestamp) -> Self {
        Self { version: FORMAT, cluster, since, successor, hosts }
    }

    /// Whether or not it is in force.
    pub fn stored(host: &Host) -> Result<Option<Self>> {
        let read = |file: File| versioned::read(PATH, &file.content, FORMAT);
        Ok(host.read(PATH)?.map(read).transpose().map_err(|error| error.with_remedy("delete that file"))?)
    }

    pub fn is_for(&self, cluster: Option<u64>) -> bool {
        cluster == Some(self.cluster)
    }

    pub fn in_force(host: &Host, local: &Local) -> Result<Option<Self>> {
        Ok(Self::stored(host)?.filter(|fence| fence.is_for(local.owner().map(|owner| owner.cluster))))
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        // The disk may be full.
        _ = host.adjust_reserve();
        host.write(PATH, &File::private(serde_json::to_vec_pretty(self)?)).map(drop)
    }

    /// Lets other machines reach the API server's port again, and keeps the record.
    pub async fn unblock_port(host: &Host) -> Result<()> {
        if host.exists(PATH)? { port_block::unblock().await } else { Ok(()) }
    }

    /// The record goes last, so that a run that is killed here is repeated.
    pub async fn lift(host: &Host) -> Result<()> {
        Self::unblock_port(host).await?;
        host.remove(PATH)
    }

    pub fn problem(&self) -> String {
        format!(
            "there have been two clusters, so this host is fenced since {:.0}: a later restore or recovery of its \
             cluster was found on {}. This host serves no other machine, and keeps its data",
            self.since, self.successor
        )
    }
}
