//! The leases by which the controller managers and the schedulers choose a leader.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;

use super::Api;

#[derive(Clone, Debug)]
pub struct Leader {
    /// Its host name, `_`, and a UUID of the process.
    pub identity: String,
    pub since: Timestamp,
    pub renewed: Timestamp,
    version: Option<String>,
}

impl Leader {
    pub fn is_on(&self, hostname: &str) -> bool {
        self.identity.rsplit_once('_').is_some_and(|(host, _)| host.eq_ignore_ascii_case(hostname))
    }
}

fn path(component: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{component}")
}

impl Api {
    pub async fn leader(&self, component: &str) -> Result<Option<Leader>> {
        let held = |Lease { metadata, spec }| {
            let spec = spec?;
            Some(Leader {
                identity: spec.holder_identity.filter(|identity| !identity.is_empty())?,
                since: spec.acquire_time?.0,
                renewed: spec.renew_time?.0,
                version: metadata.resource_version,
            })
        };
        Ok(self.get(&path(component)).await?.and_then(held))
    }

    /// For a leader that is known to be dead, so that its successor need not wait. It fails if that one has renewed.
    pub async fn depose(&self, component: &str, leader: &Leader) -> Result<()> {
        let patch = json!({"metadata": {"resourceVersion": leader.version}, "spec": {"holderIdentity": ""}});
        self.merge(&path(component), &patch).await.map(drop)
    }
}
