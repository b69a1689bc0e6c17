//! A look at the host before anything is installed, for what only its owner can change.

mod network;
mod runtime;
mod system;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    base::{events, refuse_unless, simulated},
    config::Settings,
    host::Host,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// The first host of a new cluster.
    Found,
    Join,
    /// A host of a living cluster, whose network settings change.
    Change,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Objection {
    /// For `ignorePreflightErrors`.
    pub name: String,
    pub problem: String,
    pub remedy: String,
}

impl std::fmt::Display for Objection {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "[{}] {}; {}", self.name, self.problem, self.remedy)
    }
}

struct Inspector<'a> {
    host: &'a Host,
    settings: &'a Settings,
    purpose: Purpose,
    found: Vec<Objection>,
}

impl Inspector<'_> {
    fn object(&mut self, name: &str, problem: impl Into<String>, remedy: impl Into<String>) {
        let ignored = &self.settings.tuning.ignore_preflight_errors;
        let objection = Objection { name: name.into(), problem: problem.into(), remedy: remedy.into() };
        match ignored.iter().any(|it| it == "all" || it.eq_ignore_ascii_case(name)) {
            true => events::warn(objection.to_string()),
            false => self.found.push(objection),
        }
    }

    /// Empty for a file that is missing.
    fn text(&self, path: impl AsRef<std::path::Path>) -> Result<String> {
        Ok(self.host.read(path)?.map(|file| String::from_utf8_lossy(&file.content).into_owned()).unwrap_or_default())
    }
}

/// What `apply` knows and an operation on the host does not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Installation {
    /// The `HOST:PORT` that images will come from, unless a bundle has them.
    pub registry: Option<String>,
    pub needs_public_cas: bool,
}

/// With an `installation` it also finds what kubeadm's preflight would find only after the programs are installed.
pub async fn inspect(
    host: &Host,
    settings: &Settings,
    purpose: Purpose,
    installation: Option<&Installation>,
) -> Result<Vec<Objection>> {
    let mut inspector = Inspector { host, settings, purpose, found: Vec::new() };
    inspector.network().await?;
    if purpose != Purpose::Change {
        inspector.runtime().await?;
        inspector.system().await?;
    }
    if let Some(installation) = installation {
        inspector.room_for_kubernetes()?;
        inspector.registry(installation).await?;
    }
    Ok(inspector.found)
}

async fn objections(host: &Host, settings: &Settings, purpose: Purpose) -> Result<Vec<Objection>> {
    simulated!(parts());
    Box::pin(inspect(host, settings, purpose, None)).await
}

pub const HOW_TO_SKIP: &str = "To skip a check, add its name to ignorePreflightErrors.";

pub async fn require_fit(host: &Host, settings: &Settings, purpose: Purpose) -> Result<()> {
    let found = String::from_iter(objections(host, settings, purpose).await?.iter().map(|it| format!("\n  {it}")));
    refuse_unless!(found.is_empty(), "this host is not fit for the config:{found}\n{HOW_TO_SKIP}");
    Ok(())
}

/// For a restore, which nothing may hold up that still lets the data come back.
pub async fn warn_if_unfit(host: &Host, settings: &Settings) {
    match objections(host, settings, Purpose::Join).await {
        Ok(found) => found.iter().for_each(|it| events::warn(it.to_string())),
        Err(error) => events::warn(format!("cannot inspect this host: {error:#}")),
    }
}

/// Whether the new settings need something of the host's network that the old ones did not.
pub fn changes_network(old: &Settings, new: &Settings) -> bool {
    (new.virtual_ip.is_some() && new.virtual_ip != old.virtual_ip)
        || (new.routes_pods && !old.routes_pods)
        || (new.has_local_balancer && !old.has_local_balancer)
}
