//! What several services need.

use std::{
    cell::RefCell,
    convert::Infallible,
    rc::{Rc, Weak},
    time::Duration,
};

use anyhow::{Result, ensure};
use tokio::{process::Command, time::Instant};

use crate::{
    base::{events, first_line, simulated},
    config::paths,
    host::process::{self, Run},
    node::{Agent, parts::PROGRAM},
};

/// A round that has run for this long has got past what made the last one fail.
const RECOVERED: Duration = Duration::from_secs(3);
/// Longer than an election in etcd, or a move of the virtual IP.
const LASTING: Duration = Duration::from_secs(8);

const LONGEST_COMMAND: Duration = Duration::from_hours(3);

/// In a process of its own, so that nothing in it can delay a service.
pub async fn run_agent(agent: &Agent, words: &[&str]) -> Result<()> {
    agent_command(agent, words)?.run(LONGEST_COMMAND).await.map(drop)
}

pub fn agent_command(agent: &Agent, words: &[&str]) -> Result<Command> {
    let mut command = process::command("/proc/self/exe")?;
    command.envs(std::env::vars_os()).args(words).arg("--host-root").arg(agent.host.root());
    command.args(agent.options.config.iter().flat_map(|path| ["--config".as_ref(), path.as_os_str()]));
    command.args(agent.options.node.iter().flat_map(|node| ["--node", node]));
    Ok(command)
}

/// For a command that restarts this very service. `agent log` and the journal of that unit have its result.
pub async fn run_agent_outside(agent: &Agent, unit: &str, words: &[&str]) -> Result<()> {
    events::note(format!("running `agent {}`", words.join(" ")));
    simulated!(run_agent(words).await);
    let prefix = agent.host.services()?.outside_own_service(unit);
    let Some((program, options)) = prefix.split_first() else { return run_agent(agent, words).await };
    let status =
        agent.host.command(program)?.args(options).arg(PROGRAM).args(words).capture(LONGEST_COMMAND).await?.status;
    ensure!(status.success(), "it has ended with {status}; `agent log` says why");
    Ok(())
}

/// Whether a command is at work on this host.
pub fn is_host_busy(agent: &Agent) -> bool {
    agent.host.is_locked(paths::STATE).unwrap_or(true)
}

/// Ends when credentials that were made before it began may soon be refused.
pub async fn keys_change(agent: &Agent) {
    let read = || [paths::CA_CERT, paths::ETCD_CA_CERT].map(|path| agent.host.read(path).ok().flatten());
    let first = read();
    while read() == first {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Runs one round after the other. After a failure it warns, and pauses.
pub async fn supervise(effect: &str, pause: Duration, mut round: impl AsyncFnMut() -> Result<()>) -> Infallible {
    let mut trouble = Trouble::default();
    loop {
        let mut running = Box::pin(round());
        let ended = match tokio::time::timeout(RECOVERED, &mut running).await {
            Ok(ended) => ended,
            Err(_) => {
                trouble.clear();
                running.await
            }
        };
        let has_failed = ended.is_err();
        trouble.report(effect, ended);
        if has_failed {
            tokio::time::sleep(pause).await;
        }
    }
}

struct Failure {
    text: String,
    since: Instant,
}

thread_local! {
    static TROUBLES: RefCell<Vec<Weak<RefCell<Option<Failure>>>>> = RefCell::default();
}

/// What has kept failing in this process for some time.
pub fn lasting_troubles() -> Vec<String> {
    let all = TROUBLES.with_borrow(|all| Vec::from_iter(all.iter().filter_map(Weak::upgrade)));
    let lasting = |it: &Rc<RefCell<Option<Failure>>>| {
        it.borrow().as_ref().filter(|failure| failure.since.elapsed() >= LASTING).map(|failure| failure.text.clone())
    };
    all.iter().filter_map(lasting).collect()
}

/// Warns once of a failure that keeps coming, and lets `status` know while it lasts.
pub struct Trouble(Rc<RefCell<Option<Failure>>>);

impl Default for Trouble {
    fn default() -> Self {
        let own = Rc::default();
        TROUBLES.with_borrow_mut(|all| {
            all.retain(|it| it.strong_count() > 0);
            all.push(Rc::downgrade(&own));
        });
        Self(own)
    }
}

impl Trouble {
    pub fn say(&mut self, effect: &str, error: &anyhow::Error) {
        let (text, last) = (format!("{effect}: {}", first_line(error)), self.0.take());
        if last.as_ref().is_none_or(|last| last.text != text) {
            events::warn(&text);
        }
        self.0.replace(Some(Failure { text, since: last.map_or_else(Instant::now, |last| last.since) }));
    }

    pub fn clear(&mut self) {
        self.0.take();
    }

    pub fn report<T>(&mut self, effect: &str, result: Result<T>) {
        match result {
            Ok(_) => self.clear(),
            Err(error) => self.say(effect, &error),
        }
    }
}
