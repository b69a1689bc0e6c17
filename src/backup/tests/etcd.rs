//! Revisions, restores and the drill.

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use base64::{Engine, prelude::BASE64_STANDARD};
use etcd_client::{CompactionOptions, DeleteOptions, GetOptions, Txn, TxnOp, WatchOptions};

use super::*;
use crate::{backup::drill::Secret, host::process::Run};

impl Etcd {
    async fn fill(&mut self, prefix: &str, hundreds: usize) {
        for hundred in 0..hundreds {
            let puts: Vec<_> =
                (0..100).map(|n| TxnOp::put(format!("{prefix}/{hundred}-{n}"), [7; 100], None)).collect();
            self.client.txn(Txn::new().and_then(puts)).await.unwrap();
        }
    }
}

#[tokio::test]
async fn the_revision_in_the_file_is_the_one_that_etcd_serves() {
    let mut etcd = Etcd::empty().await;
    // No key, an inline bucket, one branch, and branches of branches.
    for hundreds in [0, 0, 1, 60] {
        etcd.fill("/key", hundreds).await;
        assert_eq!(snapshot::revision(etcd.save().await).unwrap(), etcd.revision().await);
        etcd.put("one", "more").await;
    }
}

#[tokio::test]
async fn the_last_written_key_of_a_prefix_is_one_that_still_exists() {
    let mut etcd = Etcd::empty().await;
    let last =
        async |etcd: &mut Etcd| snapshot::last_written(&etcd.save().await, "/s/").unwrap().map(|pair| pair.value);
    assert_eq!(last(&mut etcd).await, None);
    let large = vec![7; 100_000];
    etcd.put("/s/kept", large.clone()).await;
    etcd.put("/s/gone", "soon").await;
    etcd.fill("/other", 30).await;
    assert_eq!(last(&mut etcd).await, Some(b"soon".into()));
    etcd.client.delete("/s/gone", None).await.unwrap();
    assert_eq!(last(&mut etcd).await, Some(large));
}

#[tokio::test]
async fn a_damaged_database_never_panics_its_reader_or_passes_its_check() {
    let mut etcd = Etcd::empty().await;
    etcd.fill("/key", 1).await;
    let path = etcd.save().await;
    let whole = fs::read(&path).unwrap();
    // The start of a page has its header and the places of its keys.
    let flips = proptest::collection::btree_map((0..whole.len() / 4096, 0..96usize), 1..=u8::MAX, 1..20);
    crate::fuzz::run(flips, |flips| {
        let mut damaged = whole.clone();
        flips.into_iter().for_each(|((page, at), bits)| damaged[page * 4096 + at] ^= bits);
        fs::write(&path, damaged).unwrap();
        drop((snapshot::cluster_version(&path), snapshot::last_written(&path, "/key/0-1")));
        assert!(!snapshot::revision(&path).is_ok_and(|revision| revision < 1));
        assert!(snapshot::check(&path).is_err());
    });
}

#[tokio::test]
async fn the_file_tells_the_minor_that_the_cluster_has_reached() {
    let mut etcd = Etcd::empty().await;
    let served: crate::config::Version = etcd.client.status().await.unwrap().version().parse().unwrap();
    let stored = async || snapshot::cluster_version(etcd.save().await);
    let stored =
        crate::base::wait_for("etcd to settle on it", std::time::Duration::from_secs(20), stored).await.unwrap();
    assert_eq!(stored, crate::config::Version { patch: 0, ..served });
}

#[tokio::test]
async fn a_compacted_revision_above_the_last_key_counts_in_the_bump() {
    let mut etcd = Etcd::empty().await;
    etcd.put("stays", "yes").await;
    for _ in 0..10 {
        etcd.put("goes", "soon").await;
        etcd.client.delete("goes", None).await.unwrap();
    }
    let revision = etcd.revision().await;
    etcd.client.compact(revision, Some(CompactionOptions::new().with_physical())).await.unwrap();

    let path = etcd.save().await;
    assert_eq!(snapshot::revision(&path).unwrap(), revision);
    assert_eq!(Etcd::restored(&path, 5).await.revision().await, revision + 5);
}

