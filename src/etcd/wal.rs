//! etcd's write-ahead log, as far as the agent reads it.

use std::{
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::Result;
use prost::Message;

use crate::host::Host;

pub const METADATA: i64 = 1;
pub const ENTRY: i64 = 2;

#[derive(Message)]
pub struct Record {
    #[prost(int64, tag = "1")]
    pub kind: i64,
    #[prost(bytes, tag = "3")]
    pub data: Vec<u8>,
}

/// Oldest first.
pub fn files(host: &Host, dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = host.list(dir)?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "wal"));
    Ok(files)
}

/// Up to the first that is missing or cut short. A frame is a little-endian length whose top byte holds the padding,
/// then the record.
pub fn records(mut log: impl Read) -> impl Iterator<Item = Record> {
    std::iter::from_fn(move || {
        let mut header = [0; 8];
        log.read_exact(&mut header).ok()?;
        let length = Some(u64::from_le_bytes(header) & (u64::MAX >> 8)).filter(|&length| length > 0)?;
        let padding = if header[7] & 0x80 == 0 { 0 } else { u64::from(header[7] & 7) };
        let mut frame = Vec::new();
        log.by_ref().take(length + padding).read_to_end(&mut frame).ok()?;
        Record::decode(frame.get(..usize::try_from(length).ok()?)?).ok()
    })
}
