//! Joining a worker. It never gets a CA key, and needs no repository.

use std::{path::Path, time::Duration};

use anyhow::{Result, bail, ensure};
use secrecy::ExposeSecret;

use super::observe::check_clock;
use crate::{
    base::{Usage, refuse_unless, wait_for},
    cluster::{
        Api,
        ticket::{self, Ticket},
    },
    config::{Config, Identity, Role, paths},
    driver::{Plan, Proposal, Recovery, Step, Work},
    fleet::{Session, refusals},
    host::{File, FileSet, Host, services::KUBELET},
    kubeadm::{minor, render},
    node::{
        Agent, Intent, Wanted,
        changes::Changes,
        identity,
        inspection::{self, Purpose},
        kubelet,
        state::HostState,
        target::Target,
    },
    pki, steps,
};

/// Kubernetes marks a Node NotReady after 50 s of silence, counted from the start of its controller.
const NODE_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn join(agent: &Agent, own_config: Option<Wanted>, ticket: &Ticket) -> Result<Proposal> {
    let config = match &own_config {
        Some(config) => Config::clone(config),
        None => Config::minimal(ticket.cluster_name.as_deref().unwrap_or("kubernetes"), &ticket.endpoint)?,
    };
    let identity = Identity { role: Some(Role::Worker), ..agent.identity()? };
    let settings = |version| config.settings(&identity, version);
    let mut session = Session::new(agent, settings(minor::NEWEST_TESTED)?, pki::read(&agent.host)?)?;
    let local = session.local()?;
    refuse_unless!(local.is_blank(), refusals::not_blank());
    let resumes = local.intent() == Some(&Intent::Join);
    let own_ca = session.credentials.get(Path::new(paths::CA_CERT)).map(|ca| pki::ca_pins(&ca.content)).transpose()?;
    refuse_unless!(
        own_ca.as_ref().is_none_or(|pins| pins.iter().any(|pin| ticket.ca_pins.contains(pin))),
        refusals::not_blank()
    );
    if own_ca.is_some() && !resumes && is_registered(&session).await.is_ok() {
        return rejoin(session, false).await;
    }

    let (_, api) = ticket.verify().await?;
    check_clock(&api).await?;
    let running = api.version().await?;
    session.settings = settings(config.version_after(running))?;
    let own = session.settings.kubernetes_version;
    refuse_unless!(own.minor == running.minor, refusals::other_kubernetes(running, own));

    if !agent.host.exists(paths::KUBELET_CLIENT)? {
        await_free_name(&session, &api).await?;
    }

    identity::pin_name(&agent.host, &mut session.settings)?;
    let staging = agent.host.stage()?;
    let mut target = Target::prepare(agent, &staging, &session.settings, &FileSet::new(), pki::Scope::Unfit).await?;
    // Without a config of its own, the host cannot tell what the cluster's kubelet config allows.
    if own_config.is_some() {
        kubelet::check(&agent.host, &session.settings, &target).await?;
        inspection::require_fit(&agent.host, &session.settings, Purpose::Join).await?;
    }
    // kubeadm writes the kubelet's files itself, from the cluster's records; and a config made up from a ticket would
    // later pass for the cluster's.
    target.files.retain(|path, _| !path.starts_with(paths::KUBELET_DIR));
    if let Some(config) = &own_config {
        target.keep_config(&agent.host, config)?;
    }
    let join_config = render::join_config(&session.settings, ticket.token.expose_secret(), &ticket.ca_pins)?;
    let plan = Plan::new("join")
        .then(
            (!target.components.is_empty()).then(steps::install_components).into_iter().chain([steps::apply_sysctls()]),
        )
        .then([steps::write_files(Changes::toward(&agent.host, &target)?)])
        .then([join_worker(join_config, own_ca.is_some() || resumes, api)])
        .then(own_config.is_some().then(record_kubelet_files))
        .then([steps::service()]);
    let done = format!("{} has joined as a worker.", session.settings.node.name);
    Ok(Proposal::journalled(plan, Work::toward(session, staging, target)).saying(done, ""))
}

