//! Tells the local balancer which API servers there are.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use serde_json::Value;

use super::support::{keys_change, supervise};
use crate::{
    config::Endpoint,
    fleet::Session,
    node::{
        Agent,
        api_servers::{Backends, Remembered},
    },
};

const INTERVAL: Duration = Duration::from_secs(15);

/// The addresses behind the Service `kubernetes`.
async fn discover(session: &Session) -> Result<BTreeSet<String>> {
    let api = session.api_at(&session.settings.balancer().context("the balancer is off")?).await?;
    let slice: Option<Value> =
        api.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes").await?;
    let slice = slice.context("the Service kubernetes has no endpoints")?;
    let port = serde_json::from_value(slice["ports"][0]["port"].clone())?;
    let addresses = slice["endpoints"].as_array().into_iter().flatten().filter_map(|it| it["addresses"][0].as_str());
    Ok(addresses.map(|address| Endpoint::new(address, port).to_string()).collect())
}

pub async fn serve(agent: &Agent) -> Infallible {
    supervise("the list of API servers is not kept up to date", INTERVAL / 5, async || {
        let session = Session::open(agent)?;
        let publish = || Backends::of(agent, &session.settings)?.save(&agent.host);
        // First of all, since an edit to the config may be the only way to a server.
        publish()?;
        Remembered::update(&agent.host, discover(&session).await?)?;
        publish()?;
        _ = tokio::time::timeout(INTERVAL, keys_change(agent)).await;
        Ok(())
    })
    .await
}
