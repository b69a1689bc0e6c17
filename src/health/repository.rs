//! What `status` sees of the repository.

use std::{cell::Cell, convert::Infallible, future::pending, time::Duration};

use anyhow::Result;
use futures::FutureExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    facts::RepositoryState,
    restorable::{Expected, Lack, Restorable},
};
use crate::{
    backup::{Fault, NoPassword, Repository, stream::Storage},
    base::{first_line, task, within},
    etcd::Cluster,
    fleet::{Catalog, Session, probes::PROBE},
    host::process,
};

/// restic takes half a second of CPU time for the key alone.
const ANSWER: Duration = Duration::from_millis(4500);
/// For a repository that only restic can reach, so that a slow host cannot be told from a silent server.
const ANSWER_BY_RESTIC: Duration = Duration::from_secs(15);
/// Where the server answers, and only the work takes long.
const WORK: Duration = Duration::from_secs(45);

#[derive(Debug, thiserror::Error)]
#[error("the repository does not answer")]
struct Silence;

#[derive(Default)]
pub struct Seen {
    pub state: RepositoryState,
    /// `None` if it could not be judged.
    pub restorable: Option<Restorable>,
    /// `restic check` has failed.
    pub has_errors: bool,
    pub unchecked: Option<String>,
    /// It opens, and the cluster has not answered in time to be compared with it.
    pub lacks_cluster: bool,
}

impl From<RepositoryState> for Seen {
    fn from(state: RepositoryState) -> Self {
        Self { state, ..Self::default() }
    }
}

/// `opens` is false where it is not to be opened. `cluster` is one with quorum, if the caller has seen it already.
pub async fn observe(session: &Session, opens: bool, cluster: Option<&Cluster>) -> Seen {
    Box::pin(look(session, opens, cluster)).await.unwrap_or_else(|error| state_after(&error).into())
}

fn state_after(error: &anyhow::Error) -> RepositoryState {
    match error.downcast_ref() {
        _ if error.is::<Silence>() => RepositoryState::Slow,
        _ if error.is::<NoPassword>() => RepositoryState::Unchecked(format!("{error:#}")),
        Some(fault @ (Fault::NoRepository | Fault::NoBucket)) => RepositoryState::Absent(fault.to_string()),
        _ => RepositoryState::Fails(first_line(error)),
    }
}

async fn look(session: &Session, opens: bool, cluster: Option<&Cluster>) -> Result<Seen> {
    let settings = &session.settings;
    let unchecked = |why: &str| Ok(RepositoryState::Unchecked(why.into()).into());
    if !opens && settings.backup.is_some() {
        return unchecked("it is not opened from here");
    }
    await_folder(session).await?;
    let opened =
        timeout(ANSWER, Repository::open(session.host(), settings.backup.as_ref())).await.or(Err(Silence))??;
    let Some(repository) = opened.map(Repository::impatient) else { return Ok(Seen::default()) };
    if !repository.has_credentials() {
        return unchecked("its credentials are neither in backup.environmentFile nor in the environment");
    }
    if process::command("restic").is_err() {
        return unchecked("restic is not installed here");
    }
    let has_answered = Cell::new(false);
    let looking = async {
        match Box::pin(expected(session, cluster)).await {
            Ok(expected) => Box::pin(compare(session, &expected, &repository, &has_answered)).await,
            Err(error) => {
                repository.check().await?;
                let unchecked =
                    Some(format!("whether the repository can restore this cluster: {}", first_line(&error)));
                Ok(Seen { unchecked, lacks_cluster: true, ..RepositoryState::Opens.into() })
            }
        }
    };
    tokio::select! {
        seen = looking => seen,
        silence = Box::pin(patience(session, &repository, &has_answered)) => Err(silence.into()),
    }
}

/// On a mount that hangs, every call blocks its thread. So another thread makes the first.
async fn await_folder(session: &Session) -> Result<()> {
    let Some(backup) = &session.settings.backup else { return Ok(()) };
    let (host, folder) = (session.host().clone(), backup.repository.trim_start_matches("local:").to_owned());
    if folder.starts_with('/') {
        timeout(ANSWER, task::blocking(move || drop(host.list(folder)))).await.or(Err(Silence))??;
    }
    Ok(())
}

/// The first try is short, since a cluster that is down must not hold `status` up.
async fn expected(session: &Session, cluster: Option<&Cluster>) -> Result<Expected> {
    match cluster {
        Some(cluster) => Expected::read(session, cluster).await,
        None => within(PROBE, async { Expected::read(session, &session.quorate_cluster().await?).await }).await,
    }
}

/// Ends when the look has taken too long. A busy host makes restic slow, which is no fault of the repository.
async fn patience(session: &Session, repository: &Repository, has_answered: &Cell<bool>) -> Silence {
    let began = Instant::now();
    sleep(PROBE).await;
    if !has_answered.get() {
        match timeout(ANSWER - PROBE, Storage::open(repository, &session.settings.cluster_name, false)).await {
            Ok(Ok(_)) => has_answered.set(true),
            // The agent's own client may not know that backend.
            Ok(Err(_)) => sleep_until(began + ANSWER_BY_RESTIC).await,
            Err(_) => {}
        }
    }
    if has_answered.get() {
        sleep_until(began + WORK).await;
    }
    Silence
}

async fn compare(
    session: &Session,
    expected: &Expected,
    repository: &Repository,
    has_answered: &Cell<bool>,
) -> Result<Seen> {
    let (began, checking) = (Instant::now(), repository.has_every_file().boxed_local().shared());
    let judging = async {
        let mut catalog = Catalog::of_cluster(repository.clone(), &session.settings.cluster_name).await?;
        has_answered.set(true);
        let restorable = match catalog.list_streams().await {
            Ok(()) => Box::pin(Restorable::look(session, expected, &mut catalog)).await?,
            Err(error) => Restorable::lacking(Lack::Unreadable.shown_by(first_line(&error))),
        };
        anyhow::Ok((catalog, restorable))
    };
    let (catalog, mut restorable) = tokio::select! {
        judged = Box::pin(judging) => judged?,
        never = checking.clone().then(|_| pending::<Infallible>()) => match never {},
    };
    let seen = Seen::from(RepositoryState::Opens);
    if restorable.shortfall.is_some() {
        return Ok(Seen { restorable: Some(restorable), ..seen });
    }
    // In a repository that large backups of others share, `restic check` can take minutes.
    let patience = (ANSWER + began.elapsed() * 2).min(WORK.saturating_sub(began.elapsed() + ANSWER));
    let proving = async {
        let has_errors = !checking.await;
        if has_errors {
            restorable.fetch_bases(session, &catalog).await?;
        }
        anyhow::Ok(has_errors)
    };
    Ok(match within(patience, Box::pin(proving)).await {
        Ok(has_errors) => {
            Seen { has_errors: has_errors && restorable.shortfall.is_none(), restorable: Some(restorable), ..seen }
        }
        Err(error) => {
            let what = "whether the repository has every file of the last backup, which `agent backup verify` checks";
            Seen { unchecked: Some(format!("{what}: {}", first_line(&error))), ..seen }
        }
    })
}
