//! What the cluster has and serves today.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use anyhow::{Result, anyhow};
use http::StatusCode;
use serde_json::Value;

use super::json::{list, text};
use crate::{
    archive::{Encoding, Head, Id, Living},
    base::{Refusal, Usage, wait_for},
    cluster::{Api, answered, escape, kinds},
    etcd::Store,
    fleet::Session,
    host::Host,
};

/// A webhook may take 30 s to time out.
const REQUEST: Duration = Duration::from_secs(40);
/// While etcd compacts a large database, it and the API servers may miss a probe.
const BUSY: Duration = Duration::from_secs(15);
pub const CRD_VERSION: &str = "apiextensions.k8s.io/v1";

pub struct Live {
    pub api: Api,
    pub store: Store,
    pub host: Host,
    pub encoding: Encoding,
    /// By API version and kind.
    kinds: RefCell<HashMap<(String, String), Option<kinds::Kind>>>,
}

impl Live {
    pub async fn connect(session: &Session) -> Result<Self> {
        let find = async || {
            let cluster = session.cluster().await?;
            Ok((session.api_of(cluster.serving()).await?, cluster))
        };
        let (api, cluster) = wait_for("an API server", BUSY, find).await.map_err(|error| {
            Refusal::new(format!(
                "no API server is ready ({error:#}); see `agent status`. `agent history show` needs none"
            ))
        })?;
        Ok(Self {
            api: api.with_limit(REQUEST),
            store: session.etcd()?.store(&cluster),
            host: session.host().clone(),
            encoding: Encoding::of_host(session.host())?,
            kinds: RefCell::default(),
        })
    }

    pub async fn check_selector(&self, selector: Option<&str>) -> Result<()> {
        let Some(selector) = selector else { return Ok(()) };
        match self.api.text(&format!("/api/v1/namespaces?limit=1&labelSelector={}", escape(selector))).await {
            Err(error) if answered(&error, StatusCode::BAD_REQUEST) => {
                Err(anyhow!(Usage(format!("--selector `{selector}` is not valid ({})", error.root_cause()))))
            }
            other => other.map(drop),
        }
    }

    pub async fn get(&self, id: &Id, api_version: &str) -> Result<Option<Value>> {
        self.api.get(&id.path(api_version)).await
    }

    pub async fn living(&self, id: &Id) -> Result<Option<Living>> {
        let Some(object) = self.in_any_version(id).await? else { return Ok(None) };
        let (head, created) = (Head::of(&object), text(&object["metadata"]["creationTimestamp"]).parse()?);
        Ok((!head.is_terminating()).then_some(Living { uid: head.uid, created }))
    }

    pub async fn in_any_version(&self, id: &Id) -> Result<Option<Value>> {
        let versions = match id.group().filter(|group| !group.is_empty()) {
            Some(group) => {
                self.api.get::<Value>(&format!("/apis/{group}")).await?.unwrap_or_default()["versions"].take()
            }
            None => serde_json::json!([{"groupVersion": "v1"}]),
        };
        for version in list(&versions) {
            if let Some(object) = self.get(id, text(&version["groupVersion"])).await? {
                return Ok(Some(object));
            }
        }
        Ok(None)
    }

    async fn kind(&self, api_version: &str, kind: &str) -> Result<Option<kinds::Kind>> {
        let key = (api_version.to_owned(), kind.to_owned());
        if let Some(known) = self.kinds.borrow().get(&key) {
            return Ok(known.clone());
        }
        let found = kinds::find(&self.api.client(), Some(api_version), kind).await?;
        self.kinds.borrow_mut().insert(key, found.clone());
        Ok(found)
    }

    /// The version in which such an object can be written, or why there is none.
    pub async fn served_version(&self, id: &Id, stored: &str) -> Result<Result<String, String>> {
        let Some(definition) = id.definition() else {
            let root = if stored.contains('/') { "apis" } else { "api" };
            let served: Value = self.api.get(&format!("/{root}/{stored}")).await?.unwrap_or_default();
            let is_served = list(&served["resources"]).any(|resource| resource["name"] == id.plural());
            return Ok(is_served
                .then(|| stored.into())
                .ok_or(format!("the cluster no longer serves {} in {stored}", id.plural())));
        };
        let crd = self.get(&definition, CRD_VERSION).await?.filter(|crd| !Head::of(crd).is_terminating());
        let Some(Value::Object(mut crd)) = crd else {
            return Ok(Err(format!(
                "its kind is no longer served; install its CRD, or run `agent undelete crd/{}`",
                definition.name
            )));
        };
        let spec = crd.remove("spec").unwrap_or_default();
        let served = list(&spec["versions"]).filter(|version| version["served"] == true);
        let served =
            Vec::from_iter(served.map(|version| format!("{}/{}", text(&spec["group"]), text(&version["name"]))));
        // Without a webhook, versions differ only in their name.
        let other = served.first().filter(|_| spec["conversion"]["strategy"] != "Webhook");
        let usable = served.iter().find(|version| *version == stored).or(other).cloned();
        Ok(usable
            .ok_or(format!("its CRD no longer serves {stored}; `agent history show {}` prints it", id.arguments())))
    }

    /// The UID of the object that a reference of an object in `namespace` names, unless it is gone or going.
    pub async fn owner(&self, reference: &Value, namespace: &str) -> Result<Option<String>> {
        let Some(kind) = self.kind(text(&reference["apiVersion"]), text(&reference["kind"])).await? else {
            return Ok(None);
        };
        let found = kind.api(&self.api.client(), Some(namespace)).get_metadata_opt(text(&reference["name"])).await?;
        Ok(found.map(|it| it.metadata).filter(|it| it.deletion_timestamp.is_none()).and_then(|it| it.uid))
    }
}
