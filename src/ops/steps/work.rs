//! What steps have at hand while a plan runs, and which function performs each.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::{Step, cluster, control_plane, data, host, membership, rollback};
use crate::{
    backup::{Entry, Repository},
    engine::{self, Performer, Plan, journal::Journal, within},
    host::{Host, Staging, services::KUBELET},
    kubeadm::static_pod::ETCD,
    ops::{Report, addons, backup, session::Session, target::Target},
};

pub struct Work<'a> {
    pub session: &'a Session<'a>,
    pub staging: &'a Staging,
    target: Option<&'a Target>,
    pub began: Timestamp,
    /// This cluster's backups, newest first, once a step has taken one.
    pub backups: RefCell<Vec<Entry>>,
}

impl<'a> Work<'a> {
    pub fn new(session: &'a Session<'a>, staging: &'a Staging, target: Option<&'a Target>) -> Self {
        Self { session, staging, target, began: Timestamp::now(), backups: RefCell::default() }
    }

    pub fn target(&self) -> Result<&Target> {
        self.target.context("this step needs the host's files to have been prepared")
    }

    pub async fn repository(&self) -> Result<Option<Repository>> {
        Repository::open(self.session.host(), self.session.settings.backup.as_ref()).await
    }

    /// Runs a plan that changes this host. `subject` is what a rerun must repeat.
    pub async fn run(&self, plan: &Plan<Step>, subject: Option<String>) -> Result<Report> {
        let host = self.session.host();
        self.execute(plan, Some((host, Journal::begin(host, plan.operation, subject)?))).await
    }

    /// Runs a plan that leaves nothing on this host for a rerun to finish.
    pub async fn run_unjournalled(&self, plan: &Plan<Step>) -> Result<Report> {
        self.execute(plan, None).await
    }

    async fn execute(&self, plan: &Plan<Step>, journal: Option<(&Host, Journal)>) -> Result<Report> {
        let report = Report::of(plan, self.session.agent.options.dry_run);
        if report.changed {
            let result = engine::run(plan, self, journal).await;
            self.announce(plan.operation, result.as_ref().err()).await;
            result?;
        }
        Ok(Report { backup: self.backups.borrow().first().map(|entry| entry.id.clone()), ..report })
    }

    /// A courtesy: there may be no API server to tell.
    async fn announce(&self, operation: &str, error: Option<&anyhow::Error>) {
        let (reason, message) = match error {
            None => ("OperationDone", format!("agent {operation} is done")),
            Some(error) => (
                "OperationFailed",
                format!("agent {operation} failed: {}", format!("{error:#}").lines().next().unwrap_or_default()),
            ),
        };
        let node = &self.session.settings.node.name;
        let tell = async { self.session.any_api().await?.announce(node, reason, &message, error.is_some()).await };
        let _ = within(Duration::from_secs(2), tell).await;
    }
}

