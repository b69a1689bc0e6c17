//! Running the agent's commands in the world of this thread.

use std::{panic::AssertUnwindSafe, task::Poll, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use clap::Parser;
use futures::{FutureExt, future::LocalBoxFuture};
use serde_json::Value;

use super::{
    background::with_repairers,
    edge::{Edge, Killed},
    operator::insist,
    world::{Edit, Fault, Happening, Run, When, World, with},
};
use crate::{
    cli::{
        self,
        args::{Cli, Command},
    },
    host::Host,
    node::Agent,
};

/// A `usize` is a host, and a `str` what is typed after `agent`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Run(usize, &'static str),
    /// After a refusal, the operator does what that names.
    Insist(usize, &'static str),
    /// `restore --at` one of the moments that the repository has, from the oldest at 0 percent.
    RestoreMoment(usize, usize),
    Disturbed(usize, &'static str, When, Fault),
    Together([(usize, &'static str); 2]),
    /// Each host's repairing service runs for so many seconds. The fault strikes the first repair that one starts.
    Unattended(u64, Option<(When, Fault)>),
    Happen(Happening),
    Wait(u64),
}

pub struct Outcome {
    /// `None` if it was killed, or its host is off.
    pub code: Option<u8>,
    pub json: Value,
    /// Its error, if any.
    pub message: String,
}

pub async fn wait(seconds: u64) {
    for _ in 0..seconds * 2 {
        tokio::time::sleep(Duration::from_millis(500)).await;
        with(World::advance);
    }
}

/// The operator answers every question with yes, after half a minute.
pub fn parse(edge: Edge, host: Host, line: &str) -> (Agent, Command) {
    let Cli { global, command } = Cli::try_parse_from(["agent"].into_iter().chain(line.split(' '))).unwrap();
    let ask = move |_| -> LocalBoxFuture<'static, bool> {
        Box::pin(async move {
            edge.pass(When::Asking);
            wait(30).await;
            true
        })
    };
    (Agent::new(host, cli::options(&global, &command), ask), command)
}

pub async fn process(edge: Edge, host: Host, line: &str) -> Outcome {
    let (agent, command) = parse(edge, host, line);
    let result = Box::pin(cli::execute(&agent, command)).await;
    agent.unlock_cluster().await;
    match result {
        Ok(shown) => Outcome { code: Some(shown.code), json: shown.json, message: String::new() },
        Err(error) => Outcome {
            code: Some(cli::exit_code(&error, agent.has_changed())),
            json: Value::Null,
            message: format!("{error:#}"),
        },
    }
}

/// An error is a violation of a safety rule.
pub async fn run(machine: usize, line: &str, fault: Option<(When, Fault)>) -> Result<Outcome> {
    let ended = || Outcome { code: None, json: Value::Null, message: String::new() };
    let (edge, host, before) = with(|world| {
        world.write();
        // After a `reset` the operator brings the password again.
        if !world.machines[machine].path("/password").exists() {
            world.machines[machine].put("/password", "simulated");
        }
        (
            Edge(world.begin_run(machine, line, fault)),
            world.machines[machine].is_on.then(|| world.machines[machine].host.clone()),
            world.before(machine),
        )
    });
    let Some(host) = host else { return Ok(ended()) };
    let mut running = Box::pin(AssertUnwindSafe(edge.scope(process(edge, host, line))).catch_unwind());
    let result = loop {
        let until_suspended = std::future::poll_fn(|context| match running.poll_unpin(context) {
            Poll::Pending if with(|world| world.runs[edge.0].is_suspended) => Poll::Ready(None),
            polled => polled.map(Some),
        });
        if let Some(result) = until_suspended.await {
            break result;
        }
        if let Some((_, Fault::SuspendFor(other, line))) = with(|world| world.runs[edge.0].fault.take()) {
            wait(20).await;
            let index = with(|world| world.runs.len());
            Box::pin(run(other, line, None)).await?;
            // A quorum that the other run has given up is no fault of this one.
            with(|world| {
                if world.runs[index].may_cost_quorum() || line.contains("--lose-data") {
                    world.disturbed = world.now();
                }
            });
        }
        with(|world| world.runs[edge.0].is_suspended = false);
    };
    drop(running);
    let outcome = match result {
        Ok(outcome) => outcome,
        Err(payload) if payload.is::<Killed>() => ended(),
        Err(_) => bail!("`agent {line}` has panicked"),
    };
    with(|world| {
        let ending = outcome.code.map_or("killed".into(), |code| format!("exit {code} {}", outcome.message));
        world.runs[edge.0].log.push(ending);
        let checked = world.check_run(edge.0, &before, outcome.code);
        world.violation.take().map_or(checked, |violation| Err(anyhow!(violation)))
    })
    .with_context(|| format!("`agent {line}` on cp{}", machine + 1))?;
    Ok(outcome)
}

async fn restore_moment(machine: usize, percent: usize) -> Result<()> {
    let Some(moment) = with(|world| world.stored_moment(percent)) else { return Ok(()) };
    let line = format!("restore --at {:.3}", moment.on_the_clock());
    with(|world| world.asked_moment = Some(moment));
    let outcome = run(machine, &line, None).await;
    with(|world| world.asked_moment = None);
    outcome.map(drop)
}

pub async fn play(history: &[Action]) -> Result<()> {
    for action in history {
        match *action {
            Action::Run(machine, line) => drop(run(machine, line, None).await?),
            Action::Insist(machine, line) => insist(machine, line).await?,
            Action::RestoreMoment(machine, percent) => restore_moment(machine, percent).await?,
            Action::Disturbed(machine, line, when, fault) => drop(run(machine, line, Some((when, fault))).await?),
            Action::Together([(one, first), (other, second)]) => {
                // Each is a disturbance to the other, so only the rules that hold at every moment apply.
                with(|world| world.disturbed = world.now() + Duration::from_millis(1));
                let mark = async {
                    wait(1).await;
                    with(|world| world.disturbed = world.now());
                    Ok(())
                };
                futures::try_join!(run(one, first, None), run(other, second, None), mark)?;
            }
            Action::Unattended(seconds, fault) => {
                with(|world| world.next_service_fault = fault);
                with_repairers(wait(seconds)).await;
            }
            Action::Happen(happening) => with(|world| world.happen(happening)),
            Action::Wait(seconds) => wait(seconds).await,
        }
    }
    with(|world| world.violation.take()).map_or(Ok(()), |violation| bail!(violation))
}

/// Every run so far, with the steps that it started and its end. With `in_full`, every event.
pub fn transcript(in_full: bool) -> String {
    let show = |run: &Run| {
        let log = if in_full {
            run.log.join("\n    ")
        } else {
            format!("[{}] {}", run.steps.join(" "), run.log.last().map_or("", String::as_str))
        };
        format!("  {} cp{}: agent {}: {log}\n", run.began.strftime("%T%.3f"), run.machine + 1, run.line)
    };
    with(|world| world.runs.iter().filter(|run| in_full || run.line != "status").map(show).collect())
}

/// On a clock of its own, which jumps ahead whenever all wait.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(Box::pin(work))
}

/// `members` of `hosts` form a cluster that has a backup, unless there are none.
pub fn cluster_of(members: usize, hosts: usize) -> World {
    cluster_with(members, hosts, &[])
}

pub fn cluster_with(members: usize, hosts: usize, edits: &[Edit]) -> World {
    block_on(async {
        World::new(hosts).enter();
        with(|world| world.edits.extend(edits));
        with(|world| world.write_configs());
        let founding =
            [(0, "backup init"), (0, "bootstrap"), (0, "backup")].into_iter().take(if members == 0 { 1 } else { 3 });
        for (machine, line) in
            founding.chain((1..members).map(|machine| (machine, "join"))).chain((members > 1).then_some((0, "backup")))
        {
            let code = run(machine, line, None).await.map(|outcome| outcome.code);
            assert!(matches!(code, Ok(Some(0))), "{code:?}\n{}", transcript(true));
        }
        wait(30).await;
        World::leave()
    })
}
