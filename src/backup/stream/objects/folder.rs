//! Files in a folder of this host.

use std::{path::Path, time::Duration};

use anyhow::{Result, ensure};
use object_store::{Error, ObjectStore, ObjectStoreExt, local::LocalFileSystem, path::Path as Key};

use super::{
    shared,
    stamp::{self, Listed},
};
use crate::{
    backup::{Fault, stream::location::CONFIG},
    base::within,
};

/// Enough for millions of files. It only ends the wait for a mount that hangs.
const LISTING: Duration = Duration::from_secs(1800);

pub struct Folder(LocalFileSystem);

impl Folder {
    pub async fn open(path: &Path) -> Result<Self> {
        ensure!(path.try_exists()?, Fault::NoRepository);
        let folder = Self(LocalFileSystem::new_with_prefix(path)?.with_fsync(true).with_automatic_cleanup(true));
        folder.require_repository().await?;
        Ok(folder)
    }

    async fn require_repository(&self) -> Result<()> {
        match self.0.head(&CONFIG.into()).await {
            Err(Error::NotFound { .. }) => Err(Fault::NoRepository.into()),
            found => Ok(found.map(drop)?),
        }
    }

    pub async fn put(&self, path: &str, content: Vec<u8>) -> Result<()> {
        // Once a mount is gone, its folder is on the host's own disk.
        self.require_repository().await?;
        Ok(self.0.put(&Key::parse(path)?, content.into()).await.map(drop)?)
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        shared::get(&self.0, &Key::parse(path)?).await
    }

    pub async fn list(&self, folder: &str) -> Result<Listed> {
        Ok(stamp::of_objects(within(LISTING, self.0.list_with_delimiter(Some(&Key::parse(folder)?))).await?))
    }

    pub async fn delete(&self, paths: &[String]) -> Result<()> {
        shared::delete(&self.0, &paths.iter().map(Key::parse).collect::<Result<Vec<_>, _>>()?).await
    }
}
