//! What a restore undoes, what `--keep` spares, and which volumes must be protected.

mod amend;
mod check;
mod findings;
mod grants;
mod inventory;
mod json;
mod keep;
mod later;
mod object;
mod selector;
#[cfg(test)]
mod tests;
mod volumes;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};

pub use self::{
    check::{Expected, confirm},
    selector::Selector,
};
use self::{
    inventory::{Inventory, Later, Values},
    keep::Carried,
    later::Last,
    volumes::Protection,
};
use super::{download::Download, observe::Observed};
use crate::{
    archive::{
        Id,
        kinds::{CLAIMS, NAMESPACES, VOLUMES},
        outline::Opener,
        undo::Undo,
    },
    base::{Usage, first_line, refuse, refuse_unless, task},
    config::{Version, paths},
    host::Host,
    node::{Replay, require_room, target::Target},
};

struct Decided {
    undo: Undo,
    restored: Inventory,
    carried: Carried,
    protections: Vec<Protection>,
    /// The volumes could not all be read, so some may be unprotected.
    is_blind: bool,
}

pub struct Compared {
    decided: Decided,
    then: Arc<Values>,
    last: Option<Arc<Last>>,
}

/// What the plan needs, once the snapshot has been amended.
pub struct Outcome {
    pub undo: Undo,
    pub expected: Vec<Expected>,
    /// The operator must agree to it, if the restore goes back on request.
    pub is_grave: bool,
    pub is_amended: bool,
}

/// `None` for a restore to the end of the current stream. It undoes nothing, so nothing is read for it.
pub async fn compare(host: &Host, observed: &Observed, download: &Download) -> Result<Option<Compared>> {
    let (catalog, keep) = (&observed.catalog, &download.restoring.keep);
    if download.restoring.replay == Replay::ToEnd && catalog.followed_extent().is_none_or(|it| it.is_current) {
        return Ok(None);
    }
    let selectors = keep.iter().map(|text| text.parse().map_err(Usage)).collect::<Result<Vec<Selector>, _>>()?;
    let (last, unchecked) = Box::pin(read_last(host, observed, download)).await;
    if !keep.is_empty() {
        let Some(last) = &last else {
            refuse!("--keep has nothing to carry forward. Not known is {}", unchecked.join("; "))
        };
        require_near_version(download.entry.kubernetes_version, last.kubernetes_version)?;
    }
    let opener = Opener::new(host, &download.contents.files)?;
    let then = Arc::new(Values { snapshot: download.snapshot(), changes: BTreeMap::new(), opener });
    let last = last.map(Arc::new);
    let comparing = task::blocking(move || {
        let mut decided = read_and_decide(&selectors, &then, last.as_deref(), &unchecked)?;
        decided.undo.unchecked.splice(..0, unchecked);
        Ok(Some(Compared { decided, then, last }))
    });
    comparing.await?
}

/// With what is not known. A restore may be the way around a damaged backup, so a failure here does not stop it.
async fn read_last(host: &Host, observed: &Observed, download: &Download) -> (Option<Last>, Vec<String>) {
    let mut unchecked = Vec::new();
    let Some(end) = later::end(observed, download, &mut unchecked) else { return (None, unchecked) };
    let last = end.read(host, &observed.catalog, download, &mut unchecked).await;
    let last = last.inspect_err(|error| unchecked.push(format!("all that came later: {}", first_line(error))));
    (last.ok(), unchecked)
}

/// An API server reads what the next minor has stored, and no more.
fn require_near_version(restored: Option<Version>, last: Option<Version>) -> Result<()> {
    let Some((restored, last)) = restored.zip(last) else { return Ok(()) };
    refuse_unless!(
        last.minor <= restored.minor + 1,
        "the objects to keep were stored by Kubernetes {last}, and the restored {restored} may not read them; restore a \
         later moment, or drop --keep"
    );
    Ok(())
}

fn read_and_decide(
    selectors: &[Selector],
    then: &Values,
    last: Option<&Last>,
    unchecked: &[String],
) -> Result<Decided> {
    let (nothing, has_gap) = (Inventory::default(), !unchecked.is_empty());
    let Some(last) = last else {
        let mut storage = then.inventory(&nothing, |id| matches!(&*id.folder, VOLUMES | CLAIMS | NAMESPACES))?;
        // An owner can be of any kind.
        if storage.objects().any(|(id, claim)| id.folder == CLAIMS && !claim.owners.is_empty()) {
            storage = then.inventory(&storage, |id| !matches!(&*id.folder, "secrets" | "configmaps"))?;
        }
        return decide(&[], &storage, Later { now: None, has_gap });
    };
    let then = then.inventory(&nothing, |_| true)?;
    let now = last.values.inventory(&then, |_| true)?;
    let mut decided = decide(selectors, &then, Later { now: Some(&now), has_gap })?;
    decided.undo.compared_with = Some(last.moment);
    Ok(decided)
}

fn decide(selectors: &[Selector], then: &Inventory, later: Later) -> Result<Decided> {
    let (mut undo, mut restored, mut carried) = (Undo::default(), then.clone(), Carried::new());
    if let Some(now) = later.now {
        carried = keep::carried(selectors, then, now)?;
        restored = then.carrying(carried.keys(), now);
        undo = Undo { kept: findings::kept(&carried, now), ..findings::compare(&restored, now) };
    }
    let protections = volumes::protections(&restored, later);
    undo.volumes.extend(protections.iter().map(|it| it.finding.clone()));
    undo.volumes.sort_by(|one, other| one.id.cmp(&other.id));
    let is_blind = restored.unreadable().any(|id: &Id| id.folder == VOLUMES);
    if is_blind {
        undo.unchecked.push("whether Kubernetes will reclaim a volume, as the volumes cannot be read here".into());
    }
    Ok(Decided { undo, restored, carried, protections, is_blind })
}

impl Compared {
    pub fn undo(&self) -> &Undo {
        &self.decided.undo
    }

    /// `highest` is the highest revision in the repository.
    pub async fn amend(self, host: &Host, target: &Target, highest: i64) -> Result<Outcome> {
        let Self { decided, then, last } = self;
        let is_amended = !decided.carried.is_empty() || !decided.protections.is_empty();
        let is_stale = !decided.carried.is_empty() && !decided.undo.unchecked.is_empty();
        let outcome = Outcome {
            undo: decided.undo.clone(),
            expected: check::expected(&decided),
            is_grave: decided.undo.has_harms() || decided.is_blind || is_stale,
            is_amended,
        };
        if is_amended {
            require_room(host, paths::STATE, std::fs::metadata(&then.snapshot)?.len())?;
            let encryption = amend::encryption(target)?;
            let writing = task::blocking(move || {
                let changes =
                    amend::changes(&decided, &then, last.as_ref().map(|it| &it.values), encryption.as_deref())?;
                amend::write(&then.snapshot, changes, highest).context("cannot write the amended snapshot")
            });
            writing.await??;
        }
        Ok(outcome)
    }
}
