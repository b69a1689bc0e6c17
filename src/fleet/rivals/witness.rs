//! What an API server can tell of its cluster, where etcd cannot be asked: behind the endpoint, or after a rotation.

use std::time::Duration;

use anyhow::{Context, Result};
use http::StatusCode;
use serde_json::Value;

use crate::{
    base::within,
    cluster::{Api, Credentials, answered, records::CLUSTER_INFO},
    config::Endpoint,
    fleet::Session,
};

/// A list has the current revision. This one is short, and the default audit policy does not log it.
const ANY_LIST: &str = "/apis/coordination.k8s.io/v1/namespaces/default/leases?limit=1";
const PATIENCE: Duration = Duration::from_secs(2);

/// An API server whose certificate names this cluster's endpoint, and comes from this host's CA. After a rotation the
/// cross certificate proves that.
pub struct Witness {
    pub server: Endpoint,
    /// Its etcd has quorum, and at least this revision.
    pub revision: i64,
    api: Api,
}

impl Witness {
    pub async fn ask(session: &Session, server: Endpoint) -> Result<Self> {
        let (identity, name) = (session.api_identity()?, &session.settings.endpoint.host);
        let api = Api::with_server_name(&server, name, &Credentials::Certificate(identity)).await?;
        let revision = match revision_of(&api, ANY_LIST).await {
            // It has dropped this host's CA. That rotation has written the one object that anybody may read.
            Err(error) if answered(&error, StatusCode::UNAUTHORIZED) => {
                let anonymous = Credentials::Anonymous { ca: &identity.ca };
                revision_of(&Api::with_server_name(&server, name, &anonymous).await?, CLUSTER_INFO).await?
            }
            other => other?,
        };
        Ok(Self { server, revision, api })
    }

    /// The addresses of its control-plane hosts, if it tells them.
    pub async fn hosts(&self) -> Vec<String> {
        let nodes = within(PATIENCE, self.api.control_plane_nodes()).await.unwrap_or_default();
        nodes.iter().filter_map(|node| node.addresses.first().map(ToString::to_string)).collect()
    }
}

async fn revision_of(api: &Api, path: &str) -> Result<i64> {
    let object: Value = within(PATIENCE, api.get(path)).await?.context("it does not exist")?;
    Ok(object["metadata"]["resourceVersion"].as_str().context("it has no resourceVersion")?.parse()?)
}
