//! The arguments of `destroy`, and of what it runs on a host.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use crate::{driver::Report, node::Agent, ops::destroy};

#[derive(Args)]
pub struct Destroy {
    /// Continue although the repository has no current backup of the cluster
    #[arg(long)]
    lose_data: bool,
}

#[derive(Subcommand)]
pub enum Dismantle {
    DisableUnits,
    Uninstall {
        #[arg(long)]
        data_dir: PathBuf,
        #[arg(long)]
        cri_socket: PathBuf,
        secrets: Vec<PathBuf>,
    },
}

impl Destroy {
    pub async fn run(self, agent: &Agent) -> Result<Report> {
        destroy::run(agent, self.lose_data).await
    }
}

impl Dismantle {
    pub async fn run(self, agent: &Agent) -> Result<Report> {
        match self {
            Self::DisableUnits => destroy::disable_units(&agent.host).await?,
            Self::Uninstall { data_dir, cri_socket, secrets } => {
                destroy::uninstall(agent, &data_dir, &cri_socket, &secrets).await?
            }
        }
        Ok(Report::idle("destroy", ""))
    }
}
