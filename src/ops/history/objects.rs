//! `history show` and `history diff`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Request, Verb};
use crate::{
    archive::{Archive, Decoder, Id, Place, Release, Scope, State, hidden},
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
    let place = archive.place(at.unwrap_or(Goal::Latest)).await?;
    let (state, ids) = match &named {
        Some(id) => (Box::pin(named_object(&archive, id, &place, at.is_none())).await?, [id.clone()].into()),
        None => {
            let state = archive.state(&place).await?;
            let ids = BTreeSet::from_iter(state.collect(|id, _| scope.has(id).then_some(()))?.into_keys());
            (state, ids)
        }
    };
    events::note(format!("reading {}", state.place));
    let decoder = match ids.is_empty() {
        true => None,
        false => Some(Box::pin(archive.decoder(&state, ids.clone(), Release::OfBackup)).await?),
    };
    let mut objects = Vec::from_iter(decode(decoder, ids).await?.into_values());
    objects.iter_mut().filter(|_| !shows_secrets).for_each(|object| hidden::hide(object, None));
    Ok(match named.and_then(|_| objects.pop()) {
        Some(object) => object,
        None => json!({"apiVersion": "v1", "kind": "List", "items": objects, "metadata": {"resourceVersion": ""}}),
    })
}

/// A state that has it.
async fn named_object(archive: &Archive, id: &Id, place: &Place, may_be_earlier: bool) -> Result<State> {
    let state = archive.part(place, [id.clone()]).await?;
    if state.has(id)? {
        return Ok(state);
    }
    let earlier = if may_be_earlier { archive.last_version(id).await? } else { None };
    let Some(earlier) = earlier else {
        bail!("{} is not in {place}. `agent history {id}` lists its changes in all namespaces", id.arguments())
    };
    events::note(format!("{id} was deleted; this is its last version"));
    archive.part(&earlier, [id.clone()]).await
}

/// One object needs no whole backup.
async fn state_for(archive: &Archive, scope: &Scope, place: &Place) -> Result<State> {
    match scope.object().filter(|id| !id.is_container()) {
        Some(id) => Box::pin(archive.part(place, [id])).await,
        None => archive.state(place).await,
    }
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
    let states = [state_for(&archive, &scope, &from).await?, state_for(&archive, &scope, &to).await?];
    let revisions = |state: &State| state.collect(|id, stored| scope.covers(id).then_some(stored.mod_revision));
    let (before, after) = (revisions(&states[0])?, revisions(&states[1])?);
    if let Some(id) = scope.object().filter(|_| before.is_empty() && after.is_empty()) {
        bail!("{} is in neither. `agent history {id}` lists its changes in all namespaces", id.arguments());
    }
    let [old, new] = [&before, &after]
        .map(|own| BTreeSet::from_iter(own.keys().filter(|id| before.get(id) != after.get(id)).cloned()));
    let batches = [(&states[0], old.clone()), (&states[1], new.clone())];
    let [of_old, of_new] = Box::pin(archive.decoders(batches, Release::OfBackup)).await?;
    let (mut old, mut new) = (decode(of_old, old).await?, decode(of_new, new).await?);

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
async fn decode(decoder: Option<Decoder>, ids: BTreeSet<Id>) -> Result<BTreeMap<Id, Value>> {
    let Some(decoder) = decoder else { return Ok(BTreeMap::new()) };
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
