//! Joining and upgrading a worker. It never gets a CA key, and needs no repository.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::StatusCode;

use super::{
    Agent, Refusal, Report, Usage,
    changes::{self, Changes},
    join::check_clock,
    kubelet,
    local::kubelet_version,
    refusal::require,
    session::Session,
    steps::{JOIN_CONFIG, Step, Work},
    target::Target,
};
use crate::{
    cluster::{Api, answered, records::Progress, ticket::Ticket},
    config::{Config, Identity, Role, Version, paths},
    engine::{Hopeless, Plan, events, wait_for},
    host::FileSet,
    kubeadm::{minor, render},
    pki,
};

const ROLLOUT: Duration = Duration::from_secs(3600);

pub async fn join(agent: &Agent, own_config: Option<Config>, ticket: &Ticket) -> Result<Report> {
    let config = match own_config.clone() {
        Some(config) => config,
        None => Config::minimal(ticket.cluster_name.as_deref().unwrap_or("kubernetes"), &ticket.endpoint)?,
    };
    let identity = Identity { role: Some(Role::Worker), ..agent.identity()? };
    let settings = |version| config.settings(&identity, version);
    let mut session = Session::new(agent, settings(minor::NEWEST_TESTED)?, pki::read(&agent.host)?)?;
    let local = session.local()?;
    require(local.is_blank(), || Refusal::NotBlank)?;
    let own_ca = session.credentials.get(Path::new(paths::CA_CERT)).map(|ca| pki::ca_pin(&ca.content)).transpose()?;
    require(own_ca.as_ref().is_none_or(|pin| ticket.ca_pins.contains(pin)), || Refusal::NotBlank)?;
    if own_ca.is_some() && !local.is_resuming("join") && is_registered(&session).await.is_ok() {
        return rejoin(&session, false).await;
    }

    let (_, api) = ticket.verify().await?;
    check_clock(&api).await?;
    let running = api.version().await?;
    session.settings = settings(config.kubernetes_version().unwrap_or(running))?;
    let (own, line) = (session.settings.kubernetes_version, format!("kubernetesVersion: {running}"));
    require(own.minor == running.minor, || Refusal::VersionMisfit { what: "Kubernetes", running, own, line })?;

    let staging = agent.host.stage()?;
    let mut target = Target::prepare(agent, &staging, &session.settings, &FileSet::new(), pki::Scope::Unfit).await?;
    // Without a config of its own, the host cannot tell what the cluster's kubelet config allows.
    if own_config.is_some() {
        kubelet::check(&session, &target).await?;
    }
    // kubeadm writes the kubelet's files itself, from the cluster's records; and a config made up from a ticket would
    // later pass for the cluster's.
    target.files.retain(|path, _| !path.starts_with(paths::KUBELET_DIR));
    if own_config.is_some() {
        target.keep_config(agent, &config)?;
    }
    let join_config = render::join_config(&session.settings, &ticket.token, &ticket.ca_pins)?;
    agent.host.write(staging.host_path()?.join(JOIN_CONFIG), &join_config)?;
    let plan = Plan::new("join")
        .then(
            (!target.components.is_empty()).then_some(Step::InstallComponents).into_iter().chain([Step::ApplySysctls]),
        )
        .then([Step::WriteFiles(Changes::toward(&agent.host, &target)?)])
        .then([Step::JoinWorker { in_use: own_ca.is_some() || local.is_resuming("join"), by_ticket: api }]);
    let report = Work::new(&session, &staging, Some(&target)).run(&plan, None).await?;
    Ok(report.saying(format!("{} has joined as a worker.", session.settings.node.name), ""))
}

async fn is_registered(session: &Session<'_>) -> Result<bool> {
    Ok(session.api().await?.node(&session.settings.node.name).await?.is_some())
}

fn already(session: &Session) -> Report {
    Report::idle("join", format!("{} is a worker of this cluster already.", session.settings.node.name))
}

/// By its own certificate. One that a restored cluster does not know only has to register again.
pub async fn rejoin(session: &Session<'_>, wrong_ticket: bool) -> Result<Report> {
    require(!wrong_ticket, || Refusal::NotControlPlane("that ticket"))?;
    let needs_ticket = || {
        Usage("a worker joins by ticket: run `agent ticket` on a control-plane host, and pass it with --ticket".into())
    };
    ensure!(session.host().exists(paths::KUBELET_CONF)?, needs_ticket());
    let registered = wait_for("the cluster", session.settings.recovery.patience, async || is_registered(session).await);
    if registered.await.map_err(|error| Refusal::CannotTell(format!("{error:#}")))? {
        return Ok(already(session));
    }
    let plan = Plan::new("join").then([Step::RestartKubelet]).then([Step::AwaitKubelet]);
    let report = Work::new(session, &session.host().stage()?, None).run_unjournalled(&plan).await?;
    Ok(report.saying(format!("{} has registered again.", session.settings.node.name), ""))
}

