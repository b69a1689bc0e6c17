//! The calls of the continuous backup that reach outside.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use anyhow::{Result, ensure};

use super::{
    Edge,
    world::{World, with},
};
use crate::{
    backup::{Fault, Repository, stream::Storage},
    etcd::watch::{Broken, Revision},
    node::Agent,
};

impl Edge {
    /// The simulator runs `agent serve` itself, where a history needs it.
    pub fn is_service_due(self) -> Result<bool> {
        Ok(false)
    }

    pub fn install_service(self) -> Result<()> {
        Ok(())
    }

    pub async fn back_up(self, agent: &Agent) -> Result<()> {
        Box::pin(crate::ops::backup::run(agent, None)).await.map(drop)
    }

    pub async fn watch(
        self,
        url: &str,
        cluster: u64,
        next: &mut i64,
        began_at: &mut Option<i64>,
    ) -> Result<Vec<Revision>> {
        loop {
            let found = self.await_member(url, Duration::from_secs(3), World::serving).await?;
            ensure!(found == cluster, "{url} is a member of another cluster now");
            let latest = with(|world| world.clusters[&cluster].committed.revision);
            ensure!(began_at.is_some() || latest >= *next, Broken::Diverged);
            let revisions = with(|world| world.revisions(cluster, *next, *began_at.get_or_insert(latest)))?;
            *next += revisions.len() as i64;
            if !revisions.is_empty() {
                return Ok(revisions);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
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
        self.on_segments(|files| files.insert(path.into(), content.into())).await.map(|_| self.effect(true))
    }

    pub async fn get_file(self, path: &str) -> Result<Option<Vec<u8>>> {
        self.on_segments(|files| files.get(path).map(|content| content.to_vec())).await
    }

    pub async fn list_files(self, folder: &str) -> Result<Vec<String>> {
        let child = |path: &String| Some(path.strip_prefix(folder)?.split('/').nth(1)?.to_owned());
        let mut names = self.on_segments(|files| Vec::from_iter(files.keys().filter_map(child))).await?;
        names.dedup();
        Ok(names)
    }

    pub async fn delete_files(self, paths: &[String]) -> Result<()> {
        self.on_segments(|files| files.retain(|path, _| !paths.contains(path))).await.map(|()| self.effect(true))
    }
}
