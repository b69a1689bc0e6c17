//! Whether the cluster has what an entry says, as it is now. It only reads.

use std::time::Duration;

use anyhow::Result;

use super::{
    Context, facts, helm,
    look::{Depth, Look},
    manifests,
    objects::Objects,
    record::Record,
};
use crate::config::{Addon, addons::Action};

const LIMIT: Duration = Duration::from_secs(10);

/// The first thing that is not as the entry says.
pub async fn difference(context: &Context<'_>, addon: &Addon) -> Result<Option<String>> {
    let objects = Objects::new(context.api, LIMIT);
    let facts = facts::gather(context.api, context.settings).await?;
    let last_digest = Record::read(&objects).await?.of(addon).map(|last| last.digest);
    let look = Look { objects: &objects, addon, all: &context.settings.addons };
    let mut wanted = match &addon.action {
        Action::Helm(chart) => return helm::difference(context, &look, chart, &facts, last_digest.as_deref()).await,
        Action::Manifests(sources) => manifests::read(context.host, sources, &facts)?,
        Action::Kustomize(folder) => manifests::kustomize(context, folder, addon.timeout).await?,
        Action::Secret(secret) if secret.variables.is_empty() => vec![manifests::secret(context.host, addon, secret)?],
        Action::Patch(patch) => return look.unpatched(patch, &facts.fill(&patch.with)?).await,
        // These leave nothing to compare, or depend on the environment of an earlier run.
        Action::Secret(_) | Action::Remove(_) | Action::Restart(_) => {
            return Ok((!super::is_installed(context, addon).await?).then(|| "it has not been applied".into()));
        }
        Action::Wait(_) => return Ok(None),
    };
    if last_digest != Some(manifests::put_in_order(addon, &mut wanted)) {
        return Ok(Some(super::CHANGED.into()));
    }
    look.first_difference(&wanted, Depth::Fields).await
}
