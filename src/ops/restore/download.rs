//! From the repository to a snapshot of the chosen moment in staging. It only reads, and contacts only the repository.

use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;

use super::{
    Request,
    decide::Resume,
    keys::Keys,
    moment::{self, Chosen},
};
use crate::{
    backup::{Contents, Entry, SNAPSHOT_FILE, stream::Moment},
    config::paths,
    fleet::Catalog,
    host::{Host, Staging},
    node::{Replay, Restoring, require_room},
};

pub struct Download {
    pub staging: Staging,
    pub entry: Entry,
    pub contents: Contents,
    /// `None` for a backup as it is.
    pub moment: Option<Moment>,
    pub keys: Keys,
    pub restoring: Restoring,
}

impl Download {
    pub fn snapshot(&self) -> PathBuf {
        self.staging.path().join(SNAPSHOT_FILE)
    }

    pub fn reached(&self) -> Moment {
        self.moment.unwrap_or(Moment::of(&self.entry))
    }

    /// When the cluster had this data, if that is known.
    pub fn time(&self) -> Option<Timestamp> {
        self.moment.map(|moment| moment.time).or((self.restoring.replay == Replay::Nothing).then_some(self.entry.time))
    }
}

pub async fn download(
    host: &Host,
    catalog: &Catalog,
    chosen: &Chosen,
    request: &Request,
    resume: &Resume,
) -> Result<Download> {
    let staging = host.stage()?;
    // A replay writes a second snapshot beside the first.
    let copies = if chosen.replay == Replay::Nothing { 1 } else { 2 };
    require_room(host, paths::STATE, chosen.backups.first().and_then(|entry| entry.bytes).unwrap_or(0) * copies)?;
    let (entry, contents) = chosen.fetch(catalog, &staging).await?;
    let placed = match resume {
        Resume::Finish(earlier) if (&earlier.backup, earlier.replay) == (&entry.id, chosen.replay) => Some(earlier),
        _ => None,
    };
    let moment = match placed {
        // Only for the report, so a stream that has been damaged since does not keep the control plane down.
        Some(earlier) => Box::pin(chosen.announce(catalog, entry, &contents, earlier.reached)).await.unwrap_or(None),
        None => Box::pin(chosen.announce(catalog, entry, &contents, None)).await?,
    };
    let keys = Keys::find(resume.keys(&entry.id, request), host, catalog, entry, &contents, &staging).await?;
    let restoring = Restoring {
        backup: entry.id.clone(),
        replay: chosen.replay,
        reached: placed.map_or(moment.map(|it| it.revision), |it| it.reached),
        keeps_keys: keys.of_today().is_some(),
        keep: chosen.keep.clone().unwrap_or_else(|| request.keep.iter().map(ToString::to_string).collect()),
    };
    let is_in_place = matches!(resume, Resume::Finish(earlier) if *earlier == restoring);
    if let Some(moment) = moment.filter(|_| !is_in_place) {
        Box::pin(moment::replay(catalog, &contents, staging.path(), moment)).await?;
    }
    Ok(Download { staging, entry: entry.clone(), contents, moment, keys, restoring })
}
