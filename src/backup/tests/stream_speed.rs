//! A benchmark, which `scripts/bench replay` runs in an optimised build.

use std::time::Instant;

use etcd_client::{Txn, TxnOp};
use futures::{StreamExt, stream::iter};

use super::{
    cluster::{Cluster, await_stored, reader, streaming},
    *,
};
use crate::{backup::stream::Storage, etcd::streams::Stream};

const FEW: i64 = 130_000;
const KEYS: i64 = 20_000;

/// 1.7 KiB, of which a quarter does not compress.
fn value(number: i64) -> Vec<u8> {
    [pki::random(440), format!("field {number:>14};").repeat(62).into()].concat()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn replay() {
    let (cluster, store) = (Cluster::start(1).await, Store::new().await);
    let (client, stream) = (cluster.client(0).await, Stream::new(1, false));
    let put = async |number: i64| {
        let key = format!("/registry/things/default/{}", number * 7919 % KEYS);
        client.clone().put(key, value(number), None).await.unwrap();
    };
    iter(0..KEYS).for_each_concurrent(64, put).await;
    let (base, writer) = (cluster.snapshot("base").await, cluster.writer(&store, &stream));
    let first = snapshot::revision(&base).unwrap();
    let fill = async {
        for round in 1..=10 {
            iter(0..FEW).for_each_concurrent(64, put).await;
            await_stored(&writer, first + round * FEW).await;
            client.clone().compact(first + round * FEW - 1, None).await.unwrap();
        }
    };
    streaming(&writer, fill).await;
    drop(cluster.members);

    let (storage, copy) = (Storage::open(&store.repository, "lab", false).await.unwrap(), base.with_file_name("copy"));
    for revisions in [FEW, FEW, FEW, FEW * 10, FEW * 10, FEW * 10] {
        fs::copy(&base, &copy).unwrap();
        let began = Instant::now();
        reader(&storage, &stream).await.replay(&copy, first + revisions).await.unwrap();
        let seconds = began.elapsed().as_secs_f64();
        println!("agent: {revisions} revisions in {seconds:.2} s, {:.0} a second", revisions as f64 / seconds);
    }
    let (mut etcd, began) = (Etcd::restored(&base, 0).await, Instant::now());
    for number in 0..FEW {
        let put = TxnOp::put(format!("/registry/things/default/{}", number % KEYS), value(number), None);
        etcd.client.txn(Txn::new().and_then([put])).await.unwrap();
    }
    let seconds = began.elapsed().as_secs_f64();
    println!("one transaction each, without fsync: {FEW} in {seconds:.2} s, {:.0} a second", FEW as f64 / seconds);
}
