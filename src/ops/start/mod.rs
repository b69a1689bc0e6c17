//! Bringing back a member that has its data, for `up` and `join`. It never touches the data.

mod fence;

use std::{cell::Cell, collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Result, ensure};
use futures::future::try_join_all;

use crate::{
    base::{Hopeless, clock, events, refuse, refuse_unless, wait_for},
    config::paths,
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    fleet::{Fence, Session, refusals},
    health,
    host::{Runtime, services::KUBELET},
    kubeadm::static_pod::{CORE, ETCD},
    node::{
        Admission, Agent, Command, Lifecycle, identity,
        journal::Outcome,
        running::{self, pod_name},
    },
    steps,
};

/// A younger container may still be starting.
const START: Duration = Duration::from_secs(60);
/// For a component to notice that etcd is back.
const RECOVERY: Duration = Duration::from_secs(15);

pub async fn run(agent: &Agent, operation: &'static str) -> Result<Report> {
    drive(agent, Command::Start, async |admission| {
        let (host, session) = (&agent.host, Session::on_control_plane(agent, operation)?);
        let local = session.local()?;
        local.require_data_in_sight()?;
        if let Lifecycle::Unreadable(journal) = &local.lifecycle {
            events::warn(Lifecycle::refusal(journal).to_string());
        }
        identity::require_address(&session.settings)?;
        for name in CORE {
            let path = paths::manifest(name);
            refuse_unless!(
                running::pod(host, name)?.is_some(),
                "{path} is missing or not a valid manifest; `agent upgrade` writes it again"
            );
        }
        let fence = Fence::in_force(host, &local)?;
        let question = match &fence {
            Some(fence) => Box::pin(fence::check_successor_is_gone(&session, fence)).await?,
            None => None,
        };
        // With no runtime, nothing below could start a pod.
        let has_exited = session.runtime().await?.container(ETCD).await?.is_some_and(|container| container.exited);
        let retries_etcd = has_exited && health::damage(&session).is_none();
        let is_started = !local.parked && host.services()?.is_running(KUBELET).await?;
        let is_healthy = is_started && health::failing_pods(&session).await.is_empty();
        let mut plan = Plan::new(operation)
            .then((admission == Admission::Supersede).then(|| steps::close_journal(Outcome::Undone)))
            .then(fence.map(|_| fence::lift()))
            .then(steps::changed_sysctl(&session).map(|_| steps::apply_sysctls()));
        if !is_healthy {
            let has_lost = is_started && !steps::lost_processes(&session).await?.is_empty();
            let parked = host.list(paths::PARKED)?.into_iter();
            let parked = parked.filter_map(|path| pod_name(&Path::new(paths::MANIFESTS).join(path.file_name()?)));
            let pods = BTreeSet::from_iter(parked.chain(steps::own_pods(host)));
            plan = plan
                .then((!is_started).then(unpark))
                .then(has_lost.then(steps::end_lost_containers))
                .then(retries_etcd.then(restart_etcd))
                .then([await_quorum()])
                .then([restart_failed()])
                .then([steps::await_pods(&pods)])
                .then([steps::confirm_stable(&pods, false)]);
        }
        let has_node = is_healthy && steps::is_node_whole(&session).await?;
        let is_service_due = steps::is_service_due(host, &session.settings).await?;
        plan = plan.then((!has_node).then(steps::repair_node).into_iter().chain(is_service_due.then(steps::service)));
        let healthy =
            format!("{} is a healthy member of {}.", session.settings.node.name, session.settings.cluster_name);
        Ok(Proposal::unjournalled(plan, Work::new(session)?).asking(question, None).saying(&healthy, &healthy))
    })
    .await
}

fn unpark() -> Step {
    Step::new("start", "start the control plane", Recovery::Keep, async |work| {
        let host = work.session.host();
        [paths::PARKED_OTHERS, paths::PARKED].into_iter().try_for_each(|dir| steps::unpark_from(host, dir))?;
        host.services()?.start(KUBELET).await
    })
}

fn restart_etcd() -> Step {
    Step::new("restart-etcd", "restart etcd, which has exited", Recovery::Keep, async |work| {
        retry_if_exited(&work.session.runtime().await?, ETCD).await
    })
}

/// For a member that starts among peers which may come much later.
fn await_quorum() -> Step {
    Step::new("await-quorum", "wait for enough peers", Recovery::Harmless, async |Work { session, .. }| {
        let (others_serve, runtime) = (Cell::new(false), session.runtime().await?);
        let mut etcd = steps::Watch::new(&runtime, ETCD);
        let serving = async || {
            others_serve.set(false);
            let cluster = session.quorate_cluster().await?;
            let own = session
                .own_member(&cluster)
                .ok_or_else(|| Hopeless("this host is no longer a member; use `agent join`".into()))?;
            others_serve.set(true);
            etcd.running().await?;
            ensure!(own.is_serving(), "this host's member is not serving yet");
            Ok(())
        };
        if let Err(error) = wait_for("a quorum", session.settings.recovery.patience, serving).await {
            let remedy = match others_serve.get() {
                true => {
                    "The other members have quorum. If etcd's log shows damaged data, replace this member: `agent leave`, then `agent join`"
                }
                false => {
                    "This host's etcd keeps running. Run `agent up` on the other hosts, or if they are permanently lost, `agent etcd recover` here"
                }
            };
            let error = steps::with_log(session, Some(ETCD), error).await;
            refuse!(refusals::cannot_tell(format!("{error:#}\n{remedy}")));
        }
        Ok(())
    })
}

/// What has exited would wait out the kubelet's back-off, of up to five minutes.
async fn retry_if_exited(runtime: &Runtime, pod: &str) -> Result<()> {
    if runtime.container(pod).await?.is_some_and(|container| container.exited) {
        runtime.remove(pod).await?;
    }
    Ok(())
}

/// etcd serves by now, and is left alone.
fn restart_failed() -> Step {
    let description = "restart the components that have exited or hang";
    Step::new("restart-failed", description, Recovery::Harmless, async |Work { session, .. }| {
        let (runtime, mut pods) = (session.runtime().await?, steps::own_pods(session.host()));
        pods.remove(ETCD);
        let restart = async |name: &String| {
            let Some(pod) = running::pod(session.host(), name)? else { return Ok(()) };
            retry_if_exited(&runtime, pod.name()).await?;
            let is_old = runtime.container(pod.name()).await?.is_some_and(|it| it.created + START < clock::now());
            let answers = async || {
                ensure!(!health::failing_pods(session).await.contains(name), "it fails its probe");
                Ok(())
            };
            if is_old && wait_for(name, RECOVERY, answers).await.is_err() {
                runtime.stop(pod.name(), Duration::from_secs(5)).await?;
                runtime.remove(pod.name()).await?;
            }
            anyhow::Ok(())
        };
        try_join_all(pods.iter().map(restart)).await.map(drop)
    })
}
