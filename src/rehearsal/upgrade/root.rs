//! The folder that the programs have as their root. It has copies of the files that they read, at the paths that
//! their flags name, so the flags stay as they are and nothing of the host can be written.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    unistd::{chdir, chroot},
};
use serde_json::Value;

use crate::{
    config::{Settings, yaml},
    host::{FileSet, Host},
    kubeadm::static_pod::StaticPod,
};

/// The programs, their logs, etcd's data and the audit log.
pub const OWN: &str = "/rehearsal";
/// What any program needs, and the libraries of one that is not static.
const SYSTEM: [&str; 6] = ["/dev", "/proc", "/lib", "/lib64", "/usr/lib", "/usr/lib64"];

pub struct Root {
    dir: PathBuf,
    /// Those of KMS plugins, each with its path inside. They are the only way out.
    sockets: Vec<(PathBuf, PathBuf)>,
}

impl Root {
    /// `planned` are the files that the upgrade would put on the host.
    pub fn make(dir: PathBuf, host: &Host, settings: &Settings, pods: &[StaticPod], planned: &FileSet) -> Result<Self> {
        let mut root = Self { dir, sockets: Vec::new() };
        for folder in [OWN, "/tmp"] {
            fs::create_dir_all(root.path(folder))?;
        }
        let names = format!("{} {}", settings.node.etcd_host, settings.endpoint.host);
        root.write("/etc/hosts", format!("127.0.0.1 localhost\n{} {names}\n", settings.node.address))?;
        for pod in pods {
            let inputs = pod.inputs(host, planned)?;
            inputs.iter().try_for_each(|(path, file)| root.write(path, &file.content))?;
            let encryption = pod.flag("encryption-provider-config").and_then(|path| inputs.get(Path::new(path)));
            for inside in encryption.map(|file| kms_sockets(&file.content)).unwrap_or_default() {
                if let Some(socket) = pod.host_path_of(&inside) {
                    root.write(&inside, "")?;
                    root.sockets.push((host.locate(socket)?, inside));
                }
            }
        }
        Ok(root)
    }

    /// Where something inside is, seen from outside.
    pub fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.dir.join(inside.as_ref().strip_prefix("/").unwrap_or(inside.as_ref()))
    }

    pub fn write(&self, inside: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(inside);
        fs::create_dir_all(path.parent().unwrap_or(&self.dir))?;
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Makes it the root of this thread and of its children. The mounts exist only for them.
    pub fn enter(&self) -> Result<()> {
        const NONE: Option<&str> = None;
        unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).context("cannot detach the mounts")?;
        let bind = |source: &Path, inside: &Path| {
            mount(Some(source), &self.path(inside), NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
                .with_context(|| format!("cannot give the rehearsal {}", source.display()))
        };
        for folder in SYSTEM.map(Path::new).into_iter().filter(|folder| folder.exists()) {
            fs::create_dir_all(self.path(folder))?;
            bind(folder, folder)?;
        }
        self.sockets.iter().try_for_each(|(socket, inside)| bind(socket, inside))?;
        chroot(&self.dir).and_then(|()| chdir("/")).context("cannot change the root folder")
    }
}

fn kms_sockets(encryption_config: &[u8]) -> Vec<PathBuf> {
    let config: Value = yaml::parse(encryption_config).unwrap_or_default();
    let resources = config["resources"].as_array().into_iter().flatten();
    let providers = resources.filter_map(|resource| resource["providers"].as_array()).flatten();
    providers.filter_map(|it| it["kms"]["endpoint"].as_str()?.strip_prefix("unix://")).map(PathBuf::from).collect()
}
