//! An API server on a throwaway etcd. It listens on loopback, and admits only the certificate of that etcd.

use std::{fs, net::Ipv4Addr, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::process::Child;

use super::api::{Api, Credentials};
use crate::{
    base::{Hopeless, wait_for},
    config::Endpoint,
    etcd::throwaway::Throwaway,
    host::process,
};

const START_LIMIT: Duration = Duration::from_secs(120);

/// Dropping it kills the server.
pub struct ThrowawayApi {
    pub api: Api,
    child: Child,
}

impl ThrowawayApi {
    /// `dir` is the folder of `etcd`, and takes the log. `flags` come last, so they win.
    pub async fn start(program: &Path, port: u16, flags: &[String], etcd: &Throwaway, dir: &Path) -> Result<Self> {
        let log = dir.join("api.log");
        let mut server = process::command(program)?;
        // Ctrl-C at the terminal is not for it. Go's own resolver asks no daemon of the host to look a name up.
        server.process_group(0).env("GODEBUG", "netdns=go");
        server.current_dir(dir).stdout(Stdio::null()).stderr(fs::File::create(&log)?);
        server.args([format!("--secure-port={port}"), format!("--etcd-servers={}", etcd.client_url())]);
        let certificates =
            ["etcd-cafile", "etcd-certfile", "tls-cert-file", "client-ca-file", "service-account-key-file"];
        let keys = ["etcd-keyfile", "tls-private-key-file", "service-account-signing-key-file"];
        server.args(certificates.map(|flag| format!("--{flag}=tls.crt")));
        server.args(keys.map(|flag| format!("--{flag}=tls.key")));
        server.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--anonymous-auth=false",
            "--authorization-mode=AlwaysAllow",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--endpoint-reconciler-type=none",
            "--etcd-compaction-interval=0",
            "--etcd-count-metric-poll-period=0",
            "--watch-cache=false",
            "--enable-priority-and-fairness=false",
            "--profiling=false",
        ]);
        process::trace(server.args(flags));
        let mut child = server.spawn().with_context(|| format!("cannot start {}", program.display()))?;
        let api =
            Api::new(&Endpoint::new(Ipv4Addr::LOCALHOST, port), &Credentials::Certificate(&etcd.identity)).await?;
        wait_for("the throwaway API server", START_LIMIT, async || {
            ensure!(
                child.try_wait()?.is_none(),
                Hopeless(format!("it has ended:\n{}", process::tail(&fs::read(&log)?, 5)))
            );
            api.text("/livez/autoregister-completion").await
        })
        .await?;
        Ok(Self { api, child })
    }

    pub async fn stop(&mut self) -> Result<()> {
        self.child.kill().await.context("cannot stop the throwaway API server")
    }
}
