//! Storing and fetching backups, and each way that a repository fails.

use std::{net::TcpListener, os::unix::fs::PermissionsExt};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::process::Child;

use super::*;
use crate::host::process::Run;

fn names_in(dir: &TempDir) -> Vec<String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().display().to_string()).collect()
}

#[tokio::test]
async fn a_backup_comes_back_whole_and_plain_restic_reads_it() {
    let (store, mut etcd, files) = (Store::new().await, Etcd::empty().await, new_pki());
    let revision = etcd.put("key", "saved").await;
    let (staged, manifest) = etcd.staged("lab", &files).await;
    let id = store.repository.upload(&staged, &manifest).await.unwrap();

    let [entry] = &store.backups("lab").await[..] else { panic!("expected one backup") };
    assert_eq!((&entry.id, entry.time, entry.revision), (&id, manifest.time, Some(revision)));

    let dir = tempfile::tempdir().unwrap();
    let contents = store.repository.fetch_files(entry, &dir).await.unwrap();
    assert_eq!(contents.files, files);
    assert!(names_in(&dir).is_empty());

    let contents = store.repository.fetch(entry, &dir).await.unwrap();
    assert_eq!((contents.manifest, contents.files), (Some(manifest), files.clone()));
    assert_eq!(names_in(&dir), [SNAPSHOT_FILE]);
    let mut restored = Etcd::restored(&dir.path().join(SNAPSHOT_FILE), 0).await;
    assert_eq!(restored.value("key").await.as_deref(), Some("saved"));

    let key = store.restic(&["dump", "latest", "/files/etc/kubernetes/pki/ca.key"]).run(LIMIT).await.unwrap();
    assert_eq!(key, files[Path::new(paths::CA_KEY)].content);
}

#[tokio::test]
async fn a_truncated_snapshot_is_found_and_the_older_one_is_good() {
    let (store, mut etcd, files) = (Store::new().await, Etcd::empty().await, new_pki());
    let (staged, manifest) = etcd.staged("lab", &files).await;
    let good = store.repository.upload(&staged, &manifest).await.unwrap();
    etcd.put("key", "later").await;
    let (staged, manifest) = etcd.staged("lab", &files).await;
    fs::File::options().write(true).open(staged.path().join(SNAPSHOT_FILE)).unwrap().set_len(8192).unwrap();
    store.repository.upload(&staged, &manifest).await.unwrap();

    let candidates = catalog::choose(&store.backups("lab").await, &Choice::Newest).unwrap();
    let dir = tempfile::tempdir().unwrap();
    assert!(assert_fault(store.repository.fetch(&candidates[0], &dir).await, Fault::Damaged).contains("truncated"));
    assert!(names_in(&dir).is_empty());
    assert_eq!(candidates[1].id, good);
    store.repository.fetch(&candidates[1], &dir).await.unwrap();
}

#[tokio::test]
async fn an_altered_cut_or_missing_pack_is_damage() {
    let store = Store::new().await;
    let (staged, manifest) = Etcd::empty().await.staged("lab", &new_pki()).await;
    store.repository.upload(&staged, &manifest).await.unwrap();
    let entry = store.backups("lab").await.remove(0);
    let dir = tempfile::tempdir().unwrap();

    for pack in store.files_in("data") {
        let intact = fs::read(&pack).unwrap();
        fs::set_permissions(&pack, fs::Permissions::from_mode(0o600)).unwrap();
        let mut altered = intact.clone();
        altered[20] ^= 1;
        for content in [Some(&altered[..]), Some(&intact[..40]), None] {
            content.map_or_else(|| fs::remove_file(&pack), |content| fs::write(&pack, content)).unwrap();
            assert_fault(store.repository.fetch(&entry, &dir).await, Fault::Damaged);
        }
        fs::write(&pack, intact).unwrap();
    }
    assert!(names_in(&dir).is_empty());
}

