//! A member's data on disk: whose it is, and moving it out of the way without losing it.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use prost::Message;

use super::wal;
use crate::{
    base::{clock, refuse},
    config,
    host::Host,
};

/// Whose data it is, by its own write-ahead log: no note of ours could be as reliable.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Owner {
    #[prost(uint64, tag = "1")]
    pub member: u64,
    #[prost(uint64, tag = "2")]
    pub cluster: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    None,
    Of(Owner),
    /// A database without a log: a member that died in its first moments, or lost part of its disk.
    Partial,
}

pub fn member_dir(data_dir: &Path) -> PathBuf {
    data_dir.join("member")
}

pub fn database(data_dir: &Path) -> PathBuf {
    member_dir(data_dir).join("snap/db")
}

/// Where a member keeps its files on the host.
#[derive(Clone, Copy, Debug)]
pub struct Dirs<'a> {
    pub data: &'a Path,
    /// `--wal-dir`.
    pub separate_log: Option<&'a Path>,
}

impl<'a> From<&'a config::Etcd> for Dirs<'a> {
    fn from(etcd: &'a config::Etcd) -> Self {
        Self::new(&etcd.data_dir, etcd.wal_dir.as_deref())
    }
}

/// A data folder that has its log inside, as a snapshot is unpacked and as data is set aside.
impl<'a> From<&'a Path> for Dirs<'a> {
    fn from(data: &'a Path) -> Self {
        Self { data, separate_log: None }
    }
}

impl<'a> Dirs<'a> {
    pub fn new(data: &'a Path, wal_dir: Option<&'a Path>) -> Self {
        Self { data, separate_log: wal_dir.filter(|dir| *dir != member_dir(data).join("wal")) }
    }

    pub fn log(&self) -> PathBuf {
        self.separate_log.map_or_else(|| member_dir(self.data).join("wal"), Into::into)
    }
}

pub fn inspect<'a>(host: &Host, dirs: impl Into<Dirs<'a>>) -> Result<Data> {
    let dirs = dirs.into();
    let Some(log) = wal::files(host, &dirs.log())?.pop() else {
        return Ok(if host.exists(database(dirs.data))? { Data::Partial } else { Data::None });
    };
    let mut head = Vec::new();
    std::fs::File::open(host.locate(&log)?)
        .and_then(|file| file.take(4096).read_to_end(&mut head))
        .with_context(|| format!("cannot read {}", log.display()))?;
    let found = owner(&head).map_or(Data::Partial, Data::Of);
    if dirs.separate_log.is_none() || host.exists(database(dirs.data))? {
        return Ok(found);
    }
    // A separate log cannot move in one rename with its data. It is left over if the data folder has a copy of it.
    for folder in host.list(dirs.data)? {
        let copy = Dirs::from(&*folder).log().join(log.file_name().unwrap_or_default());
        if host.locate(&folder)?.is_dir() && host.exists(&copy)? && host.sha256(&copy)? == host.sha256(&log)? {
            return Ok(Data::None);
        }
    }
    Ok(Data::Partial)
}

/// Every log file starts with a checksum record and then the metadata.
fn owner(log: &[u8]) -> Option<Owner> {
    Owner::decode(wal::records(log).find(|record| record.kind == wal::METADATA)?.data.as_slice()).ok()
}

/// The folder that the last `set_aside` filled. It is laid out as a data folder.
pub fn last_aside(host: &Host, data_dir: &Path) -> Result<Option<PathBuf>> {
    let is_aside = |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"aside-"));
    Ok(host.list(data_dir)?.into_iter().rfind(is_aside))
}

/// A mount inside the data would move with it, and return over the new data at the next boot.
pub fn require_movable(host: &Host, dirs: Dirs) -> Result<()> {
    if let Some(mount) = host.mounts_below(member_dir(dirs.data))?.first() {
        refuse!(
            "/{} is a mount point, so etcd's data cannot be set aside. Mount that disk at {} itself, or outside it \
             with `wal-dir` under etcd.extraArgs",
            mount.strip_prefix(host.root())?.display(),
            dirs.data.display()
        );
    }
    Ok(())
}

fn copy_log(host: &Host, from: &Path, to: &Path) -> Result<()> {
    host.make_private_dir(to)?;
    for file in wal::files(host, from)? {
        host.write_from(to.join(file.strip_prefix(from)?), std::fs::File::open(host.locate(&file)?)?, 0o600)?;
    }
    Ok(())
}

