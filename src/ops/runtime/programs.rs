//! Replacing the runtime's programs, so that the old ones can come back, also after a power cut.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{host::Host, remote::parcel::NewRuntime};

/// Has the old programs, each below it at its own path, until the new ones have been seen to work.
const ROLLBACK: &str = "/var/lib/controlplane-agent/runtime-rollback";
const MODE: u32 = 0o755;

fn copy(host: &Host, from: &Path, to: &Path) -> Result<()> {
    host.write_from(to, std::fs::File::open(host.locate(from)?)?, MODE)
}

fn saved_at(program: &Path) -> PathBuf {
    Path::new(ROLLBACK).join(program.strip_prefix("/").unwrap_or(program))
}

pub fn has_old(host: &Host) -> Result<bool> {
    host.exists(ROLLBACK)
}

/// A copy from an interrupted run stays, since the installed program may be the new one by now.
pub fn replace(host: &Host, new: &NewRuntime) -> Result<()> {
    for installed in new.programs.values() {
        if host.exists(installed)? && !host.exists(saved_at(installed))? {
            copy(host, installed, &saved_at(installed))?;
        }
    }
    new.programs.iter().try_for_each(|(waiting, installed)| copy(host, waiting, installed))
}

pub fn put_back(host: &Host) -> Result<()> {
    let saved = host.locate(ROLLBACK)?;
    for entry in walkdir::WalkDir::new(&saved).into_iter().filter(|_| saved.exists()) {
        let entry = entry?;
        // A hidden file is half of a copy.
        if entry.file_type().is_file() && !entry.file_name().to_string_lossy().starts_with('.') {
            let installed = Path::new("/").join(entry.path().strip_prefix(&saved)?);
            copy(host, &saved_at(&installed), &installed)?;
        }
    }
    Ok(())
}

pub fn forget_old(host: &Host) -> Result<()> {
    host.remove(ROLLBACK)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::File;

    #[test]
    fn the_old_programs_come_back_also_after_a_second_try() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.write("/bin/runc", &File::public("old")).unwrap();
        host.write("/new", &File::public("new")).unwrap();
        let new = NewRuntime { programs: [("/new".into(), "/bin/runc".into())].into(), ..NewRuntime::default() };
        for _ in 0..2 {
            replace(&host, &new).unwrap();
            assert_eq!(host.require("/bin/runc").unwrap(), b"new");
        }
        put_back(&host).unwrap();
        assert_eq!(host.read("/bin/runc").unwrap(), Some(File { content: "old".into(), mode: MODE }));
    }
}
