//! Files in a folder of this host.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use object_store::{Error, ObjectStore, ObjectStoreExt, local::LocalFileSystem, path::Path as Key};

use super::{
    shared,
    stamp::{self, Listed},
};
use crate::{
    backup::{
        Fault,
        stream::location::{CONFIG, Presence},
    },
    base::{task, within},
};

/// Enough for millions of files. It only ends the wait for a mount that hangs.
const LISTING: Duration = Duration::from_secs(1800);

pub struct Folder(LocalFileSystem, PathBuf);

fn create_private(folder: &Path) -> Result<()> {
    let created = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create {}", folder.display()))
}

impl Folder {
    pub async fn open(path: &Path, presence: Presence) -> Result<Self> {
        match presence {
            Presence::Required => ensure!(path.try_exists()?, Fault::NoRepository),
            Presence::Optional => create_private(path)?,
        }
        let files = LocalFileSystem::new_with_prefix(path)?.with_fsync(true).with_automatic_cleanup(true);
        let folder = Self(files, path.into());
        if presence == Presence::Required {
            folder.require_repository().await?;
        }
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

    /// Without holding it in memory. It replaces no file.
    pub async fn upload(&self, path: &str, mut content: impl Read + Send + 'static) -> Result<()> {
        if path != CONFIG {
            self.require_repository().await?;
        }
        let path = self.1.join(path);
        let store = move || {
            let folder = path.parent().context("it is in no folder")?;
            create_private(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            io::copy(&mut content, &mut draft)?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(&path)?;
            Ok(fs::File::open(folder)?.sync_all()?)
        };
        task::blocking(store).await?
    }

    pub async fn download(&self, path: &str, sink: &mut impl Write) -> Result<bool> {
        shared::download(&self.0, &Key::parse(path)?, sink).await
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
