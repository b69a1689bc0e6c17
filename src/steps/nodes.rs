//! Steps that write Node objects.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{
    cluster::unless_blocked,
    watch::{START, explain},
};
use crate::{
    base::{clock, events, retry, wait_for},
    cluster::{Api, is_blocked, marks::Marks},
    config::{Identity, Role},
    driver::{Recovery, Step, Work},
    fleet::Session,
    host::services::KUBELET,
    node::Applied,
};

/// A kubelet that has not reported by then may be held back by a webhook.
const USUAL_START: Duration = Duration::from_secs(15);
const UNMARKED: &str = "this host's Node may lack its role; run `agent up`";

pub fn drain() -> Step {
    Step::new(
        "drain",
        "evict this host's pods",
        Recovery::Undo(uncordon().into()),
        async move |Work { session, .. }| {
            let (api, name) = (session.any_api().await?, &session.settings.node.name);
            api.cordon(name, true).await?;
            api.drain(name, session.runtime().await?.own_pod().await?.as_deref(), Duration::from_secs(900)).await
        },
    )
}

pub fn uncordon() -> Step {
    Step::new("uncordon", "uncordon this host's Node", Recovery::Keep, async move |Work { session, .. }| {
        retry("the API server to uncordon", async || {
            session.any_api().await?.cordon(&session.settings.node.name, false).await
        })
        .await
    })
}

pub fn delete_node(name: String) -> Step {
    Step::new(
        "delete-node",
        format!("delete the Node {name}"),
        Recovery::Keep,
        async move |Work { session, .. }| {
            let left = format!("the Node {name} is still there; run `kubectl delete node {name}`");
            retry(&format!("an API server to delete {name}"), async || {
                let cluster = session.quorate_cluster().await?;
                match async { session.api_of(cluster.serving()).await?.delete_node(&name).await }.await {
                    Err(_) if cluster.has_alarm() => events::warn(format!("{left}, once etcd's alarm is cleared")),
                    other => unless_blocked(other, &left)?,
                }
                Ok(())
            })
            .await
        },
    )
}

/// Waits for a report from the kubelet since this run began.
async fn await_and_mark(work: &Work) -> Result<()> {
    let (api, settings, began) = (work.session.api().await?, &work.session.settings, clock::now());
    let marked = wait_for("the kubelet to register", START, async || {
        // A Node from a backup, or from before a restart, says nothing of this kubelet.
        let heard = api.last_heard(&settings.node.name).await?;
        let has_reported = heard.is_some_and(|heard| heard.as_second() >= work.began.as_second());
        if !has_reported && clock::now() > began + USUAL_START {
            let blocked = api.try_writing_node(&settings.node.name).await.err().filter(is_blocked);
            if let Some(error) = blocked {
                return unless_blocked(Err(error), UNMARKED);
            }
        }
        heard.context("there is no Node yet")?;
        ensure!(has_reported, "the kubelet has not reported yet");
        let marking = async {
            api.mark_node(settings, &Marks::usual()).await?;
            if settings.node.role == Role::ControlPlane { work.session.put_own_marks_back(&api).await } else { Ok(()) }
        };
        unless_blocked(marking.await, UNMARKED)
    });
    explain(&work.session, None, marked.await).await
}

pub fn mark_node() -> Step {
    Step::new("mark-node", "wait for the Node, and mark it", Recovery::Keep, await_and_mark)
}

/// Whether this host's Node is there, with its role.
pub async fn is_node_whole(session: &Session) -> Result<bool> {
    Ok(session.api().await?.node(&session.settings.node.name).await?.is_some_and(|node| node.control_plane))
}

pub fn repair_node() -> Step {
    Step::new("repair-node", "bring back this host's Node and its role, if missing", Recovery::Keep, async |work| {
        let (session, api) = (&work.session, work.session.api().await?);
        match retry("the API server to show the Node", async || api.node(&session.settings.node.name).await).await? {
            Some(node) if node.control_plane => return Ok(()),
            Some(_) => {}
            // A kubelet registers only when it starts.
            None => session.host().services()?.restart(KUBELET).await?,
        }
        await_and_mark(work).await
    })
}

/// From a control-plane host: a kubelet may set only some labels itself, and no taint once it has registered.
pub async fn mark_workers(session: &Session, api: &Api, only: Option<&str>) -> Result<()> {
    let (config, own) = (Applied::read(&session.agent)?.for_other_hosts()?, session.agent.identity()?);
    let nodes = match only {
        Some(name) => Vec::from_iter(api.node(name).await?),
        None => api.nodes().await?,
    };
    for node in nodes.into_iter().filter(|node| !node.control_plane) {
        let (hostname, role) = (node.name.clone(), Some(Role::Worker));
        let identity = Identity { hostname, node: None, registered: None, role, ..own.clone() };
        // It fails for a control-plane host that has not marked itself yet.
        let Ok(settings) = config.settings(&identity, session.settings.kubernetes_version) else { continue };
        if settings.node.name == node.name && Marks::of(&settings) != Marks::default() {
            api.mark_node(&settings, &Marks::default()).await?;
        }
    }
    Ok(())
}
