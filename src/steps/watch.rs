//! Waiting for static pods, and saying why one does not start.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::future::try_join_all;

use crate::{
    base::{Hopeless, secrets::Secrets, wait_for},
    config::{paths, yaml},
    driver::{Recovery, Step},
    fleet::Session,
    host::{Container, Runtime, services::KUBELET},
    kubeadm::static_pod::{API_SERVER, SCHEDULER, StaticPod},
    node::running::{is_core, pod_name},
};

pub const START: Duration = Duration::from_secs(240);
/// A component may well die once while the one below it starts.
const CRASHES: usize = 3;
const LOG_LINES: usize = 8;

pub fn await_pods(names: impl IntoIterator<Item = impl ToString>) -> Step {
    let names = Vec::from_iter(names.into_iter().map(|name| name.to_string()));
    Step::new("await-pods", "wait for the control plane", Recovery::Keep, async move |work| {
        wait_for_pods(&work.session, &names).await
    })
}

/// In a new cluster its first requests are denied, and it backs off for seconds after the API server is ready.
pub fn await_scheduler() -> Step {
    Step::new("await-scheduler", "wait for the scheduler", Recovery::Keep, async |work| {
        wait_for_pods(&work.session, &[SCHEDULER.into()]).await
    })
}

pub async fn wait_for_pods(session: &Session, names: &[String]) -> Result<()> {
    let runtime = session.runtime().await?;
    let names = names.iter().filter(|name| *name != KUBELET);
    try_join_all(names.map(|name| await_pod(session, &runtime, name))).await.map(drop)
}

async fn await_pod(session: &Session, runtime: &Runtime, name: &str) -> Result<()> {
    let Some(pod) = StaticPod::on_host(session.host(), name)? else { return Ok(()) };
    let api = session.api().await?;
    let mut watch = Watch::new(runtime, pod.name());
    let ready = async || {
        let image = watch.running().await?.image;
        ensure!(image.is_empty() || pod.images().any(|wanted| wanted == image), "it runs {image}");
        match (name, pod.probe()) {
            (API_SERVER, _) => {
                api.ready().await?;
                let (version, _) = api.versions().await?;
                ensure!(pod.version().is_none_or(|wanted| wanted == version), "it serves {version}");
                Ok(())
            }
            (_, Some((origin, path))) => crate::cluster::probe(&origin, &path).await.map(drop),
            (_, None) => Ok(()),
        }
    };
    let result = wait_for(name, START, ready).await;
    explain(session, Some(pod.name()), result).await
}

/// Follows a static pod through its start.
pub struct Watch<'a> {
    runtime: &'a Runtime,
    pod: &'a str,
    crashed: BTreeSet<String>,
}

impl<'a> Watch<'a> {
    pub fn new(runtime: &'a Runtime, pod: &'a str) -> Self {
        Self { runtime, pod, crashed: BTreeSet::new() }
    }

    pub async fn running(&mut self) -> Result<Container> {
        let container = self.runtime.container(self.pod).await?.context("the kubelet has not started it yet")?;
        if container.exited {
            self.crashed.insert(container.id);
            ensure!(self.crashed.len() < CRASHES, Hopeless("it keeps exiting".into()));
            bail!("it has exited");
        }
        ensure!(container.running, "it is starting");
        Ok(container)
    }
}

pub async fn explain(session: &Session, pod: Option<&str>, result: Result<()>) -> Result<()> {
    let Err(error) = result else { return Ok(()) };
    Err(with_log(session, pod, error).await)
}

/// Adds a pod's last log lines to a failure, or the kubelet's if there are none.
pub async fn with_log(session: &Session, pod: Option<&str>, error: anyhow::Error) -> anyhow::Error {
    let host = session.host();
    let own_log = async { session.runtime().await.ok()?.log(pod?, 1000).await.ok().filter(|log| !log.is_empty()) };
    let (whose, log) = match pod.zip(own_log.await) {
        Some(found) => found,
        None => ("the kubelet", async { host.services()?.log(KUBELET, LOG_LINES).await }.await.unwrap_or_default()),
    };
    // A log may repeat a pod's environment or arguments.
    let mut redactor = Secrets::default();
    for (path, file) in host.read_tree(paths::MANIFESTS).unwrap_or_default() {
        let is_own = pod_name(&path).is_some_and(|name| is_core(&name));
        redactor.take_from(&mut yaml::parse(&file.content).unwrap_or_default(), is_own);
    }
    let lines = Vec::from_iter(last_lines(&redactor.scrub(&log)).iter().map(|line| format!("  {line:.400}")));
    anyhow!("{error:#}\nThe last log lines of {whose}:\n{}", lines.join("\n"))
}

/// A Go program's stack trace follows the line that says why it has ended.
fn last_lines(log: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(log.lines());
    if let Some(cause) = lines.iter().rposition(|line| line.starts_with("panic: ") || line.starts_with("fatal error: "))
    {
        lines.truncate(cause + 1);
    }
    lines.split_off(lines.len().saturating_sub(LOG_LINES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_ends_with_the_cause_of_a_panic_and_not_with_its_stack() {
        let stack = "\tmain.go:1\n".repeat(30);
        assert_eq!(last_lines(&format!("started\npanic: bad entry\n{stack}")), ["started", "panic: bad entry"]);
        assert_eq!(last_lines(&stack).len(), LOG_LINES);
    }
}
