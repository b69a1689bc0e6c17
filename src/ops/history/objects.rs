//! `history show` and `history diff`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Request, Verb};
use crate::{
    archive::{Archive, Id, Release, State, hidden},
    backup::stream::{Goal, Moment},
    base::{Usage, events},
    node::Agent,
};

#[derive(Serialize)]
pub struct Comparison {
    pub from: Moment,
    pub to: Moment,
    pub objects: Vec<Difference>,
}

#[derive(Serialize)]
pub struct Difference {
    #[serde(flatten)]
    pub id: Id,
    pub change: Verb,
    pub diff: String,
}

/// One object if it is named, and else a List. Without a moment, an object that is gone is shown as it last was.
pub async fn show(agent: &Agent, request: Request, at: Option<Goal>, shows_secrets: bool) -> Result<Value> {
    let archive = Archive::open(agent, &request.which).await?;
    let scope = archive.scope(&request.asked).await?;
    let named = scope.object();
    let select = |state: &State| {
        let found = state.collect(|id, _| named.as_ref().map_or(scope.has(id), |named| named == id).then_some(()))?;
        anyhow::Ok(BTreeSet::from_iter(found.into_keys()))
    };
    let mut state = archive.state(&archive.place(at.unwrap_or(Goal::Latest)).await?).await?;
    let mut ids = select(&state)?;
    if let Some(id) = named.as_ref().filter(|_| ids.is_empty()) {
        let earlier = if at.is_none() { archive.before_deletion(id, None).await? } else { None };
        let Some(earlier) = earlier else {
            bail!(
                "{} is not in {}. `agent history {id}` lists its changes in all namespaces",
                id.arguments(),
                state.place
            )
        };
        events::note(format!("{id} was deleted; this is its last version"));
        (state, ids) = (earlier, [id.clone()].into());
    }
    events::note(format!("reading {}", state.place));
    let mut objects = Vec::from_iter(decode(&archive, &state, ids).await?.into_values());
    objects.iter_mut().filter(|_| !shows_secrets).for_each(|object| hidden::hide(object, None));
    Ok(match named.and_then(|_| objects.pop()) {
        Some(object) => object,
        None => json!({"apiVersion": "v1", "kind": "List", "items": objects, "metadata": {"resourceVersion": ""}}),
    })
}

pub async fn diff(agent: &Agent, request: Request, moments: [Goal; 2], shows_secrets: bool) -> Result<Comparison> {
    let archive = Archive::open(agent, &request.which).await?;
    let mut scope = archive.scope(&request.asked).await?;
    scope.namespace = scope.object().and_then(|id| id.home()).map(|home| home.name).or(scope.namespace);
    let (from, to) = (archive.place(moments[0]).await?, archive.place(moments[1]).await?);
    if from.moment.revision > to.moment.revision {
        bail!(Usage(format!("--from gives {}, which is after --to, {}; swap them", from.moment, to.moment)));
    }
    events::note(format!("comparing {from} with {to}"));
    let states = [archive.state(&from).await?, archive.state(&to).await?];
    let revisions = |state: &State| state.collect(|id, stored| scope.covers(id).then_some(stored.mod_revision));
    let (before, after) = (revisions(&states[0])?, revisions(&states[1])?);
    if let Some(id) = scope.object().filter(|_| before.is_empty() && after.is_empty()) {
        bail!("{} is in neither. `agent history {id}` lists its changes in all namespaces", id.arguments());
    }
    let differing =
        |own: &BTreeMap<Id, i64>| own.keys().filter(|id| before.get(id) != after.get(id)).cloned().collect();
    let mut old = decode(&archive, &states[0], differing(&before)).await?;
    let mut new = decode(&archive, &states[1], differing(&after)).await?;

    let mut objects = Vec::new();
    for id in BTreeSet::from_iter(old.keys().chain(new.keys()).cloned()) {
        let mut sides = [old.remove(&id), new.remove(&id)];
        sides.iter_mut().flatten().for_each(|object| remove_metadata(object, "resourceVersion"));
        let change = match sides {
            [None, _] => Verb::Created,
            [_, None] => Verb::Deleted,
            _ => Verb::Changed,
        };
        let label = |moment: Moment| format!("{} at revision {}", id.arguments(), moment.revision);
        let diff = hidden::diff(sides, [&label(from.moment), &label(to.moment)], shows_secrets)?;
        objects.extend((!diff.is_empty()).then_some(Difference { id, change, diff }));
    }
    Ok(Comparison { from: from.moment, to: to.moment, objects })
}

/// Without the managed fields, as kubectl prints them.
async fn decode(archive: &Archive, state: &State, ids: BTreeSet<Id>) -> Result<BTreeMap<Id, Value>> {
    if ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let decoder = archive.decoder(state, ids.clone(), Release::OfBackup).await?;
    let is_alone = ids.len() == 1;
    let read = async |id: Id| match decoder.shown(&id).await {
        Ok(mut object) => {
            remove_metadata(&mut object, "managedFields");
            Ok(Some((id, object)))
        }
        Err(error) if is_alone || decoder.serves(&id) => Err(error),
        Err(error) => {
            events::warn(format!("{} is left out: {error:#}", id.arguments()));
            Ok(None)
        }
    };
    stream::iter(ids).map(read).buffered(8).try_filter_map(async |found| Ok(found)).try_collect().await
}

fn remove_metadata(object: &mut Value, field: &str) {
    object["metadata"].as_object_mut().map(|metadata| metadata.remove(field));
}
