//! One control-plane host's part of a phase: its files are swapped, and it reports to the others.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::Result;

use super::{handover, manifests, proof, review};
use crate::{
    base::{Refusal, clock, refuse, refuse_unless, retry},
    config::paths,
    driver::{Plan, Proposal, Recovery, Step, Work},
    etcd::{Cluster, Member},
    fleet::{
        Disruption, Quorum, Session, may_restart, refusals,
        rotation::{OPERATION, Progress, id_of},
    },
    kubeadm::static_pod::{CONTROLLER_MANAGER, CORE, ETCD},
    node::{changes::Changes, identity},
    pki::{self, Key, Lineage, OneTimeKey, Phase, Sides},
    steps,
};

pub async fn propose(
    mut session: Session,
    cluster: &Cluster,
    own: &Member,
    progress: Progress,
    resumes: bool,
) -> Result<Proposal> {
    identity::require_address(&session.settings)?;
    let Some(lineage) = lineage_for(&session, &progress, own)? else {
        return handover::propose_offer(session, cluster, own, &progress);
    };
    let changes = changes_toward(&mut session, &lineage)?;
    let (disturbs, was_begun) = (!changes.restart.is_empty(), resumes || progress.busy == Some(id_of(own)));
    // Its own half-done part may be why a member is down.
    if disturbs && (own.is_serving() || !was_begun) {
        let may_go_on = own.is_serving() && (may_restart(cluster, own.id) || !changes.restarts(ETCD));
        refuse_unless!(may_go_on, refusals::not_serving(&cluster.unhealthy_members()));
    }
    let others = || cluster.serving().filter(|member| member.id != own.id);
    if disturbs && !was_begun && others().next().is_some() && session.api_of(others()).await.is_err() {
        refuse!(Refusal::temporary("no other API server is ready, and this one must restart; see `agent status`"));
    }

    let disruption = if own.is_serving() { Disruption::Restart } else { Disruption::Repair };
    let stopping = (own.is_serving() && changes.restarts(ETCD)).then_some(own);
    let pods = BTreeSet::from_iter(changes.restart.iter().cloned().chain(CORE.map(String::from)));
    let restarted = if was_begun { pods.clone() } else { changes.restart.clone() };
    // A controller manager reads its signing files only once it leads.
    let proves_leader = progress.late_members(cluster).len() == 1 && changes.restarts(CONTROLLER_MANAGER);
    let (phase, leftovers) = (progress.rotation.phase, lineage.leftovers(&session.credentials));
    let (is_due, ends) = (!changes.is_empty(), phase.is_last() && lineage.sides.is_some());
    let signs_first =
        phase == Phase::Switch && progress.rotation.has(Key::ServiceAccount) && progress.new_proof_token.is_none();
    let plan = Plan::new(OPERATION)
        .then(stopping.map(|own| steps::hand_over(own.into())))
        .then(stopping.map(|own| steps::confirm_safe(own, disruption)))
        .then([take_turn(lineage.clone(), is_due.then(|| id_of(own)), phase)])
        .then(is_due.then(|| steps::swap(changes, disruption)))
        .then((is_due || was_begun).then(|| [steps::root_kubeconfig(), steps::await_pods(pods)]).into_iter().flatten())
        .then((disturbs || was_begun).then(|| steps::confirm_stable(restarted, proves_leader)))
        .then(signs_first.then(keep_new_token))
        .then(ends.then(|| proof::prove(lineage.clone(), progress.clone(), own.clone())))
        .then(review::record_audit_log(&progress, own))
        .then(ends.then(|| forget(lineage)))
        .then([report(id_of(own), leftovers)]);
    Ok(Proposal::journalled(plan, Work::new(session)?).saying("", ""))
}

/// With no quorum to ask, the host ends the swap that it has begun. It reports afterwards.
pub fn propose_repair(mut session: Session, quorum: &Quorum) -> Result<Proposal> {
    let lineage = Lineage::among(&session.credentials)?;
    let changes = changes_toward(&mut session, &lineage)?;
    let plan = Plan::new(OPERATION).then((!changes.is_empty()).then(|| steps::swap(changes, Disruption::Repair)));
    // Whole files are no reason for a lost quorum. A host that is alone only has to start.
    if plan.is_empty() && !session.other_hosts().is_empty() {
        quorum.held()?;
    }
    Ok(Proposal::journalled(plan.then([steps::await_pods(CORE)]), Work::new(session)?).saying("", ""))
}

