//! A real etcd cluster on loopback, and a writer of its stream.

use std::{net::TcpListener, process::Stdio};

use etcd_client::{Certificate, ConnectOptions, Identity, TlsOptions};
use tokio::process::Child;

use super::*;
use crate::{
    backup::stream::{Access, Reader, Storage, Writer as StreamWriter},
    base::wait_for,
    etcd::streams::Stream,
};

pub struct Cluster {
    pub id: u64,
    /// `None` for a member that was killed.
    pub members: Vec<Option<Child>>,
    urls: Vec<String>,
    identity: pki::Identity,
    pub dir: TempDir,
}

impl Cluster {
    pub async fn start(size: usize) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let (cert, key) = (own.cert.pem(), own.signing_key.serialize_pem());
        fs::write(dir.path().join("tls.crt"), &cert).unwrap();
        fs::write(dir.path().join("tls.key"), &key).unwrap();
        let listeners = Vec::from_iter((0..size * 2).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()));
        let addresses = Vec::from_iter(listeners.into_iter().map(|listener| listener.local_addr().unwrap()));
        let urls = Vec::from_iter(addresses[..size].iter().map(|address| format!("https://{address}")));
        let peers = Vec::from_iter(addresses[size..].iter().map(|address| format!("http://{address}")));
        let all = Vec::from_iter(peers.iter().enumerate().map(|(index, url)| format!("m{index}={url}"))).join(",");
        let start = |index: usize| {
            let mut etcd = process::command("etcd").unwrap();
            etcd.current_dir(&dir)
                .stderr(Stdio::null())
                .args([format!("--name=m{index}"), format!("--initial-cluster={all}")]);
            etcd.args(["--listen-client-urls", &urls[index], "--advertise-client-urls", &urls[index]]);
            etcd.args(["--listen-peer-urls", &peers[index], "--initial-advertise-peer-urls", &peers[index]]);
            etcd.args(["--cert-file=tls.crt", "--key-file=tls.key", "--unsafe-no-fsync", "--max-txn-ops=5000"]);
            Some(etcd.arg("--quota-backend-bytes=8000000000").spawn().unwrap())
        };
        let identity = pki::Identity { ca: cert.clone().into(), cert: cert.into(), key: key.into() };
        let mut cluster = Self { id: 0, members: (0..size).map(start).collect(), urls, identity, dir };
        cluster.id = cluster.await_leader().await;
        cluster
    }

    pub async fn client(&self, member: usize) -> Client {
        let pki::Identity { ca, cert, key } = &self.identity;
        let own = Identity::from_pem(cert, secrecy::ExposeSecret::expose_secret(key));
        let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(ca)).identity(own);
        Client::connect([&self.urls[member]], Some(ConnectOptions::new().with_tls(tls))).await.unwrap()
    }

    /// Through the last member. Returns the cluster's ID.
    pub async fn await_leader(&self) -> u64 {
        let read = async || Ok(self.client(self.urls.len() - 1).await.get("any", None).await?);
        wait_for("a leader", LIMIT, read).await.unwrap().header().unwrap().cluster_id()
    }

    pub async fn snapshot(&self, name: &str) -> PathBuf {
        let path = self.dir.path().join(name);
        crate::etcd::Etcd::new(&self.identity).save_snapshot(self.urls.last().unwrap(), &path).await.unwrap();
        path
    }

    /// By the first member's own count.
    pub async fn snapshots_sent(&self) -> u32 {
        let client =
            reqwest::Client::builder().no_proxy().danger_accept_invalid_certs(true).http1_only().build().unwrap();
        let metrics = client.get(format!("{}/metrics", self.urls[0])).send().await.unwrap().text().await.unwrap();
        let count = metrics.lines().find(|line| line.starts_with("grpc_server_started_total{grpc_method=\"Snapshot\""));
        count.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub fn store(&self, member: usize) -> crate::etcd::Store {
        crate::etcd::Etcd::new(&self.identity).store_at(self.urls[member].clone())
    }

    pub fn writer(&self, store: &Store, stream: &Stream) -> StreamWriter<Ends> {
        let (etcd, urls) = (crate::etcd::Etcd::new(&self.identity), self.urls.clone());
        let ends =
            Ends { etcd, urls, repository: store.repository.clone(), host: Host::open(self.dir.path()).unwrap() };
        StreamWriter::new(ends, stream.clone(), self.id, Timestamp::now())
    }
}

pub struct Ends {
    etcd: crate::etcd::Etcd,
    urls: Vec<String>,
    repository: Repository,
    host: Host,
}

impl Access for Ends {
    fn members(&self) -> (crate::etcd::Etcd, Vec<String>) {
        (self.etcd.clone(), self.urls.clone())
    }

    fn revision(&self) -> i64 {
        0
    }

    fn host(&self) -> Host {
        self.host.clone()
    }

    async fn storage(&self, is_batched: bool) -> Result<Storage> {
        Storage::open(&self.repository, "lab", is_batched).await
    }

    fn check_room(&self) -> Result<()> {
        Ok(())
    }
}

/// Streams while `work` runs, and is then dropped as if it were killed.
pub async fn streaming<T>(writer: &StreamWriter<Ends>, work: impl Future<Output = T>) -> T {
    // A real stream begins with the write of its own record. Here the first write may come after the watch has begun.
    let run = async {
        loop {
            let broken = writer.run().await;
            if broken.downcast_ref() != Some(&crate::etcd::watch::Broken::Diverged)
                || writer.stored_revision.get().is_some()
            {
                return broken;
            }
        }
    };
    tokio::select! {
        broken = Box::pin(run) => panic!("{broken:#}"),
        result = Box::pin(work) => result,
    }
}

pub async fn await_stored(writer: &StreamWriter<Ends>, revision: i64) {
    let is_stored = async || {
        anyhow::ensure!(writer.stored_revision.get() >= Some(revision), "{:?}", writer.trouble.borrow());
        Ok(())
    };
    wait_for("the stream", LIMIT, is_stored).await.unwrap()
}

pub async fn reader<'a>(storage: &'a Storage, stream: &Stream) -> Reader<'a> {
    Reader { storage, stream: stream.clone(), index: storage.index(&stream.id).await.unwrap() }
}
