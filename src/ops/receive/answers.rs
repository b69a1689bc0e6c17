//! Answers to what `apply` asks before it installs anything. The agent runs from a scratch folder then.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use crate::{
    backup::Repository,
    config::{Config, Password, Settings},
    fleet::{BackupState, Session},
    host::FileSet,
    node::{
        Agent,
        inspection::{self, Objection},
    },
    remote::questions::{Inspect, TryRepository},
};

fn settings(agent: &Agent, config: &[u8]) -> Result<Settings> {
    let config = Config::parse("the config", config)?;
    agent.settings(&config, config.kubernetes_version().context("the config has no kubernetesVersion")?)
}

pub async fn inspect(agent: &Agent) -> Result<Vec<Objection>> {
    let Inspect { config, purpose, installation } = serde_json::from_reader(std::io::stdin())?;
    inspection::inspect(&agent.host, &settings(agent, &config)?, purpose, installation.as_ref()).await
}

/// Returns why it cannot be used.
pub async fn try_repository(agent: &Agent) -> Result<Option<String>> {
    let request: TryRepository = serde_json::from_reader(std::io::stdin())?;
    let (mut settings, in_memory) = (settings(agent, &request.config)?, tempfile::tempdir_in("/run")?);
    let backup = settings.backup.as_mut().context("the config has no repository")?;
    let password = if let Some(Password::File(path)) = &mut backup.password { Some(path) } else { None };
    for (index, path) in password.into_iter().chain(&mut backup.environment_file).enumerate() {
        if let Some(content) = request.secrets.get(&*path.to_string_lossy()) {
            *path = PathBuf::from_iter([in_memory.path(), index.to_string().as_ref()]);
            std::fs::write(path, content)?;
        }
    }
    let session = Session::new(agent, settings, FileSet::new())?;
    Ok(open(&session, &request).await.err().map(|error| format!("{error:#}")))
}

async fn open(session: &Session, request: &TryRepository) -> Result<()> {
    let mut state = BackupState::read(session).await;
    // S3 says the same of a missing bucket as of many other faults.
    if request.creates && matches!(state, BackupState::NoRepository | BackupState::Unknown(_)) {
        let repository = Repository::open(session.host(), session.settings.backup.as_ref()).await?;
        let is_new = repository.context("the config has no repository")?.init().await?;
        state = if is_new { BackupState::Empty } else { BackupState::read(session).await };
    }
    match state {
        BackupState::Unknown(why) => bail!(why),
        BackupState::Backups(_) if request.is_for_new_cluster => bail!(
            "it has backups of `{}`. To bring that cluster back, use `agent restore`; a new cluster needs another \
             clusterName or repository",
            session.settings.cluster_name
        ),
        _ => Ok(()),
    }
}
