//! Tells the other control-plane hosts this host's status, its log and the writes in its audit log.
//! It changes nothing, and needs no quorum.

use std::{
    convert::Infallible,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use http::{Response, StatusCode};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::support::{Trouble, keys_change};
use crate::{
    base::{clock, task, within},
    fleet::{Diagnosis, peers},
    health,
    node::{Agent, audit, history},
    pki,
};

const CONNECTIONS: usize = 32;
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);
/// Its certificate is made anew this often, long before it expires.
const ROUND: Duration = Duration::from_secs(600);
const LOG_ENTRIES: usize = 500;

/// A port that cannot be served is no reason to stop the other services.
pub async fn serve(agent: &Agent, address: IpAddr, port: u16) -> Infallible {
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (mut trouble, mut listener) = (Trouble::default(), None);
    loop {
        let round = async {
            let session = Diagnosis::find(agent)?.session;
            let tls = pki::acceptor(&pki::status_identity(&session.settings, &session.credentials, clock::now())?)?;
            let listener = match &mut listener {
                Some(listener) => listener,
                none => {
                    none.insert(TcpListener::bind((any, port)).await.context("cannot listen; set another statusPort")?)
                }
            };
            let connections = stream::poll_fn(|context| listener.poll_accept(context).map(Some));
            let converse = async |accepted: std::io::Result<_>| match accepted {
                // A client that hangs up, or has no certificate, is its own business.
                Ok((socket, _)) => drop(within(CONNECTION_LIMIT, converse(agent, &tls, socket)).await),
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            };
            connections
                .take_until(tokio::time::timeout(ROUND, keys_change(agent)))
                .for_each_concurrent(CONNECTIONS, converse)
                .await;
            anyhow::Ok(())
        };
        if let Err(error) = round.await {
            trouble.say(&format!("the status port {port} is not served"), &error);
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }
}

async fn converse(agent: &Agent, tls: &TlsAcceptor, socket: TcpStream) -> Result<()> {
    let respond = async |path: String| {
        let (status, text) = match answer(agent, &path).await {
            Ok(Some(json)) => (StatusCode::OK, json),
            Ok(None) => (StatusCode::NOT_FOUND, String::new()),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
        };
        Response::builder().status(status).body(text)
    };
    let service = service_fn(|request| Box::pin(respond(request.uri().path().to_owned())));
    Ok(http1::Builder::new()
        .keep_alive(false)
        .serve_connection(TokioIo::new(tls.accept(socket).await?), service)
        .await?)
}

async fn answer(agent: &Agent, path: &str) -> Result<Option<String>> {
    Ok(match path {
        peers::REPORT => Some(serde_json::to_string(&health::report(&Diagnosis::find(agent)?).await)?),
        peers::LOG => {
            Some(json!({"version": peers::FORMAT, "entries": history::read(&agent.host, LOG_ENTRIES)?}).to_string())
        }
        _ => {
            let Some(query) = path.strip_prefix(peers::WRITES) else { return Ok(None) };
            let (host, query) = (agent.host.clone(), serde_json::from_slice(&hex::decode(query)?)?);
            let writes = task::blocking(move || audit::writes(&host, &query)).await??;
            Some(json!({"version": peers::FORMAT, "writes": writes}).to_string())
        }
    })
}
