//! etcd's database as a file: a member's snapshot, or the file of this host's stopped member.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::tally::{More, Tally, Usage, size};
use crate::{
    archive::outline::Opener,
    backup::SNAPSHOT_FILE,
    base::{first_line, refuse},
    etcd::{
        Cluster, data,
        snapshot::keys::{self, History, Seen, fingerprint},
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
pub fn read(path: &Path, opener: &Opener, writes_after: i64, limit: usize, tally: &mut Tally) -> Result<()> {
    let (repeated, mut seen) = (repeated_keys(path)?, Seen::default());
    keys::changes(path, |_, change| {
        let written = if change.mod_revision > writes_after { Usage::of_write(&change) } else { Usage::default() };
        let usage = match seen.is_current(&change) {
            true => Usage { keys: 1, bytes: size(&change), ..written },
            false => Usage { old_bytes: size(&change), ..written },
        };
        let more = if repeated.contains(&fingerprint(&change.key)) { More::MayFollow } else { More::None(limit) };
        tally.add(opener, &change, usage, more);
        Ok(true)
    })
}

/// The fingerprints of those that have several revisions. Most have one, and then need no row in memory.
fn repeated_keys(path: &Path) -> Result<HashSet<[u8; 16]>> {
    let mut all = Vec::new();
    keys::changes(path, |_, change| {
        all.push(fingerprint(&change.key));
        Ok(true)
    })?;
    all.sort_unstable();
    Ok(all.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect())
}

/// Every revision after this one is in the file.
pub fn compacted_at(path: &Path) -> Result<i64> {
    History::open(path)?.compacted_at()
}
