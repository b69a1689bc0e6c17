//! The process around one command: its terminal, its signals and its exit code.

use std::{io::IsTerminal, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use futures::future::LocalBoxFuture;

use super::{
    args::{Cli, Command, Output},
    commands, diagnostics,
    progress::Progress,
    show,
};
use crate::{
    base::{Usage, signals, task},
    host::Host,
    node::Agent,
    ops,
};

pub async fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let progress = Progress::start(global.output);
    diagnostics::start(global.verbose);
    let can_ask = global.output == Output::Text && std::io::stdin().is_terminal();
    let ask = move |question: String| -> LocalBoxFuture<'static, bool> {
        Box::pin(async move { can_ask && task::blocking(move || Progress::ask(&question)).await.unwrap_or(false) })
    };
    let host = Host::open(&global.host_root).map_err(|error| Usage(format!("{error:#}")));
    let agent = host.map(|host| Agent::new(host, commands::options(&global, &command), ask));
    let (result, has_changed) = match agent {
        Ok(agent) => (run(&agent, command).await, agent.has_changed()),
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

async fn run(agent: &Agent, command: Command) -> Result<show::Shown> {
    // Ctrl-C in a shell is not for the agent, and its output and exit code are the shell's own.
    if let Command::DebugShell { host, command } = &command {
        std::process::exit(ops::debug_shell::run(agent, *host, command).await?.into());
    }
    // On a signal the command is dropped where it stands: its children end, staging is cleared, the kubelet restarts.
    let result = tokio::select! {
        biased;
        stopped = signals::termination() => Err(stopped),
        result = Box::pin(commands::execute(agent, command)) => result,
    };
    agent.unlock_cluster().await;
    result
}
