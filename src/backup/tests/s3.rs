//! Wherever restic can use a bucket, the stream can too. Each test lets restic prove the first half.

use futures::{StreamExt, future::try_join_all};

use super::{
    minio::{Minio, Proxy, SECRET, USER},
    *,
};
use crate::{
    backup::stream::{Storage, segment::Name},
    host::process::Run,
};

const STREAM: &str = "00ff";

fn name(revision: i64) -> Name {
    Name { first: revision, last: revision, from: 1, to: 2 }
}

async fn create(store: &Store) {
    store.restic(&["init"]).run(LIMIT).await.unwrap();
}

async fn assert_streams(store: &Store) -> Storage {
    let storage = Storage::open(&store.repository, "lab", false).await.unwrap();
    for revision in 1..=3 {
        storage.put(STREAM, &name(revision), vec![7; 1000]).await.unwrap();
    }
    assert_eq!(storage.streams().await.unwrap(), [STREAM]);
    storage.delete(STREAM, &[name(1), name(2)]).await.unwrap();
    assert_eq!(storage.index(STREAM).await.unwrap().names(), [name(3)]);
    assert_eq!(storage.get(STREAM, &name(3)).await.unwrap(), Some(vec![7; 1000]));
    assert_eq!(storage.get(STREAM, &name(1)).await.unwrap(), None);
    storage
}

async fn behind_proxy(minio: &Minio, bucket: &str) -> (Proxy, Store) {
    let proxy = Proxy::before(minio).await;
    let store = Store::on_s3(&format!("http://s3.test/{bucket}"), &[("HTTP_PROXY", &proxy.url)]).await;
    create(&store).await;
    (proxy, store)
}

#[tokio::test]
async fn the_bucket_is_asked_for_its_region_once() {
    let minio = Minio::start("basement", None).await;
    let (proxy, store) = behind_proxy(&minio, "backups/a b+c").await;
    // restic does not take the bucket's region from this variable.
    let store = store.with(&[("HTTP_PROXY", &proxy.url), ("AWS_REGION", "eu-west-1")]);
    store.repository.check().await.unwrap();
    proxy.refuse(|head| (head.contains("/eu-west-1/")).then_some(400));
    assert_streams(&store).await;
    assert!(proxy.requests().last().unwrap().contains("/basement/"));
    Storage::open(&store.repository, "lab", false).await.unwrap();
    assert_eq!(proxy.requests().len(), 1);

    let elsewhere = Store::on_s3(&format!("http://{}/backups/other", minio.address), &[]).await;
    assert_fault(Storage::open(&elsewhere.repository, "lab", false).await.map(drop), Fault::NoRepository);
    let wrong = elsewhere.with(&[("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")]);
    assert_fault(Storage::open(&wrong.repository, "lab", false).await.map(drop), Fault::Denied);
}

#[tokio::test]
async fn a_private_certificate_is_trusted_by_each_of_restics_variables_and_no_bundle_is_needed() {
    let names = || rcgen::CertificateParams::new(["127.0.0.1".into(), "s3.test".into()]).unwrap();
    let mut params = names();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "private");
    let [ca_key, key] = [(); 2].map(|()| rcgen::KeyPair::generate().unwrap());
    let ca = params.self_signed(&ca_key).unwrap().pem();
    let self_signed = (ca.clone(), ca_key.serialize_pem());
    let issued = (names().signed_by(&key, &rcgen::Issuer::new(params, ca_key)).unwrap().pem(), key.serialize_pem());
    let dir = tempfile::tempdir().unwrap();
    let (folder, file) = (dir.path().to_str().unwrap(), format!("{}/ca.pem", dir.path().display()));
    fs::write(&file, ca).unwrap();
    let no_bundle = [("SSL_CERT_FILE", "/nonexistent"), ("SSL_CERT_DIR", "/nonexistent")];

    for shown in [issued, self_signed] {
        let minio = Minio::start("", Some(shown)).await;
        let (url, proxy) = (format!("https://{}/backups", minio.address), Proxy::before(&minio).await);
        let tunnelled = [("RESTIC_CACERT", file.as_str()), ("https_proxy", &proxy.url), no_bundle[0], no_bundle[1]];
        let store = Store::on_s3("https://s3.test/backups", &tunnelled).await;
        create(&store).await;
        assert_streams(&store).await;
        for trust in [("SSL_CERT_FILE", file.as_str()), ("SSL_CERT_DIR", &format!("/nonexistent:{folder}"))] {
            let store = Store::on_s3(&url, &[no_bundle[0], no_bundle[1], trust]).await;
            store.repository.check().await.unwrap();
            assert_streams(&store).await;
        }
        let untrusting = Store::on_s3(&url, &no_bundle).await;
        let error = Storage::open(&untrusting.repository, "lab", false).await.err().unwrap();
        assert!(format!("{error:#}").contains("invalid peer certificate"), "{error:#}");
    }
    let plain = Minio::start("", None).await;
    let store = Store::on_s3(&format!("http://{}/backups", plain.address), &no_bundle).await;
    create(&store).await;
    assert_streams(&store).await;
}

