//! Ending the fence of a host whose successor has been stopped.

use anyhow::Result;
use futures::future::join_all;

use crate::{
    base::refuse,
    driver::{Recovery, Step},
    fleet::{Fence, Session, probes::etcd_port, rivals},
    host::network::Port,
};

/// Refuses while a second cluster answers. Silence does not prove that it is stopped, so that gives a question.
pub async fn check_successor_is_gone(session: &Session, fence: &Fence) -> Result<Option<String>> {
    if let Some((problem, _)) = rivals::look(session).await?.and_then(|outlook| outlook.verdict.explain()) {
        refuse!("{problem}, so this host stays fenced; {}", Fence::REMEDY);
    }
    let ports = join_all(fence.hosts.iter().map(|host| etcd_port(host))).await;
    let unsure = fence.hosts.iter().zip(ports).filter(|(_, port)| *port != Port::Closed);
    let unsure = Vec::from_iter(unsure.map(|(host, _)| host.as_str())).join(", ");
    Ok((!unsure.is_empty()).then(|| {
        format!(
            "This host is fenced, because a later restore or recovery of its cluster ran on {}. That cluster does not \
             answer now, but it may still run at {unsure}. If it does, starting this host makes two clusters.",
            fence.successor
        )
    }))
}

pub fn lift() -> Step {
    Step::new("lift-fence", "end the fence of this host", Recovery::Keep, async |work| {
        Fence::lift(work.session.host()).await
    })
}
