//! The steps that take a backup.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;

use super::timeline::{ForBackup, timeline_for_backup};
use crate::{
    backup::{
        self, Entry, Fault, Listing, Manifest, MemberRecord, Ownership, Reason, Repository, SNAPSHOT_FILE,
        stream::Storage,
    },
    base::{clock, events, refuse_unless, wait_for, within},
    config::{paths, sha256},
    driver::{Recovery, Step, Work},
    etcd::{
        Cluster, Member, MemberStatus, Store,
        records::{self, BackupRecord, CLUSTER, ClusterRecord, FAILED_BACKUP, Failure, LAST_BACKUP},
        snapshot,
        streams::{Base, Stream, timeline},
    },
    fleet::{Catalog, Session, probes::PROBE},
    host::{File, FileSet},
    kubeadm::static_pod::{API_SERVER, CORE, ETCD, StaticPod},
    node::{Applied, Intent, Lifecycle, backup_settings, parts::Part, rollback, state::HostState},
    pki,
};

/// For a streamer that is just starting.
const STREAM_START: Duration = Duration::from_secs(10);

/// A follower, since streaming costs the member time that a leader needs; and this host's own if it is one. Without a
/// quorum, the voter that has the most of the log.
fn source(cluster: &Cluster, own: Option<u64>) -> Option<&MemberStatus> {
    match cluster
        .serving()
        .min_by_key(|member| (cluster.is_corrupt(member.id), member.is_leader(), Some(member.id) != own))
    {
        Some(member) => member.status.as_ref(),
        None => cluster.voters().filter_map(|member| member.status.as_ref()).max_by_key(|it| it.raft_index),
    }
}

pub async fn is_control_plane_ready(session: &Session) -> bool {
    let probe = async |name| {
        let pod = StaticPod::on_host(session.host(), name)?.context("it has no manifest")?;
        // A hardened API server answers no anonymous probe.
        let Some((origin, path)) = pod.probe().filter(|_| name != API_SERVER) else { return Ok(()) };
        within(PROBE, crate::cluster::probe(&origin, &path)).await.map(drop)
    };
    try_join_all(CORE.map(probe)).await.is_ok() && session.is_api_ready().await
}

/// A swap places the config before the manifests, and records the hashes last. Until then the old pods can be ready.
fn has_placed_every_file(session: &Session) -> bool {
    let (Ok(state), Ok(config)) = (HostState::load(session.host()), session.host().require(paths::APPLIED_CONFIG))
    else {
        return false;
    };
    state.files.get(Path::new(paths::APPLIED_CONFIG)) == Some(&sha256(&config))
}

/// The host's files with the config that is in force, never with one that has not been seen to run.
async fn files(session: &Session) -> Result<FileSet> {
    let host = session.host();
    let (mut files, mut applied) =
        (backup::collect(host, &session.settings.etcd.data_dir)?, Applied::read(&session.agent)?);
    let is_swapping = Lifecycle::read(host)?.intent() == Some(&Intent::Upgrade { is_swapping: true });
    if is_swapping
        && !(has_placed_every_file(session) && is_control_plane_ready(session).await)
        && let Ok(before) = rollback::read(host)
    {
        for (path, file) in before.files.into_iter().filter_map(|(path, file)| Some((path, file?))) {
            if path == Path::new(paths::APPLIED_CONFIG) {
                applied = applied.with_copy(&file)?;
            }
            files.entry(path).and_modify(|newer| *newer = file);
        }
    }
    files.insert(paths::CONFIG.into(), File::private(applied.for_other_hosts()?.text()));
    Ok(files)
}

/// It is begun here if the streamer has not yet done so, so that the backup that ends a restore is its first base.
async fn current_stream(session: &Session, cluster: &Cluster) -> Option<Stream> {
    let begin = async {
        let repository = Repository::open(session.host(), session.settings.backup.as_ref()).await?;
        session.current_stream(cluster, &repository.context("there is no repository")?).await
    };
    begin.await.inspect_err(|error| events::warn(format!("no stream will go on from this backup: {error:#}"))).ok()
}

