//! Reads keys as they were at a revision. A member can tell that until the API server compacts its history.

use std::time::Duration;

use anyhow::Result;
use etcd_client::{GetOptions, GetResponse};

use super::{Etcd, snapshot::keys::KeyValue};

const LIMIT: Duration = Duration::from_secs(5);
const PAGE: i64 = 64;
/// Above a page of the largest values that etcd takes by default.
const LARGEST_PAGE: usize = 128 << 20;

/// One connection to one member. Each call fails if that member does not have the revision.
pub struct Past {
    etcd: Etcd,
    url: String,
}

impl Etcd {
    pub fn past_at(&self, url: &str) -> Past {
        Past { etcd: Self { kept: Some(Default::default()), ..self.clone() }, url: url.into() }
    }
}

fn stored(it: &etcd_client::KeyValue) -> KeyValue {
    KeyValue {
        key: it.key().into(),
        create_revision: it.create_revision(),
        mod_revision: it.mod_revision(),
        version: it.version(),
        value: it.value().into(),
        lease: it.lease(),
    }
}

/// The first key after all that are in that folder. `0` is the character after `/`.
pub fn end_of(folder: &str) -> Vec<u8> {
    format!("{}0", folder.trim_end_matches('/')).into()
}

impl Past {
    /// A revision is the same on every member, so no quorum is asked.
    async fn range(&self, key: &[u8], revision: i64, options: GetOptions) -> Result<GetResponse> {
        let options = options.with_revision(revision).with_serializable();
        let get = async |client: etcd_client::Client| {
            client.kv_client().max_decoding_message_size(LARGEST_PAGE).get(key, Some(options)).await
        };
        self.etcd.ask(&self.url, LIMIT, get).await
    }

    pub async fn get(&self, key: &str, revision: i64) -> Result<Option<KeyValue>> {
        Ok(self.range(key.as_bytes(), revision, GetOptions::new()).await?.kvs().first().map(stored))
    }

    /// The first key of `folder` that is not before `from`.
    pub async fn first_key(&self, folder: &str, from: &[u8], revision: i64) -> Result<Option<Vec<u8>>> {
        let options = GetOptions::new().with_range(end_of(folder)).with_limit(1).with_keys_only();
        Ok(self.range(from, revision, options).await?.kvs().first().map(|it| it.key().into()))
    }

    /// `folder` ends in a slash. etcd counts in its index, and reads no value.
    pub async fn count(&self, folder: &str, revision: i64) -> Result<i64> {
        let options = GetOptions::new().with_range(end_of(folder)).with_count_only();
        Ok(self.range(folder.as_bytes(), revision, options).await?.count())
    }

    /// `folder` ends in a slash.
    pub async fn read(&self, folder: &str, revision: i64, mut visit: impl FnMut(KeyValue)) -> Result<()> {
        let mut from = Vec::from(folder);
        loop {
            let page =
                self.range(&from, revision, GetOptions::new().with_range(end_of(folder)).with_limit(PAGE)).await?;
            page.kvs().iter().map(stored).for_each(&mut visit);
            match page.kvs().last().filter(|_| page.more()) {
                Some(last) => from = [last.key(), b"\0"].concat(),
                None => return Ok(()),
            }
        }
    }
}
