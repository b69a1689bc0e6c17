//! Bytes on disk with their checksum. Their file has no name, so nothing is left after a kill.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};

use crate::host::copy_hashing;

#[derive(Clone, Debug)]
pub struct Blob {
    pub(super) file: Arc<File>,
    pub(super) start: u64,
    pub size: u64,
    pub sha256: String,
}

/// Several can read one file at once.
pub struct Reader {
    file: Arc<File>,
    position: u64,
    end: u64,
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(usize::try_from(self.end - self.position).unwrap_or(usize::MAX));
        let count = self.file.read_at(&mut buffer[..wanted], self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

/// `/tmp` is often in memory, and a release has a GiB.
pub(super) fn unnamed_file() -> Result<File> {
    let dir = std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into());
    tempfile::tempfile_in(&dir).with_context(|| format!("cannot write to {}; set TMPDIR", dir.display()))
}

impl Blob {
    pub fn store(content: impl Read) -> Result<Self> {
        let file = unnamed_file()?;
        let sha256 = copy_hashing(content, &file)?;
        Ok(Self { size: file.metadata()?.len(), file: file.into(), start: 0, sha256 })
    }

    pub fn open(path: &Path) -> Result<Self> {
        File::open(path)
            .map_err(Into::into)
            .and_then(Self::of)
            .with_context(|| format!("cannot read {}", path.display()))
    }

    pub(super) fn of(file: File) -> Result<Self> {
        let unhashed = Self { size: file.metadata()?.len(), file: file.into(), start: 0, sha256: String::new() };
        Ok(Self { sha256: copy_hashing(unhashed.reader(), io::sink())?, ..unhashed })
    }

    pub fn reader(&self) -> Reader {
        Reader { file: self.file.clone(), position: self.start, end: self.start.saturating_add(self.size) }
    }

    pub(super) fn verify(&self) -> Result<()> {
        ensure!(copy_hashing(self.reader(), io::sink())? == self.sha256, "it does not match its checksum");
        Ok(())
    }

    pub fn append_to(&self, archive: &mut tar::Builder<impl io::Write>, name: &str) -> io::Result<()> {
        append(archive, name, self.size, self.reader())
    }
}

pub fn append(archive: &mut tar::Builder<impl io::Write>, name: &str, size: u64, content: impl Read) -> io::Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(size);
    header.set_mode(0o755);
    archive.append_data(&mut header, name, content)
}
