//! The calls of the continuous backup that reach outside.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    rc::Rc,
};

use anyhow::{Result, ensure};

use crate::sim::{Edge, world::with};
use crate::{
    backup::{
        Fault, Repository,
        stream::{Listed, Stamp, Storage},
    },
    node::Agent,
};

impl Edge {
    /// The simulator runs `agent serve` itself, where a history needs it.
    pub fn is_service_due(self) -> Result<bool> {
        Ok(false)
    }

    pub fn parts<T>(self) -> Result<Vec<T>> {
        Ok(Vec::new())
    }

    /// The simulator has no pod network, and no kernel to look at.
    pub fn nothing_to_find<T: Default>(self) -> T {
        T::default()
    }

    pub fn is_hosts_own_service(self) -> bool {
        true
    }

    pub fn install_service(self) -> Result<()> {
        Ok(())
    }

    pub async fn back_up(self, agent: &Agent) -> Result<()> {
        Box::pin(crate::ops::backup::run(agent, None)).await.map(drop)
    }

    pub fn needs_batches(self) -> bool {
        false
    }

    async fn on_segments<T>(self, work: impl FnOnce(&mut BTreeMap<String, Rc<Vec<u8>>>) -> T) -> Result<T> {
        self.request(|world, own| {
            world.reach_repository(own)?;
            ensure!(world.backups.is_some(), Fault::NoRepository);
            Ok(work(&mut world.segments))
        })
        .await
    }

    pub async fn storage(self, repository: &Repository, cluster: &str) -> Result<Storage> {
        self.on_segments(|_| Storage::in_batches(repository, cluster)).await
    }

    pub async fn put_file(self, path: &str, content: Vec<u8>) -> Result<()> {
        self.on_segments(|files| files.insert(path.into(), content.into())).await?;
        with(|world| world.note_segment(self.0, path));
        self.changed_repository();
        Ok(())
    }

    pub async fn get_file(self, path: &str) -> Result<Option<Vec<u8>>> {
        self.on_segments(|files| files.get(path).map(|content| content.to_vec())).await
    }

    pub async fn list_files(self, folder: &str) -> Result<Listed> {
        let child = |(path, content): (&String, &Rc<Vec<u8>>)| {
            let below = path.strip_prefix(folder)?.strip_prefix('/')?;
            // A file here has no time. Its content's hash changes whenever that would.
            let modified = BuildHasherDefault::<DefaultHasher>::new().hash_one(content).cast_signed();
            Some(match below.split_once('/') {
                Some((name, _)) => (name.to_owned(), Stamp::Folder),
                None => (below.to_owned(), Stamp::File { size: content.len() as u64, modified }),
            })
        };
        self.on_segments(|files| files.iter().filter_map(child).collect()).await
    }

    pub async fn snapshot_files(self) -> Result<Option<BTreeSet<String>>> {
        self.request(|world, own| {
            world.reach_repository(own)?;
            let backups = world.backups.iter().flatten();
            Ok(Some(backups.filter_map(|backup| backup.listed["id"].as_str().map(String::from)).collect()))
        })
        .await
    }

    pub async fn delete_files(self, paths: &[String]) -> Result<()> {
        self.on_segments(|files| files.retain(|path, _| !paths.contains(path)))
            .await
            .map(|()| self.changed_repository())
    }
}
