//! Finding the objects that are stored with an unused encryption key, by a scan of etcd, and writing them again.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use serde_json::Value;

use super::manifests;
use crate::{
    archive::Id,
    base::{Meter, Unit, events, first_line},
    cluster::Api,
    driver::{Recovery, Step},
    fleet::{Session, rotation::Progress},
    kubeadm::static_pod::API_SERVER,
    pki::{self, Lineage},
};

/// Enough to keep etcd's commits full, and few beside the cluster's own writes.
const AT_ONCE: usize = 32;

/// Their keys in etcd, below its prefix.
pub async fn outdated(session: &Session) -> Result<Vec<String>> {
    let Some(outdated) = Lineage::among(&pki::read(session.host())?)?.outdated()? else { return Ok(Vec::new()) };
    // A scan under a guessed prefix could find nothing, and a key that is in use would then be dropped.
    let prefix = manifests::pod(session, API_SERVER)?.etcd_prefix();
    let folders =
        outdated.folders.as_ref().map(|all| Vec::from_iter(all.iter().map(|folder| format!("{prefix}/{folder}"))));
    let (store, mut found) = (session.store().await?, Vec::new());
    for folder in folders.unwrap_or(vec![prefix.clone()]) {
        let visit = |key: &str, value: &[u8]| {
            let key = key.get(prefix.len() + 1..).unwrap_or(key);
            let resource = Id::parse(key).map(|id| format!("{}.{}", id.plural(), id.group().unwrap_or_default()));
            // What is no object can only be outdated by its key.
            if (resource.is_some() || value.starts_with(b"k8s:enc:"))
                && outdated.includes(resource.unwrap_or_default().trim_end_matches('.'), value)
            {
                found.push(key.to_owned());
            }
        };
        store.scan(&folder, visit).await?;
    }
    Ok(found)
}

pub fn name(key: &str) -> String {
    Id::parse(key).map_or_else(|| format!("etcd's key {key}"), |id| id.arguments())
}

/// Returns those that are still outdated afterwards.
pub async fn rewrite(session: &Session) -> Result<Vec<String>> {
    let (api, ids) = (session.api().await?, outdated(session).await?);
    let ids = Vec::from_iter(ids.iter().filter_map(|key| Id::parse(key)));
    let mut versions = BTreeMap::new();
    for id in &ids {
        if !versions.contains_key(&id.folder) {
            versions.insert(&id.folder, api_version(&api, id).await.ok());
        }
    }
    if !ids.is_empty() {
        events::note(format!("writing {} objects again", ids.len()));
    }
    let paths = ids.iter().filter_map(|id| Some(id.path(versions.get(&id.folder)?.as_ref()?)));
    let mut meter = Meter::new("encrypting with the new key", Unit::Items("objects"));
    let results = stream::iter(paths).map(|path| api.store_again(path)).buffer_unordered(AT_ONCE);
    let results = results.zip(stream::iter(1..)).map(|(result, done)| {
        meter.set(done, ids.len() as u64);
        result
    });
    // The scan names all that are left.
    if let Some(error) = results.fold(None, async |first, result| first.or(result.err())).await {
        events::warn(format!("not every object could be written again: {}", first_line(&error)));
    }
    let left = outdated(session).await?;
    if left.is_empty() {
        let revision = session.held_cluster().await?.revision();
        Progress::update(session, |progress| progress.rewritten_at = Some(revision)).await?;
    }
    Ok(left)
}

/// The best version that serves this kind.
async fn api_version(api: &Api, id: &Id) -> Result<String> {
    let group = id.group().context("its group is unknown")?;
    if group.is_empty() {
        return Ok("v1".into());
    }
    let served: Value = api.get(&format!("/apis/{group}")).await?.unwrap_or_default();
    for version in served["versions"].as_array().into_iter().flatten().filter_map(|it| it["groupVersion"].as_str()) {
        let kinds: Value = api.get(&format!("/apis/{version}")).await?.unwrap_or_default();
        if kinds["resources"].as_array().into_iter().flatten().any(|kind| kind["name"] == id.plural()) {
            return Ok(version.into());
        }
    }
    anyhow::bail!("it is not served")
}

pub fn rewrite_step() -> Step {
    let description = "write again each object that is stored with another encryption key";
    Step::new("rewrite-objects", description, Recovery::Keep, async |work| rewrite(&work.session).await.map(drop))
}
