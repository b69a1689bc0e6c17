//! Pulls an image into an OCI archive, which `ctr images import` takes.

mod client;
mod servers;
#[cfg(test)]
mod tests;

use std::io::{BufReader, Read};

use anyhow::{Context, Result};
use serde_json::{Value, json};
pub use servers::{Login, Server, Servers};

use self::client::{Item, Repository};
use super::{Arch, Blob, Cache, append, blob::unnamed_file};
use crate::base::task;

const LONGEST_MANIFEST: u64 = 4 << 20;

/// As the kubelet asks containerd for it: with its registry, and by its digest if it has one.
pub fn full_name(image: &str) -> String {
    let (name, digest) = image.split_once('@').map_or((image, None), |(name, digest)| (name, Some(digest)));
    let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let name = match name.split_once('/') {
        Some(("docker.io", rest)) if !rest.contains('/') => format!("docker.io/library/{rest}"),
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => name.into(),
        Some(_) => format!("docker.io/{name}"),
        None => format!("docker.io/library/{name}"),
    };
    digest.map_or(format!("{name}:{tag}"), |digest| format!("{name}@{digest}"))
}

fn parse(manifest: &Blob) -> Result<Value> {
    serde_json::from_reader(BufReader::new(manifest.reader().take(LONGEST_MANIFEST)))
        .context("its manifest is not JSON")
}

fn digest(descriptor: &Value) -> Result<&str> {
    descriptor["digest"].as_str().context("a manifest lacks a digest")
}

/// The entry that every processor of that kind can run.
fn platform(listed: &[Value], arch: Arch) -> Result<&Value> {
    let is_own = |entry: &&Value| {
        let platform = &entry["platform"];
        let is_baseline = matches!(platform["variant"].as_str(), None | Some("" | "v1" | "v8"));
        platform["os"] == "linux" && platform["architecture"] == arch.to_string() && is_baseline
    };
    listed.iter().find(is_own).with_context(|| format!("it is not built for {arch}"))
}

/// `image` is a full name.
pub async fn pull(image: &str, arch: Arch, servers: &Servers<'_>, cache: &Cache) -> Result<Blob> {
    let (name, reference) = image.split_once('@').or(image.rsplit_once(':')).context("it has no tag")?;
    let (registry, path) = name.split_once('/').context("it has no registry")?;
    let repository = Repository::open(servers, cache, registry, path)?;

    let mut blobs = vec![repository.get(Item::Manifest(reference)).await?];
    let mut manifest = parse(&blobs[0])?;
    let kind = if manifest["manifests"].is_array() { "index" } else { "manifest" };
    let root = json!({
        "mediaType": manifest["mediaType"].as_str().unwrap_or(&format!("application/vnd.oci.image.{kind}.v1+json")),
        "digest": format!("sha256:{}", blobs[0].sha256),
        "size": blobs[0].size,
        "annotations": {"io.containerd.image.name": image},
    });
    // The list of platforms stays, since its digest is the one that a pod names.
    if let Some(listed) = manifest["manifests"].as_array() {
        blobs.push(repository.get(Item::Manifest(digest(platform(listed, arch)?)?)).await?);
        manifest = parse(&blobs[1])?;
    }
    let config = repository.get(Item::Blob(digest(&manifest["config"])?)).await?;
    let built_for = parse(&config).unwrap_or_default()["architecture"].as_str().map(String::from);
    if let Some(other) = built_for.filter(|it| !it.is_empty() && *it != arch.to_string() && kind == "manifest") {
        anyhow::bail!("it is built for {other}, and not for {arch}");
    }
    blobs.push(config);
    for layer in manifest["layers"].as_array().into_iter().flatten() {
        blobs.push(repository.get(Item::Blob(digest(layer)?)).await?);
    }
    task::blocking(move || archive(&root, &blobs)).await?
}

fn archive(root: &Value, blobs: &[Blob]) -> Result<Blob> {
    let mut archive = tar::Builder::new(unnamed_file()?);
    let layout = json!({"imageLayoutVersion": "1.0.0"}).to_string();
    let index = json!({"schemaVersion": 2, "manifests": [root]}).to_string();
    for (name, text) in [("oci-layout", layout), ("index.json", index)] {
        append(&mut archive, name, text.len() as u64, text.as_bytes())?;
    }
    blobs.iter().try_for_each(|blob| blob.append_to(&mut archive, &format!("blobs/sha256/{}", blob.sha256)))?;
    Blob::of(archive.into_inner()?)
}
