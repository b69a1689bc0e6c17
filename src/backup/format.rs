//! A backup's folder: `manifest.json`, `etcd.snapshot` and `files/<host path>`; and KubeZero's, which is only read.

use std::{
    collections::BTreeMap,
    fmt, fs,
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Fault, Ownership, timeline::Timeline};
use crate::{
    config::{Version, paths},
    etcd::{snapshot::Digest, streams::Stream},
    host::{File, FileSet, Host, Permissions},
    pki::sha256_hex,
};

pub const FORMAT: u32 = 1;
pub const SNAPSHOT_FILE: &str = "etcd.snapshot";
pub(super) const MANIFEST_FILE: &str = "manifest.json";
pub(super) const FILES_DIR: &str = "files";
pub(super) const KUBEZERO_DIR: &str = "/tmp/kubezero";
pub(super) const KUBEZERO_SNAPSHOT_FILE: &str = "etcd_snapshot";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub version: u32,
    pub cluster: String,
    pub ca_pin: String,
    /// Only where it is not `ca_pin`: the CA has been replaced since the cluster's first backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_uid: Option<String>,
    /// Hex. Every restore makes a new one.
    pub etcd_cluster_id: String,
    pub kubernetes_version: Version,
    pub etcd_version: Version,
    pub etcd_image: Option<String>,
    pub revision: i64,
    pub members: Vec<MemberRecord>,
    /// The node that took the backup.
    pub host: String,
    pub time: Timestamp,
    pub reason: Reason,
    pub snapshot: Digest,
    pub files: BTreeMap<PathBuf, FileRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    #[serde(default, skip_serializing_if = "Ownership::is_empty")]
    pub ownership: Ownership,
    /// The stream that goes on from this backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<Stream>,
    /// A hash of the CAs and the encryption keys among `files`. Only beside `stream`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<String>,
    /// The ID and the phase of the latest rotation, as `ID.PHASE`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotation: Option<String>,
    /// Missing from backups of version 0.1.0, and from those that were taken without a quorum.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Timeline>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberRecord {
    pub name: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRecord {
    pub sha256: String,
    pub mode: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reason {
    Regular,
    BeforeUpgrade,
    AfterUpgrade,
    AfterRestore,
}

/// The same word as in JSON.
impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// A fetched backup, without its snapshot.
#[derive(Clone, Debug)]
pub struct Contents {
    /// KubeZero's backups have none.
    pub manifest: Option<Manifest>,
    pub files: FileSet,
}

impl Contents {
    /// What this host's files are to get. A backup that records no owners gives only its modes.
    pub fn permissions(&self, host: &Host) -> Result<BTreeMap<PathBuf, Permissions>> {
        let of_root = |file: &File| Permissions { mode: file.mode | 0o400, uid: 0, gid: 0 };
        let mut all = BTreeMap::from_iter(self.files.iter().map(|(path, file)| (path.clone(), of_root(file))));
        if let Some(manifest) = &self.manifest {
            all.extend(manifest.ownership.for_host(host)?);
        }
        Ok(all)
    }
}

impl Manifest {
    fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(json).context("its manifest has no version")?;
        ensure!(version <= FORMAT, Fault::NewerFormat);
        serde_json::from_slice(json).context("its manifest is invalid")
    }
}

fn staged_path(dir: &Path, host_path: &Path) -> Result<PathBuf> {
    let plain = |path: &&Path| path.components().all(|part| matches!(part, Component::Normal(_)));
    let relative = host_path.strip_prefix("/").ok().filter(plain);
    let relative = relative.with_context(|| format!("{} is not a plain absolute path", host_path.display()))?;
    Ok(dir.join(FILES_DIR).join(relative))
}

/// Writes the files and the manifest, which then records them, beside the snapshot in a private folder.
pub fn stage(dir: impl AsRef<Path>, manifest: &mut Manifest, files: &FileSet) -> Result<()> {
    let dir = dir.as_ref();
    let write = |path: &Path, file: &File| {
        let write = || {
            path.parent().map_or(Ok(()), |parent| fs::DirBuilder::new().recursive(true).mode(0o700).create(parent))?;
            let mut options = fs::OpenOptions::new();
            options.write(true).create(true).truncate(true).mode(file.mode | 0o400).open(path)?.write_all(&file.content)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    };
    manifest.files.clear();
    for (path, file) in files {
        write(&staged_path(dir, path)?, file)?;
        manifest.files.insert(path.clone(), FileRecord { sha256: sha256_hex(&file.content), mode: file.mode });
    }
    write(&dir.join(MANIFEST_FILE), &File::private(serde_json::to_string_pretty(manifest)? + "\n"))
}

/// Reads what `stage` wrote, checking each file against the manifest.
pub(super) fn read(dir: &Path) -> Result<Contents> {
    let manifest = Manifest::parse(&fs::read(dir.join(MANIFEST_FILE)).context("cannot read its manifest")?)?;
    let mut files = FileSet::new();
    for (path, record) in &manifest.files {
        let content = fs::read(staged_path(dir, path)?).with_context(|| format!("it lacks {}", path.display()))?;
        ensure!(sha256_hex(&content) == record.sha256, "{} does not match its hash in the manifest", path.display());
        files.insert(path.clone(), File { content, mode: record.mode & 0o777 });
    }
    Ok(Contents { manifest: Some(manifest), files })
}

/// KubeZero's folder is a part of /etc/kubernetes.
pub(super) fn read_kubezero(dir: &Path) -> Result<Contents> {
    let folder = Host::open(dir)?;
    let mut files = FileSet::new();
    for name in ["pki", "admin.conf", "super-admin.conf"] {
        let found = folder.read_tree(name)?;
        files.extend(found.into_iter().map(|(path, file)| (Path::new(paths::KUBERNETES).join(path), file)));
    }
    ensure!(files.contains_key(Path::new(paths::CA_CERT)), "it lacks pki/ca.crt");
    Ok(Contents { manifest: None, files })
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const V1: &str = include_str!("fixtures/manifest-v1.json");

    pub fn manifest() -> Manifest {
        Manifest::parse(V1.as_bytes()).unwrap()
    }

    #[test]
    fn version_1_is_read_and_written_as_released() {
        assert_eq!(serde_json::to_string_pretty(&manifest()).unwrap(), V1.trim_end());
    }

    #[test]
    fn a_newer_manifest_is_refused_whatever_its_shape() {
        let error = Manifest::parse(br#"{"version": 2, "cluster": {}}"#).unwrap_err();
        assert_eq!(error.downcast_ref(), Some(&Fault::NewerFormat));
    }

    #[test]
    fn staged_files_read_back_unless_altered_or_missing() {
        let dir = tempfile::tempdir().unwrap();
        let files = FileSet::from([("/etc/a b/key".into(), File::private("k")), ("/c".into(), File::public("c"))]);
        stage(&dir, &mut manifest(), &files).unwrap();
        assert_eq!(read(dir.path()).unwrap().files, files);

        fs::write(dir.path().join("files/c"), "x").unwrap();
        assert_eq!(read(dir.path()).unwrap_err().to_string(), "/c does not match its hash in the manifest");
        fs::remove_file(dir.path().join("files/c")).unwrap();
        assert_eq!(read(dir.path()).unwrap_err().to_string(), "it lacks /c");
    }

    #[test]
    fn a_path_cannot_leave_the_folder() {
        for path in ["relative", "/etc/../../x"] {
            assert!(staged_path(Path::new("/stage"), Path::new(path)).is_err(), "{path}");
        }
    }
}
