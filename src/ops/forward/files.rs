//! The operator's files that go to the host with a command, and those that come back.

use std::{
    collections::BTreeMap,
    env, fs,
    io::{self, Read},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};

use crate::{
    base::Usage,
    host::{File, output},
    remote::relay::Request,
};

/// Inputs are tickets, passwords and keys.
const MOST_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Files {
    /// On the host.
    folder: String,
    inputs: BTreeMap<String, Vec<u8>>,
    outputs: BTreeMap<String, PathBuf>,
    /// Each path on the host, with the name that the operator knows.
    names: Vec<(String, String)>,
}

impl Files {
    pub fn new(folder: &str) -> Self {
        Self { folder: folder.into(), ..Self::default() }
    }

    /// Returns a new path in the folder, and the same as the host sees it.
    fn allot(&mut self, known_as: &str) -> (String, String) {
        let name = format!("{:03}", self.names.len());
        let on_host = format!("{}/{name}", self.folder);
        self.names.push((on_host.clone(), known_as.into()));
        (name, on_host)
    }

    /// Like the next two, it returns the path on the host.
    pub fn send_content(&mut self, known_as: &str, content: impl Into<Vec<u8>>) -> String {
        let (name, on_host) = self.allot(known_as);
        self.inputs.insert(name, content.into());
        on_host
    }

    /// A file, a folder, or `-` for standard input.
    pub fn send(&mut self, path: &Path) -> Result<String> {
        let (name, on_host) = self.allot(&path.to_string_lossy());
        if path == Path::new("-") {
            self.read(name, io::stdin())?;
        } else if path.is_dir() {
            self.read_folder(&name, path)?;
        } else {
            self.read(name, fs::File::open(path)?)?;
        }
        Ok(on_host)
    }

    fn read_folder(&mut self, name: &str, folder: &Path) -> Result<()> {
        for entry in walkdir::WalkDir::new(folder).follow_links(true) {
            let entry = entry?;
            if entry.file_type().is_file() {
                let below = entry.path().strip_prefix(folder)?.display();
                self.read(format!("{name}/{below}"), fs::File::open(entry.path())?)?;
            }
        }
        Ok(())
    }

    fn read(&mut self, name: String, source: impl Read) -> Result<()> {
        let (room, mut content) = (MOST_BYTES.saturating_sub(self.inputs.values().map(Vec::len).sum()), Vec::new());
        source.take(room as u64 + 1).read_to_end(&mut content)?;
        ensure!(content.len() <= room, "it has more than {} MiB", MOST_BYTES >> 20);
        self.inputs.insert(name, content);
        Ok(())
    }

    /// It fails now, before the command has run, if the file cannot be written.
    pub fn expect(&mut self, path: &Path) -> Result<String> {
        ensure!(!path.exists() || path.is_file(), "it is not a regular file");
        let absolute = path::absolute(path)?;
        let folder = absolute.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(&absolute);
        access(folder, AccessFlags::W_OK).with_context(|| format!("cannot write to {}", folder.display()))?;
        let (name, on_host) = self.allot(&path.to_string_lossy());
        self.outputs.insert(name, path.into());
        Ok(on_host)
    }

    /// The value of `TZ` that makes the host read a time of day as this machine would.
    pub fn send_time_zone(&mut self) -> Result<String> {
        let named = env::var("TZ").ok();
        let database = env::var_os("TZDIR").map_or("/usr/share/zoneinfo".into(), PathBuf::from);
        let path = named.as_ref().map_or("/etc/localtime".into(), |name| database.join(name.trim_start_matches(':')));
        Ok(match (fs::read(path), named.filter(|name| !name.is_empty())) {
            (Ok(zone), _) => self.send_content("the time zone", zone),
            (Err(_), Some(rule)) => {
                let is_rule = jiff::tz::TimeZone::posix(&rule).is_ok() || rule == "UTC";
                ensure!(is_rule, Usage(format!("TZ={rule} is not a time zone that this machine knows; unset it")));
                rule
            }
            (Err(_), None) => "UTC0".into(),
        })
    }

    /// Each path on the host, with the name that the operator knows.
    pub fn names(&self) -> &[(String, String)] {
        &self.names
    }

    pub fn expects_any(&self) -> bool {
        !self.outputs.is_empty()
    }

    pub(super) fn add_to(&self, request: Request) -> Request {
        Request { inputs: self.inputs.clone(), outputs: self.outputs.keys().cloned().collect(), ..request }
    }

    /// A host cannot write any file but those that the command line names.
    pub(super) fn receive(&self, name: &str, file: File) -> Result<()> {
        let path = self.outputs.get(name).context("the host has sent a file that was not asked for")?;
        output::write(path, &File { mode: file.mode & 0o644, ..file })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_travels_whole_and_only_a_named_output_is_written() {
        let here = tempfile::tempdir().unwrap();
        fs::create_dir_all(here.path().join("cas/etcd")).unwrap();
        fs::write(here.path().join("cas/etcd/ca.crt"), "a").unwrap();
        fs::write(here.path().join("large"), vec![0; MOST_BYTES]).unwrap();
        let mut files = Files::new("/run/x");
        assert_eq!(files.send(&here.path().join("cas")).unwrap(), "/run/x/000");
        assert_eq!(files.expect(&here.path().join("out")).unwrap(), "/run/x/001");
        assert!(files.expect(here.path()).is_err());
        assert!(files.send(&here.path().join("large")).is_err());
        let request = files.add_to(Request::default());
        assert_eq!(request.inputs, [("000/etcd/ca.crt".into(), b"a".into())].into());

        assert!(files.receive("000", File::private("b")).is_err());
        files.receive(&request.outputs[0], File::private("b")).unwrap();
        assert_eq!(fs::read(here.path().join("out")).unwrap(), b"b");
    }
}
