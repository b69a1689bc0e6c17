//! `bundle`: one file with all that `apply` would download, and the images that the hosts would pull.

mod addons;
mod programs;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde_json::Value;

use self::{addons::Renderer, programs::Programs};
use crate::{
    addons::Facts,
    base::{Refusal, events, refuse_unless, task},
    config::{Config, Role, Settings, Source, Version, addons::Action, paths, sha256, yaml},
    driver::Report,
    host::{Host, download},
    kubeadm::render,
    node::{Agent, Wanted, fixed},
    supply::{
        self, Arch, Blob, Cache, Package, Release,
        bundle::{self, Bundle},
        registry::{self, Servers},
        route::{Position, Route},
    },
};

const PULLS_AT_ONCE: usize = 4;

pub struct Request {
    pub out: Option<PathBuf>,
    /// The version of a cluster that is to be upgraded.
    pub from: Option<Version>,
    pub architectures: Vec<Arch>,
    /// Local files, by the paths that the config names.
    pub secrets: Vec<(String, PathBuf)>,
}

struct Packing<'a> {
    config: &'a Config,
    /// Of a control-plane host.
    settings: &'a Settings,
    files: BTreeMap<String, Blob>,
    images: BTreeSet<String>,
}

pub async fn run(agent: &Agent, request: Request) -> Result<Report> {
    let (config, version) = Wanted::of_fleet(agent)?;
    let servers = Servers::new(config.downloads(), |path| read_login(&agent.host, &request.secrets, path))?;
    let out = request.out.unwrap_or(format!("{}-{version}.tar", config.cluster_name()).into());
    if agent.options.dry_run {
        return Ok(Report {
            dry_run: true,
            ..Report::idle("bundle", format!("Dry run: {} was not written.", out.display()))
        });
    }
    let all: Vec<_> = config.nodes().iter().map(|node| config.settings_of(node, version)).collect::<Result<_, _>>()?;
    let settings =
        all.iter().find(|it| it.node.role == Role::ControlPlane).context("`nodes` has no control-plane host")?;
    let config_files = supply::config_files::of_fleet(agent, &settings.addons)?;
    let scratch = programs::scratch_folder(&out)?;
    let mut packing = Packing { config: &config, settings, files: BTreeMap::new(), images: BTreeSet::new() };
    let packages = BTreeSet::from_iter(all.iter().flat_map(supply::packages_of));
    for arch in &request.architectures {
        packing.files.insert(bundle::agent(*arch), supply::agent_for(*arch)?);
        packing.add_programs(&packages, &config, settings, *arch).await?;
    }
    if let Some(from) = request.from {
        packing.add_route(from, &request.architectures, scratch.path()).await?;
    }
    let programs = Programs::new(settings, config.downloads(), &packing.files, scratch.path());
    packing.name_own_images(&all, &programs).await?;
    let facts = Facts::new(settings, all.len());
    packing
        .add_addons(&Renderer { host: &agent.host, settings, facts, config_files: &config_files, programs: &programs })
        .await?;
    packing.add_components(&all).await?;
    let cache = Cache::open(scratch.path())?;
    for arch in &request.architectures {
        packing.add_images(*arch, &servers, &cache).await?;
    }
    let (count, files) = (packing.images.len(), packing.files);
    Bundle { kubernetes_version: version, files }
        .write(&out)
        .with_context(|| format!("cannot write {}", out.display()))?;
    let Blob { size, sha256, .. } = Blob::open(&out)?;
    let summary = format!("{} has {} MiB, with {count} images. Its SHA-256 is {sha256}.", out.display(), size >> 20);
    Ok(Report { changed: true, ..Report::idle("bundle", summary) })
}

/// From the file that `--secret` gives for that path, or else from that path on this machine.
fn read_login(host: &Host, given: &[(String, PathBuf)], path: &str) -> Result<Vec<u8>> {
    if let Some((_, file)) = given.iter().find(|(own, _)| own == path) {
        return std::fs::read(file).with_context(|| format!("cannot read {}", file.display()));
    }
    let missing = Refusal::new(format!("the config names the login {path}; give it with --secret {path}=FILE"));
    Ok(host.read(path)?.ok_or(missing)?.content)
}

/// Those of containers and of image volumes, at any depth.
fn images_in(document: &Value, found: &mut BTreeSet<String>) {
    let list = |key: &str| document[key].as_array().into_iter().flatten();
    let containers = list("containers").chain(list("initContainers")).map(|container| &container["image"]);
    let volumes = list("volumes").map(|volume| &volume["image"]["reference"]);
    found.extend(containers.chain(volumes).filter_map(Value::as_str).filter(|it| !it.is_empty()).map(String::from));
    let inner =
        document.as_object().into_iter().flat_map(|map| map.values()).chain(document.as_array().into_iter().flatten());
    inner.for_each(|value| images_in(value, found));
}

