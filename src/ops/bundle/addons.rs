//! The add-ons' charts, and the objects that each add-on would make, for the images that they name.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::programs::Programs;
use crate::{
    addons::{self, Facts},
    base::events,
    config::{
        Addon, Settings,
        addons::{Action, Helm},
        paths,
    },
    host::{File, FileSet, Host, process::Run},
    supply::Package,
};

const COMMAND: Duration = Duration::from_secs(300);

pub struct Renderer<'a> {
    /// This machine.
    pub host: &'a Host,
    pub settings: &'a Settings,
    pub facts: Facts<'a>,
    /// Those beside the config, by their paths on a host.
    pub config_files: &'a FileSet,
    pub programs: &'a Programs<'a>,
}

impl Renderer<'_> {
    /// Downloads a chart that is not on the hosts.
    pub async fn pull(&self, addon: &Addon, chart: &Helm) -> Result<PathBuf> {
        events::note(format!("downloading the chart of {}", addon.name));
        let folder = tempfile::tempdir_in(self.programs.scratch())?.keep();
        let mut helm = self.programs.command(Package::Helm).await?;
        helm.arg("pull").arg("--destination").arg(&folder);
        helm.args(chart.repository.iter().map(|url| format!("--repo={url}")));
        helm.args(chart.version.iter().map(|version| format!("--version={version}")));
        helm.args(["--", &chart.chart]).run(COMMAND).await?;
        Ok(std::fs::read_dir(&folder)?.next().context("helm has pulled nothing")??.path())
    }

    /// `pulled` is its chart, if that was downloaded.
    pub async fn objects(&self, addon: &Addon, pulled: Option<PathBuf>) -> Result<Vec<Value>> {
        match &addon.action {
            Action::Helm(chart) => {
                let source = pulled.map_or_else(|| self.copy_of(Path::new(&chart.chart)), Ok)?;
                self.template(addon, chart, &source).await
            }
            Action::Manifests(manifests) => {
                let mut objects = manifests.objects.iter().map(|it| self.facts.fill(it)).collect::<Result<Vec<_>>>()?;
                for path in &manifests.paths.0 {
                    let is_manifest = |name: &Path| {
                        name == path.0
                            || name.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json")
                    };
                    for (_, file) in self.files(&path.0)?.iter().filter(|(name, _)| is_manifest(name)) {
                        objects.extend(addons::documents(&file.content)?);
                    }
                }
                Ok(objects)
            }
            Action::Kustomize(folder) => {
                // It may refer to folders beside it, so one on this machine is built where it is.
                let folder = match folder.strip_prefix(paths::CONFIG_FILES) {
                    Ok(name) => self.copy_of(Path::new(paths::CONFIG_FILES))?.join(name),
                    Err(_) if self.host.exists(folder)? => self.host.locate(folder)?,
                    Err(_) => self.copy_of(folder)?,
                };
                let mut kubectl = self.programs.command(Package::Kubectl).await?;
                kubectl
                    .args(["kustomize", "--enable-helm", "--helm-command"])
                    .arg(self.programs.path(Package::Helm).await?);
                addons::documents(&kubectl.arg(folder).run(COMMAND).await?)
            }
            Action::Patch(patch) => Ok(vec![self.facts.fill(&patch.with)?]),
            Action::Secret(_) | Action::Remove(_) | Action::Restart(_) | Action::Wait(_) => Ok(Vec::new()),
        }
    }

    async fn template(&self, addon: &Addon, chart: &Helm, source: &Path) -> Result<Vec<Value>> {
        let mut layers = Vec::new();
        for path in &chart.values_files.0 {
            layers.extend(self.files(&path.0)?.into_values().map(|file| file.content));
        }
        if let Some(values) = &chart.values {
            layers.push(serde_json::to_vec(&self.facts.fill(values)?)?);
        }
        let (folder, mut helm) =
            (tempfile::tempdir_in(self.programs.scratch())?, self.programs.command(Package::Helm).await?);
        helm.args(["template", "--skip-tests"]).arg(format!("--namespace={}", addon.namespace()));
        helm.arg(format!("--kube-version={}", self.settings.kubernetes_version));
        for (number, layer) in (1..).zip(&layers) {
            let path = folder.path().join(format!("values-{number}.yaml"));
            std::fs::write(&path, layer)?;
            helm.arg("--values").arg(path);
        }
        helm.args(["--", chart.release.as_ref().unwrap_or(&addon.name)]).arg(source);
        let printed =
            helm.run(COMMAND).await.map_err(|error| anyhow!(addons::redact(format!("{error:#}"), &layers)))?;
        addons::documents(&printed)
    }

    /// What the hosts have at that path, as far as `files` in the config or the same path on this machine tells.
    fn files(&self, path: &Path) -> Result<FileSet> {
        let mut files = match path.starts_with(paths::CONFIG_FILES) {
            true => self.config_files.clone().into_iter().filter(|(name, _)| name.starts_with(path)).collect(),
            false => self.host.read_tree(path)?,
        };
        let listed = self.settings.tuning.files.iter().filter(|(name, _)| name.starts_with(path));
        files.extend(listed.map(|(name, file)| (name.clone(), File::private(file.content.0.as_str()))));
        anyhow::ensure!(!files.is_empty(), "{} is neither on this machine nor under `files`", path.display());
        Ok(files)
    }

    /// The same, as a file or a folder for another program.
    fn copy_of(&self, path: &Path) -> Result<PathBuf> {
        let root = Host::open(&tempfile::tempdir_in(self.programs.scratch())?.keep())?;
        self.files(path)?.iter().try_for_each(|(name, file)| root.write(name, file).map(drop))?;
        root.locate(path)
    }
}
