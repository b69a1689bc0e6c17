//! Tells the other control-plane hosts this host's status, its log and the writes in its audit log.
//! It changes nothing, and needs no quorum.

use std::{
    cell::RefCell,
    convert::Infallible,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result};
use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::{
    notifier::Notifier,
    support::{keys_change, supervise},
};
use crate::{
    base::{clock, task, within},
    fleet::{Diagnosis, peers},
    health,
    host::listener::{self, Client, Connections, Slot},
    node::{Agent, audit, history},
    pki,
};

const CONNECTIONS: usize = 256;
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);
/// Its certificate is made anew this often, long before it expires.
const ROUND: Duration = Duration::from_secs(600);
const LOG_ENTRIES: usize = 500;

/// A port that cannot be served is no reason to stop the other services.
pub async fn serve(agent: &Agent, notifier: &Notifier, address: IpAddr, port: u16) -> Infallible {
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    supervise(&format!("the status port {port} is not served"), Duration::from_secs(2), async || {
        let tls = RefCell::new(acceptor(agent)?);
        let listener = listener::listen((any, port).into()).context("cannot listen; set another statusPort")?;
        let answer = async |Client(socket), slot: &Slot| {
            let tls = tls.borrow().clone();
            // A client that hangs up, or has no certificate, is its own business.
            _ = within(CONNECTION_LIMIT, Box::pin(converse(agent, notifier, &tls, socket, slot))).await;
        };
        let connections = Connections::at_most(CONNECTIONS);
        tokio::select! {
            never = connections.serve(&listener, Vec::new(), answer) => match never {},
            failed = renew(agent, &tls) => failed,
        }
    })
    .await
}

fn acceptor(agent: &Agent) -> Result<TlsAcceptor> {
    let session = Diagnosis::find(agent)?.session;
    pki::acceptor(&pki::status_identity(&session.settings, &session.credentials, clock::now())?)
}

async fn renew(agent: &Agent, tls: &RefCell<TlsAcceptor>) -> Result<()> {
    loop {
        _ = tokio::time::timeout(ROUND, keys_change(agent)).await;
        tls.replace(acceptor(agent)?);
    }
}

async fn converse(agent: &Agent, notifier: &Notifier, tls: &TlsAcceptor, socket: TcpStream, slot: &Slot) -> Result<()> {
    let socket = tls.accept(socket).await?;
    slot.add_progress(1);
    let respond = async |path: String| {
        let (status, text) = match answer(agent, notifier, &path).await {
            Ok(Some(json)) => (StatusCode::OK, json),
            Ok(None) => (StatusCode::NOT_FOUND, String::new()),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
        };
        Response::builder().status(status).body(text)
    };
    let service = service_fn(|request| Box::pin(respond(request.uri().path().to_owned())));
    Ok(http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service).await?)
}

async fn answer(agent: &Agent, notifier: &Notifier, path: &str) -> Result<Option<String>> {
    Ok(match path {
        peers::REPORT => Some(serde_json::to_string(&health::report(&Diagnosis::find(agent)?).await)?),
        peers::ALERTS => Some(serde_json::to_string(&notifier.board())?),
        peers::LOG => {
            Some(json!({"version": peers::FORMAT, "entries": history::read(&agent.host, LOG_ENTRIES)?}).to_string())
        }
        _ if let Some(query) = path.strip_prefix(peers::CALLERS) => {
            let (host, query) = (agent.host.clone(), serde_json::from_slice(&hex::decode(query)?)?);
            let callers = task::blocking(move || audit::callers::find(&host, &query)).await??;
            Some(json!({"version": peers::FORMAT, "callers": callers}).to_string())
        }
        _ => {
            let Some(query) = path.strip_prefix(peers::WRITES) else { return Ok(None) };
            let (host, query) = (agent.host.clone(), serde_json::from_slice(&hex::decode(query)?)?);
            let writes = task::blocking(move || audit::writes(&host, &query)).await??;
            Some(json!({"version": peers::FORMAT, "writes": writes}).to_string())
        }
    })
}
