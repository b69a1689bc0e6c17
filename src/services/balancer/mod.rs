//! A TCP balancer for the API servers on this host's loopback. It passes TLS through, and so holds no credential.

mod connection;
mod handover;
mod servers;

use std::{convert::Infallible, net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::time::sleep;

use self::{
    connection::{Connection, Relay},
    handover::Inherited,
};
use super::{
    heartbeat,
    support::{Trouble, supervise},
};
use crate::{
    config::BALANCER_PORT,
    host::{
        Host,
        listener::{self, Connections, Slot},
    },
};

const MOST_CONNECTIONS: u64 = 16_384;
/// For the health checks and the files.
const SPARE_DESCRIPTORS: u64 = 256;

/// Each connection takes two descriptors.
fn connection_limit() -> Result<usize> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    Ok((most.saturating_sub(SPARE_DESCRIPTORS) / 2).clamp(16, MOST_CONNECTIONS).try_into()?)
}

pub async fn serve(host: &Host) -> Infallible {
    let (relay, mut inherited) = (Relay::default(), Inherited::take());
    supervise("the balancer does not run", Duration::from_millis(50), async || {
        let Inherited { listener, connections } = std::mem::replace(&mut inherited, Ok(Inherited::default()))?;
        let listener = match listener {
            Some(listener) => listener,
            None => listener::listen((Ipv4Addr::LOCALHOST, BALANCER_PORT).into())
                .with_context(|| format!("cannot listen at port {BALANCER_PORT}"))?,
        };
        let limit = Connections::at_most(connection_limit()?);
        let carry = async |connection: Connection, slot: &Slot| drop(relay.carry(connection, slot).await);
        let updating = async {
            let mut trouble = Trouble::default();
            loop {
                heartbeat::new_build().await;
                trouble.report("the balancer is not updated", handover::to_new_build(&listener, &relay.connections()));
                sleep(Duration::from_secs(5)).await;
            }
        };
        tokio::select! {
            // The inherited connections are taken up before anything can hand them over again.
            biased;
            never = limit.serve(&listener, connections, carry) => match never {},
            never = relay.servers.keep_checking(host) => match never {},
            never = updating => never,
        }
    })
    .await
}
