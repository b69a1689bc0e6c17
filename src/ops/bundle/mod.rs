//! `bundle`: one file with all that `apply` would download, and the images that the hosts would pull.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde_json::Value;

use crate::{
    base::{events, task},
    config::{Config, Role, Settings, Source, addons::Action, paths, sha256, yaml},
    driver::Report,
    host::{
        download,
        process::{self, Run},
    },
    kubeadm::render,
    node::{Agent, Wanted},
    supply::{
        self, Arch, Blob, Package,
        bundle::{self, Bundle},
        registry,
    },
};

const COMMAND: Duration = Duration::from_secs(300);

struct Packing<'a> {
    config: &'a Config,
    /// Of a control-plane host.
    settings: &'a Settings,
    scratch: tempfile::TempDir,
    files: BTreeMap<String, Blob>,
    images: BTreeSet<String>,
}

pub async fn run(agent: &Agent, out: Option<PathBuf>, architectures: Vec<Arch>) -> Result<Report> {
    let (config, version) = Wanted::of_fleet(agent)?;
    let out = out.unwrap_or(format!("{}-{version}.tar", config.cluster_name()).into());
    if agent.options.dry_run {
        return Ok(Report {
            dry_run: true,
            ..Report::idle("bundle", format!("Dry run: {} was not written.", out.display()))
        });
    }
    let all: Vec<_> = config.nodes().iter().map(|node| config.settings_of(node, version)).collect::<Result<_, _>>()?;
    let settings =
        all.iter().find(|it| it.node.role == Role::ControlPlane).context("`nodes` has no control-plane host")?;
    let mut packing = Packing {
        config: &config,
        settings,
        scratch: tempfile::tempdir()?,
        files: BTreeMap::new(),
        images: BTreeSet::new(),
    };
    let packages = BTreeSet::from_iter(all.iter().flat_map(supply::packages_of));
    for arch in &architectures {
        packing.files.insert(bundle::agent(*arch), supply::agent_for(*arch)?);
        packing.add_programs(&packages, *arch).await?;
    }
    packing.name_own_images(&all).await?;
    packing.add_charts().await?;
    packing.add_components(&all).await?;
    for arch in &architectures {
        packing.add_images(*arch).await?;
    }
    let (count, files) = (packing.images.len(), std::mem::take(&mut packing.files));
    Bundle { kubernetes_version: version, files }
        .write(&out)
        .with_context(|| format!("cannot write {}", out.display()))?;
    let Blob { size, sha256, .. } = Blob::open(&out)?;
    let summary = format!("{} has {} MiB, with {count} images. Its SHA-256 is {sha256}.", out.display(), size >> 20);
    Ok(Report { changed: true, ..Report::idle("bundle", summary) })
}

fn images_in(document: &Value, found: &mut BTreeSet<String>) {
    let containers = ["containers", "initContainers"].into_iter().filter_map(|key| document[key].as_array()).flatten();
    found.extend(containers.filter_map(|container| container["image"].as_str()).map(String::from));
    let inner =
        document.as_object().into_iter().flat_map(|map| map.values()).chain(document.as_array().into_iter().flatten());
    inner.for_each(|value| images_in(value, found));
}

