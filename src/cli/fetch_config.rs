//! The arguments of `config fetch`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::{objects::OfTimeline, repository::absolute};
use crate::{
    backup::Choice,
    config::{Backup, Password},
    driver::Report,
    node::Agent,
    ops::fetch_config::{self, Request},
};

#[derive(Args)]
pub struct FetchConfig {
    /// As restic takes it [default: RESTIC_REPOSITORY]
    #[arg(long, value_name = "REPOSITORY")]
    repository: Option<String>,
    /// [default: RESTIC_PASSWORD, RESTIC_PASSWORD_FILE or RESTIC_PASSWORD_COMMAND]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// NAME=value lines with the backend's credentials [default: the environment]
    #[arg(long, value_name = "FILE")]
    environment_file: Option<PathBuf>,
    /// The folder for agent.yaml and the files beside it; no file is replaced
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Exactly that backup, by its ID or the start of it [default: the newest]
    #[arg(long, value_name = "ID")]
    snapshot: Option<String>,
    #[command(flatten)]
    history: OfTimeline,
}

impl FetchConfig {
    pub async fn run(self, agent: &Agent) -> Result<Report> {
        let location = self.repository.unwrap_or_default();
        let is_relative_folder = !location.is_empty() && !location.contains(':');
        let repository = Backup {
            repository: if is_relative_folder {
                std::path::absolute(location)?.to_string_lossy().into()
            } else {
                location
            },
            password: absolute(&self.password_file)?.map(Password::File),
            environment_file: absolute(&self.environment_file)?,
            ..Backup::default()
        };
        let choice = self.snapshot.map_or(Choice::Newest, Choice::Id);
        let (cluster, timeline) = (self.history.of.cluster, self.history.timeline);
        fetch_config::run(agent, Request { repository, cluster, timeline, choice, folder: self.out }).await
    }
}
