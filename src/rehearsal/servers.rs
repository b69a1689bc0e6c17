//! What the two servers need in the rehearsal's folder, and how they start.

use std::path::PathBuf;

use anyhow::{Context, Result};
use etcd_client::{AlarmAction, AlarmOptions, AlarmType, Client};

use crate::{
    cluster::throwaway::ThrowawayApi,
    etcd::throwaway::Throwaway,
    host::{File, Host},
    kubeadm::static_pod::{API_SERVER, ETCD, StaticPod},
    node::rehearsal::DIR,
};

/// Where a throwaway etcd in the rehearsal's folder has its data.
pub const DATA_DIR: &str = "/var/lib/controlplane-agent/rehearsal/data";
const FLAGS: &str = "flags.json";
const ENCRYPTION: &str = "encryption.yaml";
/// The API server's flags that decide what it serves and how it reads the data.
const KEPT_FLAGS: [&str; 7] = [
    "emulated-version",
    "etcd-prefix",
    "feature-gates",
    "runtime-config",
    "service-cluster-ip-range",
    "service-node-port-range",
    "allow-privileged",
];

/// `real` is the API server that a real restore would start, and `encryption` is its encryption config.
pub fn configure(host: &Host, real: &StaticPod, encryption: Option<Vec<u8>>) -> Result<()> {
    let mut flags = Vec::from_iter(KEPT_FLAGS.iter().filter_map(|name| Some(format!("--{name}={}", real.flag(name)?))));
    if let Some(config) = encryption {
        host.write(format!("{DIR}/{ENCRYPTION}"), &File::private(config))?;
        flags.push(format!("--encryption-provider-config={ENCRYPTION}"));
    }
    host.write(format!("{DIR}/{FLAGS}"), &File::private(serde_json::to_vec(&flags)?)).map(drop)
}

/// All that the isolated thread needs to start them.
pub struct Servers {
    pub dir: PathBuf,
    flags: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Ports {
    pub etcd: u16,
    pub api: u16,
}

impl Servers {
    pub fn find(host: &Host) -> Result<Self> {
        let path = format!("{DIR}/{FLAGS}");
        let flags = serde_json::from_slice(&host.require(&path)?).with_context(|| format!("{path} is damaged"))?;
        Ok(Self { dir: host.locate(DIR)?, flags })
    }

    /// What the API server's keys begin with in etcd.
    pub fn prefix(&self) -> &str {
        let own = self.flags.iter().find_map(|flag| flag.strip_prefix("--etcd-prefix="));
        own.unwrap_or("/registry").trim_end_matches('/')
    }

    pub async fn start_etcd(&self, ports: Ports) -> Result<(Throwaway, Client)> {
        let mut etcd = Throwaway::prepare(self.dir.join(ETCD), &self.dir)?.with_client_port(ports.etcd);
        // Unlike a drill's, this data is used again, also after a power cut.
        let mut client = etcd.start(&["--unsafe-no-fsync=false"]).await?;
        // A snapshot carries the alarms of its cluster. A real restore clears them too.
        for alarm in client.alarm(AlarmAction::Get, AlarmType::None, None).await?.alarms() {
            let mut options = AlarmOptions::new();
            options.with_member(alarm.member_id());
            client.alarm(AlarmAction::Deactivate, alarm.alarm(), Some(options)).await?;
        }
        Ok((etcd, client))
    }

    pub async fn start_api(&self, ports: Ports, etcd: &Throwaway) -> Result<ThrowawayApi> {
        ThrowawayApi::start(&self.dir.join(API_SERVER), ports.api, &self.flags, etcd, &self.dir).await
    }
}
