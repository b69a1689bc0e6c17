//! A session for the tools that must work in an outage, also when the config is broken or missing.

use anyhow::Result;
use serde_json::Value;

use super::Session;
use crate::{
    config::{Config, Identity, Role, Settings, paths, yaml},
    etcd::members::url_host,
    host::{Host, network},
    kubeadm::{
        minor,
        static_pod::{API_SERVER, ETCD},
    },
    node::{Agent, Applied, Wanted, identity, running},
    pki,
};

pub struct Diagnosis {
    /// By the applied config. Without any config, its settings are read from the host's manifests and kubeconfigs.
    pub session: Session,
    pub has_config: bool,
    pub wanted: Option<Wanted>,
    pub config_error: Option<String>,
}

impl Diagnosis {
    /// A worker that has joined by ticket, or by stock kubeadm, may have no config.
    pub fn worker_without_config(agent: &Agent) -> Result<Option<Session>> {
        let is_joined = agent.host.exists(paths::KUBELET_CONF)? && !agent.host.exists(pki::API_SERVER_CERT)?;
        if !is_joined || agent.options.role == Some(Role::ControlPlane) || Applied::if_any(agent)?.is_some() {
            return Ok(None);
        }
        Ok(Some(Self::find(agent)?.session))
    }

    pub fn find(agent: &Agent) -> Result<Self> {
        let check = |wanted: Wanted| agent.current_settings(&wanted).map(|_| wanted);
        let (wanted, config_error) = match Wanted::if_any(agent).and_then(|wanted| wanted.map(check).transpose()) {
            Ok(wanted) => (wanted, None),
            Err(error) => (None, Some(format!("{error:#}"))),
        };
        let applied = Applied::if_any(agent).ok().flatten().and_then(|applied| applied.settings(agent).ok());
        let has_config = applied.is_some();
        let session = Session::new(agent, applied.map_or_else(|| deduce(agent), Ok)?, pki::read(&agent.host)?)?;
        Ok(Self { session, has_config, wanted, config_error })
    }
}

fn deduce(agent: &Agent) -> Result<Settings> {
    let host = &agent.host;
    let (api_server, etcd) = (running::pod(host, API_SERVER)?, running::pod(host, ETCD)?);
    let api_flag = |name| api_server.as_ref()?.flag(name);
    let etcd_flag = |name| etcd.as_ref()?.flag(name);
    let config = match endpoint(host).and_then(|endpoint| Config::minimal("kubernetes", endpoint).ok()) {
        Some(config) => config,
        None => Config::minimal("kubernetes", "localhost:6443")?,
    };
    let (ipv4, _) = network::default_addresses();
    let identity = Identity {
        hostname: host.hostname()?,
        registered: identity::registered_name(host)?,
        role: Some(if api_server.is_some() || etcd.is_some() { Role::ControlPlane } else { Role::Worker }),
        // The default config is for IPv4, which the host need not have.
        ipv4: ipv4.or(Some(std::net::Ipv4Addr::LOCALHOST.into())),
        ..Identity::default()
    };
    let mut settings = config.settings(&identity, running::version(&agent.host)?.unwrap_or(minor::NEWEST_TESTED))?;
    let node = &mut settings.node;
    node.address = api_flag("advertise-address").and_then(|text| text.parse().ok()).unwrap_or(node.address);
    node.etcd_host = etcd_flag("advertise-client-urls").and_then(url_host).unwrap_or(node.address.to_string());
    node.etcd_name = etcd_flag("name").unwrap_or(&node.name).to_owned();
    settings.api_server.port = api_flag("secure-port").and_then(|text| text.parse().ok()).unwrap_or(6443);
    settings.etcd = running::etcd_folders(host, &settings.etcd)?;
    Ok(settings)
}

fn endpoint(host: &Host) -> Option<String> {
    [paths::ADMIN_CONF, paths::KUBELET_CONF].into_iter().find_map(|path| {
        let kubeconfig: Value = yaml::parse(&host.require(path).ok()?).ok()?;
        Some(kubeconfig["clusters"][0]["cluster"]["server"].as_str()?.strip_prefix("https://")?.to_owned())
    })
}
