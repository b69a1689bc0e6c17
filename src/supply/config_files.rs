//! The files that a config names by relative paths: charts, manifests and the like. They travel with it.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use walkdir::WalkDir;

use crate::{
    base::Usage,
    config::{Addon, addons::Action, paths, sha256, yaml},
    host::{File, FileSet},
    node::{Agent, Wanted},
};

/// They are held in memory, and are in every backup.
const MOST_BYTES: u64 = 16 << 20;
const MOST_FILES: usize = 5000;
const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];

/// By their paths on a host.
pub fn of_fleet(agent: &Agent, addons: &[Addon]) -> Result<FileSet> {
    match Wanted::folder_of_fleet(agent) {
        Some(folder) => read(folder, addons),
        None => agent.host.read_tree(paths::CONFIG_FILES),
    }
}

/// `folder` is the config's.
fn read(folder: &Path, addons: &[Addon]) -> Result<FileSet> {
    let mut reader = Reader { folder, files: FileSet::new(), seen: BTreeSet::new(), bytes: 0 };
    for addon in addons {
        for source in addon.sources() {
            let Ok(name) = source.strip_prefix(paths::CONFIG_FILES) else { continue };
            let is_kustomization = matches!(addon.action, Action::Kustomize(_));
            let added = if is_kustomization { reader.add_kustomization(name) } else { reader.add(name) };
            added.map_err(|error| Usage(format!("add-on {}: {error:#}", addon.name)))?;
        }
    }
    Ok(reader.files)
}

/// Empty if there is no file.
pub fn digest(files: &FileSet) -> String {
    let lines = String::from_iter(files.iter().map(|(path, file)| format!("{path:?} {}\n", sha256(&file.content))));
    if lines.is_empty() { lines } else { sha256(lines.as_bytes()) }
}

struct Reader<'a> {
    folder: &'a Path,
    files: FileSet,
    /// The Kustomizations whose references have been followed.
    seen: BTreeSet<PathBuf>,
    bytes: u64,
}

impl Reader<'_> {
    /// Hidden files stay behind, since a host does not read them in a folder.
    fn add(&mut self, name: &Path) -> Result<()> {
        let is_hidden = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b".");
        let start = self.folder.join(name);
        ensure!(!name.iter().any(is_hidden), "{} is hidden, and cannot be sent; rename it", start.display());
        let entries = WalkDir::new(&start).follow_links(true).into_iter();
        let mut has_file = false;
        for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.file_name())) {
            let entry = entry.with_context(|| format!("cannot read {} beside the config", name.display()))?;
            if entry.file_type().is_file() {
                self.add_file(entry.path(), entry.metadata()?.len())?;
                has_file = true;
            }
        }
        ensure!(has_file, "{} has no file", start.display());
        Ok(())
    }

    fn add_file(&mut self, path: &Path, bytes: u64) -> Result<()> {
        let on_host = Path::new(paths::CONFIG_FILES).join(path.strip_prefix(self.folder)?);
        if self.files.contains_key(&on_host) {
            return Ok(());
        }
        self.bytes += bytes;
        ensure!(
            self.bytes <= MOST_BYTES && self.files.len() < MOST_FILES,
            "with {} the files beside the config are more than {} MiB or {MOST_FILES} files; name a smaller folder",
            path.display(),
            MOST_BYTES >> 20
        );
        let content = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        self.files.insert(on_host, File::private(content));
        Ok(())
    }

    /// With all that it refers to, such as `../../base`.
    fn add_kustomization(&mut self, name: &Path) -> Result<()> {
        if !self.seen.insert(name.into()) {
            return Ok(());
        }
        self.add(name)?;
        let own = KUSTOMIZATIONS.iter().map(|file| Path::new(paths::CONFIG_FILES).join(name).join(file));
        let Some(file) = own.into_iter().find_map(|path| self.files.get(&path)) else { return Ok(()) };
        let document: Value = yaml::parse(&file.content)
            .map_err(|_| anyhow::anyhow!("the Kustomization in {} is not valid YAML", name.display()))?;
        for reference in texts(&document).into_iter().map(|text| text.rsplit('=').next().unwrap_or(text)) {
            let target = name.join(reference);
            if !reference.is_empty() && target.is_relative() && self.folder.join(&target).exists() {
                let remedy = "move the config to a folder that holds both";
                let outside =
                    || format!("{} refers to {reference}, outside the config's folder; {remedy}", name.display());
                let inside = without_parents(&target).with_context(outside)?;
                // A value such as `.` is no reference.
                if !name.starts_with(&inside) {
                    self.add_kustomization(&inside)?;
                }
            }
        }
        Ok(())
    }
}

fn texts(document: &Value) -> Vec<&str> {
    match document {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::Object(map) => map.values().flat_map(texts).collect(),
        _ => Vec::new(),
    }
}

/// `None` if it leaves the folder that it is relative to.
fn without_parents(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut plain, part| match part {
        Component::ParentDir => plain.pop().then_some(plain),
        Component::CurDir => Some(plain),
        part => Some(plain.join(part)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    #[test]
    fn what_an_add_on_names_travels_with_all_that_it_refers_to() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("outside.yaml", ""),
            ("here/chart/Chart.yaml", ""),
            ("here/chart/.git/HEAD", ""),
            ("here/my values.yaml", ""),
            ("here/k/prod/kustomization.yaml", "resources: [../base, 'https://example.org/a']\nnamePrefix: ."),
            ("here/k/base/kustomization.yaml", "resources: [../prod]\nconfigMapGenerator: [{files: [a=../a.txt]}]"),
            ("here/k/a.txt", ""),
            ("here/k/other.txt", ""),
            ("here/far/kustomization.yaml", "resources: [../../outside.yaml]"),
        ] {
            std::fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(name), text).unwrap();
        }
        std::fs::File::create(root.path().join("here/huge")).unwrap().set_len(MOST_BYTES + 1).unwrap();
        for (entry, expected) in [
            ("helm: {chart: ./chart/, valuesFiles: [my values.yaml, /etc/a]}", "chart/Chart.yaml, my values.yaml."),
            ("kustomize: k/prod", "k/a.txt, k/base/kustomization.yaml, k/prod/kustomization.yaml."),
            ("secret: {files: {a: ./k/a.txt}}", "k/a.txt."),
            ("manifests: {paths: [/etc/a]}", "."),
            ("manifests: {paths: [typo.yaml]}", "add-on a: cannot read typo.yaml beside the config"),
            ("manifests: {paths: [huge]}", "add-on a: with "),
            ("kustomize: far", "add-on a: far refers to ../../outside.yaml, outside"),
        ] {
            let settings =
                Settings::for_tests(&format!("clusterName: a\nendpoint: a\naddons: [{{name: a, {entry}}}]"), "a");
            let name = |path: &PathBuf| path.strip_prefix(paths::CONFIG_FILES).unwrap().display().to_string();
            let found = read(&root.path().join("here"), &settings.addons).map_or_else(
                |error| error.to_string(),
                |files| Vec::from_iter(files.keys().map(name)).join(", ") + ".",
            );
            assert!(found.starts_with(expected), "{entry}: {found}");
        }
    }
}
