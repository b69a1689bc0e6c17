//! After a leak, the cluster leaves its repository before any new key is made, and fetches its history last.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    backup::Repository,
    base::{Usage, clock, refuse, refuse_unless},
    driver::{Plan, Proposal, Recovery, Step, Work},
    etcd::{Cluster, records::Record},
    fleet::{
        Catalog, Session,
        rotation::{NAME, OPERATION},
    },
    node::Agent,
    steps::{MoveRequest, RepositoryMove},
};

/// A stream or a timer may begin to use a repository as soon as the config names it.
const NEW_FOR: Duration = Duration::from_hours(1);
const REMEDY: &str = "Name a new repository, with a new password and new credentials, under `backup` in the config of each \
     control-plane host. If `agent backup move --stolen` has done that since the leak, pass --keep-repository";

/// From the start of the move until the rotation begins, so that a rerun knows the repository as new. Named [`NAME`].
#[derive(Serialize, Deserialize)]
pub struct Moving {
    to: String,
}

impl Record for Moving {
    const KIND: &str = "leak-moves";
}

async fn observe(session: &Session, cluster: &Cluster, without_history: bool) -> Result<RepositoryMove> {
    let request = MoveRequest { is_stolen: true, without_history, ..MoveRequest::default() };
    match Box::pin(RepositoryMove::observe(session, cluster, &request)).await {
        Err(error) if error.is::<Usage>() => refuse!("the thief could read the new keys in the repository. {REMEDY}"),
        other => other,
    }
}

/// A host also remembers a repository that it left long before the leak.
async fn require_new(
    session: &Session,
    cluster: &Cluster,
    RepositoryMove { old, new, .. }: &RepositoryMove,
) -> Result<()> {
    let begun: Option<Moving> = session.etcd()?.store(cluster).get(NAME).await?;
    if begun.is_some_and(|it| it.to == new.plain_location()) {
        return Ok(());
    }
    let timeline = session.recorded_timeline(cluster).await?;
    let has_moved = timeline.is_some_and(|own| own.left.iter().any(|left| left.location == old.plain_location()));
    let catalog = Catalog::of_cluster(new.clone(), &session.settings.cluster_name).await;
    let is_in_use = catalog.is_ok_and(|it| it.entries.iter().any(|entry| entry.time + NEW_FOR < clock::now()));
    refuse_unless!(!has_moved && !is_in_use, "{new} is already in use, so the thief may be able to read it. {REMEDY}");
    Ok(())
}

pub async fn exists(session: &Session) -> Result<bool> {
    Ok(Repository::open(session.host(), session.settings.backup.as_ref()).await?.is_some())
}

fn in_order(steps: impl IntoIterator<Item = Step>, session: Session) -> Result<Proposal> {
    let plan = steps.into_iter().fold(Plan::new(OPERATION), |plan, step| plan.then([step]));
    Ok(Proposal::unjournalled(plan, Work::new(session)?).saying("", ""))
}

pub async fn propose_leaving(agent: &Agent, without_history: bool) -> Result<Proposal> {
    let session = Session::on_control_plane(agent, OPERATION)?;
    let cluster = session.lock_if_held(OPERATION).await?.held()?.clone();
    let moving = observe(&session, &cluster, without_history).await?;
    require_new(&session, &cluster, &moving).await?;
    let (description, record) =
        (format!("record the move to {}", moving.new), Moving { to: moving.new.plain_location() });
    let note = Step::new("note-move", description, Recovery::Harmless, async move |work| {
        work.session.store().await?.put(NAME, &record).await
    });
    in_order([note].into_iter().chain(moving.leave()), session)
}

pub async fn propose_history(agent: &Agent, without_history: bool) -> Result<Proposal> {
    let session = Session::on_control_plane(agent, OPERATION)?;
    let cluster = session.lock_if_held(OPERATION).await?.held()?.clone();
    in_order(observe(&session, &cluster, without_history).await?.take_history(), session)
}
