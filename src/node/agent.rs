//! One run of the program: the host, the command line's options, and the locks that it holds.

use std::{
    cell::{Cell, OnceCell, RefCell},
    path::PathBuf,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::future::LocalBoxFuture;

use super::{identity, risks::Risk, running, state::HostState};
use crate::{
    base::{Refusal, Usage, refuse_unless},
    config::{Config, Identity, Role, Settings, Version, paths},
    etcd::lock::ClusterLock,
    host::{FileLock, Host, network},
    kubeadm::{Kubeadm, minor},
};

#[derive(Clone, Default)]
pub struct Options {
    pub config: Option<PathBuf>,
    pub ssh_config: Option<PathBuf>,
    pub kubeadm: Option<PathBuf>,
    pub node: Option<String>,
    pub role: Option<Role>,
    pub dry_run: bool,
    pub yes: bool,
    pub skip_addons: bool,
    pub accepted_risks: Vec<Risk>,
    pub prints_json: bool,
    /// `up` has chosen the operation, and nobody has asked for it by name.
    pub is_chosen_by_up: bool,
}

#[derive(Clone)]
pub struct Agent {
    pub host: Host,
    pub options: Rc<Options>,
    run: Rc<Run>,
}

struct Run {
    ask: Box<dyn Fn(String) -> LocalBoxFuture<'static, bool>>,
    host_lock: OnceCell<FileLock>,
    cluster_lock: RefCell<Option<Rc<ClusterLock>>>,
    has_changed: Cell<bool>,
}

impl Agent {
    /// `ask` puts a question to the operator.
    pub fn new(host: Host, options: Options, ask: impl Fn(String) -> LocalBoxFuture<'static, bool> + 'static) -> Self {
        let (host_lock, cluster_lock, has_changed) = Default::default();
        Self {
            host,
            options: options.into(),
            run: Run { ask: Box::new(ask), host_lock, cluster_lock, has_changed }.into(),
        }
    }

    /// With the default options, and nobody to ask.
    #[cfg(test)]
    pub fn unattended(host: Host) -> Self {
        Self::new(host, Options::default(), |_| Box::pin(async { false }))
    }

    /// The same run, for the operation that `up` has chosen.
    pub fn chosen_by_up(&self) -> Self {
        Self { options: Options { is_chosen_by_up: true, ..Options::clone(&self.options) }.into(), ..self.clone() }
    }

    pub fn identity(&self) -> Result<Identity> {
        // Rendering needs no root, and only root can read what was remembered. What changes files refuses a damaged one.
        let remembered = HostState::load(&self.host).unwrap_or_default();
        let (ipv4, ipv6) = network::default_addresses();
        let mut identity = Identity {
            registered: None,
            hostname: self.host.hostname()?,
            node: self.options.node.clone().or(remembered.node),
            role: self.options.role.or(remembered.role),
            ipv4,
            ipv6,
        };
        // Nor can anybody else read the manifests.
        let _ = identity::keep(&self.host, &mut identity);
        Ok(identity)
    }

    pub fn settings(&self, config: &Config, version: Version) -> Result<Settings> {
        Ok(config.settings(&self.identity()?, version)?)
    }

    /// For commands that leave the version as it is.
    pub fn current_settings(&self, config: &Config) -> Result<Settings> {
        let version = running::version(&self.host)?.or(config.kubernetes_version());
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
    pub fn kubeadm_program(&self) -> Result<PathBuf> {
        match (&self.options.kubeadm, self.host.find_program("kubeadm")) {
            (Some(path), _) => Ok(path.clone()),
            (None, Some(own)) if which::which("kubeadm").is_err() => self.host.locate(own),
            (None, _) => Ok("kubeadm".into()),
        }
    }

    /// Keeps other agents off this host until the program ends.
    pub fn claim_host(&self) -> Result<()> {
        if self.options.dry_run || self.holds_host() {
            return Ok(());
        }
        let allowed = nix::unistd::geteuid().is_root() || !self.host.is_own_root();
        ensure!(allowed, Usage("this command changes the host, so it needs root".into()));
        // `status` holds the lock for an instant, to see whether it is free.
        let pause = |tries| std::thread::sleep(Duration::from_millis(20) * tries);
        let lock = (0..5).map(pause).find_map(|()| self.host.try_lock(paths::STATE).transpose());
        let lock = lock.ok_or_else(|| Refusal::new("another agent is running on this host; wait for it to end"))??;
        self.run.host_lock.get_or_init(|| lock);
        Ok(())
    }

    pub fn accepts(&self, risk: Risk) -> bool {
        self.options.accepted_risks.contains(&risk)
    }

    pub fn holds_host(&self) -> bool {
        self.run.host_lock.get().is_some()
    }

    pub async fn ask(&self, question: &str) -> Result<(), Refusal> {
        refuse_unless!((self.run.ask)(question.into()).await, "{question} Pass --yes to continue.");
        Ok(())
    }

    /// From now on no error counts as a refusal, since exit code 3 promises that nothing has changed.
    pub fn note_change(&self) {
        self.run.has_changed.set(true);
    }

    pub fn has_changed(&self) -> bool {
        self.run.has_changed.get()
    }

    pub fn cluster_lock(&self) -> Option<Rc<ClusterLock>> {
        self.run.cluster_lock.borrow().clone()
    }

    pub fn hold(&self, lock: ClusterLock) {
        self.run.cluster_lock.replace(Some(lock.into()));
    }

    /// Lets the next host go on at once, instead of when the lease runs out.
    pub async fn unlock_cluster(&self) {
        let lock = self.run.cluster_lock.take();
        if let Some(lock) = lock {
            lock.release().await;
        }
    }
}
