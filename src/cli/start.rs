//! The process around one command: its terminal, its signals and its exit code.

use std::{io::IsTerminal, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use futures::future::LocalBoxFuture;
use tokio::runtime::Builder;

use super::{
    args::{Cli, Command},
    commands, diagnostics,
    progress::{Output, Progress},
    show,
};
use crate::{
    base::{Usage, first_line, signals, task},
    driver::Report,
    host::Host,
    node::{Agent, history::Outcome, parts::Part},
    ops::{self, log::Recording},
    services,
};

pub fn main() -> std::io::Result<ExitCode> {
    let cli = Cli::parse();
    let runtime = match cli.command {
        // With one thread, the watchdog notices whatever hangs.
        Command::Serve { part: Some(part) } if part.is_of_network() => {
            Builder::new_current_thread().enable_all().build()
        }
        // Operations run on this thread, which outlives their children; the workers keep connections and leases alive.
        _ => Builder::new_multi_thread().worker_threads(2).enable_all().build(),
    }?;
    let code = runtime.block_on(run_and_report(cli));
    // After a signal, a download or a new key is not worth waiting for.
    runtime.shutdown_background();
    Ok(code)
}

async fn run_and_report(Cli { global, command }: Cli) -> ExitCode {
    let progress = Progress::start(global.output);
    diagnostics::start(global.verbose);
    let can_ask = global.output == Output::Text && std::io::stdin().is_terminal();
    let ask = move |question: String| -> LocalBoxFuture<'static, bool> {
        Box::pin(async move { can_ask && task::blocking(move || Progress::ask(&question)).await.unwrap_or(false) })
    };
    let host = Host::open(&global.host_root).map_err(|error| Usage(format!("{error:#}")));
    let agent = host.map(|host| Agent::new(host, commands::options(&global, &command), ask));
    let (result, has_changed) = match agent {
        Ok(agent) => (Box::pin(run_logged(&agent, command)).await, agent.has_changed()),
        Err(usage) => (Err(usage.into()), false),
    };
    progress.finish();
    match result {
        Ok(shown) => shown.print(global.output),
        Err(error) => {
            let code = commands::exit_code(&error, has_changed);
            show::failure(&error, code, global.output);
            ExitCode::from(code)
        }
    }
}

async fn run_logged(agent: &Agent, command: Command) -> Result<show::Shown> {
    // What follows `--` is another program's, and may hold a secret.
    let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).take_while(|it| it != "--");
    let typed =
        Vec::from_iter(words.map(|word| shlex::try_quote(&word).map(String::from).unwrap_or_default())).join(" ");
    let recording = (command.is_logged() && !agent.options.dry_run).then(|| Recording::start(agent, typed));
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
