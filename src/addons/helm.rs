//! A chart as a real Helm release, which gets a new revision only when something differs.

use std::{fs, io::BufReader, time::Duration};

use anyhow::{Context as _, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::GzDecoder;
use jiff::Timestamp;
use kube::api::{ListParams, ObjectMeta};
use serde_json::{Value, json};

use super::{
    CHANGED, Context, Outcome, digest,
    facts::Facts,
    look::{Depth, Look},
    manifests,
    objects::{Objects, place},
    tools,
};
use crate::{
    base::{events, secrets::Secrets, wait_for},
    cluster::kinds::Kind,
    config::{Addon, addons::Helm, paths},
    host::{Host, process::Run},
    pki::sha256_hex,
};

const STARTED_BY: &str = "controlplane-agent/started-by";
/// Helm's `--timeout` bounds only its hooks; this is for the rest of its work.
const MARGIN: Duration = Duration::from_secs(120);

/// One of the Secrets in which Helm keeps a release.
struct Revision(ObjectMeta);

impl Revision {
    fn label(&self, name: &str) -> &str {
        self.0.labels.as_ref().and_then(|labels| labels.get(name)).map_or("", String::as_str)
    }

    fn number(&self) -> u64 {
        self.label("version").parse().unwrap_or_default()
    }

    fn is_deployed(&self) -> bool {
        self.label("status") == "deployed"
    }

    fn is_older_than(&self, age: Duration) -> bool {
        let created = self.0.creation_timestamp.as_ref();
        created.is_none_or(|time| Timestamp::now().duration_since(time.0).as_secs_f64() > age.as_secs_f64())
    }
}

fn release<'a>(addon: &'a Addon, chart: &'a Helm) -> &'a str {
    chart.release.as_ref().unwrap_or(&addon.name)
}

/// Oldest first.
async fn history(objects: &Objects, addon: &Addon, chart: &Helm) -> Result<Vec<Revision>> {
    let filter = ListParams::default().labels(&format!("owner=helm,name={}", release(addon, chart)));
    let secrets = objects.list(&Kind::secret(), Some(addon.namespace()), &filter).await?;
    let mut revisions: Vec<_> = secrets.into_iter().map(Revision).collect();
    revisions.sort_by_key(Revision::number);
    Ok(revisions)
}

pub async fn is_deployed(objects: &Objects, addon: &Addon, chart: &Helm) -> Result<bool> {
    Ok(history(objects, addon, chart).await?.iter().any(Revision::is_deployed))
}

/// Helm hands labels down to later revisions, so the mark holds the revision that it is meant for.
fn mark(context: &Context, revision: u64) -> String {
    format!("{}-{revision}", &sha256_hex(context.settings.node.name.as_bytes())[..16])
}

/// The newest revision, once none is pending. Helm refuses to go on after a pending one, even if its process is dead.
///
/// This host's is dead for certain, as we hold the host lock. Anybody else's gets the time that ours would have.
async fn settle(context: &Context<'_>, objects: &Objects, addon: &Addon, chart: &Helm) -> Result<Option<Revision>> {
    let (name, patience) = (release(addon, chart), addon.timeout + MARGIN);
    wait_for(&format!("release {name}"), patience + MARGIN, async || {
        loop {
            let newest = history(objects, addon, chart).await?.pop();
            let Some(pending) = newest.as_ref().filter(|newest| newest.label("status").starts_with("pending")) else {
                return Ok(newest);
            };
            let (number, status) = (pending.number(), pending.label("status"));
            let abandoned = pending.label(STARTED_BY) == mark(context, number) || pending.is_older_than(patience);
            ensure!(abandoned, "revision {number} is {status}, and somebody else started it");
            objects.delete(&Kind::secret(), &pending.0).await?;
            events::note(format!("dropped revision {number} of release {name}, which was left {status}"));
        }
    })
    .await
}

/// A local chart is known by its files, wherever they lie; any other by its address and version.
fn identity(host: &Host, chart: &Helm) -> Result<Value> {
    if !chart.is_local() {
        return Ok(json!([chart.repository, chart.chart, chart.version]));
    }
    let files = host.read_tree(&chart.chart)?;
    ensure!(!files.is_empty(), "the chart {} does not exist on the host", chart.chart);
    let hashes = files.iter().map(|(path, file)| {
        json!([path.strip_prefix(&chart.chart).unwrap_or(path).to_string_lossy(), sha256_hex(&file.content)])
    });
    Ok(hashes.collect())
}

/// What a release is made from.
struct Inputs {
    /// Of values, each a YAML document.
    layers: Vec<Vec<u8>>,
    identity: Value,
}

impl Inputs {
    fn read(host: &Host, chart: &Helm, facts: &Facts<'_>) -> Result<Self> {
        let mut layers = Vec::new();
        for path in &chart.values_files.0 {
            layers.push(host.require(&path.0)?);
        }
        if let Some(values) = &chart.values {
            layers.push(serde_json::to_vec(&facts.fill(values)?)?);
        }
        let hashes = Value::from_iter(layers.iter().map(|layer| sha256_hex(layer)));
        Ok(Self { identity: json!([identity(host, chart)?, hashes]), layers })
    }

    /// With the revision in it, the digest also tells when somebody has changed the release by hand.
    fn digest_at(&self, revision: Option<&Revision>) -> String {
        digest(&json!([self.identity, revision.map(|revision| &revision.0.uid)]))
    }
}

/// The objects that Helm has made for that revision, without its hooks.
async fn objects_of(look: &Look<'_>, revision: &Revision) -> Result<Vec<Value>> {
    let secret = look.objects.get(&Kind::secret(), look.addon.namespace(), place(&revision.0).1).await?;
    let stored = secret.as_ref().and_then(|it| it["data"]["release"].as_str()).context("its release has gone")?;
    let compressed = BASE64_STANDARD.decode(BASE64_STANDARD.decode(stored)?)?;
    let release: Value = serde_json::from_reader(BufReader::new(GzDecoder::new(compressed.as_slice())))?;
    // Helm takes some documents that the agent does not, and those are not compared.
    Ok(manifests::parse(release["manifest"].as_str().unwrap_or_default().as_bytes()).unwrap_or_default())
}

pub async fn difference(
    context: &Context<'_>,
    look: &Look<'_>,
    chart: &Helm,
    facts: &Facts<'_>,
    last_digest: Option<&str>,
) -> Result<Option<String>> {
    let newest = history(look.objects, look.addon, chart).await?.pop();
    let Some(deployed) = newest.filter(Revision::is_deployed) else {
        return Ok(Some("its release is not installed".into()));
    };
    if last_digest != Some(&Inputs::read(context.host, chart, facts)?.digest_at(Some(&deployed))) {
        return Ok(Some(CHANGED.into()));
    }
    look.first_difference(&objects_of(look, &deployed).await?, Depth::EditsByHand).await
}

pub async fn install(
    context: &Context<'_>,
    objects: &Objects,
    addon: &Addon,
    chart: &Helm,
    facts: &Facts<'_>,
    last_digest: Option<&str>,
) -> Result<Outcome> {
    let inputs = Inputs::read(context.host, chart, facts)?;
    let (layers, newest) = (&inputs.layers, settle(context, objects, addon, chart).await?);
    let look = Look { objects, addon, all: &context.settings.addons };
    if difference(context, &look, chart, facts, last_digest).await?.is_none() {
        return Ok(Outcome { digest: inputs.digest_at(newest.as_ref()), changed: false });
    }
    let next = newest.map_or(1, |newest| newest.number() + 1);
    upgrade(context, addon, chart, layers, next).await.map_err(|error| {
        anyhow!("release {}/{}: {}", addon.namespace(), release(addon, chart), redact(format!("{error:#}"), layers))
    })?;
    let deployed = history(objects, addon, chart).await?.pop().context("helm has left no release")?;
    // Helm patches a custom resource only where the chart has changed.
    look.undo_edits(&objects_of(&look, &deployed).await?).await?;
    Ok(Outcome { digest: inputs.digest_at(Some(&deployed)), changed: true })
}

async fn upgrade(context: &Context<'_>, addon: &Addon, chart: &Helm, layers: &[Vec<u8>], revision: u64) -> Result<()> {
    let mut helm = tools::command(context, "helm")?;
    helm.args(["upgrade", "--install", "--create-namespace", "--reset-values"]);
    // Helm 4 applies server-side, and then stops at any field that a patch entry or a person has changed.
    let version = tools::command(context, "helm")?.args(["version", "--short"]).run(MARGIN).await?;
    helm.args((!version.starts_with(b"v3.")).then_some("--server-side=false"));
    helm.arg(format!("--namespace={}", addon.namespace()));
    helm.arg(format!("--timeout={}ms", addon.timeout.as_millis()));
    helm.arg(format!("--labels={STARTED_BY}={}", mark(context, revision)));
    let bundled = paths::bundled(&chart.download_name());
    let local = if context.host.exists(&bundled)? { Some(&bundled) } else { chart.is_local().then_some(&chart.chart) };
    helm.args(chart.repository.iter().filter(|_| local.is_none()).map(|url| format!("--repo={url}")));
    helm.args(chart.version.iter().map(|version| format!("--version={version}")));
    let staging = tempfile::tempdir_in(context.scratch).context("cannot stage the values")?;
    helm.current_dir(staging.path());
    for (number, layer) in (1..).zip(layers) {
        let name = format!("values-{number}.yaml");
        fs::write(staging.path().join(&name), layer)?;
        helm.arg(format!("--values={name}"));
    }
    helm.args(["--", release(addon, chart)]);
    helm.arg(local.map_or(Ok(chart.chart.clone().into()), |path| context.host.locate(path))?);
    helm.run(addon.timeout + MARGIN).await.map(drop)
}

/// Helm's errors quote values and whole objects, so whatever lies under a key that sounds secret is blanked.
pub fn redact(message: String, layers: &[Vec<u8>]) -> String {
    fn collect(value: &Value, secret: bool, found: &mut Vec<String>) {
        match value {
            Value::Object(map) => map.iter().for_each(|(key, value)| {
                let key = key.to_lowercase();
                let sounds_secret =
                    ["pass", "secret", "token", "key", "credential"].iter().any(|word| key.contains(word));
                collect(value, secret || sounds_secret, found);
            }),
            Value::Array(items) => items.iter().for_each(|item| collect(item, secret, found)),
            Value::String(text) if secret => {
                found.push(BASE64_STANDARD.encode(text));
                found.extend(text.lines().map(String::from));
            }
            Value::Number(number) if secret => found.push(number.to_string()),
            _ => {}
        }
    }
    let mut secrets = Vec::new();
    for values in layers.iter().flat_map(|layer| manifests::documents(layer).unwrap_or_default()) {
        collect(&values, false, &mut secrets);
    }
    let mut redactor = Secrets::default();
    secrets.iter().for_each(|secret| redactor.learn_value(secret, 4));
    redactor.scrub(&message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secret_values_are_blanked_also_in_base64() {
        let values = b"image: nginx\ndb: {password: hunter2}\nsecrets: {list: [12345678]}".to_vec();
        assert_eq!(redact("nginx hunter2 aHVudGVyMg== 12345678".into(), &[values]), "nginx (hidden) (hidden) (hidden)");
    }
}
