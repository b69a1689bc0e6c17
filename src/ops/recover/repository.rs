//! Whether the survivor's data is the newest there is. A host that was off or cut off lacks writes that the repository has.

use anyhow::Result;

use crate::{
    backup::{
        Repository, SNAPSHOT_FILE,
        timeline::{Cause, Origin, Timeline, Timelines},
    },
    base::{Refusal, clock, events, refuse_unless},
    etcd::{data::Dirs, snapshot, throwaway, tools::Job},
    fleet::{Catalog, Session},
};

pub struct Compared {
    /// The timeline that the recovery begins, without its ID.
    pub timeline: Timeline,
    pub highest_revision: i64,
    /// What the operator must know before answering.
    pub warning: Option<String>,
}

pub async fn compare(session: &Session, dirs: Dirs<'_>, lose_data: bool) -> Result<Compared> {
    let (own, mut revision) = session.timeline_of_data(dirs)?;
    let origin = |parent: &str, revision| {
        let (host, parent) = (session.settings.node.name.clone(), Some(parent.into()));
        Origin { cause: Cause::Recover, host, time: clock::now(), parent, revision }
    };
    let (catalog, mut warning) = match Box::pin(read(session)).await {
        Ok(catalog) => (catalog, None),
        Err(error) => (None, Some(unknown(&error))),
    };
    let timelines = catalog.as_ref().map(|it| it.timelines.clone()).unwrap_or_default();
    if what_is_newer(&timelines, &own.id, revision).is_some() {
        revision = revision_with_log(session, dirs).await?;
    }
    if let Some(problem) = what_is_newer(&timelines, &own.id, revision) {
        refuse_unless!(lose_data, newer_elsewhere(&problem));
        warning = Some(format!("{problem}; that is given up"));
    }
    let mut new = timelines.successor(origin(&own.id, revision));
    new.follow(&own, revision);
    Ok(Compared { timeline: new, highest_revision: catalog.map_or(0, |it| it.highest_revision()), warning })
}

fn unknown(error: &anyhow::Error) -> String {
    format!(
        "cannot tell whether the repository has newer data than this host. If it has, `agent status` reports a fork once \
         it answers, and nothing there is lost: {error:#}"
    )
}

/// `None` if the config names no repository.
async fn read(session: &Session) -> Result<Option<Catalog>> {
    let Some(repository) = Repository::open(session.host(), session.settings.backup.as_ref()).await? else {
        return Ok(None);
    };
    let mut catalog = Catalog::of_cluster(repository, &session.settings.cluster_name).await?;
    catalog.gap.iter().for_each(events::warn);
    catalog.list_streams().await?;
    Ok(Some(catalog))
}

/// After a crash the database lacks the last writes, which only the write-ahead log has.
async fn revision_with_log(session: &Session, dirs: Dirs<'_>) -> Result<i64> {
    let (staging, program) = (session.host().stage()?, Job::Replay.find(session.etcd_version()?).await?);
    let (scratch, file) = (tempfile::tempdir_in(staging.path())?, staging.path().join(SNAPSHOT_FILE));
    throwaway::replay(program, session.host(), dirs, scratch.path(), &file).await?;
    snapshot::revision(file)
}

/// What the repository has that data of the timeline `own` at that revision lacks.
fn what_is_newer(timelines: &Timelines, own: &str, revision: i64) -> Option<String> {
    let stored = timelines.get(own);
    // Data with no backup yet is of a new timeline, or of one whose backups have expired. Its revision tells which.
    let is_rival = |id: &str, last: i64| id != own && (stored.is_some() || last > revision);
    if let Some(rival) = timelines.current().find(|it| is_rival(it.id(), it.last.revision)) {
        return Some(format!("this host's data is of timeline {own}, and the repository has continued with {rival}"));
    }
    let own = stored.map_or_else(|| Timeline::new(own), |extent| extent.timeline.clone());
    let unreadable = timelines.streams_without_base(&own, revision).map(|(_, last)| *last);
    let last = stored.map(|extent| extent.last).into_iter().chain(unreadable).max_by_key(|last| last.revision)?;
    (last.revision > revision).then(|| {
        format!("the repository has newer data than this host: up to {last}, where this host has revision {revision}")
    })
}

fn newer_elsewhere(problem: &str) -> Refusal {
    Refusal::new(format!(
        "{problem}. Run `agent restore --replace` to take the repository's data, or `agent etcd recover` on a survivor \
         that ran until the end. To go on with this host's data all the same, pass --lose-data"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::catalog::tests::{after, entry};

    #[test]
    fn a_survivor_that_is_behind_the_repository_or_of_another_timeline_is_told_so() {
        let (old, restored) = (|| entry("", 1, "old", 200), || after("old", 200, entry("", 2, "new", 9000)));
        for (entries, own, revision, expected) in [
            (vec![], "old", 100, None),
            (vec![old()], "old", 200, None),
            (vec![old()], "old", 199, Some("has newer data")),
            (vec![old(), restored()], "old", 500, Some("continued with timeline new")),
            (vec![restored()], "old", 500, Some("continued with timeline new")),
            (vec![old(), restored()], "new", 9001, None),
            (vec![old()], "new", 9001, None),
        ] {
            let found = what_is_newer(&Timelines::of(&entries, &Default::default()), own, revision);
            assert_eq!(found.is_some(), expected.is_some(), "{own} at {revision}: {found:?}");
            assert!(found.unwrap_or_default().contains(expected.unwrap_or_default()));
        }
    }
}
