//! Objects from files, the config, a Kustomization or a Secret's sources, and their server-side apply.

use std::{collections::BTreeMap, env, os::unix::ffi::OsStringExt, path::Path, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::api::Patch;
use serde_json::{Value, json};

use super::{
    Context, Outcome, digest,
    facts::Facts,
    objects::{MANAGER, Objects},
    readiness, tools,
};
use crate::{
    config::{
        Addon,
        addons::{self, PatchType, identify},
        yaml,
    },
    host::{FileSet, Host, process::Run},
};

const CRD: &str = "CustomResourceDefinition";

/// Every document of a YAML or JSON stream. The parser's excerpt is left out, as the file may hold a Secret.
pub fn documents(text: &[u8]) -> Result<Vec<Value>> {
    let first_line = |error: anyhow::Error| anyhow!("{}", error.to_string().lines().next().unwrap_or_default());
    let documents: Vec<Value> = yaml::parse_foreign(text).map_err(first_line)?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

pub fn parse(text: &[u8]) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for (number, document) in (1..).zip(documents(text)?) {
        let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        let items = document["items"].as_array().filter(|_| is_list).cloned();
        for object in items.unwrap_or(vec![document]) {
            identify(&object).map_err(|problem| anyhow!("document {number}: {problem}"))?;
            objects.push(object);
        }
    }
    Ok(objects)
}

/// The objects in the file or the folder at that path, out of `files`.
fn objects_at(path: &Path, files: &FileSet) -> Result<Vec<Value>> {
    let is_manifest = |file: &Path| {
        file == path
            || (file.starts_with(path)
                && file.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json"))
    };
    let mut objects = Vec::new();
    for (name, file) in files.iter().filter(|(name, _)| is_manifest(name)) {
        let is_kustomization = name.file_stem().is_some_and(|stem| stem == "kustomization");
        ensure!(!is_kustomization, "{} is a Kustomization; name its folder with `kustomize`", name.display());
        objects.extend(parse(&file.content).with_context(|| format!("cannot read {}", name.display()))?);
    }
    ensure!(!objects.is_empty(), "{} holds no objects", path.display());
    Ok(objects)
}

/// Fails for a manifest among these files that could not be applied.
pub fn check(addon: &Addon, files: &FileSet) -> Result<()> {
    let addons::Action::Manifests(sources) = &addon.action else { return Ok(()) };
    let mut among = sources.paths.0.iter().filter(|path| files.keys().any(|name| name.starts_with(&path.0)));
    among.try_for_each(|path| objects_at(&path.0, files).map(drop))
}

pub fn read(host: &Host, sources: &addons::Manifests, facts: &Facts) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for path in sources.paths.0.iter().map(|path| path.0.as_path()) {
        ensure!(host.exists(path)?, "{} does not exist on the host", path.display());
        objects.extend(objects_at(path, &host.read_tree(path)?)?);
    }
    for object in &sources.objects {
        objects.push(facts.fill(object)?);
    }
    Ok(objects)
}

pub async fn kustomize(context: &Context<'_>, folder: &Path, limit: Duration) -> Result<Vec<Value>> {
    ensure!(context.host.exists(folder)?, "{} does not exist on the host", folder.display());
    let mut kubectl = tools::command(context, "kubectl")?;
    kubectl.args(["kustomize", "--enable-helm"]).arg(context.host.locate(folder)?);
    let built = async { parse(&kubectl.run(limit).await?) };
    built.await.with_context(|| format!("cannot build the Kustomization {}", folder.display()))
}

pub fn secret(host: &Host, addon: &Addon, secret: &addons::Secret) -> Result<Value> {
    let name = secret.name.as_ref().unwrap_or(&addon.name).as_str();
    let mut data = BTreeMap::new();
    for (key, path) in &secret.files {
        data.insert(
            key,
            BASE64_STANDARD.encode(host.require(&path.0).with_context(|| format!("Secret {name}, key {key}"))?),
        );
    }
    for (key, variable) in &secret.variables {
        let Some(value) = env::var_os(variable).filter(|value| !value.is_empty()) else {
            bail!("Secret {name}, key {key}: the variable {variable} is empty or not set in the agent's environment");
        };
        data.insert(key, BASE64_STANDARD.encode(value.into_vec()));
    }
    let kind = secret.r#type.as_deref().unwrap_or("Opaque");
    Ok(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": kind, "data": data}))
}

/// What others need comes first; webhooks come last, since they would block objects until their own pods run.
fn rank(object: &Value) -> u8 {
    match object["kind"].as_str().unwrap_or_default() {
        CRD => 0,
        "Namespace" => 1,
        "ServiceAccount" | "PriorityClass" | "ConfigMap" | "Secret" => 2,
        "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => 4,
        _ => 3,
    }
}

/// Returns their digest.
pub fn put_in_order(addon: &Addon, wanted: &mut [Value]) -> String {
    wanted.sort_by_key(rank);
    digest(&json!([addon.namespace(), wanted]))
}

/// Each entry has its own, or two that share an object would each drop the other's fields.
pub fn manager(addon: &Addon) -> String {
    format!("{MANAGER}/{}", addon.name)
}

pub fn namespace_of<'a>(object: &'a Value, addon: &'a Addon) -> &'a str {
    object["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty()).unwrap_or(addon.namespace())
}

pub async fn apply(objects: &Objects, addon: &Addon, mut wanted: Vec<Value>) -> Result<Outcome> {
    let digest = put_in_order(addon, &mut wanted);
    if let Some(namespace) = &addon.namespace {
        objects.ensure_namespace(namespace).await?;
    }
    let manager = manager(addon);
    let mut kinds = BTreeMap::new();
    let mut changed = false;
    for stage in wanted.chunk_by(|a, b| rank(a) == rank(b)) {
        let mut definitions = Vec::new();
        for object in stage {
            let (api_version, kind_name, name) = identify(object).map_err(anyhow::Error::msg)?;
            let key = (api_version, kind_name);
            let kind = match kinds.remove(&key) {
                Some(known) => known,
                None => objects.kind(Some(api_version), kind_name, name).await?,
            };
            let namespace = namespace_of(object, addon);
            changed |= objects.patch(&kind, namespace, name, Patch::Apply(object), &manager).await?;
            if kind_name == CRD {
                definitions.push((kind.clone(), name));
            }
            kinds.insert(key, kind);
        }
        for (kind, name) in definitions {
            readiness::wait_for_object(objects, &kind, "", name, None).await?;
        }
    }
    Ok(Outcome { digest, changed })
}

pub async fn patch(objects: &Objects, addon: &Addon, patch: &addons::Patch, facts: &Facts<'_>) -> Result<Outcome> {
    let body = facts.fill(&patch.with)?;
    let kind = objects.kind(patch.api_version.as_deref(), &patch.kind, &patch.name).await?;
    let request = match patch.r#type {
        PatchType::Strategic => Patch::Strategic(&body),
        PatchType::Merge => Patch::Merge(&body),
    };
    let changed = objects.patch(&kind, addon.namespace(), &patch.name, request, MANAGER).await?;
    Ok(Outcome { digest: digest(&json!([kind.title(addon.namespace(), &patch.name), body])), changed })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAP: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";

    #[test]
    fn files_are_read_as_people_save_them() {
        let clean = parse(MAP.as_bytes()).unwrap();
        for text in [
            format!("\u{feff}{}", MAP.replace('\n', "\r\n")),
            format!("---\n# nothing\n---\n{MAP}---\n"),
            json!({"apiVersion": "v1", "kind": "List", "items": clean}).to_string(),
        ] {
            assert_eq!(parse(text.as_bytes()).unwrap(), clean, "{text}");
        }
    }

    #[test]
    fn a_file_mode_is_octal_as_for_kubectl() {
        assert_eq!(documents(b"defaultMode: 0644").unwrap(), [json!({"defaultMode": 420})]);
    }

    #[test]
    fn a_large_bundle_is_read() {
        let fields: String = (0..100).map(|number| format!("  k{number}: v\n")).collect();
        assert_eq!(parse(format!("---\n{MAP}data:\n{fields}").repeat(1500).as_bytes()).unwrap().len(), 1500);
    }

    #[test]
    fn a_bad_file_gives_the_place_and_not_the_content() {
        let error = parse(b"kind: Secret\nstringData:\n  password: hunter2\n bad: [").unwrap_err().to_string();
        assert!(error.contains("line 4") && !error.contains("hunter2"), "{error}");
        let error = parse(format!("{MAP}---\nkind: Secret\n").as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with("document 2: "), "{error}");
    }
}
