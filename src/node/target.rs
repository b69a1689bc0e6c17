//! What a host should have, worked out in staging before anything on it changes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use futures::future::try_join_all;

use super::{
    Agent, Applied, Wanted, delivered, identity,
    running::{self, pod_name},
};
use crate::{
    backup,
    base::{Refusal, clock, events, refuse, refuse_unless, task},
    config::{Component, List, PullPolicy, Role, Settings, Trial, paths, values},
    host::{File, FileSet, Host, Permissions, Staging, links, network},
    kubeadm::{
        Input, Kubeadm, flag_history, minor, render, spelling,
        static_pod::{API_SERVER, CONTROLLER_MANAGER, CORE, ETCD, SCHEDULER, StaticPod},
    },
    pki,
};

/// etcd reads these only when it has no data, so the config has no say in them.
const FIRST_START: [&str; 3] = ["initial-cluster", "initial-cluster-state", "initial-cluster-token"];

pub struct Target {
    pub kubeadm: Kubeadm,
    pub input: Input,
    /// What follows from the config.
    pub files: FileSet,
    /// Keys, certificates, inherited files and the config itself: written, but never taken for the agent's to remove.
    pub material: FileSet,
    /// Those that are not on the host yet, each with its checked copy.
    pub components: Vec<(Component, PathBuf)>,
    /// From a backup, for the files and folders that are new on this host.
    pub permissions: BTreeMap<PathBuf, Permissions>,
}

impl Target {
    /// `credentials` are the shared files to go by, with whatever certificates of this host may stay.
    pub async fn prepare(
        agent: &Agent,
        staging: &Staging,
        settings: &Settings,
        credentials: &FileSet,
        scope: pki::Scope,
    ) -> Result<Self> {
        let (version, oldest) = (settings.kubernetes_version, minor::OLDEST);
        anyhow::ensure!(
            version >= oldest,
            "Kubernetes {version} is older than {oldest}, the first that the agent supports"
        );
        let address = settings.node.address;
        refuse_unless!(
            network::is_own_address(address),
            "{address} is not an address of this host; correct its entry under `nodes`, or name the right one with --node"
        );
        if let Some(virtual_ip) = settings.virtual_ip.filter(|_| settings.node.role == Role::ControlPlane) {
            links::Link::toward(virtual_ip, address)?;
        }
        minor::warning(version).into_iter().chain(render::overridden_hardening(settings)).for_each(events::warn);
        require_one_pki(&agent.host, &settings.certificates.directory)?;
        let mut settings = settings.clone();
        if let Ok(applied) = Applied::read(agent).and_then(|applied| applied.settings(agent)) {
            settings = settings.succeeding(&applied);
        }
        identity::pin_name(&agent.host, &mut settings)?;
        delivered::add_to(&mut settings, &agent.host)?;
        let has_key = credentials.contains_key(Path::new(paths::ENCRYPTION_CONFIG));
        settings.api_server.encrypt_secrets |= has_key && pki::Lineage::among(credentials)?.encrypts;
        let signing = use_signing_certificate(&mut settings, credentials);
        let settings = &settings;
        let issuing = {
            let (settings, credentials) = (settings.clone(), credentials.clone());
            task::blocking(move || pki::issue(&settings, &credentials, scope, clock::now()))
        };
        let components = fetch_components(agent, staging, settings).await?;
        let kubeadm = open_kubeadm(agent, settings, &components).await?;
        let mut files = render::files(settings)?;
        let folder = staging.host_path()?.join("kubeadm");
        agent.host.remove(&folder)?;
        let input = Input::stage(&agent.host, folder, &files)?;
        let generated = match settings.node.role == Role::Worker || awaits_ca_key(agent, credentials)? {
            true => kubeadm.generate_without_pki(&input, settings.node.role).await,
            false => kubeadm.generate(&input, settings.node.role).await,
        };
        let mut material = credentials.clone();
        material.extend(issuing.await??);
        files.extend(generated?.into_iter().chain(signing));
        material.retain(|path, _| !files.contains_key(path));
        let has_no_set_mode =
            |(path, _): &(&PathBuf, _)| settings.tuning.files.get(*path).is_none_or(|it| it.mode.is_none());
        agent.host.keep_modes(files.iter_mut().chain(&mut material).filter(has_no_set_mode))?;
        let mut target = Self { kubeadm, input, files, material, components, permissions: BTreeMap::new() };
        if settings.node.role == Role::ControlPlane {
            settings.trial.iter().try_for_each(|trial| target.begin_trial(trial))?;
            require_known_folders(&target.pod(ETCD)?, settings, &agent.host)?;
            if let Some(installed) = running::pod(&agent.host, ETCD)? {
                target
                    .edit(ETCD, |pod| FIRST_START.iter().for_each(|flag| pod.set_flag(flag, installed.flag(flag))))?;
            }
        }
        Ok(target)
    }

