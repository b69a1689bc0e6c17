//! A stream that falls behind loses nothing, and leaves etcd no backlog to send.

use std::time::Instant;

use etcd_client::{DeleteOptions, PutOptions, Txn, TxnOp};
use futures::StreamExt;

use super::{
    cluster::{Cluster, await_stored, reader, streaming},
    *,
};
use crate::{
    backup::stream::{Storage, drill::compare},
    etcd::{streams::Stream, watch::Broken},
};

async fn put(client: &Client, key: &str, value: impl Into<Vec<u8>>) -> i64 {
    client.clone().put(key, value, None).await.unwrap().header().unwrap().revision()
}

async fn assert_replays(cluster: &Cluster, store: &Store, stream: &Stream, base: PathBuf, revision: i64) {
    let storage = Storage::open(&store.repository, "lab", false).await.unwrap();
    reader(&storage, stream).await.replay(&base, revision).await.unwrap();
    assert!(compare(&base, &cluster.snapshot("next").await).unwrap() > 0);
}

#[tokio::test]
async fn segments_wait_on_disk_for_longer_than_etcd_keeps_its_history() {
    let (cluster, store) = (Cluster::start(1).await, Store::new().await);
    let mut client = cluster.client(0).await;
    let stream = Stream::new(put(&client, "/before", "").await, false);
    let (base, writer) = (cluster.snapshot("base").await, cluster.writer(&store, &stream));
    let (config, away) = (store.dir.path().join("repo/config"), store.dir.path().join("away"));
    put(&client, "/first", "").await;
    let work = async {
        await_stored(&writer, 3).await;
        fs::rename(&config, &away).unwrap();
        let began = put(&client, "/small", "").await;
        // Far more than the buffer and the connection hold.
        for n in 0..60 {
            let revision = put(&client, &format!("/large/{}", n % 3), pki::random(1 << 20)).await;
            client.compact(revision, None).await.unwrap();
            tokio::time::sleep(Duration::from_millis(60)).await;
        }
        assert!(writer.behind_since().is_some() && writer.stored_revision.get() < Some(began));
        fs::rename(&away, &config).unwrap();
        await_stored(&writer, put(&client, "/small", "").await).await;
    };
    streaming(&writer, work).await;
    assert_eq!(writer.behind_since(), None);
    assert_eq!(
        fs::read_dir(cluster.dir.path().join("var/lib/controlplane-agent/staging"))
            .unwrap()
            .flatten()
            .filter(|it| it.path().is_dir())
            .count(),
        0
    );
    assert_replays(&cluster, &store, &stream, base, writer.stored_revision.get().unwrap()).await;
}

#[tokio::test]
async fn a_long_backlog_comes_from_a_snapshot_just_as_a_watch_would_give_it() {
    let (cluster, store, watched) = (Cluster::start(1).await, Store::new().await, Store::new().await);
    let mut client = cluster.client(0).await;
    let stream = Stream::new(put(&client, "/before", "").await, false);
    let base = cluster.snapshot("base").await;
    let catch_up = async |store: &Store, long_backlog, revision| {
        let mut writer = cluster.writer(store, &stream);
        writer.long_backlog = long_backlog;
        streaming(&writer, await_stored(&writer, revision)).await;
        let storage = Storage::open(&store.repository, "lab", false).await.unwrap();
        let (mut reader, mut revisions) = (reader(&storage, &stream).await, Vec::new());
        let keep = |it: crate::etcd::watch::Revision| {
            revisions.push((it.number, it.is_late, it.changes, it.leases, it.chain));
            Ok(true)
        };
        reader.read_backwards(stream.after + 1..=revision, keep).await.unwrap();
        revisions
    };
    let lease = client.lease_grant(600, None).await.unwrap().id();
    let mut last = 0;
    // The second time, each writer goes on from a stored segment.
    for _ in 0..2 {
        for round in 0..30 {
            let puts = (0..40).map(|n| TxnOp::put(format!("/many/{}/{n}", round % 4), [round; 300], None));
            client.txn(Txn::new().and_then(Vec::from_iter(puts))).await.unwrap();
            client.put("/leased", [round], Some(PutOptions::new().with_lease(lease))).await.unwrap();
            client.delete(format!("/many/{}/1", round % 3), Some(DeleteOptions::new().with_prefix())).await.unwrap();
        }
        last = put(&client, "/last", "").await;
        let from_snapshot = catch_up(&store, 10, last).await;
        assert!(from_snapshot == catch_up(&watched, i64::MAX, last).await);
    }
    assert_eq!(cluster.snapshots_sent().await, 3);
    assert_replays(&cluster, &store, &stream, base, last).await;

    for _ in 0..20 {
        last = put(&client, "/never", "stored").await;
    }
    client.compact(last - 5, None).await.unwrap();
    let mut writer = cluster.writer(&store, &stream);
    writer.long_backlog = 10;
    assert_eq!(writer.run().await.downcast_ref(), Some(&Broken::Compacted));
}

/// How long etcd's writes take while a writer catches up on 100,000 revisions of 2 KiB.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn catching_up() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client(0).await;
    let stream = Stream::new(put(&client, "/before", "").await, false);
    let fill = async |number: i64| _ = put(&client, &format!("/things/{}", number % 1000), pki::random(2048)).await;
    futures::stream::iter(0..100_000).for_each_concurrent(64, fill).await;
    for (source, long_backlog) in [("a snapshot", 20_000), ("a watch", i64::MAX)] {
        let (store, mut times) = (Store::new().await, Vec::new());
        let (mut writer, began) = (cluster.writer(&store, &stream), Instant::now());
        writer.long_backlog = long_backlog;
        let measure = async {
            while writer.stored_revision.get() < Some(100_000) {
                let client = client.clone();
                // On another thread, so that the writer's own work does not count.
                times.push(
                    tokio::spawn(async move {
                        let start = Instant::now();
                        put(&client, "/probe", "").await;
                        start.elapsed()
                    })
                    .await
                    .unwrap(),
                );
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        streaming(&writer, measure).await;
        times.sort();
        let [median, slow, slowest] = [50, 90, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
        println!(
            "from {source}: {:.1?}; a write took {median:.1?}, {slow:.1?} at the 90th percentile, and {slowest:.1?} at most",
            began.elapsed()
        );
    }
}
