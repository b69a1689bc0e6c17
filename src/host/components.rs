//! Binaries and archives that the config wants on the host: fetched and checked first, installed later.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    path::{Component as PathPart, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;

use super::{File, Host, download};
use crate::config::{Component, Source, paths};

pub fn copy_hashing(mut from: impl Read, mut to: impl Write) -> io::Result<String> {
    let mut hash = digest::Context::new(&digest::SHA256);
    let mut buffer = vec![0; 1 << 16];
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return Ok(hex::encode(hash.finish()));
        }
        hash.update(&buffer[..count]);
        to.write_all(&buffer[..count])?;
    }
}

/// An archive leaves no single file to hash, so what was unpacked is noted.
fn receipt(component: &Component) -> (PathBuf, File) {
    let note = format!("{} {}\n", component.sha256, component.path.display());
    (Path::new(paths::STATE).join("components").join(&component.name), File::public(note))
}

impl Host {
    /// The SHA-256 of a file, read as a stream.
    pub fn sha256(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        let path = path.as_ref();
        if !self.exists(path)? {
            return Ok(None);
        }
        let hash = fs::File::open(self.locate(path)?).and_then(|file| copy_hashing(file, io::sink()));
        hash.map(Some).with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn has_component(&self, component: &Component) -> Result<bool> {
        if component.archive {
            let (path, note) = receipt(component);
            return Ok(self.read(path)? == Some(note) && self.exists(&component.path)?);
        }
        Ok(self.sha256(&component.path)?.as_ref() == Some(&component.sha256))
    }

    /// Puts a checked, executable copy at `copy`, a path of this process.
    pub fn fetch_component(&self, component: &Component, copy: &Path) -> Result<()> {
        use std::os::unix::fs::OpenOptionsExt;
        let name = &component.name;
        let source: Box<dyn Read> = match &component.source {
            Source::Url(url) if self.exists(paths::bundled(url))? => {
                Box::new(fs::File::open(self.locate(paths::bundled(url))?)?)
            }
            Source::Url(url) => {
                Box::new(download::get(url).with_context(|| format!("cannot download the component {name}"))?)
            }
            Source::File(path) => Box::new(
                fs::File::open(self.locate(path)?)
                    .with_context(|| format!("cannot read {} for the component {name}", path.display()))?,
            ),
        };
        let target = fs::OpenOptions::new().write(true).create(true).truncate(true).mode(0o700).open(copy)?;
        let actual = copy_hashing(source, target).with_context(|| format!("cannot fetch the component {name}"))?;
        ensure!(
            actual == component.sha256,
            "the component {name} has SHA-256 {actual}, not {}; correct its source or its sha256",
            component.sha256
        );
        Ok(())
    }

    pub fn install_component(&self, component: &Component, copy: &Path) -> Result<()> {
        let mut source = BufReader::new(fs::File::open(copy)?);
        if !component.archive {
            return self.write_from(&component.path, source, 0o755);
        }
        let gzip = source.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let tar: Box<dyn Read> =
            if gzip { Box::new(flate2::bufread::MultiGzDecoder::new(source)) } else { Box::new(source) };
        self.unpack(tar, &component.path).with_context(|| format!("cannot unpack the component {}", component.name))?;
        let (path, note) = receipt(component);
        self.write(path, &note).map(drop)
    }

    /// File by file and atomically, since one of them may be running.
    fn unpack(&self, tar: impl Read, dir: &Path) -> Result<()> {
        for entry in tar::Archive::new(tar).entries()? {
            let entry = entry?;
            let name = entry.path()?.into_owned();
            let inside = name.components().all(|part| matches!(part, PathPart::Normal(_) | PathPart::CurDir));
            ensure!(inside, "{} would land outside {}", name.display(), dir.display());
            let (path, mode) = (dir.join(&name), entry.header().mode()? & 0o777);
            match (entry.header().entry_type(), entry.link_name()?) {
                (tar::EntryType::Regular, _) => self.write_from(path, entry, mode)?,
                (tar::EntryType::Symlink, Some(target)) => {
                    self.remove(&path)?;
                    self.ensure_link(&path, &target.to_string_lossy())?;
                }
                (tar::EntryType::Link, Some(target)) => {
                    self.write_from(path, fs::File::open(self.locate(dir.join(target))?)?, mode)?;
                }
                (tar::EntryType::Directory | tar::EntryType::XGlobalHeader, _) => {}
                (kind, _) => bail!("{} is a {kind:?}, not a file, a link or a folder", name.display()),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn component(host: &Host, content: &[u8], archive: bool) -> Component {
        host.write("/source", &File::public(content)).unwrap();
        let sha256 = host.sha256("/source").unwrap().unwrap();
        Component {
            name: "tool".into(),
            source: Source::File("/source".into()),
            sha256,
            path: "/opt/tool".into(),
            archive,
        }
    }

    #[test]
    fn an_archive_is_unpacked_and_then_counts_as_installed() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        let mut header = tar::Header::new_gnu();
        header.set_size(2);
        header.set_mode(0o755);
        tar.append_data(&mut header, "bin/a", &b"hi"[..]).unwrap();
        let component = component(&host, &tar.into_inner().unwrap().finish().unwrap(), true);
        let copy = root.path().join("copy");
        assert!(!host.has_component(&component).unwrap());
        host.fetch_component(&component, &copy).unwrap();
        host.install_component(&component, &copy).unwrap();
        assert_eq!(host.read("/opt/tool/bin/a").unwrap(), Some(File { content: b"hi".into(), mode: 0o755 }));
        assert!(host.has_component(&component).unwrap());
    }

    #[test]
    fn a_download_is_checked_against_its_hash() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        for (served, accepted) in [("good", true), ("evil", false)] {
            let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let source = Source::Url(format!("http://{}/tool", server.local_addr().unwrap()));
            let serving = std::thread::spawn(move || {
                let (mut client, _) = server.accept().unwrap();
                BufReader::new(&client).lines().take_while(|line| !line.as_ref().unwrap().is_empty()).for_each(drop);
                write!(client, "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n{served}").unwrap();
            });
            let component = Component { source, ..component(&host, b"good", false) };
            assert_eq!(host.fetch_component(&component, &root.path().join("copy")).is_ok(), accepted);
            serving.join().unwrap();
        }
    }
}
