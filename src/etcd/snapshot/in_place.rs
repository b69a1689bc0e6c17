//! Makes a snapshot into a member's database without copying it.
//!
//! etcdutl changes only the small buckets and the end of the bucket `key`. So it gets an outline that has just those,
//! and its result is appended to the snapshot. No page with an earlier key is read or written.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};

use super::{bolt::Database, bolt_writer::Writer, revision};
use crate::base::simulated;

const KEYS: &[u8] = b"key";

/// What a new file takes from its folder, and a moved one does not: such as SELinux's label, or btrfs's NOCOW.
#[derive(PartialEq)]
struct Attributes {
    owner: (u32, u32),
    mode: u32,
    flags: Option<u32>,
    extended: BTreeMap<OsString, Option<Vec<u8>>>,
}

impl Attributes {
    fn of(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        let extended = xattr::list(path)?.map(|name| xattr::get(path, &name).map(|value| (name, value)));
        Ok(Self {
            owner: (metadata.uid(), metadata.gid()),
            mode: metadata.mode(),
            flags: rustix::fs::ioctl_getflags(File::open(path)?).ok().map(|flags| flags.bits()),
            extended: extended.collect::<io::Result<_>>()?,
        })
    }
}

/// Whether the snapshot can be renamed into that folder, and is then like a file that was created there.
pub fn can_move(snapshot: &Path, data_dir: &Path) -> bool {
    simulated!(can_move_snapshot());
    let try_it = || -> io::Result<bool> {
        let folder = tempfile::tempdir_in(data_dir)?;
        let created = tempfile::NamedTempFile::new_in(&folder)?;
        fs::hard_link(snapshot, folder.path().join("link"))?;
        Ok(Attributes::of(snapshot)? == Attributes::of(created.path())?)
    };
    try_it().unwrap_or(false)
}

/// A snapshot with the same revision and members, and only the last few keys.
pub fn write_outline(snapshot: &Path, outline: &Path) -> Result<()> {
    let database = Database::open(snapshot)?;
    let mut writer = Writer::create(outline, database.page_size)?;
    database.read_last_leaf(KEYS, |key, value| writer.put(key, value.into()).map(|()| true))?;
    writer.end_bucket(KEYS)?;
    copy_small_buckets(&database, &mut writer)?;
    writer.finish()
}

/// `database` is what etcdutl has made of the outline. The snapshot gets those changes, and takes its place.
pub fn complete(snapshot: &Path, database: &Path) -> Result<()> {
    let (whole, changed) = (Database::open(snapshot)?, Database::open(database)?);
    let mut writer = Writer::extend(snapshot, whole.page_size)?;
    changed.read_backwards(KEYS, |key, value| writer.put(key, value.into()).map(|()| true))?;
    writer.end_bucket_below(KEYS, whole.last_branches(KEYS)?)?;
    copy_small_buckets(&changed, &mut writer)?;
    writer.finish_database()?;
    ensure!(revision(snapshot)? == revision(database)?, "the database does not have the revision that etcdutl set");
    fs::rename(snapshot, database)?;
    Ok(File::open(database.parent().context("the database has no folder")?)?.sync_all()?)
}

fn copy_small_buckets(database: &Database, writer: &mut Writer) -> Result<()> {
    for name in database.buckets()?.into_iter().filter(|name| name != KEYS) {
        database.read_backwards(&name, |key, value| writer.put(key, value.into()).map(|()| true))?;
        writer.end_bucket(&name)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_snapshot_moves_only_if_it_is_like_a_new_file_of_that_folder() {
        let can_move_after = |change: fn(&Path)| {
            let (snapshot, data_dir) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
            change(snapshot.path());
            let answer = can_move(snapshot.path(), data_dir.path());
            assert_eq!(data_dir.path().read_dir().unwrap().count(), 0, "etcdutl needs an empty folder");
            answer
        };
        assert!(can_move_after(|_| ()));
        assert!(!can_move_after(|path| fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap()));
        assert!(!can_move_after(|path| xattr::set(path, "user.label", b"other").unwrap()));

        let (snapshot, elsewhere) =
            (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir_in("/dev/shm").unwrap());
        assert!(!can_move(snapshot.path(), elsewhere.path()));
    }
}
