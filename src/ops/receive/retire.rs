//! The cluster's part in removing a Node that is not in the config.

use std::time::Duration;

use anyhow::Result;

use crate::{
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    fleet::Session,
    node::{Agent, Command},
};

const DRAIN: Duration = Duration::from_secs(900);

/// Only a kubelet that runs can end its pods.
pub async fn drain(agent: &Agent, name: &str) -> Result<Report> {
    let node = name.to_owned();
    let step = Step::new("drain", format!("evict the pods of {name}"), Recovery::Keep, async move |work| {
        let api = work.session.any_api().await?;
        if api.node(&node).await?.is_some_and(|node| node.ready) {
            api.cordon(&node, true).await?;
            api.drain(&node, None, DRAIN).await?;
        }
        Ok(())
    });
    run(agent, step, format!("{name} is drained.")).await
}

pub async fn delete_node(agent: &Agent, name: &str) -> Result<Report> {
    let node = name.to_owned();
    let step = Step::new("delete-node", format!("delete the Node {name}"), Recovery::Keep, async move |work| {
        work.session.any_api().await?.delete_node(&node).await
    });
    run(agent, step, format!("The Node {name} is deleted.")).await
}

async fn run(agent: &Agent, step: Step, done: String) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| {
        let session = Session::on_control_plane(agent, "apply")?;
        session.lock_if_held("prune").await?.held()?;
        Ok(Proposal::unjournalled(Plan::new("prune").then([step.clone()]), Work::new(session)?).saying(&done, ""))
    })
    .await
}
