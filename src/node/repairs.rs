//! What self-repair has tried on this host, so that it gives up in the end.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    base::{clock, versioned},
    host::{File, Host},
};

const PATH: &str = "/var/lib/controlplane-agent/repairs.json";
const FORMAT: u32 = 1;
pub const MOST_TRIES: usize = 3;
const KEPT: usize = 50;
/// After this a replacement that was interrupted is left to the operator.
const RESUMED_FOR: Duration = Duration::from_hours(6);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Remedy {
    /// The member leaves and joins again, with its data set aside.
    ReplaceMember,
    /// What `up` does on a member.
    Start,
    Defragment,
}

impl Remedy {
    /// The time in which it is tried at most [`MOST_TRIES`] times.
    pub fn period(self) -> Duration {
        Duration::from_hours(if self == Self::ReplaceMember { 24 } else { 6 })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub time: Timestamp,
    pub remedy: Remedy,
    pub cause: String,
    /// Its summary or its error. `None` while it runs, and if it was killed.
    pub result: Option<Result<String, String>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Repairs {
    version: u32,
    /// Oldest first.
    pub attempts: Vec<Attempt>,
    /// The damaged member, from just before it is removed until this host has joined again.
    pub replacing: Option<u64>,
}

impl Repairs {
    pub fn load(host: &Host) -> Result<Self> {
        let Some(file) = host.read(PATH)? else { return Ok(Self::default()) };
        Ok(versioned::read(PATH, &file.content, FORMAT).map_err(|error| error.with_remedy("delete that file"))?)
    }

    pub fn update(host: &Host, edit: impl FnOnce(&mut Self)) -> Result<()> {
        let mut repairs = Self { version: FORMAT, ..Self::load(host)? };
        edit(&mut repairs);
        repairs.attempts.drain(..repairs.attempts.len().saturating_sub(KEPT));
        host.write(PATH, &File::private(serde_json::to_vec(&repairs)?)).map(drop)
    }

    /// For a command by which the operator takes over.
    pub fn abandon_replacement(host: &Host) -> Result<()> {
        match Self::load(host).is_ok_and(|it| it.replacing.is_some()) {
            true => Self::update(host, |repairs| repairs.replacing = None),
            false => Ok(()),
        }
    }

    pub fn unfinished_replacement(&self) -> Option<u64> {
        self.replacing.filter(|_| self.attempts.last().is_some_and(|it| clock::now() < it.time + RESUMED_FOR))
    }

    pub fn recent_tries(&self, remedy: Remedy) -> usize {
        self.attempts.iter().filter(|it| it.remedy == remedy && clock::now() < it.time + remedy.period()).count()
    }
}
