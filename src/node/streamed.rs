//! How far the stream had been stored when this host last heard of it. After the loss of the cluster, only this can show
//! that the last segments have vanished from the repository.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{base::versioned, host::Host};

pub const PATH: &str = "/var/lib/controlplane-agent/streamed.json";
const FORMAT: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Streamed {
    version: u32,
    pub timeline: String,
    pub revision: i64,
}

impl Streamed {
    pub fn new(timeline: String, revision: i64) -> Self {
        Self { version: FORMAT, timeline, revision }
    }

    pub fn load(host: &Host) -> Result<Option<Self>> {
        Ok(host.read(PATH)?.map(|file| versioned::read(PATH, &file.content, FORMAT)).transpose()?)
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        host.write_from(PATH, serde_json::to_vec(self)?.as_slice(), 0o600)
    }
}
