//! The commands that run on the operator's machine, `apply` and `bundle`: their arguments and their output.

use std::{io::IsTerminal, num::NonZero, path::PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::{
    keys::{self, AfterLeak, Word},
    show::{self, Shown},
};
use crate::{
    base::Usage,
    driver::Report,
    node::Agent,
    ops::{self, receive},
    supply::Arch,
};

#[derive(Args)]
pub struct SshConfig {
    /// In place of ~/.ssh/config
    #[arg(long, value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    ssh: SshConfig,
    /// Take programs, images and charts from this file of `agent bundle`, and download nothing
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Write an admin's kubeconfig
    #[arg(long, value_name = "FILE")]
    kubeconfig_out: Option<PathBuf>,
    /// Send FILE to the hosts that lack PATH: backup.passwordFile, backup.environmentFile or a registry's loginFile
    #[arg(long, value_name = "PATH=FILE", value_parser = parse_secret)]
    secret: Vec<(String, PathBuf)>,
    /// Drain and remove the Nodes that are not in the config
    #[arg(long)]
    prune: bool,
    /// Afterwards run `agent rotate` with these words, as in all, finish or ca,encryption
    #[arg(long, value_name = "WHAT", value_delimiter = ',', hide_possible_values = true)]
    rotate: Vec<Word>,
    #[command(flatten)]
    leak: AfterLeak,
    /// With --rotate or --leaked: do not wait for what still depends on a key, and list what breaks
    #[arg(long)]
    now: bool,
    /// How many workers are drained and upgraded at a time [default: a tenth, and at least 1]
    #[arg(long, value_name = "COUNT")]
    workers_at_once: Option<NonZero<usize>>,
}

#[derive(Args)]
pub struct Bundle {
    /// [default: CLUSTER-VERSION.tar]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The hosts' processors; may be repeated
    #[arg(long, value_delimiter = ',', default_values_t = [Arch::OWN])]
    arch: Vec<Arch>,
    /// Read FILE in place of PATH, a registry's loginFile
    #[arg(long, value_name = "PATH=FILE", value_parser = parse_secret)]
    secret: Vec<(String, PathBuf)>,
}

/// What `apply` runs on a host.
#[derive(Subcommand)]
pub enum Remote {
    Receive,
    Settle,
    Silence,
    Inspect,
    TryRepository,
    UpgradeRuntime,
    CheckWorkloads { names: Vec<String> },
    Drain { name: String },
    DeleteNode { name: String },
}

pub fn parse_secret(text: &str) -> Result<(String, PathBuf), String> {
    let parts = text.split_once('=').filter(|(path, _)| path.starts_with('/'));
    let expected = "expected PATH=FILE, as in /etc/kubernetes/backup-password=./password";
    parts.map(|(path, file)| (path.into(), file.into())).ok_or(expected.into())
}

impl Apply {
    pub async fn run(self, agent: &Agent) -> Result<Report> {
        keys::request(&self.rotate, None, self.now)?;
        let mut rotation = match self.leak.request(agent, &self.rotate, None, self.now)? {
            Some(leak) => keys::arguments_of(&leak),
            None => self.rotate.iter().map(|word| word.text()).collect(),
        };
        ensure!(!self.now || !rotation.is_empty(), Usage("--now is for --rotate and --leaked".into()));
        rotation.extend(self.now.then(|| "--now".into()));
        let request = ops::apply::Request {
            rotation,
            ssh_config: self.ssh.ssh_config,
            bundle: self.bundle,
            kubeconfig: self.kubeconfig_out,
            secrets: self.secret,
            prunes: self.prune,
            workers_at_once: self.workers_at_once.map(Into::into),
            can_ask: std::io::stdin().is_terminal() && !agent.options.prints_json,
        };
        ops::apply::run(agent, request).await
    }
}

impl Bundle {
    pub async fn run(self, agent: &Agent) -> Result<Report> {
        ops::bundle::run(agent, ops::bundle::Request { out: self.out, architectures: self.arch, secrets: self.secret })
            .await
    }
}

impl Remote {
    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        let answer = |json: Value| Shown::new(&json, json.to_string());
        let report = match self {
            Self::Inspect => return answer(json!(receive::inspect(agent).await?)),
            Self::TryRepository => return answer(json!(receive::try_repository(agent).await?)),
            Self::Receive => receive::parcel(agent).await,
            Self::Settle => receive::settle(agent).await,
            Self::Silence => receive::silence(agent).await,
            Self::UpgradeRuntime => ops::runtime::upgrade(agent).await,
            Self::CheckWorkloads { names } => receive::check_workloads(agent, &names).await,
            Self::Drain { name } => receive::retire(agent, &name, true).await,
            Self::DeleteNode { name } => receive::retire(agent, &name, false).await,
        };
        show::report(&report?)
    }
}
