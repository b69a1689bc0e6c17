//! From a snapshot to the data folder of a new cluster of one member.

use std::{fs::File, path::Path, time::Duration};

use anyhow::{Context, Result};
use tokio::process::Command;

use super::{Revisions, check, cluster_version, in_place, revisions};
use crate::{
    base::task,
    etcd::{data, tools::Job},
    host::process::{self, Run},
    pki,
};

const LIMIT: Duration = Duration::from_secs(1800);

pub struct Restore<'a> {
    pub snapshot: &'a Path,
    /// Missing or empty.
    pub data_dir: &'a Path,
    pub name: &'a str,
    pub peer_url: &'a str,
    /// Added to the snapshot's revision; all before the sum counts as compacted. 0 leaves the history alone.
    pub bump: i64,
    /// Nothing needs the snapshot afterwards, so it may itself become the database.
    pub may_move: bool,
}

/// After an error, the data folder must not be used.
pub async fn restore(restore: &Restore<'_>) -> Result<()> {
    let moves = restore.may_move && in_place::can_move(restore.snapshot, restore.data_dir);
    let unpacked = if moves { by_moving(restore).await } else { by_copying(restore).await };
    unpacked.context("cannot restore the etcd snapshot")
}

async fn by_copying(restore: &Restore<'_>) -> Result<()> {
    checking(restore.snapshot, run_etcdutl(restore, restore.snapshot)).await
}

async fn by_moving(restore: &Restore<'_>) -> Result<()> {
    let Restore { snapshot, data_dir, .. } = *restore;
    let file = File::open(snapshot)?;
    let flushing = task::blocking(move || file.sync_data());
    let unpack_outline = async {
        let outline = tempfile::NamedTempFile::new_in(snapshot.parent().context("the snapshot has no folder")?)?;
        in_place::write_outline(snapshot, outline.path())?;
        run_etcdutl(restore, outline.path()).await
    };
    checking(snapshot, unpack_outline).await?;
    flushing.await?.context("cannot write it to the disk")?;
    in_place::complete(snapshot, &data::database(data_dir))
}

/// Checks the snapshot during the work. etcdutl would do so only after it has copied.
async fn checking(snapshot: &Path, work: impl Future<Output = Result<()>>) -> Result<()> {
    let snapshot = snapshot.to_owned();
    let (checked, worked) = tokio::join!(task::blocking(move || check(snapshot)), work);
    checked?.and(worked)
}

async fn run_etcdutl(restore: &Restore<'_>, input: &Path) -> Result<()> {
    etcdutl(restore).await?.arg("--").arg(input).run(LIMIT).await.map(drop)
}

async fn etcdutl(&Restore { snapshot, data_dir, name, peer_url, bump, .. }: &Restore<'_>) -> Result<Command> {
    // IDs derive from the token: with a fresh one, members of the old cluster cannot talk to this one.
    let token = pki::random_hex(16);
    let mut etcdutl = process::command(Job::Unpack.find(cluster_version(snapshot).ok()).await?)?;
    etcdutl.args(["snapshot", "restore", "--data-dir"]).arg(data_dir).args([
        format!("--name={name}"),
        format!("--initial-cluster={name}={peer_url}"),
        format!("--initial-advertise-peer-urls={peer_url}"),
        format!("--initial-cluster-token={token}"),
        "--skip-hash-check=true".into(),
    ]);
    if bump > 0 {
        // etcdutl counts from the last key and overlooks a compacted revision above it.
        let Revisions { last_key, current } = revisions(snapshot)?;
        let amount = bump.saturating_add(current.saturating_sub(last_key));
        etcdutl.arg(format!("--bump-revision={amount}")).arg("--mark-compacted");
    }
    Ok(etcdutl)
}
