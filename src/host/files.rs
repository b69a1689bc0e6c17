//! Reading and durably writing the host's files.

use std::{
    collections::BTreeMap,
    fmt, fs,
    io::{self, Read, Seek},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Host, Permissions, found};
use crate::base::simulated;

/// Files by their path on the host.
pub type FileSet = BTreeMap<PathBuf, File>;

#[derive(Clone, PartialEq, Eq)]
pub struct File {
    pub content: Vec<u8>,
    pub mode: u32,
}

impl File {
    pub fn public(content: impl Into<Vec<u8>>) -> Self {
        Self { content: content.into(), mode: 0o644 }
    }

    pub fn private(content: impl Into<Vec<u8>>) -> Self {
        Self { content: content.into(), mode: 0o600 }
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} bytes, mode {:o}", self.content.len(), self.mode)
    }
}

/// A file's new content, on the disk beside it until it is placed or dropped.
pub struct Draft {
    path: PathBuf,
    partial: PathBuf,
    target: PathBuf,
}

impl Draft {
    pub fn set(&self, permissions: Permissions) -> Result<()> {
        permissions.apply(&self.partial).with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn place(self) -> Result<()> {
        let placed = fs::rename(&self.partial, &self.target).and_then(|()| sync_parent(&self.target));
        placed.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.partial);
    }
}

/// Where a file's draft is. Hidden, so the kubelet ignores it; fixed, so the next run finds what a kill left.
fn partial(file: &Path) -> PathBuf {
    file.with_file_name(format!(".{}.partial", file.file_name().unwrap_or_default().display()))
}

fn sync_content(file: &fs::File) -> io::Result<()> {
    simulated!(sync_content());
    file.sync_all()
}

fn sync_parent(path: &Path) -> io::Result<()> {
    simulated!(sync_parent(path));
    path.parent().map_or(Ok(()), |parent| fs::File::open(parent)?.sync_all())
}

impl Host {
    pub fn exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        let path = path.as_ref();
        self.locate(path)?.try_exists().with_context(|| format!("cannot look at {}", path.display()))
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<File>> {
        let path = path.as_ref();
        let located = self.locate(path)?;
        let read =
            || Ok(File { content: fs::read(&located)?, mode: fs::metadata(&located)?.permissions().mode() & 0o777 });
        found(read()).with_context(|| format!("cannot read {}", path.display()))
    }

    /// The content of a file that must be there.
    pub fn require(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = path.as_ref();
        Ok(self.read(path)?.with_context(|| format!("{} does not exist on the host", path.display()))?.content)
    }

