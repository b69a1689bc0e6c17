//! `log`: who ran what on which host, when, and how it ended.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use serde::Serialize;

use crate::{
    base::{clock, events, secrets, within},
    etcd::Cluster,
    fleet::{Diagnosis, Session, peers},
    node::{
        Agent,
        history::{self, Entry, Log, OpenEntry, Outcome},
        identity,
    },
};

/// Of each host, in etcd.
const SHARED_ENTRIES: usize = 100;
const SHARING: Duration = Duration::from_secs(2);
const LONGEST_MESSAGE: usize = 300;

#[derive(Serialize)]
pub struct Listing {
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// Whose entries may be missing, and why.
    pub unchecked: Vec<String>,
}

/// From this host's disk, from each host that answers, and from etcd for those that are gone.
pub async fn list(agent: &Agent, count: usize) -> Result<Listing> {
    let session = Diagnosis::find(agent)?.session;
    let (mut entries, mut unchecked) = (history::read(&agent.host, count)?, Vec::new());
    if !session.has_credentials() {
        unchecked.push("the other hosts: this one has no control plane".into());
        return Ok(Listing { entries, unchecked });
    }
    let survey = session.survey().await?;
    let cluster = session.own_cluster(&survey)?;
    match cluster.filter(|cluster| cluster.has_quorum()) {
        Some(cluster) => {
            entries.extend(session.etcd()?.store(cluster).all::<Log>().await?.into_iter().flat_map(|it| it.entries))
        }
        None => unchecked.push("hosts that are gone: etcd has no quorum".into()),
    }
    let is_member =
        |host| cluster.is_none_or(|it: &Cluster| it.members.iter().any(|member| member.hosts().contains(host)));
    let hosts = session.other_hosts();
    for (host, answer) in
        hosts.iter().zip(join_all(hosts.iter().map(|it| session.ask_peer::<Log>(it, peers::LOG))).await)
    {
        match answer {
            Ok(log) => entries.extend(log.entries),
            Err(error) if is_member(host) => unchecked.push(format!("the latest entries of {host}: {error:#}")),
            Err(_) => {}
        }
    }
    Ok(Listing { entries: history::merge(entries, count), unchecked })
}

/// One run of a command. No failure to record it may stop it: the disk may be full, or the host read-only.
pub struct Recording {
    entry: Entry,
    file: Option<OpenEntry>,
}

impl Recording {
    pub fn start(agent: &Agent, command: String) -> Self {
        let registered = identity::registered_name(&agent.host).ok().flatten();
        let entry = Entry {
            time: clock::now(),
            node: registered.or(agent.options.node.clone()).or(agent.host.hostname().ok()).unwrap_or_default(),
            user: user(),
            command: secrets::scrub(&command),
            outcome: Outcome::Running,
            seconds: None,
            message: String::new(),
        };
        Self { file: OpenEntry::create(&agent.host, &entry).ok(), entry }
    }

    pub async fn end(mut self, agent: &Agent, outcome: Outcome, message: &str) {
        let seconds = clock::now().duration_since(self.entry.time).as_secs_f64();
        let message =
            secrets::scrub(message.lines().next().unwrap_or_default()).chars().take(LONGEST_MESSAGE).collect();
        self.entry = Entry { outcome, seconds: Some((seconds * 10.0).round() / 10.0), message, ..self.entry };
        if let Some(Err(error)) = self.file.map(|file| file.write(&self.entry)) {
            events::warn(format!("cannot add this run to {}: {error:#}", history::DIR));
        }
        let _ = within(SHARING, share(agent, self.entry)).await;
    }
}

/// With the earlier entries, of which some may be from while etcd was down.
async fn share(agent: &Agent, entry: Entry) -> Result<()> {
    let session = Session::on_control_plane(agent, "log")?;
    let (store, node) = (session.store().await?, entry.node.clone());
    let shared = store.get::<Log>(&node).await?.unwrap_or_default().entries;
    let entries = shared.into_iter().chain(history::read(&agent.host, SHARED_ENTRIES)?).chain([entry]);
    let ended = entries.filter(|entry| entry.outcome != Outcome::Running);
    store.put(&node, &Log { entries: history::merge(ended, SHARED_ENTRIES) }).await
}

/// As far as the process can tell. Root can set any of these, so it is no proof.
fn user() -> String {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let own = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten().map(|user| user.name);
    let name = variable("SUDO_USER").or(own).unwrap_or_else(|| nix::unistd::getuid().to_string());
    let origin = match variable("SSH_CONNECTION") {
        Some(connection) => format!(" from {}", connection.split(' ').next().unwrap_or_default()),
        None if variable("KUBERNETES_SERVICE_HOST").is_some() => " in a pod".into(),
        None if variable("INVOCATION_ID").is_some() => " in a service".into(),
        None => String::new(),
    };
    crate::base::operator::remote().map_or(name.clone(), |operator| format!("{operator} as {name}")) + &origin
}
