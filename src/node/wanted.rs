//! The config that the operator wants: the file. Only `upgrade` and the operations that install a host apply it.

use std::{io::Read, path::Path};

use anyhow::Result;

use super::{Admission, Agent, Intent, journal::Journal};
use crate::{
    base::{Usage, events},
    config::{
        Config, Version,
        kubezero::{self, Site},
        paths, sha256,
    },
    host::{File, FileSet, Host},
};

#[derive(Clone, Debug)]
pub struct Wanted {
    config: Config,
    /// It is not from the host's own file, so the host gets a copy.
    is_given: bool,
    /// The operator's text, where `config` has been adjusted.
    original: Option<Vec<u8>>,
}

impl std::ops::Deref for Wanted {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.config
    }
}

fn read_config(name: &Path, path: &Path) -> Result<Vec<u8>, Usage> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(crate::config::MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Usage(format!("cannot read the config {}: {error}", name.display())))?;
    Ok(bytes)
}

fn site(host: &Host) -> Site {
    Site { hostname: None, has_crio: host.find_program("crio").is_some() }
}

impl Wanted {
    /// A copy of the config of the operation in the journal.
    pub const OF_INTENT: &str = "/var/lib/controlplane-agent/intent.yaml";

    /// From a backup, a ticket or `adopt`.
    pub fn given(config: Config) -> Self {
        Self { config, is_given: true, original: None }
    }

    /// These keys are applied in place of the operator's, whose own file stays as it is.
    pub fn adjusted(self, keys: &serde_json::Value) -> Result<Self> {
        Ok(self.replaced_by(self.config.overlaid(keys)?))
    }

    pub(super) fn replaced_by(&self, config: Config) -> Self {
        Self { config, is_given: self.is_given, original: self.original.clone().or(Some(self.config.text().into())) }
    }

    pub fn read(agent: &Agent) -> Result<Self> {
        Ok(Self::if_any(agent)?.ok_or_else(Self::missing)?)
    }

    /// For a command that changes no host. On a machine with no config of its own, that is `./agent.yaml`.
    pub fn to_inspect(agent: &Agent) -> Result<Self> {
        match Self::if_any(agent)? {
            Some(own) => Ok(own),
            None => Ok(Self::given(Self::at_hand(agent)?.ok_or_else(Self::missing)?)),
        }
    }

    /// The one named by `--config`, or else `./agent.yaml`, or else this machine's own.
    pub fn at_hand(agent: &Agent) -> Result<Option<Config>> {
        let here = Path::new("agent.yaml");
        match agent.options.config.is_none() && here.exists() {
            true => Ok(Some(Config::parse("agent.yaml", &read_config(here, here)?)?)),
            false => Self::in_our_format(agent),
        }
    }

    /// For a command on the operator's machine, which needs every host and the version to be named.
    pub fn of_fleet(agent: &Agent) -> Result<(Config, Version)> {
        let config =
            Self::at_hand(agent)?.ok_or(Usage("there is no agent.yaml here; name a config with --config".into()))?;
        config.check_usable()?;
        anyhow::ensure!(!config.nodes().is_empty(), Usage("the config lists no host; add each under `nodes`".into()));
        let version = config
            .kubernetes_version()
            .ok_or(Usage("the config needs a line such as `kubernetesVersion: v1.37.2`".into()))?;
        Ok((config, version))
    }

    /// The folder of the config that [`Self::of_fleet`] reads, or `None` for the host's own.
    pub fn folder_of_fleet(agent: &Agent) -> Option<&Path> {
        let here = Path::new("agent.yaml");
        let file = agent.options.config.as_deref().or(here.exists().then_some(here))?;
        if file == Path::new(paths::CONFIG) {
            return None;
        }
        Some(file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")))
    }

    pub fn missing() -> Usage {
        Usage(format!("the host has no {}; write one, or name a config with --config", paths::CONFIG))
    }

    /// `None` when the host has no config and none was named.
    pub fn if_any(agent: &Agent) -> Result<Option<Self>> {
        if let Some(config) = Self::in_our_format(agent)? {
            return Ok(Some(Self { config, is_given: agent.options.config.is_some(), original: None }));
        }
        let host = &agent.host;
        for path in kubezero::FILES {
            if host.exists(path)? {
                let site = Site { hostname: Some(host.hostname()?), ..site(host) };
                let config = kubezero::read(path, &read_config(path.as_ref(), &host.locate(path)?)?, &site)?;
                return Ok(Some(Self { config, is_given: false, original: None }));
            }
        }
        Ok(None)
    }

    pub fn in_our_format(agent: &Agent) -> Result<Option<Config>> {
        let (name, path) = match &agent.options.config {
            Some(path) => (path.as_path(), path.clone()),
            None if agent.host.exists(paths::CONFIG)? => (Path::new(paths::CONFIG), agent.host.locate(paths::CONFIG)?),
            None => return Ok(None),
        };
        Ok(Some(Config::parse(&name.to_string_lossy(), &read_config(name, &path)?)?))
    }

    /// Our config for one of KubeZero's files.
    pub fn import(agent: &Agent, file: &Path) -> Result<kubezero::Import> {
        kubezero::import(&file.to_string_lossy(), &read_config(file, file)?, &site(&agent.host))
    }

    /// The file. But `up` runs unattended, so it finishes an interrupted operation with the config that this had, and
    /// not with a later edit. After a failed installation the file counts, since the operator may have corrected it.
    pub fn to_apply(agent: &Agent, admission: Admission) -> Result<Option<Self>> {
        let (file, host) = (Self::if_any(agent)?, &agent.host);
        let resumes = agent.options.is_chosen_by_up && admission == Admission::Resume;
        let Some(journal) = Journal::load(host).ok().flatten().filter(|_| resumes) else {
            return Ok(file);
        };
        let copy = host.read(Self::OF_INTENT)?.filter(|copy| journal.config == Some(sha256(&copy.content)));
        let (Some(file), Some(copy)) =
            (&file, copy.filter(|_| !journal.has_failed() || matches!(journal.intent, Intent::Upgrade { .. })))
        else {
            return Ok(file);
        };
        if file.is_kubezeros() || file.text() == copy.content {
            return Ok(Some(file.clone()));
        }
        events::note("the config has been edited since; `agent upgrade` applies that edit afterwards");
        let config =
            Config::parse(Self::OF_INTENT, &copy.content)?.with_keys_of(file, &["backup", "recovery", "addons"])?;
        Ok(Some(Self { config, is_given: false, original: None }))
    }

    /// The files in which the host keeps this config once it is applied.
    pub fn files(&self, host: &Host) -> Result<FileSet> {
        let mut files = FileSet::from([(paths::APPLIED_CONFIG.into(), File::private(self.text()))]);
        let given = self.original.as_deref().unwrap_or(self.text());
        if self.is_given && host.read(paths::CONFIG)?.is_none_or(|own| own.content != given) {
            files.insert(paths::CONFIG.into(), File::private(given));
        }
        Ok(files)
    }
}

/// For a host that has no config of its own.
pub fn config_among(files: &FileSet) -> Result<Wanted> {
    let missing = || Usage(format!("neither the host nor the cluster's files have a config; write {}", paths::CONFIG));
    Ok(Wanted::given(Config::parse(
        "the cluster's agent.yaml",
        &files.get(Path::new(paths::CONFIG)).ok_or_else(missing)?.content,
    )?))
}