/// `None` if this host must first ask for the new keys.
fn lineage_for(session: &Session, progress: &Progress, member: &Member) -> Result<Option<Lineage>> {
    let (own, rotation) = (Lineage::among(&session.credentials)?, progress.rotation.clone());
    const REJOIN: &str = "run `agent leave`, and then `agent join`, which gives this host the cluster's keys";
    if let Some(known) = own.rotation.as_ref().filter(|known| known.id == rotation.id) {
        refuse_unless!(
            own.sides.is_some() || known.phase == rotation.phase,
            "this host lacks the keys of the rotation; {REJOIN}"
        );
        return Ok(Some(own.with(rotation)));
    }
    match rotation.phase {
        Phase::Trust => {}
        // The rotation was given up before this host had heard of it.
        Phase::Withdraw => return Ok(Some(own.with(rotation).ended())),
        _ => refuse!("this host lacks the keys of the rotation; {REJOIN}"),
    }
    let old = manifests::own_keys(session, &rotation.keys)?;
    let is_mixed = progress.start.as_ref().is_some_and(|start| start.has_mixed_encryption);
    let digest = if is_mixed { old.without_encryption().digest() } else { old.digest() };
    let new = handover::new_keys(session, progress, member)?;
    refuse_unless!(
        digest == progress.old_keys_digest && (new.is_some() || progress.handover.is_some()),
        "this host's keys differ from those of the host that began the rotation; {REJOIN}"
    );
    manifests::require_usual_files(session, &rotation.keys)?;
    Ok(new.map(|new| own.beginning(rotation, Sides { old, new })))
}

/// From now on the session has the credentials that the host will have. Those of neighbouring phases work together.
fn changes_toward(session: &mut Session, lineage: &Lineage) -> Result<Changes> {
    let encryption = manifests::encryption_path(session)?.unwrap_or(paths::ENCRYPTION_CONFIG.into());
    let mut edits = lineage.edits(&session.settings, &session.credentials, &encryption, clock::now())?;
    let credentials = pki::edited(&session.credentials, &edits);
    edits.extend(manifests::edits(session, lineage, &credentials)?);
    session.host().keep_modes(edits.iter_mut().filter_map(|(path, file)| Some((path, file.as_mut()?))))?;
    session.credentials = credentials;
    Changes::between(session.host(), edits)
}

/// With both sides on its disk, the host can end its swap whatever happens to the others.
fn take_turn(lineage: Lineage, busy: Option<String>, phase: Phase) -> Step {
    let description = format!("begin this host's turn to {}", phase.purpose());
    Step::new("take-turn", description, Recovery::Keep, async move |Work { session, .. }| {
        if busy.is_some() {
            Progress::update(session, |progress| progress.busy.clone_from(&busy)).await?;
        }
        session.host().write(paths::LINEAGE, &lineage.to_file()?)?;
        OneTimeKey::delete(session.host())
    })
}

fn keep_new_token() -> Step {
    let description = "keep a token of the new key, to check after an abort that it is refused";
    Step::new("keep-token", description, Recovery::Keep, async |Work { session, .. }| {
        let token = retry("the API server to sign a token", async || session.api().await?.proof_token().await).await?;
        Progress::update(session, |progress| progress.new_proof_token = Some(token.clone())).await
    })
}

fn forget(lineage: Lineage) -> Step {
    Step::new("forget-keys", "delete this host's copy of the dropped keys", Recovery::Keep, async move |work| {
        let host = work.session.host();
        if lineage.has_encryption() == Some(false) {
            host.remove(paths::ENCRYPTION_CONFIG)?;
        }
        host.write(paths::LINEAGE, &lineage.clone().ended().to_file()?).map(drop)
    })
}

fn report(member: String, leftovers: Vec<PathBuf>) -> Step {
    Step::new("end-turn", "record that this host is done", Recovery::Keep, async move |work| {
        Progress::update(&work.session, |progress| {
            progress.hosts.insert(member.clone(), leftovers.clone());
            progress.busy = None;
        })
        .await
    })
}
