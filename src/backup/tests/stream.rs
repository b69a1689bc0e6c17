//! The stream, written from a real etcd and restored into one.

use std::collections::BTreeMap;

use etcd_client::{DeleteOptions, GetOptions, PutOptions, Txn, TxnOp};
use fastrand::Rng;

use super::{
    cluster::{Cluster, await_stored, reader, streaming},
    *,
};
use crate::{
    backup::stream::{Damage, Storage, drill::compare},
    base::wait_for,
    etcd::{snapshot::keys::fingerprint, streams::Stream, watch::Broken},
    host::process::Run,
};

/// By key: a hash of the value, both revisions, the version and the lease.
type State = BTreeMap<String, ([u8; 16], [i64; 4])>;

async fn state(client: &Client) -> (i64, State) {
    let mut client = client.kv_client().max_decoding_message_size(1 << 30);
    let all = client.get("", Some(GetOptions::new().with_all_keys())).await.unwrap();
    let describe = |it: &etcd_client::KeyValue| {
        (
            it.key_str().unwrap().into(),
            (fingerprint(it.value()), [it.create_revision(), it.mod_revision(), it.version(), it.lease()]),
        )
    };
    (all.header().unwrap().revision(), all.kvs().iter().map(describe).collect())
}

async fn put(client: &mut Client, key: &str, value: impl Into<Vec<u8>>) -> i64 {
    client.put(key, value, None).await.unwrap().header().unwrap().revision()
}

async fn change(client: &mut Client, chance: &mut Rng) {
    let namespace = format!("/registry/things/ns{}/", chance.u8(..4));
    let key = format!("{namespace}{}", chance.u8(..40));
    match chance.u8(..40) {
        0 => {
            let large = pki::random(chance.usize(500_000..1_400_000));
            put(client, &format!("/large/{}", chance.u8(..3)), large).await;
        }
        1 => drop(client.delete(namespace, Some(DeleteOptions::new().with_prefix())).await.unwrap()),
        2..6 => {
            let puts =
                (0..chance.u16(2..300)).map(|n| TxnOp::put(format!("{namespace}many/{n}"), [chance.u8(..); 50], None));
            client.txn(Txn::new().and_then(Vec::from_iter(puts.chain([TxnOp::delete(key, None)])))).await.unwrap();
        }
        6..10 => {
            let lease = client.lease_grant(if chance.bool() { 2 } else { 600 }, None).await.unwrap().id();
            client.put(key, "leased", Some(PutOptions::new().with_lease(lease))).await.unwrap();
        }
        10..16 => drop(client.delete(key, None).await.unwrap()),
        _ => drop(put(client, &key, pki::random(chance.usize(..3000))).await),
    }
}

async fn replayed(storage: &Storage, stream: &Stream, base: &Path, revision: i64) -> Result<PathBuf> {
    let copy = base.with_file_name("copy");
    fs::copy(base, &copy).unwrap();
    reader(storage, stream).await.replay(&copy, revision).await.map(|()| copy)
}

