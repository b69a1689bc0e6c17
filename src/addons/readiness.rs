//! Waiting for an object to be ready, or for a URL to answer.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{facts::Facts, objects::Objects};
use crate::{
    base::{Hopeless, wait_for},
    cluster,
    cluster::kinds::Kind,
    config::{Addon, addons::Wait},
};

pub async fn wait(objects: &Objects, addon: &Addon, wait: &Wait, facts: &Facts<'_>) -> Result<()> {
    match wait {
        Wait::Object { api_version, kind, name, condition } => {
            let kind = objects.kind(api_version.as_deref(), kind, name).await?;
            wait_for_object(objects, &kind, addon.namespace(), name, condition.as_deref()).await
        }
        Wait::Url(template) => {
            let url: http::Uri = facts.fill(template)?.as_str().unwrap_or_default().parse()?;
            let (scheme, authority) = url.scheme().zip(url.authority()).context("the URL has no host")?;
            let (origin, path) = (format!("{scheme}://{authority}"), url.path_and_query().map_or("/", |p| p.as_str()));
            wait_for(&format!("{origin}{}", url.path()), objects.limit, async || {
                cluster::probe(&origin, path).await.map(drop)
            })
            .await
        }
    }
}

pub async fn wait_for_object(
    objects: &Objects,
    kind: &Kind,
    namespace: &str,
    name: &str,
    condition: Option<&str>,
) -> Result<()> {
    let api = kind.api(&objects.client, Some(namespace));
    wait_for(&kind.title(namespace, name), objects.limit, async || {
        check(&json!(api.get_opt(name).await?.context("it does not exist")?), condition)
    })
    .await
}

/// The error is what is still lacking.
fn check(object: &Value, condition: Option<&str>) -> Result<()> {
    let count = |pointer: &str| object.pointer(pointer).and_then(Value::as_i64).unwrap_or(0);
    ensure!(!is_stale(object, &object["status"]), "its controller has not seen the latest change");
    if let Some(condition) = condition {
        return holds(object, condition);
    }
    let (wanted, updated, available) = match object["kind"].as_str().unwrap_or_default() {
        "Deployment" | "StatefulSet" => ("/spec/replicas", "/status/updatedReplicas", "/status/availableReplicas"),
        "DaemonSet" => ("/status/desiredNumberScheduled", "/status/updatedNumberScheduled", "/status/numberAvailable"),
        "Job" if holds(object, "Failed").is_ok() => bail!(Hopeless("it has failed".into())),
        "Job" => return holds(object, "Complete"),
        "CustomResourceDefinition" => return holds(object, "Established"),
        "APIService" => return holds(object, "Available"),
        _ if object["spec"].is_null() && object["status"].is_null() => return Ok(()),
        _ => return holds(object, "Ready"),
    };
    ensure!(count("/status/observedGeneration") > 0, "its controller has not seen it");
    let (wanted, updated, available) = (count(wanted), count(updated), count(available));
    // With these strategies old pods stay by design.
    let strategy = &object["spec"]["updateStrategy"];
    if strategy["type"] != "OnDelete" {
        let due = wanted - strategy["rollingUpdate"]["partition"].as_i64().unwrap_or(0);
        ensure!(updated >= due, "{updated} of {due} pods are up to date");
    }
    ensure!(count("/status/replicas") <= wanted, "old pods are still running");
    ensure!(available >= wanted, "{available} of {wanted} pods are available");
    Ok(())
}

fn is_stale(object: &Value, report: &Value) -> bool {
    report["observedGeneration"].as_i64().is_some_and(|seen| Some(seen) < object["metadata"]["generation"].as_i64())
}

fn holds(object: &Value, name: &str) -> Result<()> {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    let found = conditions.find(|found| found["type"].as_str().is_some_and(|kind| kind.eq_ignore_ascii_case(name)));
    let found = found.with_context(|| format!("it has no condition {name}"))?;
    ensure!(!is_stale(object, found), "{name} is from before the latest change");
    ensure!(found["status"] == "True", "it is not {name}: {}", found["message"].as_str().unwrap_or("no reason given"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::yaml;

    #[test]
    fn ready_means_the_latest_change_is_rolled_out() {
        let seen = "observedGeneration: 2";
        let all = format!("{seen}, updatedReplicas: 2, availableReplicas: 2");
        for (kind, spec, status, lack) in [
            ("Deployment", "replicas: 2", format!("{all}, replicas: 2"), ""),
            ("Deployment", "replicas: 2", format!("{all}, replicas: 3"), "old pods"),
            ("Deployment", "replicas: 2", all.replace(seen, "observedGeneration: 1"), "not seen the latest"),
            ("Deployment", "replicas: 2", format!("{seen}, updatedReplicas: 2, availableReplicas: 1"), "1 of 2"),
            ("StatefulSet", "replicas: 2", format!("{seen}, availableReplicas: 2"), "0 of 2 pods are up to date"),
            (
                "StatefulSet",
                "replicas: 2, updateStrategy: {type: OnDelete}",
                format!("{seen}, availableReplicas: 2"),
                "",
            ),
            ("DaemonSet", "", "desiredNumberScheduled: 0".into(), "not seen it"),
            ("DaemonSet", "", format!("{seen}, desiredNumberScheduled: 1, updatedNumberScheduled: 1"), "0 of 1"),
            ("Job", "", "conditions: [{type: Complete, status: 'True'}]".into(), ""),
            ("Job", "", "conditions: [{type: Failed, status: 'True'}]".into(), "has failed"),
            ("Widget", "", String::new(), "no condition Ready"),
            ("Widget", "", "conditions: [{type: Ready, status: 'False', message: no key}]".into(), "no key"),
            ("Widget", "", "conditions: [{type: Ready, status: 'True', observedGeneration: 1}]".into(), "from before"),
        ] {
            let text = format!("{{kind: {kind}, metadata: {{generation: 2}}, spec: {{{spec}}}, status: {{{status}}}}}");
            let seen = check(&yaml::parse(text.as_bytes()).unwrap(), None).err().map(|error| error.to_string());
            assert!(
                seen.as_ref().map_or(lack.is_empty(), |seen| !lack.is_empty() && seen.contains(lack)),
                "{text}: {seen:?}"
            );
        }
    }
}