    /// kubeadm has made the manifests of the old minor, and all but these three programs stay so.
    fn begin_trial(&mut self, Trial { programs, tag }: &Trial) -> Result<()> {
        refuse_unless!(
            *programs >= minor::OLDEST_FOR_TRIAL,
            "Kubernetes {programs} cannot run a trial, which needs {} or later; remove `trial` from the config",
            minor::OLDEST_FOR_TRIAL
        );
        for name in [API_SERVER, CONTROLLER_MANAGER, SCHEDULER] {
            let mut pod = self.pod(name)?;
            pod.begin_trial(tag).map_err(|why| {
                Refusal::new(format!("{name} cannot run a trial, since {why}; remove that, or `trial`"))
            })?;
            self.files.insert(paths::manifest(name).into(), pod.to_file()?);
        }
        Ok(())
    }

    /// The host keeps the config that it was brought to, for its timers and its backups.
    pub fn keep_config(&mut self, host: &Host, wanted: &Wanted) -> Result<()> {
        self.material.extend(wanted.files(host)?);
        Ok(())
    }

    /// So that a missing image stops an operation before its first change. A runtime that is still to be installed
    /// cannot be asked.
    pub async fn require_images(&self, host: &Host, settings: &Settings) -> Result<()> {
        if settings.tuning.pull_policy == PullPolicy::Never
            && let Ok(runtime) = host.runtime(&settings.node.cri_socket, &settings.node.name).await
        {
            for image in self.images()? {
                refuse_unless!(runtime.has_image(&image).await?, missing_image(&image));
            }
        }
        Ok(())
    }

    pub fn pod(&self, name: &str) -> Result<StaticPod> {
        StaticPod::among(&self.files, name)
    }

    pub fn edit(&mut self, name: &str, edit: impl FnOnce(&mut StaticPod)) -> Result<()> {
        let mut pod = self.pod(name)?;
        edit(&mut pod);
        self.files.insert(paths::manifest(name).into(), pod.to_file()?);
        Ok(())
    }

    /// How etcd starts without data. With `existing` it can only join, and never founds a cluster by accident.
    pub fn first_start(&mut self, peers: &str, state: &str, token: Option<&str>) -> Result<()> {
        let values = [Some(peers), Some(state), token];
        self.edit(ETCD, |pod| FIRST_START.iter().zip(values).for_each(|(flag, value)| pod.set_flag(flag, value)))
    }

    /// The names of the manifests, without `.yaml`.
    pub fn pod_names(&self) -> Vec<String> {
        self.files.keys().filter_map(|path| pod_name(path)).collect()
    }

    pub fn images(&self) -> Result<Vec<String>> {
        let pods = self.pod_names().iter().map(|name| self.pod(name)).collect::<Result<Vec<_>>>()?;
        Ok(pods.iter().flat_map(StaticPod::images).map(String::from).collect())
    }

    /// Refuses a control plane that would not start, for a flag that a program lacks or a file that the host lacks, or
    /// that a stray copy of a manifest would shadow: the kubelet reads `etcd.yaml.bak` too.
    pub fn require_whole(&self, agent: &Agent) -> Result<()> {
        for (path, file) in agent.host.read_tree(paths::MANIFESTS)? {
            let is_stray = path.parent() == Some(Path::new(paths::MANIFESTS)) && !self.files.contains_key(&path);
            let pod = StaticPod::parse(&file).map(|pod| pod.name().to_owned()).unwrap_or_default();
            refuse_unless!(
                !(is_stray && CORE.contains(&pod.as_str())),
                "{} defines the pod {pod} a second time, and the kubelet may run that one; move it out of the folder",
                path.display()
            );
        }
        CORE.into_iter().try_for_each(|name| anyhow::Ok(check_flags(name, &self.pod(name)?)?))?;
        let mut missing = Vec::new();
        for name in CORE {
            for path in backup::referenced(&self.pod(name)?.0) {
                if !(self.files.contains_key(&path) || self.material.contains_key(&path) || agent.host.exists(&path)?) {
                    missing.push(path);
                }
            }
        }
        missing.sort();
        missing.dedup();
        refuse_unless!(
            missing.is_empty(),
            "the control plane would lack {}. Join by `agent ticket --role control-plane` or from a backup that has \
             them, put them on this host, or turn off the setting that needs them",
            Vec::from_iter(missing.iter().map(|path| path.to_string_lossy())).join(", ")
        );
        Ok(())
    }
}

