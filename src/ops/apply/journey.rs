//! Takes the cluster along its route: a rollout for each leg, and then one for the config as it is.

use anyhow::{Result, ensure};

use super::{
    Mode, Outcome, Request,
    checks::{UNCHANGED, list},
    inquiry::{Inquiry, Scratch},
    inventory::{Inventory, Looker},
    machine::{Machine, Needs},
    run::{BackupOfTrial, Run},
    secrets::Secrets,
    stock::Stock,
};
use crate::{
    base::{events, refuse_unless},
    config::{Config, Role, Version},
    driver::PlannedStep,
    host::FileSet,
    node::{Agent, risks::Risk},
    remote::Selection,
    supply::{
        Arch, Package,
        route::{Leg, Route},
    },
};

pub struct Journey<'a> {
    pub agent: &'a Agent,
    pub request: &'a Request,
    pub config: &'a Config,
    pub version: Version,
    pub stock: &'a Stock<'a>,
    pub scratch: &'a Scratch,
    pub given_secrets: Secrets,
    pub config_files: FileSet,
}

impl Journey<'_> {
    /// The route is found again after each leg, so a second run goes on as the first would have.
    pub async fn go(&self) -> Result<Outcome> {
        let (mut done, mut last_leg) = (None::<Outcome>, None);
        loop {
            let looker = self.looker(self.config, self.version, &self.request.selection);
            let mut inventory = looker.look(self.request.mode.if_busy()).await?;
            let route = self.route(&inventory)?;
            let Some(&leg) = route.legs.first() else {
                return Ok(Box::pin(self.arrive(route.end, inventory, done.is_some())).await?.after(done));
            };
            ensure!(
                last_leg.replace(leg) != Some(leg),
                "the cluster does not get past {}; see `agent status`",
                name(&leg)
            );
            if done.is_none() {
                self.check(&route, &inventory).await?;
            }
            self.note_lacking_images(&mut inventory)?;
            let mut outcome = Box::pin(self.take_first_leg(&route, &inventory, done.is_some())).await?.after(done);
            if self.request.mode != Mode::Apply {
                return Ok(outcome);
            }
            if !outcome.problems.is_empty() && !self.agent.accepts(Risk::Faults) {
                outcome.report.summary = format!("The upgrade has stopped at {}, since not all is well:", name(&leg));
                return Ok(outcome);
            }
            done = Some(outcome);
        }
    }

    /// The rollout of the config as it is.
    async fn arrive(&self, version: Version, seen: Inventory, is_announced: bool) -> Result<Outcome> {
        let run = |version| {
            self.run(self.looker(self.config, version, &self.request.selection), version, Vec::new(), is_announced)
        };
        let outcome = Box::pin(run(version).until_done((version == self.version).then_some(seen))).await;
        match outcome.as_ref().err().and_then(|error| error.downcast_ref()) {
            Some(found @ BackupOfTrial(version)) => {
                events::note(found.to_string());
                Box::pin(run(*version).until_done(None)).await
            }
            None => outcome,
        }
    }

    fn looker<'a>(&'a self, config: &'a Config, version: Version, selection: &'a Selection) -> Looker<'a> {
        Looker { config, version, ssh_config: self.agent.options.ssh_config.as_deref(), selection }
    }

    fn run<'a>(
        &'a self,
        looker: Looker<'a>,
        last_version: Version,
        ahead: Vec<PlannedStep>,
        is_announced: bool,
    ) -> Run<'a> {
        let Self { agent, request, stock, scratch, given_secrets, config_files, .. } = self;
        let inquiry = Inquiry {
            config: looker.config,
            stock,
            scratch,
            last_version,
            accepted_risks: &agent.options.accepted_risks,
        };
        Run {
            agent,
            request,
            looker,
            inquiry,
            given_secrets,
            config_files,
            ahead,
            lacking_images: Vec::new(),
            is_announced,
        }
    }

    /// A restore takes no leg.
    fn route(&self, inventory: &Inventory) -> Result<Route> {
        let mut route = Route::find(self.config, self.version, &inventory.position())?;
        if self.request.choices.restore.is_some() {
            route.legs.clear();
        }
        Ok(route)
    }

    /// What would stop a later leg is refused before the first.
    async fn check(&self, route: &Route, inventory: &Inventory) -> Result<()> {
        let control_planes = self.config.nodes().iter().filter(|node| node.role == Role::ControlPlane);
        refuse_unless!(
            self.request.mode == Mode::Rehearse || control_planes.clone().all(|node| self.request.selection.has(node)),
            "{UNCHANGED}: the way to {} leads through {}, which every control-plane host must reach; leave none out",
            route.end,
            name(&route.legs[0])
        );
        let mut wanted = Vec::new();
        for (config, version) in self.configs_along(route)? {
            for (node, host) in control_planes.clone().zip(inventory.control_planes()) {
                let (settings, arch) = (config.settings_of(node, version)?, host.facts.arch.unwrap_or(Arch::OWN));
                let moves = host.runs() != Some(version);
                let packages = [Package::Etcd]
                    .into_iter()
                    .chain([Package::Kubeadm, Package::Kubelet].into_iter().filter(|_| moves));
                let packages = packages.filter(|package| crate::supply::packages_of(&settings).contains(package));
                wanted.extend(packages.map(|package| (host, package.release(&settings, config.downloads(), arch))));
            }
        }
        // The owner's own etcd tools stay.
        wanted.retain(|(host, release)| {
            release.package != Package::Etcd || host.facts.receipts.contains_key(&Package::Etcd)
        });
        self.stock.locate_releases(wanted.iter().map(|(host, release)| (*host, release))).await
    }

    fn configs_along(&self, route: &Route) -> Result<Vec<(Config, Version)>> {
        let legs = route.legs.iter().map(|leg| Ok((route.config_of(leg, self.config)?, leg.kubernetes)));
        legs.chain([Ok((self.config.clone(), route.end))]).collect()
    }

    fn note_lacking_images(&self, inventory: &mut Inventory) -> Result<()> {
        for host in inventory.hosts.iter_mut().filter(|host| !host.is_control_plane() && !host.is_new()) {
            let Needs { agent, images, pinned, .. } =
                Needs::of(host, self.config, &self.stock.agent(host)?.sha256, self.stock.bundle);
            host.needs = Needs { agent, images, pinned, ..Needs::default() };
        }
        Ok(())
    }

    async fn take_first_leg(&self, route: &Route, inventory: &Inventory, is_announced: bool) -> Result<Outcome> {
        let leg = &route.legs[0];
        events::note(format!("on the way to {}: {}", self.version, name(leg)));
        // New hosts join at the end.
        let stays = |host: &&Machine| host.is_new() || (!host.is_control_plane() && !moves(host, leg));
        let staying = inventory.hosts.iter().filter(stays).map(|host| host.name().into());
        let mut selection = self.request.selection.clone();
        selection.skip.extend(staying.chain(inventory.unseen.iter().map(|host| host.name.clone())));
        let config = route.config_of(leg, self.config)?;
        let run = self.run(
            self.looker(&config, leg.kubernetes, &selection),
            route.end,
            self.ahead(route, inventory),
            is_announced,
        );
        let lacking_images = inventory.selected().filter(stays).filter(|host| !host.needs.images.is_empty()).collect();
        Box::pin(Run { lacking_images, ..run }.until_done(None)).await
    }

    /// One step for each rollout after the first.
    fn ahead(&self, route: &Route, inventory: &Inventory) -> Vec<PlannedStep> {
        let workers = inventory.selected().filter(|host| !host.is_control_plane() && !host.is_new());
        let mut workers = Vec::from_iter(workers.filter_map(|host| Some((host.name().to_owned(), host.runs()?.minor))));
        let mut descriptions = Vec::new();
        for leg in &route.legs {
            let mut hosts = vec!["the control planes".to_owned()];
            for (name, minor) in workers.iter_mut().filter(|(_, minor)| *minor < leg.oldest_worker) {
                hosts.push(name.clone());
                *minor = leg.kubernetes.minor;
            }
            descriptions.push(format!("then {}: upgrade to {}", list(&hosts), name(leg)));
        }
        let trial = if route.end == self.version { "" } else { "a trial of " };
        descriptions.push(format!("then every host: upgrade to this config, with {trial}{}", self.version));
        descriptions.into_iter().skip(1).map(|description| PlannedStep { name: "upgrade", description }).collect()
    }
}

fn moves(worker: &Machine, leg: &Leg) -> bool {
    worker.runs().is_some_and(|own| own.minor < leg.oldest_worker)
}

fn name(leg: &Leg) -> String {
    format!("Kubernetes {}{}", leg.kubernetes, leg.etcd.map(|etcd| format!(" with etcd {etcd}")).unwrap_or_default())
}
