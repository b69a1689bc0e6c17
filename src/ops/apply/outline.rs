//! A plan as the operator reviews it: its steps, its diffs, and what needs an explicit yes.

use std::{collections::BTreeSet, path::PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::{
    checks::{Remarks, list},
    inventory::Inventory,
    machine::{Drift, Machine},
    task::{Stage, Task},
};
use crate::{
    base::secrets::Secrets,
    config::{Config, Role, paths, yaml},
    driver::PlannedStep,
};

/// A parcel for a host, before any operation.
pub struct Delivery<'a> {
    pub host: &'a Machine,
    pub description: String,
    /// An operation follows that puts the config in its place.
    pub applies_config: bool,
}

impl<'a> Delivery<'a> {
    pub const STEP: &'static str = "install";

    pub fn all(inventory: &'a Inventory, stages: &[Stage], config: &Config) -> Vec<Self> {
        inventory.selected().filter_map(|host| Self::to(host, stages, config)).collect()
    }

    pub fn of_images(host: &Machine) -> String {
        format!("{}: send images ({})", host.name(), host.needs.images.len())
    }

    fn to(host: &'a Machine, stages: &[Stage], config: &Config) -> Option<Self> {
        let tasks = stages.iter().flat_map(|stage| &stage.tasks).filter(|(own, _)| own.name() == host.name());
        let mut tasks = tasks.map(|(_, task)| task);
        let applies_config = tasks.clone().any(|task| matches!(task, Task::Upgrade { .. }));
        let needs_config = tasks.any(Task::changes_host)
            || host.facts.has(paths::DELIVERED)
            || host.facts.config.as_deref() != Some(config.text());
        let things = Vec::from_iter(host.needs.describe().into_iter().chain(needs_config.then(|| "the config".into())));
        let description = format!("{}: send {}", host.name(), things.join(", "));
        (!things.is_empty()).then_some(Self { host, description, applies_config })
    }
}

/// One change of one file, for all hosts that get the same.
#[derive(Debug, Serialize)]
pub struct SharedDiff {
    pub hosts: Vec<String>,
    pub path: PathBuf,
    /// As on the first of them.
    pub diff: String,
}

impl std::fmt::Display for SharedDiff {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "On {}:\n{}", list(&self.hosts), self.diff)
    }
}

#[derive(Default)]
pub struct Outline {
    pub steps: Vec<PlannedStep>,
    pub diffs: Vec<SharedDiff>,
    /// What cannot be taken back, and is done only with an explicit yes.
    pub losses: Vec<String>,
    /// Files that were edited by hand. A host replaces them only with an explicit yes.
    pub edits: Vec<String>,
}

impl Outline {
    pub fn of(deliveries: &[Delivery], stages: &[Stage], config: &Config, warnings: &mut Remarks) -> Self {
        let mut outline = Self::default();
        for Delivery { host, description, .. } in deliveries {
            outline.steps.push(PlannedStep { name: Delivery::STEP, description: description.clone() });
            outline.add_config_diff(host, config);
        }
        let mut edits = Remarks::default();
        for (host, task) in stages.iter().flat_map(|stage| &stage.tasks) {
            if matches!(task, Task::Upgrade { .. }) && !outline.steps.iter().any(|step| step.name == task.name()) {
                outline.add_rehearsal(host);
            }
            outline.steps.push(PlannedStep { name: task.name(), description: task.describe(host) });
            match task {
                Task::Upgrade { .. } => outline.add_upgrade(host, warnings, &mut edits),
                Task::Runtime if host.is_control_plane() && is_small(config) => {
                    warnings.add(
                        host.name(),
                        "with fewer than three control-plane hosts, the API is down while containerd restarts",
                    );
                }
                Task::Remove(name) => {
                    outline.losses.push(format!("{name} is removed from the cluster, and its pods end"))
                }
                Task::Restore(_) if host.has_data() => {
                    outline.losses.push("the API is down during the restore, and every later change is undone".into());
                }
                Task::Restore(point) if *point != Default::default() => {
                    outline.losses.push("every change after that moment is left out".into());
                }
                _ => {}
            }
        }
        Self { edits: edits.lines(), ..outline }
    }

    fn add_rehearsal(&mut self, first: &Machine) {
        let Some(preview) = first.preview() else { return };
        let description = format!("{}: rehearse the upgrade on a copy of the data", first.name());
        self.steps.extend(preview.rehearses.then_some(PlannedStep { name: "rehearse", description }));
        let loss = |why| format!("there is no rehearsal, since no host can hold one (on {} {why})", first.name());
        self.losses.extend(preview.cannot_rehearse.as_ref().map(loss));
    }

    fn add_upgrade(&mut self, host: &Machine, warnings: &mut Remarks, edits: &mut Remarks) {
        if host.finishes_trial() {
            warnings.add(host.name(), "this finishes the trial, and there is no way back afterwards");
        }
        let Some(preview) = host.preview() else {
            let why =
                "its upgrade cannot be previewed before the steps that precede it, and the host may still refuse it";
            return warnings.add(host.name(), why);
        };
        preview.outage.iter().for_each(|outage| warnings.add(host.name(), outage));
        preview.edited.iter().for_each(|path| edits.add(host.name(), format!("{} was edited by hand", path.display())));
        preview.diffs.iter().for_each(|(path, diff)| self.add_diff(host, path.clone(), diff));
    }

    fn add_config_diff(&mut self, host: &Machine, config: &Config) {
        let Some(applied) = host.applied.as_ref().filter(|_| host.drift != Drift::None) else { return };
        let [old, new] = [&**applied, config].map(without_secrets);
        let diff =
            similar::TextDiff::from_lines(&old, &new).unified_diff().header(paths::CONFIG, paths::CONFIG).to_string();
        let hidden = format!("{}: changed (content hidden)\n", paths::CONFIG);
        self.add_diff(host, paths::CONFIG.into(), if diff.is_empty() { &hidden } else { &diff });
    }

    /// The lines around a change have each host's own name and address, so only the changed lines are compared.
    fn add_diff(&mut self, host: &Machine, path: PathBuf, diff: &str) {
        let changed =
            |diff: &str| Vec::from_iter(diff.lines().filter(|line| !line.starts_with([' ', '@'])).map(String::from));
        match self.diffs.iter_mut().find(|known| known.path == path && changed(&known.diff) == changed(diff)) {
            Some(known) => known.hosts.push(host.name().into()),
            None => self.diffs.push(SharedDiff { hosts: vec![host.name().into()], path, diff: diff.into() }),
        }
    }

    /// All that the operator agrees to.
    pub fn terms(&self) -> Vec<String> {
        let steps = self.steps.iter().map(|step| step.description.clone());
        let diffs = BTreeSet::from_iter(self.diffs.iter().map(SharedDiff::to_string));
        steps.chain(diffs).collect()
    }
}

fn is_small(config: &Config) -> bool {
    config.nodes().iter().filter(|node| node.role == Role::ControlPlane).count() < 3
}

fn without_secrets(config: &Config) -> String {
    let (mut data, mut secrets) = (yaml::parse::<Value>(config.text()).unwrap_or_default(), Secrets::default());
    secrets.take_from(&mut data, false);
    secrets.scrub(&yaml::to_string(&data).unwrap_or_default())
}