    /// The end of a log, however long the log is.
    pub fn read_end(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let mut file = fs::File::open(self.locate(path)?)?;
        file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(1 << 20)))?;
        let mut end = Vec::new();
        file.read_to_end(&mut end)?;
        Ok(end)
    }

    /// A folder's entries as host paths, sorted; none if the folder is missing.
    pub fn list(&self, dir: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let dir = dir.as_ref();
        let located = self.locate(dir)?;
        let list = || fs::read_dir(&located)?.map(|entry| Ok(dir.join(entry?.file_name()))).collect();
        let mut entries: Vec<_> =
            found(list()).with_context(|| format!("cannot list {}", dir.display()))?.unwrap_or_default();
        entries.sort();
        Ok(entries)
    }

    /// Every regular file at or below a path, without hidden ones.
    pub fn read_tree(&self, path: impl AsRef<Path>) -> Result<FileSet> {
        let path = path.as_ref();
        let located = self.locate(path)?;
        let mut files = FileSet::new();
        if located.is_dir() {
            for entry in self.list(path)? {
                if !entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")) {
                    files.extend(self.read_tree(entry)?);
                }
            }
        } else if located.is_file() || !self.exists(path)? {
            files.extend(self.read(path)?.map(|file| (path.to_owned(), file)));
        }
        Ok(files)
    }

    /// Gives each file the mode that the host's own copy has. Only access for everybody is not carried over to a
    /// file that is private by default.
    pub fn keep_modes<'a>(&self, files: impl Iterator<Item = (&'a PathBuf, &'a mut File)>) -> Result<()> {
        for (path, file) in files {
            if let Some(old) = self.permissions(path)? {
                file.mode = old.mode & (0o770 | file.mode) | 0o400;
            }
        }
        Ok(())
    }

    /// Writes unless the file is already so. Returns whether it changed.
    pub fn write(&self, path: impl AsRef<Path>, file: &File) -> Result<bool> {
        if self.read(&path)?.as_ref() == Some(file) {
            return Ok(false);
        }
        self.write_from(path, file.content.as_slice(), file.mode)?;
        Ok(true)
    }

    #[cfg(test)]
    pub fn write_all(&self, files: &FileSet) -> Result<()> {
        files.iter().try_for_each(|(path, file)| self.write(path, file).map(drop))
    }

    /// Atomic and synced, with the final mode from the start.
    pub fn write_from(&self, path: impl AsRef<Path>, content: impl Read, mode: u32) -> Result<()> {
        self.draft(path, content, mode)?.place()
    }

    /// The half of a write that needs room on the disk.
    pub fn draft(&self, path: impl AsRef<Path>, mut content: impl Read, mode: u32) -> Result<Draft> {
        let (path, target) = (path.as_ref().to_owned(), self.locate(&path)?);
        let draft = Draft { path, partial: partial(&target), target };
        let mut write = || {
            draft.target.parent().map_or(Ok(()), fs::create_dir_all)?;
            found(fs::remove_file(&draft.partial))?;
            let mut file = fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft.partial)?;
            // A component that runs as another user must still be able to read the file.
            if let Some(old) = found(fs::metadata(&draft.target))?.filter(|_| nix::unistd::geteuid().is_root()) {
                std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()))?;
            }
            file.set_permissions(fs::Permissions::from_mode(mode))?;
            io::copy(&mut content, &mut file)?;
            sync_content(&file)
        };
        write().with_context(|| format!("cannot write {}", draft.path.display()))?;
        Ok(draft)
    }

    /// Makes a folder, and any missing parent, that only its owner can enter. Returns where this process finds it.
    pub fn make_private_dir(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let dir = self.locate(path)?;
        let make = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
            sync_parent(&dir)
        };
        make().with_context(|| format!("cannot create {}", path.display()))?;
        Ok(dir)
    }

    /// Like `locate`, but a final symlink is the thing meant, not its target.
    fn locate_entry(&self, path: &Path) -> Result<PathBuf> {
        let (parent, name) =
            path.parent().zip(path.file_name()).with_context(|| format!("{} names no file", path.display()))?;
        Ok(self.locate(parent)?.join(name))
    }

    /// Makes `path` a symlink to `target`, unless something is there already.
    pub fn ensure_link(&self, path: impl AsRef<Path>, target: &str) -> Result<()> {
        let path = path.as_ref();
        let link = self.locate_entry(path)?;
        let make = || match found(fs::symlink_metadata(&link))? {
            Some(_) => Ok(()),
            None => {
                link.parent().map_or(Ok(()), fs::create_dir_all)?;
                std::os::unix::fs::symlink(target, &link)
            }
        };
        make().with_context(|| format!("cannot link {}", path.display()))
    }

    /// Whether the two paths lead to one place.
    pub fn is_same(&self, one: impl AsRef<Path>, other: impl AsRef<Path>) -> Result<bool> {
        Ok(self.locate(one)? == self.locate(other)?)
    }

    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (from.as_ref(), to.as_ref());
        let (source, target) = (self.locate_entry(from)?, self.locate_entry(to)?);
        let rename = || {
            fs::rename(&source, &target)?;
            sync_parent(&target)?;
            sync_parent(&source)
        };
        rename().with_context(|| format!("cannot move {} to {}", from.display(), to.display()))
    }

    /// Deletes a file with any draft of it, or a whole folder, if it is there.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let entry = self.locate_entry(path)?;
        let remove = || {
            found(fs::remove_file(partial(&entry)))?;
            if fs::symlink_metadata(&entry)?.is_dir() { fs::remove_dir_all(&entry) } else { fs::remove_file(&entry) }?;
            sync_parent(&entry)
        };
        found(remove()).map(drop).with_context(|| format!("cannot remove {}", path.display()))
    }

    pub fn is_mount_point(&self, path: impl AsRef<Path>) -> Result<bool> {
        let located = self.locate(path)?;
        Ok(self.mounts_below("/")?.contains(&located))
    }

    /// Whether the file is on another mount than the host's keys, such as a share that other hosts use too.
    pub fn is_mounted_in(&self, path: &Path) -> Result<bool> {
        let mounts = self.mounts_below("/")?;
        let mount_of = |path: PathBuf| mounts.iter().find(|mount| path.starts_with(mount));
        Ok(mount_of(self.locate(path)?) != mount_of(self.locate(crate::config::paths::KUBERNETES)?))
    }

    /// The mount points at or below a path, deepest first, where this process finds them.
    pub fn mounts_below(&self, path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let located = self.locate(path)?;
        let table = fs::read_to_string("/proc/self/mounts").context("cannot read the mount table")?;
        let points = table.lines().filter_map(|line| line.split(' ').nth(1));
        let mut below: Vec<_> = points
            .map(|point| PathBuf::from(point.replace("\\040", " ")))
            .filter(|p| p.starts_with(&located))
            .collect();
        below.sort_by(|a, b| b.cmp(a));
        Ok(below)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absolute_symlink_resolves_inside_the_host_root() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.ensure_link("/etc/kubernetes", "/data/kubernetes").unwrap();
        assert!(host.write("/etc/kubernetes/pki/ca.key", &File::private("key")).unwrap());
        assert_eq!(fs::read(root.path().join("data/kubernetes/pki/ca.key")).unwrap(), b"key");
        assert_eq!(host.read_tree("/etc/kubernetes").unwrap().len(), 1);
    }

    #[test]
    fn writing_twice_changes_nothing_and_keeps_the_mode() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        assert!(host.write("/a", &File::private("x")).unwrap());
        assert!(!host.write("/a", &File::private("x")).unwrap());
        assert_eq!(host.read("/a").unwrap(), Some(File::private("x")));
        assert_eq!(host.list("/").unwrap(), [Path::new("/a")]);
    }

    #[test]
    fn a_rewritten_file_keeps_its_owner_and_a_stricter_mode() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.write("/hardened", &File::private("old")).unwrap();
        // Only root can give a file away.
        let owner = if nix::unistd::geteuid().is_root() { 1234 } else { nix::unistd::geteuid().as_raw() };
        std::os::unix::fs::chown(root.path().join("hardened"), Some(owner), None).unwrap();
        let mut files = FileSet::from(["/hardened", "/new"].map(|path| (path.into(), File::public("new"))));
        host.keep_modes(files.iter_mut()).unwrap();
        host.write_all(&files).unwrap();
        assert_eq!(host.read("/hardened").unwrap(), Some(File::private("new")));
        assert_eq!(host.read("/new").unwrap(), Some(File::public("new")));
        assert_eq!(fs::metadata(root.path().join("hardened")).unwrap().uid(), owner);
    }

    #[test]
    fn a_draft_changes_nothing_until_it_is_placed() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.write("/a", &File::private("old")).unwrap();
        drop(host.draft("/a", &b"dropped"[..], 0o600).unwrap());
        assert_eq!(host.list("/").unwrap(), [Path::new("/a")]);
        let draft = host.draft("/a", &b"new"[..], 0o644).unwrap();
        assert_eq!(host.read_tree("/").unwrap(), [("/a".into(), File::private("old"))].into());
        draft.place().unwrap();
        assert_eq!(host.read("/a").unwrap(), Some(File::public("new")));
    }

    #[test]
    fn a_draft_that_a_kill_left_goes_with_its_file() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        std::mem::forget(host.draft("/key", &b"secret"[..], 0o600).unwrap());
        host.remove("/key").unwrap();
        assert!(host.list("/").unwrap().is_empty());
    }

    #[test]
    fn an_unreadable_path_is_an_error_and_not_absence() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.make_private_dir("/folder").unwrap();
        assert!(host.read("/folder").is_err());
        assert_eq!(host.read("/missing").unwrap(), None);
    }
}
