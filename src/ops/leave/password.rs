//! The repository's password and credentials, which open every backup and so every key.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{
    base::events,
    config::Password,
    driver::{Recovery, Step},
    fleet::Session,
};

/// Those that are the host's own. It warns of the others.
pub fn own_files(session: &Session) -> Result<Vec<PathBuf>> {
    let (host, Some(backup)) = (session.host(), &session.settings.backup) else { return Ok(Vec::new()) };
    let password = if let Some(Password::File(path)) = &backup.password { Some(path) } else { None };
    let mut own = Vec::new();
    for path in password.into_iter().chain(&backup.environment_file) {
        if !host.locate(path)?.is_file() {
            continue;
        }
        match host.is_mounted_in(path)? {
            true => events::warn(format!("{} opens the backups. It is on another mount, so it stays", path.display())),
            false => own.push(path.clone()),
        }
    }
    Ok(own)
}

pub fn names(files: &[PathBuf]) -> String {
    Vec::from_iter(files.iter().map(|path| path.to_string_lossy())).join(" and ")
}

pub fn erase(files: Vec<PathBuf>) -> Step {
    Step::new("erase-password", format!("delete {}", names(&files)), Recovery::NoReturn, async move |work| {
        let host = work.session.host();
        for path in &files {
            // If it is a link, the secret is in what it leads to.
            host.remove(Path::new("/").join(host.locate(path)?.strip_prefix(host.root())?))?;
            host.remove(path)?;
        }
        Ok(())
    })
}
