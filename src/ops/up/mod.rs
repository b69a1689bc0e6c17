//! `up`: whichever of bootstrap, join and restore this host needs, or nothing.

mod decide;

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::join_all;

use self::decide::{Decision, Facts, Outside};
use super::{
    Agent, Refusal, Report,
    backup::{Shelf, shelf},
    bootstrap, join, leave, recover,
    refusal::require,
    restore,
    session::{Session, api_answers, etcd_port},
    start, upgrade,
};
use crate::{
    backup::Choice,
    cluster::ticket::Ticket,
    config::{Endpoint, Role},
    engine::{events, wait_for},
    host::network::Port,
    pki,
};

pub async fn run(agent: &Agent, ticket: Option<&Ticket>) -> Result<Report> {
    agent.claim_host()?;
    if ticket.is_some_and(|ticket| ticket.role == Role::Worker)
        || (ticket.is_some() && agent.config_if_any()?.is_none())
    {
        return when_the_cluster_answers(agent, ticket).await;
    }
    let session = Session::open(agent)?;
    let settings = &session.settings;
    let is_known = settings.node.listed || agent.identity()?.role.is_some() || ticket.is_some();
    require(is_known || !session.local()?.is_blank(), || Refusal::UnknownHost)?;
    if settings.node.role == Role::Worker {
        return match session.local()?.is_resuming("upgrade") {
            true => upgrade::run(agent, false).await,
            false => join::run(agent, ticket).await,
        };
    }

    let began = Instant::now();
    let (mut quiet_since, mut last_shelf, mut said) = (began, None, String::new());
    loop {
        let mut facts = observe(&session, ticket.is_some()).await?;
        // Any sign of life, any doubt and any new backup start the grace period afresh.
        if !facts.outside.is_deserted()
            || last_shelf.replace(facts.shelf.clone()).is_some_and(|last| last != facts.shelf)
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
        if decision != Decision::Wait {
            match act(&session, decision, ticket).await.map_err(|error| error.downcast::<Refusal>()) {
                Ok(report) => return Ok(report),
                Err(Ok(passing)) if may_pass(&passing) => {
                    agent.unlock_cluster().await;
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
            return Err(refusal.unwrap_or(Refusal::CannotTell(why)).into());
        }
        let least = Duration::from_millis(if refusal.is_some() { 2000 } else { 300 });
        tokio::time::sleep((began.elapsed() / 30).clamp(least, Duration::from_secs(10))).await;
    }
}

/// Refusals that other hosts, coming up at the same time, may be about to remove.
fn may_pass(refusal: &Refusal) -> bool {
    use Refusal::*;
    matches!(
        refusal,
        NoCluster(_)
            | NoQuorum(_)
            | Ailing(_)
            | LearnerSyncing(_)
            | ClusterExists(_)
            | MemberAnswers(_)
            | RepositoryUnknown(_)
    )
}

/// For a host that only a ticket tells anything.
async fn when_the_cluster_answers(agent: &Agent, ticket: Option<&Ticket>) -> Result<Report> {
    if let Some(server) = ticket.map(Ticket::server).transpose()? {
        let answers = async || Ok(require(api_answers(&server).await, || Refusal::NoCluster(server.to_string()))?);
        let waited = wait_for("the cluster", Duration::from_secs(600), answers).await;
        waited.map_err(|error| Refusal::CannotTell(format!("{error:#}")))?;
    }
    join::run(agent, ticket).await
}

async fn act(session: &Session<'_>, decision: Decision, ticket: Option<&Ticket>) -> Result<Report> {
    let agent = session.agent;
    match decision {
        Decision::Start => start::run(session, "up").await,
        Decision::Join => join::run(agent, ticket).await,
        Decision::Bootstrap => bootstrap::run(agent, true).await,
        Decision::Restore => {
            restore::run(agent, restore::Request { choice: Choice::Newest, cluster: None, replace: false }).await
        }
        Decision::Recover => recover::run(agent).await,
        Decision::Upgrade => upgrade::run(agent, false).await,
        Decision::Leave => leave::leave(agent, Default::default()).await,
        Decision::StayOut | Decision::Wait => {
            Ok(Report::idle("up", "This host has left the cluster; `agent join` brings it back."))
        }
    }
}

async fn observe(session: &Session<'_>, has_ticket: bool) -> Result<Facts> {
    let (settings, local) = (&session.settings, session.local()?);
    let own = &settings.node;
    let mut facts = Facts {
        is_first: settings.control_planes().next().is_some_and(|first| own.listed && first.name == own.name),
        has_ticket,
        outside: Outside::default(),
        clusters: Vec::new(),
        shelf: Shelf::NotConfigured,
        quiet_for: Duration::ZERO,
        local,
    };
    if facts.local.owner().is_some() && session.has_credentials() {
        // An expired CA must not hide behind "nothing answers".
        pki::check_authorities(&session.credentials, jiff::Timestamp::now())?;
        session.discover().await;
        facts.clusters = session.survey().await?.clusters;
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
        vacant: count(Port::Closed) + 1,
        listed: others.len() + 1,
    };
    // restic is slow to open a repository, so it is asked only when its answer counts.
    if !has_ticket && (facts.outside.api || facts.is_first) {
        facts.shelf = shelf(session).await;
    }
    Ok(facts)
}