#[tokio::test]
async fn each_restore_of_one_snapshot_passes_every_earlier_revision() {
    let mut original = Etcd::empty().await;
    let saved = original.put("key", "saved").await;
    let path = original.save().await;
    let mut seen = saved;
    for _ in 0..1000 {
        seen = original.put("key", "lost").await;
    }

    for _ in 0..2 {
        let mut etcd = Etcd::restored(&path, snapshot::bump(saved, saved, Timestamp::now())).await;
        assert!(etcd.revision().await > seen);
        assert_eq!(etcd.value("key").await.as_deref(), Some("saved"));

        let mut watch = etcd.client.watch("key", Some(WatchOptions::new().with_start_revision(seen))).await.unwrap();
        assert!(watch.message().await.unwrap().unwrap().created());
        let answer = tokio::time::timeout(LIMIT, watch.message()).await.unwrap().unwrap().unwrap();
        assert!(answer.canceled() && answer.compact_revision() > seen, "the watcher must list again");

        assert_eq!(snapshot::revision(etcd.save().await).unwrap(), etcd.revision().await);
        seen = etcd.put("key", "lost again").await;
    }
}

#[tokio::test]
async fn a_restored_cluster_has_a_new_id() {
    let mut etcd = Etcd::empty().await;
    let revision = etcd.put("key", "kept").await;
    let id = etcd.client.status().await.unwrap().header().unwrap().cluster_id();
    let snapshot = &etcd.save().await;
    etcd.server.stop().await.unwrap();

    // The same name and peer URL, so only the token can tell the clusters apart.
    let (data_dir, peer_url) = (&etcd.server.data_dir(), &etcd.server.peer_url());
    fs::remove_dir_all(data_dir).unwrap();
    let restore = Restore { snapshot, data_dir, name: Throwaway::NAME, peer_url, bump: 9, may_move: false };
    snapshot::restore(&restore).await.unwrap();
    etcd.client = etcd.server.start(&[]).await.unwrap();

    assert_eq!((etcd.value("key").await.as_deref(), etcd.revision().await), (Some("kept"), revision + 9));
    assert_ne!(etcd.client.status().await.unwrap().header().unwrap().cluster_id(), id);
}

#[tokio::test]
async fn a_snapshot_that_was_altered_after_its_download_does_not_restore() {
    let mut etcd = Etcd::empty().await;
    etcd.put("key", "as it was written").await;
    let (snapshot, data_dir) = (&etcd.save().await, &etcd.dir.path().join("restored"));
    let mut bytes = fs::read(snapshot).unwrap();
    let value = bytes.windows(9).position(|it| it == b"as it was").unwrap();
    bytes[value] ^= 1;
    fs::write(snapshot, bytes).unwrap();
    let peer_url = &etcd.server.peer_url();
    for may_move in [true, false] {
        fs::create_dir(data_dir).unwrap();
        let restore = Restore { snapshot, data_dir, name: Throwaway::NAME, peer_url, bump: 0, may_move };
        assert!(format!("{:#}", snapshot::restore(&restore).await.unwrap_err()).contains("do not match its checksum"));
        fs::remove_dir_all(data_dir).unwrap();
    }
}

