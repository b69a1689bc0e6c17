//! Bringing back a member that has its data, for `up` and `join`. It never touches the data.

use std::{cell::Cell, collections::BTreeSet, path::Path};

use anyhow::{Result, ensure};

use crate::{
    base::{Hopeless, events, refuse, wait_for},
    config::paths,
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    fleet::{Session, refusals},
    host::services::KUBELET,
    kubeadm::static_pod::{CORE, ETCD},
    node::{Admission, Agent, Command, Lifecycle, journal::Outcome, running::pod_name},
    steps,
};

pub async fn run(agent: &Agent, operation: &'static str) -> Result<Report> {
    drive(agent, Command::Start, async |admission| {
        let (host, session) = (&agent.host, Session::on_control_plane(agent, operation)?);
        let local = session.local()?;
        local.require_data_in_sight()?;
        if let Lifecycle::Unreadable(journal) = &local.lifecycle {
            events::warn(Lifecycle::refusal(journal).to_string());
        }
        let is_started = !local.parked && host.services()?.is_running(KUBELET).await?;
        let mut plan = Plan::new(operation)
            .then((admission == Admission::Supersede).then(|| steps::close_journal(Outcome::Undone)));
        if !(is_started && session.is_api_ready().await) {
            let parked = host.list(paths::PARKED)?.into_iter();
            let parked = parked.filter_map(|path| pod_name(&Path::new(paths::MANIFESTS).join(path.file_name()?)));
            let pods = BTreeSet::from_iter(parked.chain(CORE.map(String::from)));
            plan = plan.then((!is_started).then(unpark)).then([await_quorum()]).then([steps::await_pods(pods)]);
        }
        let healthy =
            format!("{} is a healthy member of {}.", session.settings.node.name, session.settings.cluster_name);
        Ok(Proposal::unjournalled(plan, Work::new(session)?).saying(&healthy, &healthy))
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

/// For a member that starts among peers which may come much later.
fn await_quorum() -> Step {
    Step::new("await-quorum", "wait for enough peers", Recovery::Harmless, async |Work { session, .. }| {
        let others_serve = Cell::new(false);
        let serving = async || {
            others_serve.set(false);
            let cluster = session.quorate_cluster().await?;
            let own = session
                .own_member(&cluster)
                .ok_or_else(|| Hopeless("this host is no longer a member; use `agent join`".into()))?;
            others_serve.set(true);
            ensure!(own.is_serving(), "this host's member is not serving yet");
            Ok(())
        };
        if let Err(error) = wait_for("a quorum", session.settings.recovery.patience, serving).await {
            let remedy = match others_serve.get() {
                true => {
                    "The other members have quorum. If etcd's log shows damaged data, replace this member: `agent leave`, then `agent join`"
                }
                false => {
                    "It stays started. Run `agent up` on the other hosts, or if they are gone for good, `agent etcd recover` here"
                }
            };
            let error = steps::with_log(session, Some(ETCD), error).await;
            refuse!(refusals::cannot_tell(format!("{error:#}\n{remedy}")));
        }
        // What has exited for lack of a quorum would wait out the kubelet's back-off, of up to five minutes.
        let runtime = session.runtime().await?;
        for pod in CORE {
            if runtime.container(pod).await?.is_some_and(|container| container.exited) {
                runtime.remove(pod).await?;
            }
        }
        Ok(())
    })
}
