//! The steps that take a backup and expire old ones.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use crate::{
    backup::{
        self, Entry, Fault, Listing, Manifest, MemberRecord, Reason, Repository, SNAPSHOT_FILE, catalog, retention,
    },
    config::paths,
    engine::events,
    etcd::{
        Cluster, Member, Pulse, Store,
        records::{BackupRecord, LAST_BACKUP, LAST_PRUNE},
        snapshot,
    },
    host::File,
    kubeadm::static_pod::ETCD,
    ops::{Refusal, local, refusal::require, session::Session, steps::Work},
    pki,
};

/// Pruning rewrites much of the repository and locks out every other host.
const PRUNE_EVERY: Duration = Duration::from_hours(24);

/// A follower, since streaming costs the member time that a leader needs; and this host's own if it is one.
fn source(cluster: &Cluster, own: Option<u64>) -> Option<&Pulse> {
    cluster.serving().min_by_key(|member| (member.is_leader(), Some(member.id) != own))?.pulse.as_ref()
}

/// Fills `dir` with a whole backup.
async fn stage(session: &Session<'_>, cluster: &Cluster, dir: &Path, reason: Reason) -> Result<Manifest> {
    let (host, settings) = (session.host(), &session.settings);
    let mut files = backup::collect(host, &settings.etcd.data_dir)?;
    // The way back from an upgrade must not lead to the very config that may break it.
    let applied = host.read(paths::APPLIED_CONFIG)?.filter(|_| reason == Reason::BeforeUpgrade);
    files.insert(paths::CONFIG.into(), applied.unwrap_or(File::private(session.agent.config()?.text())));
    let pulse = source(cluster, session.own_member(cluster).map(|own| own.id)).context("no member serves")?;
    let digest = session.etcd()?.save_snapshot(&pulse.url, &dir.join(SNAPSHOT_FILE)).await?;
    let record = |m: &Member| MemberRecord {
        name: m.name.clone(),
        peer_urls: m.peer_urls.clone(),
        client_urls: m.client_urls.clone(),
    };
    let mut manifest = Manifest {
        version: backup::FORMAT,
        cluster: settings.cluster_name.clone(),
        ca_pin: pki::ca_pin(&host.require(paths::CA_CERT)?)?,
        etcd_cluster_id: format!("{:x}", cluster.id),
        kubernetes_version: session.agent.installed_version()?.unwrap_or(settings.kubernetes_version),
        etcd_version: pulse.version,
        etcd_image: local::pod(host, ETCD)?.and_then(|pod| pod.images().next().map(String::from)),
        revision: snapshot::revision(dir.join(SNAPSHOT_FILE))?,
        members: cluster.members.iter().map(record).collect(),
        host: settings.node.name.clone(),
        time: Timestamp::now(),
        reason,
        snapshot: digest,
        files: Default::default(),
    };
    backup::stage(dir, &mut manifest, &files)?;
    Ok(manifest)
}

/// Only a cluster's first backup may create the repository: later, its absence means that something is wrong.
async fn list_or_create(session: &Session<'_>, cluster: &Cluster, repository: &Repository) -> Result<Listing> {
    let is_absent = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Fault::NoRepository | Fault::NoBucket));
    match repository.list().await {
        Err(error) if is_absent(&error) => {}
        listed => return listed,
    }
    let last: Option<BackupRecord> = session.etcd()?.store(cluster).get(LAST_BACKUP).await?;
    if let Some(last) = last.filter(|last| last.repository == repository.to_string()) {
        bail!(
            "the repository {repository} has vanished: it took a backup {} ago. Check its mounts and credentials, or \
             start a new one with `agent backup init`",
            super::age(last.time)
        );
    }
    // Two overlapping `restic init` would both succeed, and spoil the repository.
    let own_turn = !session.holds_lock() && !cluster.is_out_of_space();
    if own_turn {
        session.lock(cluster, "backup").await?;
    }
    let created = repository.init().await;
    if own_turn {
        session.agent.unlock_cluster().await;
    }
    if created? { Ok(Listing::default()) } else { repository.list().await }
}

pub async fn take(work: &Work<'_>, reason: Reason) -> Result<()> {
    let taken = take_into_repository(work, reason).await;
    match (reason, taken) {
        // The operation itself has succeeded, perhaps from a repository that is read-only.
        (Reason::AfterRestore | Reason::AfterUpgrade, Err(error)) => {
            events::warn(format!("no backup was taken; run `agent backup` soon: {error:#}"));
            Ok(())
        }
        (_, taken) => taken,
    }
}

