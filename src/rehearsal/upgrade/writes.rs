//! What the new programs write to the copy, by the rehearsal's own audit log.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{BufRead, BufReader},
};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    findings::{Concern, Findings},
    root::Root,
};
use crate::{cluster::Api, kubeadm::static_pod::StaticPod};

const LOG: &str = "/rehearsal/audit.log";
const POLICY: &str = "/rehearsal/audit-policy.json";
const API_SERVER: &str = "system:apiserver";
/// Every start writes these.
const ROUTINE: [&str; 4] = ["endpoints", "endpointslices", "events", "leases"];
const NAMES_SHOWN: usize = 4;

/// In place of the cluster's own audit log and its webhook.
pub fn audit(api_server: &mut StaticPod, root: &Root) -> Result<()> {
    let rule = json!({"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]});
    let policy =
        json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [rule]});
    root.write(POLICY, policy.to_string())?;
    root.write(LOG, "")?;
    api_server.set_flag("audit-policy-file", Some(POLICY));
    api_server.set_flag("audit-log-path", Some(LOG));
    let others = ["audit-webhook-config-file", "audit-log-format", "audit-log-mode", "audit-log-maxsize"];
    others.into_iter().for_each(|flag| api_server.set_flag(flag, None));
    Ok(())
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Line {
    verb: String,
    user: User,
    object_ref: Object,
    response_status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    resource: String,
    subresource: String,
    namespace: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    code: u16,
    message: String,
}

impl Line {
    /// The one that the API server could not call for a write of its own.
    fn failed_webhook(&self) -> Option<&str> {
        let (_, rest) = self.response_status.message.split_once("failed calling webhook \"")?;
        rest.split('"').next().filter(|_| self.user.username == API_SERVER)
    }

    fn is_notable(&self) -> bool {
        let Object { resource, subresource, .. } = &self.object_ref;
        let is_routine =
            !subresource.is_empty() || ROUTINE.contains(&resource.as_str()) || resource.ends_with("reviews");
        self.response_status.code < 300 && self.user.username.starts_with("system:") && !is_routine
    }

    fn object(&self) -> String {
        format!("{}/{}", self.object_ref.namespace, self.object_ref.name).trim_matches('/').into()
    }
}

pub struct Writes {
    log: BufReader<fs::File>,
    /// The objects, by verb and resource.
    done: BTreeMap<(String, String), BTreeSet<String>>,
    /// Those that the copy still has.
    blocking: BTreeSet<String>,
}

impl Writes {
    pub fn open() -> Result<Self> {
        Ok(Self { log: BufReader::new(fs::File::open(LOG)?), done: BTreeMap::new(), blocking: BTreeSet::new() })
    }

    /// Reads what is new. A webhook that blocks the start is named, and then removed from the copy.
    pub async fn follow(&mut self, api: &Api, found: &Findings) -> Result<()> {
        while let Some(line) = self.next_line()? {
            if let Some(webhook) = line.failed_webhook() {
                let text = format!(
                    "the API server must {} {} {} as it starts, and cannot unless the webhook {webhook} answers",
                    line.verb,
                    line.object_ref.resource,
                    line.object()
                );
                self.blocking.extend(found.add_once(Concern::Webhooks, webhook, text).then(|| webhook.into()));
            } else if line.is_notable() {
                self.done
                    .entry((line.verb.clone(), line.object_ref.resource.clone()))
                    .or_default()
                    .insert(line.object());
            }
        }
        if !self.blocking.is_empty() && remove_webhooks(api, &self.blocking).await.is_ok() {
            self.blocking.clear();
        }
        Ok(())
    }

    fn next_line(&mut self) -> Result<Option<Line>> {
        let mut text = Vec::new();
        self.log.read_until(b'\n', &mut text)?;
        if !text.ends_with(b"\n") {
            self.log.seek_relative(-i64::try_from(text.len())?)?;
            return Ok(None);
        }
        Ok(Some(serde_json::from_slice(&text).unwrap_or_default()))
    }

    /// A line for each verb and resource.
    pub fn summary(&self) -> Vec<String> {
        let describe = |((verb, resource), names): (&(String, String), &BTreeSet<String>)| {
            let shown = Vec::from_iter(names.iter().take(NAMES_SHOWN).map(String::as_str)).join(", ");
            match names.len().saturating_sub(NAMES_SHOWN) {
                0 => format!("{verb} {resource}: {shown}"),
                more => format!("{verb} {resource}: {shown} and {more} more"),
            }
        };
        self.done.iter().map(describe).collect()
    }
}

async fn remove_webhooks(api: &Api, names: &BTreeSet<String>) -> Result<()> {
    for kind in ["mutating", "validating"] {
        let collection = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations");
        for mut config in api.list::<Value>(&collection).await? {
            let path = format!("{collection}/{}", config["metadata"]["name"].as_str().unwrap_or_default());
            let Some(webhooks) = config["webhooks"].as_array_mut() else { continue };
            let before = webhooks.len();
            webhooks.retain(|webhook| !names.iter().any(|name| webhook["name"] == **name));
            if webhooks.len() < before {
                api.merge(&path, &json!({"webhooks": webhooks})).await?;
            }
        }
    }
    Ok(())
}
