//! What one look at a host tells.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::ValueEnum;

use super::{Remote, input};
use crate::{
    base::{clock, versioned::Unreadable},
    config::{Settings, Version, paths},
    host::File,
    kubeadm::static_pod::{API_SERVER, ETCD, StaticPod},
    node::{
        journal::{Journal, Outcome},
        state,
    },
    supply::{Arch, Package},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Standing {
    #[default]
    Blank,
    ControlPlane,
    /// A control plane that `agent stop` has stopped, or that has only its data.
    Stopped,
    Worker,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub standing: Standing,
    /// `None` for one that is not supported.
    pub arch: Option<Arch>,
    /// How far its clock is ahead of this machine's.
    pub clock_seconds: i64,
    pub config: Option<Vec<u8>>,
    pub applied: Option<Vec<u8>>,
    pub ca: Option<Vec<u8>>,
    /// The operation that its journal calls unfinished.
    pub unfinished: Option<String>,
    /// The version of each package that `apply` has installed.
    pub receipts: BTreeMap<Package, String>,
    /// Their paths by name.
    pub programs: BTreeMap<String, String>,
    /// Of its control plane. During a trial it is the emulated one.
    pub kubernetes: Option<Version>,
    pub is_in_trial: bool,
    pub etcd: Option<Version>,
    pub kubelet: Option<Version>,
    pub kubeadm: Option<Version>,
    /// SHA-256 by path.
    pub agents: BTreeMap<String, String>,
    pub paths: BTreeSet<String>,
    /// SHA-256 by path, of the files that were asked about.
    pub checksums: BTreeMap<String, String>,
    /// Who runs an `apply` that has this host's turn.
    pub applier: Option<String>,
    pub inactive_units: BTreeSet<String>,
    pub disabled_units: BTreeSet<String>,
    pub masked_units: BTreeSet<String>,
    pub units: BTreeSet<String>,
    /// Something that `apply` has started still runs.
    pub is_busy: bool,
    /// As on Flatcar, where programs go to /opt/bin.
    pub has_read_only_usr: bool,
    /// Of the containerd that runs.
    pub runtime: Option<Version>,
    pub firewalls: Vec<String>,
    pub images: BTreeSet<String>,
}

impl Facts {
    pub fn has(&self, path: impl AsRef<std::path::Path>) -> bool {
        self.paths.contains(&*path.as_ref().to_string_lossy())
    }

    /// Whether the agent has made or adopted its control plane.
    pub fn is_managed(&self) -> bool {
        self.has(state::PATH)
    }

    /// From its name, its `ActiveState` and its `UnitFileState`.
    fn note_unit(&mut self, line: &str) {
        let [name, active, enabled] = Vec::from_iter(line.split(' '))[..] else { return };
        if matches!(active, "inactive" | "failed") {
            self.inactive_units.insert(name.into());
        }
        match enabled {
            "disabled" => drop(self.disabled_units.insert(name.into())),
            "masked" | "masked-runtime" => drop(self.masked_units.insert(name.into())),
            _ => {}
        }
    }

    /// The API server's comes first.
    fn note_manifest(&mut self, content: Vec<u8>) {
        match StaticPod::parse(&File::private(content)) {
            Ok(pod) if pod.0["metadata"]["name"] == ETCD => self.etcd = pod.version(),
            Ok(pod) if self.kubernetes.is_none() => {
                (self.kubernetes, self.is_in_trial) = (pod.runs_as(), pod.runs_as() != pod.version());
            }
            _ => {}
        }
    }

    /// `between` are this machine's times before and after the look.
    fn parse(printed: &str, data: &str, between: [i64; 2]) -> Result<Self> {
        let mut facts = Self::default();
        for (name, value) in printed.lines().filter_map(|line| line.split_once(' ')) {
            let file = || BASE64_STANDARD.decode(value).with_context(|| format!("cannot decode its {name}"));
            let pair = || value.split_once(' ').map(|(first, second)| (first.to_owned(), second.trim().to_owned()));
            let version = || value.split(' ').find_map(|word| word.parse().ok());
            match name {
                "time" => {
                    facts.clock_seconds = value
                        .parse()
                        .map_or(0, |time: i64| time.saturating_sub(time.clamp(between[0], between[1].max(between[0]))))
                }
                "arch" => facts.arch = Arch::from_str(value, true).ok(),
                "config" => facts.config = Some(file()?),
                "applied" => facts.applied = Some(file()?),
                "ca" => facts.ca = Some(file()?),
                "journal" => facts.unfinished = unfinished(&file()?)?,
                "receipts" => facts.receipts = super::parcel::Receipts::parse(&file()?)?.packages,
                "manifest" => facts.note_manifest(file()?),
                "program" => facts.programs.extend(pair().filter(|(name, _)| !facts.programs.contains_key(name))),
                "kubelet" => facts.kubelet = version(),
                "kubeadm" => facts.kubeadm = version(),
                "agent" => facts.agents.extend(pair().map(|(sum, path)| (path, sum))),
                "checksum" => facts.checksums.extend(pair().map(|(sum, path)| (path, sum))),
                "applier" => facts.applier = Some(value.into()),
                "state" => facts.note_unit(value),
                "exists" => drop(facts.paths.insert(value.into())),
                "unit" => drop(facts.units.insert(value.into())),
                "active" if value == "firewalld.service" => facts.firewalls.push("firewalld".into()),
                "active" => facts.is_busy |= value.starts_with("agent-job-"),
                "read-only" => facts.has_read_only_usr = true,
                "runtime" => facts.runtime = value.split(['~', '+', '-']).next().and_then(|it| it.parse().ok()),
                "firewall" => facts.firewalls.push(value.into()),
                "image" => drop(facts.images.insert(value.into())),
                _ => {}
            }
        }
        facts.standing = match () {
            _ if facts.has(format!("{}/etcd.yaml", paths::PARKED)) => Standing::Stopped,
            _ if facts.has(paths::manifest(ETCD)) || facts.has(paths::manifest(API_SERVER)) => Standing::ControlPlane,
            _ if facts.has(format!("{data}/member")) => Standing::Stopped,
            // A former control plane keeps its kubelet's files.
            _ if facts.has(paths::KUBELET_CONF) && !facts.has(crate::pki::API_SERVER_CERT) => Standing::Worker,
            _ => Standing::Blank,
        };
        Ok(facts)
    }
}

/// The host's own agent reports a damaged journal. One of a newer format could hide an operation, so it is an error.
fn unfinished(journal: &[u8]) -> Result<Option<String>, Unreadable> {
    match Journal::parse(journal) {
        Ok(journal) => Ok((journal.outcome == Outcome::Unfinished).then_some(journal.operation)),
        Err(Unreadable::Damaged { .. }) => Ok(None),
        Err(newer) => Err(newer),
    }
}

impl Remote {
    /// `files` are those to ask [`Facts::has`] about.
    pub async fn look(&self, settings: &Settings, files: &[String]) -> Result<Facts> {
        let (socket, data) = (settings.node.cri_socket.to_string_lossy(), settings.etcd.data_dir.to_string_lossy());
        let arguments =
            [&*socket, &*data, crate::pki::API_SERVER_CERT].into_iter().chain(files.iter().map(String::as_str));
        let before = clock::now().as_second();
        let printed = self.run(include_str!("facts.sh"), &Vec::from_iter(arguments), || input("")).await?;
        Facts::parse(&printed, &data, [before, clock::now().as_second()])
    }
}
