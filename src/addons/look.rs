//! Comparing objects with those that the cluster has.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::{
    manifests,
    objects::{MANAGER, Objects, substance},
    remove,
};
use crate::{
    cluster::kinds::{self, Kind},
    config::{
        Addon,
        addons::{self, Action, PatchType, identify},
    },
};

const AT_ONCE: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Only fields that were set with kubectl count. Helm takes objects that a server-side apply changes or rejects.
    EditsByHand,
    Fields,
}

struct Difference<'a> {
    kind: Kind,
    name: &'a str,
    wanted: &'a Value,
    description: String,
}

struct UnknownKind(String);

pub struct Look<'a> {
    pub objects: &'a Objects,
    pub addon: &'a Addon,
    pub all: &'a [Addon],
}

impl Look<'_> {
    pub async fn first_difference(&self, wanted: &[Value], depth: Depth) -> Result<Option<String>> {
        Ok(match self.differences(wanted, depth).await? {
            Ok(found) => found.into_iter().next().map(|it| it.description),
            Err(UnknownKind(kind)) => Some(format!("the cluster has no kind {kind}")),
        })
    }

    /// Applies those objects again that were edited with kubectl.
    pub async fn undo_edits(&self, wanted: &[Value]) -> Result<()> {
        let manager = manifests::manager(self.addon);
        for Difference { kind, name, wanted, .. } in
            self.differences(wanted, Depth::EditsByHand).await?.unwrap_or_default()
        {
            let namespace = manifests::namespace_of(wanted, self.addon);
            self.objects.patch(&kind, namespace, name, Patch::Apply(wanted), &manager).await?;
        }
        Ok(())
    }

    async fn differences<'v>(
        &self,
        wanted: &'v [Value],
        depth: Depth,
    ) -> Result<Result<Vec<Difference<'v>>, UnknownKind>> {
        let (mut known, mut lasting) = (BTreeMap::new(), Vec::new());
        for object in wanted.iter().filter(|object| self.is_meant_to_stay(object)) {
            let (api_version, kind_name, name) = identify(object).map_err(anyhow::Error::msg)?;
            let kind = match known.remove(&(api_version, kind_name)) {
                Some(kind) => Some(kind),
                None => kinds::find(&self.objects.client, Some(api_version), kind_name).await?,
            };
            let Some(kind) = kind else { return Ok(Err(UnknownKind(kind_name.into()))) };
            lasting.push((kind.clone(), name, object));
            known.insert((api_version, kind_name), kind);
        }
        let looks = lasting.iter().map(|(kind, name, object)| self.compare(kind, name, object, depth));
        let found: Vec<_> = stream::iter(looks).buffered(AT_ONCE).try_collect().await?;
        let differing = lasting.into_iter().zip(found).filter_map(|((kind, name, wanted), description)| {
            Some(Difference { kind, name, wanted, description: description? })
        });
        Ok(Ok(differing.collect()))
    }

    /// Jobs and pods end, and a later entry may remove what this one has made.
    fn is_meant_to_stay(&self, object: &Value) -> bool {
        let metadata = serde_json::from_value(object["metadata"].clone()).unwrap_or_default();
        let kind = object["kind"].as_str().unwrap_or_default();
        let removes_it = |other: &Addon| match &other.action {
            Action::Remove(selection) => {
                selection.kind.as_ref().is_none_or(|own| own.eq_ignore_ascii_case(kind))
                    && remove::matches(selection, &metadata)
            }
            _ => false,
        };
        let mut later = self.all.iter().skip_while(|other| other.name != self.addon.name);
        !matches!(kind, "Job" | "Pod") && !later.any(removes_it)
    }

    async fn compare(&self, kind: &Kind, name: &str, object: &Value, depth: Depth) -> Result<Option<String>> {
        let namespace = manifests::namespace_of(object, self.addon);
        let title = kind.title(namespace, name);
        let Some(found) = self.objects.get(kind, namespace, name).await? else {
            return Ok(Some(format!("{title} is missing")));
        };
        if depth == Depth::EditsByHand && !was_written_by_kubectl(&found) {
            return Ok(None);
        }
        let options = PatchParams::apply(&manifests::manager(self.addon)).dry_run();
        let api = kind.api(&self.objects.client, Some(namespace));
        let is_edited = match api.patch(name, &options, &Patch::Apply(object)).await {
            // A field that a controller or a later entry has taken over is theirs, and would change back at once.
            Err(kube::Error::Api(status)) if status.code == 409 => status.message.contains("\"kubectl"),
            Ok(_) | Err(kube::Error::Api(_)) if depth == Depth::EditsByHand => false,
            Ok(applied) => substance(json!(applied)) != substance(found),
            Err(kube::Error::Api(status)) => anyhow::bail!("cannot compare {title}: {} {}", status.code, status.reason),
            Err(error) => return Err(error.into()),
        };
        Ok(is_edited.then(|| format!("{title} was edited")))
    }

    pub async fn unpatched(&self, patch: &addons::Patch, body: &Value) -> Result<Option<String>> {
        let (client, namespace) = (&self.objects.client, self.addon.namespace());
        let Some(kind) = kinds::find(client, patch.api_version.as_deref(), &patch.kind).await? else {
            return Ok(Some(format!("the cluster has no kind {}", patch.kind)));
        };
        let title = kind.title(namespace, &patch.name);
        let Some(found) = self.objects.get(&kind, namespace, &patch.name).await? else {
            return Ok(Some(format!("{title} is missing")));
        };
        let request = match patch.r#type {
            PatchType::Strategic => Patch::Strategic(body),
            PatchType::Merge => Patch::Merge(body),
        };
        let options = PatchParams::apply(MANAGER).dry_run();
        let patched = kind.api(client, Some(namespace)).patch(&patch.name, &options, &request).await;
        let has_it = patched.is_ok_and(|patched| substance(json!(patched)) == substance(found));
        Ok((!has_it).then(|| format!("{title} lacks the patch")))
    }
}

fn was_written_by_kubectl(object: &Value) -> bool {
    let mut writers = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    writers.any(|writer| writer["manager"].as_str().is_some_and(|name| name.starts_with("kubectl")))
}