/// Saves the snapshot in `dir`, and gathers the rest of a backup.
async fn capture(
    session: &Session,
    cluster: &Cluster,
    dir: &Path,
    reason: Reason,
    label: Option<String>,
) -> Result<(Manifest, FileSet)> {
    let (host, settings) = (session.host(), &session.settings);
    let files = files(session).await?;
    let [api_server, etcd] = [API_SERVER, ETCD].map(|name| StaticPod::among(&files, name).ok());
    let ca_pin = pki::ca_pin(&files.get(Path::new(paths::CA_CERT)).context("there is no CA")?.content)?;
    let rotation = pki::Lineage::among(&files).ok().and_then(|lineage| lineage.rotation);
    let known: Option<ClusterRecord> = match cluster.has_quorum() {
        true => session.etcd()?.store(cluster).get(CLUSTER).await?,
        false => None,
    };

    let stream = match session.settings.has_continuous_backup() && cluster.has_quorum() {
        true => current_stream(session, cluster).await,
        false => None,
    };

    let status = source(cluster, session.own_member(cluster).map(|own| own.id)).context("no member answers")?;
    let digest = session.etcd()?.save_snapshot(&status.url, &dir.join(SNAPSHOT_FILE)).await?;
    // Data can only need a key that every host has had before.
    let lineage = files.get(Path::new(paths::LINEAGE)).map(|file| &file.content);
    anyhow::ensure!(
        host.read(paths::LINEAGE)?.as_ref().map(|file| &file.content) == lineage,
        "a rotation has changed this host's keys during the backup; take another"
    );
    let record = |m: &Member| MemberRecord {
        name: m.name.clone(),
        peer_urls: m.peer_urls.clone(),
        client_urls: m.client_urls.clone(),
    };
    let manifest = Manifest {
        version: backup::FORMAT,
        cluster: settings.cluster_name.clone(),
        cluster_uid: known
            .map(|known| known.uid)
            .or(rotation.as_ref().map(|it| it.cluster_uid.clone()))
            .filter(|uid| *uid != ca_pin),
        ca_pin,
        etcd_cluster_id: format!("{:x}", cluster.id),
        kubernetes_version: api_server.and_then(|pod| pod.runs_as()).unwrap_or(settings.kubernetes_version),
        etcd_version: status.version,
        etcd_image: etcd.and_then(|pod| pod.images().next().map(String::from)),
        revision: snapshot::revision(dir.join(SNAPSHOT_FILE))?,
        members: cluster.members.iter().map(record).collect(),
        host: settings.node.name.clone(),
        time: clock::now(),
        reason,
        snapshot: digest,
        files: Default::default(),
        label,
        ownership: Ownership::read(host, &files, &settings.etcd.data_dir)?,
        keys: stream.as_ref().map(|_| backup::keys_digest(&files)).transpose()?,
        stream,
        rotation: rotation.map(|it| format!("{}.{}", it.id, it.phase)),
        timeline: None,
    };
    Ok((manifest, files))
}

/// Only a cluster's first backup may create the repository: later, its absence means that something is wrong.
async fn list_or_create(session: &Session, cluster: &Cluster, repository: &Repository) -> Result<Listing> {
    let is_absent = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Fault::NoRepository | Fault::NoBucket));
    match repository.list().await {
        Err(error) if is_absent(&error) => {}
        listed => return listed,
    }
    let last: Option<BackupRecord> = session.etcd()?.store(cluster).get(LAST_BACKUP).await?;
    if let Some(last) = last.filter(|last| last.repository == repository.to_string()) {
        bail!(
            "the repository {repository} no longer exists, although a backup was stored there {} ago. Check its mounts and credentials, or \
             start a new one with `agent backup init`",
            clock::age(last.time)
        );
    }
    // Two overlapping `restic init` would both succeed, and spoil the repository.
    let own_turn = !session.holds_lock();
    if own_turn {
        session.lock(cluster, "backup").await?;
    }
    let created = repository.init().await;
    if own_turn {
        session.agent.unlock_cluster().await;
    }
    if created? { Ok(Listing::default()) } else { repository.list().await }
}

/// The snapshot, and the parts of it that restic has packed and not sent yet.
pub fn room_for_backup(cluster: &Cluster) -> u64 {
    cluster.largest_database() + cluster.largest_database().min(128 << 20)
}

