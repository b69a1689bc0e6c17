//! Writing a file after keeping a copy of the one that it replaces.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    base::{clock, events},
    config::paths,
    host::{File, Host},
};

/// A new folder for what is replaced.
pub fn aside(host: &Host) -> Result<String> {
    let dir = format!("{}/aside/{}", paths::STATE, clock::stamp());
    host.make_private_dir(&dir).map(|_| dir)
}

pub fn set_aside_and_write(host: &Host, files: impl IntoIterator<Item = (PathBuf, File)>) -> Result<()> {
    let mut kept: Option<String> = None;
    for (path, file) in files {
        if let Some(old) = host.read(&path)?.filter(|old| old.content != file.content) {
            let dir = kept.take().map_or_else(|| aside(host), Ok)?;
            host.write(format!("{}{}", kept.insert(dir), path.display()), &old)?;
        }
        host.write(&path, &file)?;
    }
    kept.inspect(|dir| events::note(format!("the files that were replaced are kept in {dir}")));
    Ok(())
}
