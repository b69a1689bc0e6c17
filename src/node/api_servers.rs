//! The API servers that this host's balancer knows.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Agent, Wanted};
use crate::{
    base::versioned,
    config::{Endpoint, Settings, paths},
    host::{File, Host},
};

const FORMAT: u32 = 1;

/// Those that were last seen behind the Service `kubernetes`, as `HOST:PORT`.
#[derive(Default, Serialize, Deserialize)]
pub struct Remembered {
    version: u32,
    servers: BTreeSet<String>,
}

impl Remembered {
    const PATH: &str = "/var/lib/controlplane-agent/api-servers.json";

    /// A file that cannot be read counts as none, since the servers are found again.
    fn load(host: &Host) -> Result<Self> {
        let file = host.read(Self::PATH)?;
        Ok(file.and_then(|file| versioned::read(Self::PATH, &file.content, FORMAT).ok()).unwrap_or_default())
    }

    /// One that is only restarting is missing for a while, so a server is forgotten when a new one appears.
    pub fn update(host: &Host, found: BTreeSet<String>) -> Result<()> {
        if !found.is_subset(&Self::load(host)?.servers) {
            host.write(Self::PATH, &File::private(serde_json::to_vec(&Self { version: FORMAT, servers: found })?))?;
        }
        Ok(())
    }
}

/// All that the balancer reads. It has no secret, so that the balancer needs no privilege.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Backends {
    version: u32,
    pub servers: BTreeSet<String>,
    /// The endpoint, and the hosts of a config that is not applied yet. They count while no server is ready.
    pub fallbacks: BTreeSet<String>,
    /// The cluster's CA. Another cluster's API server may have taken a remembered address.
    pub ca: String,
}

impl Backends {
    const PATH: &str = "/opt/controlplane-agent/balancer.json";

    pub fn of(agent: &Agent, settings: &Settings) -> Result<Self> {
        let listed = |settings: &Settings| {
            let nodes = settings.control_planes();
            Vec::from_iter(nodes.map(|node| Endpoint::new(&node.host, settings.api_server.port).to_string()))
        };
        let mut servers = Remembered::load(&agent.host)?.servers;
        servers.extend(listed(settings));
        let edited = Wanted::if_any(agent).ok().flatten().and_then(|file| agent.current_settings(&file).ok());
        let mut fallbacks = BTreeSet::new();
        for settings in edited.iter().chain([settings]) {
            fallbacks.extend(listed(settings).into_iter().chain([settings.endpoint.to_string()]));
        }
        let own = settings.balancer().map(|own| own.to_string());
        fallbacks.retain(|it| !servers.contains(it) && Some(it) != own.as_ref());
        let ca = agent.host.read(paths::CA_CERT)?.map(|file| String::from_utf8_lossy(&file.content).into_owned());
        Ok(Self { version: FORMAT, servers, fallbacks, ca: ca.unwrap_or_default() })
    }

    pub fn load(host: &Host) -> Result<Self> {
        Ok(versioned::read(Self::PATH, &host.require(Self::PATH)?, FORMAT)?)
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        host.write(Self::PATH, &File::public(serde_json::to_vec(self)?)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_servers_that_the_released_build_remembered_are_known() {
        let file = include_bytes!("../released/f718c52/api-servers.json");
        let remembered: Remembered = versioned::read(Remembered::PATH, file, FORMAT).unwrap();
        assert_eq!(remembered.servers, ["10.77.0.11:6443".into()].into());
    }
}
