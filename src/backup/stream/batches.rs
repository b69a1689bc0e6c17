//! Files as restic snapshots, one each, for the backends that only restic can reach. Each call is a run of restic.

use std::{cell::RefCell, collections::BTreeSet, fs};

use anyhow::{Context, Result};
use serde_json::Value;

use super::objects::{Listed, Stamp};
use crate::backup::{Repository, entry::Snapshot, restic::Work};

const TAG: &str = "controlplane-agent-segment";
const FILE: &str = "segment";

pub struct Batches {
    repository: Repository,
    /// The path and the snapshot's ID of each file that was listed or written.
    known: RefCell<BTreeSet<(String, String)>>,
}

impl Batches {
    pub fn new(repository: Repository) -> Self {
        Self { repository, known: RefCell::default() }
    }

    fn ids(&self, paths: &[String]) -> Vec<String> {
        self.known.borrow().iter().filter(|(path, _)| paths.contains(path)).map(|(_, id)| id.clone()).collect()
    }

    pub async fn put(&self, path: &str, content: Vec<u8>) -> Result<()> {
        let (repository, tags) = (&self.repository, format!("--tag={TAG},path={path}"));
        let staging = repository.host.stage()?;
        fs::write(staging.path().join(FILE), content).context("cannot stage the segment")?;
        let arguments = ["backup", "--json", "--quiet", "--force", "--no-scan", "--host=stream", &tags, FILE];
        let output = repository.locking(&arguments, Work::Background(Some(staging.path())), repository.lock_patience);
        let id = |line: &[u8]| Some(serde_json::from_slice::<Value>(line).ok()?["snapshot_id"].as_str()?.to_owned());
        let id =
            output.await?.stdout.split(|byte| *byte == b'\n').find_map(id).context("restic named no new snapshot")?;
        self.known.borrow_mut().insert((path.into(), id));
        Ok(())
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let Some(id) = self.ids(&[path.into()]).pop() else { return Ok(None) };
        match self.repository.restic.run(&["dump", "--no-lock", &id, &format!("/{FILE}")], Work::Download).await {
            Ok(output) => Ok(Some(output.stdout)),
            Err(error) => {
                self.refresh().await?;
                if self.ids(&[path.into()]).contains(&id) { Err(error) } else { Ok(None) }
            }
        }
    }

    async fn refresh(&self) -> Result<()> {
        let output =
            self.repository.restic.run(&["snapshots", "--json", "--no-lock", "--tag", TAG], Work::Quick).await?;
        let snapshots: Option<Vec<Snapshot>> = serde_json::from_slice(&output.stdout)?;
        self.known.replace(snapshots.into_iter().flatten().filter_map(|it| Some((it.tag("path")?, it.id))).collect());
        Ok(())
    }

    pub async fn list(&self, folder: &str) -> Result<Listed> {
        self.refresh().await?;
        let child = |(path, id): &(String, String)| {
            let below = path.strip_prefix(folder)?.strip_prefix('/')?;
            Some(match below.split_once('/') {
                Some((name, _)) => (name.to_owned(), Stamp::Folder),
                None => (below.to_owned(), Stamp::Snapshot(id.clone())),
            })
        };
        Ok(self.known.borrow().iter().filter_map(child).collect())
    }

    pub async fn delete(&self, paths: &[String]) -> Result<()> {
        if self.ids(paths).len() < paths.len() {
            self.refresh().await?;
        }
        self.repository.forget(&self.ids(paths)).await?;
        self.known.borrow_mut().retain(|(path, _)| !paths.contains(path));
        Ok(())
    }
}
