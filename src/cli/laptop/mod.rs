//! A host's command that is typed on the operator's machine.

mod place;
mod remedies;
mod screen;
mod words;

use std::{io::IsTerminal, path::Path};

use anyhow::{Result, bail};
use clap::ArgMatches;

use self::{place::Place, screen::Screen};
pub use self::{place::config_to_forward_by, remedies::Remedies};
use super::{
    args::{Command, Global},
    progress::Progress,
};
use crate::{
    base::{Usage, clock, events, refuse_unless, signals},
    config::Config,
    node::{Agent, Wanted},
    ops::forward::{self, Chosen, Files, Hosts, Needs},
    remote::relay::{self, Request},
};

/// What the operator has asked for.
pub struct Typed<'a> {
    pub global: &'a Global,
    pub command: &'a Command,
    pub matches: &'a ArgMatches,
    /// For the host's log.
    pub line: String,
}

/// A host that waits for its command.
struct Prepared {
    chosen: Chosen,
    words: Vec<String>,
    files: Files,
    time_zone: String,
}

/// Prints what the host says, and returns its exit code.
pub async fn run(agent: &Agent, config: &Config, typed: Typed<'_>, progress: &Progress) -> Result<u8> {
    let hosts = Hosts { config, ssh_config: agent.options.ssh_config.as_deref() };
    let mut interruptions = signals::Interruptions::listen()?;
    let Prepared { chosen, words, files, time_zone } = tokio::select! {
        prepared = Box::pin(prepare(hosts, &typed)) => prepared?,
        () = interruptions.next() => bail!(signals::Stopped),
    };
    if let Command::DebugShell { .. } = typed.command {
        drop(chosen.connection);
        let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        return tokio::select! {
            code = chosen.remote.attach(&words, has_terminal) => code,
            () = interruptions.next() => bail!("the shell was ended by a signal"),
        };
    }
    let request = Request {
        words,
        variables: [(relay::TYPED.into(), typed.line), ("TZ".into(), time_zone)].into(),
        outlives_connection: typed.command.is_logged() && !typed.global.dry_run,
        ..Request::default()
    };
    let screen = Screen {
        progress,
        output: typed.global.output,
        remedies: Remedies::new(config, &agent.options),
        host: chosen.remote.name.clone(),
        files: &files,
        prints_data: prints_data(typed.command),
        held_back: Default::default(),
    };
    let code = forward::converse(agent, chosen, request, &files, |it| screen.reword(it), |it| screen.print(it)).await?;
    screen.finish()?;
    Ok(code)
}

/// `apply` and `destroy` pass on what their hosts have said.
pub fn reword_failure(agent: &Agent, error: &anyhow::Error) -> anyhow::Error {
    let text = format!("{error:#}");
    anyhow::Error::msg(match Wanted::at_hand(agent) {
        Ok(Some(config)) => Remedies::new(&config, &agent.options).reword(&text, None),
        _ => text,
    })
}

pub fn reaches_every_host(command: &Command) -> bool {
    place::of(command) == Place::EveryHost
}

/// Objects, records and credentials must arrive as they are, whatever they contain.
fn prints_data(command: &Command) -> bool {
    matches!(
        command,
        Command::History(_)
            | Command::Undelete(_)
            | Command::Log { .. }
            | Command::Kubeconfig { .. }
            | Command::Ticket { .. }
            | Command::Metrics { .. }
    )
}

async fn prepare(hosts: Hosts<'_>, typed: &Typed<'_>) -> Result<Prepared> {
    let Typed { global, command, .. } = *typed;
    let mut loan = None;
    if let (Command::Restore { rehearse: true, lent_secrets, .. }, Some(name)) = (command, &global.on) {
        let spare = hosts.remote(name).await?;
        loan = Some(forward::prepare_rehearsal(hosts, &spare, lent_secrets, global.dry_run).await?);
    }
    let chosen = choose(hosts, global, command).await?;
    let (mut files, greeting) = (Files::new(&chosen.greeting.folder), &chosen.greeting);
    let mut words = Vec::new();
    if let Some(loan) = loan {
        words.push(format!("--config={}", loan.lend(&mut files)?));
    } else if installs_host(command) && greeting.config.is_none() {
        words.push(format!("--config={}", files.send_content("agent.yaml", hosts.config.text())));
    } else {
        compare_configs(hosts.config, &chosen, command)?;
    }
    // A host that is in a cluster remembers which entry it is.
    let entry = hosts.entry(&chosen.remote.name).filter(|_| greeting.role.is_none() && global.node.is_none());
    words.extend(entry.filter(|_| installs_host(command)).map(|entry| format!("--node={}", entry.key)));
    words.extend(words::for_host(typed.matches, &mut files)?);
    if let Command::SupportBundle { out: None } = command {
        let (host, time) = (chosen.remote.name.replace('/', "_"), clock::now().strftime("%Y%m%dT%H%M%SZ"));
        words.push(format!("--out={}", files.expect(Path::new(&format!("support-{host}-{time}.tar.gz")))?));
    }
    let time_zone = files.send_time_zone()?;
    Ok(Prepared { chosen, words, files, time_zone })
}

async fn choose(hosts: Hosts<'_>, global: &Global, command: &Command) -> Result<Chosen> {
    let only_looks = !command.is_logged() || matches!(command, Command::DebugShell { .. } | Command::History(_));
    let needs = if only_looks { Needs::AnyAnswer } else { Needs::HealthyHost };
    let chosen = match &global.on {
        Some(name) => hosts.named(name, needs).await?,
        None if place::of(command) == Place::NamedHost => bail!(Usage(format!(
            "this command acts on one host, so name it with --on; the config lists {}. To act on this machine, add --here",
            hosts.names()
        ))),
        None => hosts.any(needs).await.inspect(|chosen| events::note(format!("running on {}", chosen.remote.name)))?,
    };
    let (own, theirs) = (env!("CARGO_PKG_VERSION"), &chosen.greeting.release);
    if own != theirs {
        events::warn(format!("{} has the agent {theirs}, and this is {own}", chosen.remote.name));
    }
    Ok(chosen)
}

fn installs_host(command: &Command) -> bool {
    matches!(command, Command::Up(_) | Command::Bootstrap(_) | Command::Join(_) | Command::Restore { .. })
}

/// A host goes by its own copy of the config. Only `apply` replaces that, with all that the new one needs.
fn compare_configs(config: &Config, chosen: &Chosen, command: &Command) -> Result<()> {
    let differs = |theirs: &String| relay::configs_differ(config.text(), theirs.as_bytes());
    if chosen.greeting.config.as_ref().is_some_and(differs) {
        let problem = format!("{} has another config than the one here", chosen.remote.name);
        refuse_unless!(
            !matches!(command, Command::Upgrade { .. } | Command::Addons | Command::Bootstrap(_)),
            "{problem}, and this command would apply that; use `agent apply`"
        );
        events::warn(format!("{problem}, and goes by its own; `agent apply` sends this one"));
    }
    Ok(())
}
