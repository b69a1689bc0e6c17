//! What the agent remembers of a host: which entry of the config it is, and the files that it last wrote.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    base::versioned,
    config::{Role, sha256},
    host::{File, Host},
};

pub const PATH: &str = "/var/lib/controlplane-agent/host.json";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostState {
    version: u32,
    /// `--node` and `--role`, so that timers and pods need not repeat them.
    pub node: Option<String>,
    pub role: Option<Role>,
    /// SHA-256 by path. It tells an edit by hand from a change of the config, and what the config no longer has.
    pub files: BTreeMap<PathBuf, String>,
}

impl HostState {
    pub fn load(host: &Host) -> Result<Self> {
        host.read(PATH)?.map_or(Ok(Self::default()), |file| Self::parse(&file))
    }

    pub fn parse(file: &File) -> Result<Self> {
        let remedy =
            "delete that file. On a control-plane host then run `agent adopt`, which records the host's files again";
        Ok(versioned::read(PATH, &file.content, FORMAT).map_err(|error| error.with_remedy(remedy))?)
    }

    pub fn with_file(mut self, path: PathBuf, content: &[u8]) -> Self {
        self.files.insert(path, sha256(content));
        self
    }

    pub fn to_file(&self) -> Result<File> {
        Ok(File::private(serde_json::to_vec_pretty(&Self { version: FORMAT, ..self.clone() })?))
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        host.write(PATH, &self.to_file()?).map(drop)
    }
}
