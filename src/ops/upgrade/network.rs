//! Whether a change to the cluster's own network would cut anything off.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;

use crate::{
    base::refuse_unless,
    config::Settings,
    fleet::Session,
    host::{links, network},
    node::{
        Applied, fixed,
        inspection::{self, Purpose},
    },
};

pub async fn check_change(session: &Session) -> Result<()> {
    let Session { agent, settings: new, .. } = session;
    let Ok(old) = Applied::read(agent).and_then(|applied| applied.settings(agent)) else { return Ok(()) };
    fixed::check_virtual_ip(&old, new)?;
    if inspection::changes_network(&old, new) {
        inspection::require_fit(&agent.host, new, Purpose::Change).await?;
    }
    // An endpoint that stays is now served by something else.
    let is_dropped = |it: &IpAddr| !virtual_ips(new).contains(it) && new.endpoint.host != it.to_string();
    for address in virtual_ips(&old).into_iter().filter(is_dropped).filter(|it| links::holds(*it)) {
        let clients = clients_of(session, address).await?;
        refuse_unless!(
            clients.is_empty(),
            "{address} would no longer be served, and is still used from {}. First apply a config that has the new \
             endpoint and keeps {address}, as virtualIP or under apiServer.extraSANs, to every host; and move any \
             other client",
            Vec::from_iter(clients).join(", ")
        );
    }
    Ok(())
}

fn virtual_ips(settings: &Settings) -> BTreeSet<IpAddr> {
    settings.extra_addresses().filter(|_| settings.virtual_ip.is_some()).collect()
}

/// Without the control-plane hosts, which watch every virtual IP.
async fn clients_of(session: &Session, address: IpAddr) -> Result<BTreeSet<String>> {
    session.discover().await;
    let (control_planes, own) = (session.other_hosts(), session.settings.node.address);
    let visits = network::visits()?.into_iter();
    let visits = visits.filter(|it| it.to == (address, session.settings.api_server.port).into() && it.from != own);
    Ok(visits.map(|visit| visit.from.to_string()).filter(|client| !control_planes.contains(client)).collect())
}
