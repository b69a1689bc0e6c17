//! The kubelet and kubeadm that `apply` has brought for the next operation. They are installed as `components` are, so
//! the kubelet changes during the swap and goes back with a rollback.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    base::versioned,
    config::{Component, Settings, Source, Version, paths},
    host::Host,
};

pub const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Delivered {
    pub version: u32,
    pub kubernetes_version: Version,
    pub programs: Vec<Program>,
}

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub name: String,
    pub sha256: String,
    /// Where it is to be installed.
    pub path: PathBuf,
}

/// Of the list, and of each program by its name.
pub fn path(name: &str) -> String {
    format!("{}/{name}", paths::DELIVERED)
}

/// A folder with new programs of the container runtime, and their [`LIST`].
pub const RUNTIME: &str = "runtime";
pub const LIST: &str = "programs.json";
/// A folder with an empty file for each unit to enable once the host is in the cluster.
pub const UNITS: &str = "units";
/// Those of `examples/systemd` that `apply` enables: on every host, on a control plane, and the last two with a repository.
pub const STARTED_UNITS: [&str; 4] =
    ["agent-up.service", "agent-renew.timer", "agent-backup.timer", "agent-drill.timer"];

pub(super) fn add_to(settings: &mut Settings, host: &Host) -> Result<()> {
    let Some(file) = host.read(path(LIST))? else { return Ok(()) };
    let delivered: Delivered = versioned::read(&path(LIST), &file.content, FORMAT)?;
    let programs =
        delivered.programs.into_iter().filter(|_| delivered.kubernetes_version == settings.kubernetes_version);
    for Program { name, sha256, path: to } in programs {
        if !settings.tuning.components.iter().any(|own| own.path.ends_with(&name)) {
            let source = Source::File(path(&name).into());
            settings.tuning.components.push(Component { name, source, sha256, path: to, archive: false });
        }
    }
    Ok(())
}
