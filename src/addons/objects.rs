//! Requests for objects of any kind. Each is repeated while its failure may pass, and names its object when it fails.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kube::{
    Client,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, Preconditions},
    core::Status,
};
use serde_json::{Value, json};

use crate::{
    base::{Hopeless, wait_for},
    cluster::Api,
    cluster::kinds::{self, Kind},
};

pub const MANAGER: &str = "controlplane-agent";

pub struct Objects {
    pub client: Client,
    pub limit: Duration,
}

impl Objects {
    pub fn new(api: &Api, limit: Duration) -> Self {
        Self { client: api.client(), limit }
    }

    /// Waits for the kind, because an operator that was just installed may yet have to register it.
    pub async fn kind(&self, api_version: Option<&str>, kind: &str, name: &str) -> Result<Kind> {
        let place = api_version.map(|version| format!(" in {version}")).unwrap_or_default();
        wait_for(&format!("{kind} {name}"), self.limit, async || {
            let found = kinds::find(&self.client, api_version, kind).await?;
            found.with_context(|| format!("the cluster has no kind {kind}{place}"))
        })
        .await
    }

    async fn request<T>(&self, kind: &Kind, what: String, send: impl AsyncFn() -> kube::Result<T>) -> Result<T> {
        let attempt = async || match send().await {
            Ok(answer) => Ok(Ok(answer)),
            Err(kube::Error::Api(status)) => {
                let error = anyhow!(explain(&status, kind.is("", "Secret")));
                if may_pass(&status) { Err(error) } else { Ok(Err(error)) }
            }
            Err(error) => Err(error.into()),
        };
        wait_for(&format!("the API server to {what}"), self.limit, attempt).await?.context(format!("cannot {what}"))
    }

    pub async fn get(&self, kind: &Kind, namespace: &str, name: &str) -> Result<Option<Value>> {
        let api = kind.api(&self.client, Some(namespace));
        let what = format!("read {}", kind.title(namespace, name));
        Ok(self.request(kind, what, async || api.get_opt(name).await).await?.map(|object| json!(object)))
    }

    /// Only metadata, so that no Secret's content travels.
    pub async fn list(&self, kind: &Kind, namespace: Option<&str>, filter: &ListParams) -> Result<Vec<ObjectMeta>> {
        let api = kind.api(&self.client, namespace);
        let list = async || match api.list_metadata(filter).await {
            // Its CRD has gone since discovery.
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
            answer => Ok(answer?.items.into_iter().map(|item| item.metadata).collect()),
        };
        self.request(kind, format!("list {}", kind.resource.plural), list).await
    }

    /// Returns whether the object changed.
    pub async fn patch(
        &self,
        kind: &Kind,
        namespace: &str,
        name: &str,
        patch: Patch<&Value>,
        manager: &str,
    ) -> Result<bool> {
        let applies = matches!(patch, Patch::Apply(_));
        let mut options = PatchParams::apply(manager).validation_strict();
        options.force = applies;
        let api = kind.api(&self.client, Some(namespace));
        let before = self.get(kind, namespace, name).await?;
        let what = format!("{} {}", if applies { "apply" } else { "patch" }, kind.title(namespace, name));
        let after = self.request(kind, what, async || api.patch(name, &options, &patch).await).await?;
        Ok(before.map(substance) != Some(substance(json!(after))))
    }

    pub async fn ensure_namespace(&self, name: &str) -> Result<()> {
        if self.get(&Kind::namespace(), "", name).await?.is_none() {
            let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
            self.patch(&Kind::namespace(), "", name, Patch::Apply(&namespace), MANAGER).await?;
        }
        Ok(())
    }

    /// Deletes that very object, not a successor of the same name.
    pub async fn delete(&self, kind: &Kind, object: &ObjectMeta) -> Result<()> {
        let (namespace, name) = place(object);
        let api = kind.api(&self.client, Some(namespace));
        let same = Preconditions { uid: object.uid.clone(), resource_version: None };
        let options = DeleteParams::background().preconditions(same);
        let delete = async || match api.delete(name, &options).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            answer => answer.map(drop),
        };
        self.request(kind, format!("delete {}", kind.title(namespace, name)), delete).await
    }

    pub async fn wait_until_gone(&self, kind: &Kind, object: &ObjectMeta) -> Result<()> {
        let (namespace, name) = place(object);
        let api = kind.api(&self.client, Some(namespace));
        wait_for(&format!("{} to go", kind.title(namespace, name)), self.limit, async || {
            let found = api.get_metadata_opt(name).await?.map(|found| found.metadata);
            let Some(found) = found.filter(|found| found.uid == object.uid) else { return Ok(()) };
            ensure!(found.deletion_timestamp.is_some(), Hopeless("the API server did not delete it".into()));
            match found.finalizers {
                Some(finalizers) => Err(anyhow!("held by the finalizers {}", finalizers.join(", "))),
                None => Err(anyhow!("still terminating")),
            }
        })
        .await
    }
}

/// Namespace and name.
pub fn place(object: &ObjectMeta) -> (&str, &str) {
    (object.namespace.as_deref().unwrap_or_default(), object.name.as_deref().unwrap_or_default())
}

/// An object without what controllers and the server keep changing.
pub fn substance(mut object: Value) -> Value {
    object["status"].take();
    object["metadata"] = json!([object["metadata"]["labels"], object["metadata"]["annotations"]]);
    object
}

fn may_pass(status: &Status) -> bool {
    match status.code {
        // An object may yet be made by a controller; a namespace will not be.
        404 => status.details.as_ref().is_none_or(|details| details.kind != "namespaces"),
        // A webhook that is not up yet gives 500, but so does an object that does not fit its schema.
        500 => !status.message.contains("typed patch object"),
        409 | 429 | 502..=504 => true,
        _ => false,
    }
}

/// The server quotes what it rejects, so of a Secret only the fields are named.
fn explain(status: &Status, secret: bool) -> String {
    if status.code == 415 {
        return "a custom resource takes no strategic patch; set `type: merge`".into();
    }
    if !secret || matches!(status.code, 401 | 404) {
        return status.message.clone();
    }
    let causes = status.details.iter().flat_map(|details| &details.causes);
    let fields: String = causes.map(|cause| format!("; {}: {}", cause.field, cause.reason)).collect();
    format!("{} {}{fields} (the server's message is withheld, as it may quote the Secret)", status.code, status.reason)
}
