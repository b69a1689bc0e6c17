//! Bringing back a member that has its data: shared by `up` and `join`. It never touches the data.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;

use super::{
    Report,
    changes::pod_name,
    local::PARKED,
    renew,
    session::Session,
    steps::{Step, Work},
};
use crate::{
    config::paths,
    engine::{Plan, events},
    host::services::KUBELET,
    kubeadm::static_pod::CORE,
    pki,
};

pub async fn run(session: &Session<'_>, operation: &'static str) -> Result<Report> {
    let (agent, host) = (session.agent, session.host());
    session.local()?.require_volume()?;
    // First, since a member whose certificates ran out while it was off cannot talk to its peers.
    let renewed = match renew::run(agent, pki::Scope::Unfit).await {
        Err(error) if matches!(error.downcast_ref(), Some(pki::Problem::NeedsSigning { .. })) => {
            events::warn(format!("{error:#}"));
            Report::idle(operation, "")
        }
        other => other?,
    };
    agent.unlock_cluster().await;

    let local = session.local()?;
    let running = !local.parked && host.services()?.is_running(KUBELET).await? && session.is_api_ready().await;
    let mut plan = Plan::new(operation);
    if !running {
        let parked = host
            .list(PARKED)?
            .into_iter()
            .filter_map(|path| pod_name(&Path::new(paths::MANIFESTS).join(path.file_name()?)));
        let pods = BTreeSet::from_iter(parked.chain(CORE.map(String::from)));
        plan = plan.then([Step::Unpark]).then([Step::AwaitQuorum]).then([Step::AwaitPods(pods.into_iter().collect())]);
    }
    let mut report = Work::new(session, &host.stage()?, None).run_unjournalled(&plan).await?;
    report.changed |= renewed.changed;
    report.steps.splice(..0, renewed.steps);
    let Session { settings, .. } = session;
    let healthy = format!("{} is a healthy member of {}.", settings.node.name, settings.cluster_name);
    Ok(report.saying(&healthy, &healthy))
}