/// Removes a separate log of which the data folder has a copy. etcd would replay it over new data.
pub fn remove_leftover_log(host: &Host, dirs: Dirs) -> Result<()> {
    let Some(log) = dirs.separate_log else { return Ok(()) };
    if inspect(host, dirs)? == Data::None {
        // The newest goes last, since `inspect` goes by that one.
        wal::files(host, log)?.into_iter().try_for_each(|file| host.remove(file))?;
        host.list(log)?.into_iter().filter(|path| !path.ends_with("lost+found")).try_for_each(|it| host.remove(it))?;
    }
    Ok(())
}

/// Renames the data within its own folder, which may be a volume of its own. Returns where it went.
pub fn set_aside(host: &Host, dirs: Dirs) -> Result<Option<PathBuf>> {
    let (member, mut aside) = (member_dir(dirs.data), None);
    if inspect(host, dirs)? == Data::None {
        host.remove(member)?;
    } else {
        let aside = aside.insert(dirs.data.join(format!("aside-{}", clock::stamp())));
        ensure!(!host.exists(&aside)?, "{} exists already", aside.display());
        if let Some(log) = dirs.separate_log {
            let inside = Dirs::from(dirs.data).log();
            host.remove(&inside)?;
            copy_log(host, log, &inside)?;
        }
        host.make_private_dir(&aside)?;
        host.rename(member, member_dir(aside))?;
    }
    remove_leftover_log(host, dirs).map(|()| aside)
}

/// Moves the data in `unpacked`, a folder inside the data folder, to where etcd reads it.
pub fn place(host: &Host, dirs: Dirs, unpacked: &Path) -> Result<()> {
    let data = dirs.data.display();
    ensure!(inspect(host, dirs)? == Data::None, "etcd data has appeared in {data}; run the command again");
    host.remove(member_dir(dirs.data))?;
    if let Some(log) = dirs.separate_log {
        remove_leftover_log(host, dirs)?;
        copy_log(host, &Dirs::from(unpacked).log(), log)?;
    }
    host.rename(member_dir(unpacked), member_dir(dirs.data))?;
    if dirs.separate_log.is_some() {
        host.remove(Dirs::from(dirs.data).log())?;
    }
    host.remove(unpacked)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_separate_log_goes_aside_with_its_data_and_is_never_taken_for_the_new_one() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let dirs = Dirs::new("/data".as_ref(), Some("/log".as_ref()));
        let write = |dirs: Dirs, member| {
            let record = wal::Record { kind: 1, data: Owner { member, cluster: 1 }.encode_to_vec() }.encode_to_vec();
            let log = [&(record.len() as u64).to_le_bytes()[..], &record].concat();
            host.write(dirs.log().join("0.wal"), &crate::host::File::private(log)).unwrap();
            host.write(database(dirs.data), &crate::host::File::private("")).unwrap();
            Data::Of(Owner { member, cluster: 1 })
        };
        let old = write(dirs, 1);
        assert_eq!(inspect(&host, dirs).unwrap(), old);
        let aside = set_aside(&host, dirs).unwrap().unwrap();
        assert_eq!((inspect(&host, dirs).unwrap(), inspect(&host, &*aside).unwrap()), (Data::None, old));

        // As after a kill between the rename and the removal.
        copy_log(&host, &Dirs::from(&*aside).log(), "/log".as_ref()).unwrap();
        assert_eq!(inspect(&host, dirs).unwrap(), Data::None);
        let new = write(Path::new("/data/restoring").into(), 2);
        place(&host, dirs, "/data/restoring".as_ref()).unwrap();
        assert_eq!(inspect(&host, dirs).unwrap(), new);

        host.remove("/data").unwrap();
        assert_eq!(inspect(&host, dirs).unwrap(), Data::Partial, "the data disk is gone, and the log is not");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_log_gives_its_owner_and_a_cut_or_damaged_one_never_panics(
            member in 1u64.., cluster in 1u64.., cut in 0usize..60, noise: u8,
        ) {
            let expected = Owner { member, cluster };
            let mut log = Vec::new();
            for record in [wal::Record { kind: 4, data: vec![] }, wal::Record { kind: 1, data: expected.encode_to_vec() }] {
                let bytes = record.encode_to_vec();
                let padding = bytes.len().next_multiple_of(8) - bytes.len();
                let top = if padding == 0 { 0 } else { 0x80 | padding as u64 };
                log.extend((bytes.len() as u64 | top << 56).to_le_bytes());
                log.extend(bytes.into_iter().chain(std::iter::repeat_n(0, padding)));
            }
            prop_assert_eq!(owner(&log), Some(expected));
            let cut = cut % log.len();
            prop_assert!(owner(&log[..cut]).is_none_or(|found| found == expected));
            log[cut] = noise;
            owner(&log);
        }
    }
}