#[tokio::test]
async fn a_server_may_demand_checksums_and_single_deletes() {
    let minio = Minio::start("", None).await;
    minio.put("locked", &[("x-amz-bucket-object-lock-enabled", "true")], "").await;
    let lock = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>\
                <Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>";
    minio.put("locked?object-lock", &[], lock).await;
    let (proxy, store) = behind_proxy(&minio, "locked").await;
    // AWS demands a checksum under Object Lock, and MinIO checks one only if it is sent.
    proxy.refuse(|head| match head.split(' ').next() {
        Some("put") if !head.contains("\ncontent-md5:") || head.contains("\nx-amz-checksum-") => Some(400),
        Some("post") => Some(405),
        _ => None,
    });
    let storage = assert_streams(&store).await;

    assert_eq!(storage.growth().await.unwrap(), Some(Growth::OldVersionsStay));
    let rule = "<LifecycleConfiguration><Rule><ID>old</ID><Status>Enabled</Status><Filter><Prefix>stream/</Prefix></Filter>\
                <NoncurrentVersionExpiration><NoncurrentDays>3</NoncurrentDays></NoncurrentVersionExpiration></Rule>\
                </LifecycleConfiguration>";
    minio.put("locked?lifecycle", &[], rule).await;
    assert_eq!(storage.growth().await.unwrap(), None);
    proxy.refuse(|head| head.contains("?lifecycle").then_some(403));
    assert_eq!(storage.growth().await.unwrap(), Some(Growth::OldVersionsMayStay));
}

#[tokio::test]
async fn a_stream_opens_with_a_profile_or_with_a_role_that_may_not_delete() {
    let minio = Minio::start("", None).await;
    let (server, file) = (format!("http://{}", minio.address), minio.dir.path().join("credentials"));
    let profiles = format!(
        "[default]\naws_access_key_id=other\n[p]\naws_access_key_id = {USER}\naws_secret_access_key = {SECRET}"
    );
    fs::write(&file, profiles).unwrap();
    let by_profile = [
        ("AWS_ACCESS_KEY_ID", ""),
        ("AWS_SECRET_ACCESS_KEY", ""),
        ("AWS_PROFILE", "p"),
        ("AWS_SHARED_CREDENTIALS_FILE", file.to_str().unwrap()),
    ];
    let store = Store::on_s3(&format!("{server}/backups"), &by_profile).await;
    create(&store).await;
    assert!(store.repository.needs_batches());
    assert_eq!(assert_streams(&store).await.growth().await.unwrap(), None);

    let actions = ["s3:GetObject", "s3:PutObject", "s3:ListBucket", "s3:GetBucketLocation"];
    let statement = serde_json::json!({"Effect": "Allow", "Action": actions, "Resource": ["arn:aws:s3:::*"]});
    let policy = serde_json::json!({"Version": "2012-10-17", "Statement": [statement]}).to_string();
    let by_role = [
        ("RESTIC_AWS_ASSUME_ROLE_ARN", "arn:xxx:xxx:xxx:xxxx"),
        ("RESTIC_AWS_ASSUME_ROLE_STS_ENDPOINT", &server),
        ("RESTIC_AWS_ASSUME_ROLE_POLICY", &policy),
    ];
    let store = Store::on_s3(&format!("{server}/backups"), &by_role).await;
    store.repository.check().await.unwrap();
    let storage = Storage::open(&store.repository, "lab", false).await.unwrap();
    storage.probe().await.unwrap();
    assert_fault(storage.delete(STREAM, &[name(3), name(4)]).await, Fault::Denied);
    assert!(matches!(storage.growth().await.unwrap(), Some(Growth::DeleteFails(_))));
    assert_eq!(storage.get(STREAM, &name(3)).await.unwrap(), Some(vec![7; 1000]));
}

