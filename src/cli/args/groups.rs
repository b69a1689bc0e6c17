//! The commands under `config`, `certs` and `etcd`.

use std::path::PathBuf;

use clap::Subcommand;

use crate::cli::fetch_config::FetchConfig;

#[derive(Subcommand)]
pub enum Config {
    /// Check every layer and every listed node
    #[command(after_help = "Example: agent config check --config agent.yaml")]
    Check,
    /// Print the JSON Schema, for editors
    #[command(after_help = "Example: agent config schema > agent.schema.json")]
    Schema,
    /// Convert a KubeZero config and print it; the keys that are left out are named on stderr
    #[command(after_help = "Example: agent config import /etc/kubernetes/kubeadm-values.yaml > agent.yaml")]
    Import { file: PathBuf },
    /// Get the config and its files back from a backup; this needs only the repository and its password
    #[command(
        after_help = "Example: agent config fetch --repository s3:s3.example.com/backups --password-file password"
    )]
    Fetch(FetchConfig),
}

#[derive(Subcommand)]
pub enum Certs {
    /// List this host's certificates; exits 1 if one is due for renewal, expired or invalid
    #[command(after_help = "Example: agent certs check")]
    Check,
    /// Renew those that are due or no longer fit the config
    #[command(after_help = "Example: agent certs renew --all")]
    Renew {
        /// Also those that are not due
        #[arg(long)]
        all: bool,
    },
    /// Extend the CAs' validity, and keep their keys
    #[command(after_help = "Example: agent certs extend-ca")]
    ExtendCa,
    /// Approve kubelets' valid requests for serving certificates
    #[command(after_help = "Example: agent certs approve --watch")]
    Approve {
        /// Keep running
        #[arg(long)]
        watch: bool,
    },
}

#[derive(Subcommand)]
pub enum Etcd {
    /// List the members
    #[command(after_help = "Example: agent etcd members")]
    Members,
    /// Remove a member, if the cluster that results has quorum
    #[command(after_help = "Example: agent etcd remove cp2")]
    Remove {
        /// Its name, or its ID in hex
        name: String,
    },
    /// Defragment each member in turn, and clear a NOSPACE alarm
    #[command(after_help = "Example: agent etcd defrag")]
    Defrag,
    /// Turn the survivor of a lost quorum into a cluster of one
    #[command(after_help = "Example: agent etcd recover --yes")]
    Recover {
        /// Continue although the repository has newer data than this host
        #[arg(long)]
        lose_data: bool,
    },
}
