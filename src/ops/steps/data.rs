//! The host's etcd data: making room for it, and making it from a snapshot.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::Work;
use crate::{
    backup::SNAPSHOT_FILE,
    engine::events,
    etcd::{
        data::{self, Data, member_dir},
        snapshot::{self, Restore},
        throwaway::Throwaway,
        tools::Job,
    },
    ops::session::Session,
};

/// Inside the data folder, so that one rename puts it in place.
fn unpacked(session: &Session) -> PathBuf {
    session.settings.etcd.data_dir.join("restoring")
}

/// The manifest insists on this folder, so that etcd never starts empty on a host whose volume is missing.
pub fn prepare(session: &Session) -> Result<()> {
    session.host().make_private_dir(member_dir(&session.settings.etcd.data_dir)).map(drop)
}

pub fn set_aside(session: &Session) -> Result<()> {
    if let Some(aside) = data::set_aside(session.host(), &session.settings.etcd.data_dir)? {
        events::note(format!("the old data is kept in {}", aside.display()));
    }
    Ok(())
}

/// The database alone lags behind the log, so a copy of both is started to bring it up to date.
pub async fn replay(work: &Work<'_>) -> Result<()> {
    let dir = tempfile::tempdir_in(work.staging.path())?;
    let mut etcd = Throwaway::prepare(Job::Replay.find(work.session.etcd_version()?).await?, dir.path())?;
    let original = work.session.host().locate(member_dir(&work.session.settings.etcd.data_dir))?;
    for entry in walkdir::WalkDir::new(&original) {
        let entry = entry?;
        let to = member_dir(&etcd.data_dir()).join(entry.path().strip_prefix(&original)?);
        if entry.file_type().is_dir() {
            std::fs::create_dir_all(to)
        } else {
            std::fs::copy(entry.path(), to).map(drop)
        }
        .with_context(|| format!("cannot copy {}", entry.path().display()))?;
    }
    etcd.start(&["--force-new-cluster"]).await?;
    etcd.credentials().save_snapshot(&etcd.client_url(), &work.staging.path().join(SNAPSHOT_FILE)).await?;
    etcd.stop().await
}

pub async fn unpack(work: &Work<'_>, highest_revision: i64) -> Result<()> {
    let (session, file) = (work.session, work.staging.path().join(SNAPSHOT_FILE));
    session.host().remove(unpacked(session))?;
    let restore = Restore {
        snapshot: &file,
        data_dir: &session.host().make_private_dir(unpacked(session))?,
        name: &session.settings.node.etcd_name,
        peer_url: &session.settings.etcd_peer_url(),
        bump: snapshot::bump(snapshot::revision(&file)?, highest_revision, Timestamp::now()),
        has_digest: true,
    };
    snapshot::restore(&restore).await.inspect_err(|_| drop(session.host().remove(unpacked(session))))
}

pub fn place(session: &Session) -> Result<()> {
    let (host, dir) = (session.host(), &session.settings.etcd.data_dir);
    ensure!(
        data::inspect(host, dir)? == Data::None,
        "etcd data has appeared in {}; run the command again",
        dir.display()
    );
    host.remove(member_dir(dir))?;
    host.rename(member_dir(&unpacked(session)), member_dir(dir))?;
    host.remove(unpacked(session))
}
