//! Gets the programs, images and charts that the hosts need, and checks them, before any host is changed.

use std::{cell::RefCell, collections::BTreeMap};

use anyhow::{Context, Result};
use futures::future::try_join_all;

use super::machine::Machine;
use crate::{
    base::{Refusal, events, task},
    config::Config,
    supply::{self, Arch, Blob, Release, bundle, bundle::Bundle},
};

/// It keeps what it has got for the whole run.
pub struct Stock<'a> {
    config: &'a Config,
    pub bundle: Option<&'a Bundle>,
    agents: RefCell<BTreeMap<Arch, Blob>>,
    programs: RefCell<BTreeMap<Release, Vec<(String, Blob)>>>,
    /// By their names in the bundle.
    bundled: RefCell<BTreeMap<String, Blob>>,
}

/// Each release once, with the first host that needs it.
fn distinct<'a>(wanted: impl Iterator<Item = (&'a Machine, &'a Release)>) -> BTreeMap<&'a Release, &'a str> {
    let mut releases = BTreeMap::new();
    wanted.for_each(|(host, release)| _ = releases.entry(release).or_insert(host.name()));
    releases
}

fn releases_of<'a>(hosts: impl Iterator<Item = &'a Machine>) -> impl Iterator<Item = (&'a Machine, &'a Release)> {
    hosts.flat_map(|host| host.needs.releases.iter().map(move |release| (host, release)))
}

fn lacking(host: &str, release: &Release, error: anyhow::Error) -> anyhow::Error {
    Refusal::new(format!("{host} needs {release}: {error:#}")).into()
}

impl<'a> Stock<'a> {
    pub fn new(config: &'a Config, bundle: Option<&'a Bundle>) -> Self {
        let (agents, programs, bundled) = Default::default();
        Self { config, bundle, agents, programs, bundled }
    }

    /// The build that the host is to run.
    pub fn agent(&self, host: &Machine) -> Result<Blob> {
        let arch = host.facts.arch.unwrap_or(Arch::OWN);
        if let Some(known) = self.agents.borrow().get(&arch) {
            return Ok(known.clone());
        }
        let build = match (supply::agent_for(arch), self.bundle) {
            (Err(_), Some(bundle)) => bundle.take(&bundle::agent(arch))?,
            (own, _) => own?,
        };
        self.agents.borrow_mut().insert(arch, build.clone());
        Ok(build)
    }

    pub async fn fetch<'h>(&self, wanted: impl Iterator<Item = (&'h Machine, &'h Release)>) -> Result<()> {
        let get = async |(release, host): (&Release, &str)| {
            if !self.programs.borrow().contains_key(release) {
                let programs = self.download(release).await.map_err(|error| lacking(host, release, error))?;
                self.programs.borrow_mut().insert(release.clone(), programs);
            }
            anyhow::Ok(())
        };
        try_join_all(distinct(wanted).into_iter().map(get)).await.map(drop)
    }

    async fn download(&self, release: &Release) -> Result<Vec<(String, Blob)>> {
        if let Some(bundle) = self.bundle {
            return take_programs(bundle, release);
        }
        events::note(format!("downloading {release}"));
        let (release, mirror) = (release.clone(), self.config.downloads().mirror.clone());
        task::blocking(move || release.download(mirror.as_ref())).await?
    }

    pub async fn gather<'h>(&self, hosts: impl Iterator<Item = &'h Machine> + Clone) -> Result<()> {
        self.fetch(releases_of(hosts.clone())).await?;
        for host in hosts {
            for name in host.needs.images.iter().chain(&host.needs.downloads) {
                if !self.bundled.borrow().contains_key(name) {
                    let blob = self.bundle.context("there is no bundle")?.take(name).map_err(|error| {
                        Refusal::new(format!("{} needs an image, a chart or a component: {error:#}", host.name()))
                    })?;
                    self.bundled.borrow_mut().insert(name.clone(), blob);
                }
            }
        }
        Ok(())
    }

    /// For a plan: whether each download is published. A bundle is read.
    pub async fn locate<'h>(&self, hosts: impl Iterator<Item = &'h Machine> + Clone) -> Result<()> {
        if self.bundle.is_some() {
            return self.gather(hosts).await;
        }
        self.locate_releases(releases_of(hosts)).await
    }

    pub async fn locate_releases<'h>(&self, wanted: impl Iterator<Item = (&'h Machine, &'h Release)>) -> Result<()> {
        if self.bundle.is_some() {
            return self.fetch(wanted).await;
        }
        let locate = async |(release, host): (&Release, &str)| {
            let (own, mirror) = (release.clone(), self.config.downloads().mirror.clone());
            task::blocking(move || own.locate(mirror.as_ref())).await?.map_err(|error| lacking(host, release, error))
        };
        try_join_all(distinct(wanted).into_iter().map(locate)).await.map(drop)
    }

    pub fn programs(&self, release: &Release) -> Result<Vec<(String, Blob)>> {
        self.programs.borrow().get(release).cloned().with_context(|| format!("{release} was not fetched"))
    }

    pub fn bundled(&self, name: &str) -> Result<Blob> {
        self.bundled.borrow().get(name).cloned().with_context(|| format!("{name} was not taken from the bundle"))
    }
}

fn take_programs(bundle: &Bundle, release: &Release) -> Result<Vec<(String, Blob)>> {
    let folder = bundle::programs(release);
    let programs = bundle.list(&folder).map(|name| Ok((name.to_owned(), bundle.take(&format!("{folder}{name}"))?)));
    let programs: Vec<_> = programs.collect::<Result<_>>()?;
    let remedy = format!(
        "make one from this config with `agent bundle --arch {}`, for an upgrade with `--from` and the cluster's version",
        release.arch
    );
    anyhow::ensure!(!programs.is_empty(), "the bundle lacks it; {remedy}");
    Ok(programs)
}