pub fn take_backup(reason: Reason) -> Step {
    take_labelled_backup(reason, None)
}

pub fn take_labelled_backup(reason: Reason, label: Option<String>) -> Step {
    let (name, description) = match reason {
        Reason::BeforeUpgrade => ("backup-before", "take a backup, and check it"),
        _ => ("backup", "take a backup"),
    };
    Step::new(name, description, Recovery::Harmless, async move |work| {
        let taken = take_into_repository(work, reason, label.clone()).await;
        match (reason, taken) {
            // The operation itself has succeeded, perhaps from a repository that is read-only.
            (Reason::AfterRestore | Reason::AfterUpgrade, Err(error)) => {
                note_failed_backup(&work.session, &error).await;
                events::warn(format!("no backup was taken; run `agent backup` soon: {error:#}"));
                Ok(())
            }
            (_, taken) => taken,
        }
    })
}

async fn take_into_repository(work: &Work, reason: Reason, label: Option<String>) -> Result<()> {
    let session = &work.session;
    // The host may be read-only.
    _ = backup_settings::note_wanted(&session.agent);
    let Some(repository) = work.repository().await? else { return Ok(()) };
    let cluster = match session.cluster().await {
        Ok(cluster) if cluster.has_quorum() || reason == Reason::Regular => cluster,
        _ => session.held_cluster().await?,
    };
    if cluster.has_quorum() {
        session.require_not_left(&cluster, &repository).await?;
    }
    let dir = tempfile::tempdir_in(work.staging.path())?;
    let (listing, (mut manifest, files)) = tokio::try_join!(
        list_or_create(session, &cluster, &repository),
        capture(session, &cluster, dir.path(), reason, label)
    )?;
    // A move may have come before the snapshot, which then holds the new stream's key.
    let recorded = match cluster.has_quorum() {
        true => session.recorded_timeline(&cluster).await?,
        false => records::in_database(&dir.path().join(SNAPSHOT_FILE), &timeline(cluster.id))?,
    };
    session.require_not_left_by(recorded.as_ref(), &repository).await?;
    listing.gap().into_iter().for_each(events::warn);
    let (name, uid) = (&manifest.cluster, manifest.cluster_uid.clone().unwrap_or(manifest.ca_pin.clone()));
    let mut catalog = Catalog::new(repository.clone(), &listing, name);
    refuse_unless!(
        catalog.timelines.uid.as_ref().is_none_or(|newest| *newest == uid),
        "the repository has backups of another cluster named `{name}`, with another CA; use another repository for this one"
    );
    match Box::pin(timeline_for_backup(session, &cluster, &mut catalog)).await? {
        ForBackup::Unknown => {}
        ForBackup::Same(own) => manifest.timeline = Some(own),
        ForBackup::New(own) => (manifest.timeline, manifest.stream, manifest.keys) = (Some(own), None, None),
    }
    catalog.require_writable()?;
    backup::stage(dir.path(), &mut manifest, &files)?;

    let entry =
        Entry::of(repository.upload(dir.path(), &manifest).await?, &manifest).context("the backup has no tags")?;
    dir.close()?;
    if reason == Reason::BeforeUpgrade {
        let scratch = tempfile::tempdir_in(work.staging.path())?;
        repository.fetch(&entry, scratch.path()).await.context("the new backup cannot be read from the repository")?;
    }
    if cluster.has_quorum() && !cluster.has_alarm() {
        let store = session.etcd()?.store(&cluster);
        record(&store, &cluster, &manifest, &entry, &repository).await;
        if let Err(error) = store.get_or_put(CLUSTER, &ClusterRecord { uid }).await {
            events::warn(format!("cannot record the cluster's UID in etcd: {error:#}"));
        }
        if let Err(error) = await_stream(session, &store, &repository, &manifest).await {
            events::warn(format!("no stream goes on from this backup yet; see `agent status`: {error:#}"));
        }
    }
    work.backup.replace(Some(entry.id.clone()));
    catalog.add(entry);
    if let Some(rivalry) = rivalry(&catalog).filter(|_| reason != Reason::Regular) {
        events::warn(rivalry);
    }
    work.catalog.replace(Some(catalog));
    Ok(())
}

