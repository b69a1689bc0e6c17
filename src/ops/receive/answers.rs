//! Answers to what `apply` asks before it installs anything. The agent runs from a scratch folder then.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use crate::{
    backup::{Choice, Repository},
    config::{Config, Password, Settings, Version},
    fleet::{BackupState, Catalog, Session},
    host::FileSet,
    node::{
        Agent,
        inspection::{self, Objection},
    },
    remote::questions::{IfMissing, Inspect, RestorePoint, TriedRepository, TryRepository, WantedBackups},
};

/// As restic passes on S3's answer.
const NO_BUCKET: &str = "bucket does not exist";

fn settings(agent: &Agent, config: &str) -> Result<Settings> {
    let config = Config::parse("the config", config.as_bytes())?;
    agent.settings(&config, config.kubernetes_version().context("the config has no kubernetesVersion")?)
}

pub async fn inspect(agent: &Agent) -> Result<Vec<Objection>> {
    let Inspect { config, purpose, installation } = serde_json::from_reader(std::io::stdin())?;
    inspection::inspect(&agent.host, &settings(agent, &config)?, purpose, Some(&installation)).await
}

pub async fn try_repository(agent: &Agent) -> Result<TriedRepository> {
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
    Ok(open(&session, &request).await.map_err(|error| format!("{error:#}")))
}

async fn open(session: &Session, request: &TryRepository) -> Result<Option<Version>> {
    let repository = Repository::open(session.host(), session.settings.backup.as_ref()).await?;
    let repository = repository.context("the config has no repository")?;
    let cluster = &session.settings.cluster_name;
    match &request.backups {
        WantedBackups::For(point) => check_point(Catalog::of_cluster(repository, cluster).await?, point).await,
        _ => check_state(session, &repository, request).await.map(|()| None),
    }
}

async fn check_state(session: &Session, repository: &Repository, request: &TryRepository) -> Result<()> {
    let cluster = &session.settings.cluster_name;
    let mut state = BackupState::read(session).await;
    if matches!(&state, BackupState::Unknown(why) if why.contains(NO_BUCKET)) {
        state = BackupState::NoRepository;
    }
    match (state, request.if_missing) {
        (BackupState::NoRepository, IfMissing::Create) => repository.init().await.map(drop),
        (BackupState::NoRepository, IfMissing::Pass) => Ok(()),
        (BackupState::NoRepository, IfMissing::Fail) => bail!("there is no repository at {repository}"),
        // Not every S3 server tells a missing bucket from other faults.
        (BackupState::Unknown(why), IfMissing::Create) => match repository.init().await? {
            true => Ok(()),
            false => bail!(why),
        },
        (BackupState::Unknown(why), _) => bail!(why),
        (BackupState::Backups(_), _) if matches!(request.backups, WantedBackups::None) => bail!(
            "it has backups of `{cluster}`. To bring that cluster back, pass --restore; a new cluster needs another \
             clusterName or repository"
        ),
        _ if request.secrets.is_empty() => Ok(()),
        _ => repository.check_writable().await.context("it can be read, and not written"),
    }
}

/// The restore itself reads the stream, and may still refuse a moment.
async fn check_point(mut catalog: Catalog, point: &RestorePoint) -> Result<Option<Version>> {
    let choice = match point {
        RestorePoint::Latest => Choice::Newest,
        RestorePoint::At(time) => Choice::Before(*time),
        RestorePoint::Snapshot(id) => Choice::Id(id.clone()),
    };
    if !matches!(choice, Choice::Id(_)) {
        catalog.list_streams().await?;
        catalog.follow_one(None)?;
    }
    Ok(catalog.choose(&choice)?.first().and_then(|entry| entry.kubernetes_version))
}
