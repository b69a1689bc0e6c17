//! A bundle: a tar file whose first entry, `bundle.json`, lists the others with their checksums.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufWriter, Read},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Arch, Blob, Release, append};
use crate::{
    base::{Refusal, versioned},
    config::Version,
};

const FORMAT: u32 = 1;
const INDEX: &str = "bundle.json";
const LONGEST_INDEX: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    version: u32,
    kubernetes_version: Version,
    /// SHA-256 by name.
    files: BTreeMap<String, String>,
}

pub struct Bundle {
    pub kubernetes_version: Version,
    pub files: BTreeMap<String, Blob>,
}

/// The folders of a bundle.
pub fn programs(release: &Release) -> String {
    format!("{}/programs/{}/", release.arch, release.to_string().replace(' ', "-"))
}

pub fn images(arch: Arch, is_for_workers: bool) -> String {
    format!("{arch}/{}/", if is_for_workers { "images" } else { "control-plane-images" })
}

pub fn agent(arch: Arch) -> String {
    format!("{arch}/agent")
}

/// Charts and components, named as in a host's own folder of them.
pub const DOWNLOADS: &str = "downloads/";

impl Bundle {
    /// It appears only when it is whole.
    pub fn write(&self, path: &Path) -> Result<()> {
        let partial = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))?;
        let files = self.files.iter().map(|(name, blob)| (name.clone(), blob.sha256.clone())).collect();
        let index =
            serde_json::to_vec_pretty(&Index { version: FORMAT, kubernetes_version: self.kubernetes_version, files })?;
        let mut archive = tar::Builder::new(BufWriter::with_capacity(1 << 20, partial.as_file()));
        append(&mut archive, INDEX, index.len() as u64, &index[..])?;
        self.files.iter().try_for_each(|(name, blob)| blob.append_to(&mut archive, name))?;
        archive.into_inner()?.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        Ok(partial.persist(path).map(drop)?)
    }

    /// The content of its files is checked by [`Self::take`].
    pub fn open(path: &Path) -> Result<Self> {
        let read = || {
            let file = Arc::new(File::open(path)?);
            let mut archive = tar::Archive::new(&*file);
            let (mut entries, mut text, mut files) = (archive.entries_with_seek()?, Vec::new(), BTreeMap::new());
            let first = entries.next().and_then(Result::ok).filter(|it| *it.path_bytes() == *INDEX.as_bytes());
            first.context("it was not made by `agent bundle`")?.take(LONGEST_INDEX).read_to_end(&mut text)?;
            let mut index: Index = versioned::read(INDEX, &text, FORMAT)?;
            for entry in entries.map_while(Result::ok) {
                let Some((name, sha256)) = index.files.remove_entry(&*entry.path()?.to_string_lossy()) else {
                    continue;
                };
                files.insert(
                    name,
                    Blob { file: file.clone(), start: entry.raw_file_position(), size: entry.size(), sha256 },
                );
            }
            ensure!(index.files.is_empty(), "it is cut short or damaged; copy it again");
            Ok(Self { kubernetes_version: index.kubernetes_version, files })
        };
        Ok(read().map_err(|error| Refusal::new(format!("cannot use the bundle {}: {error:#}", path.display())))?)
    }

    /// The files under a folder, by the rest of their names.
    pub fn list(&self, folder: &str) -> impl Iterator<Item = &str> {
        self.files.keys().filter_map(move |name| name.strip_prefix(folder))
    }

    pub fn take(&self, name: &str) -> Result<Blob> {
        let blob = self.files.get(name).with_context(|| format!("the bundle has no {name}"))?;
        blob.verify().map_err(|error| {
            Refusal::new(format!("{name} in the bundle is damaged: {error:#}; copy the bundle again"))
        })?;
        Ok(blob.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_bundle_gives_no_wrong_byte_and_a_newer_one_is_refused() {
        let (dir, name) = (tempfile::tempdir().unwrap(), format!("amd64/images/quay.io/{}@sha256:00", "a".repeat(120)));
        let (path, files) = (dir.path().join("bundle.tar"), [(name.clone(), Blob::store(&b"content"[..]).unwrap())]);
        Bundle { kubernetes_version: Version::new(1, 33, 4), files: files.into() }.write(&path).unwrap();
        let whole = std::fs::read(&path).unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(&path, bytes).unwrap();
            anyhow::Ok(std::io::read_to_string(Bundle::open(&path)?.take(&name)?.reader())?)
        };
        assert_eq!(read(&whole).unwrap(), "content");
        for at in (0..whole.len()).step_by(3) {
            let mut altered = whole.clone();
            altered[at] ^= 1;
            assert!(
                [&altered, &whole[..at]].into_iter().all(|bytes| read(bytes).ok().is_none_or(|it| it == "content"))
            );
        }
        let newer = String::from_utf8(whole).unwrap().replace("\"version\": 1", "\"version\": 2");
        assert!(read(newer.as_bytes()).unwrap_err().to_string().contains("newer agent"));
    }
}
