//! The etcd that runs today, as a short way to what its stream and its backups hold.
//!
//! It knows the last minutes exactly, and every older value that has not changed since. Whenever it cannot tell, the
//! repository is read, so an error here is no failure.

use std::cell::Cell;

use anyhow::{Result, bail};

use super::{Id, encoding::Encoding};
use crate::{
    backup::Entry,
    etcd::{
        past::{Past, end_of},
        snapshot::keys::KeyValue,
    },
};

/// Far more kinds than a cluster has. It bounds the search among keys that are no objects.
const MOST_FOLDERS: usize = 5000;

pub struct Member {
    past: Past,
    /// The ID of the stream that it writes.
    stream: String,
    /// The last revision that the stream has.
    pub end: i64,
    /// The latest revision that could not be read. No earlier one is tried.
    failed_at: Cell<i64>,
}

/// What a key held at a revision.
pub enum Answer {
    Known(Option<KeyValue>),
    Unknown,
}

impl Member {
    pub fn new(past: Past, stream: String, end: i64) -> Self {
        Self { past, stream, end, failed_at: Cell::new(0) }
    }

    /// Whether the revisions of that base and its stream are this cluster's own.
    pub fn continues(&self, base: &Entry) -> bool {
        base.stream.as_ref().is_some_and(|stream| stream.id == self.stream)
    }

    async fn exactly(&self, key: &str, revision: i64) -> Answer {
        if revision > self.failed_at.get() {
            match self.past.get(key, revision).await {
                Ok(stored) => return Answer::Known(stored),
                Err(_) => self.failed_at.set(revision),
            }
        }
        Answer::Unknown
    }

    pub async fn value(&self, key: &str, revision: i64) -> Answer {
        match self.exactly(key, revision).await {
            Answer::Unknown => match self.exactly(key, self.end).await {
                Answer::Known(Some(stored)) if stored.mod_revision <= revision => Answer::Known(Some(stored)),
                _ => Answer::Unknown,
            },
            known => known,
        }
    }

    /// The folder of each kind that has an object at the stream's end.
    pub async fn folders(&self, encoding: &Encoding) -> Result<Vec<String>> {
        let (prefix, mut folders) = (&encoding.prefix, Vec::new());
        let mut from = Vec::from(prefix.as_str());
        for _ in 0..MOST_FOLDERS {
            let Some(key) = self.past.first_key(prefix, &from, self.end).await? else { return Ok(folders) };
            let folder = encoding.id(&key).map(|id| id.folder);
            from = folder.as_ref().map_or([&*key, b"\0"].concat(), |folder| end_of(&format!("{prefix}{folder}")));
            folders.extend(folder);
        }
        bail!("etcd has too many keys that are no objects")
    }

    /// `folder` is a kind's, and may go on with a namespace.
    pub async fn count(&self, encoding: &Encoding, folder: &str) -> Result<i64> {
        self.past.count(&format!("{}{folder}/", encoding.prefix), self.end).await
    }

    /// Gives `visit` each object of that folder at the stream's end.
    pub async fn read(&self, encoding: &Encoding, folder: &str, mut visit: impl FnMut(Id, KeyValue)) -> Result<()> {
        let each = |stored: KeyValue| {
            if let Some(id) = encoding.id(&stored.key) {
                visit(id, stored);
            }
        };
        self.past.read(&format!("{}{folder}/", encoding.prefix), self.end, each).await
    }
}
