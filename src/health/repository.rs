//! What `status` sees of the repository.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, timeout_at};

use super::{
    facts::RepositoryState,
    restorable::{Expected, Lack, Restorable},
};
use crate::{
    backup::{Fault, NoPassword, Repository},
    base::{first_line, within},
    fleet::{Catalog, Session, probes::PROBE},
    host::process,
};

/// restic takes half a second of CPU time for the key alone.
const OPENING: Duration = Duration::from_millis(4500);
/// For all that follows a repository's first answer. A fault of the stream takes some seconds to be sure of.
const LOOKING: Duration = Duration::from_secs(12);
/// A repository that has to restore this cluster gets longer to answer, since silence is a fault.
const LISTING: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Seen {
    pub state: RepositoryState,
    /// `None` if it could not be judged.
    pub restorable: Option<Restorable>,
    /// `restic check` has failed.
    pub has_errors: bool,
    pub unchecked: Option<String>,
}

impl From<RepositoryState> for Seen {
    fn from(state: RepositoryState) -> Self {
        Self { state, ..Self::default() }
    }
}

/// `opens` is false where it is not to be opened.
pub async fn observe(session: &Session, opens: bool) -> Seen {
    Box::pin(look(session, opens)).await.unwrap_or_else(|error| state_after(&error).into())
}

fn state_after(error: &anyhow::Error) -> RepositoryState {
    match error.downcast_ref() {
        _ if error.is::<tokio::time::error::Elapsed>() => RepositoryState::Slow,
        _ if error.is::<NoPassword>() => RepositoryState::Unchecked(format!("{error:#}")),
        Some(fault @ (Fault::NoRepository | Fault::NoBucket)) => RepositoryState::Absent(fault.to_string()),
        _ => RepositoryState::Fails(first_line(error)),
    }
}

async fn look(session: &Session, opens: bool) -> Result<Seen> {
    let (settings, began) = (&session.settings, Instant::now());
    let unchecked = |why: &str| Ok(RepositoryState::Unchecked(why.into()).into());
    if !opens && settings.backup.is_some() {
        return unchecked("it is not opened from here");
    }
    let opening = timeout_at(began + OPENING, Repository::open(session.host(), settings.backup.as_ref()));
    let Some(repository) = opening.await??.map(Repository::impatient) else { return Ok(Seen::default()) };
    if !repository.has_credentials() {
        return unchecked("its credentials are neither in backup.environmentFile nor in the environment");
    }
    if process::command("restic").is_err() {
        return unchecked("restic is not installed here");
    }
    let reading = async { Expected::read(session, &session.quorate_cluster().await?).await };
    match within(PROBE * 2, Box::pin(reading)).await {
        Ok(expected) => compare(session, &expected, repository).await,
        Err(error) => {
            timeout_at(Instant::now().max(began + PROBE) + OPENING - PROBE, repository.check()).await??;
            let unchecked = Some(format!("whether the repository can restore this cluster: {}", first_line(&error)));
            Ok(Seen { unchecked, ..RepositoryState::Opens.into() })
        }
    }
}

async fn compare(session: &Session, expected: &Expected, repository: Repository) -> Result<Seen> {
    let began = Instant::now();
    let judging = async {
        let listing = Catalog::of_cluster(repository.clone(), &session.settings.cluster_name);
        let mut catalog = timeout_at(began + LISTING, listing).await??;
        let looking = async {
            match catalog.list_streams().await {
                Ok(()) => Restorable::look(session, expected, &mut catalog).await,
                Err(error) => Ok(Restorable::lacking(Lack::Unreadable.shown_by(first_line(&error)))),
            }
        };
        let restorable = timeout_at(began + LOOKING, Box::pin(looking)).await??;
        anyhow::Ok((catalog, restorable))
    };
    let checking = async { Ok(timeout_at(began + LISTING, repository.has_every_file()).await.ok()) };
    let ((catalog, mut restorable), has_every_file) = tokio::try_join!(Box::pin(judging), checking)?;
    let mut is_proven = has_every_file == Some(true) || restorable.shortfall.is_some();
    if has_every_file == Some(false) && !is_proven {
        is_proven = matches!(
            timeout_at(began + LOOKING, Box::pin(restorable.fetch_bases(session, &catalog))).await,
            Ok(Ok(()))
        );
    }
    Ok(Seen {
        state: RepositoryState::Opens,
        has_errors: has_every_file == Some(false) && restorable.shortfall.is_none(),
        restorable: is_proven.then_some(restorable),
        unchecked: (!is_proven).then(|| {
            "whether the repository has every file of the last backup: that takes too long here, so run `agent backup verify`".into()
        }),
    })
}
