//! Against the real etcd, etcdutl and restic, on loopback and in temporary folders.

mod alarm;
mod backlog;
mod cluster;
mod etcd;
mod history;
mod minio;
mod mirror;
mod repository;
mod s3;
mod stream;
mod stream_speed;

use std::{
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use etcd_client::Client;
use jiff::Timestamp;
use tempfile::TempDir;
use tokio::process::Command;

use super::*;
use crate::etcd::throwaway::Throwaway;
use crate::{
    config::{self, Keep, Password, paths},
    etcd::snapshot::{self, Restore, Writer},
    host::{File, FileSet, Host, process},
    pki,
};

const LIMIT: Duration = Duration::from_secs(120);

struct Etcd {
    client: Client,
    server: Throwaway,
    dir: TempDir,
}

impl Etcd {
    async fn empty() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut server = Throwaway::prepare("etcd".into(), dir.path()).unwrap();
        Self { client: server.start(&[]).await.unwrap(), server, dir }
    }

    /// As a real restore does it, from a copy.
    async fn restored(original: &Path, bump: i64) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let snapshot = &dir.path().join("moved");
        fs::copy(original, snapshot).unwrap();
        let mut server = Throwaway::prepare("etcd".into(), dir.path()).unwrap();
        let (data_dir, peer_url) = (&server.data_dir(), &server.peer_url());
        let restore = Restore { snapshot, data_dir, name: Throwaway::NAME, peer_url, bump, may_move: true };
        fs::create_dir_all(data_dir).unwrap();
        snapshot::restore(&restore).await.unwrap();
        assert!(!snapshot.exists());
        Self { client: server.start(&[]).await.unwrap(), server, dir }
    }

    async fn put(&mut self, key: &str, value: impl Into<Vec<u8>>) -> i64 {
        self.client.put(key, value, None).await.unwrap().header().unwrap().revision()
    }

    async fn value(&mut self, key: &str) -> Option<String> {
        self.client.get(key, None).await.unwrap().kvs().first().map(|pair| pair.value_str().unwrap().to_owned())
    }

    async fn revision(&mut self) -> i64 {
        self.client.status().await.unwrap().header().unwrap().revision()
    }

    async fn save_to(&mut self, path: &Path) -> snapshot::Digest {
        let mut writer = Writer::create(path).unwrap();
        let mut stream = self.client.snapshot().await.unwrap();
        while let Some(chunk) = stream.message().await.unwrap() {
            writer.write(chunk.blob()).unwrap();
        }
        writer.finish().unwrap()
    }

    async fn save(&mut self) -> PathBuf {
        let path = self.dir.path().join(SNAPSHOT_FILE);
        self.save_to(&path).await;
        path
    }

    /// A backup's folder, ready for upload.
    async fn staged(&mut self, cluster: &str, files: &FileSet) -> (TempDir, Manifest) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join(SNAPSHOT_FILE);
        let mut manifest = Manifest {
            cluster: cluster.into(),
            ca_pin: pki::ca_pin(&files[Path::new(paths::CA_CERT)].content).unwrap(),
            snapshot: self.save_to(&path).await,
            revision: snapshot::revision(&path).unwrap(),
            time: Timestamp::now(),
            reason: Reason::Regular,
            ..format::tests::manifest()
        };
        stage(&dir, &mut manifest, files).unwrap();
        (dir, manifest)
    }
}

fn new_pki() -> FileSet {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let (cert, secret) = (File::public(params.self_signed(&key).unwrap().pem()), File::private(key.serialize_pem()));
    let mut files = vec![("sa.key".into(), secret.clone()), ("sa.pub".into(), File::public(key.public_key_pem()))];
    for ca in ["ca", "etcd/ca", "front-proxy-ca"] {
        files.extend([(format!("{ca}.crt"), cert.clone()), (format!("{ca}.key"), secret.clone())]);
    }
    files.into_iter().map(|(name, file)| (Path::new(paths::PKI).join(name), file)).collect()
}

/// A repository of a host whose root is this machine's, so that its processes can be seen. Only `dir` is written.
struct Store {
    repository: Repository,
    dir: TempDir,
}

impl Store {
    async fn at(location: impl FnOnce(&Path) -> String, password: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (password_file, variables) = (dir.path().join("password"), dir.path().join("variables"));
        fs::write(&password_file, password).unwrap();
        fs::write(&variables, "AWS_ACCESS_KEY_ID=test\nAWS_SECRET_ACCESS_KEY=test-secret\n").unwrap();
        let config = config::Backup {
            repository: location(dir.path()),
            password: Some(Password::File(password_file)),
            environment_file: Some(variables),
            ..Default::default()
        };
        let host = Host::open(Path::new("/")).unwrap();
        Self { repository: Repository::open(&host, Some(&config)).await.unwrap().unwrap(), dir }
    }

    async fn missing() -> Self {
        Self::at(|dir| dir.join("repo").display().to_string(), "right").await
    }

    async fn new() -> Self {
        let store = Self::missing().await;
        assert!(store.repository.init().await.unwrap());
        store
    }

    fn files_in(&self, folder: &str) -> Vec<PathBuf> {
        let all = walkdir::WalkDir::new(self.dir.path().join("repo").join(folder)).into_iter().flatten();
        all.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
    }

    fn restic(&self, arguments: &[&str]) -> Command {
        let mut restic = process::command("restic").unwrap();
        restic.envs(self.repository.environment()).args(["--no-cache", "--quiet"]).args(arguments);
        restic
    }

    async fn backups(&self, cluster: &str) -> Vec<Entry> {
        catalog::of_cluster(&self.repository.list().await.unwrap().entries, cluster)
    }
}

#[track_caller]
fn assert_fault<T: Debug>(result: Result<T>, fault: Fault) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.downcast_ref(), Some(&fault), "{error:#}");
    format!("{error:#}")
}
