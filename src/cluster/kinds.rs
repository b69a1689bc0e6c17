//! The kinds that a cluster serves, by its discovery.

use std::collections::HashSet;

use anyhow::{Context, Result};
use futures::future::join_all;
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::APIResourceList};
use kube::{
    Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};

use crate::base::{Hopeless, events, simulated};

#[derive(Clone)]
pub struct Kind {
    pub resource: ApiResource,
    pub namespaced: bool,
    /// Whether it can be listed and deleted.
    pub removable: bool,
    /// Of the version in which the server stores it.
    pub storage_hash: Option<String>,
}

impl Kind {
    pub fn secret() -> Self {
        Self {
            resource: ApiResource::erase::<core::Secret>(&()),
            namespaced: true,
            removable: true,
            storage_hash: None,
        }
    }

    pub fn pod() -> Self {
        Self { resource: ApiResource::erase::<core::Pod>(&()), namespaced: true, removable: true, storage_hash: None }
    }

    pub fn namespace() -> Self {
        Self {
            resource: ApiResource::erase::<core::Namespace>(&()),
            namespaced: false,
            removable: true,
            storage_hash: None,
        }
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.resource.group == group && self.resource.kind == kind
    }

    /// The path that lists it in all namespaces.
    pub fn collection(&self) -> String {
        let root = if self.resource.group.is_empty() { "api" } else { "apis" };
        format!("/{root}/{}/{}", self.resource.api_version, self.resource.plural)
    }

    /// Without a namespace, a namespaced kind is listed in all of them.
    pub fn api(&self, client: &Client, namespace: Option<&str>) -> kube::Api<DynamicObject> {
        match namespace.filter(|_| self.namespaced) {
            Some(namespace) => kube::Api::namespaced_with(client.clone(), namespace, &self.resource),
            None => kube::Api::all_with(client.clone(), &self.resource),
        }
    }

    /// How messages name an object.
    pub fn title(&self, namespace: &str, name: &str) -> String {
        let kind = &self.resource.kind;
        if self.namespaced { format!("{kind} {namespace}/{name}") } else { format!("{kind} {name}") }
    }
}

async fn in_version(client: &Client, api_version: &str) -> kube::Result<Vec<Kind>> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let list = match group {
        "" => client.list_core_api_resources(version).await,
        _ => client.list_api_group_resources(api_version).await,
    };
    let list = match list {
        Err(kube::Error::Api(status)) if status.code == 404 => APIResourceList::default(),
        other => other?,
    };
    let kinds = list.resources.into_iter().filter(|resource| !resource.name.contains('/')).map(|resource| Kind {
        resource: ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(group, version, &resource.kind),
            &resource.name,
        ),
        namespaced: resource.namespaced,
        storage_hash: resource.storage_version_hash.clone(),
        removable: ["list", "delete"].iter().all(|needed| resource.verbs.iter().any(|verb| verb == needed)),
    });
    Ok(kinds.collect())
}

/// Each kind in each of its versions, the best first; and the API versions that are down.
pub async fn in_every_version(client: &Client) -> Result<(Vec<Kind>, Vec<String>)> {
    simulated!(nothing_found());
    let groups = client.list_api_groups().await?.groups.into_iter();
    let versions = groups.flat_map(|group| group.versions).map(|version| version.group_version);
    let versions: Vec<_> = ["v1".to_owned()].into_iter().chain(versions).collect();
    let answers = join_all(versions.iter().map(|version| in_version(client, version))).await;
    let (mut kinds, mut down) = (Vec::new(), Vec::new());
    for (version, answer) in versions.into_iter().zip(answers) {
        match answer {
            // An aggregated API runs in pods, so it may be down for want of the very network that is to be installed.
            Err(kube::Error::Api(status)) if status.code == 503 && version != "v1" => down.push(version),
            answer => kinds.extend(answer.with_context(|| format!("cannot list the kinds of {version}"))?),
        }
    }
    Ok((kinds, down))
}

/// The same with each kind once, in its best version and with the core group first.
pub async fn discover(client: &Client) -> Result<(Vec<Kind>, Vec<String>)> {
    let ((mut kinds, down), mut seen) = (in_every_version(client).await?, HashSet::new());
    kinds.retain(|kind| seen.insert((kind.resource.group.clone(), kind.resource.plural.clone())));
    Ok((kinds, down))
}

pub async fn all(client: &Client) -> Result<Vec<Kind>> {
    let (kinds, down) = discover(client).await?;
    for version in down {
        events::warn(format!("{version} does not answer, so its objects are skipped"));
    }
    Ok(kinds)
}

pub async fn find(client: &Client, api_version: Option<&str>, name: &str) -> Result<Option<Kind>> {
    let mut kinds = match api_version {
        Some(api_version) => in_version(client, api_version).await?,
        None => discover(client).await?.0,
    };
    kinds.retain(|kind| kind.resource.kind.eq_ignore_ascii_case(name));
    if kinds.len() > 1 && !kinds[0].resource.group.is_empty() {
        let versions: Vec<_> = kinds.iter().map(|kind| kind.resource.api_version.as_str()).collect();
        return Err(Hopeless(format!("{name} is in {}; choose one with apiVersion", versions.join(" and "))).into());
    }
    Ok(kinds.into_iter().next())
}