/// Why a blank host would not restore the backup that has just been taken, with the remedy.
pub fn rivalry(catalog: &Catalog) -> Option<String> {
    let rivalry = catalog.timelines.rivalry(catalog.followed()?)?;
    Some(format!("{rivalry}. If this is the cluster to keep, run `agent backup settle`"))
}

async fn record(store: &Store, cluster: &Cluster, manifest: &Manifest, entry: &Entry, repository: &Repository) {
    if let Some((stream, keys)) = manifest.stream.clone().zip(manifest.keys.clone()) {
        let Manifest { revision, time, kubernetes_version, .. } = *manifest;
        // Without this record the streamer takes one more backup.
        _ = store
            .put(&timeline(cluster.id), &Base { stream: stream.id, revision, time, kubernetes_version, keys })
            .await;
    }
    note_backup(store, LAST_BACKUP, entry, repository).await;
    if let Err(error) = store.forget_failure(FAILED_BACKUP).await {
        events::warn(format!("cannot clear the record of an earlier failed backup: {error:#}"));
    }
}

/// Until its stream has reached a base, `restore` must take the stream for lost.
async fn await_stream(session: &Session, store: &Store, repository: &Repository, base: &Manifest) -> Result<()> {
    let Some(stream) = base.stream.as_ref().filter(|stream| !stream.is_batched) else { return Ok(()) };
    let has_service =
        session.host().services().and_then(|services| services.is_installed(Part::Streamer.service())).unwrap_or(false);
    if !has_service && store.streamer().await?.is_none() {
        return Ok(());
    }
    let storage = Storage::open(repository, &base.cluster, stream.is_batched).await?;
    let has_reached = async || {
        let last = storage.index(&stream.id).await?.newest().map_or(0, |name| name.last);
        anyhow::ensure!(last >= base.revision, "its segments end at revision {last}");
        Ok(())
    };
    wait_for("the stream to reach the backup", STREAM_START, has_reached).await
}

/// For `status`. A failure to record it would only hide the failure itself.
pub async fn note_failed_backup(session: &Session, error: &anyhow::Error) {
    if let (Ok(store), false) = (session.store().await, session.agent.options.dry_run) {
        let _ = store.note_failure(FAILED_BACKUP, Failure::of(&session.settings, error), LAST_BACKUP).await;
    }
}

pub async fn note_backup(store: &Store, name: &str, backup: &Entry, repository: &Repository) {
    let (id, revision) = (backup.id.clone(), backup.revision);
    let record = BackupRecord { id, time: clock::now(), repository: repository.to_string(), revision };
    store
        .put(name, &record)
        .await
        .unwrap_or_else(|error| events::warn(format!("cannot record the backup in etcd: {error:#}")));
}

/// The same folder as a backup has, in place of the last one.
pub fn local_snapshot() -> Step {
    Step::new(
        "local-snapshot",
        "save a snapshot on this host, as there is no repository",
        Recovery::Harmless,
        async move |work| {
            let (session, host) = (&work.session, work.session.host());
            let (staged, kept) =
                (work.staging.host_path()?.join("backup"), Path::new(paths::STATE).join("before-upgrade"));
            let dir = host.make_private_dir(&staged)?;
            let (mut manifest, files) =
                capture(session, &session.held_cluster().await?, &dir, Reason::BeforeUpgrade, None).await?;
            backup::stage(&dir, &mut manifest, &files)?;
            nix::unistd::syncfs(std::fs::File::open(&dir)?)?;
            host.remove(&kept)?;
            host.rename(staged, &kept)?;
            events::note(format!("the snapshot and the PKI are in {}", kept.display()));
            Ok(())
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_snapshot_comes_from_a_serving_follower_if_there_is_one() {
        for (states, own, expected) in [
            ("L", 1, Some(1)),
            ("Lss", 3, Some(3)),
            ("Lds", 1, Some(3)),
            ("Ly", 2, Some(1)),
            ("da", 1, Some(2)),
            ("yd", 1, None),
        ] {
            let url = source(&Cluster::sketch(states), Some(own)).map(|status| status.url.clone());
            assert_eq!(url, expected.map(|n| format!("https://10.0.0.{n}:2379")), "{states}");
        }
    }
}
