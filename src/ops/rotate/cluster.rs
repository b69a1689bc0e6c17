//! The cluster's own part of a phase, once every control-plane host is in it.

use anyhow::Result;

use super::{issuer, manifests, objects};
use crate::{
    backup::Reason,
    base::{clock, events, refuse_unless, retry},
    config::paths,
    driver::{Plan, Proposal, Recovery, Step, Work},
    etcd::{
        Cluster,
        records::{ENCRYPTION, EncryptionRecord},
    },
    fleet::{
        Session,
        rotation::{OPERATION, Progress, Purpose},
    },
    pki::{Key, Lineage, Phase, Rotation},
    steps,
};

pub async fn propose(session: Session, cluster: &Cluster, progress: Progress) -> Result<Proposal> {
    let (lineage, rotation) = (Lineage::among(&session.credentials)?, &progress.rotation);
    let phase = rotation.phase;
    let tells_nodes = rotation.reaches_nodes() && (phase != Phase::Trust || lineage.awaits_clients());
    let awaits_issuer = issuer::of(&session, &progress)?.is_some() && !progress.is_after_leak();
    let next = match phase {
        Phase::Trust if !lineage.awaits_clients() && !awaits_issuer => Some(Phase::Switch),
        Phase::Switch if progress.purpose() == Purpose::TurnOnEncryption => Some(Phase::Finish),
        _ => None,
    };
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
            steps::publish_keys(tells_nodes),
            update_objects(progress.clone(), lineage.encrypts || progress.purpose() == Purpose::TurnOnEncryption),
        ])
        .then(
            (rotation.has(Key::Encryption) && matches!(phase, Phase::Switch | Phase::Revert))
                .then(objects::rewrite_step),
        )
        .then(purged.map(compact));
    match purged {
        Some(_) if may_pause => plan = steps::defragment_each(plan, cluster.members.iter().collect()),
        Some(_) => {
            events::warn("etcd's files still have data under the old key; run `agent etcd defrag` when etcd is healthy")
        }
        None => {}
    }
    // Nothing uses a key before a backup has it. A restore has taken its own, and its repository may be read-only.
    let backup = (has_repository && !rotation.id.starts_with(Rotation::OF_RESTORE)).then(|| match phase {
        // Every older backup has the stream's key, and whoever could read etcd has it too.
        Phase::Finish => steps::renew_stream_key(None),
        _ => steps::take_labelled_backup(Reason::Regular, Some(format!("rotation: {phase}"))),
    });
    let plan = plan.then(backup).then([settle(phase, next)]);
    Ok(Proposal::unjournalled(plan, work).saying("", ""))
}

fn update_objects(progress: Progress, has_turned_on: bool) -> Step {
    let description = "bring kubeadm's records, tickets and aggregated API servers up to date";
    Step::new("update-objects", description, Recovery::Keep, async move |Work { session, .. }| {
        let (host, api, rotation) = (session.host(), session.api().await?, &progress.rotation);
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
                // A thief could read or make any of them until now.
                api.delete_bootstrap_tokens(|token| progress.is_after_leak() || progress.retires(token)).await?;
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

fn settle(phase: Phase, next: Option<Phase>) -> Step {
    let description =
        next.map_or("record that this phase is done".into(), |it| format!("let the hosts {}", it.purpose()));
    Step::new("end-phase", description, Recovery::Keep, async move |Work { session, .. }| {
        let rotation = Lineage::among(&session.credentials)?.rotation;
        if phase == Phase::Finish && rotation.is_some_and(|it| it.has(Key::Encryption)) {
            session.store().await?.delete::<EncryptionRecord>(ENCRYPTION).await?;
        }
        Progress::update(session, |progress| {
            if progress.rotation.phase != phase {
                return;
            }
            progress.is_settled = true;
            progress.trusted.get_or_insert(clock::now());
            // `finish` names the objects that could not be written again.
            if let Some(next) = next.filter(|next| !next.is_last() || progress.rewritten_at.is_some()) {
                progress.enter(next);
            }
        })
        .await
    })
}
