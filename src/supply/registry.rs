//! Pulls a public image into an OCI archive, which `ctr images import` takes.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use http::StatusCode;
use regex::Regex;
use serde_json::{Value, json};

use super::{Arch, Blob, append, blob::unnamed_file};
use crate::{config::values::Url, host::download};

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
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

struct Repository {
    client: ureq::Agent,
    url: String,
    /// A mirror is told which registry is meant.
    query: String,
    token: Option<String>,
}

impl Repository {
    fn get(&mut self, kind: &str, reference: &str) -> Result<Blob> {
        loop {
            let request =
                self.client.get(format!("{}/{kind}/{reference}{}", self.url, self.query)).header("accept", MANIFESTS);
            let request =
                self.token.iter().fold(request, |it, token| it.header("authorization", format!("Bearer {token}")));
            let answer = request.config().http_status_as_error(false).build().call()?;
            let challenge = answer.headers().get("www-authenticate").and_then(|it| it.to_str().ok());
            if let Some(challenge) =
                challenge.filter(|_| answer.status() == StatusCode::UNAUTHORIZED && self.token.is_none())
            {
                self.token = Some(self.anonymous_token(challenge)?);
                continue;
            }
            ensure!(
                answer.status().is_success(),
                "the registry answers {}; only public images can be pulled",
                answer.status()
            );
            let blob = Blob::store(answer.into_body().into_reader())?;
            let is_intact = reference.strip_prefix("sha256:").is_none_or(|expected| expected == blob.sha256);
            ensure!(is_intact, "{reference} does not match its checksum");
            return Ok(blob);
        }
    }

    fn anonymous_token(&self, challenge: &str) -> Result<String> {
        let pairs = Regex::new(r#"(\w+)="([^"]*)""#)?;
        let pairs = Vec::from_iter(pairs.captures_iter(challenge).map(|it| it.extract::<2>().1));
        let [_, realm] = pairs.iter().find(|[name, _]| *name == "realm").context("the registry asks for a login")?;
        let query = pairs.iter().filter(|[name, _]| *name != "realm").map(|[name, value]| (*name, *value));
        let answer: Value =
            serde_json::from_reader(self.client.get(*realm).query_pairs(query).call()?.into_body().into_reader())?;
        Ok(answer["token"].as_str().or(answer["access_token"].as_str()).context("the registry gives no token")?.into())
    }
}

/// `image` is a full name.
pub fn pull(image: &str, arch: Arch, mirror: Option<&Url>) -> Result<Blob> {
    let (name, reference) = image.split_once('@').or(image.rsplit_once(':')).context("it has no tag")?;
    let (host, path) = name.split_once('/').context("it has no registry")?;
    let own = format!("https://{}", if host == "docker.io" { "registry-1.docker.io" } else { host });
    let url = format!("{}/v2/{path}", mirror.map_or(&*own, |mirror| mirror.0.trim_end_matches('/')));
    let query = mirror.map(|_| format!("?ns={host}")).unwrap_or_default();
    let mut repository = Repository { client: download::client(), url, query, token: None };

    let parse = |blob: &Blob| {
        serde_json::from_reader::<_, Value>(std::io::BufReader::new(blob.reader().take(LONGEST_MANIFEST)))
    };
    let digest =
        |descriptor: &Value| descriptor["digest"].as_str().map(String::from).context("a manifest lacks a digest");
    let mut blobs = vec![repository.get("manifests", reference)?];
    let mut manifest = parse(&blobs[0])?;
    let kind = format!(
        "application/vnd.oci.image.{}.v1+json",
        if manifest["manifests"].is_array() { "index" } else { "manifest" }
    );
    let root = json!({
        "mediaType": manifest["mediaType"].as_str().unwrap_or(&kind), "digest": format!("sha256:{}", blobs[0].sha256),
        "size": blobs[0].size, "annotations": {"io.containerd.image.name": image},
    });
    // The list of platforms stays, since its digest is the one that a pod names.
    if let Some(platforms) = manifest["manifests"].as_array() {
        let is_own =
            |it: &&Value| it["platform"]["os"] == "linux" && it["platform"]["architecture"] == arch.to_string();
        blobs.push(repository.get(
            "manifests",
            &digest(platforms.iter().find(is_own).with_context(|| format!("it is not built for {arch}"))?)?,
        )?);
        manifest = parse(&blobs[1])?;
    }
    for descriptor in manifest["layers"].as_array().into_iter().flatten().chain([&manifest["config"]]) {
        blobs.push(repository.get("blobs", &digest(descriptor)?)?);
    }

    let mut archive = tar::Builder::new(unnamed_file()?);
    let index = json!({"schemaVersion": 2, "manifests": [root]});
    for (name, text) in
        [("oci-layout", json!({"imageLayoutVersion": "1.0.0"}).to_string()), ("index.json", index.to_string())]
    {
        append(&mut archive, name, text.len() as u64, text.as_bytes())?;
    }
    blobs.iter().try_for_each(|blob| blob.append_to(&mut archive, &format!("blobs/sha256/{}", blob.sha256)))?;
    Blob::of(archive.into_inner()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_is_completed_as_the_kubelet_does() {
        for (typed, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("docker.io/nginx:1", "docker.io/library/nginx:1"),
            ("flannel/flannel:v1", "docker.io/flannel/flannel:v1"),
            ("localhost:5000/a", "localhost:5000/a:latest"),
            ("quay.io/cilium/cilium:v1@sha256:00", "quay.io/cilium/cilium@sha256:00"),
        ] {
            assert_eq!(super::full_name(typed), full);
        }
    }
}
