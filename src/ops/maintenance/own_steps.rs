//! The steps that begin and end a maintenance.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::OPERATION;
use crate::{
    base::{clock, retry, wait_for},
    cluster::nodes::Turn,
    config::paths,
    driver::{Recovery, Step, Work},
    etcd::records::MaintenanceRecord,
    fleet::{Diagnosis, Disruption, Session},
    health,
    node::maintenance::{End, Maintenance},
    steps,
};

const NODE_START: Duration = Duration::from_secs(300);

pub fn mark_host() -> Step {
    let undo = Recovery::Undo(unmark_host().into());
    Step::new("mark-host", "note the maintenance on this host", undo, async |Work { session, .. }| {
        let node = session.any_api().await?.node(&session.settings.node.name).await?;
        Maintenance::new(End::ByCommand, node.is_some_and(|it| it.ready)).save(session.host())
    })
}

pub fn unmark_host() -> Step {
    Step::new("unmark-host", "note that the maintenance is over", Recovery::Keep, async |work| {
        Maintenance::remove(work.session.host())
    })
}

async fn set_turn(session: &Session, turn: Option<Turn>) -> Result<()> {
    retry("the API server to label the Node", async || {
        session.any_api().await?.set_turn(&session.settings.node.name, turn).await
    })
    .await
}

pub fn mark_node() -> Step {
    Step::new("mark-node", "label this host's Node", Recovery::Undo(unmark_node().into()), async |work| {
        set_turn(&work.session, Some(Turn::Begun)).await
    })
}

pub fn unmark_node() -> Step {
    Step::new("unmark-node", "remove the Node's label", Recovery::Keep, async |work| {
        set_turn(&work.session, None).await
    })
}

pub fn take_permit() -> Step {
    let undo = Recovery::Undo(return_permit().into());
    Step::new("take-permit", "take the permit to be down", undo, async |Work { session, .. }| {
        let own = &session.settings.node;
        let record = MaintenanceRecord { member: own.etcd_name.clone(), node: own.name.clone(), since: clock::now() };
        session.store().await?.put(&own.etcd_name, &record).await
    })
}

pub fn return_permit() -> Step {
    Step::new("return-permit", "return the permit to be down", Recovery::Keep, async |Work { session, .. }| {
        retry("etcd to delete the permit", async || {
            session.store().await?.delete::<MaintenanceRecord>(&session.settings.node.etcd_name).await
        })
        .await
    })
}

pub fn lock() -> Step {
    Step::new("lock", "take the cluster lock", Recovery::Check, async |work| {
        Ok(work.session.lock_if_held(OPERATION).await?.held().map(drop)?)
    })
}

/// A stop that fails half-way has moved manifests, and the maintenance would end with them away.
pub fn stop(disruption: Disruption) -> Step {
    let undo = Step::new("start", "start the control plane again", Recovery::Keep, async |work| {
        [paths::PARKED_OTHERS, paths::PARKED]
            .into_iter()
            .try_for_each(|dir| steps::unpark_from(work.session.host(), dir))
    });
    Step::new("stop", "stop the control plane", Recovery::Undo(undo.into()), async move |work| {
        steps::park(disruption).perform(work).await
    })
}

/// A Node stays Ready for a while after its host has gone, so only a report from after the start counts.
pub fn await_node(was_ready: bool) -> Step {
    Step::new("await-node", "wait until this host is healthy", Recovery::Harmless, async move |work| {
        let (session, name) = (&work.session, &work.session.settings.node.name);
        wait_for("this host to be healthy", NODE_START, async || {
            let api = session.any_api().await?;
            let heard = api.last_heard(name).await?.context("its Node is not registered")?;
            ensure!(heard.as_second() >= work.began.as_second(), "the kubelet has not reported yet");
            ensure!(!was_ready || api.node(name).await?.is_some_and(|it| it.ready), "its Node is not Ready");
            let faults = health::report(&Diagnosis::find(&session.agent)?).await.faults;
            let is_down = |kind: &str| ["component", "service", "network", "data", "stopped"].contains(&kind);
            faults.into_iter().find(|it| is_down(&it.kind)).map_or(Ok(()), |it| Err(anyhow::Error::msg(it.problem)))
        })
        .await
    })
}
