//! A few fields of a stored object, as JSON, with no API server. A restore and `top` must work where none can run.

mod schema;
mod wire;

use anyhow::{Context, Result};
use prost::Message;
use serde_json::Value;

use super::{Id, encoding::Encoding};
use crate::{
    cluster::stored::{PROTOBUF, Type},
    etcd::snapshot::keys::KeyValue,
    host::{FileSet, Host},
};

/// Kubernetes' `runtime.Unknown`.
#[derive(Message)]
struct Envelope {
    #[prost(message, required, tag = "1")]
    of: Type,
    #[prost(bytes, tag = "2")]
    object: Vec<u8>,
    #[prost(string, tag = "3")]
    content_encoding: String,
    #[prost(string, tag = "4")]
    content_type: String,
}

/// Opens the keys and values of one cluster.
#[derive(Clone)]
pub struct Opener(Encoding);

impl Opener {
    /// `files` are a backup's, or none.
    pub fn new(host: &Host, files: &FileSet) -> Result<Self> {
        Encoding::new(host, files).map(Self)
    }

    pub fn id(&self, key: &[u8]) -> Option<Id> {
        self.0.id(key)
    }

    /// `None` if no key here decrypts it, as with KMS.
    pub fn plain(&self, stored: &KeyValue) -> Option<Vec<u8>> {
        self.0.plain(stored)
    }
}

/// An object that is stored as JSON comes whole. Of one in protobuf come the fields that `schema` lists.
pub fn read(plain: &[u8]) -> Option<Value> {
    let Some(protobuf) = plain.strip_prefix(PROTOBUF) else {
        return serde_json::from_slice(plain).ok().filter(Value::is_object);
    };
    let Envelope { of, object, .. } = Envelope::decode(protobuf).ok()?;
    let mut fields = serde_json::Map::new();
    wire::decode(&object, schema::METADATA, &mut fields)?;
    wire::decode(&object, schema::of_kind(&of.kind), &mut fields)?;
    fields.extend([("apiVersion".into(), of.api_version.into()), ("kind".into(), of.kind.into())]);
    Some(fields.into())
}

/// With these texts and entries of maps set, and all else as it was.
pub fn patched(plain: &[u8], patch: &Value) -> Result<Vec<u8>> {
    let Some(protobuf) = plain.strip_prefix(PROTOBUF) else {
        let mut object: Value = serde_json::from_slice(plain).context("the object is neither protobuf nor JSON")?;
        json_patch::merge(&mut object, patch);
        return Ok(serde_json::to_vec(&object)?);
    };
    let mut envelope = Envelope::decode(protobuf).context("the object is damaged")?;
    // In protobuf, a field that comes again is merged into the earlier one.
    envelope.object.extend(wire::encode(patch, schema::METADATA));
    envelope.object.extend(wire::encode(patch, schema::of_kind(&envelope.of.kind)));
    Ok([PROTOBUF, &envelope.encode_to_vec()].concat())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A PersistentVolume `v` with a host path, the policy Delete and a capacity, which the schema does not list.
    const VOLUME: &[u8] = b"k8s\0\x0a\x16\x0a\x02v1\x12\x10PersistentVolume\x12\x24\
        \x0a\x0c\x0a\x01v\x2a\x01u\x38\x07\x4a\x02\x08\x09\
        \x12\x14\x0a\x02\x0a\x00\x12\x06\x1a\x04\x0a\x02/d\x2a\x06Delete";

    #[test]
    fn a_patch_changes_its_fields_and_keeps_the_rest_in_both_formats() {
        let mut expected = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"uid": "u", "deletionTimestamp": "1970-01-01T00:00:09Z"},
            "spec": {"hostPath": {"path": "/d"}, "persistentVolumeReclaimPolicy": "Delete"},
        });
        assert_eq!(read(VOLUME).unwrap(), expected);
        let as_json = expected.to_string().into_bytes();
        let patch = json!({
            "metadata": {"annotations": {"was": "Delete"}},
            "spec": {"persistentVolumeReclaimPolicy": "Retain", "claimRef": {"namespace": "shop", "name": "data"}},
        });
        json_patch::merge(&mut expected, &patch);
        for stored in [VOLUME, &as_json] {
            assert_eq!(read(&patched(stored, &patch).unwrap()).unwrap(), expected);
        }
        let object = |stored: &[u8]| Envelope::decode(&stored[4..]).unwrap().object;
        assert!(object(&patched(VOLUME, &patch).unwrap()).starts_with(&object(VOLUME)));
    }

    #[test]
    fn damaged_values_are_not_read_and_nothing_panics() {
        for value in [&b""[..], b"[]", b"k8s:enc:kms:v2:x", &VOLUME[..VOLUME.len() - 1]] {
            assert_eq!(read(value), None);
        }
        for (at, byte) in (0..VOLUME.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut value = VOLUME.to_vec();
            value[at] = byte;
            assert!(read(&value).is_none_or(|it| it.is_object()));
        }
    }
}
