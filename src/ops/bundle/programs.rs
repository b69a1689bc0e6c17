//! Runs the cluster's own kubeadm, kubectl and helm on this machine, to ask them for images.

use std::{
    collections::BTreeMap,
    fs::File,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::sys::statvfs::{FsFlags, statvfs};
use tempfile::TempDir;
use tokio::process::Command;

use crate::{
    base::{Refusal, task},
    config::{Settings, remote::Downloads},
    host::process,
    supply::{Arch, Blob, Package, bundle},
};

pub struct Programs<'a> {
    settings: &'a Settings,
    downloads: &'a Downloads,
    /// The bundle's files so far, which spare a second download.
    files: BTreeMap<String, Blob>,
    scratch: &'a Path,
}

/// A folder from which programs can run. Hardened machines mount `/tmp`, and often `/var/tmp`, with `noexec`.
pub fn scratch_folder(out: &Path) -> Result<TempDir> {
    let beside_out = std::path::absolute(out)?.parent().map(PathBuf::from);
    let home = std::env::var_os("HOME").map(PathBuf::from);
    let candidates = [Some(std::env::temp_dir()), Some("/var/tmp".into()), beside_out, home].into_iter().flatten();
    let mut usable = candidates.filter(|it| statvfs(it).is_ok_and(|it| !it.flags().contains(FsFlags::ST_NOEXEC)));
    let folder = usable.find_map(|folder| tempfile::tempdir_in(folder).ok());
    Ok(folder
        .ok_or(Refusal::new("no temporary folder lets programs run; set TMPDIR to one that is not mounted noexec"))?)
}

impl<'a> Programs<'a> {
    pub fn new(
        settings: &'a Settings,
        downloads: &'a Downloads,
        files: &BTreeMap<String, Blob>,
        scratch: &'a Path,
    ) -> Self {
        Self { settings, downloads, files: files.clone(), scratch }
    }

    pub fn scratch(&self) -> &Path {
        self.scratch
    }

    pub async fn path(&self, package: Package) -> Result<PathBuf> {
        let (name, path) = (package.program(), self.scratch.join(package.program()));
        if path.exists() {
            return Ok(path);
        }
        let (release, mirror) =
            (package.release(self.settings, self.downloads, Arch::OWN), self.downloads.mirror.clone());
        let blob = match self.files.get(&(bundle::programs(&release) + name)) {
            Some(blob) => blob.clone(),
            None => {
                let programs = task::blocking(move || release.download(mirror.as_ref())).await??;
                programs.into_iter().find(|(own, _)| own == name).context("its download lacks it")?.1
            }
        };
        std::io::copy(&mut blob.reader(), &mut File::options().write(true).create_new(true).mode(0o700).open(&path)?)?;
        Ok(path)
    }

    /// With the caller's environment, which has its proxies and helm's logins.
    pub async fn command(&self, package: Package) -> Result<Command> {
        let mut command = process::command(self.path(package).await?)?;
        command.envs(std::env::vars_os()).current_dir(self.scratch);
        Ok(command)
    }
}
