//! Asks the restored API server for the volumes and claims that the restore has kept or protected.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Decided, volumes::RETAIN};
use crate::{
    archive::{
        Id,
        kinds::{CLAIMS, VOLUMES},
        undo::Effect,
    },
    base::retry,
    fleet::Session,
};

pub struct Expected {
    id: Id,
    uid: String,
    is_retained: bool,
}

/// One that was being deleted may be gone at once.
pub fn expected(decided: &Decided) -> Vec<Expected> {
    let retained = decided.protections.iter().map(|it| &it.finding).filter(|it| it.effect == Effect::Retained);
    let kept = decided.carried.keys().filter(|id| matches!(&*id.folder, VOLUMES | CLAIMS));
    let expect = |(id, is_retained): (&Id, bool)| {
        let object = decided.restored.object(id).filter(|it| !it.is_terminating && it.owners.is_empty())?;
        let is_leaving = id.home().and_then(|home| decided.restored.object(&home)).is_some_and(|it| it.is_terminating);
        (!is_leaving).then(|| Expected { id: id.clone(), uid: object.uid.clone(), is_retained })
    };
    retained.map(|it| (&it.id, true)).chain(kept.map(|id| (id, false))).filter_map(expect).collect()
}

pub async fn confirm(session: &Session, expected: &[Expected]) -> Result<()> {
    if expected.is_empty() {
        return Ok(());
    }
    let (api, mut wrong) = (session.api().await?, Vec::new());
    for Expected { id, uid, is_retained } in expected {
        let reading = retry("the API server to show the volumes", async || api.get::<Value>(&id.path("v1")).await);
        let object = reading.await.context("the cluster is restored, but its volumes could not be checked")?;
        let is_right = |it: Value| {
            it["metadata"]["uid"] == **uid && (!is_retained || it["spec"]["persistentVolumeReclaimPolicy"] == RETAIN)
        };
        if !object.is_some_and(is_right) {
            wrong.push(id.arguments());
        }
    }
    ensure!(
        wrong.is_empty(),
        "the cluster is restored, but these have not stayed as the plan said: {}. `agent history` shows who has changed them",
        wrong.join(", ")
    );
    Ok(())
}
