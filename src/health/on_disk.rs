//! The facts that this host's own files give.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::Result;

use super::facts::{Facts, Keys, Operation, Standing, Watch};
use crate::{
    backup,
    base::{clock, versioned},
    config::{Role, Settings, paths},
    etcd::{
        data::{self, Data, Dirs},
        snapshot,
    },
    fleet::{Diagnosis, Fence, Session},
    host::{Host, network},
    kubeadm::static_pod::{API_SERVER, CORE},
    node::{
        Intent, Lifecycle, identity, journal::Journal, maintenance::Maintenance, rehearsal::Rehearsal, running,
        state::HostState,
    },
    pki,
};

pub fn noting<T>(errors: &mut Vec<String>, result: Result<T>) -> Option<T> {
    result.map_err(|error| errors.push(format!("{error:#}"))).ok()
}

/// `whole` says that the whole host is in sight. A metrics pod has only a few of its folders, and there a missing file
/// says nothing.
pub fn observe(Diagnosis { session, has_config, wanted: config, config_error }: &Diagnosis, whole: bool) -> Facts {
    let (agent, host, settings, now) = (&session.agent, session.host(), &session.settings, clock::now());
    let mut unreadable = Vec::new();
    let errors = &mut unreadable;
    let lifecycle = noting(errors, Lifecycle::read(host)).unwrap_or(Lifecycle::Blank);
    if let Lifecycle::Unreadable(journal) = &lifecycle {
        errors.push(Lifecycle::refusal(journal).to_string());
    }
    let standing = noting(errors, standing(session, &lifecycle)).unwrap_or_default();
    let installed = !matches!(standing, Standing::Blank | Standing::Left | Standing::Rehearsal);
    let wanted = config
        .as_ref()
        .and_then(|config| noting(errors, agent.settings(config, config.version_after(settings.kubernetes_version))));
    let is_control_plane = installed && settings.node.role == Role::ControlPlane;
    let mut certificates = if installed { pki::inspect(settings, &session.credentials, now) } else { Vec::new() };
    // A kubelet's serving certificate that nobody verifies may run out unrenewed, and must raise no alert.
    let is_idle = |path: &Path| match settings.node.role == Role::ControlPlane && settings.api_server.verify_kubelets {
        true => path.ends_with("kubelet-server-current.pem"),
        false => path == paths::KUBELET_SERVING_CERT,
    };
    certificates.retain(|report| !is_idle(&report.path));
    if !has_config {
        // Only their dates can be judged without the config.
        certificates.retain(|report| report.expires.is_some());
        let misfits = certificates.iter_mut().filter(|report| matches!(report.state, pki::State::Misfit(_)));
        misfits.for_each(|report| report.state = pki::State::Ok);
    }
    let volume = settings.etcd.volume.clone().filter(|_| whole && settings.node.role == Role::ControlPlane);
    let etcd = Dirs::from(&settings.etcd);
    let of_etcd = [etcd.data, etcd.separate_log.unwrap_or(etcd.data)].into_iter().filter(|_| is_control_plane);
    let folders = of_etcd.chain([paths::KUBERNETES, paths::STATE, paths::KUBELET_DIR].map(Path::new));
    let disks = Vec::from_iter(folders.filter(|_| whole && installed).filter_map(|it| noting(errors, host.disk(it))));
    let owner = match noting(errors, data::inspect(host, etcd)) {
        Some(Data::Of(owner)) => Some(owner),
        _ => None,
    };
    let cluster_id = owner.map(|owner| owner.cluster);
    let is_current = |watch: &Watch| watch.differing_member.is_none_or(|id| owner.is_some_and(|it| it.member == id));
    Facts {
        now,
        standing,
        rehearsal: (lifecycle == Lifecycle::Rehearsal)
            .then(|| noting(errors, Rehearsal::load(host)))
            .flatten()
            .flatten(),
        node: settings.node.name.clone(),
        cluster_name: has_config.then(|| settings.cluster_name.clone()),
        version: noting(errors, running::version(host)).flatten(),
        trial_programs: noting(errors, running::trial_programs(host)).flatten(),
        config_error: config_error.clone(),
        digest: wanted.as_ref().map(Settings::shared_digest),
        listed: wanted.as_ref().unwrap_or(settings).control_planes().cloned().collect(),
        unlisted_names: match *has_config && installed {
            true => pki::unlisted_names(settings, &session.credentials, pki::API_SERVER_CERT),
            false => Vec::new(),
        },
        missing_inputs: noting(errors, missing_inputs(host, whole)).unwrap_or_default(),
        keys: is_control_plane.then(|| noting(errors, keys(session))).flatten().unwrap_or_default(),
        lost_address: noting(errors, identity::advertised(host)).flatten().filter(|it| !network::is_own_address(*it)),
        new_hostname: (installed && whole).then(|| noting(errors, new_hostname(host))).flatten().flatten(),
        etcd_devices: disks.iter().take(if is_control_plane { 2 } else { 0 }).map(|disk| disk.device).collect(),
        disks: {
            let mut seen = BTreeSet::new();
            disks.into_iter().filter(|disk| seen.insert(disk.device)).collect()
        },
        operation: lifecycle.intent().and_then(|intent| noting(errors, operation(host, intent))),
        missing_volume: volume.filter(|volume| noting(errors, host.is_mount_point(volume)) == Some(false)),
        edited: noting(errors, edited(host, whole)).unwrap_or_default(),
        watch: noting(errors, watch(host)).flatten().filter(is_current),
        maintenance: noting(errors, Maintenance::load(host)).flatten(),
        certificates,
        cluster_id,
        fence: noting(errors, Fence::stored(host)).flatten().filter(|fence| fence.is_for(cluster_id)),
        member: (settings.node.etcd_name.clone(), settings.etcd_peer_url()),
        quota: noting(errors, running::etcd_quota(host)),
        unreadable,
        ..Facts::default()
    }
}

