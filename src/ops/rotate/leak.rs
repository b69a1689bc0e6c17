//! `rotate --leaked`: every key is replaced and dropped in one run. A rerun goes on with it.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::Serialize;

use super::{Begin, Run, advance::Goal, dependents, open, proof, repository, review::Review};
use crate::{
    base::{events, refuse},
    driver::Report,
    fleet::{
        Session,
        rotation::{OPERATION, Progress, Purpose, is_interrupted},
    },
    node::Agent,
    pki::{Key, Phase},
};

pub struct Leak {
    pub since: Timestamp,
    /// A folder with the operator's own CAs.
    pub from: Option<PathBuf>,
    /// Lock out the kubelets that run and do not follow.
    pub now: bool,
    /// The repository and its password are newer than the leak.
    pub keeps_repository: bool,
    pub without_history: bool,
}

#[derive(Serialize)]
pub struct LeakReport {
    #[serde(flatten)]
    pub report: Report,
    /// `None` in a dry run.
    pub review: Option<Review>,
}

async fn progress(session: &Session) -> Result<Option<Progress>> {
    Progress::read(session, &session.held_cluster().await?).await
}

/// Whether an earlier run has begun the rotation. It refuses during any other, whose new keys may have leaked too.
async fn is_begun(agent: &Agent) -> Result<bool> {
    let Some(progress) = progress(&open(agent)?).await? else { return Ok(false) };
    let is_aborted = matches!(progress.rotation.phase, Phase::Revert | Phase::Withdraw);
    match progress.purpose() {
        Purpose::Leak { is_closed: false, .. } if !is_aborted => Ok(true),
        _ if progress.has_ended() => Ok(false),
        _ => refuse!(
            "a rotation of {} is under way, and its new keys may have leaked too; first end it with `agent rotate finish \
             --now` or `agent rotate abort --now`",
            progress.rotation.names()
        ),
    }
}

pub async fn after_leak(agent: &Agent, leak: Leak) -> Result<LeakReport> {
    let mut run = Run::new(agent, true);
    run.claim_host().await?;
    if is_interrupted(&Session::on_control_plane(agent, OPERATION)?)? {
        run.follow_here().await?;
    }
    if !is_begun(agent).await? {
        begin(&mut run, &leak).await?;
    }
    run.follow().await?;
    run.advance(Goal::Switch { now: true }).await?;
    if agent.options.dry_run {
        return Ok(LeakReport { report: run.concluded(None).await?, review: None });
    }
    require_followers(&open(agent)?, leak.now).await?;
    run.advance(Goal::Finish { now: true }).await?;

    let session = open(agent)?;
    let progress = progress(&session).await?.context("the rotation's record is gone")?;
    let Purpose::Leak { since, has_moved, .. } = progress.purpose() else {
        bail!("another rotation has begun meanwhile")
    };
    let review = Review::gather(&session, &progress, since).await?;
    let ending = async {
        proof::require_dead(&session).await?;
        if has_moved && !leak.keeps_repository {
            run.drive(async |_| repository::propose_history(agent, leak.without_history).await).await?;
        }
        anyhow::Ok(())
    };
    Box::pin(ending).await.inspect_err(|_| events::warn(review.text()))?;
    let mut report = run.concluded(Some(&Default::default())).await?;
    report.summary += &format!("\n{}", review.text());
    let closed = Purpose::Leak { since, has_moved, is_closed: true };
    Progress::update(&session, |progress| progress.start.iter_mut().for_each(|start| start.purpose = closed)).await?;
    Ok(LeakReport { report, review: Some(review) })
}

async fn begin(run: &mut Run<'_>, leak: &Leak) -> Result<()> {
    let agent = run.agent;
    let has_moved = !leak.keeps_repository && repository::exists(&open(agent)?).await?;
    if has_moved {
        run.drive(async |_| repository::propose_leaving(agent, leak.without_history).await).await?;
    }
    let purpose = Purpose::Leak { since: leak.since, has_moved, is_closed: false };
    run.begin(&Begin { keys: Key::ALL.into(), is_all: true, from: leak.from.clone(), purpose }).await
}

/// A node that is down is not waited for, but one that runs would lose its place for nothing.
async fn require_followers(session: &Session, now: bool) -> Result<()> {
    let Some(progress) = progress(session).await?.filter(|it| !it.rotation.phase.is_last()) else { return Ok(()) };
    ensure!(
        progress.is_settled && progress.rotation.phase == Phase::Switch,
        "the leaked keys still work. {}",
        dependents::summary(session, None).await?
    );
    let (late, _) = dependents::late_nodes(session, &progress).await?;
    let running = dependents::first_few(late.iter().filter(|node| node.is_ready).map(|node| &node.name));
    ensure!(
        now || running.is_empty(),
        "the leaked keys still work, since the kubelet on {running} has not followed. Run `agent rotate` there, and then \
         this command again; or add --now, which locks it out"
    );
    Ok(())
}
