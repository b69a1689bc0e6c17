//! Has an API server read every object that it serves.

use std::time::Duration;

use anyhow::{Error, Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{
    base::retry,
    cluster::{Api, kinds},
};

pub const PAGE_LIMIT: Duration = Duration::from_secs(120);
const AT_ONCE: usize = 4;
/// The server still decodes each object whole, and sends much less.
const ONLY_METADATA: &[(&str, &str)] =
    &[("accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json")];

#[derive(Default)]
pub struct Objects {
    pub count: usize,
    /// By their plural and group.
    pub failures: Vec<(String, Error)>,
    /// Custom resources that have failed, and have a conversion webhook.
    pub need_webhook: Vec<(String, Error)>,
}

pub async fn count(api: &Api, collection: &str) -> Result<usize> {
    Ok(api.clone().with_headers(ONLY_METADATA).list::<IgnoredAny>(collection).await?.len())
}

pub async fn read_all(api: &Api) -> Result<Objects> {
    let (customs, mut objects) = (Custom::all(api).await?, Objects::default());
    let (mut kinds, _) = kinds::discover(&api.client()).await?;
    kinds.retain(|kind| kind.removable && !customs.iter().any(|custom| custom.defines(kind)));
    let mut lists =
        stream::iter(&kinds).map(async |kind| (kind, count(api, &kind.collection()).await)).buffered(AT_ONCE);
    while let Some((kind, listed)) = lists.next().await {
        let name = format!("{}.{}", kind.resource.plural, kind.resource.group);
        match listed {
            Ok(listed) => objects.count += listed,
            Err(error) => objects.failures.push((name.trim_end_matches('.').into(), error)),
        }
    }
    let mut lists = stream::iter(&customs).map(async |custom| (custom, custom.count(api).await)).buffered(AT_ONCE);
    while let Some((custom, listed)) = lists.next().await {
        let name = format!("{}.{}", custom.plural, custom.group);
        match listed {
            Ok(listed) => objects.count += listed,
            Err(error) if custom.has_webhook => objects.need_webhook.push((name, error)),
            Err(error) => objects.failures.push((name, error)),
        }
    }
    Ok(objects)
}

/// A custom resource that the cluster serves.
pub struct Custom {
    group: String,
    plural: String,
    /// The stored one if that is served, since it needs no conversion.
    version: String,
    has_webhook: bool,
}

impl Custom {
    pub async fn all(api: &Api) -> Result<Vec<Self>> {
        let definitions = api.list_parts("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", Self::of).await?;
        Ok(definitions.into_iter().flatten().collect())
    }

    fn of(CustomResourceDefinition { spec, status, .. }: CustomResourceDefinition) -> Option<Self> {
        status?.conditions?.iter().find(|it| it.type_ == "Established" && it.status == "True")?;
        let version = spec.versions.into_iter().filter(|it| it.served).max_by_key(|it| it.storage)?.name;
        let has_webhook = spec.conversion.is_some_and(|it| it.strategy == "Webhook");
        Some(Self { group: spec.group, plural: spec.names.plural, version, has_webhook })
    }

    pub fn defines(&self, kind: &kinds::Kind) -> bool {
        self.group == kind.resource.group && self.plural == kind.resource.plural
    }

    async fn count(&self, api: &Api) -> Result<usize> {
        let root = format!("/apis/{}/{}", self.group, self.version);
        // A server that has just started publishes its custom resources one by one.
        retry(&format!("the rehearsal's API server to serve {root}"), async || {
            let served: Value = api.get(&root).await?.unwrap_or_default();
            let mut resources = served["resources"].as_array().into_iter().flatten();
            ensure!(resources.any(|it| it["name"] == *self.plural), "it does not list {}", self.plural);
            Ok(())
        })
        .await?;
        count(api, &format!("{root}/{}", self.plural)).await
    }
}
