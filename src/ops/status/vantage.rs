//! A session for the tools that must work in an outage, also when the config is broken or missing.

use anyhow::Result;
use serde_json::Value;

use crate::{
    config::{Config, Identity, Role, Settings, paths, yaml},
    etcd::members::url_host,
    host::{Host, network},
    kubeadm::{
        minor,
        static_pod::{API_SERVER, ETCD},
    },
    ops::{Agent, local, session::Session},
    pki,
};

pub struct Vantage<'a> {
    pub session: Session<'a>,
    /// With `None`, the session's settings are read off the host's manifests and kubeconfigs.
    pub config: Option<Config>,
    pub config_error: Option<String>,
}

impl<'a> Vantage<'a> {
    pub fn find(agent: &'a Agent) -> Result<Self> {
        let configured =
            agent.config_if_any().and_then(|config| config.map(|c| Ok((agent.current_settings(&c)?, c))).transpose());
        let (settings, config, config_error) = match configured {
            Ok(Some((settings, config))) => (settings, Some(config), None),
            other => (deduce(agent)?, None, other.err().map(|error| format!("{error:#}"))),
        };
        Ok(Self { session: Session::new(agent, settings, pki::read(&agent.host)?)?, config, config_error })
    }
}

fn deduce(agent: &Agent) -> Result<Settings> {
    let host = &agent.host;
    let (api_server, etcd) = (local::pod(host, API_SERVER)?, local::pod(host, ETCD)?);
    let api_flag = |name| api_server.as_ref()?.flag(name);
    let etcd_flag = |name| etcd.as_ref()?.flag(name);
    let config = match endpoint(host).and_then(|endpoint| Config::minimal("kubernetes", endpoint).ok()) {
        Some(config) => config,
        None => Config::minimal("kubernetes", "localhost:6443")?,
    };
    let (ipv4, _) = network::default_addresses();
    let identity = Identity {
        hostname: host.hostname()?,
        role: Some(if api_server.is_some() || etcd.is_some() { Role::ControlPlane } else { Role::Worker }),
        // The default config is for IPv4, which the host need not have.
        ipv4: ipv4.or(Some(std::net::Ipv4Addr::LOCALHOST.into())),
        ..Identity::default()
    };
    let mut settings = config.settings(&identity, agent.installed_version()?.unwrap_or(minor::NEWEST_TESTED))?;
    let node = &mut settings.node;
    node.address = api_flag("advertise-address").and_then(|text| text.parse().ok()).unwrap_or(node.address);
    node.etcd_host = etcd_flag("advertise-client-urls").and_then(url_host).unwrap_or(node.address.to_string());
    node.etcd_name = etcd_flag("name").unwrap_or(&node.name).to_owned();
    settings.api_server.port = api_flag("secure-port").and_then(|text| text.parse().ok()).unwrap_or(6443);
    settings.etcd.data_dir = etcd_flag("data-dir").map_or(settings.etcd.data_dir, Into::into);
    Ok(settings)
}

fn endpoint(host: &Host) -> Option<String> {
    [paths::ADMIN_CONF, paths::KUBELET_CONF].into_iter().find_map(|path| {
        let kubeconfig: Value = yaml::parse(&host.require(path).ok()?).ok()?;
        Some(kubeconfig["clusters"][0]["cluster"]["server"].as_str()?.strip_prefix("https://")?.to_owned())
    })
}
