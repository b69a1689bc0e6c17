//! Removal by name or by labels, in one kind or in all.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{ListParams, ObjectMeta};
use serde_json::json;

use super::{
    Outcome, digest,
    objects::{MANAGER, Objects, place},
};
use crate::{
    base::{events, within},
    cluster::kinds::{self, Kind},
    config::{Addon, addons::Remove},
};

pub async fn remove(
    objects: &Objects,
    addon: &Addon,
    selection: &Remove,
    last_digest: Option<&str>,
) -> Result<Outcome> {
    let Remove { api_version, kind, name, labels } = selection;
    let digest = digest(&json!([api_version, kind, name, labels, addon.namespace.as_deref()]));
    let mut doomed = select(objects, addon, selection).await?;
    if last_digest == Some(&digest) {
        // The old objects went last time. These are what a later entry has put in their place.
        doomed.retain(|(_, object)| !is_an_add_on(object) && object.owner_references.is_none());
    }
    for (kind, object) in &doomed {
        objects.delete(kind, object).await?;
        let (namespace, name) = place(object);
        events::note(format!("removed {}", kind.title(namespace, name)));
    }
    // A pod on a host that is down never goes.
    for (kind, object) in doomed.iter().filter(|(kind, _)| !kind.is("", "Pod")) {
        objects.wait_until_gone(kind, object).await?;
    }
    Ok(Outcome { digest, changed: doomed.iter().any(|(_, object)| object.deletion_timestamp.is_none()) })
}

fn is_an_add_on(object: &ObjectMeta) -> bool {
    let mut managers = object.managed_fields.iter().flatten().filter_map(|fields| fields.manager.as_deref());
    managers.any(|manager| manager.starts_with(MANAGER))
        || object.annotations.as_ref().is_some_and(|notes| notes.contains_key("meta.helm.sh/release-name"))
}

async fn select(objects: &Objects, addon: &Addon, selection: &Remove) -> Result<Vec<(Kind, ObjectMeta)>> {
    let mut filter = ListParams::default();
    if let Some(name) = &selection.name {
        filter = filter.fields(&format!("metadata.name={name}"));
    }
    if !selection.labels.is_empty() {
        let pairs: Vec<_> = selection.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        filter = filter.labels(&pairs.join(","));
    }
    // A bare name is too weak a reason to reach into every namespace.
    let namespace = if selection.labels.is_empty() { Some(addon.namespace()) } else { addon.namespace.as_deref() };
    let kinds = within(objects.limit, kinds_in_reach(objects, addon, selection)).await?;
    let lists = stream::iter(&kinds).map(async |kind| {
        let found = objects.list(kind, namespace, &filter).await?.into_iter();
        // Some kinds, such as ComponentStatus and aggregated ones, ignore selectors.
        anyhow::Ok(found.filter(|object| matches(selection, object)).map(|object| (kind.clone(), object)).collect())
    });
    lists.buffered(8).try_concat().await
}

pub fn matches(selection: &Remove, object: &ObjectMeta) -> bool {
    let has = |(key, value)| object.labels.as_ref().and_then(|labels| labels.get::<String>(key)) == Some(value);
    selection.name.as_ref().is_none_or(|name| name == place(object).1) && selection.labels.iter().all(has)
}

async fn kinds_in_reach(objects: &Objects, addon: &Addon, selection: &Remove) -> Result<Vec<Kind>> {
    if let Some(name) = &selection.kind {
        let kind = kinds::find(&objects.client, selection.api_version.as_deref(), name).await?;
        if kind.is_none() {
            events::warn(format!("add-on {}: the cluster serves no kind {name}, so nothing is removed", addon.name));
        }
        return Ok(kind.into_iter().collect());
    }
    let mut kinds = kinds::all(&objects.client).await?;
    // Products label the Nodes that they run on.
    kinds.retain(|kind| kind.removable && !kind.is("", "Node") && (kind.namespaced || addon.namespace.is_none()));
    // Workloads go before their pods, and a CRD or a Namespace after what it holds.
    kinds.sort_by_key(|kind| match kind.resource.kind.as_str() {
        "CustomResourceDefinition" | "Namespace" => 3,
        "Pod" => 2,
        "ReplicaSet" => 1,
        _ => 0,
    });
    Ok(kinds)
}