async fn take_into_repository(work: &Work<'_>, reason: Reason) -> Result<()> {
    let session = work.session;
    let Some(repository) = work.repository().await? else { return Ok(()) };
    let cluster = session.quorate_cluster().await?;
    let dir = tempfile::tempdir_in(work.staging.path())?;
    let (listing, manifest) =
        tokio::try_join!(list_or_create(session, &cluster, &repository), stage(session, &cluster, dir.path(), reason))?;
    listing.gap().into_iter().for_each(events::warn);
    let (mut all, name) = (listing.entries, &manifest.cluster);
    let newest_pin = catalog::of_cluster(&all, name).into_iter().find_map(|entry| entry.ca_pin);
    require(newest_pin.is_none_or(|pin| pin == manifest.ca_pin), || Refusal::NameTaken(name.clone()))?;

    let entry =
        Entry::of(repository.upload(dir.path(), &manifest).await?, &manifest).context("the backup has no tags")?;
    dir.close()?;
    if reason == Reason::BeforeUpgrade {
        let scratch = tempfile::tempdir_in(work.staging.path())?;
        repository.fetch(&entry, scratch.path()).await.context("the backup does not read back")?;
    }
    all.push(entry.clone());
    let mut own = catalog::of_cluster(&all, name);
    own.sort_by_key(|other| other.id != entry.id);
    if own.first().is_some_and(|stored| stored.superseded) {
        events::warn(
            "this cluster has been restored elsewhere since, so this backup will not count as the newest; see `agent status`",
        );
    }
    work.backups.replace(own);
    if !cluster.is_out_of_space() {
        note(&session.etcd()?.store(&cluster), LAST_BACKUP, &entry.id, &repository).await;
    }
    Ok(())
}

async fn note(store: &Store, name: &str, id: &str, repository: &Repository) {
    let record = BackupRecord { id: id.into(), time: Timestamp::now(), repository: repository.to_string() };
    store
        .put(name, &record)
        .await
        .unwrap_or_else(|error| events::warn(format!("cannot record the backup in etcd: {error:#}")));
}

/// Only after a good backup, whose listing it goes by.
pub async fn retain(work: &Work<'_>) -> Result<()> {
    let (session, entries) = (work.session, work.backups.borrow().clone());
    let (Some(repository), Some(newest)) = (work.repository().await?, entries.first().filter(|new| !new.superseded))
    else {
        return Ok(());
    };
    let tidy = async {
        let days = std::env::var_os("RESTIC_RETENTION").unwrap_or_default();
        let keep = retention::policy(session.settings.backup.as_ref().and_then(|it| it.keep), &days.to_string_lossy())?;
        let expired = retention::expired(&catalog::of_cluster(&entries, &newest.cluster), keep);
        if expired.is_empty() {
            return Ok(());
        }
        repository.forget(&expired).await?;
        let store = session.store().await?;
        match store.get::<BackupRecord>(LAST_PRUNE).await? {
            Some(last) if Timestamp::now() < last.time + PRUNE_EVERY => return Ok(()),
            Some(_) => repository.prune().await?,
            // The count starts now: a young repository has nothing worth pruning.
            None => {}
        }
        note(&store, LAST_PRUNE, &newest.id, &repository).await;
        anyhow::Ok(())
    };
    tidy.await.unwrap_or_else(|error| {
        events::warn(format!("the backup is good, but old ones could not be removed: {error:#}"))
    });
    Ok(())
}

/// The same folder as a backup has, in place of the last one.
pub async fn save_locally(work: &Work<'_>) -> Result<()> {
    let (session, host) = (work.session, work.session.host());
    let (staged, kept) = (work.staging.host_path()?.join("backup"), Path::new(paths::STATE).join("before-upgrade"));
    let dir = host.make_private_dir(&staged)?;
    stage(session, &session.quorate_cluster().await?, &dir, Reason::BeforeUpgrade).await?;
    nix::unistd::syncfs(std::fs::File::open(&dir)?)?;
    host.remove(&kept)?;
    host.rename(staged, &kept)?;
    events::note(format!("the snapshot and the PKI are in {}", kept.display()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_snapshot_comes_from_a_serving_follower_if_there_is_one() {
        for (states, own, expected) in
            [("L", 1, Some(1)), ("Lss", 3, Some(3)), ("Lds", 1, Some(3)), ("Ly", 2, Some(1)), ("ad", 1, None)]
        {
            let url = source(&Cluster::sketch(states), Some(own)).map(|pulse| pulse.url.clone());
            assert_eq!(url, expected.map(|n| format!("https://10.0.0.{n}:2379")), "{states}");
        }
    }
}