/// Each bucket's entries, after bbolt's own check of the pages. The members' IDs are new in each restore.
async fn restored_buckets(snapshot: &Path, bump: i64, may_move: bool) -> Vec<[Vec<u8>; 3]> {
    let dir = tempfile::tempdir().unwrap();
    let (data_dir, peer_url) = (dir.path(), "https://127.0.0.1:2380");
    snapshot::restore(&Restore { snapshot, data_dir, name: Throwaway::NAME, peer_url, bump, may_move }).await.unwrap();
    assert_eq!(snapshot.exists(), !may_move);
    let path = crate::etcd::data::database(data_dir);
    process::command("etcdutl").unwrap().args(["snapshot", "status"]).arg(&path).run(LIMIT).await.unwrap();

    let (database, mut entries) = (snapshot::bolt::Database::open(&path).unwrap(), Vec::new());
    for bucket in database.buckets().unwrap() {
        entries.push([bucket.clone(), Vec::new(), Vec::new()]);
        let has_ids = |key: &[u8]| bucket == b"members" || key == b"confState";
        let keep = |key: &[u8], value: &[u8]| {
            entries.push(if has_ids(key) { Default::default() } else { [&*bucket, key, value].map(Vec::from) });
            Ok(true)
        };
        database.read_forwards(&bucket, keep).unwrap();
    }
    entries
}

#[tokio::test]
async fn a_moved_snapshot_has_the_same_content_as_etcdutls_copy() {
    let mut etcd = Etcd::empty().await;
    // No key, an inline bucket, one branch, branches of branches, and last leaves that the writer splits.
    for (hundreds, last_bytes, bump) in [(0, 1, 7), (0, 1, 0), (1, 900_000, 7), (60, 9000, 7), (0, 9000, 7), (0, 1, 0)]
    {
        etcd.fill("/key", hundreds).await;
        let path = etcd.save().await;
        let copied = restored_buckets(&path, bump, false).await;
        assert!(copied == restored_buckets(&path, bump, true).await, "after {hundreds} hundreds");
        etcd.client.lease_grant(600, None).await.unwrap();
        etcd.client.delete("/key/0-1", None).await.unwrap();
        etcd.put("last", vec![1; last_bytes]).await;
    }
}

#[tokio::test]
async fn etcd_goes_on_writing_and_compacting_in_a_moved_snapshot() {
    let mut etcd = Etcd::empty().await;
    etcd.fill("/kept", 40).await;
    for round in 0..3 {
        etcd.fill("/gone", 40).await;
        etcd.put("large", vec![round; 100_000]).await;
        etcd = Etcd::restored(&etcd.save().await, 1000).await;
        etcd.client.delete("/gone", Some(DeleteOptions::new().with_prefix())).await.unwrap();
        let revision = etcd.put("later", "yes").await;
        etcd.client.compact(revision, Some(CompactionOptions::new().with_physical())).await.unwrap();

        let path = etcd.save().await;
        process::command("etcdutl").unwrap().args(["snapshot", "status"]).arg(&path).run(LIMIT).await.unwrap();
        let all = GetOptions::new().with_all_keys().with_count_only();
        assert_eq!(etcd.client.get("", Some(all)).await.unwrap().count(), 4002);
    }
}

#[tokio::test]
async fn v2_data_is_found_in_the_log_and_in_a_raft_snapshot_until_it_is_gone_from_both() {
    let mut etcd = Etcd::empty().await;
    let (host, url) = (Host::open(etcd.dir.path()).unwrap(), etcd.server.client_url());
    let has_data = || crate::etcd::v2store::has_data(&host, Path::new("/data").into()).unwrap();
    let v2 = async |method: &str| {
        let mut curl = process::command("curl").unwrap();
        curl.current_dir(host.root()).args(["--fail", "--cacert", "tls.crt", "--cert", "tls.crt", "--key", "tls.key"]);
        // This early, etcd resets some HTTP/2 streams of the v2 API.
        curl.args(["--http1.1", "-X", method, "-d", "value=old", &format!("{url}/v2/keys/legacy")])
            .run(LIMIT)
            .await
            .unwrap();
    };
    let restart = async |etcd: &mut Etcd, flags: &[&str]| {
        etcd.server.stop().await.unwrap();
        etcd.client = etcd.server.start(flags).await.unwrap();
    };
    let snapshot = async |etcd: &mut Etcd| {
        restart(etcd, &["--enable-v2", "--snapshot-count=1"]).await;
        for _ in 0..20 {
            etcd.put("/1/v3", "new").await;
        }
    };

    restart(&mut etcd, &["--enable-v2"]).await;
    etcd.put("/1/v3", "new").await;
    assert!(!has_data());
    v2("PUT").await;
    assert!(has_data());
    snapshot(&mut etcd).await;
    assert!(has_data());
    v2("DELETE").await;
    snapshot(&mut etcd).await;
    assert!(!has_data());
}

