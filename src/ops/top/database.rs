//! etcd's database as a file: a member's snapshot, or the file of this host's stopped member.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::tally::{Tally, Usage, size};
use crate::{
    archive::outline::Opener,
    backup::SNAPSHOT_FILE,
    base::{first_line, refuse},
    etcd::{
        Cluster, data,
        snapshot::keys::{self, History, Seen},
    },
    fleet::Session,
    host::Staging,
};

pub struct Database {
    pub path: PathBuf,
    /// In words.
    pub source: String,
    /// `None` if no member answers.
    pub cluster: Option<Cluster>,
    _staging: Option<Staging>,
}

impl Database {
    /// A snapshot needs neither a quorum nor a write, so an alarm does not stop it.
    pub async fn find(session: &Session) -> Result<Self> {
        let silence = match session.cluster().await {
            Ok(cluster) => return Self::of_member(session, cluster).await,
            Err(error) => first_line(&error),
        };
        let file = data::database(&session.settings.etcd.data_dir);
        // The file of a running etcd changes while it is read, and a silent one may be running.
        if !session.host().exists(&file)? || !session.is_own_member_down().await {
            refuse!(
                "`top` needs a member of etcd that answers, or a control-plane host whose etcd is stopped: {silence}"
            );
        }
        let source = format!("{}, as no member answers", file.display());
        Ok(Self { path: session.host().locate(file)?, source, cluster: None, _staging: None })
    }

    async fn of_member(session: &Session, cluster: Cluster) -> Result<Self> {
        let own = session.own_member(&cluster).map(|own| own.id);
        let answering = cluster.voters().filter_map(|member| Some((member, member.status.as_ref()?)));
        let best = answering.max_by_key(|(member, status)| (status.serving, Some(member.id) == own));
        let (member, status) = best.context("no voting member of etcd answers")?;
        let staging = session.host().stage_with_room(status.size)?;
        let path = staging.path().join(SNAPSHOT_FILE);
        session.etcd()?.save_snapshot(&status.url, &path).await.with_context(|| {
            format!(
                "cannot copy etcd's database of {} MiB; if this disk is full, set TMPDIR to another",
                status.size >> 20
            )
        })?;
        Ok(Self {
            path,
            source: format!("etcd on {}", member.label()),
            cluster: Some(cluster),
            _staging: Some(staging),
        })
    }
}

/// Adds what the file holds, and its revisions after `writes_after` as writes.
pub fn read(path: &Path, opener: &Opener, writes_after: i64, tally: &mut Tally) -> Result<()> {
    let mut seen = Seen::default();
    keys::changes(path, |_, change| {
        let written = if change.mod_revision > writes_after { Usage::of_write(&change) } else { Usage::default() };
        let usage = match seen.is_current(&change) {
            true => Usage { keys: 1, bytes: size(&change), ..written },
            false => Usage { old_bytes: size(&change), ..written },
        };
        tally.add(opener, &change, usage);
        Ok(true)
    })
}

/// Every revision after this one is in the file.
pub fn compacted_at(path: &Path) -> Result<i64> {
    History::open(path)?.compacted_at()
}
