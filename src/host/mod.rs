//! The only code that touches the host: files under its root, child processes, services, the container runtime.

mod components;
pub mod download;
mod files;
pub mod kernel;
pub mod links;
pub mod listener;
mod lock;
pub mod memory;
pub mod name_service;
mod namespaces;
pub mod neighbours;
pub mod network;
pub mod nftables;
pub mod output;
mod permissions;
pub mod pod_traffic;
pub mod port_block;
pub mod process;
pub mod proxy;
mod runtime;
pub mod services;
#[cfg(all(test, feature = "real-programs"))]
mod services_tests;
mod space;

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
pub use components::copy_hashing;
pub use files::{Draft, File, FileSet};
pub use lock::{FileLock, Staging};
pub use permissions::Permissions;
pub use runtime::{Container, Runtime, settings::RuntimeSettings};
pub use space::Disk;

use crate::base::simulated;

/// A host, seen through its root folder: `/`, or `/host` from a container.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn open(root: &Path) -> Result<Self> {
        let root = root.canonicalize().with_context(|| {
            format!("cannot open the host root {}; mount the host there or correct --host-root", root.display())
        })?;
        ensure!(root.is_dir(), "the host root {} is not a folder; correct --host-root", root.display());
        Ok(Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn is_own_root(&self) -> bool {
        self.root == Path::new("/")
    }

    /// Where this process finds a path of the host. Symlinks resolve inside the host root.
    pub fn locate(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        simulated!(locate(self, path));
        safe_path::scoped_join(&self.root, path).with_context(|| format!("cannot resolve {}", path.display()))
    }
}

/// Only "no such file" is absence; any other error stays one.
fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
