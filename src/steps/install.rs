//! What bootstrap, join and restore have in common. They differ only in where the PKI and the etcd data come from.

use super::{
    addons::{addon_names, then_addons},
    host::{apply_sysctls, install_components, preflight, pull_images, root_kubeconfig},
    service::{await_virtual_ip, service},
    stable::confirm_stable,
    swap::swap,
    watch::await_pods,
};
use crate::{
    driver::{Plan, Step},
    fleet::{Disruption, Session},
    host::{FileSet, services::KUBELET},
    node::{Milestone, changes::Changes, inspection, kubelet, running::pod_name, target::Target},
};

/// The facts about a host that is to get a control plane.
#[derive(Clone, Debug, Default)]
pub struct Install {
    pub changes: Changes,
    manifests: FileSet,
    pub components: bool,
    has_virtual_ip: bool,
    pub addons: Vec<String>,
}

impl Install {
    pub async fn observe(session: &Session, target: &Target) -> anyhow::Result<Self> {
        let Session { agent, settings, .. } = session;
        target.require_whole(agent)?;
        kubelet::check(&agent.host, settings, target).await?;
        target.require_images(&agent.host, settings).await?;
        Ok(Self {
            changes: Changes::toward(&agent.host, target)?,
            manifests: target
                .files
                .iter()
                .filter(|(path, _)| pod_name(path).is_some())
                .map(|(path, file)| (path.clone(), file.clone()))
                .collect(),
            components: !target.components.is_empty(),
            has_virtual_ip: settings.virtual_ip.is_some(),
            addons: addon_names(session),
        })
    }

    pub async fn observe_for_restore(session: &Session, target: &Target) -> anyhow::Result<Self> {
        tokio::join!(Self::observe(session, target), inspection::warn_if_unfit(session.host(), &session.settings)).0
    }

    pub fn await_virtual_ip(&self) -> Option<Step> {
        self.has_virtual_ip.then(await_virtual_ip)
    }

    /// `beside` needs nothing of the host, so it overlaps with the checks.
    pub fn prepare(&self, plan: Plan, in_use: bool, beside: Option<Step>) -> Plan {
        plan.then(self.components.then(install_components).into_iter().chain([apply_sysctls()]))
            .then([preflight(in_use), pull_images()].into_iter().chain(beside))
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
        swap(changes, Disruption::Repair).marking(Milestone::FilesInPlace)
    }

    fn pods(&self) -> impl Iterator<Item = String> {
        self.manifests.keys().filter_map(|path| pod_name(path))
    }

    /// While the control plane starts.
    pub fn meanwhile(&self) -> [Step; 3] {
        self.meanwhile_without(&[])
    }

    /// The pods in `later` need a wait of their own.
    pub fn meanwhile_without(&self, later: &[&str]) -> [Step; 3] {
        let pods = self.pods().filter(|name| !later.contains(&name.as_str()));
        [await_pods(pods).marking(Milestone::ControlPlaneRuns), root_kubeconfig(), service()]
    }

    pub fn confirm_stable(&self) -> Step {
        confirm_stable(self.pods(), false)
    }

    pub fn addons(&self, plan: Plan, only_missing: bool) -> Plan {
        then_addons(plan, &self.addons, only_missing)
    }
}
