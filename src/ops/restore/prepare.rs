//! Gets and checks all that the plan needs. It changes nothing outside staging.

use anyhow::{Context, Result};

use super::{
    Request,
    decide::{self, HostData, Resume},
    download::{Download, download},
    keys::Keys,
    moment::{self, Chosen},
    observe::Observed,
    others,
    plan::{Prepared, Source},
    source, succession, target,
    undo::{self, Compared, Outcome},
};
use crate::{
    backup::{Choice, timeline::Timeline},
    base::{Refusal, clock, events, refuse},
    etcd::{data, snapshot, tools::Job},
    fleet::{Session, refusals},
    kubeadm::static_pod::{API_SERVER, ETCD, StaticPod},
    node::{Agent, Restoring, Wanted, as_stored, fixed, require_room, running, target::Target},
    pki,
    steps::{self, Install, Origin},
};

pub async fn from_backup(agent: &Agent, request: &Request, observed: &Observed, resume: &Resume) -> Result<Prepared> {
    let (host, catalog) = (&agent.host, &observed.catalog);
    let chosen = choose(observed, request, resume).await?;
    let lookout = observed.config.as_deref().and_then(|config| others::look_out(agent, config).ok());
    let download = download(host, catalog, &chosen, request, resume).await?;

    let as_written = match observed.config.clone() {
        Some(config) => config,
        None => source::config(catalog, &download.contents, &download.staging).await?,
    };
    let config = source::as_made(agent, as_written.clone(), &download.contents, &download.snapshot())?;
    let mut session = target::session(agent, &config, &download).await?;
    let local = session.local()?;
    let attempt = resume.attempt(|earlier| *earlier == download.restoring);
    let origin = match decide::host_data(&local, attempt, request)? {
        HostData::Placed if keeps_placed_data(&session, request).await? => Origin::Placed,
        _ => Origin::Backup { highest_revision: catalog.highest_revision() },
    };
    let is_new = !matches!(origin, Origin::Placed);
    let comparing = async { if is_new { Box::pin(undo::compare(host, observed, &download)).await } else { Ok(None) } };
    let (other_member, target, compared) =
        tokio::join!(others::other_member(&session, lookout), target::target(&session, &download), comparing);
    if is_new {
        if let Some(at) = other_member.filter(|_| !(request.others_will_stop && agent.options.dry_run)) {
            // The operator wants to know what would be undone before the cluster is stopped for it.
            compared
                .iter()
                .flatten()
                .filter(|_| agent.options.dry_run)
                .for_each(|it| events::note(it.undo().to_string()));
            refuse!(refusals::member_answers(&at));
        }
        check_new_data(&session, &download, request)?;
    }
    let mut target = target?;
    check_target(&session, &download, &target, &origin).await?;
    let outcome = amend(&session, observed, &download, &target, compared?).await?;
    target.keep_config(host, &config)?;
    target.permissions = download.contents.permissions(host)?;
    session.credentials = target.material.clone();
    Ok(Prepared {
        install: Install::observe_for_restore(&session, &target).await?,
        timeline: match origin {
            Origin::Placed => interrupted_timeline(observed),
            _ => Some(succession::new_timeline(&session, observed, &download)),
        },
        is_other_config: fixed::uploads(&download.contents.files) != fixed::uploads(&target.files),
        brings_retired_keys: matches!(download.keys, Keys::Retired),
        source: Source::Backup { moment: download.moment, time: download.time() },
        restoring: download.restoring,
        staging: download.staging,
        config: as_written,
        session,
        target,
        local,
        origin,
        outcome,
    })
}

/// The host is checked before a download that may take minutes, and again after it.
pub async fn choose(observed: &Observed, request: &Request, resume: &Resume) -> Result<Chosen> {
    let chosen = moment::choose(observed, request, resume).await?;
    let entry = chosen.backups.first().context("there is no backup")?;
    events::note(format!("backup {} of {} is {} old", entry.short_id(), entry.cluster, clock::age(entry.time)));
    if let Some(local) = &observed.facts.local {
        let attempt = resume.attempt(|earlier| chosen.backups.iter().any(|entry| entry.id == earlier.backup));
        decide::host_data(local, attempt, request)?;
    }
    Ok(chosen)
}

