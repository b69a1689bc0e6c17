//! The fake restic, with its repository in memory.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::world::{StoredBackup, World, replace};
use crate::{backup::Fault, config::sha256};

impl World {
    pub fn reach_repository(&self, from: usize) -> Result<()> {
        ensure!(!self.machines[from].is_cut && !self.is_repository_down, Fault::Unreachable);
        Ok(())
    }

    /// `dir` is its working folder. Returns its stdout.
    pub fn restic(&mut self, words: &[&str], dir: Option<&Path>) -> Result<String> {
        let (flag, id) =
            (|name: &str| words.iter().find_map(|word| word.strip_prefix(name)), sha256(&self.new_id().to_be_bytes()));
        if words[0] == "init" {
            ensure!(self.backups.is_none(), "config file already exists");
            self.backups = Some(Vec::new());
        }
        let backups = self.backups.as_mut().ok_or(Fault::NoRepository)?;
        match words[0] {
            "snapshots" => return Ok(Value::from_iter(backups.iter().map(|backup| backup.listed.clone())).to_string()),
            "backup" => {
                let (dir, mut files) = (dir.context("no folder")?, BTreeMap::new());
                for entry in
                    walkdir::WalkDir::new(dir).into_iter().flatten().filter(|entry| entry.file_type().is_file())
                {
                    files.insert(entry.path().strip_prefix(dir)?.into(), std::fs::read(entry.path())?);
                }
                let summary = json!({"snapshot_id": id, "total_files_processed": files.len()});
                let time = flag("--time=").context("no time")?.replace(' ', "T") + "Z";
                let tags = Vec::from_iter(flag("--tag=").context("no tags")?.split(','));
                let listed =
                    json!({"id": id, "time": time, "hostname": flag("--host="), "tags": tags, "summary": summary});
                backups.push(StoredBackup { listed, files }.into());
                return Ok(summary.to_string());
            }
            "restore" => {
                let backup =
                    backups.iter().find(|backup| backup.listed["id"] == words[1]).context("no matching ID found")?;
                let target = Path::new(flag("--target=").context("no target")?);
                let wanted = backup.files.iter().filter(|(path, _)| path.to_str() != flag("--exclude=/"));
                wanted.for_each(|(path, content)| replace(&target.join(path), content));
            }
            "forget" => backups.retain(|backup| words.iter().all(|id| backup.listed["id"] != *id)),
            _ => {}
        }
        Ok(String::new())
    }
}