/// The controller manager signs only with a file of one certificate, and exits on a bundle. Returns that file.
fn use_signing_certificate(settings: &mut Settings, credentials: &FileSet) -> Option<(PathBuf, File)> {
    let flags = &mut settings.tuning.controller_manager.extra_args;
    let is_chosen = flags.keys().any(|flag| flag.0.starts_with("cluster-signing-") && flag.0.ends_with("cert-file"));
    let certificate = pki::signing_certificate(credentials).filter(|_| !is_chosen)?;
    let in_pod = settings.certificates.directory.join(Path::new(paths::SIGNING_CERT).file_name()?);
    flags.insert(values::Flag("cluster-signing-cert-file".into()), List(vec![values::Text(in_pod.to_str()?.into())]));
    Some((paths::SIGNING_CERT.into(), File::public(certificate)))
}

/// The usual folder becomes a link to the real one, which must not hide keys in either.
pub fn require_one_pki(host: &Host, real: &Path) -> Result<()> {
    let (usual, shown) = (paths::PKI, real.display());
    if host.is_same(usual, real)? {
        return Ok(());
    }
    refuse_unless!(
        host.read_tree(usual)?.is_empty(),
        "the PKI belongs in {shown} (certificates.directory, kubeadm's certificatesDir), and {usual} has files too. \
         If those are the PKI, run `ln -s {usual} {shown}`; if not, move {usual} away"
    );
    Ok(())
}

/// Makes the usual folder lead to the real one.
pub fn link_pki(host: &Host, real: &Path) -> Result<()> {
    if host.is_same(paths::PKI, real)? {
        return Ok(());
    }
    require_one_pki(host, real)?;
    host.remove(paths::PKI)?;
    std::fs::create_dir_all(host.locate(real)?).with_context(|| format!("cannot create {}", real.display()))?;
    // A relative link also works for a program that sees the host's root at /host.
    let beside = real.strip_prefix(paths::KUBERNETES).unwrap_or(real);
    host.ensure_link(paths::PKI, &beside.to_string_lossy())
}

/// The agent would otherwise guard, restore and set aside a folder that etcd does not use.
fn require_known_folders(etcd: &StaticPod, settings: &Settings, host: &Host) -> Result<()> {
    let (used, known) = (running::with_folders_of(etcd, &settings.etcd), &settings.etcd);
    refuse_unless!(
        etcd.flag("wal-dir").is_none_or(str::is_empty) || used.wal_dir.is_some(),
        "etcd's wal-dir is on no folder of the host, so each restart would lose its log; add one under etcd.extraVolumes"
    );
    let [used, known] = [&used, known].map(crate::etcd::data::Dirs::from);
    refuse_unless!(
        host.is_same(used.data, known.data)? && host.is_same(used.log(), known.log())?,
        "a patch moves etcd's data to {} and its log to {}, and the agent cannot follow that patch; say the same with \
         etcd.dataDir, etcd.extraArgs and etcd.extraVolumes",
        used.data.display(),
        used.log().display()
    );
    Ok(())
}

pub fn missing_image(image: &str) -> Refusal {
    Refusal::new(format!("the image {image} is not on this host and images.pullPolicy is Never; import it first"))
}

fn check_flags(program: &'static str, pod: &StaticPod) -> Result<(), Refusal> {
    let Some((version, (_, flags))) = pod.version().zip(spelling::command_line(&pod.0["spec"]["containers"][0])) else {
        return Ok(());
    };
    let Some(flag) = flags.into_keys().find(|flag| flag_history::lacks(program, version, flag)) else { return Ok(()) };
    let section = match program {
        API_SERVER => "apiServer",
        CONTROLLER_MANAGER => "controllerManager",
        SCHEDULER => "scheduler",
        _ => "etcd",
    };
    let mut remedy = match flag_history::renamed(program, version, &flag) {
        Some(other) => format!("rename it to `{other}` in {section}.extraArgs"),
        None => format!("remove it from {section}.extraArgs"),
    };
    if program == ETCD {
        remedy += ", or if kubeadm has added it, set an etcd.imageTag that fits this kubeadm";
    }
    refuse!("{program} {version} has no --{flag} and would not start; {remedy}")
}

