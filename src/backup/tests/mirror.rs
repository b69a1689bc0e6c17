//! A mirror of a real repository, and what a restore would take from it.

use super::{
    cluster::{Cluster, await_stored, streaming},
    minio::Minio,
    *,
};
use crate::{
    backup::{
        mirror::{Alarm, DEFAULT_KEEP, Mirror},
        stream::{Storage, Streams, segment::Name, windows},
    },
    base::wait_for,
    etcd::streams::Stream,
    fleet::Catalog,
};

type NoDrill = fn() -> std::future::Ready<Result<()>>;

/// As a mirror has it.
fn blind(store: &Store) -> Repository {
    let mut repository = store.repository.clone();
    repository.restic.environment.variables.retain(|name, _| !name.starts_with("RESTIC_PASSWORD"));
    repository
}

/// Returns its problems.
async fn pull(source: &Store, target: &Store) -> Result<Vec<String>> {
    let mirror = Mirror::open(&blind(source), blind(target)).await?;
    mirror.run_once(&blind(source), DEFAULT_KEEP, None::<&NoDrill>).await?;
    Ok(mirror.ledger().problems(Timestamp::now()))
}

/// The backup and the revision of a plain `restore`, after it has replayed them.
async fn restored(store: &Store) -> Result<(String, i64)> {
    let (mut catalog, dir) = (Catalog::of_cluster(store.repository.clone(), "lab").await?, tempfile::tempdir()?);
    catalog.list_streams().await?;
    catalog.follow_one(None)?;
    catalog.choose(&Choice::Newest)?;
    let base = catalog.latest()?.remove(0);
    let (contents, snapshot) = (catalog.repository.fetch(&base, &dir).await?, dir.path().join(SNAPSHOT_FILE));
    if let Some(mut reader) = catalog.streams.reader(&contents) {
        reader.replay(&snapshot, windows::reach(&base, &catalog.streams.indexes).revision).await?;
    }
    Ok((base.id, snapshot::revision(snapshot)?))
}

/// Each write is a segment. Returns the last revision.
async fn stream_writes(cluster: &Cluster, store: &Store, stream: &Stream, count: usize) -> i64 {
    let mut writer = cluster.writer(store, stream);
    writer.cadence.write = Duration::ZERO;
    let writing = async {
        let mut last = 0;
        for _ in 0..count {
            last = cluster.write("/key").await;
            await_stored(&writer, last).await;
        }
        last
    };
    streaming(&writer, writing).await
}

/// restic names a file by its hash, which is all that a mirror can check.
fn plant(store: &Store, folder: &str, content: &[u8]) {
    fs::write(store.dir.path().join("repo").join(folder).join(pki::sha256_hex(content)), content).unwrap();
}

fn alarm_of(result: Result<Vec<String>>) -> String {
    result.unwrap_err().downcast::<Alarm>().unwrap().problem
}

#[tokio::test]
async fn a_false_backup_and_a_deleted_stream_raise_the_alarm_and_cost_nothing() {
    let (cluster, minio) = (Cluster::start(1).await, Minio::start("", None).await);
    let (source, target) =
        (Store::on_s3(&format!("http://{}/backups/k8s", minio.address), &[]).await, Store::missing().await);
    source.repository.init().await.unwrap();
    let stream = Stream::new(cluster.write("/first").await, false);
    let base = cluster.back_up(&source, &stream).await;
    stream_writes(&cluster, &source, &stream, 1).await;

    let mirror = Mirror::open(&blind(&source), blind(&target)).await.unwrap();
    let has = async |what: &str, count: usize| {
        let is_there = async || {
            anyhow::ensure!(target.files_in(what).len() >= count, "{:?}", mirror.ledger().troubles);
            Ok(())
        };
        wait_for(what, LIMIT, is_there).await.unwrap()
    };
    let last = std::cell::Cell::new(0);
    let attack = async {
        has("snapshots", 1).await;
        last.set(stream_writes(&cluster, &source, &stream, 3).await);
        cluster.back_up_as(&source, |manifest| manifest.revision = 999_999).await;
        let storage = Storage::open(&source.repository, "lab", false).await.unwrap();
        for junk in [vec![1; 4], vec![1; 400]] {
            storage.write(&format!("snapshots/{}", pki::sha256_hex(&junk)), junk).await.unwrap();
        }
        has("snapshots", 3).await;
        has("stream/lab", 4).await;
        storage.delete(&stream.id, storage.index(&stream.id).await.unwrap().names()).await.unwrap();
        std::future::pending().await
    };
    let blind_source = blind(&source);
    let Err(error) = tokio::select! {
        ended = Box::pin(mirror.serve(&blind_source, DEFAULT_KEEP, None::<&NoDrill>)) => ended,
        never = Box::pin(attack) => never,
    };
    assert!(error.to_string().contains("has lost the end of stream"), "{error:#}");
    assert_eq!(restored(&target).await.unwrap(), (base.id, last.get()));
    assert!(alarm_of(pull(&source, &target).await).contains("has lost the end"), "the alarm outlasts a restart");
}