fn encrypted(etcd_key: &str, key: [u8; 16]) -> Vec<u8> {
    let (nonce, mut sealed) = ([1; 12], b"k8s\0secret".to_vec());
    let cipher = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &key).unwrap());
    cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(etcd_key), &mut sealed).unwrap();
    [b"k8s:enc:aesgcm:v1:one:", &nonce[..], &sealed].concat()
}

#[tokio::test]
async fn the_drill_counts_objects_and_opens_a_secret_with_a_key_from_outside_the_pki() {
    const SECRET: &str = "/registry/secrets/default/token";
    const POD: &str = "spec:
      containers: [{args: [--encryption-provider-config=/k], volumeMounts: [{name: k, mountPath: /k}]}]
      volumes: [{name: k, hostPath: {path: /srv/key}}]";
    let key = BASE64_STANDARD.encode([5; 16]);
    let config = format!("resources: [{{providers: [{{aesgcm: {{keys: [{{name: one, secret: '{key}'}}]}}}}]}}]");
    let mut files = new_pki();
    files.insert(paths::manifest("kube-apiserver").into(), File::private(POD));
    files.insert("/srv/key".into(), File::private(config));

    let mut etcd = Etcd::empty().await;
    etcd.fill("/registry/pods/default", 51).await;
    let rehearse = async |etcd: &mut Etcd, files: &FileSet| {
        let (dir, manifest) = etcd.staged("lab", files).await;
        let contents = Contents { manifest: Some(manifest), files: files.clone() };
        drill::run(&dir, &contents, Timestamp::now()).await.map_err(|error| format!("{error:#}"))
    };
    assert_eq!(rehearse(&mut etcd, &files).await.unwrap().secret, Secret::None);

    for (value, secret) in [
        (b"k8s\0plain".to_vec(), Secret::NotEncrypted),
        (b"k8s:enc:kms:v2:vault:x".to_vec(), Secret::Unchecked),
        (encrypted(SECRET, [5; 16]), Secret::Decrypted),
    ] {
        let revision = etcd.put(SECRET, value).await;
        let kinds = [("pods".into(), 5100), ("secrets".into(), 1)].into();
        assert_eq!(rehearse(&mut etcd, &files).await.unwrap(), drill::Drill { revision, kinds, secret });
    }

    etcd.put(SECRET, encrypted(SECRET, [6; 16])).await;
    assert!(rehearse(&mut etcd, &files).await.unwrap_err().contains("do not decrypt"));
    files.remove(Path::new("/srv/key"));
    assert!(rehearse(&mut etcd, &files).await.unwrap_err().contains("lacks /srv/key"));
    files.insert(paths::CA_KEY.into(), new_pki()[Path::new(paths::CA_KEY)].clone());
    assert!(rehearse(&mut etcd, &files).await.unwrap_err().contains("PKI is not usable"));
}

#[tokio::test]
async fn the_drills_etcd_serves_nobody_without_its_certificate() {
    let etcd = Etcd::empty().await;
    let trust = etcd_client::Certificate::from_pem(fs::read(etcd.dir.path().join("tls.crt")).unwrap());
    let options = etcd_client::ConnectOptions::new().with_tls(etcd_client::TlsOptions::new().ca_certificate(trust));
    let read = async { Client::connect([etcd.server.client_url()], Some(options)).await?.get("key", None).await };
    assert!(read.await.is_err());
}