/// Whether the host has a CA's certificate without its key, as a worker does, while the credentials have that key.
fn awaits_ca_key(agent: &Agent, credentials: &FileSet) -> Result<bool> {
    for key in credentials.keys().filter(|path| pki::is_shared(path) && path.extension().is_some_and(|it| it == "key"))
    {
        if agent.host.exists(key.with_extension("crt"))? && !agent.host.exists(key)? {
            return Ok(credentials.contains_key(Path::new(paths::CA_KEY)));
        }
    }
    Ok(false)
}

async fn fetch_components(agent: &Agent, staging: &Staging, settings: &Settings) -> Result<Vec<(Component, PathBuf)>> {
    let fetch = async |(index, component): (usize, &Component)| {
        let (host, component) = (agent.host.clone(), component.clone());
        let copy = staging.path().join(format!("component-{index}"));
        let fetching = move || {
            if host.has_component(&component)? {
                return anyhow::Ok(None);
            }
            events::note(format!("fetching {}", component.name));
            host.fetch_component(&component, &copy)?;
            Ok(Some((component, copy)))
        };
        task::blocking(fetching).await?
    };
    Ok(try_join_all(settings.tuning.components.iter().enumerate().map(fetch)).await?.into_iter().flatten().collect())
}

/// A kubeadm under `components` is the one to use, also before it is installed.
async fn open_kubeadm(agent: &Agent, settings: &Settings, fetched: &[(Component, PathBuf)]) -> Result<Kubeadm> {
    let is_kubeadm = |component: &Component| !component.archive && component.path.ends_with("kubeadm");
    let copy = fetched.iter().find(|(component, _)| is_kubeadm(component));
    let program = match (&agent.options.kubeadm, copy, settings.tuning.components.iter().find(|c| is_kubeadm(c))) {
        (None, Some((_, copy)), _) => copy.clone(),
        (None, None, Some(installed)) => agent.host.locate(&installed.path)?,
        _ => agent.kubeadm_program()?,
    };
    let kubeadm = Kubeadm::open(&agent.host, &program).await?;
    let (found, wanted) = (kubeadm.version, settings.kubernetes_version);
    refuse_unless!(
        (found.major, found.minor) == (wanted.major, wanted.minor),
        "kubeadm {found} does not fit Kubernetes {wanted}; name one of the same minor with --kubeadm or under `components`"
    );
    Ok(kubeadm)
}

/// Of another host's files, those that this one needs too: the shared keys and the operator's own files, but not
/// that host's certificates or what its config produced.
pub fn inheritable(files: &FileSet) -> FileSet {
    let produced =
        |path: &Path| [paths::MANIFESTS, paths::KUBEADM_INPUT, paths::CONFIG].iter().any(|p| path.starts_with(p));
    let wanted = |path: &Path| pki::is_shared(path) || !(produced(path) || pki::is_leaf(path));
    files.iter().filter(|(path, _)| wanted(path)).map(|(path, file)| (path.clone(), file.clone())).collect()
}

/// The host's credentials once it has taken over a cluster's files. Keys are always the cluster's; any other file that
/// the host has already is its own business.
pub fn inherit(agent: &Agent, cluster_files: &FileSet) -> Result<FileSet> {
    let api_server = StaticPod::among(cluster_files, API_SERVER).ok();
    let encryption = api_server.and_then(|pod| backup::named_by(&pod.0, "encryption-provider-config"));
    let mut credentials = pki::read(&agent.host)?;
    // Files from before any rotation have none, and the host's own would not fit them.
    if let Some(own) = credentials.get_mut(Path::new(paths::LINEAGE)) {
        *own = pki::Lineage::default().to_file()?;
    }
    // A ticket has no room for these, so only a backup brings them.
    let of_config = cluster_files.iter().filter(|(path, _)| path.starts_with(paths::CONFIG_FILES));
    for (path, file) in inheritable(cluster_files).into_iter().chain(of_config.map(|(a, b)| (a.clone(), b.clone()))) {
        let is_key = pki::is_shared(&path) || Some(&path) == encryption.as_ref();
        // The host's own are those of a later config, and an older file among them would be applied.
        let place = if path.starts_with(paths::CONFIG_FILES) { Path::new(paths::CONFIG_FILES) } else { &path };
        if is_key || !agent.host.exists(place).context("cannot compare the host's files with the cluster's")? {
            credentials.insert(path, file);
        }
    }
    Ok(credentials)
}
