//! An etcd of one member on free loopback ports, for the drill, a rehearsal, replaying a log and decoding objects.
//!
//! It serves a whole cluster's data, and every user of the host can reach loopback. So both ports ask for a
//! certificate that is made for this one run.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use etcd_client::{Client, ConnectOptions};
use tokio::process::Child;

use super::data::{Dirs, member_dir};
use crate::{
    base::simulated,
    host::{File, Host, process},
    pki,
};

/// etcd reads every key before it serves.
const START_LIMIT: Duration = Duration::from_secs(300);
const REQUEST_LIMIT: Duration = Duration::from_secs(60);
/// A snapshot from a cluster with any quota must fit.
const QUOTA: i64 = 64 << 30;

pub struct Throwaway {
    program: PathBuf,
    dir: PathBuf,
    ports: [u16; 2],
    /// Keep the ports from others until etcd starts.
    reservations: Vec<TcpListener>,
    /// Its own CA, and also in the folder as `tls.crt` and `tls.key`.
    pub identity: pki::Identity,
    child: Option<Child>,
}

impl Throwaway {
    pub const NAME: &str = "drill";

    /// `dir` is private, and takes the data, the certificate and the log.
    pub fn prepare(program: PathBuf, dir: &Path) -> Result<Self> {
        let reserve = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot find a free loopback port");
        let (client, peer) = (reserve()?, reserve()?);
        let ports = [client.local_addr()?.port(), peer.local_addr()?.port()];

        let own = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
        let (cert, key) = (own.cert.pem(), own.signing_key.serialize_pem());
        let identity = pki::Identity { ca: cert.clone().into(), cert: cert.clone().into(), key: key.clone().into() };
        let folder = Host::open(dir)?;
        folder.write("/tls.crt", &File::private(cert))?;
        folder.write("/tls.key", &File::private(key))?;
        Ok(Self {
            program,
            dir: folder.root().to_owned(),
            ports,
            reservations: vec![client, peer],
            identity,
            child: None,
        })
    }

    /// For a network namespace of its own, where every port is free.
    pub fn with_client_port(mut self, port: u16) -> Self {
        self.ports = [port, self.ports[usize::from(self.ports[1] != port)]];
        self
    }

    pub fn credentials(&self) -> super::Etcd {
        super::Etcd::new(&self.identity)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.join("data")
    }

    pub fn client_url(&self) -> String {
        format!("https://{}:{}", Ipv4Addr::LOCALHOST, self.ports[0])
    }

    pub fn peer_url(&self) -> String {
        format!("https://{}:{}", Ipv4Addr::LOCALHOST, self.ports[1])
    }

    /// Returns once etcd serves. Dropping `self` kills it.
    pub async fn start(&mut self, flags: &[&str]) -> Result<Client> {
        let (client_url, peer_url, log) = (self.client_url(), self.peer_url(), self.dir.join("etcd.log"));
        let mut etcd = process::command(&self.program)?;
        // Ctrl-C at the terminal is not for it.
        etcd.process_group(0).current_dir(&self.dir).stdout(Stdio::null()).stderr(fs::File::create(&log)?);
        etcd.args(["--name", Self::NAME, "--log-level=warn", "--unsafe-no-fsync", "--data-dir"]).arg(self.data_dir());
        etcd.args(["--heartbeat-interval=10", "--election-timeout=100", &format!("--quota-backend-bytes={QUOTA}")]);
        etcd.args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url]);
        etcd.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url]);
        etcd.arg(format!("--initial-cluster={}={peer_url}", Self::NAME));
        for side in ["--", "--peer-"] {
            let flags = ["cert-file=tls.crt", "key-file=tls.key", "trusted-ca-file=tls.crt", "client-cert-auth"];
            etcd.args(flags.map(|flag| format!("{side}{flag}")));
        }
        etcd.args(flags);
        let options = ConnectOptions::new().with_tls(self.credentials().tls()).with_timeout(REQUEST_LIMIT);
        self.reservations.clear();
        process::trace(&etcd);
        let child = self.child.insert(etcd.spawn().context("cannot start etcd")?);

        let start = Instant::now();
        loop {
            let attempt = async {
                let mut client = Client::connect([&client_url], Some(options.clone())).await?;
                client.get("health", None).await?;
                anyhow::Ok(client)
            };
            let error = match tokio::time::timeout(REQUEST_LIMIT, attempt).await {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(error)) => error,
                Err(elapsed) => elapsed.into(),
            };
            if child.try_wait()?.is_some() || start.elapsed() > START_LIMIT {
                bail!("etcd does not start from the snapshot ({error}):\n{}", process::tail(&fs::read(&log)?, 10));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Waits for the end, after which nothing writes to the folder.
    pub async fn stop(&mut self) -> Result<()> {
        if let Some(mut child) = self.child.take() {
            child.kill().await.context("cannot stop the throwaway etcd")?;
        }
        Ok(())
    }
}

/// Writes a snapshot of a stopped member's data. Its database lags behind its log, so a copy of both is started.
pub async fn replay(program: PathBuf, host: &Host, dirs: Dirs<'_>, scratch: &Path, snapshot: &Path) -> Result<()> {
    simulated!(replay(&host.locate(dirs.data)?, snapshot));
    let mut etcd = Throwaway::prepare(program, scratch)?;
    for (name, original) in [("snap", member_dir(dirs.data).join("snap")), ("wal", dirs.log())] {
        let copy = member_dir(&etcd.data_dir()).join(name);
        fs::create_dir_all(&copy)?;
        for file in host.list(&original)? {
            let source = host.locate(&file)?;
            if source.is_file() {
                fs::copy(source, copy.join(file.strip_prefix(&original)?))
                    .with_context(|| format!("cannot copy {}", file.display()))?;
            }
        }
    }
    etcd.start(&["--force-new-cluster"]).await?;
    etcd.credentials().save_snapshot(&etcd.client_url(), snapshot).await?;
    etcd.stop().await
}