#[tokio::test]
async fn a_snapshot_that_restic_cannot_read_is_named_and_the_others_are_listed() {
    let (store, mut etcd) = (Store::new().await, Etcd::empty().await);
    let mut ids = Vec::new();
    for _ in 0..2 {
        let (staged, manifest) = etcd.staged("lab", &new_pki()).await;
        ids.push(store.repository.upload(&staged, &manifest).await.unwrap());
    }
    assert_eq!(store.repository.list().await.unwrap().gap(), None);

    for (count, content) in [(1, &b"damage"[..]), (2, b"")] {
        let file = store.dir.path().join("repo/snapshots").join(&ids[count - 1]);
        fs::remove_file(&file).unwrap();
        fs::write(file, content).unwrap();
        let listing = store.repository.list().await.unwrap();
        assert_eq!(Vec::from_iter(listing.entries.iter().map(|entry| entry.id.clone())), ids[count..]);
        assert_eq!(listing.unreadable.len(), count);
        assert!(ids[..count].iter().all(|id| listing.gap().unwrap().contains(id)));
    }
}

#[tokio::test]
async fn an_incomplete_backup_fails_and_is_never_listed() {
    let store = Store::new().await;
    let (staged, manifest) = Etcd::empty().await.staged("lab", &new_pki()).await;
    fs::remove_file(staged.path().join(SNAPSHOT_FILE)).unwrap();
    let error = store.repository.upload(&staged, &manifest).await.unwrap_err();
    assert!(error.to_string().contains("is incomplete"), "{error:#}");
    assert!(store.files_in("snapshots").is_empty());

    // What a run leaves that dies before it can forget the snapshot.
    let tags = entry::tags(&manifest).join(",");
    store.restic(&["backup", ".", "--host=lab", "--tag", &tags]).current_dir(&staged).run(LIMIT).await.unwrap();
    assert_eq!(store.files_in("snapshots").len(), 1);
    assert_eq!(store.backups("lab").await, []);
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id().unwrap().cast_signed()), signal).unwrap();
}

/// A prune, frozen while it holds its exclusive lock.
async fn frozen_prune(store: &Store) -> Child {
    let mut prune = store.restic(&["prune"]).spawn().unwrap();
    while !store.files_in("locks").iter().any(|lock| lock.file_name().unwrap().len() == 64) {
        assert!(prune.try_wait().unwrap().is_none(), "the prune ended before its lock was seen");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    signal(&prune, Signal::SIGSTOP);
    prune
}

#[tokio::test]
async fn a_dead_runs_lock_is_cleared_and_a_live_one_awaited() {
    let store = Store::new().await;
    let (staged, manifest) = Etcd::empty().await.staged("lab", &new_pki()).await;
    frozen_prune(&store).await.kill().await.unwrap();
    store.repository.upload(&staged, &manifest).await.unwrap();
    assert!(store.files_in("locks").is_empty());

    let mut prune = frozen_prune(&store).await;
    let lock = store.files_in("locks");
    let mut hasty = store.repository.clone();
    hasty.lock_patience = Duration::ZERO;
    assert_fault(hasty.upload(&staged, &manifest).await, Fault::Locked);
    assert_eq!(store.files_in("locks"), lock);

    let release = async {
        // Reading needs no lock, and gives the upload time to run into this one.
        let entry = store.backups("lab").await.remove(0);
        store.repository.fetch(&entry, tempfile::tempdir().unwrap()).await.unwrap();
        signal(&prune, Signal::SIGCONT);
        assert!(prune.wait().await.unwrap().success());
    };
    tokio::join!(store.repository.upload(&staged, &manifest), release).0.unwrap();
}

#[tokio::test]
async fn retention_counts_per_cluster_and_leaves_others_alone() {
    let (store, mut etcd, files) = (Store::new().await, Etcd::empty().await, new_pki());
    let mut ids = Vec::new();
    for cluster in ["lab", "lab2", "lab", "lab"] {
        let (staged, manifest) = etcd.staged(cluster, &files).await;
        ids.push(store.repository.upload(&staged, &manifest).await.unwrap());
    }
    store.restic(&["backup", "--host=lab"]).arg(store.dir.path().join("variables")).run(LIMIT).await.unwrap();

    let expired = retention::expired(&store.backups("lab").await, Keep { last: 1, ..Keep::default() });
    store.repository.forget(&expired).await.unwrap();
    store.repository.prune().await.unwrap();

    let left = store.repository.list().await.unwrap();
    for (cluster, id) in [("lab", &ids[3]), ("lab2", &ids[1])] {
        let [entry] = &catalog::of_cluster(&left.entries, cluster)[..] else {
            panic!("expected one backup of {cluster}")
        };
        assert_eq!(&entry.id, id);
        store.repository.fetch(entry, tempfile::tempdir().unwrap()).await.unwrap();
    }
    assert_eq!(store.files_in("snapshots").len(), 3);
}

#[tokio::test]
async fn hosts_that_race_to_create_a_repository_make_one() {
    let store = Store::missing().await;
    assert_fault(store.repository.list().await, Fault::NoRepository);
    let created = futures::future::try_join_all([(); 3].map(|()| store.repository.init())).await.unwrap();
    assert_eq!(created.iter().filter(|created| **created).count(), 1);
    assert_eq!(store.files_in("keys").len(), 1);
}

#[tokio::test]
async fn a_folder_shows_whether_restic_has_stored_a_backup() {
    let store = Store::missing().await;
    assert!(!store.repository.is_folder_without_backups());
    store.repository.init().await.unwrap();
    assert!(store.repository.is_folder_without_backups());
    let (staged, manifest) = Etcd::empty().await.staged("lab", &new_pki()).await;
    store.repository.upload(&staged, &manifest).await.unwrap();
    assert!(!store.repository.is_folder_without_backups());
}

#[tokio::test]
async fn a_wrong_password_is_named() {
    let store = Store::new().await;
    let wrong = Store::at(|_| store.repository.to_string(), "wrong").await;
    assert_fault(wrong.repository.list().await, Fault::WrongPassword);
    assert_fault(wrong.repository.init().await, Fault::WrongPassword);
}

#[tokio::test]
async fn an_unreachable_repository_is_not_taken_for_a_missing_one() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for location in [format!("s3:http://{closed}/bucket"), format!("rest:http://user:hunter2@{closed}/lab")] {
        let mut store = Store::at(|_| location, "right").await;
        store.repository.restic.retry_patience = Duration::from_secs(1);
        let message = assert_fault(store.repository.list().await, Fault::Unreachable);
        assert!(message.contains("connection refused") && !message.contains("hunter2"), "{message}");
        assert_fault(store.repository.init().await, Fault::Unreachable);
    }
}

