//! The cluster's own part of a phase, once every control-plane host is in it.

use anyhow::Result;

use super::{manifests, objects};
use crate::{
    backup::Reason,
    base::{clock, events, refuse_unless, retry},
    config::paths,
    driver::{Plan, Proposal, Recovery, Step, Work},
    etcd::Cluster,
    fleet::{
        Session,
        rotation::{OPERATION, Progress},
    },
    pki::{Key, Lineage, Phase, Rotation, Sides},
    steps,
};

pub async fn propose(session: Session, cluster: &Cluster, progress: Progress) -> Result<Proposal> {
    let (lineage, rotation) = (Lineage::among(&session.credentials)?, &progress.rotation);
    let (phase, has_cross) = (rotation.phase, lineage.sides.as_ref().is_some_and(Sides::has_cross_certificate));
    // With a cross certificate, nodes and pods need not know the new CA before the servers use it.
    let goes_on = phase == Phase::Trust && (has_cross || !rotation.has(Key::Ca));
    let may_pause =
        cluster.unhealthy_members().is_empty() && steps::require_room_to_defragment(&session, cluster).is_ok();
    let purged = progress.rewritten_at.filter(|_| phase == Phase::Finish);
    let work = Work::new(session)?;
    let has_repository = work.repository().await?.is_some();
    refuse_unless!(
        has_repository || !progress.has_repository,
        "the next step is a backup, and no repository is named here; run `agent rotate` where the rotation was begun"
    );
    let mut plan = Plan::new(OPERATION)
        .then([
            steps::publish_keys(rotation.reaches_nodes() && !goes_on),
            update_objects(rotation.clone(), lineage.encrypts),
        ])
        .then(
            (rotation.has(Key::Encryption) && matches!(phase, Phase::Switch | Phase::Revert))
                .then(objects::rewrite_step),
        )
        .then(purged.map(compact));
    match purged {
        Some(_) if may_pause => plan = steps::defragment_each(plan, cluster.members.iter().collect()),
        Some(_) => events::warn("etcd's files still have data under the old key; run `agent etcd defrag` when it can"),
        None => {}
    }
    // Nothing uses a key before a backup has it.
    let backup =
        has_repository.then(|| steps::take_labelled_backup(Reason::Regular, Some(format!("rotation: {phase}"))));
    let plan = plan.then(backup).then([settle(phase, goes_on)]);
    Ok(Proposal::unjournalled(plan, work).saying("", ""))
}

fn update_objects(rotation: Rotation, has_turned_on: bool) -> Step {
    let description = "bring kubeadm's records, tickets and aggregated API servers up to date";
    Step::new("update-objects", description, Recovery::Keep, async move |Work { session, .. }| {
        let (host, api) = (session.host(), session.api().await?);
        let (ca, front_proxy) = (host.require(paths::CA_CERT)?, host.require(paths::FRONT_PROXY_CA_CERT)?);
        let is_encrypted = manifests::encryption_path(session)?.is_some();
        let update = async || {
            api.delete_uploaded_keys().await?;
            if rotation.has(Key::Encryption) && (has_turned_on || !is_encrypted) {
                api.publish_encryption_flag(is_encrypted).await?;
            }
            if rotation.phase.is_last() {
                api.narrow_authentication(&ca, &front_proxy).await?;
            }
            if rotation.phase == Phase::Finish {
                // They no longer work, and whoever reads them from their Secret gets a new one.
                for (namespace, name) in api.legacy_tokens(|id| rotation.has_retired_token(id)).await? {
                    api.reissue_legacy_token(&namespace, &name).await?;
                }
            }
            api.has_spread(&ca, &front_proxy).await
        };
        retry("the cluster to publish its CAs", update).await
    })
}

fn compact(revision: i64) -> Step {
    let description = "drop etcd's history from before the objects were written again";
    Step::new("compact", description, Recovery::Keep, async move |work| {
        work.session.store().await?.compact(revision).await
    })
}

fn settle(phase: Phase, goes_on: bool) -> Step {
    let description = if goes_on { "let the hosts use the new keys" } else { "record that this phase is done" };
    Step::new("end-phase", description, Recovery::Keep, async move |work| {
        Progress::update(&work.session, |progress| {
            if progress.rotation.phase == phase {
                progress.is_settled = true;
                progress.trusted.get_or_insert(clock::now());
            }
            if goes_on {
                progress.enter(Phase::Switch);
            }
        })
        .await
    })
}
