//! Asking the agent on another control-plane host, at its status port.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};

use super::Session;
use crate::{
    base::{clock, versioned, within},
    cluster::{Api, Credentials},
    config::Endpoint,
    host::network::{self, Port},
    node::audit,
    pki,
};

/// Of each answer.
pub const FORMAT: u32 = 1;
pub const REPORT: &str = "/report";
pub const ALERTS: &str = "/alerts";
pub const LOG: &str = "/log";
/// An `audit::Query` follows, as JSON in hex.
pub const WRITES: &str = "/writes/";

/// An `audit::callers::Query` follows in the same way.
pub const CALLERS: &str = "/callers/";

#[derive(Deserialize)]
pub struct Callers {
    pub callers: Vec<audit::callers::Caller>,
}

pub fn callers(query: &audit::callers::Query) -> String {
    format!("{CALLERS}{}", hex::encode(serde_json::json!(query).to_string()))
}

#[derive(Deserialize)]
pub struct Writes {
    pub writes: Vec<audit::Write>,
}

pub fn writes(query: &audit::Query) -> String {
    format!("{WRITES}{}", hex::encode(serde_json::json!(query).to_string()))
}

/// For a host that may be long gone.
pub const KNOCK: Duration = Duration::from_millis(400);
const ANSWER: Duration = Duration::from_millis(2500);

impl Session {
    pub async fn ask_peer<T: DeserializeOwned>(&self, host: &str, path: &str) -> Result<T> {
        let server = Endpoint::new(host, self.settings.status_port.context("statusPort is off in the config")?);
        let port = network::probe(&server, KNOCK).await;
        ensure!(port != Port::Closed, "no agent listens at {server}; `agent up` on that host starts it");
        ensure!(port != Port::Silent, "{server} does not answer; the host is down, or a firewall blocks that port");
        let identity = pki::etcd_identity(&self.credentials, clock::now())?;
        let answer =
            within(ANSWER, async { Api::new(&server, &Credentials::Certificate(&identity)).await?.text(path).await });
        Ok(versioned::read(&format!("the answer of {server}"), answer.await?.as_bytes(), FORMAT)?)
    }
}