/// kubeadm refuses the name of a Node that is Ready. A rebuilt host's own Node is that for a while, also after a restore.
async fn await_free_name(session: &Session, by_ticket: &Api) -> Result<()> {
    let name = &session.settings.node.name;
    let is_free = async || {
        // If the token may not read Nodes, kubeadm decides.
        ensure!(!matches!(by_ticket.node(name).await, Ok(Some(node)) if node.ready), "it is Ready");
        Ok(())
    };
    let limit = session.settings.recovery.patience.min(NODE_TIMEOUT);
    refuse_unless!(
        wait_for(&format!("the earlier Node {name} to become NotReady"), limit, is_free).await.is_ok(),
        "the cluster has a Node {name} that is Ready, so another host uses this name. Give this host another name, \
         or stop the kubelet on that one"
    );
    Ok(())
}

async fn is_own_node_ready(session: &Session) -> Result<bool> {
    Ok(session.api().await?.node(&session.settings.node.name).await?.is_some_and(|node| node.ready))
}

async fn is_registered(session: &Session) -> Result<bool> {
    Ok(session.api().await?.node(&session.settings.node.name).await?.is_some())
}

/// By its own certificate. One that a restored cluster does not know only has to register again.
pub async fn rejoin(session: Session, wrong_ticket: bool) -> Result<Proposal> {
    refuse_unless!(!wrong_ticket, refusals::not_control_plane("that ticket"));
    let needs_ticket = || {
        Usage("a worker joins by ticket: run `agent ticket` on a control-plane host, and pass it with --ticket".into())
    };
    ensure!(session.host().exists(paths::KUBELET_CONF)?, needs_ticket());
    let service = steps::is_service_due(session.host(), &session.settings).await?.then(steps::service);
    let is_kubelet_down = !session.host().services()?.is_running(KUBELET).await?;
    let registered =
        wait_for("the cluster", session.settings.recovery.patience, async || is_registered(&session).await);
    let sysctls = steps::changed_sysctl(&session).map(|_| steps::apply_sysctls());
    let mut plan = Plan::new("join").then(sysctls).then(service);
    if registered.await.map_err(|error| refusals::cannot_tell(format!("{error:#}")))? && !is_kubelet_down {
        let done = format!("{} is a worker of this cluster already.", session.settings.node.name);
        return Ok(match plan.is_empty() {
            true => Proposal::idle("join", done),
            false => Proposal::unjournalled(plan, Work::new(session)?).saying(done, ""),
        });
    }
    plan = plan.then([restart_kubelet()]).then([steps::await_kubelet()]);
    let done = format!("{} has registered again.", session.settings.node.name);
    Ok(Proposal::unjournalled(plan, Work::new(session)?).saying(done, ""))
}

/// So that an edit by hand shows.
fn record_kubelet_files() -> Step {
    Step::new("record-files", "record the kubelet's files", Recovery::Keep, async |Work { session, .. }| {
        let mut state = HostState::load(session.host())?;
        for path in [paths::KUBELET_CONFIG, paths::KUBELET_FLAGS] {
            if let Some(file) = session.host().read(path)? {
                state = state.with_file(path.into(), &file.content);
            }
        }
        state.save(session.host())
    })
}

fn restart_kubelet() -> Step {
    Step::new("restart-kubelet", "restart the kubelet, which registers the Node", Recovery::Keep, async |work| {
        work.session.host().services()?.restart(KUBELET).await
    })
}

/// `config` has the token, so it goes no further than staging.
fn join_worker(config: File, in_use: bool, by_ticket: Api) -> Step {
    Step::new("join-worker", "join as a worker", Recovery::Keep, async move |work| {
        let (host, target, ignored) =
            (work.session.host(), work.target()?, steps::ignored_checks(&work.session, in_use));
        // An interrupted run got this far, and kubeadm would now refuse the host's own Node.
        if in_use && is_own_node_ready(&work.session).await.unwrap_or(false) {
            host.remove(paths::BOOTSTRAP_KUBELET_CONF)?;
            return host.services()?.enable(KUBELET).await;
        }
        tokio::select! {
            joined = target.kubeadm.join_worker(&target.input, &config, &ignored) => joined?,
            () = ticket_ends_too_soon(host, &by_ticket) => {
                bail!("{} before the kubelet had its certificate; join again with a new one from `agent ticket`", ticket::ENDED)
            }
        }
        steps::set_access(host, &work.session.settings)?;
        host.services()?.enable(KUBELET).await
    })
}

/// kubeadm would go on trying a dead token for five minutes, in silence.
async fn ticket_ends_too_soon(host: &Host, by_ticket: &Api) {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let ended = matches!(ticket::admits(by_ticket).await, Ok(false));
        if ended && matches!(host.exists(paths::KUBELET_CLIENT), Ok(false)) {
            return;
        }
    }
}
