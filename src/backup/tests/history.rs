//! Taking a cluster's history to another repository, and the end of a stream's key.

use super::{
    cluster::{Cluster, await_stored, streaming},
    minio::Minio,
    *,
};
use crate::{
    backup::{
        history::{Copied, History},
        stream::{Storage, Streams, windows::windows},
    },
    etcd::{
        streams::{Stream, timeline},
        watch::Broken,
    },
};

impl Cluster {
    pub async fn write(&self, key: &str) -> i64 {
        self.client(0).await.put(key, "value", None).await.unwrap().header().unwrap().revision()
    }

    /// Stores a base of that stream.
    pub async fn back_up(&self, store: &Store, stream: &Stream) -> Entry {
        self.back_up_as(store, |manifest| manifest.stream = Some(stream.clone())).await
    }

    pub async fn back_up_as(&self, store: &Store, edit: impl FnOnce(&mut Manifest)) -> Entry {
        let (dir, path) = (tempfile::tempdir().unwrap(), self.snapshot("staged").await);
        let (revision, snapshot) = (snapshot::revision(&path).unwrap(), snapshot::check(&path).unwrap());
        fs::rename(path, dir.path().join(SNAPSHOT_FILE)).unwrap();
        let (time, reason) = (Timestamp::now(), Reason::Regular);
        let mut manifest =
            Manifest { cluster: "lab".into(), revision, snapshot, time, reason, ..format::tests::manifest() };
        edit(&mut manifest);
        stage(&dir, &mut manifest, &new_pki()).unwrap();
        Entry::of(store.repository.upload(&dir, &manifest).await.unwrap(), &manifest).unwrap()
    }
}

/// Returns the revision that the first window's base is replayed to.
async fn replay_to_the_end(store: &Store) -> i64 {
    let (entries, dir) = (store.backups("lab").await, tempfile::tempdir().unwrap());
    let streams = Streams::list(&store.repository, &entries).await.unwrap();
    let window = windows(&entries, &streams.indexes).remove(0);
    let contents = store.repository.fetch(&window.base, &dir).await.unwrap();
    let snapshot = dir.path().join(SNAPSHOT_FILE);
    streams.reader(&contents).unwrap().replay(&snapshot, window.to.revision).await.unwrap();
    snapshot::revision(snapshot).unwrap()
}

async fn copy(old: &Store, new: &Store) -> Result<Copied> {
    History { old: &old.repository, new: &new.repository, cluster: "lab", witness: None }.copy().await
}

#[tokio::test]
async fn pins_and_windows_come_along_also_between_backends_with_other_credentials() {
    let (cluster, minio) = (Cluster::start(1).await, Minio::start("", None).await);
    let old = Store::on_s3(&format!("http://{}/old", minio.address), &[]).await;
    // Credentials in a profile leave the segments to restic.
    let profile = minio.dir.path().join("profile");
    fs::write(&profile, "[default]\naws_access_key_id = test\naws_secret_access_key = test-secret\n").unwrap();
    let variables = [
        ("AWS_ACCESS_KEY_ID", ""),
        ("AWS_SECRET_ACCESS_KEY", ""),
        ("AWS_SHARED_CREDENTIALS_FILE", profile.to_str().unwrap()),
    ];
    let new = Store::at(|_| format!("s3:http://{}/new", minio.address), "other").await.with(&variables);
    tokio::try_join!(old.repository.init(), new.repository.init()).unwrap();
    assert!(new.repository.needs_batches());

    let stream = Stream::new(cluster.write("/before").await, false);
    let base = cluster.back_up(&old, &stream).await;
    old.repository.pin(&base, tempfile::tempdir().unwrap().path()).await.unwrap();
    let (last, writer) = (cluster.write("/after").await, cluster.writer(&old, &stream));
    streaming(&writer, await_stored(&writer, last)).await;

    assert_eq!(copy(&old, &new).await.unwrap(), Copied { backups: 1, segments: 1 });
    assert_eq!(copy(&old, &new).await.unwrap(), Copied::default());
    let [copied] = &new.backups("lab").await[..] else { panic!("there is not exactly one backup") };
    assert_eq!((copied.first_id(), copied.pins.len()), (base.id.as_str(), 1));
    assert_eq!(replay_to_the_end(&new).await, last);
}

#[tokio::test]
async fn a_damaged_backup_is_named_and_keeps_no_other_behind() {
    let cluster = Cluster::start(1).await;
    let (old, new) = tokio::join!(Store::new(), Store::new());
    let damaged = cluster.back_up_as(&old, |_| ()).await;
    let (packs, index) = (old.files_in("data"), old.files_in("index"));
    // Without its index, the next backup shares nothing with this one.
    index.iter().chain(&packs).for_each(|file| fs::remove_file(file).unwrap());
    let good = cluster.back_up_as(&old, |_| ()).await;
    let before = old.files_in("");

    let error = copy(&old, &new).await.unwrap_err().to_string();
    assert!(error.contains(&format!("but not the backups {}:", damaged.short_id())), "{error}");
    assert_eq!(Vec::from_iter(new.backups("lab").await.iter().map(Entry::first_id)), [&good.id]);
    assert_eq!(old.files_in(""), before);
}

#[tokio::test]
async fn a_stream_ends_before_the_revision_that_holds_the_next_key() {
    let (cluster, store) = (Cluster::start(1).await, Store::new().await);
    let (records, name) = (cluster.store(0), timeline(cluster.id));
    let stream = Stream::new(cluster.write("/first").await, false);
    records.put(&name, &stream).await.unwrap();
    let last = cluster.write("/last").await;
    records.put(&name, &Stream::new(last, false)).await.unwrap();
    cluster.write("/later").await;

    let writer = cluster.writer(&store, &stream);
    assert_eq!(writer.run().await.downcast_ref(), Some(&Broken::Replaced));
    writer.finish().await;
    let index = Storage::open(&store.repository, "lab", false).await.unwrap().index(&stream.id).await.unwrap();
    assert_eq!(index.newest().unwrap().last, last);
}
