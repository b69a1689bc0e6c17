//! A member's data on disk: whose it is, and moving it out of the way without losing it.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use prost::Message;

use super::wal;
use crate::{base::clock, host::Host};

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

pub fn inspect(host: &Host, data_dir: &Path) -> Result<Data> {
    let Some(log) = wal::files(host, &member_dir(data_dir))?.pop() else {
        return Ok(if host.exists(database(data_dir))? { Data::Partial } else { Data::None });
    };
    let mut head = Vec::new();
    std::fs::File::open(host.locate(&log)?)
        .and_then(|file| file.take(4096).read_to_end(&mut head))
        .with_context(|| format!("cannot read {}", log.display()))?;
    Ok(owner(&head).map_or(Data::Partial, Data::Of))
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

/// Renames the data within its own folder, which may be a volume of its own. Returns where it went.
pub fn set_aside(host: &Host, data_dir: &Path) -> Result<Option<PathBuf>> {
    if inspect(host, data_dir)? == Data::None {
        return host.remove(member_dir(data_dir)).map(|()| None);
    }
    let aside = data_dir.join(format!("aside-{}", clock::stamp()));
    ensure!(!host.exists(&aside)?, "{} exists already", aside.display());
    host.make_private_dir(&aside)?;
    host.rename(member_dir(data_dir), member_dir(&aside))?;
    Ok(Some(aside))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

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
