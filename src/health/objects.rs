//! The promise "objects are back": each is read again after the controllers have had their turn.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use serde_json::Value;

use crate::{archive::Head, cluster::Api};

const PARALLEL: usize = 16;
/// The values of Secrets are not needed.
const ONLY_METADATA: &[(&str, &str)] =
    &[("accept", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json")];

/// An object that has just been written.
pub struct Written {
    pub path: String,
    pub uid: String,
}

/// Why an object does not count as back.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Absence {
    #[error("something has deleted it again")]
    Deleted,
    #[error("something is deleting it again")]
    Terminating,
    #[error("something has deleted it again, and made another of its name")]
    Replaced,
    #[error("it could not be read again: {0}")]
    Unchecked(String),
}

fn judge(written: &Written, found: Result<Option<Value>>) -> Option<Absence> {
    match found.map(|found| found.as_ref().map(Head::of)) {
        Err(error) => Some(Absence::Unchecked(format!("{error:#}"))),
        Ok(None) => Some(Absence::Deleted),
        Ok(Some(head)) if head.uid != written.uid => Some(Absence::Replaced),
        Ok(Some(head)) => head.is_terminating().then_some(Absence::Terminating),
    }
}

/// Gives the controllers that long. Then says for each object, in order, what is wrong with it.
pub async fn absences(api: &Api, objects: &[Written], turn: Duration) -> Vec<Option<Absence>> {
    tokio::time::sleep(turn).await;
    let api = api.clone().with_headers(ONLY_METADATA);
    let read = async |written: &Written| judge(written, api.get(&written.path).await);
    stream::iter(objects).map(read).buffered(PARALLEL).collect().await
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_very_object_that_was_written_counts() {
        let written = Written { path: String::new(), uid: "new".into() };
        let found = |metadata: Value| Ok(Some(json!({"metadata": metadata})));
        for (found, expected) in [
            (found(json!({"uid": "new"})), None),
            (found(json!({"uid": "other"})), Some(Absence::Replaced)),
            (found(json!({"uid": "new", "deletionTimestamp": "2026-01-01T00:00:00Z"})), Some(Absence::Terminating)),
            (Ok(None), Some(Absence::Deleted)),
            (Err(anyhow::anyhow!("no answer")), Some(Absence::Unchecked("no answer".into()))),
        ] {
            assert_eq!(judge(&written, found), expected);
        }
    }
}