/// Puts what is kept and protected into the snapshot, which may then be too large for the disk or the quota.
pub async fn amend(
    session: &Session,
    observed: &Observed,
    download: &Download,
    target: &Target,
    compared: Option<Compared>,
) -> Result<Option<Outcome>> {
    let (host, snapshot) = (session.host(), download.snapshot());
    let Some(compared) = compared else { return Ok(None) };
    let outcome = compared.amend(host, target, observed.catalog.highest_revision()).await?;
    if outcome.is_amended {
        require_room(host, &session.settings.etcd.data_dir, std::fs::metadata(&snapshot)?.len())?;
        source::check_quota(&snapshot, &download.contents, target)?;
    }
    Ok(Some(outcome))
}

fn interrupted_timeline(observed: &Observed) -> Option<Timeline> {
    observed.facts.interrupted.as_ref()?.timeline().cloned()
}

async fn keeps_placed_data(session: &Session, request: &Request) -> Result<bool> {
    match steps::check_placed_data(session).await {
        Err(damaged) if request.replace && damaged.is::<Refusal>() => Ok(false),
        checked => checked.map(|()| true),
    }
}

/// Whether the snapshot can take the place of the host's data.
fn check_new_data(session: &Session, download: &Download, request: &Request) -> Result<()> {
    let (host, etcd, snapshot) = (session.host(), &session.settings.etcd, download.snapshot());
    data::require_movable(host, etcd.into())?;
    require_room(host, &etcd.data_dir, std::fs::metadata(&snapshot)?.len())?;
    check_keys(session, download, request)
}

pub fn check_keys(session: &Session, download: &Download, request: &Request) -> Result<()> {
    source::check_keys(session, &download.snapshot(), &download.contents, matches!(request.choice, Choice::Id(_)))
}

/// Whether the files that the host will get fit the data.
pub async fn check_target(session: &Session, download: &Download, target: &Target, origin: &Origin) -> Result<()> {
    let (contents, snapshot, unpacks) = (&download.contents, download.snapshot(), !matches!(origin, Origin::Placed));
    // A component may bring etcdutl, and then the step that unpacks checks it.
    if unpacks && target.components.is_empty() {
        Job::Unpack.find(snapshot::cluster_version(&snapshot).ok()).await?;
    }
    fixed::check_data(|name| Ok(StaticPod::among(&contents.files, name).ok()), target)?;
    if unpacks {
        source::check_quota(&snapshot, contents, target)?;
    }
    source::warn_of_other_pods(session.host(), contents, target)
}

/// From the data and the files that an interrupted restore has put on the host.
pub async fn from_host(agent: &Agent, observed: &Observed, restoring: Restoring) -> Result<Prepared> {
    let (host, staging) = (&agent.host, agent.host.stage()?);
    let as_written = observed.config.clone().ok_or_else(Wanted::missing)?;
    let mut config = as_written.clone();
    if running::pod(host, API_SERVER)?.is_some_and(|pod| pod.flag("encryption-provider-config").is_none()) {
        config = as_stored::without_encryption(agent, config)?;
    }
    let mut session = Session::new(agent, agent.current_settings(&config)?, pki::read(host)?)?;
    steps::check_placed_data(&session).await?;
    let etcd = running::pod(host, ETCD)?;
    let mut target = steps::lone_member(&session, &staging, etcd.as_ref().and_then(|pod| pod.images().next())).await?;
    fixed::check_member(|name| running::pod(host, name), &target)?;
    target.keep_config(host, &config)?;
    session.credentials = target.material.clone();
    Ok(Prepared {
        install: Install::observe_for_restore(&session, &target).await?,
        local: session.local()?,
        origin: Origin::Placed,
        timeline: interrupted_timeline(observed),
        is_other_config: true,
        brings_retired_keys: false,
        outcome: None,
        source: Source::Host,
        config: as_written,
        session,
        staging,
        target,
        restoring,
    })
}
