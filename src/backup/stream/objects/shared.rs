//! The requests that a folder and a bucket share.

use std::io::Write;

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use object_store::{Error, ObjectStore, ObjectStoreExt, path::Path as Key};

use crate::backup::stream::segment::MAX_BYTES;

pub async fn get(store: &impl ObjectStore, key: &Key) -> Result<Option<Vec<u8>>> {
    let found = match store.get(key).await {
        Err(Error::NotFound { .. }) => return Ok(None),
        found => found?,
    };
    ensure!(found.meta.size <= MAX_BYTES as u64, "{key} is too large for a segment");
    Ok(Some(found.bytes().await?.into()))
}

/// Piece by piece. Returns whether there is such a file.
pub async fn download(store: &impl ObjectStore, key: &Key, sink: &mut impl Write) -> Result<bool> {
    let mut pieces = match store.get(key).await {
        Err(Error::NotFound { .. }) => return Ok(false),
        found => found?.into_stream(),
    };
    while let Some(piece) = pieces.next().await {
        sink.write_all(&piece?)?;
    }
    Ok(true)
}

/// A file that is gone already is no error.
pub async fn delete(store: &impl ObjectStore, keys: &[Key]) -> Result<()> {
    let mut results = store.delete_stream(stream::iter(keys.to_owned()).map(Ok).boxed());
    while let Some(result) = results.next().await {
        if !matches!(result, Err(Error::NotFound { .. })) {
            result?;
        }
    }
    Ok(())
}