/// From a control-plane host: a kubelet may set only some labels itself, and no taint once it has registered.
pub async fn mark(session: &Session<'_>, api: &Api, only: Option<&str>) -> Result<()> {
    let (config, own) = (session.agent.config()?, session.agent.identity()?);
    for node in
        api.nodes().await?.into_iter().filter(|node| !node.control_plane && only.is_none_or(|name| name == node.name))
    {
        let identity = Identity { hostname: node.name.clone(), node: None, role: Some(Role::Worker), ..own.clone() };
        // It fails for a control-plane host that has not marked itself yet.
        let Ok(settings) = config.settings(&identity, session.settings.kubernetes_version) else { continue };
        if settings.node.name == node.name && !(settings.node.labels.is_empty() && settings.node.taints.is_empty()) {
            api.mark_node(&settings).await?;
        }
    }
    Ok(())
}

/// For a host whose config has no `components` to do it.
pub async fn say_if_kubelet_is_due(session: &Session<'_>) {
    let wanted = session.settings.kubernetes_version;
    if let Ok(own) = kubelet_version(session.host()).await
        && own < wanted
        && !session.agent.options.dry_run
    {
        events::warn(format!(
            "the kubelet is still {own}: list {wanted} under `components`, or install and restart it, one host at a time"
        ));
    }
}

pub async fn upgrade(agent: &Agent, config: &Config, drain: bool) -> Result<Report> {
    let mut session = Session::new(agent, agent.current_settings(config)?, pki::read(&agent.host)?)?;
    require(agent.host.exists(paths::KUBELET_CONF)?, || Refusal::NotInstalled)?;
    let running = session.api().await?.version().await.context("cannot reach the cluster")?;
    let wanted = config.kubernetes_version().unwrap_or(running);
    session.settings = agent.settings(config, wanted)?;
    let own = kubelet_version(&agent.host).await?;
    let resuming = session.local()?.is_resuming("upgrade");
    require(own <= wanted || resuming, || Refusal::Downgrade { what: "the kubelet", from: own, to: wanted })?;
    await_control_plane(&session, running).await?;

    let staging = agent.host.stage()?;
    let mut target = Target::prepare(agent, &staging, &session.settings, &FileSet::new(), pki::Scope::Unfit).await?;
    kubelet::check(&session, &target).await?;
    kubelet::warn_of_old_runtime(&session).await;
    target.keep_config(agent, config)?;
    let changes = Changes::toward(&agent.host, &target)?.with_components(&target);
    // kubeadm's join wrote the kubelet's files, so there is no record by which to tell an edit. They are kept all the same.
    let edited =
        changes.edited.iter().filter(|path| !path.starts_with(paths::KUBELET_DIR)).cloned().collect::<Vec<_>>();
    changes::confirm_edits(agent, &edited, &changes)?;
    let mut plan = Plan::new("upgrade");
    if !changes.is_empty() || resuming {
        plan = plan
            .then([Step::ApplySysctls, Step::PullImages])
            .then(drain.then_some(Step::Drain))
            .then([Step::SaveRollback(changes.clone())])
            .then([Step::Swap(changes.clone())])
            .then([Step::AwaitKubelet])
            .then([Step::Commit])
            .then([Step::Uncordon]);
    }
    let report = Work::new(&session, &staging, Some(&target)).run(&plan, None).await?;
    say_if_kubelet_is_due(&session).await;
    let report = Report { diff: if agent.options.dry_run { changes.diff() } else { String::new() }, ..report };
    Ok(report.saying(format!("{} is up to date.", session.settings.node.name), "This host is up to date already."))
}

/// A kubelet must never be newer than any API server, so a worker waits for a rollout that is under way.
async fn await_control_plane(session: &Session<'_>, running: Version) -> Result<()> {
    let (wanted, began) = (session.settings.kubernetes_version, std::time::Instant::now());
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
    let line = format!("kubernetesVersion: {wanted}");
    Ok(reached
        .await
        .map_err(|error| Refusal::StepFirst { why: format!("the control plane goes first ({error:#})"), line })?)
}
