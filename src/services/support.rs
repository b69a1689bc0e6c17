//! What several services need.

use std::time::Duration;

use anyhow::Result;

use crate::{
    base::{events, first_line},
    config::paths,
    host::process::{self, Run},
    node::Agent,
};

/// In a process of its own, so that nothing in it can delay a service.
pub async fn run_agent(agent: &Agent, words: &[&str]) -> Result<()> {
    let mut command = process::command("/proc/self/exe")?;
    command.envs(std::env::vars_os()).args(words).arg("--host-root").arg(agent.host.root());
    command.args(agent.options.config.iter().flat_map(|path| ["--config".as_ref(), path.as_os_str()]));
    command.args(agent.options.node.iter().flat_map(|node| ["--node", node]));
    command.run(Duration::from_hours(3)).await.map(drop)
}

/// Ends when credentials that were made before it began may soon be refused.
pub async fn keys_change(agent: &Agent) {
    let read = || [paths::CA_CERT, paths::ETCD_CA_CERT].map(|path| agent.host.read(path).ok().flatten());
    let first = read();
    while read() == first {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Warns once of a failure that keeps coming.
#[derive(Default)]
pub struct Trouble(String);

impl Trouble {
    pub fn say(&mut self, effect: &str, error: &anyhow::Error) {
        let text = format!("{effect}: {}", first_line(error));
        if std::mem::replace(&mut self.0, text.clone()) != text {
            events::warn(text);
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn report<T>(&mut self, effect: &str, result: Result<T>) {
        match result {
            Ok(_) => self.clear(),
            Err(error) => self.say(effect, &error),
        }
    }
}
