//! While one member's host is in maintenance, no other member is taken down.

use anyhow::Result;

use super::Session;
use crate::{
    base::{Refusal, clock},
    etcd::{Cluster, records::MaintenanceRecord},
};

impl Session {
    /// That of a host which is no member any more counts for nothing.
    pub async fn permits(&self, cluster: &Cluster) -> Result<Vec<MaintenanceRecord>> {
        // No permit can be returned then, and the way out of that alarm must stay open.
        if cluster.has_corruption() {
            return Ok(Vec::new());
        }
        let mut permits = self.etcd()?.store(cluster).all::<MaintenanceRecord>().await?;
        permits.retain(|permit| cluster.members.iter().any(|member| member.name == permit.member));
        Ok(permits)
    }

    pub async fn require_no_maintenance_elsewhere(&self, cluster: &Cluster) -> Result<()> {
        let own = &self.settings.node.etcd_name;
        let Some(other) = self.permits(cluster).await?.into_iter().find(|it| it.member != *own) else { return Ok(()) };
        let (node, age) = (other.node, clock::age(other.since));
        Err(Refusal::temporary(format!(
            "{node} has been in maintenance for {age}, so no other member may go down; when its work is done, run \
             `agent maintenance end` on {node}"
        ))
        .into())
    }
}
