//! The phases that only the operator begins: `finish`, `abort`, and a switch that had to wait.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    dependents::{self, Dependent, Kind, listing},
    issuer, objects,
};
use crate::{
    base::{Refusal, clock, events, refuse, refuse_unless},
    driver::{Plan, Proposal, Recovery, Step, Work},
    fleet::{
        Session, outage, refusals,
        rotation::{OPERATION, Progress},
    },
    node::Agent,
    pki::{Key, Phase},
};

/// client-go reads a pod's token file again each minute.
const TOKEN_CACHE: Duration = Duration::from_secs(62);

/// A longer wait for the caches of an issuer's keys is left to a later run.
const SHORT_WAIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    Switch { now: bool },
    Finish { now: bool },
    Revert,
    Withdraw { now: bool },
}

/// The phase to enter, or `None` if there is nothing to enter.
fn next_phase(progress: Option<&Progress>, goal: Goal) -> Result<Option<Phase>, Refusal> {
    let Some(progress) = progress else {
        refuse_unless!(matches!(goal, Goal::Switch { .. }), "no rotation is under way; `agent rotate all` begins one");
        return Ok(None);
    };
    Ok(match (goal, progress.rotation.phase) {
        (Goal::Switch { .. }, Phase::Trust) => progress.is_settled.then_some(Phase::Switch),
        (Goal::Finish { .. }, Phase::Switch) => Some(Phase::Finish),
        (Goal::Finish { .. }, Phase::Trust) => refuse!("the new keys are not in use yet; see `agent rotate status`"),
        (Goal::Finish { .. }, Phase::Revert | Phase::Withdraw) => {
            refuse!(
                "the last rotation was aborted; `agent rotate abort` ends it, and `agent rotate all` begins another"
            )
        }
        (Goal::Revert, Phase::Switch) => Some(Phase::Revert),
        (Goal::Withdraw { .. }, Phase::Trust) => Some(Phase::Withdraw),
        (Goal::Withdraw { .. }, Phase::Revert) => progress.is_settled.then_some(Phase::Withdraw),
        (Goal::Revert | Goal::Withdraw { .. }, Phase::Finish) => {
            refuse!(
                "the old keys are being dropped or are gone, so there is no way back; `agent rotate all` makes new ones"
            )
        }
        _ => None,
    })
}

pub async fn propose(agent: &Agent, goal: Goal) -> Result<Proposal> {
    let session = Session::on_control_plane(agent, OPERATION)?;
    if next_phase(Progress::read(&session, &session.held_cluster().await?).await?.as_ref(), goal)?.is_none() {
        return Ok(Proposal::idle(OPERATION, ""));
    }
    let cluster = session.lock_if_held(OPERATION).await?.held()?.clone();
    let progress = Progress::read(&session, &cluster).await?;
    let Some((phase, progress)) = next_phase(progress.as_ref(), goal)?.zip(progress) else {
        return Ok(Proposal::idle(OPERATION, ""));
    };
    let (rotation, mut plan) = (&progress.rotation, Plan::new(OPERATION));
    // Going back to keys that every host still has breaks nothing.
    if phase != Phase::Revert && (phase, rotation.phase) != (Phase::Withdraw, Phase::Trust) {
        let now =
            matches!(goal, Goal::Switch { now: true } | Goal::Finish { now: true } | Goal::Withdraw { now: true });
        if phase == Phase::Switch
            && !now
            && let Some(step) = note_issuer(&session, &progress).await?
        {
            return Ok(Proposal::unjournalled(plan.then([step]), Work::new(session)?).saying("", ""));
        }
        let mut blocking = dependents::find(&session, &cluster, &progress).await?;
        blocking.retain(|it| it.blocks);
        if phase == Phase::Switch && !now && !blocking.is_empty() {
            events::warn(format!("the new keys are not used yet, because of:{}", listing(&blocking, 10)));
            return Ok(Proposal::idle(OPERATION, ""));
        }
        check(&progress, &blocking, now)?;
        refuse_unless!(cluster.unhealthy_members().is_empty(), refusals::not_serving(&cluster.unhealthy_members()));
        let (_, last_report) = dependents::late_nodes(&session, &progress).await?;
        let cached_until = last_report.filter(|_| !now && phase.is_last() && rotation.has(Key::ServiceAccount));
        let left =
            cached_until.and_then(|time| Duration::try_from((time + TOKEN_CACHE).duration_since(clock::now())).ok());
        plan = plan
            .then(blocking.iter().any(|it| it.kind == Kind::Object).then(|| rewrite_rest(now)))
            .then(left.map(|left| await_token_caches(left.min(TOKEN_CACHE))));
    }
    outage(&cluster, rotation.has(Key::EtcdCa), true).into_iter().for_each(events::warn);
    let enter =
        Step::new("begin-phase", format!("let the hosts {}", phase.purpose()), Recovery::Keep, async move |work| {
            Progress::update(&work.session, |progress| progress.enter(phase)).await
        });
    Ok(Proposal::unjournalled(plan.then([enter]), Work::new(session)?).saying("", ""))
}

