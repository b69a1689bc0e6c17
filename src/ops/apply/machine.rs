//! One host, with all that `apply` has learned of it.

use std::{collections::BTreeSet, path::Path, rc::Rc};

use super::view::View;
use crate::{
    config::{Addon, Config, Password, Role, Settings, Version, paths},
    remote::{
        Facts, Remote, Standing,
        questions::{Preview, Review},
    },
    supply::Release,
};

pub const AGENT: &str = "/usr/local/bin/agent";
/// On a host whose /usr is read-only.
const OPT_AGENT: &str = "/opt/bin/agent";
/// Where the packages put it.
const PACKAGED_AGENT: &str = "/usr/bin/agent";

/// What it lacks.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub agent: bool,
    pub releases: Vec<Release>,
    /// To write if they are missing, and to enable.
    pub units: Vec<String>,
    /// Its containerd is there, and does not run.
    pub starts_runtime: bool,
    /// By their names in the bundle.
    pub images: Vec<String>,
    pub downloads: Vec<String>,
    /// All of the bundle's images for this host, by their own names.
    pub pinned: Vec<String>,
    /// By their paths on the host.
    pub secrets: Vec<String>,
    /// Those that travel with the config.
    pub files: bool,
}

pub struct Machine {
    pub remote: Remote,
    pub settings: Settings,
    pub facts: Facts,
    /// The config that it was last brought to.
    pub applied: Option<Rc<Config>>,
    pub drift: Drift,
    /// A control-plane host that `--limit` or `--skip` leaves out is still looked at.
    pub is_selected: bool,
    pub needs: Needs,
    pub review: Review,
    pub view: Option<View>,
}

/// How the config differs from the one that a host was last brought to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Drift {
    None,
    Addons,
    Settings,
    Minor,
}

impl Drift {
    /// `runs` is the host's version, which during a trial is not that of its config.
    pub fn between(applied: Option<&Config>, runs: Option<Version>, config: &Config, version: Version) -> Self {
        let Some(applied) = applied else { return Self::Settings };
        let own = applied.kubernetes_version().map(|stated| applied.version_after(runs.unwrap_or(stated)));
        // The digest does not tell a count of 0 under `keep` from one that is left out.
        let has_settings = || applied.digest(version) == config.digest(version) && applied.backup() == config.backup();
        match () {
            _ if applied.text() == config.text() => Self::None,
            _ if own.is_some_and(|own| own.minor != version.minor) => Self::Minor,
            _ if own != Some(version) || !has_settings() => Self::Settings,
            _ if !applied.has_addons_of(config) => Self::Addons,
            _ => Self::None,
        }
    }
}

/// Where `apply` installs the agent.
pub fn agent_path(facts: &Facts) -> &'static str {
    if facts.has_read_only_usr { OPT_AGENT } else { AGENT }
}

impl Machine {
    pub fn name(&self) -> &str {
        &self.remote.name
    }

    pub fn is_control_plane(&self) -> bool {
        self.settings.node.role == Role::ControlPlane
    }

    pub fn is_blank(&self) -> bool {
        self.facts.standing == Standing::Blank
    }

    /// Whether it has a control plane or etcd's data.
    pub fn has_data(&self) -> bool {
        matches!(self.facts.standing, Standing::ControlPlane | Standing::Stopped)
    }

    /// Whether it has yet to join.
    pub fn is_new(&self) -> bool {
        self.is_blank() || self.is_interrupted_in("join")
    }

    pub fn is_interrupted_in(&self, operation: &str) -> bool {
        self.facts.unfinished.as_deref() == Some(operation)
    }

    /// By its config and its programs' versions.
    pub fn is_behind(&self) -> bool {
        let has_own = |name| self.settings.tuning.components.iter().any(|own| own.path.ends_with(name));
        let is_stale = |name, own: Option<Version>| own != Some(self.settings.kubernetes_version) && !has_own(name);
        matches!(self.drift, Drift::Settings | Drift::Minor)
            || self.is_interrupted_in("upgrade")
            || is_stale("kubelet", self.facts.kubelet)
            || is_stale("kubeadm", self.facts.kubeadm)
    }

    /// Of its control plane, or on a worker of its kubelet.
    pub fn runs(&self) -> Option<Version> {
        if self.is_control_plane() { self.facts.kubernetes } else { self.facts.kubelet }
    }

    pub fn finishes_trial(&self) -> bool {
        self.facts.is_in_trial && self.runs().is_some_and(|own| own.minor < self.settings.kubernetes_version.minor)
    }

    pub fn preview(&self) -> Option<&Preview> {
        self.review.upgrade.as_ref()?.as_ref().ok()
    }

    /// The one that the host has now.
    pub fn agent(&self) -> &'static str {
        let own = agent_path(&self.facts);
        if !self.facts.agents.contains_key(own) && self.facts.agents.contains_key(PACKAGED_AGENT) {
            PACKAGED_AGENT
        } else {
            own
        }
    }

    /// The path of this build, once the host has got what it needs.
    pub fn program(&self) -> &'static str {
        if self.needs.agent && self.is_selected { agent_path(&self.facts) } else { self.agent() }
    }

    /// Where a program is, or else where it is to be installed.
    pub fn path_of(&self, name: &str) -> String {
        let folder = agent_path(&self.facts).trim_end_matches("/agent");
        let own =
            self.facts.programs.get(name).filter(|path| !(self.facts.has_read_only_usr && path.starts_with("/usr/")));
        own.cloned().unwrap_or(format!("{folder}/{name}"))
    }
}

/// The files that a host's config names for the repository and for registries.
pub fn secret_paths(settings: &Settings, config: &Config) -> Vec<String> {
    let logins = BTreeSet::from_iter(config.downloads().login_files());
    repository_secrets(settings).into_iter().chain(logins).collect()
}

pub fn repository_secrets(settings: &Settings) -> Vec<String> {
    let Some(backup) = settings.backup.as_ref().filter(|_| settings.node.role == Role::ControlPlane) else {
        return Vec::new();
    };
    let password = if let Some(Password::File(path)) = &backup.password { Some(path) } else { None };
    password.into_iter().chain(&backup.environment_file).map(|path| path.to_string_lossy().into()).collect()
}

/// The files of a control-plane host that its add-ons read, and that do not travel with the config.
pub fn addon_paths(settings: &Settings) -> Vec<String> {
    let addons = settings.addons.iter().filter(|_| settings.node.role == Role::ControlPlane);
    let is_written = |path: &Path| {
        path.starts_with(paths::CONFIG_FILES) || settings.tuning.files.keys().any(|file| file.starts_with(path))
    };
    addons.flat_map(Addon::sources).filter(|path| !is_written(path)).map(|path| path.to_string_lossy().into()).collect()
}
