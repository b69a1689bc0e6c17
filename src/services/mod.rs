//! What runs for long, under `agent serve`.

pub mod approver;
mod status_port;
mod streamer;

use std::convert::Infallible;

use anyhow::Result;
use futures::future::pending;

use crate::{fleet::Diagnosis, node::Agent, steps};

/// The streamer follows the config by itself. An upgrade that changes which of the others run restarts the service.
pub async fn serve(agent: &Agent) -> Result<Infallible> {
    let session = Diagnosis::find(agent)?.session;
    session.require_control_plane("serve")?;
    let settings = session.settings;
    let approver = async { if steps::approves(&settings) { approver::watch(agent).await } else { pending().await } };
    let status_port = async {
        match settings.status_port {
            Some(port) => status_port::serve(agent, settings.node.address, port).await,
            None => pending().await,
        }
    };
    tokio::select! {
        biased;
        never = Box::pin(streamer::serve(agent)) => match never {},
        ended = approver => ended,
        never = status_port => match never {},
    }
}
