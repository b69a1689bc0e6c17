//! Running a child as if it had been started on the host, from a privileged container.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::{sched, unistd};
use tokio::process::Command;

use super::Host;

impl Host {
    /// Makes the child enter the mount, UTS, IPC and network namespaces of the host's init, and its root.
    pub fn enter(&self, command: &mut Command) -> Result<()> {
        // These are the kernel's magic links, which `locate` would take for paths.
        let open = |name: &str| {
            let path = self.root.join("proc/1").join(name);
            fs::File::open(&path).with_context(|| {
                format!("cannot open {}; the container must be privileged, with the host's PIDs", path.display())
            })
        };
        let namespaces = ["ns/uts", "ns/ipc", "ns/net", "ns/mnt"].into_iter().map(open).collect::<Result<Vec<_>>>()?;
        let root = open("root")?;
        let enter = move || {
            namespaces.iter().try_for_each(|namespace| sched::setns(namespace, sched::CloneFlags::empty()))?;
            unistd::fchdir(&root)?;
            Ok(unistd::chroot(c".")?)
        };
        // SAFETY: these calls are async-signal-safe, and their files are opened beforehand.
        unsafe { command.pre_exec(enter) };
        Ok(())
    }

    /// Where the host's programs find this process's own root.
    pub fn way_back(&self) -> Result<PathBuf> {
        let pid = fs::read_link(self.root.join("proc/self")).context("the host's /proc is not mounted")?;
        Ok(Path::new("/proc").join(pid).join("root"))
    }
}
