//! What a control-plane host does as it shuts down for any reason. It cannot refuse, and it moves no file.

use std::time::Duration;

use anyhow::Result;

use crate::{
    base::{events, wait_for, within},
    driver::{Plan, Recovery, Report, Step, Work, run_unjournalled},
    fleet::{Session, may_restart, refusals},
    node::{Agent, running},
    steps,
};

const OPERATION: &str = "hand-over";
/// For another host that is restarting its member just now.
const QUEUE: Duration = Duration::from_secs(30);

/// Its unit also stops when the agent removes it, and that must stop nothing.
pub async fn hand_over(agent: &Agent) -> Result<Report> {
    if !agent.host.services()?.is_shutting_down().await? || !running::is_started(&agent.host)? {
        return Ok(Report::idle(OPERATION, "There is nothing to hand over."));
    }
    let session = Session::on_control_plane(agent, OPERATION)?;
    let Ok(cluster) = session.quorate_cluster().await else {
        return Ok(Report::idle(OPERATION, "etcd has no quorum, so there is nothing to hand over."));
    };
    if let Err(error) = within(QUEUE, await_turn(&session)).await {
        events::warn(format!("this host goes down all the same: {error:#}"));
    }
    let plan =
        Plan::new(OPERATION).then(session.own_member(&cluster).map(|own| steps::hand_over(own.into()))).then([stop()]);
    let report = run_unjournalled(&plan, &Work::new(session)?).await?;
    Ok(report.saying("The control plane has stopped in order.", ""))
}

async fn await_turn(session: &Session) -> Result<()> {
    session.lock_if_held("stop").await?;
    wait_for("the other members", QUEUE, async || {
        let cluster = session.quorate_cluster().await?;
        let is_safe = session.own_member(&cluster).is_none_or(|own| may_restart(&cluster, own.id));
        anyhow::ensure!(is_safe, refusals::not_serving(&cluster.unhealthy_members()));
        Ok(())
    })
    .await
}

fn stop() -> Step {
    Step::new("stop", "stop the control plane", Recovery::Harmless, async |work| {
        steps::stop_for_shutdown(&work.session).await
    })
}
