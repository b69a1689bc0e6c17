//! The rollback files: what an upgrade replaces, kept on disk until the new version has proven itself.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use super::state;
use crate::{
    base::versioned,
    config::Component,
    host::{File, Host},
};

pub const PATH: &str = "/var/lib/controlplane-agent/rollback.json";
const BINARIES: &str = "/var/lib/controlplane-agent/rollback";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    /// Mode and base64 content; `None` for a file that was not there.
    files: BTreeMap<PathBuf, Option<(u32, String)>>,
    /// Where the copy of each replaced component is.
    binaries: BTreeMap<PathBuf, PathBuf>,
}

pub struct Before {
    /// `None` for a file that was not there.
    pub files: BTreeMap<PathBuf, Option<File>>,
    /// Where the copy of each replaced component is.
    pub binaries: BTreeMap<PathBuf, PathBuf>,
}

fn load(host: &Host) -> Result<Saved> {
    let none = Saved { version: FORMAT, files: BTreeMap::new(), binaries: BTreeMap::new() };
    let read = host.read(PATH)?.map_or(Ok(none), |file| versioned::read(PATH, &file.content, FORMAT));
    let remedy = "delete that file and run `agent upgrade` again, which then cannot roll the interrupted run back";
    Ok(read.map_err(|error| error.with_remedy(remedy))?)
}

pub fn read(host: &Host) -> Result<Before> {
    let (Saved { files: saved, binaries, .. }, mut files) = (load(host)?, BTreeMap::new());
    for (path, old) in saved {
        let decode = |(mode, content)| BASE64_STANDARD.decode(content).map(|content| File { content, mode });
        files.insert(path, old.map(decode).transpose().with_context(|| format!("{PATH} is damaged"))?);
    }
    Ok(Before { files, binaries })
}

/// What an interrupted run saved stays: only that is known to have worked.
pub fn save<'a>(
    host: &Host,
    files: impl Iterator<Item = &'a PathBuf>,
    components: &[(Component, PathBuf)],
) -> Result<()> {
    let mut saved = load(host)?;
    for (component, _) in components.iter().filter(|(component, _)| !component.archive) {
        if host.exists(&component.path)? && !saved.binaries.contains_key(&component.path) {
            let copy = PathBuf::from(BINARIES).join(&component.name);
            copy_binary(host, &component.path, &copy)?;
            saved.binaries.insert(component.path.clone(), copy);
        }
    }
    for path in files.cloned().chain([state::PATH.into()]) {
        let old = host.read(&path)?.map(|file| (file.mode, BASE64_STANDARD.encode(file.content)));
        saved.files.entry(path).or_insert(old);
    }
    host.write(PATH, &File::private(serde_json::to_vec(&saved)?)).map(drop)
}

pub fn discard(host: &Host) -> Result<()> {
    host.remove(PATH)?;
    host.remove(BINARIES)
}

pub fn copy_binary(host: &Host, from: &Path, to: &Path) -> Result<()> {
    host.write_from(to, std::fs::File::open(host.locate(from)?)?, 0o755)
}