fn check(progress: &Progress, blocking: &[Dependent], now: bool) -> Result<(), Refusal> {
    // They would lose their place in etcd, or be unable to read what the others write.
    let hosts = Vec::from_iter(blocking.iter().filter(|it| it.kind == Kind::Host));
    refuse_unless!(hosts.is_empty(), "no key can be dropped yet, also with --now:{}", listing(hosts, 10));
    refuse_unless!(progress.is_settled, "the last phase is not done; first run `agent rotate`");
    let breaking = Vec::from_iter(blocking.iter().filter(|it| it.kind != Kind::Object));
    if !breaking.is_empty() {
        refuse_unless!(
            now,
            "these still depend on the keys to be dropped:{}\n`agent rotate status` lists all. After a leak, --now goes on and breaks them",
            listing(breaking, 10)
        );
        let has_worker = breaking.iter().any(|it| it.kind == Kind::Kubelet);
        let rejoin = if has_worker { "\nA worker that has not followed must be reset and joined again" } else { "" };
        events::warn(format!("these stop working:{}{rejoin}", listing(breaking, usize::MAX)));
    }
    Ok(())
}

/// The verifiers' caches run out from the moment at which the issuer is first seen with the new key.
async fn note_issuer(session: &Session, progress: &Progress) -> Result<Option<Step>> {
    let Some(url) = issuer::of(session, progress)?.filter(|_| progress.issuer_ready.is_none()) else { return Ok(None) };
    let published = issuer::published(session, &url).await.ok();
    let Some(keys) = published.filter(|keys| keys.has_any(&progress.rotation.new_token_keys)) else { return Ok(None) };
    let description = format!("record that {url} has the new key, and may be cached for {} s", keys.cache.as_secs());
    Ok(Some(Step::new("note-issuer", description, Recovery::Keep, async move |work| {
        let ready = clock::now() + keys.cache;
        Progress::update(&work.session, |progress| progress.issuer_ready = Some(ready)).await?;
        if keys.cache <= SHORT_WAIT {
            tokio::time::sleep(keys.cache).await;
        }
        Ok(())
    })))
}

/// A key is never dropped while an object needs it.
fn rewrite_rest(now: bool) -> Step {
    let description = "re-encrypt the objects that still use the key to be dropped";
    Step::new("rewrite-objects", description, Recovery::Keep, async move |Work { session, .. }| {
        let left = objects::rewrite(session).await?;
        let Some(first) = left.first() else { return Ok(()) };
        let text = format!("{} objects could not be written again, such as {}", left.len(), objects::name(first));
        ensure!(now, "{text}. Fix or delete them; or pass --now, which keeps their key for reading");
        events::warn(format!("{text}, so their key stays for reading until the next `agent rotate encryption`"));
        Progress::update(session, |progress| progress.rotation.keeps_encryption_keys = true).await
    })
}

fn await_token_caches(left: Duration) -> Step {
    let description = "wait up to a minute, until pods have read their new tokens";
    Step::new("await-tokens", description, Recovery::Check, async move |_| {
        tokio::time::sleep(left).await;
        Ok(())
    })
}