#[tokio::test]
async fn a_mirror_on_s3_outlasts_merges_and_prunes_and_bundles_its_segments() {
    let (cluster, minio, source) = (Cluster::start(1).await, Minio::start("", None).await, Store::new().await);
    minio.put("mirror", &[], "").await;
    let target = Store::on_s3(&format!("http://{}/mirror/k8s", minio.address), &[]).await;
    let stream = Stream::new(cluster.write("/first").await, false);
    let first = cluster.back_up(&source, &stream).await;
    stream_writes(&cluster, &source, &stream, 5).await;
    assert_eq!(pull(&source, &target).await.unwrap(), [""; 0]);
    let held = Storage::open(&target.repository, "lab", false).await.unwrap();
    let bundle = held.index(&stream.id).await.unwrap().names().to_vec();
    assert_eq!(bundle.len(), 1);

    // A false merge of all that the mirror has must replace nothing.
    let false_merge = Name { from: 1, ..bundle[0] };
    let offered = Storage::open(&source.repository, "lab", false).await.unwrap();
    let second = cluster.back_up(&source, &stream).await;
    let last = stream_writes(&cluster, &source, &stream, 1).await;
    offered.put(&stream.id, &false_merge, b"CPASTRM\x01 false".into()).await.unwrap();
    source.repository.forget(std::slice::from_ref(&first.id)).await.unwrap();
    source.repository.prune().await.unwrap();
    assert_eq!(pull(&source, &target).await.unwrap(), [""; 0]);
    assert_eq!(restored(&target).await.unwrap(), (second.id, last));

    let (streams, dir) =
        (Streams::list(&target.repository, &target.backups("lab").await).await.unwrap(), tempfile::tempdir().unwrap());
    let contents = target.repository.fetch(&first, &dir).await.unwrap();
    streams.reader(&contents).unwrap().replay(&dir.path().join(SNAPSHOT_FILE), last).await.unwrap();
}

#[tokio::test]
async fn damaged_files_are_left_out_and_false_ones_can_be_set_aside() {
    let (cluster, source, target) = (Cluster::start(1).await, Store::new().await, Store::missing().await);
    let good = cluster.back_up_as(&source, |_| ()).await;
    assert!(pull(&source, &source).await.unwrap_err().to_string().contains("not a mirror"));
    assert_eq!(pull(&source, &target).await.unwrap(), [""; 0]);
    let (before, expected) = (Timestamp::now(), (good.id, good.revision.unwrap()));

    let overwritten = source.files_in("data").remove(0);
    fs::remove_file(&overwritten).and_then(|()| fs::write(&overwritten, "overwritten")).unwrap();
    fs::write(source.dir.path().join("repo/index").join("0".repeat(64)), "damaged").unwrap();
    assert!(pull(&source, &target).await.unwrap()[0].contains("1 files of the source are damaged"));
    assert_eq!(restored(&target).await.unwrap(), expected);

    plant(&source, "index", &[1; 400]);
    pull(&source, &target).await.unwrap();
    assert!(restored(&target).await.is_err());
    Mirror::rewind(&blind(&target), before).await.unwrap();
    assert_eq!(restored(&target).await.unwrap(), expected);
    assert!(alarm_of(pull(&source, &target).await).contains("--as-of"));
}

#[tokio::test]
async fn only_what_the_source_has_dropped_expires_and_only_after_an_alarm_is_accepted() {
    let (cluster, source, target) = (Cluster::start(1).await, Store::new().await, Store::missing().await);
    let old = [cluster.back_up_as(&source, |_| ()).await.id, cluster.back_up_as(&source, |_| ()).await.id];
    pull(&source, &target).await.unwrap();
    cluster.write("/later").await;
    let new = cluster.back_up_as(&source, |_| ()).await;
    source.repository.forget(&old).await.unwrap();
    assert!(alarm_of(pull(&source, &target).await).contains("replaced at once"));
    assert_eq!(target.files_in("snapshots").len(), 2);

    assert!(Mirror::accept(&blind(&target)).await.unwrap().is_some());
    pull(&source, &target).await.unwrap();
    assert_eq!(target.files_in("snapshots").len(), 3);
    let mirror = Mirror::open(&blind(&source), blind(&target)).await.unwrap();
    mirror.tidy(Duration::ZERO, Timestamp::now()).await.unwrap();
    assert_eq!(target.files_in("snapshots").len(), 1);
    assert_eq!(restored(&target).await.unwrap().0, new.id);

    fs::remove_dir_all(source.dir.path().join("repo")).unwrap();
    source.repository.init().await.unwrap();
    assert!(alarm_of(pull(&source, &target).await).contains("another repository"));
    assert!(
        mirror.tidy(Duration::ZERO, Timestamp::now()).await.unwrap_err().to_string().contains("taken this mirror over")
    );
}
