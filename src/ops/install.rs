//! What bootstrap, join and restore have in common. They differ only in where the PKI and the etcd data come from.

use super::{
    addons,
    changes::{Changes, pod_name},
    kubelet,
    session::Session,
    steps::Step,
    target::Target,
};
use crate::{
    engine::Plan,
    host::{FileSet, services::KUBELET},
};

/// The facts about a host that is to get a control plane.
#[derive(Clone, Debug, Default)]
pub struct Install {
    pub changes: Changes,
    manifests: FileSet,
    pub components: bool,
    pub addons: Vec<String>,
}

impl Install {
    pub async fn observe(session: &Session<'_>, target: &Target) -> anyhow::Result<Self> {
        let Session { agent, settings, .. } = session;
        target.require_whole(agent)?;
        kubelet::check(session, target).await?;
        Ok(Self {
            changes: Changes::toward(&agent.host, target)?,
            manifests: target
                .files
                .iter()
                .filter(|(path, _)| pod_name(path).is_some())
                .map(|(path, file)| (path.clone(), file.clone()))
                .collect(),
            components: !target.components.is_empty(),
            addons: addons::wanted(agent, settings),
        })
    }

    /// `beside` needs nothing of the host, so it overlaps with the checks.
    pub fn prepare(&self, plan: Plan<Step>, in_use: bool, beside: Option<Step>) -> Plan<Step> {
        plan.then(self.components.then_some(Step::InstallComponents).into_iter().chain([Step::ApplySysctls]))
            .then([Step::Preflight { in_use }, Step::PullImages].into_iter().chain(beside))
    }

    /// For a plan that takes the manifests away first: even those that would not have changed must be written again.
    pub fn after_parking(mut self) -> Self {
        self.changes.restart.extend(self.manifests.keys().filter_map(|path| pod_name(path)));
        self.changes.files.extend(self.manifests.iter().map(|(path, file)| (path.clone(), Some(file.clone()))));
        self
    }

    /// Also after a kill that left nothing to write, the kubelet restarts: it registers its Node only when it starts.
    pub fn start(&self) -> Step {
        let mut changes = self.changes.clone();
        changes.restart.insert(KUBELET.into());
        Step::Swap(changes)
    }

    /// While the control plane starts.
    pub fn meanwhile(&self) -> [Step; 3] {
        [
            Step::AwaitPods(self.manifests.keys().filter_map(|path| pod_name(path)).collect()),
            Step::RootKubeconfig,
            Step::Approver,
        ]
    }

    pub fn addons(&self, plan: Plan<Step>, only_missing: bool) -> Plan<Step> {
        addons::append(plan, &self.addons, only_missing)
    }
}
