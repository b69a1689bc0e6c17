//! Restarting a workload, or only its pods on this host.

use anyhow::{Context, Result};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    api::{ListParams, Patch},
    core::Selector,
};
use serde_json::json;

use super::objects::{MANAGER, Objects};
use crate::{
    cluster::kinds::Kind,
    config::{Addon, addons::Restart},
};

pub async fn restart(objects: &Objects, addon: &Addon, workload: &Restart, node: &str, cause: &str) -> Result<()> {
    let (namespace, name) = (addon.namespace(), workload.name.as_str());
    let kind = objects.kind(Some("apps/v1"), &format!("{:?}", workload.kind), name).await?;
    let found = objects.get(&kind, namespace, name).await?;
    let mut found = found.with_context(|| format!("{} does not exist", kind.title(namespace, name)))?;
    if !workload.this_host {
        // The cause and not the time, so that a run that is killed and repeated rolls the pods once.
        let patch =
            json!({"spec": {"template": {"metadata": {"annotations": {"controlplane-agent/restart": &cause[..16]}}}}});
        return objects.patch(&kind, namespace, name, Patch::Merge(&patch), MANAGER).await.map(drop);
    }
    let selector: LabelSelector = serde_json::from_value(found["spec"]["selector"].take())?;
    let here =
        ListParams::default().labels_from(&Selector::try_from(selector)?).fields(&format!("spec.nodeName={node}"));
    for pod in objects.list(&Kind::pod(), Some(namespace), &here).await? {
        objects.delete(&Kind::pod(), &pod).await?;
        // Or a wait that follows could be answered by the old pod.
        objects.wait_until_gone(&Kind::pod(), &pod).await?;
    }
    Ok(())
}
