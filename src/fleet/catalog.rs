//! Finding the repository, and this cluster's backups in it.

use anyhow::Result;

use super::Session;
use crate::{
    backup::{Choice, Entry, Fault, Repository, catalog},
    base::{Usage, events, refuse},
    config::Config,
    node::Agent,
};

pub struct Catalog {
    pub repository: Repository,
    /// One cluster's, newest first.
    pub entries: Vec<Entry>,
    /// Why `entries` may lack some.
    pub gap: Option<String>,
}

pub fn no_repository() -> Usage {
    Usage("no backup repository is named; set backup.repository in the config, or RESTIC_REPOSITORY".into())
}

pub async fn repository(agent: &Agent, config: Option<&Config>) -> Result<Repository> {
    Ok(Repository::open(&agent.host, config.and_then(Config::backup).as_ref()).await?.ok_or_else(no_repository)?)
}

impl Catalog {
    /// The cluster is the one named, the config's, or the only one in the repository.
    pub async fn open(agent: &Agent, config: Option<&Config>, cluster: Option<&str>) -> Result<Self> {
        let configured = config.map(Config::cluster_name);
        if let Some((named, configured)) = cluster.zip(configured).filter(|(named, configured)| named != configured) {
            return Err(
                Usage(format!("--cluster says `{named}` and the config `{configured}`; drop one of them")).into()
            );
        }
        let repository = repository(agent, config).await?;
        let listing = repository.list().await?;
        let (gap, all) = (listing.gap(), listing.entries);
        let entries = match (cluster.or(configured), catalog::clusters(&all).as_slice()) {
            (Some(name), _) => catalog::of_cluster(&all, name),
            (None, []) => Vec::new(),
            (None, [only]) => catalog::of_cluster(&all, only),
            (None, several) => {
                return Err(
                    Usage(format!("the repository has {}; name one with --cluster", several.join(" and "))).into()
                );
            }
        };
        Ok(Self { repository, entries, gap })
    }

    /// From an incomplete list only a named backup can be chosen: the one that is meant may be missing from it.
    pub fn choose(&self, choice: &Choice) -> Result<Vec<Entry>> {
        let chosen = catalog::choose(&self.entries, choice);
        match (&self.gap, choice) {
            (None, _) => chosen,
            (Some(gap), Choice::Id(_)) => {
                events::warn(gap);
                chosen
            }
            (Some(gap), _) => {
                let readable = chosen.ok().and_then(|entries| Some(entries.first()?.short_id().to_owned()));
                let remedy = readable.map(|id| format!(". To use the newest readable one, pass --snapshot {id}"));
                refuse!("{gap}{}", remedy.unwrap_or_default())
            }
        }
    }

    /// Best first, for a caller that any of them will do for.
    pub fn readable(&self) -> Result<Vec<Entry>> {
        if self.entries.is_empty() {
            return self.choose(&Choice::Newest);
        }
        self.gap.iter().for_each(events::warn);
        catalog::choose(&self.entries, &Choice::Newest)
    }
}

/// What is known of this cluster's backups. A failure to look is never taken for "there are none".
#[derive(Clone, Debug, PartialEq)]
pub enum BackupState {
    NotConfigured,
    NoRepository,
    Empty,
    /// With the newest one's ID.
    Backups(String),
    Unknown(String),
}

impl BackupState {
    /// For a host that waits for the first backup, and asks often: each run of restic costs half a second of CPU time.
    pub async fn read_while_waiting(session: &Session) -> BackupState {
        match Repository::open(session.host(), session.settings.backup.as_ref()).await {
            Ok(Some(repository)) if repository.is_folder_without_backups() => BackupState::Empty,
            _ => Self::read(session).await,
        }
    }

    pub async fn read(session: &Session) -> BackupState {
        let look = async {
            let Some(repository) = Repository::open(session.host(), session.settings.backup.as_ref()).await? else {
                return anyhow::Ok(BackupState::NotConfigured);
            };
            if repository.is_missing_folder() {
                return Ok(BackupState::NoRepository);
            }
            let listing = repository.list().await?;
            Ok(match catalog::of_cluster(&listing.entries, &session.settings.cluster_name).into_iter().next() {
                Some(newest) => BackupState::Backups(newest.id),
                None => listing.gap().map_or(BackupState::Empty, BackupState::Unknown),
            })
        };
        look.await.unwrap_or_else(|error| match error.downcast_ref() {
            Some(Fault::NoRepository) => BackupState::NoRepository,
            _ => BackupState::Unknown(format!("{error:#}")),
        })
    }
}
