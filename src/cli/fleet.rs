//! The arguments of `bundle`, and `--secret`, which it shares with other commands.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::{config::Version, driver::Report, node::Agent, ops, supply::Arch};

#[derive(Args)]
pub struct Bundle {
    /// [default: CLUSTER-VERSION.tar]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Add all that a cluster with this version of Kubernetes needs on its way to the config's
    #[arg(long, value_name = "VERSION")]
    from: Option<Version>,
    /// The hosts' processors; may be repeated
    #[arg(long, value_delimiter = ',', default_values_t = [Arch::OWN])]
    arch: Vec<Arch>,
    /// Read FILE in place of PATH, a registry's loginFile
    #[arg(long, value_name = "PATH=FILE", value_parser = parse_secret)]
    secret: Vec<(String, PathBuf)>,
}

pub fn parse_secret(text: &str) -> Result<(String, PathBuf), String> {
    let parts = text.split_once('=').filter(|(path, _)| path.starts_with('/'));
    let expected = "expected PATH=FILE, as in /etc/kubernetes/backup-password=./password";
    parts.map(|(path, file)| (path.into(), file.into())).ok_or(expected.into())
}

impl Bundle {
    pub async fn run(self, agent: &Agent) -> Result<Report> {
        ops::bundle::run(
            agent,
            ops::bundle::Request { out: self.out, from: self.from, architectures: self.arch, secrets: self.secret },
        )
        .await
    }
}