impl Performer<Step> for Work<'_> {
    async fn perform(&self, step: &Step) -> Result<()> {
        let session = self.session;
        // Boxed, or every step's state would be on the stack at once.
        let work: std::pin::Pin<Box<dyn Future<Output = Result<()>>>> = match step {
            Step::InstallComponents => Box::pin(async { host::install_components(self) }),
            Step::ApplySysctls => Box::pin(host::apply_sysctls(session)),
            Step::Preflight { in_use } => Box::pin(host::preflight(self, *in_use)),
            Step::PullImages => Box::pin(host::pull_images(self)),
            Step::WriteFiles(changes) => Box::pin(async { control_plane::write(session, changes) }),
            Step::RootKubeconfig => Box::pin(async { host::root_kubeconfig(session) }),
            Step::Approver => Box::pin(host::approver(session)),
            Step::JoinWorker { in_use, by_ticket } => Box::pin(host::join_worker(self, *in_use, by_ticket)),
            Step::AwaitKubelet => Box::pin(host::await_kubelet(session)),
            Step::EndPods => Box::pin(async { session.runtime().await?.remove_all().await }),
            Step::Erase => Box::pin(host::erase(session)),
            Step::Swap(changes) => Box::pin(control_plane::swap(session, changes, || {
                if changes.components { host::install_components(self) } else { Ok(()) }
            })),
            Step::AwaitPods(names) => Box::pin(control_plane::await_pods(session, names)),
            Step::AwaitQuorum => Box::pin(membership::await_quorum(session)),
            Step::CheckServed => Box::pin(control_plane::check_served(session)),
            Step::Park => Box::pin(control_plane::park(session, None)),
            Step::ParkAllButEtcd => Box::pin(control_plane::park(session, Some(ETCD))),
            Step::RestartKubelet => Box::pin(async { session.host().services()?.restart(KUBELET).await }),
            Step::Relabel => Box::pin(cluster::relabel(session)),
            Step::SpreadDns { joining } => Box::pin(cluster::spread_dns(session, *joining)),
            Step::BindKubeletClient => Box::pin(cluster::bind_kubelet_client(session)),
            Step::Addon { name, only_missing } => Box::pin(addons::apply(self, name, *only_missing)),
            Step::Unpark => Box::pin(control_plane::unpark(session)),
            Step::RemoveManifests => Box::pin(async { control_plane::remove_manifests(session) }),
            Step::SaveRollback(changes) => Box::pin(async { rollback::save(session.host(), changes, self.target()?) }),
            Step::RollBack => Box::pin(rollback::roll_back(session)),
            Step::Commit => Box::pin(async { rollback::discard(session.host()) }),
            Step::PrepareData => Box::pin(async { data::prepare(session) }),
            Step::SetDataAside => Box::pin(async { data::set_aside(session) }),
            Step::ReplayData => Box::pin(data::replay(self)),
            Step::UnpackSnapshot { highest_revision } => Box::pin(data::unpack(self, *highest_revision)),
            Step::PlaceData => Box::pin(async { data::place(session) }),
            Step::SeizeLock => Box::pin(membership::seize_lock(session)),
            Step::ConfirmSafe(who) => Box::pin(membership::confirm_safe(session, who)),
            Step::HandOver(who) => Box::pin(membership::hand_over(session, who)),
            Step::RemoveMember { who, regardless } => Box::pin(membership::remove(session, who, *regardless)),
            Step::AddLearner => Box::pin(membership::add_learner(session)),
            Step::Promote => Box::pin(membership::promote(session)),
            Step::AbandonJoin => Box::pin(membership::abandon_join(session)),
            Step::Unlock => Box::pin(async {
                session.agent.unlock_cluster().await;
                Ok(())
            }),
            Step::Compact => Box::pin(membership::compact(session)),
            Step::Defragment(who) => Box::pin(membership::defragment(session, who)),
            Step::Disarm => Box::pin(membership::disarm(session)),
            Step::DeleteNode(name) => Box::pin(cluster::delete_node(session, name)),
            Step::ForgetLostHosts => Box::pin(cluster::forget_lost_hosts(session)),
            Step::MarkNode => Box::pin(cluster::mark_node(self)),
            Step::Publish => Box::pin(cluster::publish(self)),
            Step::CoreAddons => Box::pin(cluster::core_addons(self)),
            Step::RecordHost => Box::pin(cluster::record_host(session)),
            Step::Progress { reached, finished } => Box::pin(cluster::progress(session, *reached, *finished)),
            Step::Drain => Box::pin(cluster::drain(session)),
            Step::Uncordon => Box::pin(cluster::uncordon(session)),
            Step::Backup(reason) => Box::pin(backup::take(self, *reason)),
            Step::LocalSnapshot => Box::pin(backup::save_locally(self)),
            Step::NoteBackedUp => Box::pin(cluster::note_backed_up(session)),
            Step::Retain => Box::pin(backup::retain(self)),
        };
        work.await
    }
}
