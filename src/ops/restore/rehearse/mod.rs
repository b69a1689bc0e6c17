//! `restore --rehearse`: a restore on a spare host that the cluster and the repository never notice.
//!
//! It chooses, downloads and checks as a real restore does. Then the data goes into a folder of its own, and the
//! cluster's keys and manifests are dropped.

mod plan;
mod programs;
mod spare;
mod summary;

use anyhow::Result;
use tokio::time::Instant;

use self::plan::Prepared;
use super::{
    Request,
    decide::Resume,
    download::{Download, download},
    keys::{self, Keys},
    observe::observe,
    prepare, source, target, undo,
};
use crate::{
    base::events,
    config::paths,
    driver::{Proposal, Report, drive},
    etcd::{snapshot, tools::Job},
    fleet::Session,
    host::links::Link,
    node::{Admission, Agent, Command, Wanted, config_among, rehearsal::Measured, require_room, target::Target},
    steps::{Install, Origin},
};

/// For etcd, the API server and the image that each is taken from.
const ROOM_FOR_PROGRAMS: u64 = 400 << 20;

pub async fn rehearse(agent: &Agent, request: Request) -> Result<Report> {
    drive(agent, Command::Rehearse, async |admission| propose(agent, &request, admission).await).await
}

async fn propose(agent: &Agent, request: &Request, admission: Admission) -> Result<Proposal> {
    spare::check(&spare::observe(agent, Wanted::if_any(agent)?.as_deref())?)?;
    let began = Instant::now();
    let observed = observe(agent, request, admission).await?;
    let chosen = prepare::choose(&observed, request, &Resume::Nothing).await?;
    let download = Box::pin(download(&agent.host, &observed.catalog, &chosen, request, &Resume::Nothing)).await?;
    let downloaded = began.elapsed();

    let config = observed.config.clone().map_or_else(|| config_among(&download.contents.files), Ok)?;
    // The backup's config may name another folder for etcd's data.
    spare::check(&spare::observe(agent, Some(&config))?)?;
    let (session, target) = Box::pin(prepare_host(agent, config, &download, request)).await?;
    let compared = Box::pin(undo::compare(&agent.host, &observed, &download)).await?;
    let highest = observed.catalog.highest_revision();
    let undo = match compared {
        Some(compared) => Some(Box::new(compared.amend(&agent.host, &target, highest).await?.undo)),
        None => None,
    };
    undo.iter().filter(|_| !agent.options.dry_run).for_each(|undo| events::note(undo.to_string()));
    let prepared = began.elapsed() - downloaded;
    let measured =
        Measured { download: downloaded.as_secs_f64(), prepare: prepared.as_secs_f64(), ..Measured::default() };
    plan::plan(Prepared { agent: agent.clone(), settings: session.settings, target, download, measured, undo })
}

/// Makes, in memory and in staging, the files that a real restore would put on this host, and checks them as it would.
async fn prepare_host(
    agent: &Agent,
    config: Wanted,
    download: &Download,
    request: &Request,
) -> Result<(Session, Target)> {
    let (contents, snapshot) = (&download.contents, download.snapshot());
    let config = source::as_made(agent, config, contents, &snapshot)?;
    let mut session = target::session(agent, &config, download).await?;
    excuse_spare_host(&mut session)?;
    if matches!(download.keys, Keys::Retired) {
        events::warn(format!("in a real restore, {}", keys::OTHER_KEYS));
    }
    require_room(&agent.host, paths::STATE, std::fs::metadata(&snapshot)?.len() + ROOM_FOR_PROGRAMS)?;
    prepare::check_keys(&session, download, request)?;
    // No component is installed, so none can bring it.
    Job::Unpack.find(snapshot::cluster_version(&snapshot).ok()).await?;
    let target = target::target(&session, download).await?;
    prepare::check_target(&session, download, &target, &Origin::Backup { highest_revision: 0 }).await?;
    Install::observe(&session, &target).await?;
    Ok((session, target))
}

/// A spare host may be on another network and lack etcd's volume. The rehearsal needs neither.
fn excuse_spare_host(session: &mut Session) -> Result<()> {
    let warn = |why: String| events::warn(format!("a real restore on this host would be refused: {why}"));
    if let Err(refusal) = session.local()?.require_data_in_sight() {
        warn(refusal.to_string());
    }
    let own = session.settings.node.address;
    if let Some(Err(error)) = session.settings.virtual_ip.take().map(|address| Link::toward(address, own)) {
        warn(format!("{error:#}"));
    }
    Ok(())
}
