//! The course of one rollout: look, plan, ask, run, and look again.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Mode, Outcome, Request,
    checks::{self, Remarks},
    faults::Faults,
    inquiry::Inquiry,
    inventory::{IfBusy, Inventory, Looker},
    kubeconfig,
    machine::{Machine, Needs},
    outline::{Delivery, Outline},
    packing::Packer,
    plan::{self, Choices},
    rollout::Rollout,
    secrets::Secrets,
    task::{Stage, Task},
    witnesses,
};
use crate::{
    base::{Refusal, clock, events, operator},
    config::Version,
    driver::{Consent, PlannedStep, Report},
    host::FileSet,
    node::Agent,
    remote::{
        Turn,
        questions::{IfMissing, WantedBackups},
    },
    supply::config_files,
};

/// A second round does what only shows after the first, as on a host that was stopped or restored.
const ROUNDS: usize = 2;
/// For faults that pass by themselves after a change, as a stream that has yet to begin.
const SETTLING: Duration = Duration::from_secs(90);

pub struct Run<'a> {
    pub agent: &'a Agent,
    pub request: &'a Request,
    pub looker: Looker<'a>,
    pub inquiry: Inquiry<'a>,
    pub given_secrets: &'a Secrets,
    pub config_files: &'a FileSet,
    /// The rollouts that follow this one.
    pub ahead: Vec<PlannedStep>,
    /// Workers that this rollout leaves as they are. They need the bundle's images for the new kube-proxy.
    pub lacking_images: Vec<&'a Machine>,
    /// The plan of an earlier rollout has shown this one.
    pub is_announced: bool,
}

/// Only the backup tells that the cluster was in a trial, at this version. The run must begin again with that.
#[derive(Debug, thiserror::Error)]
#[error("the backup is of a trial, at Kubernetes {0}")]
pub struct BackupOfTrial(pub Version);

/// What one look has led to.
struct Proposal<'a> {
    inventory: &'a Inventory,
    stages: Vec<Stage<'a>>,
    deliveries: Vec<Delivery<'a>>,
    outline: Outline,
    secrets: Secrets,
    warnings: Vec<String>,
}

impl Proposal<'_> {
    fn find_task(&self, is_meant: impl Fn(&Task) -> bool) -> Option<&(&Machine, Task)> {
        self.stages.iter().flat_map(|stage| &stage.tasks).find(|(_, task)| is_meant(task))
    }

    /// As after a change, when a component is slow to become healthy.
    fn only_starts(&self) -> bool {
        !self.stages.is_empty() && self.find_task(|task| *task != Task::Up).is_none()
    }

    fn changes_hosts(&self) -> bool {
        !self.stages.is_empty() || !self.deliveries.is_empty()
    }
}

/// What the run has done so far.
#[derive(Default)]
struct Progress {
    consent: Consent,
    turn: Option<Turn>,
    rounds: usize,
    last_change: Option<Instant>,
    has_seen_fault: bool,
    /// The summary of the rotation, once that has run.
    rotation: Option<String>,
    done: Outline,
    warnings: Vec<String>,
    restore: Option<Value>,
}

impl Progress {
    fn has_no_round_for(&self, proposal: &Proposal) -> bool {
        self.rounds >= ROUNDS && proposal.changes_hosts()
    }

    /// One probe that is late is no fault, so there is always a second look.
    fn may_see_fault_pass(&mut self) -> bool {
        let is_first = !std::mem::replace(&mut self.has_seen_fault, true);
        is_first || self.last_change.is_some_and(|time| time.elapsed() < SETTLING)
    }

    fn warn_once(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                events::warn(&warning);
                self.warnings.push(warning);
            }
        }
    }
}

