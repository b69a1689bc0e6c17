//! One run of the program: the host, the command line's options, and the locks that it holds.

use std::{
    cell::{OnceCell, RefCell},
    io::Read,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, ensure};

use super::{Refusal, local, state::HostState};
use crate::{
    config::{
        self, Config, Identity, Role, Settings, Version,
        kubezero::{self, Site},
        paths,
    },
    etcd::lock::ClusterLock,
    host::{FileLock, Host, network},
    kubeadm::{Kubeadm, minor, static_pod},
};

/// A mistake in the command line, or a config that is not there.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

#[derive(Clone, Default)]
pub struct Options {
    pub config: Option<PathBuf>,
    pub kubeadm: Option<PathBuf>,
    pub node: Option<String>,
    pub role: Option<Role>,
    pub dry_run: bool,
    pub skip_addons: bool,
}

pub struct Agent {
    pub host: Host,
    pub options: Options,
    ask: Box<dyn Fn(&str) -> bool>,
    host_lock: OnceCell<FileLock>,
    pub(super) cluster_lock: RefCell<Option<Rc<ClusterLock>>>,
}

fn read_config(name: &Path, path: &Path) -> Result<Vec<u8>, Usage> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(config::MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Usage(format!("cannot read the config {}: {error}", name.display())))?;
    Ok(bytes)
}

impl Agent {
    pub fn new(host: Host, options: Options, ask: impl Fn(&str) -> bool + 'static) -> Self {
        Self { host, options, ask: Box::new(ask), host_lock: OnceCell::new(), cluster_lock: RefCell::default() }
    }

    /// `None` when the host has no config and none was named.
    pub fn config_if_any(&self) -> Result<Option<Config>> {
        if let Some(config) = self.own_config()? {
            return Ok(Some(config));
        }
        for path in kubezero::FILES {
            if self.host.exists(path)? {
                let site = Site { hostname: Some(self.host.hostname()?), ..self.site() };
                return kubezero::read(path, &read_config(path.as_ref(), &self.host.locate(path)?)?, &site).map(Some);
            }
        }
        Ok(None)
    }

    fn site(&self) -> Site {
        Site { hostname: None, has_crio: self.host.find_program("crio").is_some() }
    }

    /// Our config for one of KubeZero's files.
    pub fn import(&self, file: &Path) -> Result<kubezero::Import> {
        kubezero::import(&file.to_string_lossy(), &read_config(file, file)?, &self.site())
    }

    pub(super) fn own_config(&self) -> Result<Option<Config>> {
        let (name, path) = match &self.options.config {
            Some(path) => (path.as_path(), path.clone()),
            None if self.host.exists(paths::CONFIG)? => (Path::new(paths::CONFIG), self.host.locate(paths::CONFIG)?),
            None => return Ok(None),
        };
        Ok(Some(Config::parse(&name.to_string_lossy(), &read_config(name, &path)?)?))
    }

    pub fn config(&self) -> Result<Config> {
        let missing = || Usage(format!("the host has no {}; write one, or name a config with --config", paths::CONFIG));
        Ok(self.config_if_any()?.ok_or_else(missing)?)
    }

    pub fn identity(&self) -> Result<Identity> {
        // Rendering needs no root, and only root can read what was remembered.
        let remembered =
            if nix::unistd::geteuid().is_root() { HostState::load(&self.host)? } else { HostState::default() };
        let (ipv4, ipv6) = network::default_addresses();
        Ok(Identity {
            hostname: self.host.hostname()?,
            node: self.options.node.clone().or(remembered.node),
            role: self.options.role.or(remembered.role),
            ipv4,
            ipv6,
        })
    }

    pub fn settings(&self, config: &Config, version: Version) -> Result<Settings> {
        Ok(config.settings(&self.identity()?, version)?)
    }

    /// The version that this host's API server is set to run.
    pub fn installed_version(&self) -> Result<Option<Version>> {
        Ok(local::pod(&self.host, static_pod::API_SERVER)?.and_then(|pod| pod.version()))
    }

    /// For commands that leave the version as it is.
    pub fn current_settings(&self, config: &Config) -> Result<Settings> {
        let version = self.installed_version()?.or(config.kubernetes_version());
        self.settings(config, version.unwrap_or(minor::NEWEST_TESTED))
    }

    /// The version for a new cluster: the config's, or else that of the kubeadm at hand.
    pub async fn founding_version(&self, config: &Config) -> Result<Version> {
        match config.kubernetes_version() {
            Some(version) => Ok(version),
            None => {
                let kubeadm = Kubeadm::open(&self.host, &self.kubeadm_program()?).await;
                Ok(kubeadm.context("the config has no kubernetesVersion, so kubeadm's own is needed")?.version)
            }
        }
    }

    /// `--kubeadm`, else the one beside the agent, else the host's.
    pub(super) fn kubeadm_program(&self) -> Result<PathBuf> {
        match (&self.options.kubeadm, self.host.find_program("kubeadm")) {
            (Some(path), _) => Ok(path.clone()),
            (None, Some(own)) if which::which("kubeadm").is_err() => self.host.locate(own),
            (None, _) => Ok("kubeadm".into()),
        }
    }

    /// Keeps other agents off this host until the program ends.
    pub(super) fn claim_host(&self) -> Result<()> {
        if self.options.dry_run || self.holds_host() {
            return Ok(());
        }
        let allowed = nix::unistd::geteuid().is_root() || !self.host.is_own_root();
        ensure!(allowed, Usage("this command changes the host, so it needs root".into()));
        // `status` holds the lock for an instant, to see whether it is free.
        let pause = |tries| std::thread::sleep(std::time::Duration::from_millis(20) * tries);
        let lock = (0..5).map(pause).find_map(|()| self.host.try_lock(paths::STATE).transpose());
        let lock = lock.ok_or(Refusal::Busy)??;
        self.host_lock.get_or_init(|| lock);
        Ok(())
    }

    pub(super) fn holds_host(&self) -> bool {
        self.host_lock.get().is_some()
    }

    pub(super) fn confirm(&self, question: String) -> Result<(), Refusal> {
        if self.options.dry_run || (self.ask)(&question) { Ok(()) } else { Err(Refusal::Unanswered(question)) }
    }

    /// Lets the next host go on at once, instead of when the lease runs out.
    pub async fn unlock_cluster(&self) {
        let lock = self.cluster_lock.take();
        if let Some(lock) = lock {
            lock.release().await;
        }
    }
}