impl Packing<'_> {
    async fn add_programs(
        &mut self,
        packages: &BTreeSet<Package>,
        config: &Config,
        settings: &Settings,
        arch: Arch,
    ) -> Result<()> {
        let releases = packages.iter().map(|package| package.release(settings, config.downloads(), arch));
        let is_packed =
            |release: &Release| self.files.contains_key(&(bundle::programs(release) + release.package.program()));
        let download = async |release: Release| {
            let mirror = config.downloads().mirror.clone();
            events::note(format!("downloading {release} for {arch}"));
            let folder = bundle::programs(&release);
            let programs = task::blocking(move || release.download(mirror.as_ref())).await??;
            anyhow::Ok(programs.into_iter().map(move |(name, blob)| (format!("{folder}{name}"), blob)))
        };
        let programs = try_join_all(releases.filter(|release| !is_packed(release)).map(download)).await?;
        self.files.extend(programs.into_iter().flatten());
        Ok(())
    }

    /// What each rollout before the last needs, and what a trial keeps of the old minor.
    async fn add_route(&mut self, from: Version, architectures: &[Arch], scratch: &Path) -> Result<()> {
        let stated = self.settings.kubernetes_version;
        fixed::check_step(from, stated.min(from), false)?;
        let route = Route::find(self.config, stated, &Position::assumed(from))?;
        let legs = route.legs.iter().map(|leg| Ok((route.config_of(leg, self.config)?, leg.kubernetes)));
        let trial = (route.end != stated).then(|| anyhow::Ok((self.config.clone(), route.end)));
        for rollout in Vec::from_iter(legs.chain(trial)) {
            let (config, version) = rollout?;
            let node = config.nodes().iter().find(|node| node.role == Role::ControlPlane);
            let settings = config.settings_of(node.context("`nodes` has no control-plane host")?, version)?;
            for arch in architectures {
                self.add_programs(&supply::packages_of(&settings).into_iter().collect(), &config, &settings, *arch)
                    .await?;
            }
            let own = tempfile::tempdir_in(scratch)?;
            let kubeadm =
                Programs::new(&settings, config.downloads(), &self.files, own.path()).command(Package::Kubeadm).await?;
            self.images.extend(supply::kubeadm_images(kubeadm, &settings, own.path()).await?);
        }
        Ok(())
    }

    async fn name_own_images(&mut self, all: &[Settings], programs: &Programs<'_>) -> Result<()> {
        let kubeadm = programs.command(Package::Kubeadm).await?;
        self.images.extend(supply::kubeadm_images(kubeadm, self.settings, programs.scratch()).await?);
        self.images.extend(self.config.downloads().images.0.iter().map(|image| image.0.clone()));
        render::objects(self.settings).iter().for_each(|object| images_in(object, &mut self.images));
        for settings in all {
            settings.tuning.patches.iter().for_each(|patch| images_in(&patch.patch, &mut self.images));
            for (_, file) in render::files(settings)?.iter().filter(|(path, _)| path.starts_with(paths::MANIFESTS)) {
                images_in(&yaml::parse(&file.content)?, &mut self.images);
            }
        }
        Ok(())
    }

    /// Refuses if it cannot tell an add-on's images and the config does not list them.
    async fn add_addons(&mut self, renderer: &Renderer<'_>) -> Result<()> {
        let mut unknown = String::new();
        for addon in &self.settings.addons {
            let mut pulled = None;
            if let Action::Helm(chart) = &addon.action
                && !chart.is_local()
            {
                let archive = pulled.insert(renderer.pull(addon, chart).await?);
                self.files.insert(download_path(&chart.download_name()), Blob::open(archive)?);
            }
            let listed = self.config.downloads().addon_images.iter().find(|(name, _)| name.0 == addon.name);
            if let Some((_, images)) = listed {
                self.images.extend(images.0.iter().map(|image| image.0.clone()));
                continue;
            }
            match renderer.objects(addon, pulled).await {
                Ok(objects) => objects.iter().for_each(|object| images_in(object, &mut self.images)),
                Err(error) => unknown += &format!("\n  {}: {error:#}", addon.name),
            }
        }
        refuse_unless!(
            unknown.is_empty(),
            "cannot tell the images of these add-ons; correct that, or list them under downloads.addonImages.NAME:{unknown}"
        );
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

    async fn add_images(&mut self, arch: Arch, servers: &Servers<'_>, cache: &Cache) -> Result<()> {
        let pull = async |image: &String| {
            events::note(format!("pulling {image} for {arch}"));
            let archive = registry::pull(image, arch, servers, cache).await;
            let name = bundle::images(arch, supply::is_for_workers(image)) + image;
            anyhow::Ok((name, archive.with_context(|| format!("cannot pull {image}"))?))
        };
        self.images = self.images.iter().map(|image| registry::full_name(image)).collect();
        let pulled: Vec<_> = stream::iter(&self.images).map(pull).buffer_unordered(PULLS_AT_ONCE).try_collect().await?;
        self.files.extend(pulled);
        Ok(())
    }
}

fn download_path(name: &str) -> String {
    format!("{}{}", bundle::DOWNLOADS, sha256(name.as_bytes()))
}
