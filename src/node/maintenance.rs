//! Whether this host is in maintenance, and whether its distribution asks for a reboot.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    base::{clock, versioned},
    host::{File, Host, process::Run},
};

pub const PATH: &str = "/var/lib/controlplane-agent/maintenance.json";
const FORMAT: u32 = 1;
/// These two are in memory, so a reboot deletes them.
const NOT_REBOOTED: &str = "/run/controlplane-agent/not-rebooted";
/// `agent reboot` has yet to do this host. It holds a hash of that run's options.
pub const DUE: &str = "/run/controlplane-agent/reboot-due";
/// When the agent last asked for a reboot.
const LAST_REBOOT: &str = "/var/lib/controlplane-agent/last-reboot";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum End {
    /// By `agent maintenance end`.
    ByCommand,
    /// By the host's service, once the host is back.
    AfterReboot,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Maintenance {
    version: u32,
    pub since: Timestamp,
    pub end: End,
    /// A Node with no network plugin never is, and cannot be expected to be afterwards.
    pub was_ready: bool,
}

impl Maintenance {
    pub fn new(end: End, was_ready: bool) -> Self {
        Self { version: FORMAT, since: clock::now(), end, was_ready }
    }

    pub fn load(host: &Host) -> Result<Option<Self>> {
        let read =
            |file: File| versioned::read(PATH, &file.content, FORMAT).map_err(|it| it.with_remedy("delete that file"));
        Ok(host.read(PATH)?.map(read).transpose()?)
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        if self.end == End::AfterReboot {
            host.write(NOT_REBOOTED, &File::private(""))?;
            host.write(LAST_REBOOT, &File::private(clock::now().to_string()))?;
        }
        host.write(PATH, &File::private(serde_json::to_vec(self)?)).map(drop)
    }

    pub fn remove(host: &Host) -> Result<()> {
        host.remove(PATH)
    }

    pub fn has_rebooted(&self, host: &Host) -> Result<bool> {
        Ok(self.end == End::AfterReboot && !host.exists(NOT_REBOOTED)?)
    }
}

pub fn last_reboot(host: &Host) -> Option<Timestamp> {
    String::from_utf8(host.read(LAST_REBOOT).ok()??.content).ok()?.parse().ok()
}

/// By the sign of Debian, Ubuntu and Flatcar, by that of SUSE, or by the program of Fedora and RHEL.
pub async fn is_reboot_required(host: &Host) -> Result<bool> {
    if host.exists("/run/reboot-required")? || host.exists("/run/reboot-needed")? {
        return Ok(true);
    }
    if host.find_program("needs-restarting").is_none() {
        return Ok(false);
    }
    let output = host.command("needs-restarting")?.arg("-r").capture(Duration::from_secs(120)).await?;
    // It exits 1 also when it fails.
    Ok(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stdout).contains("Reboot is required"))
}
