//! `etcd defrag`: defragment each member in turn, and clear a NOSPACE alarm.

use anyhow::{Result, ensure};

use crate::{
    base::{events, refuse_unless},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    etcd::{Cluster, request::Request},
    fleet::{self, Session, refusals},
    node::{Agent, Command, running},
    steps,
};

pub async fn run(agent: &Agent) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| {
        let session = Session::on_control_plane(agent, "etcd defrag")?;
        let cluster = session.held_cluster().await?;
        session.commit_to(&cluster);
        session.lock(&cluster, "defrag").await?;
        let cluster = session.held_cluster().await?;
        if cluster.has_corruption() {
            refusals::alarm(&cluster).map_or(Ok(()), Err)?;
        }
        fleet::outage(&cluster, true, false).into_iter().for_each(events::warn);
        refuse_unless!(cluster.unhealthy_members().is_empty(), refusals::not_serving(&cluster.unhealthy_members()));
        steps::require_room_to_defragment(&session, &cluster)?;
        let full = cluster.is_out_of_space();
        let compacts = full || cluster.is_near(running::etcd_quota(&agent.host)?);
        let plan =
            steps::defragment_each(Plan::new("defrag").then(compacts.then(compact)), cluster.members.iter().collect());
        let change = Proposal::unjournalled(plan.then(full.then(disarm)), Work::new(session)?);
        Ok(change.concluding(async move |work, result| {
            let (report, after) = (result?, work.session.cluster().await?);
            let size = |cluster: &Cluster| cluster.largest_database() >> 20;
            Ok(report.saying(format!("etcd went from {} to {} MiB.", size(&cluster), size(&after)), ""))
        }))
    })
    .await
}

fn compact() -> Step {
    Step::new("compact", "compact etcd's history", Recovery::Keep, async move |Work { session, .. }| {
        let cluster = session.held_cluster().await?;
        session.etcd()?.store(&cluster).compact(cluster.revision()).await
    })
}

fn disarm() -> Step {
    Step::new("disarm", "clear the NOSPACE alarm", Recovery::Keep, async move |Work { session, .. }| {
        let cluster = session.held_cluster().await?;
        let (size, quota) = (cluster.largest_database(), running::etcd_quota(session.host())?);
        ensure!(
            size < quota,
            "etcd still needs {} MiB of its quota of {} MiB; delete objects, or raise quota-backend-bytes in its manifest and the config",
            size >> 20,
            quota >> 20
        );
        for alarm in cluster.alarms().into_iter().filter(|alarm| !alarm.is_corruption) {
            session.etcd()?.store(&cluster).call(Request::Disarm(alarm)).await?;
        }
        Ok(())
    })
}