fn watch(host: &Host) -> Result<Option<Watch>> {
    Ok(host.read(Watch::PATH)?.map(|file| versioned::read(Watch::PATH, &file.content, Watch::FORMAT)).transpose()?)
}

fn standing(session: &Session, lifecycle: &Lifecycle) -> Result<Standing> {
    let host = session.host();
    Ok(if *lifecycle == Lifecycle::Left {
        Standing::Left
    } else if *lifecycle == Lifecycle::Rehearsal {
        Standing::Rehearsal
    } else if running::is_parked(host)? {
        Standing::Stopped
    } else if running::is_started(host)? {
        Standing::ControlPlane
    } else if !host.exists(paths::KUBELET_CONF)? {
        Standing::Blank
    } else if session.has_credentials() && session.settings.node.role == Role::ControlPlane {
        Standing::ControlPlane
    } else {
        Standing::Worker
    })
}

fn operation(host: &Host, intent: &Intent) -> Result<Operation> {
    let journal = Journal::load(host)?;
    Ok(Operation {
        command: intent.command().into(),
        remedy: intent.remedy(),
        started: journal.as_ref().map_or_else(clock::now, |journal| journal.started),
        step: journal.and_then(|mut journal| Some(journal.steps.pop()?.step)),
        running: host.is_locked(paths::STATE)?,
    })
}

/// Unless the host is `whole`, only files of /etc/kubernetes count as missing.
pub fn edited(host: &Host, whole: bool) -> Result<Vec<PathBuf>> {
    let mut edited = Vec::new();
    for (path, hash) in HostState::load(host)?.files {
        let found = host.read(&path)?.map(|file| pki::sha256_hex(&file.content));
        if found.map_or(whole || path.starts_with(paths::KUBERNETES), |found| found != hash) {
            edited.push(path);
        }
    }
    Ok(edited)
}

/// Without the certificates that the agent issues, which have their own report.
fn missing_inputs(host: &Host, whole: bool) -> Result<Vec<PathBuf>> {
    let mut missing = BTreeSet::new();
    for name in CORE {
        for path in running::pod(host, name)?.map(|pod| backup::referenced(&pod.0)).unwrap_or_default() {
            if (whole || path.starts_with(paths::KUBERNETES)) && !pki::is_leaf(&path) && !host.exists(&path)? {
                missing.insert(path);
            }
        }
    }
    Ok(missing.into_iter().collect())
}

fn keys(session: &Session) -> Result<Keys> {
    let is_rotating = pki::Lineage::among(&session.credentials)?.sides.is_some();
    let (host, mut keys) =
        (session.host(), Keys { files: pki::fingerprints(&session.credentials), encryption: None, is_rotating });
    let Some(api_server) = running::pod(host, API_SERVER)? else { return Ok(keys) };
    keys.encryption = match backup::named_by(&api_server.0, "encryption-provider-config") {
        None => Some((paths::ENCRYPTION_CONFIG.into(), Vec::new(), Vec::new())),
        Some(path) => {
            let found = host.read(&path)?.and_then(|file| pki::encryption_keys(&file.content));
            found.map(|(reads, writes)| (path, reads, writes))
        }
    };
    Ok(keys)
}

fn new_hostname(host: &Host) -> Result<Option<String>> {
    match identity::registered_name(host)? {
        Some(name) if identity::would_be_renamed(host, &name)? => host.hostname().map(Some),
        _ => Ok(None),
    }
}

/// Only while etcd is down: a database that is being written does not read as whole.
pub fn damage(session: &Session) -> Option<String> {
    let (host, dirs) = (session.host(), Dirs::from(&session.settings.etcd));
    let damage = match data::inspect(host, dirs).ok()? {
        Data::None => "is missing".into(),
        Data::Partial => "is incomplete".into(),
        Data::Of(_) => {
            format!("is damaged ({:#})", snapshot::revision(host.locate(data::database(dirs.data)).ok()?).err()?)
        }
    };
    Some(format!("etcd's data in {} {damage}", dirs.data.display()))
}
