//! etcd's files, in the real formats as far as the agent reads them.

use std::path::Path;

use anyhow::Result;
use prost::Message;

use super::world::{Log, replace};
use crate::{
    config::sha256,
    etcd::{
        data::{self, Owner},
        snapshot,
    },
};

const PAGE: usize = 512;
/// Where the keys start, after the pages that the agent reads.
const KEYS: usize = 3 * PAGE;

/// A leaf page of bbolt.
fn leaf(entries: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let mut page = [&[0; 8][..], &2u16.to_ne_bytes(), &(entries.len() as u16).to_ne_bytes(), &[0; 4]].concat();
    let mut data: Vec<u8> = Vec::new();
    for (index, (key, value)) in entries.iter().enumerate() {
        let distance = (entries.len() - index) * 16 + data.len();
        page.extend([0, distance, key.len(), value.len()].iter().flat_map(|field| (*field as u32).to_ne_bytes()));
        data.extend(key.iter().chain(value));
    }
    [page, data].concat()
}

fn database(revision: i64) -> Vec<u8> {
    let bucket = |entries: &[(&[u8], Vec<u8>)]| [vec![0; 16], leaf(entries)].concat();
    let root = leaf(&[
        (b"cluster", bucket(&[(b"clusterVersion", b"3.5.0".into())])),
        (b"key", bucket(&[(&[&revision.to_be_bytes()[..], b"_", &[0; 8]].concat(), Vec::new())])),
        (b"meta", bucket(&[])),
    ]);
    let mut meta = [0xED0C_DAED, 2, PAGE as u32, 0].map(u32::to_ne_bytes).concat();
    meta.extend([2u64, 0, 0, 0, 1].map(u64::to_ne_bytes).concat());
    let sum = meta
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3));
    let mut file = [&[0; 16][..], &meta, &sum.to_ne_bytes()].concat();
    file.resize(2 * PAGE, 0);
    file.extend(root);
    file.resize(KEYS, 0);
    file
}

/// `data_dir` is a path of this process.
pub fn write_member(data_dir: &Path, owner: Owner, revision: i64) {
    let record =
        crate::etcd::wal::Record { kind: crate::etcd::wal::METADATA, data: owner.encode_to_vec() }.encode_to_vec();
    replace(&data_dir.join("member/wal/0.wal"), &[&(record.len() as u64).to_le_bytes()[..], &record].concat());
    replace(&data::database(data_dir), &database(revision));
}

pub fn write_snapshot(path: &Path, log: &Log) -> Result<snapshot::Digest> {
    let mut body = [database(log.revision), serde_json::to_vec(log)?].concat();
    body.resize(body.len().next_multiple_of(PAGE), b' ');
    let mut writer = snapshot::Writer::create(path)?;
    writer.write(&body)?;
    writer.write(&hex::decode(sha256(&body))?)?;
    writer.finish()
}

pub fn read_snapshot(path: &Path) -> Result<Log> {
    let file = std::fs::read(path)?;
    Ok(serde_json::from_slice(&file[KEYS..file.len() - 32])?)
}
