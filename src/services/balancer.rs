//! A TCP balancer for the API servers on this host's loopback. It passes TLS through, and so holds no credential.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::future::join_all;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::support::Trouble;
use crate::{
    base::{versioned, within},
    cluster::{Api, Credentials, answered, complaint_in},
    config::{Endpoint, Settings},
    fleet::Session,
    host::File,
    node::Agent,
};

const REMEMBERED: &str = "/var/lib/controlplane-agent/api-servers.json";
const FORMAT: u32 = 1;
const CHECK: Duration = Duration::from_secs(1);
const DISCOVERY: Duration = Duration::from_secs(15);
/// The connections to a server that has been silent for this long are closed, so that clients dial again.
const DEAD: Duration = Duration::from_secs(5);

#[derive(Default, Serialize, Deserialize)]
struct Remembered {
    version: u32,
    servers: BTreeSet<String>,
}

#[derive(Clone)]
struct Server {
    endpoint: Endpoint,
    api: Api,
    is_ready: bool,
    last_heard: Instant,
    hang_up: Arc<Notify>,
}

/// By `HOST:PORT`.
#[derive(Clone, Default)]
struct Servers(Arc<Mutex<BTreeMap<String, Server>>>);

impl Servers {
    fn with<T>(&self, work: impl FnOnce(&mut BTreeMap<String, Server>) -> T) -> T {
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The listed ones stay, in case all that were remembered have been replaced.
    async fn set(&self, settings: &Settings, found: &BTreeSet<String>) -> Result<()> {
        let listed = settings.control_planes().map(|node| Endpoint::new(&node.host, settings.api_server.port));
        let all = Vec::from_iter(listed.chain(found.iter().filter_map(|server| server.parse().ok())));
        let all = if all.is_empty() { vec![settings.endpoint.clone()] } else { all };
        self.with(|servers| servers.retain(|_, server| all.contains(&server.endpoint)));
        for endpoint in all.into_iter().filter(|it| !self.with(|servers| servers.contains_key(&it.to_string()))) {
            let api = Api::new(&endpoint, &Credentials::Unverified).await?;
            let server = Server { endpoint, api, is_ready: false, last_heard: Instant::now(), hang_up: Arc::default() };
            self.with(|servers| servers.insert(server.endpoint.to_string(), server));
        }
        Ok(())
    }

    async fn check(&self) {
        let check = async |(name, server): (String, Server)| {
            let answer = within(CHECK * 2, server.api.ready()).await;
            let is_heard = answer.as_ref().err().is_none_or(|error| complaint_in(error).is_some());
            // Where anonymous requests are off, an answer is all that can be had.
            let is_closed =
                |error| answered(&error, StatusCode::UNAUTHORIZED) || answered(&error, StatusCode::FORBIDDEN);
            let is_ready = answer.err().is_none_or(is_closed);
            if !is_heard && server.last_heard.elapsed() > DEAD && self.with(|all| all.values().any(|it| it.is_ready)) {
                server.hang_up.notify_waiters();
            }
            let last_heard = if is_heard { Instant::now() } else { server.last_heard };
            self.with(|all| all.get_mut(&name).map(|known| *known = Server { is_ready, last_heard, ..server }));
        };
        join_all(self.with(|servers| servers.clone()).into_iter().map(check)).await;
    }

    async fn pass_on(self, mut client: TcpStream, turn: usize) -> std::io::Result<()> {
        let mut servers = self.with(|servers| Vec::from_iter(servers.values().cloned()));
        let count = servers.len().max(1);
        servers.rotate_left(turn % count);
        servers.sort_by_key(|server| !server.is_ready);
        for Server { endpoint, hang_up, .. } in servers {
            let Ok(Ok(mut server)) = timeout(CHECK, TcpStream::connect((endpoint.host, endpoint.port))).await else {
                continue;
            };
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            return tokio::select! {
                copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied.map(drop),
                () = hang_up.notified() => Ok(()),
            };
        }
        Ok(())
    }
}

/// The addresses behind the Service `kubernetes`.
async fn discover(agent: &Agent, own: &Endpoint) -> Result<BTreeSet<String>> {
    let api = Session::open(agent)?.api_at(own).await?;
    let slice: Option<Value> =
        api.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes").await?;
    let slice = slice.context("the Service kubernetes has no endpoints")?;
    let port = serde_json::from_value(slice["ports"][0]["port"].clone())?;
    let addresses = slice["endpoints"].as_array().into_iter().flatten().filter_map(|it| it["addresses"][0].as_str());
    Ok(addresses.map(|address| Endpoint::new(address, port).to_string()).collect())
}

/// A port that is taken is no reason to stop the other services.
pub async fn serve(agent: &Agent, settings: &Settings, own: Endpoint) -> Infallible {
    let mut trouble = Trouble::default();
    loop {
        trouble.report("the balancer does not run", Box::pin(run(agent, settings, &own)).await);
        sleep(CHECK).await;
    }
}

async fn run(agent: &Agent, settings: &Settings, own: &Endpoint) -> Result<Infallible> {
    let listener =
        TcpListener::bind((&*own.host, own.port)).await.with_context(|| format!("cannot listen at {own}"))?;
    let file = agent.host.read(REMEMBERED)?.and_then(|file| versioned::read(REMEMBERED, &file.content, FORMAT).ok());
    let (mut known, servers) = (file.unwrap_or_else(Remembered::default).servers, Servers::default());
    servers.set(settings, &known).await?;
    let accepting = async {
        // Hosts start at different servers.
        let mut turn = usize::from(crate::pki::random(1)[0]);
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(servers.clone().pass_on(client, turn))),
                Err(_) => sleep(CHECK).await,
            }
            turn = turn.wrapping_add(1);
        }
    };
    let checking = async {
        loop {
            servers.check().await;
            sleep(CHECK).await;
        }
    };
    let discovering = async {
        let mut trouble = Trouble::default();
        loop {
            let round = async {
                let found = discover(agent, own).await?;
                // One that is only restarting is missing for a while, so a server is forgotten when a new one appears.
                known = if found.is_subset(&known) { std::mem::take(&mut known) } else { found };
                servers.set(settings, &known).await?;
                let remembered = Remembered { version: FORMAT, servers: known.clone() };
                agent.host.write(REMEMBERED, &File::private(serde_json::to_vec(&remembered)?))
            };
            trouble.report("the list of API servers is not kept up to date", Box::pin(round).await);
            sleep(DISCOVERY).await;
        }
    };
    tokio::select! {
        never = accepting => never,
        never = checking => never,
        never = discovering => never,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_servers_that_the_released_build_remembered_are_known() {
        let file = include_bytes!("../released/f718c52/api-servers.json");
        let remembered: Remembered = versioned::read(REMEMBERED, file, FORMAT).unwrap();
        assert_eq!(remembered.servers, ["10.77.0.11:6443".into()].into());
    }
}
