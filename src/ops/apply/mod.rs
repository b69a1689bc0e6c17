//! `apply`: from the operator's machine, bring every host under `nodes` to the config.
//!
//! It keeps no state. Each host's own operations hold the locks and make the safety checks, as if they were typed there.
//! It looks, plans and runs until a look finds nothing to do, so the plan is also the check of the result.

mod checks;
mod faults;
mod inquiry;
mod inventory;
mod journey;
mod kubeconfig;
mod machine;
mod needs;
mod outline;
mod packing;
mod plan;
mod rollout;
mod rotation;
mod run;
mod secrets;
mod stock;
mod task;
#[cfg(test)]
mod tests;
mod view;
mod witnesses;

use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use self::{inquiry::Scratch, inventory::IfBusy, journey::Journey, secrets::Secrets, stock::Stock};
pub use self::{outline::SharedDiff, plan::Choices};
use crate::{
    addons,
    base::{Usage, refuse_unless},
    config::{Config, Role, Version},
    driver::Report,
    host::FileSet,
    node::{Agent, Wanted},
    remote::Selection,
    supply::{bundle::Bundle, config_files},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Apply,
    /// It ends as a real run would begin.
    DryRun,
    /// It fails if there is anything to do.
    Check,
    /// One host rehearses the next upgrade.
    Rehearse,
}

impl Mode {
    fn if_busy(self) -> IfBusy {
        if self == Self::Apply { IfBusy::Wait } else { IfBusy::Refuse }
    }
}

pub struct Request {
    pub mode: Mode,
    pub bundle: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    /// Local files, by their paths on a control-plane host.
    pub secrets: Vec<(String, PathBuf)>,
    pub selection: Selection,
    pub choices: Choices,
    /// The restore's `--keep` options.
    pub keep: Vec<String>,
    /// What follows `agent rotate`, once the hosts are at the config.
    pub rotation: Vec<String>,
    /// Somebody is there to agree to the plan.
    pub can_ask: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    /// In a dry run, `changed` says whether a real one would change anything.
    #[serde(flatten)]
    pub report: Report,
    pub diffs: Vec<SharedDiff>,
    pub warnings: Vec<String>,
    /// The faults that remain, and the hosts that could not be reached. With one, the exit code is 1.
    pub problems: Vec<String>,
    /// The report of the dry run of a restore on a living cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore: Option<serde_json::Value>,
    /// The report of `--rehearse`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rehearsal: Option<serde_json::Value>,
}

impl From<Report> for Outcome {
    fn from(report: Report) -> Self {
        let (diffs, warnings, problems) = Default::default();
        Self { report, diffs, warnings, problems, restore: None, rehearsal: None }
    }
}

impl Outcome {
    /// With what the rollouts before it have done.
    fn after(mut self, earlier: Option<Self>) -> Self {
        let Some(Self { report, diffs, warnings, .. }) = earlier else { return self };
        self.report.changed |= report.changed;
        self.report.steps.splice(..0, report.steps);
        self.diffs.splice(..0, diffs);
        self.warnings.retain(|warning| !warnings.contains(warning));
        self.warnings.splice(..0, warnings);
        self
    }
}

pub async fn run(agent: &Agent, request: &Request) -> Result<Outcome> {
    let (config, version) = Wanted::of_fleet(agent)?;
    request.selection.check(&config)?;
    request.kubeconfig.iter().try_for_each(|path| kubeconfig::check(path, &config))?;
    if request.choices.restore.is_some() && config.backup().is_none() {
        anyhow::bail!(Usage("--restore needs the repository; add `backup` to the config".into()));
    }
    let bundle = request.bundle.as_deref().map(Bundle::open).transpose()?;
    if let Some(own) = bundle.as_ref().map(|bundle| bundle.kubernetes_version) {
        refuse_unless!(
            own == version,
            "the bundle has Kubernetes {own}, and the config {version}; make one with `agent bundle`"
        );
    }
    let (stock, scratch) = (Stock::new(&config, bundle.as_ref()), Scratch::default());
    let journey = Journey {
        agent,
        request,
        config: &config,
        version,
        stock: &stock,
        scratch: &scratch,
        given_secrets: Secrets::read(&request.secrets, &config, version)?,
        config_files: read_config_files(agent, &config, version)?,
    };
    let outcome = Box::pin(journey.go()).await;
    scratch.clear().await;
    outcome
}

fn read_config_files(agent: &Agent, config: &Config, version: Version) -> Result<FileSet> {
    let Some(node) = config.nodes().iter().find(|node| node.role == Role::ControlPlane) else {
        anyhow::bail!(Usage("the config has no control-plane host under `nodes`".into()));
    };
    let addons = config.settings_of(node, version)?.addons;
    let files = config_files::of_fleet(agent, &addons)?;
    for addon in &addons {
        addons::check_manifests(addon, &files).map_err(|error| Usage(format!("add-on {}: {error:#}", addon.name)))?;
    }
    Ok(files)
}
