//! Upgrading a worker, after the control plane.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::StatusCode;
use tokio::time::Instant;

use super::{network, own_steps};
use crate::{
    base::{Hopeless, events, refuse_unless, wait_for},
    cluster::{answered, records::Progress},
    config::{Version, paths},
    driver::{Plan, Proposal, Report, Work},
    fleet::{Disruption, Session, refusals},
    host::{FileSet, Staging},
    node::{Agent, Wanted, changes::Changes, fixed, identity, kubelet, running, target::Target},
    pki, steps,
};

const ROLLOUT: Duration = Duration::from_secs(3600);

pub async fn propose(agent: &Agent, config: &Wanted, drain: bool, resumes: bool) -> Result<Proposal> {
    let mut session = Session::new(agent, agent.current_settings(config)?, pki::read(&agent.host)?)?;
    refuse_unless!(agent.host.exists(paths::KUBELET_CONF)?, refusals::not_installed());
    let running = session.api().await?.version().await.context("cannot reach the cluster")?;
    let wanted = config.version_after(running);
    session.settings = agent.settings(config, wanted)?;
    check_version(&session, resumes).await?;
    await_control_plane(&session, running).await?;

    let staging = agent.host.stage()?;
    let (target, changes) = prepare(&session, &staging, config).await?;
    target.require_images(&agent.host, &session.settings).await?;
    let (details, question) = changes.question(&edited(&changes)).unzip();
    let mut plan = Plan::new("upgrade");
    if !changes.is_empty() || resumes {
        plan = plan
            .then([steps::apply_sysctls(), steps::pull_images()])
            .then(drain.then(steps::drain))
            .then([own_steps::save_rollback(changes.clone())])
            .then([steps::swap(changes.clone(), Disruption::Accepted)])
            .then((resumes || !changes.restart.is_empty()).then(steps::await_kubelet))
            .then([own_steps::commit()])
            .then([steps::service()])
            .then([steps::uncordon()]);
    } else {
        plan = plan.then(steps::record_files(&changes));
    }
    let change =
        Proposal::journalled(plan, Work::toward(session, staging, target)).applying(config).asking(question, details);
    Ok(change.concluding(async move |Work { session, .. }, result| {
        let report = result?;
        say_if_kubelet_is_due(session).await;
        let report = Report { diff: if report.dry_run { changes.diff() } else { String::new() }, ..report };
        Ok(report.saying(format!("{} is up to date.", session.settings.node.name), "This host is up to date already."))
    }))
}

pub async fn check_version(session: &Session, resumes: bool) -> Result<()> {
    identity::require_name(session.host(), &session.settings)?;
    let (own, wanted) = (running::kubelet_version(session.host()).await?, session.settings.kubernetes_version);
    refuse_unless!(own <= wanted || resumes, fixed::downgrade("the kubelet", own, wanted));
    Ok(())
}

pub async fn prepare(session: &Session, staging: &Staging, config: &Wanted) -> Result<(Target, Changes)> {
    let (host, settings) = (session.host(), &session.settings);
    network::check_change(session).await?;
    let mut target = Target::prepare(&session.agent, staging, settings, &FileSet::new(), pki::Scope::Unfit).await?;
    kubelet::check(host, settings, &target).await?;
    kubelet::warn_of_old_runtime(host, settings).await;
    target.keep_config(host, config)?;
    let changes = Changes::toward(host, &target)?.with_components(&target);
    Ok((target, changes))
}

/// Those to ask about. kubeadm's join wrote the kubelet's files, so a difference in them may be no edit. They are set
/// aside all the same.
pub fn edited(changes: &Changes) -> Vec<PathBuf> {
    changes.edited.iter().filter(|path| !path.starts_with(paths::KUBELET_DIR)).cloned().collect()
}

/// For a host whose config has no `components` to do it.
pub async fn say_if_kubelet_is_due(session: &Session) {
    let wanted = session.settings.kubernetes_version;
    if let Ok(own) = running::kubelet_version(session.host()).await
        && own < wanted
        && !session.agent.options.dry_run
    {
        events::warn(format!(
            "the kubelet is still {own}: list {wanted} under `components`, or install and restart it, one host at a time"
        ));
    }
}

/// A kubelet must never be newer than any API server, so a worker waits for a rollout that is under way.
async fn await_control_plane(session: &Session, running: Version) -> Result<()> {
    let (wanted, began) = (session.settings.kubernetes_version, Instant::now());
    // A rollout shows only once its first host is done, downloads and backup included.
    let head_start = if session.agent.options.dry_run { Duration::ZERO } else { session.settings.recovery.patience };
    let api = session.api().await?;
    let reached = wait_for("the control plane's upgrade", ROLLOUT, async || {
        let progress = match api.progress().await {
            // An adopted cluster has no record until its first upgrade.
            Err(error) if answered(&error, StatusCode::FORBIDDEN) => Progress { reached: running, target: running },
            other => other?,
        };
        if progress.reached.minor >= wanted.minor {
            return Ok(());
        }
        let seen = format!("it is at {}", progress.reached);
        ensure!(progress.target.minor >= wanted.minor || began.elapsed() < head_start, Hopeless(seen));
        bail!(seen)
    });
    Ok(reached
        .await
        .map_err(|error| fixed::step_first(format!("the control plane must be upgraded first ({error:#})"), wanted))?)
}
