//! The long-running parts of the agent. Each is a service of the host, so that none can take another down.

use std::{os::unix::fs::MetadataExt, path::Path, time::Duration};

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::{
    base::versioned,
    config::{Role, Settings},
    host::{
        Host,
        services::{Service, ShutdownHook, runtime_dir},
    },
};

/// The services have their own copy of the agent: the one that installs them may be in a container that is about to end.
pub const PROGRAM_DIR: &str = "/opt/controlplane-agent";
pub const PROGRAM: &str = "/opt/controlplane-agent/agent";
/// What the pod network must remember across a reboot.
pub const POD_NETWORK_STATE: &str = "/var/lib/agent-pod-network";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    /// The local balancer
    Balancer,
    /// The virtual IP
    VirtualIp,
    /// The routes and the NetworkPolicies of `podNetwork: routed`
    PodNetwork,
    /// The continuous backup
    Streamer,
    /// The status port, the approver, key rotation, the fence, self-repair, reboots and notifications
    Control,
}

const NETWORK_ONLY: [&str; 5] = [
    "CapabilityBoundingSet=CAP_NET_ADMIN CAP_NET_RAW CAP_DAC_READ_SEARCH",
    "ProtectSystem=strict",
    "ProtectHome=read-only",
    "ProtectKernelModules=true",
    "OOMScoreAdjust=-999",
];

impl Part {
    /// In the order of their installation.
    pub const ALL: [Self; 5] = [Self::Balancer, Self::VirtualIp, Self::PodNetwork, Self::Streamer, Self::Control];

    pub fn service(self) -> &'static str {
        match self {
            Self::Balancer => "agent-balancer",
            Self::VirtualIp => "agent-virtual-ip",
            Self::PodNetwork => "agent-pod-network",
            Self::Streamer => "agent-streamer",
            Self::Control => "agent-serve",
        }
    }

    /// Whether the cluster's traffic depends on it.
    pub fn is_of_network(self) -> bool {
        matches!(self, Self::Balancer | Self::VirtualIp | Self::PodNetwork)
    }

    /// Whether it starts a new build by itself, and follows the config. A restart would end the clients' connections.
    pub fn replaces_itself(self) -> bool {
        matches!(self, Self::Balancer | Self::VirtualIp)
    }

    pub fn is_wanted(self, settings: &Settings) -> bool {
        let is_control_plane = settings.node.role == Role::ControlPlane;
        match self {
            Self::Balancer => settings.has_local_balancer,
            Self::VirtualIp => is_control_plane && settings.virtual_ip.is_some(),
            Self::PodNetwork => settings.routes_pods,
            // It stands by also without `continuous`, which counts as soon as it is in the config.
            Self::Streamer => is_control_plane,
            Self::Control => {
                is_control_plane
                    || settings.has_local_balancer
                    || settings.routes_pods
                    || settings.approves_kubelets()
                    || settings.recovery.repairs_itself
                    || settings.reboot_window.is_some()
                    || settings.status_port.is_some()
            }
        }
    }

    pub fn definition(self, settings: &Settings) -> Service {
        let (name, description) = match self {
            Self::Balancer => ("balancer", "The local balancer"),
            Self::VirtualIp => ("virtual-ip", "The virtual IP"),
            Self::PodNetwork => ("pod-network", "The pod network"),
            Self::Streamer => ("streamer", "The continuous backup"),
            Self::Control => ("control", "The status port, approver and fence"),
        };
        Service {
            name: self.service(),
            description: format!("{description} of controlplane-agent"),
            command: [PROGRAM, "serve", "--part", name].map(String::from).into(),
            confinement: self.confinement(settings),
        }
    }

    fn confinement(self, settings: &Settings) -> Vec<&'static str> {
        match self {
            Self::Balancer => vec![
                "DynamicUser=true",
                "CapabilityBoundingSet=",
                "ProtectHome=true",
                "LimitNOFILE=65536",
                "OOMScoreAdjust=-1000",
            ],
            Self::VirtualIp => NETWORK_ONLY.into(),
            Self::PodNetwork => {
                let own = [
                    "ExecStartPre=+/bin/mkdir -p /etc/cni/net.d",
                    "ReadWritePaths=-/etc/cni/net.d /run",
                    "StateDirectory=agent-pod-network",
                ];
                [&NETWORK_ONLY[..], &own].concat()
            }
            Self::Streamer => {
                let repository = settings.backup.as_ref().map_or("", |it| it.repository.trim_start_matches("local:"));
                let is_in_system = ["/usr", "/etc", "/boot"].iter().any(|it| Path::new(repository).starts_with(it));
                let system = (!is_in_system).then_some("ProtectSystem=full");
                ["MemoryMax=50%", "OOMScoreAdjust=500"].into_iter().chain(system).collect()
            }
            Self::Control => Vec::new(),
        }
    }

    pub fn heartbeat_path(self) -> String {
        format!("{}/heartbeat.json", runtime_dir(self.service()))
    }

    /// `None` if it does not run, or hangs.
    pub fn heartbeat(self, host: &Host) -> Result<Option<Heartbeat>> {
        let path = self.heartbeat_path();
        let Some(file) = host.read(&path)? else { return Ok(None) };
        let heartbeat: Heartbeat = versioned::read(&path, &file.content, Heartbeat::FORMAT)?;
        Ok((uptime()?.saturating_sub(heartbeat.uptime) < Heartbeat::LATE).then_some(heartbeat))
    }

    /// Whether it runs, and is the build that is installed.
    pub fn is_current(self, host: &Host) -> Result<bool> {
        let Some(heartbeat) = self.heartbeat(host)? else { return Ok(false) };
        Ok(Build::of(&host.locate(PROGRAM)?).is_ok_and(|installed| installed == heartbeat.build))
    }
}

/// On a control-plane host.
pub fn shutdown_hook() -> ShutdownHook {
    let needs = ["containerd", "crio", Part::VirtualIp.service(), Part::Streamer.service()];
    ShutdownHook { name: "agent-hand-over", command: format!("{PROGRAM} maintenance hand-over"), needs: needs.into() }
}

/// Tells one copy of the program from the one that replaces it, without reading either.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Build {
    bytes: u64,
    modified: (i64, i64),
}

impl Build {
    pub fn of(program: &Path) -> std::io::Result<Self> {
        let file = program.metadata()?;
        Ok(Self { bytes: file.len(), modified: (file.mtime(), file.mtime_nsec()) })
    }
}

/// What a part writes every second, from the thread that does its work.
#[derive(Debug, Serialize, Deserialize)]
pub struct Heartbeat {
    version: u32,
    uptime: Duration,
    build: Build,
    /// What keeps failing.
    pub troubles: Vec<String>,
}

impl Heartbeat {
    const FORMAT: u32 = 1;
    const LATE: Duration = Duration::from_secs(6);

    pub fn now(build: Build, troubles: Vec<String>) -> Result<Self> {
        Ok(Self { version: Self::FORMAT, uptime: uptime()?, build, troubles })
    }
}

/// The same for every process of the host, whatever its wall clock does.
fn uptime() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_MONOTONIC)?.into())
}