#[tokio::test]
async fn a_hundred_revisions_of_a_mixed_history_are_restored_as_etcd_held_them() {
    let (mut cluster, store, mut chance) = (Cluster::start(3).await, Store::new().await, Rng::with_seed(16));
    let mut client = cluster.client(2).await;
    let stream = Stream::new(put(&mut client, "/before", "the stream").await, false);
    for _ in 0..30 {
        change(&mut client, &mut chance).await;
    }
    let (base, mut states) = (cluster.snapshot("base").await, BTreeMap::new());
    let mut work = async |client: &mut Client, count: usize| {
        let wanted = states.len() + count;
        while states.len() < wanted {
            for _ in 0..chance.u8(1..8) {
                change(client, &mut chance).await;
            }
            states.extend([state(client).await]);
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
    };

    let (first, second, third) = [(); 3].map(|()| cluster.writer(&store, &stream)).into();
    streaming(&first, work(&mut client, 25)).await;
    // Nobody streams, and then more is waiting than one message holds, with a revision that needs two of them.
    work(&mut client, 15).await;
    for round in 0..3 {
        let puts = (0..4000).map(|n| TxnOp::put(format!("/long/{round}/{n:0>300}"), "", None));
        client.txn(Txn::new().and_then(Vec::from_iter(puts))).await.unwrap();
    }
    client.delete("/long/", Some(DeleteOptions::new().with_prefix())).await.unwrap();
    streaming(&second, async {
        work(&mut client, 15).await;
        let revision = put(&mut client, "/mark", "compacted").await;
        await_stored(&second, revision).await;
        client.compact(revision, None).await.unwrap();
        // The watched member becomes the leader, and dies.
        let watched = cluster.client(0).await.status().await.unwrap().header().unwrap().member_id();
        for member in 1..3 {
            _ = cluster.client(member).await.move_leader(watched).await;
        }
        work(&mut client, 15).await;
        assert_eq!(client.status().await.unwrap().leader(), watched);
        cluster.members[0].take().unwrap().kill().await.unwrap();
        cluster.await_leader().await;
        work(&mut client, 15).await;
        // Two at once, as when the first has not heard of its lost lease.
        streaming(&third, work(&mut client, 15)).await;
        await_stored(&second, put(&mut client, "/mark", "the end").await).await;
    })
    .await;

    let storage = Storage::open(&store.repository, "lab", false).await.unwrap();
    assert_eq!(states.len(), 100);
    for (revision, mut expected) in states {
        let snapshot = replayed(&storage, &stream, &base, revision).await.unwrap();
        assert_eq!(snapshot::revision(&snapshot).unwrap(), revision);
        // This runs bbolt's own check of every page.
        process::command("etcdutl").unwrap().args(["snapshot", "status"]).arg(&snapshot).run(LIMIT).await.unwrap();
        let etcd = Etcd::restored(&snapshot, 0).await;
        let (served, mut found) = state(&etcd.client).await;
        if served > revision {
            // On a slow machine a short lease has ended already.
            [&mut expected, &mut found].into_iter().for_each(|state| state.retain(|_, (_, [.., lease])| *lease == 0));
        }
        assert!(found == expected, "revision {revision}");
    }
    store.restic(&["prune"]).run(LIMIT).await.unwrap();
    store.restic(&["check"]).run(LIMIT).await.unwrap();
    assert!(!storage.index(&stream.id).await.unwrap().names().is_empty());
}

#[tokio::test]
async fn a_replayed_database_expires_its_leases_and_takes_any_further_work() {
    let (cluster, store) = (Cluster::start(1).await, Store::new().await);
    let mut client = cluster.client(0).await;
    let stream = Stream::new(put(&mut client, "/before", "").await, false);
    let (base, writer) = (cluster.snapshot("base").await, cluster.writer(&store, &stream));
    put(&mut client, "/mark", "").await;
    let work = async {
        // Enough for branches of branches.
        for round in 0..4 {
            let puts = (0..1000).map(|n| TxnOp::put(format!("/many/{round}/{n}"), [round; 900], None));
            client.txn(Txn::new().and_then(Vec::from_iter(puts))).await.unwrap();
        }
        await_stored(&writer, put(&mut client, "/mark", "").await).await;
        let lease = client.lease_grant(4, None).await.unwrap().id();
        let revision = client.put("/leased", "", Some(PutOptions::new().with_lease(lease))).await.unwrap();
        await_stored(&writer, revision.header().unwrap().revision()).await;
    };
    streaming(&writer, work).await;

    let storage = Storage::open(&store.repository, "lab", false).await.unwrap();
    let snapshot = replayed(&storage, &stream, &base, writer.stored_revision.get().unwrap()).await.unwrap();
    let mut etcd = Etcd::restored(&snapshot, 1000).await;
    assert_eq!(
        (etcd.revision().await, etcd.value("/leased").await),
        (writer.stored_revision.get().unwrap() + 1000, Some("".into()))
    );
    let is_gone = async || if etcd.value("/leased").await.is_none() { Ok(()) } else { anyhow::bail!("it is there") };
    wait_for("the lease to end", LIMIT, is_gone).await.unwrap();
    for round in [1, 3, 0] {
        etcd.client.delete(format!("/many/{round}/"), Some(DeleteOptions::new().with_prefix())).await.unwrap();
        let revision = etcd.put("/mark", "again").await;
        etcd.client.compact(revision, Some(etcd_client::CompactionOptions::new().with_physical())).await.unwrap();
    }
    process::command("etcdutl").unwrap().args(["snapshot", "status"]).arg(etcd.save().await).run(LIMIT).await.unwrap();
    etcd.client.defragment().await.unwrap();
    assert_eq!(state(&etcd.client).await.1.len(), 1002);
}

#[tokio::test]
async fn a_bad_segment_is_named_with_the_last_revision_that_can_be_reached() {
    let (cluster, store) = (Cluster::start(1).await, Store::new().await);
    let mut client = cluster.client(0).await;
    let stream = Stream::new(put(&mut client, "/before", "").await, false);
    let (base, writer) = (cluster.snapshot("base").await, cluster.writer(&store, &stream));
    let three_segments = async |client: &mut Client, writer, value: &str| {
        for _ in 0..3 {
            await_stored(writer, put(client, "/key", value).await).await;
        }
    };
    put(&mut client, "/first", "").await;
    streaming(&writer, async {
        await_stored(&writer, 3).await;
        three_segments(&mut client, &writer, "ours").await
    })
    .await;
    let (storage, next) =
        (Storage::open(&store.repository, "lab", false).await.unwrap(), cluster.snapshot("next").await);
    assert_eq!(compare(&replayed(&storage, &stream, &base, 6).await.unwrap(), &next).unwrap(), 3);
    assert!(
        compare(&replayed(&storage, &stream, &base, 5).await.unwrap(), &next)
            .unwrap_err()
            .to_string()
            .contains("/key differs")
    );

    // The same revisions with other content, as after data was put back by hand.
    let (fork, elsewhere) = (Cluster::start(1).await, Store::new().await);
    let (mut other, forked) = (fork.client(0).await, fork.writer(&elsewhere, &stream));
    put(&mut other, "/before", "").await;
    put(&mut other, "/first", "").await;
    streaming(&forked, async {
        await_stored(&forked, 3).await;
        three_segments(&mut other, &forked, "theirs").await
    })
    .await;
    assert_eq!(fork.writer(&store, &stream).run().await.downcast_ref(), Some(&Broken::Diverged));

    let segment = |store: &Store| {
        store.files_in("stream").into_iter().find(|path| path.to_string_lossy().contains("005-0")).unwrap()
    };
    let (path, theirs) = (segment(&store), segment(&elsewhere));
    let whole = fs::read(&path).unwrap();
    let mut altered = whole.clone();
    altered[50] ^= 1;
    for (place, content, expected) in [
        (path.clone(), altered, "it was altered"),
        (path.clone(), whole[..30].into(), "it is cut short"),
        (path.clone(), b"PK".into(), "it is no segment"),
        (path.clone(), fs::read(&theirs).unwrap(), "renamed"),
        (path.with_file_name("notes.txt"), whole.clone(), "revisions 5 to 5 are missing"),
        (path.with_file_name(theirs.file_name().unwrap()), fs::read(&theirs).unwrap(), "another history"),
    ] {
        _ = fs::remove_file(&path);
        fs::write(&place, content).unwrap();
        let error = replayed(&storage, &stream, &base, 6).await.unwrap_err();
        assert!(error.is::<Damage>() && error.to_string().contains(expected), "{error:#}");
        replayed(&storage, &stream, &base, 4).await.unwrap();
        fs::remove_file(place).unwrap();
    }
    fs::write(&path, whole).unwrap();
    await_stored(&writer, 6).await;
    streaming(&writer, async { await_stored(&writer, put(&mut client, "/key", "more").await).await }).await;
    let error = replayed(&storage, &stream, &fork.snapshot("theirs").await, 7).await.unwrap_err();
    assert!(error.to_string().contains("the backup is of another history"), "{error:#}");

    put(&mut client, "/key", "never stored").await;
    let revision = put(&mut client, "/key", "nor this").await;
    client.compact(revision, None).await.unwrap();
    assert_eq!(cluster.writer(&store, &stream).run().await.downcast_ref(), Some(&Broken::Compacted));
}

#[tokio::test]
async fn an_absent_repository_is_waited_for_and_small_segments_are_merged_under_a_reader() {
    let (cluster, store) = (Cluster::start(1).await, Store::new().await);
    let mut client = cluster.client(0).await;
    let stream = Stream::new(put(&mut client, "/before", "").await, false);
    let (base, mut writer) = (cluster.snapshot("base").await, cluster.writer(&store, &stream));
    (writer.cadence.write, writer.cadence.merge) = (Duration::ZERO, LIMIT);
    let (storage, repository) =
        (Storage::open(&store.repository, "lab", false).await.unwrap(), store.dir.path().join("repo"));
    put(&mut client, "/first", "").await;
    let work = async {
        for _ in 0..5 {
            await_stored(&writer, put(&mut client, "/small", "").await).await;
        }
        let (mut early, revision) = (reader(&storage, &stream).await, writer.stored_revision.get().unwrap());

        // A mount that is gone leaves an empty folder.
        fs::rename(&repository, store.dir.path().join("away")).unwrap();
        fs::create_dir(&repository).unwrap();
        for n in 0..30 {
            put(&mut client, &format!("/large/{}", n % 3), pki::random(1 << 20)).await;
        }
        let is_reported = async || writer.trouble.borrow().clone().ok_or(anyhow::anyhow!("no trouble"));
        assert!(wait_for("the report", LIMIT, is_reported).await.unwrap().1.contains("there is no backup repository"));
        assert!(writer.behind_since().is_some());
        tokio::time::sleep(Duration::from_secs(2)).await;
        fs::rename(store.dir.path().join("away"), &repository).expect("nothing was written in its place");
        await_stored(&writer, put(&mut client, "/small", "").await).await;
        await_stored(&writer, put(&mut client, "/small", "").await).await;
        assert_eq!((writer.behind_since(), writer.trouble.take()), (None, None));

        let first = early.index.names()[1];
        let is_merged =
            async || if storage.get(&stream.id, &first).await?.is_none() { Ok(()) } else { anyhow::bail!("no") };
        wait_for("the merge", LIMIT, is_merged).await.unwrap();
        let copy = base.with_file_name("early");
        fs::copy(&base, &copy).unwrap();
        early.replay(&copy, revision).await.unwrap();
    };
    streaming(&writer, work).await;
    let snapshot = replayed(&storage, &stream, &base, writer.stored_revision.get().unwrap()).await.unwrap();
    assert_eq!(compare(&snapshot, &cluster.snapshot("next").await).unwrap(), 6);
}

#[tokio::test]
async fn batches_are_snapshots_that_no_listing_of_backups_shows() {
    let (cluster, mut store) = (Cluster::start(1).await, Store::new().await);
    store.repository.host = Host::open(store.dir.path()).unwrap();
    let mut client = cluster.client(0).await;
    let stream = Stream::new(put(&mut client, "/before", "").await, true);
    let (base, writer) = (cluster.snapshot("base").await, cluster.writer(&store, &stream));
    let revision = put(&mut client, "/key", "value").await;
    streaming(&writer, await_stored(&writer, revision)).await;

    let storage = Storage::open(&store.repository, "lab", true).await.unwrap();
    assert_eq!(storage.streams().await.unwrap(), std::slice::from_ref(&stream.id));
    let snapshot = replayed(&storage, &stream, &base, revision).await.unwrap();
    assert_eq!(compare(&snapshot, &cluster.snapshot("next").await).unwrap(), 2);
    assert!(store.repository.list().await.unwrap().entries.is_empty() && store.files_in("stream").is_empty());
    storage.delete(&stream.id, reader(&storage, &stream).await.index.names()).await.unwrap();
    assert!(storage.streams().await.unwrap().is_empty());
}
