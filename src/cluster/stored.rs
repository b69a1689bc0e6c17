//! How the API server stores a built-in object in etcd.

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use serde_json::{Value, json};

use super::{Api, answered, is_blocked};
use crate::base::{Hopeless, first_line, retry};

pub const PROTOBUF: &[u8] = b"k8s\0";

/// The first field of the envelope around each object.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct Type {
    #[prost(string, tag = "1")]
    pub api_version: String,
    #[prost(string, tag = "2")]
    pub kind: String,
}

impl Type {
    /// The start of the value is enough. `None` for one that is encrypted or in JSON, as custom resources are.
    pub fn of(value: &[u8]) -> Option<Self> {
        const FIRST_FIELD: &[u8] = &[0x0a];
        Self::decode_length_delimited(value.strip_prefix(PROTOBUF)?.strip_prefix(FIRST_FIELD)?).ok()
    }

    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    /// The `storageVersionHash` that discovery shows for a kind which is stored like this.
    pub fn hash(&self) -> String {
        let version = self.api_version.rsplit('/').next().unwrap_or_default();
        let name = format!("{}/{version}/{}", self.group(), self.kind);
        BASE64_STANDARD.encode(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, name.as_bytes()).as_ref()[..8])
    }
}

impl Api {
    /// The server stores an object again, also with no change, if it had an old key or version. It retries conflicts.
    pub async fn store_again(&self, path: String) -> Result<()> {
        retry(&path, async || match self.merge(&path, &json!({})).await {
            Err(error) if is_blocked(&error) || is_rejected(&error) => Err(Hopeless(first_line(&error)).into()),
            Err(_) if self.get::<Value>(&path).await?.is_none() => Ok(()),
            other => other.map(drop),
        })
        .await
    }
}

fn is_rejected(error: &anyhow::Error) -> bool {
    use http::StatusCode as Code;
    [Code::BAD_REQUEST, Code::FORBIDDEN, Code::METHOD_NOT_ALLOWED, Code::UNPROCESSABLE_ENTITY]
        .into_iter()
        .any(|code| answered(error, code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_type_is_read_from_the_start_of_a_value_and_has_the_hash_of_discovery() {
        for (value, hash) in [
            (&b"k8s\0\x0a\x0f\x0a\x02v1\x12\x09ConfigMap\x12\xff"[..], Some("qFsyl6wFWjQ=")),
            (b"k8s\0\x0a\x15\x0a\x07apps/v1\x12\x0aDeployment", Some("8aSe+NMegvE=")),
            (b"k8s\0\x0a\x15\x0a\x07apps", None),
            (b"k8s:enc:aescbc:v1:key:", None),
            (b"{}", None),
        ] {
            assert_eq!(Type::of(value).map(|it| it.hash()).as_deref(), hash);
        }
    }
}