#[tokio::test]
async fn a_takeover_lists_one_page_of_a_long_stream_and_a_restore_all_of_them() {
    let minio = Minio::start("", None).await;
    let (proxy, store) = behind_proxy(&minio, "backups").await;
    let storage = Storage::open(&store.repository, "lab", false).await.unwrap();
    let put = async |count: i64| storage.put(STREAM, &name(count * 100), vec![0]).await.unwrap();
    futures::stream::iter(1..=1100).for_each_concurrent(8, put).await;
    proxy.requests();
    assert_eq!(storage.newest(STREAM, 110_050).await.unwrap(), Some(name(110_000)));
    assert_eq!(proxy.requests().len(), 1);
    assert_eq!(storage.newest(STREAM, 9_000_000).await.unwrap(), Some(name(110_000)));

    let before = storage.stamps(STREAM).await.unwrap();
    storage.put(STREAM, &name(500), vec![0, 1]).await.unwrap();
    let after = storage.stamps(STREAM).await.unwrap();
    assert_eq!(after.len(), 1100);
    assert_eq!(Vec::from_iter(after.keys().filter(|&name| after[name] != before[name])), [&name(500)]);
}

#[tokio::test]
async fn batches_take_over_only_from_a_client_that_fails_where_restic_works() {
    let minio = Minio::start("", None).await;
    let (proxy, store) = behind_proxy(&minio, "backups").await;
    assert!(!store.repository.starts_in_batches("lab").await);

    // As a bucket policy that names only restic's own folders.
    proxy.refuse(|head| head.contains("/stream/").then_some(403));
    assert!(store.repository.starts_in_batches("lab").await);
    proxy.refuse(|_| Some(403));
    assert!(!store.repository.starts_in_batches("lab").await);

    let is_over = std::sync::atomic::AtomicBool::new(false);
    proxy.refuse(move |head| {
        let is_restic = head.contains("minio-go");
        (!is_over.fetch_or(is_restic, std::sync::atomic::Ordering::Relaxed) && !is_restic).then_some(503)
    });
    assert!(!store.repository.starts_in_batches("lab").await, "the outage was over when restic tried");
}

#[tokio::test]
async fn hosts_that_race_to_create_a_bucket_make_one_repository() {
    let minio = Minio::start("", None).await;
    let store = Store::on_s3(&format!("http://{}/backups", minio.address), &[]).await;
    let created = try_join_all([(); 3].map(|()| store.repository.init())).await.unwrap();
    assert!(created.contains(&true));
    let keys = store.restic(&["list", "keys"]).run(LIMIT).await.unwrap();
    assert_eq!(String::from_utf8(keys).unwrap().lines().count(), 1);
}

#[tokio::test]
async fn a_key_of_an_overlapping_init_is_removed_only_from_an_empty_repository() {
    let minio = Minio::start("", None).await;
    let url = format!("http://{}/backups", minio.address);
    let (store, other) = (Store::on_s3(&url, &[]).await, Store::new().await);
    create(&store).await;
    let own = String::from_utf8(store.restic(&["list", "keys"]).run(LIMIT).await.unwrap()).unwrap();
    // A key is named by its hash, and restic tries the least first.
    let key = fs::read_to_string(&other.files_in("keys")[0]).unwrap();
    let mut padded = (0..).map(|spaces| format!("{key}{}", " ".repeat(spaces)));
    let key = padded.find(|key| config::sha256(key.as_bytes()) < own).unwrap();
    let add_key = async || minio.put(&format!("backups/keys/{}", config::sha256(key.as_bytes())), &[], &key).await;

    // With a role, the keys can be found only through restic.
    let server = format!("http://{}", minio.address);
    let role =
        [("RESTIC_AWS_ASSUME_ROLE_ARN", "arn:xxx:xxx:xxx:xxxx"), ("RESTIC_AWS_ASSUME_ROLE_STS_ENDPOINT", &server)];
    add_key().await;
    assert_fault(store.repository.check().await, Fault::Damaged);
    assert!(!Store::on_s3(&url, &role).await.repository.init().await.unwrap());
    assert_eq!(store.restic(&["list", "keys"]).run(LIMIT).await.unwrap(), own.as_bytes());

    store.restic(&["backup", "password"]).current_dir(&store.dir).run(LIMIT).await.unwrap();
    add_key().await;
    assert!(store.repository.init().await.unwrap_err().to_string().contains("Keep it if it has backups"));
    let storage = Storage::open(&store.repository, "lab", false).await.unwrap();
    assert_eq!(storage.restic_files("keys").await.unwrap().unwrap().len(), 2);
}
