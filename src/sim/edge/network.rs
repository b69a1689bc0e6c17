//! Connections between the simulated hosts.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::time::sleep;

use super::Edge;
use crate::{
    config::Endpoint,
    host::network::Port,
    sim::{
        events::OTHER_ENDPOINT,
        world::{ENDPOINT, with},
    },
};

pub const REFUSED: &str = "Connection refused (os error 111)";

/// What a connection to a port finds.
enum Reached {
    Listener(usize),
    Refused,
    Nothing,
}

impl Edge {
    pub fn default_addresses(self) -> (Option<IpAddr>, Option<IpAddr>) {
        (self.with(|world, own| world.machines[own].address.parse().ok()), None)
    }

    pub fn is_own_address(self, address: IpAddr) -> bool {
        self.default_addresses().0 == Some(address)
    }

    pub fn has_visitor(self) -> Result<bool> {
        Ok(self.with(|world, own| !world.machines[own].is_cut))
    }

    pub fn block_port(self, port: Option<u16>) -> Result<()> {
        self.with(|world, own| world.machines[own].blocked_port = port);
        Ok(())
    }

    /// No simulated host holds a virtual IP.
    pub fn give_up_address(self, _address: IpAddr) -> Result<()> {
        Ok(())
    }

    /// The endpoint leads to any API server that is ready.
    async fn connect(self, server: &Endpoint) -> Reached {
        self.request(|world, own| {
            if world.runs[self.0].is_rehearsal() && server.host != world.machines[own].address {
                world.violate(format!("a rehearsal has contacted {}", server.host));
            }
            // Whoever restores to a new endpoint also moves the load balancer there.
            let is_moved = server.host == OTHER_ENDPOINT && world.has_applied(OTHER_ENDPOINT);
            if (server.host == ENDPOINT || is_moved) && !world.machines[own].is_cut {
                let is_behind_it = |index: &usize| {
                    let machine = &world.machines[*index];
                    machine.blocked_port.is_none() && world.reach(own, &machine.address).is_some()
                };
                let ready =
                    (0..world.machines.len()).filter(is_behind_it).find(|index| world.ready_api(*index).is_some());
                return ready.map_or(Reached::Refused, Reached::Listener);
            }
            match world.reach(own, &server.host) {
                Some(machine) if machine != own && world.machines[machine].blocked_port == Some(server.port) => {
                    Reached::Nothing
                }
                Some(machine) if world.listens(machine, server.port) => Reached::Listener(machine),
                Some(_) => Reached::Refused,
                None => Reached::Nothing,
            }
        })
        .await
    }

    /// The host that has accepted the connection.
    pub(in crate::sim) async fn dial(self, url: &str) -> Result<(usize, u16)> {
        let server: Endpoint = url.split("//").last().unwrap_or(url).parse().map_err(anyhow::Error::msg)?;
        match self.connect(&server).await {
            Reached::Listener(machine) => Ok((machine, server.port)),
            Reached::Refused => bail!(REFUSED),
            Reached::Nothing => {
                sleep(Duration::from_secs(2)).await;
                bail!("the connection timed out")
            }
        }
    }

    pub async fn probe(self, server: &Endpoint, limit: Duration) -> Port {
        match self.connect(server).await {
            Reached::Listener(_) => Port::Open,
            Reached::Refused => Port::Closed,
            Reached::Nothing => {
                sleep(limit).await;
                Port::Silent
            }
        }
    }

    pub async fn presented(self, server: &Endpoint) -> Result<Vec<u8>> {
        let (index, port) = self.dial(&server.url()).await?;
        let certificate = with(|world| {
            let machine = &world.machines[index];
            let of_pod = machine.pods.values().find_map(|pod| pod.certificates.get(&port).cloned());
            of_pod.or_else(|| machine.kubelet.as_ref()?.certificate.clone())
        });
        Ok(pem::parse(certificate.context("it has no certificate")?.content)?.into_contents())
    }

    pub async fn accepts_client(self, server: &Endpoint, chain: &[u8]) -> Result<bool> {
        let (machine, _) = self.dial(&server.url()).await?;
        Ok(with(|world| world.etcd_accepts(machine, chain)))
    }
}
