//! `up`: whichever of bootstrap, join and restore this host needs, or nothing.

mod decide;

use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::join_all;
use tokio::time::Instant;

use self::decide::{Facts, Outside};
use crate::{
    base::{Refusal, clock, events, refuse_unless, wait_for},
    cluster::ticket::Ticket,
    config::{Endpoint, Role},
    driver::Report,
    fleet::{
        BackupState, Diagnosis, Session,
        probes::{api_answers, etcd_port},
        refusals,
    },
    host::network::Port,
    node::{Agent, Intent, Wanted},
    pki,
};

pub use self::decide::Decision;

/// It only chooses. `act` runs the chosen operation.
pub async fn run(
    agent: &Agent,
    ticket: Option<&Ticket>,
    act: impl AsyncFn(Decision) -> Result<Report>,
) -> Result<Report> {
    agent.claim_host()?;
    if let Some(ticket) = ticket
        && (ticket.role == Role::Worker || Wanted::if_any(agent)?.is_none())
    {
        await_cluster(&ticket.server()?).await?;
        return act(Decision::Join).await;
    }
    if Diagnosis::worker_without_config(agent)?.is_some() {
        return act(Decision::Join).await;
    }
    let mut session = Session::open(agent)?;
    let local = session.local()?;
    if local.is_blank() {
        session = Session::new(agent, agent.current_settings(&*Wanted::read(agent)?)?, session.credentials)?;
    }
    let settings = &session.settings;
    refuse_unless!(
        settings.node.listed || agent.identity()?.role.is_some() || ticket.is_some() || !local.is_blank(),
        "this host is not under `nodes` in the config; say what it is with --role, or which entry with --node"
    );
    if settings.node.role == Role::Worker {
        let is_upgrading = matches!(local.intent(), Some(Intent::Upgrade { .. }));
        return act(if is_upgrading { Decision::Upgrade } else { Decision::Join }).await;
    }

    let began = Instant::now();
    let (mut quiet_since, mut last_backups, mut said) = (began, None, String::new());
    loop {
        let mut facts = observe(&session, ticket.is_some()).await?;
        // Any sign of life, any doubt and any new backup start the grace period afresh.
        if !facts.outside.rules_out_a_cluster()
            || last_backups.replace(facts.backups.clone()).is_some_and(|last| last != facts.backups)
        {
            quiet_since = Instant::now();
        }
        facts.quiet_for = quiet_since.elapsed();
        let (decision, mut why) = decide::decide(&facts, &settings.recovery)?;
        if why != said {
            events::note(&why);
            said.clone_from(&why);
        }
        let mut refusal = None;
        if decision == Decision::StayOut {
            return Ok(Report::idle("up", "This host has left the cluster; `agent join` brings it back."));
        }
        if decision != Decision::Wait {
            match act(decision).await.map_err(|error| error.downcast::<Refusal>()) {
                Ok(report) => return Ok(report),
                Err(Ok(passing)) if passing.is_temporary => {
                    why = passing.to_string();
                    events::note(format!("not yet: {why}"));
                    refusal = Some(passing);
                }
                Err(Ok(refusal)) => return Err(refusal.into()),
                Err(Err(error)) => return Err(error),
            }
        }
        if agent.options.dry_run {
            return Ok(Report { dry_run: true, ..Report::idle("up", format!("Dry run: it would wait, as {why}.")) });
        }
        // Those that wait for a restore must outlast its grace period.
        let grace = if settings.recovery.auto_restore { settings.recovery.restore_grace } else { Duration::ZERO };
        if began.elapsed() > settings.recovery.patience + grace {
            return Err(refusal.unwrap_or_else(|| refusals::cannot_tell(why)).into());
        }
        let least = Duration::from_millis(if refusal.is_some() { 2000 } else { 300 });
        tokio::time::sleep((began.elapsed() / 30).clamp(least, Duration::from_secs(10))).await;
    }
}

/// For a host that only a ticket tells anything.
async fn await_cluster(server: &Endpoint) -> Result<(), Refusal> {
    let answers = async || if api_answers(server).await { Ok(()) } else { bail!("no API server answers at {server}") };
    wait_for("the cluster", Duration::from_secs(600), answers)
        .await
        .map_err(|error| refusals::cannot_tell(format!("{error:#}")))
}

async fn observe(session: &Session, has_ticket: bool) -> Result<Facts> {
    let (settings, local) = (&session.settings, session.local()?);
    let own = &settings.node;
    let mut facts = Facts {
        is_first: settings.control_planes().next().is_some_and(|first| own.listed && first.name == own.name),
        has_ticket,
        outside: Outside::default(),
        clusters: Vec::new(),
        revision_on_disk: None,
        backups: BackupState::NotConfigured,
        quiet_for: Duration::ZERO,
        local,
    };
    if decide::resumes_install(&facts) {
        return Ok(facts);
    }
    if facts.local.owner().is_some() && session.has_credentials() {
        // An expired CA must not hide behind "nothing answers".
        pki::check_authorities(&session.credentials, clock::now())?;
        session.discover().await;
        facts.clusters = session.survey().await?.clusters;
        if facts.clusters.iter().all(|cluster| facts.local.owner().is_some_and(|own| own.cluster != cluster.id)) {
            facts.revision_on_disk = Some(session.revision_on_disk()?);
        }
        return Ok(facts);
    }
    let others = Vec::from_iter(settings.control_planes().filter(|node| node.name != own.name));
    let servers = Vec::from_iter(others.iter().map(|node| Endpoint::new(&node.host, settings.api_server.port)));
    let (ports, apis) = tokio::join!(
        join_all(others.iter().map(|node| etcd_port(&node.etcd_host))),
        join_all(servers.iter().chain([&settings.endpoint]).map(api_answers)),
    );
    let count = |state| ports.iter().filter(|port| **port == state).count();
    facts.outside = Outside {
        api: apis.contains(&true),
        etcd: count(Port::Open) > 0,
        without_etcd: count(Port::Closed) + 1,
        listed: others.len() + 1,
    };
    // restic is slow to open a repository, so it is asked only when its answer counts.
    if !has_ticket && facts.outside.api {
        facts.backups = BackupState::read_while_waiting(session).await;
    } else if !has_ticket && facts.is_first {
        facts.backups = BackupState::read(session).await;
    }
    Ok(facts)
}
