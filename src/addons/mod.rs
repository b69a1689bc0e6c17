//! The config's add-ons: one general mechanism, with no code for a particular product.

pub mod core_dns;
mod differences;
mod facts;
mod helm;
mod look;
mod manifests;
mod objects;
mod readiness;
mod record;
mod remove;
mod restart;
#[cfg(all(test, feature = "real-programs"))]
pub mod tests;
mod tools;

use std::{path::Path, time::Duration};

use anyhow::{Context as _, Result};
use serde_json::{Value, json};

pub use self::{
    differences::difference,
    facts::Facts,
    helm::redact,
    manifests::{check as check_manifests, documents},
};
use self::{
    objects::Objects,
    record::{Applied, Record},
};
use crate::{
    cluster::Api,
    cluster::kinds::Kind,
    config::{
        Addon, Settings,
        addons::{Action, Wait},
    },
    host::Host,
    pki::sha256_hex,
};

const CHANGED: &str = "it has changed since it was applied";

pub struct Context<'a> {
    pub host: &'a Host,
    pub api: &'a Api,
    /// A private file, for helm, where this process finds it.
    pub kubeconfig: &'a Path,
    /// Private staging, where this process finds it.
    pub scratch: &'a Path,
    pub settings: &'a Settings,
}

/// What an entry came to.
struct Outcome {
    /// Of what it asked for.
    digest: String,
    /// Whether the cluster was not yet so.
    changed: bool,
}

fn digest(value: &Value) -> String {
    sha256_hex(value.to_string().as_bytes())
}

/// Brings the cluster to what one entry says. The caller holds the host lock.
pub async fn apply(context: &Context<'_>, addon: &Addon) -> Result<()> {
    converge(context, addon).await.with_context(|| format!("add-on {}", addon.name))
}

async fn converge(context: &Context<'_>, addon: &Addon) -> Result<()> {
    let objects = Objects::new(context.api, addon.timeout);
    let record = Record::read(&objects).await?;
    let last = if is_of_this_host(addon) { record::on_host(context.host, addon)? } else { record.of(addon) };
    let last_digest = last.as_ref().map(|last| last.digest.as_str());
    let facts = facts::gather(context.api, context.settings).await?;
    let outcome = match &addon.action {
        Action::Helm(chart) => helm::install(context, &objects, addon, chart, &facts, last_digest).await?,
        Action::Manifests(sources) => {
            manifests::apply(&objects, addon, manifests::read(context.host, sources, &facts)?).await?
        }
        Action::Kustomize(folder) => {
            manifests::apply(&objects, addon, manifests::kustomize(context, folder, addon.timeout).await?).await?
        }
        Action::Secret(secret) => {
            manifests::apply(&objects, addon, vec![manifests::secret(context.host, addon, secret)?]).await?
        }
        Action::Patch(patch) => manifests::patch(&objects, addon, patch, &facts).await?,
        Action::Remove(selection) => remove::remove(&objects, addon, selection, last_digest).await?,
        Action::Restart(workload) => {
            let cause = record.before(addon, &context.settings.addons);
            let digest = digest(&json!([workload.kind, workload.name, addon.namespace(), cause]));
            if last_digest != Some(&digest) {
                restart::restart(&objects, addon, workload, &context.settings.node.name, &digest).await?;
            }
            Outcome { digest, changed: false }
        }
        Action::Wait(wait) => {
            readiness::wait(&objects, addon, wait, &facts).await?;
            Outcome { digest: String::new(), changed: false }
        }
    };
    let changes = last.as_ref().map_or(0, |last| last.changes) + u64::from(outcome.changed);
    let applied = Applied { digest: outcome.digest, changes };
    match last {
        Some(last) if last == applied => Ok(()),
        _ if is_of_this_host(addon) => record::note_on_host(context.host, addon, &applied),
        _ => record::note(&objects, addon, &applied).await,
    }
}

/// Whether a joining host can pass over the entry. Reads none of the entry's files, which that host may lack.
pub async fn is_installed(context: &Context<'_>, addon: &Addon) -> Result<bool> {
    let objects = Objects::new(context.api, Duration::from_secs(30));
    let look = async {
        match &addon.action {
            _ if is_of_this_host(addon) => Ok(record::on_host(context.host, addon)?.is_some()),
            // These two are found also where somebody else made them.
            Action::Helm(chart) => helm::is_deployed(&objects, addon, chart).await,
            Action::Secret(secret) => {
                let name = secret.name.as_ref().unwrap_or(&addon.name);
                Ok(objects.get(&Kind::secret(), addon.namespace(), name).await?.is_some())
            }
            _ => Ok(Record::read(&objects).await?.of(addon).is_some()),
        }
    };
    look.await.with_context(|| format!("cannot tell whether add-on {} is installed", addon.name))
}

/// Entries that each host does for itself.
fn is_of_this_host(addon: &Addon) -> bool {
    match &addon.action {
        Action::Restart(workload) => workload.this_host,
        Action::Wait(wait) => matches!(wait, Wait::Url(_)),
        _ => false,
    }
}
