//! What the host's own disk says.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Intent, Lifecycle, Stage, running};
use crate::{
    base::{Refusal, refuse, refuse_unless},
    config::Settings,
    etcd::data::{self, Data, Dirs, Owner},
    host::Host,
};

#[derive(Clone, Debug)]
pub struct Local {
    pub lifecycle: Lifecycle,
    pub data: Data,
    /// Where `data` is, if the manifest names another folder than the settings do.
    pub other_data_dir: Option<PathBuf>,
    /// Some manifest of the control plane is where the kubelet runs it.
    pub started: bool,
    /// Some manifest has been moved away to stop its pod.
    pub parked: bool,
    pub missing_volume: Option<PathBuf>,
}

impl Local {
    pub fn observe(host: &Host, settings: &Settings) -> Result<Self> {
        let mut missing_volume = None;
        if let Some(volume) = &settings.etcd.volume {
            missing_volume = (!host.is_mount_point(volume)?).then(|| volume.clone());
        }
        let (in_use, wanted) = (running::etcd_folders(host, &settings.etcd)?, Dirs::from(&settings.etcd));
        let in_use = Dirs::from(&in_use);
        let mut other_data_dir = [(in_use.data.to_owned(), wanted.data.to_owned()), (in_use.log(), wanted.log())]
            .into_iter()
            .find_map(|(in_use, wanted)| (!host.is_same(&in_use, wanted).unwrap_or(false)).then_some(in_use));
        let mut found = if other_data_dir.is_some() { data::inspect(host, in_use)? } else { Data::None };
        if found == Data::None {
            (found, other_data_dir) = (data::inspect(host, wanted)?, None);
        }
        let (started, parked) = (running::is_started(host)?, running::is_parked(host)?);
        Ok(Self { lifecycle: Lifecycle::read(host)?, data: found, other_data_dir, started, parked, missing_volume })
    }

    pub fn owner(&self) -> Option<Owner> {
        if let Data::Of(owner) = self.data { Some(owner) } else { None }
    }

    pub fn is_blank(&self) -> bool {
        self.data == Data::None && !self.started && !self.parked
    }

    pub fn intent(&self) -> Option<&Intent> {
        self.lifecycle.intent()
    }

    /// Whether its data is what an interrupted restore or recovery has put there.
    pub fn has_placed_data(&self) -> bool {
        let (Some(Intent::Restore { stage, .. }) | Some(Intent::Recover { stage, .. })) = self.intent() else {
            return false;
        };
        *stage >= Stage::Placing && self.owner().is_some()
    }

    /// An unmounted volume looks exactly like a blank disk, and so does a data folder that was changed in the config.
    pub fn require_data_in_sight(&self) -> Result<(), Refusal> {
        if let Some(volume) = &self.missing_volume {
            refuse!(
                "nothing is mounted at {}, where the config expects etcd's volume; mount it first",
                volume.display()
            );
        }
        if let Some(dir) = &self.other_data_dir {
            refuse!(
                "this host's etcd data is in {}, and the config names another folder; set etcd.dataDir, its volume or the flag wal-dir back",
                dir.display()
            );
        }
        Ok(())
    }
}

/// With room for etcd's first log files, and the database's growth as it starts.
pub fn require_room(host: &Host, path: impl AsRef<Path>, bytes: u64) -> Result<()> {
    let (free, needed) = (host.free_space(&path)?, bytes + bytes / 10 + (160 << 20));
    let path = path.as_ref().display();
    refuse_unless!(
        free >= needed,
        "{path} has {} MiB free and {} MiB are needed; free some space first",
        free >> 20,
        needed >> 20
    );
    Ok(())
}

#[cfg(test)]
impl Local {
    pub fn blank() -> Self {
        let (lifecycle, data) = (Lifecycle::Blank, Data::None);
        Self { lifecycle, data, other_data_dir: None, started: false, parked: false, missing_volume: None }
    }

    pub fn member(cluster: u64, member: u64) -> Self {
        Self { lifecycle: Lifecycle::Member, data: Data::Of(Owner { member, cluster }), started: true, ..Self::blank() }
    }

    pub fn interrupted(self, intent: Intent) -> Self {
        Self { lifecycle: Lifecycle::Interrupted(intent), ..self }
    }
}