#[tokio::test]
async fn a_newer_format_is_listed_and_refused() {
    let store = Store::new().await;
    let (staged, manifest) = Etcd::empty().await.staged("lab", &new_pki()).await;
    store.repository.upload(&staged, &Manifest { version: FORMAT + 1, ..manifest }).await.unwrap();
    assert_fault(store.repository.fetch(&store.backups("lab").await[0], &staged).await, Fault::NewerFormat);
}

#[tokio::test]
async fn kubezeros_layout_is_fetched() {
    let (store, mut etcd, mut files) = (Store::new().await, Etcd::empty().await, new_pki());
    files.insert(paths::ADMIN_CONF.into(), File::private("admin"));
    let revision = etcd.put("key", "saved").await;
    // Under a scratch root and by a relative path, which gives the same tree without touching the real /tmp/kubezero.
    let root = tempfile::tempdir().unwrap();
    let host = Host::open(root.path()).unwrap();
    host.write_all(&files).unwrap();
    host.make_private_dir("/tmp").unwrap();
    host.rename(paths::KUBERNETES, "/tmp/kubezero").unwrap();
    etcd.save_to(&root.path().join("tmp/kubezero/etcd_snapshot")).await;
    store.restic(&["backup", "tmp/kubezero"]).current_dir(&root).run(LIMIT).await.unwrap();

    let id = store.files_in("snapshots")[0].file_name().unwrap().display().to_string();
    let (entry, dir) = (Entry { id, legacy: true, ..Entry::default() }, tempfile::tempdir().unwrap());
    assert_eq!(store.repository.fetch_files(&entry, &dir).await.unwrap().files, files);
    let contents = store.repository.fetch(&entry, &dir).await.unwrap();
    assert_eq!((&contents.manifest, &contents.files), (&None, &files));
    assert_eq!(drill::run(&dir, &contents, Timestamp::now()).await.unwrap().revision, revision);
}