impl Run<'_> {
    /// `seen` spares the first look.
    pub async fn until_done(&self, mut seen: Option<Inventory>) -> Result<Outcome> {
        let mut progress = Progress::default();
        loop {
            let mut remarks = Remarks::default();
            let inventory = Box::pin(self.observe(seen.take(), &progress, &mut remarks)).await?;
            if self.request.mode == Mode::Rehearse {
                return Box::pin(self.rehearse(&inventory)).await;
            }
            let choices = self.choices(&progress);
            let proposal = Box::pin(self.propose(&inventory, &choices, &progress, remarks)).await?;
            let passing = match proposal.outline.steps.last() {
                None => Faults::of(&inventory).standing.pop(),
                // On a busy host, a late probe looks like work that is left.
                Some(step) => progress.has_no_round_for(&proposal).then(|| step.description.clone()),
            };
            if let Some(seen) = passing.filter(|_| progress.may_see_fault_pass()) {
                events::emit(events::Event::Waiting { what: "a healthy cluster".into(), seen });
                tokio::time::sleep(Duration::from_secs(2)).await;
                continue;
            }
            if self.request.mode != Mode::Apply {
                return Box::pin(self.review(proposal, progress)).await;
            }
            if proposal.outline.steps.is_empty() {
                return Box::pin(self.finish(proposal, progress)).await;
            }
            if Box::pin(self.may_begin(&proposal, &mut progress)).await? {
                Box::pin(self.carry_out(proposal, &mut progress)).await?;
            }
        }
    }

    async fn observe(&self, seen: Option<Inventory>, progress: &Progress, warnings: &mut Remarks) -> Result<Inventory> {
        let if_busy = if progress.turn.is_some() { IfBusy::WaitForJobs } else { self.request.mode.if_busy() };
        let (config, stock) = (self.inquiry.config, self.inquiry.stock);
        let mut inventory = match seen {
            Some(inventory) => inventory,
            None => self.looker.look(if_busy).await?,
        };
        checks::check(&inventory.hosts, config, warnings)?;
        for host in &mut inventory.hosts {
            let needs = Needs::of(host, config, &stock.agent(host)?.sha256, stock.bundle);
            host.needs = Needs { secrets: self.given_secrets.due_on(host, config), ..needs };
        }
        let hosts = &inventory.hosts;
        let (views, reviews) = tokio::try_join!(witnesses::ask_all(hosts), self.inquiry.ask_all(hosts, warnings))?;
        let digest = config_files::digest(self.config_files);
        for ((host, view), review) in inventory.hosts.iter_mut().zip(views).zip(reviews) {
            host.needs.files = host.is_selected && host.is_control_plane() && review.files_digest != digest;
            (host.view, host.review) = (view, review);
        }
        inventory.view = witnesses::best(&inventory.hosts);
        Ok(inventory)
    }

    fn is_rotation_due(&self, progress: &Progress) -> bool {
        !self.request.rotation.is_empty() && progress.rotation.is_none() && self.ahead.is_empty()
    }

    fn choices(&self, progress: &Progress) -> Choices {
        let (asked, is_repeat) = (self.request.choices.clone(), progress.last_change.is_some());
        Choices { restore: asked.restore.clone().filter(|_| !is_repeat), is_repeat, ..asked }
    }

    async fn propose<'a>(
        &'a self,
        inventory: &'a Inventory,
        choices: &'a Choices,
        progress: &Progress,
        mut remarks: Remarks,
    ) -> Result<Proposal<'a>> {
        let config = self.inquiry.config;
        let stages = plan::plan(inventory, config, choices)?;
        let secrets = self.given_secrets.completed(&inventory.hosts, config).await?;
        self.inquiry.try_logins(inventory, &secrets, &mut remarks).await?;
        let deliveries = Delivery::all(inventory, &stages, config);
        let mut outline = Outline::of(&deliveries, &stages, config, &mut remarks);
        if progress.rounds == 0 && !outline.steps.is_empty() {
            let step = |host: &&Machine| PlannedStep { name: Delivery::STEP, description: Delivery::of_images(host) };
            outline.steps.splice(..0, self.lacking_images.iter().map(step));
        }
        if self.is_rotation_due(progress) {
            let description = format!("every host: agent rotate {}", self.request.rotation.join(" "));
            outline.steps.push(PlannedStep { name: "rotate", description });
        }
        for name in inventory.unlisted_nodes(config).iter().filter(|_| !choices.prunes) {
            remarks.add(name, "it is in the cluster and not in the config, and stays; --prune removes it");
        }
        for host in &inventory.unseen {
            host.failure.iter().for_each(|why| remarks.add(&host.name, format!("it is left as it is: {why}")));
        }
        let is_idle = |host: &&Machine| config.asks_for_trial() && host.settings.trial.is_none();
        for host in inventory.control_planes().filter(is_idle) {
            remarks.add(host.name(), "`trial` has no effect, since kubernetesVersion is not a new minor");
        }
        let warnings = [remarks.lines(), outline.edits.clone(), outline.losses.clone()].concat();
        Ok(Proposal { inventory, stages, deliveries, outline, secrets, warnings })
    }

    /// With the secrets that the hosts are about to get.
    async fn try_repository(&self, proposal: &Proposal<'_>, if_missing: IfMissing) -> Result<()> {
        let backups = match proposal.find_task(|task| matches!(task, Task::Bootstrap | Task::Restore(_))) {
            Some((_, Task::Restore(point))) => WantedBackups::For(point.clone()),
            Some((host, _)) if host.is_blank() => WantedBackups::None,
            _ => WantedBackups::Any,
        };
        let backed_up = self.inquiry.try_repository(proposal.inventory, &proposal.secrets, if_missing, backups).await?;
        match backed_up.map(|version| self.looker.config.version_after(version)) {
            Some(version) if version != self.looker.version => Err(BackupOfTrial(version).into()),
            _ => Ok(()),
        }
    }

    /// Before anything is sent, if the host has all that it needs for that. Otherwise its upgrade holds the rehearsal.
    async fn rehearse_first(&self, proposal: &Proposal<'_>) -> Result<bool> {
        let first = proposal.find_task(|task| matches!(task, Task::Upgrade { .. })).map(|(host, _)| *host);
        let is_due = |host: &&Machine| host.preview().is_some_and(|it| it.rehearses) && host.needs.images.is_empty();
        let Some(host) = first.filter(is_due) else { return Ok(false) };
        match self.inquiry.rehearse(host).await {
            Ok(verdict) => verdict.allow_upgrade(self.inquiry.accepted_risks)?,
            Err(error) => {
                events::note(format!("{}: the rehearsal is put off until its upgrade: {error:#}", host.name()));
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A living cluster is stopped for its restore, so that must be known to work.
    async fn preview_restore(&self, proposal: &Proposal<'_>) -> Result<Option<Value>> {
        match proposal.find_task(|task| matches!(task, Task::Restore(_))) {
            Some((host, Task::Restore(point))) if host.has_data() && !host.is_interrupted_in("restore") => {
                let report = self.inquiry.preview_restore(host, point, &self.request.keep).await;
                report.map(Some).map_err(|error| Refusal::new(format!("{}: {error:#}", checks::UNCHANGED)).into())
            }
            _ => Ok(None),
        }
    }

    /// `--rehearse`, on the first host that can hold one.
    async fn rehearse(&self, inventory: &Inventory) -> Result<Outcome> {
        let hosts = inventory.control_planes().filter(|host| host.is_selected && inventory.is_serving(host));
        let host = hosts.min_by_key(|host| host.preview().is_none_or(|preview| preview.cannot_rehearse.is_some()));
        let host =
            host.ok_or(Refusal::new("a rehearsal needs a control-plane host that serves; see `agent status`"))?;
        let verdict = self.inquiry.rehearse(host).await?;
        let standing = verdict.standing(self.inquiry.accepted_risks);
        let problems = standing.iter().map(|finding| format!("Found: {finding}")).collect();
        let later = self.ahead.iter().map(|step| format!("\nNot rehearsed yet: {}", step.description));
        let summary = verdict.summary + &String::from_iter(later);
        Ok(Outcome { problems, rehearsal: Some(verdict.report), ..Report::idle("apply", summary).into() })
    }

    /// `--dry-run` and `--check`.
    async fn review(&self, proposal: Proposal<'_>, mut progress: Progress) -> Result<Outcome> {
        progress.warn_once(proposal.warnings.clone());
        if self.request.mode == Mode::DryRun {
            self.inquiry.stock.locate(proposal.inventory.selected()).await?;
            self.try_repository(&proposal, IfMissing::Pass).await?;
            progress.restore = self.preview_restore(&proposal).await?;
            if !proposal.outline.edits.is_empty() && !self.request.can_ask && !self.agent.options.yes {
                self.show(&proposal.outline);
                self.agent.ask(&question(&proposal.outline)).await?;
            }
        }
        let Proposal { inventory, mut outline, .. } = proposal;
        outline.steps.extend(self.ahead.clone());
        let count = outline.steps.len();
        let mut outcome = self.conclude(inventory, Progress { done: outline, ..progress }, count == 0);
        if self.request.mode == Mode::Check && count > 0 {
            let steps = if count == 1 { "1 step".into() } else { format!("{count} steps") };
            outcome.problems.push(format!("The hosts differ from the config: `agent apply` has {steps} to run."));
        }
        Ok(outcome)
    }

    /// False if the hosts must be looked at again first.
    async fn may_begin(&self, proposal: &Proposal<'_>, progress: &mut Progress) -> Result<bool> {
        let (outline, terms) = (&proposal.outline, proposal.outline.terms());
        if progress.has_no_round_for(proposal) {
            let steps = Vec::from_iter(outline.steps.iter().map(|step| step.description.as_str()));
            bail!("the hosts still differ from the config after {ROUNDS} rounds:\n  {}", steps.join("\n  "));
        }
        if !progress.consent.covers(&terms) {
            let needs_yes = !outline.edits.is_empty() || !outline.losses.is_empty();
            let is_expected = self.is_announced || (progress.rounds > 0 && proposal.only_starts());
            let asks = !self.agent.options.yes && ((self.request.can_ask && !is_expected) || needs_yes);
            if asks {
                self.inquiry.stock.locate(proposal.inventory.selected()).await?;
                self.try_repository(proposal, IfMissing::Pass).await?;
            }
            self.show(outline);
            progress.restore = self.preview_restore(proposal).await?.or(progress.restore.take());
            // Also those that were said before, since they belong to the question.
            progress.warnings.retain(|said| !asks || !proposal.warnings.contains(said));
            progress.warn_once(proposal.warnings.clone());
            if asks {
                progress.consent.ask(self.agent, &question(outline), terms).await?;
                return Ok(false);
            }
        }
        if progress.turn.is_none() {
            let first = proposal.inventory.control_planes().next().context("there is no control-plane host")?;
            progress.turn = first.remote.take_turn(format!("{} at {:.0}", operator::name(), clock::now())).await?;
        }
        Ok(progress.turn.is_some())
    }

    fn rollout<'a>(&'a self, proposal: &'a Proposal<'a>, is_agreed: bool) -> Result<Rollout<'a>> {
        let (config, stock) = (self.inquiry.config, self.inquiry.stock);
        Ok(Rollout {
            inventory: proposal.inventory,
            inquiry: &self.inquiry,
            packer: Packer { config, stock, secrets: &proposal.secrets, config_files: self.config_files },
            ssh_config: self.looker.ssh_config,
            is_agreed,
            is_rehearsed: false,
            keep: &self.request.keep,
            helper: plan::helper(proposal.inventory).context("there is no control-plane host")?.into(),
            tickets: Default::default(),
        })
    }

    async fn carry_out(&self, proposal: Proposal<'_>, progress: &mut Progress) -> Result<()> {
        let is_restore = proposal.find_task(|task| matches!(task, Task::Restore(_))).is_some();
        let has_answered = progress.consent.covers(&proposal.outline.terms());
        let mut rollout = self.rollout(&proposal, self.agent.options.yes || has_answered || is_restore)?;
        if proposal.changes_hosts() {
            self.inquiry.stock.gather(proposal.inventory.selected()).await?;
            rollout.is_rehearsed = self.rehearse_first(&proposal).await?;
            self.try_repository(&proposal, IfMissing::Create).await?;
            self.agent.note_change();
            if progress.rounds == 0 {
                self.inquiry.stock.gather(self.lacking_images.iter().copied()).await?;
                rollout.send_images(&self.lacking_images).await?;
            }
            Box::pin(rollout.run(&proposal.deliveries, &proposal.stages)).await?;
            progress.rounds += 1;
        }
        if self.is_rotation_due(progress) {
            let rollout = Rollout { is_agreed: self.agent.options.yes, ..rollout };
            let report = Box::pin(rollout.rotate(&self.request.rotation)).await?;
            self.agent.note_change();
            progress.rotation = Some(report["summary"].as_str().unwrap_or_default().into());
        }
        // The next look must find the programs that are installed now.
        self.inquiry.scratch.clear().await;
        progress.last_change = Some(Instant::now());
        progress.done.steps.extend(proposal.outline.steps);
        progress.done.diffs.extend(proposal.outline.diffs);
        Ok(())
    }

    async fn finish(&self, proposal: Proposal<'_>, mut progress: Progress) -> Result<Outcome> {
        progress.warn_once(proposal.warnings.clone());
        if let Some(path) = self.request.kubeconfig.as_ref().filter(|_| self.ahead.is_empty()) {
            kubeconfig::refresh(path, &self.rollout(&proposal, false)?).await?;
        }
        Ok(self.conclude(proposal.inventory, progress, true))
    }

    /// Faults count once the hosts `have_config`. Before that, the plan may be their cure.
    fn conclude(&self, inventory: &Inventory, mut progress: Progress, have_config: bool) -> Outcome {
        let Faults { standing, excused } = Faults::of(inventory);
        let (mut problems, passing) = if have_config { (standing, Vec::new()) } else { (Vec::new(), standing) };
        progress.warn_once(excused.into_iter().chain(passing));
        let unreached = inventory.unseen.iter().filter(|host| host.failure.is_some());
        problems.extend(unreached.map(|host| format!("{} cannot be reached, and was left as it is.", host.name)));

        let (Outline { steps, diffs, .. }, dry_run) = (progress.done, self.request.mode != Mode::Apply);
        let report = Report { dry_run, changed: !steps.is_empty(), steps, ..Report::idle("apply", "") };
        let mut report = report.saying(progress.rotation.unwrap_or(self.summary(inventory)), self.idle_summary());
        if !problems.is_empty() && have_config {
            report.summary = "The hosts that were reached have the config, but not all is well:".into();
        }
        Outcome { report, diffs, warnings: progress.warnings, problems, restore: progress.restore, rehearsal: None }
    }

    fn summary(&self, inventory: &Inventory) -> String {
        match inventory.hosts.first().filter(|_| self.request.selection.is_all()) {
            Some(host) => {
                format!("{} is as the config says, at {}.", host.settings.cluster_name, host.settings.endpoint.url())
            }
            None => "The chosen hosts are as the config says.".into(),
        }
    }

    fn idle_summary(&self) -> &'static str {
        if self.request.selection.is_all() { "Every host is up to date." } else { "The chosen hosts are up to date." }
    }

    fn show(&self, outline: &Outline) {
        outline.diffs.iter().for_each(|diff| events::note(diff.to_string().trim_end()));
        let steps = outline.steps.iter().chain(&self.ahead);
        steps.zip(1..).for_each(|(step, number)| events::note(format!("{number:>2}. {}", step.description)));
    }
}

fn question(outline: &Outline) -> String {
    match (outline.losses.first(), outline.edits.is_empty()) {
        (Some(loss), _) => format!("With this plan {loss}."),
        (None, false) => "Edits by hand would be set aside; to keep them, put them in the config.".into(),
        (None, true) => "That is the plan.".into(),
    }
}
