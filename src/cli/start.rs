//! The process around one command: its terminal, its signals and its exit code.

use std::{io::IsTerminal, process::ExitCode};

use anyhow::Result;
use clap::{ArgMatches, FromArgMatches};
use futures::future::LocalBoxFuture;
use tokio::runtime::Builder;

use super::{
    args::{Cli, Command, Global},
    commands, diagnostics, help, jobs,
    laptop::{self, Typed},
    progress::{Output, Progress},
    rehearsal, show,
};
use crate::{
    base::{Usage, first_line, signals, task},
    driver::Report,
    host::Host,
    node::{Agent, history::Outcome, parts::Part},
    ops::{self, log::Recording},
    remote::relay,
    services,
};

pub fn main() -> std::io::Result<ExitCode> {
    let matches = help::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let runtime = match cli.command {
        // With one thread, the watchdog notices whatever hangs.
        Command::Serve { part: Some(part) } if part.is_of_network() => {
            Builder::new_current_thread().enable_all().build()
        }
        // Operations run on this thread, which outlives their children; the workers keep connections and leases alive.
        _ => Builder::new_multi_thread().worker_threads(2).enable_all().build(),
    }?;
    let code = runtime.block_on(run_and_report(cli, &matches));
    // After a signal, a download or a new key is not worth waiting for.
    runtime.shutdown_background();
    Ok(code)
}

/// How a command has ended well.
enum Ending {
    Here(show::Shown),
    /// Its output is printed already.
    OnHost(u8),
}

async fn run_and_report(Cli { global, command }: Cli, matches: &ArgMatches) -> ExitCode {
    let is_relayed = std::env::var_os(relay::TYPED).is_some();
    let progress = Progress::start(if is_relayed { Output::Json } else { global.output });
    diagnostics::start(global.verbose);
    let can_ask = global.output == Output::Text && (is_relayed || std::io::stdin().is_terminal());
    let put = if is_relayed { Progress::ask_through_relay } else { Progress::ask };
    let shown = progress.clone();
    let ask = move |question: String| -> LocalBoxFuture<'static, bool> {
        shown.finish();
        Box::pin(async move { can_ask && task::blocking(move || put(&question)).await.unwrap_or(false) })
    };
    let host = Host::open(&global.host_root).map_err(|error| Usage(format!("{error:#}")));
    let agent = host.map(|host| Agent::new(host, commands::options(&global, &command), ask));
    // A host with a rehearsal refuses for itself, so that remedy is typed here and needs no `--on`.
    let is_admitted = |agent| rehearsal::admit(agent, &command).is_ok();
    let reaches_every_host = laptop::reaches_every_host(&command) && agent.as_ref().is_ok_and(is_admitted);
    let result = match &agent {
        Ok(agent) => Box::pin(run_where_it_belongs(agent, &global, command, matches, &progress)).await,
        Err(Usage(problem)) => Err(Usage(problem.clone()).into()),
    };
    progress.finish();
    match result {
        Ok(Ending::Here(shown)) => shown.print(global.output),
        Ok(Ending::OnHost(code)) => ExitCode::from(code),
        Err(error) => {
            let code = commands::exit_code(&error, agent.as_ref().is_ok_and(Agent::has_changed));
            let reworded = agent.ok().filter(|_| reaches_every_host).map(|it| laptop::reword_failure(&it, &error));
            show::failure(&reworded.unwrap_or(error), code, global.output);
            ExitCode::from(code)
        }
    }
}

async fn run_where_it_belongs(
    agent: &Agent,
    global: &Global,
    command: Command,
    matches: &ArgMatches,
    progress: &Progress,
) -> Result<Ending> {
    Ok(match (laptop::config_to_forward_by(agent, global, &command)?, command) {
        (Some(config), Command::Jobs { command: None }) if global.on.is_none() => {
            Ending::Here(jobs::of_fleet(agent, &config).await?)
        }
        (Some(config), command) => {
            let typed = Typed { global, command: &command, matches, line: typed() };
            Ending::OnHost(Box::pin(laptop::run(agent, &config, typed, progress)).await?)
        }
        (None, Command::Relay { check_health }) => {
            Box::pin(ops::forward::relay(agent, check_health)).await?;
            Ending::OnHost(0)
        }
        (None, Command::Restore { lent_secrets, .. }) if !lent_secrets.is_empty() => {
            anyhow::bail!(Usage("--secret is for a rehearsal on another host; name that with --on".into()))
        }
        (None, command) => Ending::Here(Box::pin(run_logged(agent, command)).await?),
    })
}

/// What follows `--` is another program's, and may hold a secret.
fn typed() -> String {
    let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).take_while(|it| it != "--");
    let own = Vec::from_iter(words.map(|word| shlex::try_quote(&word).map(String::from).unwrap_or_default())).join(" ");
    std::env::var(relay::TYPED).unwrap_or(own)
}

async fn run_logged(agent: &Agent, command: Command) -> Result<show::Shown> {
    let recording = (command.is_logged() && !agent.options.dry_run).then(|| Recording::start(agent, typed()));
    // Ctrl-C in a shell is not for the agent, and its output and exit code are the shell's own.
    if let Command::DebugShell { host, command } = &command {
        if let Some(recording) = recording {
            recording.end(agent, Outcome::Done, "A shell was opened.").await;
        }
        std::process::exit(ops::debug_shell::run(agent, *host, command).await?.into());
    }
    let result = run(agent, command).await;
    let (outcome, message) = match &result {
        Ok(shown) => {
            let outcome = match shown.json["changed"] == false {
                _ if shown.code != 0 => Outcome::Failed,
                true => Outcome::Unchanged,
                false => Outcome::Done,
            };
            (outcome, shown.json["summary"].as_str().unwrap_or_default().into())
        }
        Err(error) if error.is::<signals::Stopped>() => (Outcome::Interrupted, first_line(error)),
        Err(error) if commands::exit_code(error, agent.has_changed()) == 1 => (Outcome::Failed, first_line(error)),
        Err(error) => (Outcome::Refused, first_line(error)),
    };
    if let Some(recording) = recording {
        recording.end(agent, outcome, &message).await;
    }
    result
}

async fn run(agent: &Agent, command: Command) -> Result<show::Shown> {
    // On a signal the command is dropped where it stands: its children end, staging is cleared, the kubelet restarts.
    let holds_virtual_ip = matches!(command, Command::Serve { part: Some(Part::VirtualIp) });
    let endless = command.endless_operation();
    let result = tokio::select! {
        biased;
        stopped = signals::termination() => match endless.filter(|_| stopped.is::<signals::Stopped>()) {
            Some(operation) => show::report(&Report::idle(operation, "Stopped.")),
            None => Err(stopped),
        },
        result = Box::pin(commands::execute(agent, command)) => result,
    };
    if holds_virtual_ip {
        _ = Box::pin(services::virtual_ip::hand_over(agent)).await;
    }
    agent.unlock_cluster().await;
    result
}
