//! Brings back the status in which an operator keeps its state, and the progress of a Job.
//!
//! The API server drops the status of a new object. An operator that sees the object before its status has followed
//! makes a second database, or loads an old backup again. So the server only admits such an object, in a dry run, and what
//! it would have stored goes into etcd together with the status.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    Action, Item,
    existing::MANAGER,
    fields::{progress, status_for},
    item::StatusWay,
    json::{list, text},
    live::CRD_VERSION,
    write::Writer,
};
use crate::{
    archive::{Encoding, Id},
    etcd::request::{Condition, Reply, Request, Stored},
};

/// `is_clear` says that the API server does not encrypt this kind.
fn way(crd: &Value, api_version: &str, is_clear: bool) -> StatusWay {
    let spec = &crd["spec"];
    let name = |version: &Value| format!("{}/{}", text(&spec["group"]), text(&version["name"]));
    let own = list(&spec["versions"]).find(|version| name(version) == api_version);
    let storage = list(&spec["versions"]).find(|version| version["storage"] == true).map(name);
    // Without a webhook, versions differ only in their name.
    let storage = storage.filter(|storage| storage == api_version || spec["conversion"]["strategy"] != "Webhook");
    match storage.filter(|_| is_clear) {
        _ if own.is_some_and(|version| version["subresources"]["status"].is_null()) => StatusWay::InObject,
        Some(storage) => StatusWay::ThroughEtcd { api_version: storage },
        None => StatusWay::Afterwards,
    }
}

pub async fn plan(writer: &Writer, items: &mut [Item], target: &Id) -> Result<()> {
    let mut ways = HashMap::new();
    for item in items.iter_mut().filter(|item| item.outline.has_status && item.action.writes()) {
        let Some(definition) = item.id.definition().filter(|_| item.action != Action::Rebind) else { continue };
        let key = (definition.name.clone(), item.outline.api_version.clone());
        if !ways.contains_key(&key) {
            let crd = match writer.live.get(&definition, CRD_VERSION).await? {
                Some(crd) => crd,
                None => writer.decoder.stored(&definition).await?,
            };
            let is_clear = Encoding::is_clear_on(&writer.live.host, &definition.name).unwrap_or(false);
            ways.insert(key.clone(), way(&crd, &key.1, is_clear));
        }
        item.outline.status_way = ways[&key].clone();
        match (item.outline.is_finished && item.action == Action::Create, &item.outline.status_way) {
            (false, _) => {}
            (true, StatusWay::Afterwards) => {
                let action = if item.id == *target { Action::Blocked } else { Action::Skip };
                item.set(action, "it had finished, and its operator would start it again before its status is back");
            }
            (true, _) => item.remark("it had finished, and its status says so"),
        }
    }
    Ok(())
}

impl Writer {
    /// `path` is that of a request to create it.
    pub(super) async fn create_through_etcd(
        &self,
        item: &Item,
        (path, object): (&str, &Value),
        stored: &Value,
        api_version: &str,
    ) -> Result<Value> {
        let mut admitted = self.live.api.create(&format!("{path}&dryRun=All"), object).await?;
        ensure!(!text(&admitted["metadata"]["uid"]).is_empty(), "the API server's dry run has given it no UID");
        admitted["metadata"].as_object_mut().map(|metadata| metadata.remove("resourceVersion"));
        if stored["metadata"]["generation"].is_number() {
            admitted["metadata"]["generation"] = stored["metadata"]["generation"].clone();
        }
        (admitted["apiVersion"], admitted["status"]) = (api_version.into(), stored["status"].clone());
        let (key, value) = (self.live.encoding.key(&item.id), serde_json::to_vec(&admitted)?);
        let put = Request::Put { key, stored: Stored { value, lease: 0 }, only_if: Some(Condition::Absent) };
        ensure!(self.live.store.call(put).await? == Reply::Done, "somebody else has made it meanwhile");
        Ok(admitted)
    }

    /// Returns the object with its status.
    pub(super) async fn write_status(&self, item: &Item, stored: &Value, live: Value) -> Result<Value> {
        let status = match item.outline.status_way {
            StatusWay::Afterwards => Some(status_for(stored, &live["metadata"]["generation"])),
            _ => progress(&item.id, stored).filter(|_| live["status"]["succeeded"].is_null()),
        };
        let Some(status) = status else { return Ok(live) };
        let path = format!("{}/status?fieldManager={MANAGER}", item.id.path(&item.outline.api_version));
        self.live.api.merge(&path, &json!({"status": status})).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_api_server_would_store_as_it_is_goes_through_etcd() {
        let crd = |strategy: &str| {
            let with_status =
                |name: &str| json!({"name": name, "storage": name == "v1", "subresources": {"status": {}}});
            let versions = [with_status("v1"), with_status("v2"), json!({"name": "v3"})];
            json!({"spec": {"group": "a", "conversion": {"strategy": strategy}, "versions": versions}})
        };
        let etcd = StatusWay::ThroughEtcd { api_version: "a/v1".into() };
        for (strategy, version, is_clear, expected) in [
            ("None", "a/v2", true, &etcd),
            ("Webhook", "a/v1", true, &etcd),
            ("Webhook", "a/v2", true, &StatusWay::Afterwards),
            ("None", "a/v1", false, &StatusWay::Afterwards),
            ("None", "a/v3", false, &StatusWay::InObject),
        ] {
            assert_eq!(way(&crd(strategy), version, is_clear), *expected, "{strategy} {version}");
        }
    }
}