impl Packing<'_> {
    async fn add_programs(&mut self, packages: &BTreeSet<Package>, arch: Arch) -> Result<()> {
        let download = async |package: &Package| {
            let (release, mirror) =
                (package.release(self.settings, self.config.downloads(), arch), self.config.downloads().mirror.clone());
            events::note(format!("downloading {release} for {arch}"));
            let folder = bundle::programs(&release);
            let programs = task::blocking(move || release.download(mirror.as_ref())).await??;
            anyhow::Ok(programs.into_iter().map(move |(name, blob)| (format!("{folder}{name}"), blob)))
        };
        let programs = try_join_all(packages.iter().map(download)).await?;
        self.files.extend(programs.into_iter().flatten());
        Ok(())
    }

    /// One that runs on this machine.
    async fn program(&self, package: Package) -> Result<tokio::process::Command> {
        let (release, mirror) = (
            package.release(self.settings, self.config.downloads(), Arch::OWN),
            self.config.downloads().mirror.clone(),
        );
        let (name, path) = (package.program(), self.scratch.path().join(package.program()));
        if !path.exists() {
            let blob = match self.files.get(&(bundle::programs(&release) + name)) {
                Some(blob) => blob.clone(),
                None => {
                    let programs = task::blocking(move || release.download(mirror.as_ref())).await??;
                    programs.into_iter().find(|(own, _)| own == name).context("its download lacks it")?.1
                }
            };
            std::io::copy(
                &mut blob.reader(),
                &mut std::fs::File::options().write(true).create_new(true).mode(0o700).open(&path)?,
            )?;
        }
        let mut command = process::command(path)?;
        command.envs(std::env::vars_os()).current_dir(self.scratch.path());
        Ok(command)
    }

    async fn name_own_images(&mut self, all: &[Settings]) -> Result<()> {
        let kubeadm = self.program(Package::Kubeadm).await?;
        self.images.extend(supply::kubeadm_images(kubeadm, self.settings, self.scratch.path()).await?);
        self.images.extend(self.config.downloads().images.0.iter().map(|image| image.0.clone()));
        render::objects(self.settings).iter().for_each(|object| images_in(object, &mut self.images));
        for settings in all {
            for (_, file) in render::files(settings)?.iter().filter(|(path, _)| path.starts_with(paths::MANIFESTS)) {
                images_in(&yaml::parse(&file.content)?, &mut self.images);
            }
        }
        Ok(())
    }

    async fn add_charts(&mut self) -> Result<()> {
        for addon in &self.settings.addons {
            let unseen = || {
                events::warn(format!(
                    "the add-on {} has files on the hosts; list its images under downloads.images",
                    addon.name
                ))
            };
            match &addon.action {
                Action::Helm(chart) if !chart.is_local() => {
                    events::note(format!("downloading the chart of {}", addon.name));
                    let dir = tempfile::tempdir_in(self.scratch.path())?;
                    let mut pull = self.program(Package::Helm).await?;
                    pull.arg("pull")
                        .arg("--destination")
                        .arg(dir.path())
                        .args(chart.repository.iter().map(|url| format!("--repo={url}")));
                    pull.args(chart.version.iter().map(|it| format!("--version={it}")))
                        .args(["--", &chart.chart])
                        .run(COMMAND)
                        .await?;
                    let archive = std::fs::read_dir(dir.path())?.next().context("helm has pulled nothing")??.path();
                    self.files.insert(download_path(&chart.download_name()), Blob::open(&archive)?);

                    let values = dir.path().join("values.json");
                    std::fs::write(&values, serde_json::to_vec(&chart.values.clone().unwrap_or_default())?)?;
                    let mut template = self.program(Package::Helm).await?;
                    template
                        .arg("template")
                        .arg(archive)
                        .arg("--values")
                        .arg(values)
                        .arg(format!("--kube-version={}", self.settings.kubernetes_version));
                    match template.run(COMMAND).await.and_then(|printed| yaml::parse_foreign::<Value>(&printed)) {
                        Ok(objects) => objects.iter().for_each(|object| images_in(object, &mut self.images)),
                        Err(_) => events::warn(format!(
                            "the chart of {} cannot be rendered here; list its images under downloads.images",
                            addon.name
                        )),
                    }
                    chart.values_files.0.first().into_iter().for_each(|_| unseen());
                }
                Action::Manifests(manifests) => {
                    manifests.objects.iter().for_each(|object| images_in(&object.clone().into(), &mut self.images));
                    manifests.paths.0.first().into_iter().for_each(|_| unseen());
                }
                Action::Helm(_) | Action::Kustomize(_) => unseen(),
                _ => {}
            }
        }
        Ok(())
    }

    async fn add_components(&mut self, all: &[Settings]) -> Result<()> {
        for component in all.iter().flat_map(|settings| &settings.tuning.components) {
            let Source::Url(url) = component.source.clone() else { continue };
            if let std::collections::btree_map::Entry::Vacant(place) = self.files.entry(download_path(&url)) {
                let failed = format!("cannot download {}", supply::masked(&url));
                let blob = task::blocking(move || Blob::store(download::get(&url)?)).await?.context(failed)?;
                ensure!(
                    blob.sha256 == component.sha256,
                    "the component {} has SHA-256 {}; correct its source or its sha256",
                    component.name,
                    blob.sha256
                );
                place.insert(blob);
            }
        }
        Ok(())
    }

    async fn add_images(&mut self, arch: Arch) -> Result<()> {
        let pull = async |image: String| {
            events::note(format!("pulling {image} for {arch}"));
            let is_for_workers = supply::is_for_workers(&image);
            let (name, mirror) =
                (bundle::images(arch, is_for_workers) + &image, self.config.downloads().registry_mirror.clone());
            let pulling =
                move || registry::pull(&image, arch, mirror.as_ref()).with_context(|| format!("cannot pull {image}"));
            anyhow::Ok((name, task::blocking(pulling).await??))
        };
        self.images = self.images.iter().map(|image| registry::full_name(image)).collect();
        let pulled: Vec<_> = stream::iter(self.images.clone()).map(pull).buffer_unordered(4).try_collect().await?;
        self.files.extend(pulled);
        Ok(())
    }
}

fn download_path(name: &str) -> String {
    format!("{}{}", bundle::DOWNLOADS, sha256(name.as_bytes()))
}
