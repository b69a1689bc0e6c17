//! Whether a backup can be restored.

use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::{
    backup::{Choice, Contents, Entry, Fault, drill, plain_location},
    base::{clock, events, refuse, refuse_unless},
    config::{Version, paths},
    fleet::{Catalog, Session},
    host::{Host, Staging},
    kubeadm::static_pod::{API_SERVER, ETCD, StaticPod},
    node::{Agent, Wanted, as_stored, config_among, fixed, running, target::Target},
};

/// Going back further than was asked for loses data, so an older backup is named and not just used.
pub async fn fetch(catalog: &Catalog, wanted: &Entry, staging: &Staging) -> Result<Contents> {
    let error = match catalog.repository.fetch(wanted, staging.path()).await {
        Err(error) if error.downcast_ref() == Some(&Fault::Damaged) => error,
        other => return other,
    };
    let older = catalog.choose(&Choice::Before(wanted.time)).unwrap_or_default();
    for entry in older.iter().filter(|entry| entry.id != wanted.id).take(5) {
        let scratch = tempfile::tempdir_in(staging.path())?;
        if catalog.repository.fetch(entry, scratch.path()).await.is_ok() {
            let id = entry.short_id();
            bail!(
                "{error:#}\nNothing was changed. Backup {id} is good and {} old: agent restore --snapshot {id}",
                clock::age(entry.time)
            );
        }
    }
    Err(error)
}

/// The backup's own config. If the cluster has left the repository that it names, the newest backup's is taken for that.
pub async fn config(catalog: &Catalog, contents: &Contents, staging: &Staging) -> Result<Wanted> {
    let own = config_among(&contents.files)?;
    let location = own.backup().map(|backup| plain_location(&backup.repository));
    if catalog.timelines.left.iter().all(|left| Some(&left.location) != location.as_ref()) {
        return Ok(own);
    }
    let newest = catalog.repository.fetch_files(&catalog.readable()?[0], staging.path()).await?;
    Ok(Wanted::given(own.with_keys_of(&*config_among(&newest.files)?, &["backup"])?))
}

/// The version to restore. KubeZero backups record only the minor version, so the config or kubeadm must supply the rest.
pub fn version(wanted: Option<Version>, entry: &Entry) -> Result<Version> {
    match entry.kubernetes_version {
        Some(version) if !entry.legacy => {
            if wanted.is_some_and(|wanted| wanted != version) {
                events::warn(format!(
                    "restoring Kubernetes {version}, as the backup has it; `agent upgrade` takes it to the config's"
                ));
            }
            Ok(version)
        }
        recorded => {
            wanted.filter(|wanted| recorded.is_none_or(|recorded| recorded.minor == wanted.minor)).with_context(|| {
                let minor = recorded
                    .map_or("the cluster's version".into(), |version| format!("a v1.{} release", version.minor));
                format!("this backup does not record its full version; set kubernetesVersion to {minor}")
            })
        }
    }
}

/// The drill's checks of the keys. A backup that was named is restored all the same: it may be the only one.
pub fn check_keys(session: &Session, snapshot: &Path, contents: &Contents, is_named: bool) -> Result<()> {
    let mut files = session.credentials.clone();
    files.extend(contents.files.clone());
    match drill::check_keys(snapshot, contents, &files, clock::now()) {
        // KubeZero's backups do not say which file has the encryption key.
        Err(error) if is_named || contents.manifest.is_none() => events::warn(format!("{error:#}")),
        Err(error) => refuse!(
            "{error:#}. Choose another from `agent backup list`, or name this one with --snapshot to restore it as it is"
        ),
        Ok(()) => {}
    }
    Ok(())
}

/// The config with what the backup's data already is.
pub fn as_made(agent: &Agent, mut config: Wanted, contents: &Contents, snapshot: &Path) -> Result<Wanted> {
    let is_encrypted = match StaticPod::among(&contents.files, API_SERVER) {
        Ok(api_server) => api_server.flag("encryption-provider-config").is_some(),
        Err(_) => {
            let uploaded = drill::kubeadm_config(snapshot)?.unwrap_or_default();
            config = as_stored::as_uploaded(agent, config, &uploaded)?;
            fixed::is_encrypted(&uploaded) || contents.files.contains_key(Path::new(paths::ENCRYPTION_CONFIG))
        }
    };
    if is_encrypted { Ok(config) } else { as_stored::without_encryption(agent, config) }
}

/// Data that was within its own quota may not fit the config's.
pub fn check_quota(snapshot: &Path, contents: &Contents, target: &Target) -> Result<()> {
    let (size, quota) = (std::fs::metadata(snapshot)?.len(), running::quota_of(&target.pod(ETCD)?));
    let earlier = StaticPod::among(&contents.files, ETCD).map_or(0, |etcd| running::quota_of(&etcd));
    refuse_unless!(
        size < quota || earlier <= quota,
        "the backup has {} MiB, and the config gives etcd a quota of {} MiB; set `quota-backend-bytes: {earlier}` under \
         etcd.extraArgs, as the backup had it",
        size >> 20,
        quota >> 20
    );
    Ok(())
}

pub fn warn_of_other_pods(host: &Host, contents: &Contents, target: &Target) -> Result<()> {
    for path in contents.files.keys().filter(|path| path.starts_with(paths::MANIFESTS)) {
        if !target.files.contains_key(path) && !host.exists(path)? {
            events::warn(format!(
                "the backup has {}, which the config does not, so it is not put in place; if you need that pod, copy \
                 it out with `restic dump`, or add it under staticPods",
                path.display()
            ));
        }
    }
    Ok(())
}
