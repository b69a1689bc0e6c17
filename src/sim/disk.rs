//! etcd's files, in the real formats as far as the agent reads them.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use etcd_client::{AlarmType, proto::PbAlarmMember};
use prost::Message;

use super::world::{Log, replace};
use crate::etcd::{
    data::{self, Owner},
    members::Alarm,
    request::Stored,
    snapshot::{
        self,
        bolt::Database,
        bolt_writer::Writer,
        keys::{self, KeyValue},
        rewrite::position,
    },
};

const PAGE: u64 = 512;

/// `data_dir` is a path of this process.
pub fn write_member(data_dir: &Path, owner: Owner, revision: i64) {
    let record =
        crate::etcd::wal::Record { kind: crate::etcd::wal::METADATA, data: owner.encode_to_vec() }.encode_to_vec();
    replace(&data_dir.join("member/wal/0.wal"), &[&(record.len() as u64).to_le_bytes()[..], &record].concat());
    let database = data::database(data_dir);
    replace(&database, &[]);
    write_snapshot(&database, &Log { revision, ..Log::default() }).unwrap();
}

/// The fake etcd does not keep the revision of each key.
fn pair(key: &str, stored: &Stored) -> KeyValue {
    KeyValue { key: key.into(), value: stored.value.clone(), lease: stored.lease, version: 1, ..KeyValue::default() }
}

pub fn write_snapshot(path: &Path, log: &Log) -> Result<snapshot::Digest> {
    let mut writer = Writer::create(path, PAGE)?;
    for (index, (key, stored)) in log.keys.iter().enumerate().rev() {
        writer.put(&position(log.revision, index + 1), pair(key, stored).encode_to_vec())?;
    }
    writer.put(&position(log.revision, 0), Vec::new())?;
    writer.end_bucket(b"key")?;
    let encoded = |it: &Alarm| {
        let kind = if it.is_corruption { AlarmType::Corrupt } else { AlarmType::Nospace };
        PbAlarmMember { member_id: it.member, alarm: kind as i32 }.encode_to_vec()
    };
    for alarm in BTreeSet::from_iter(log.alarms.iter().map(encoded)).iter().rev() {
        writer.put(alarm, Vec::new())?;
    }
    writer.end_bucket(b"alarm")?;
    writer.put(b"clusterVersion", b"3.5.0".into())?;
    ["cluster", "meta", "lease"].iter().try_for_each(|name| writer.end_bucket(name.as_bytes()))?;
    writer.finish()?;
    snapshot::check(path)
}

pub fn read_snapshot(path: &Path) -> Result<Log> {
    let mut log = Log { revision: snapshot::revision(path)?, ..Log::default() };
    keys::current(path, |KeyValue { key, value, lease, .. }| {
        Ok(log.keys.insert(String::from_utf8(key)?, Stored { value, lease }).is_none())
    })?;
    Database::open(path)?.read_backwards(b"alarm", |key, _| {
        let PbAlarmMember { member_id, alarm } = PbAlarmMember::decode(key)?;
        Ok(log.alarms.insert(Alarm { member: member_id, is_corruption: alarm == AlarmType::Corrupt as i32 }))
    })?;
    Ok(log)
}
