//! Arguments in; text, JSON and exit codes out.

mod args;
mod progress;
mod show;
mod status;

use std::{
    io::{IsTerminal, Read},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use self::{
    args::{Backup, Certs, Cli, Command, Config, Etcd, Global, Output, WhichBackup},
    progress::Progress,
    show::Shown,
};
use crate::{
    backup::Choice,
    cluster::ticket::{self, Ticket},
    config, engine,
    host::{Host, process::WrongVersion},
    kubeadm::minor,
    ops::{self, Agent, Options, Refusal, Usage, leave::Accepting},
    pki,
};

pub async fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let progress = Progress::start(global.output);
    if std::env::var("DEBUG").is_ok_and(|value| !["", "0", "false"].contains(&value.as_str())) {
        crate::host::process::trace_to(engine::events::note);
    }
    let result = run(&global, command, progress.clone()).await;
    progress.finish();
    match result {
        Ok(shown) => shown.print(global.output),
        Err(error) => {
            let code = exit_code(&error);
            show::failure(&error, code, global.output);
            ExitCode::from(code)
        }
    }
}

fn exit_code(error: &anyhow::Error) -> u8 {
    if error.is::<Usage>() || error.is::<config::ConfigError>() {
        2
    } else if error.is::<Refusal>()
        || error.is::<WrongVersion>()
        || error.is::<pki::Problem>()
        || error.is::<ticket::Invalid>()
    {
        3
    } else {
        1
    }
}

async fn run(global: &Global, command: Command, progress: Progress) -> Result<Shown> {
    let (role, skip_addons) = match &command {
        Command::Up(joining) | Command::Join(joining) => (joining.role, joining.addons.skip_addons),
        Command::Bootstrap(addons) | Command::Upgrade { addons, .. } => (None, addons.skip_addons),
        Command::Render { role, .. } => (*role, false),
        _ => (None, false),
    };
    let Global { config, kubeadm, node, dry_run, yes, .. } = global;
    let options = Options {
        config: config.clone(),
        kubeadm: kubeadm.clone(),
        node: node.clone(),
        role,
        dry_run: *dry_run,
        skip_addons,
    };
    let (yes, can_ask) = (*yes, global.output == Output::Text && std::io::stdin().is_terminal());
    let host = Host::open(&global.host_root).map_err(|error| Usage(format!("{error:#}")))?;
    let agent = Agent::new(host, options, move |question| yes || (can_ask && progress.ask(question)));
    // Ctrl-C in a shell is not for the agent, and its output and exit code are the shell's own.
    if let Command::DebugShell { host, command } = &command {
        std::process::exit(ops::debug_shell::run(&agent, *host, command).await?.into());
    }
    // On a signal the command is dropped where it stands: its children end, staging is cleared, the kubelet restarts.
    let result = tokio::select! {
        biased;
        stopped = engine::termination() => Err(stopped),
        result = Box::pin(dispatch(&agent, command)) => result,
    };
    agent.unlock_cluster().await;
    result
}

async fn dispatch(agent: &Agent, command: Command) -> Result<Shown> {
    let accepting = |quorum: args::LoseQuorum, lost_data| Accepting { lost_quorum: quorum.lose_quorum, lost_data };
    let report = match command {
        Command::Up(joining) => ops::up::run(agent, read_ticket(joining.ticket.as_deref())?.as_ref()).await,
        Command::Bootstrap(_) => ops::bootstrap::run(agent, false).await,
        Command::Join(joining) => ops::join::run(agent, read_ticket(joining.ticket.as_deref())?.as_ref()).await,
        Command::Restore { which, replace } => {
            ops::restore::run(
                agent,
                ops::restore::Request { choice: choice(&which), cluster: which.of.cluster, replace },
            )
            .await
        }
        Command::Upgrade { drain, .. } => ops::upgrade::run(agent, drain).await,
        Command::Backup { command: None } => ops::backup::run(agent).await,
        Command::Backup { command: Some(Backup::Init) } => ops::backup::init(agent).await,
        Command::Adopt { self_hosted: false } => ops::adopt::run(agent).await,
        Command::Adopt { self_hosted: true } => ops::adopt::self_hosted::run(agent).await,
        Command::Addons => ops::addons::run(agent).await,
        Command::Certs(Certs::Renew { all }) => {
            ops::renew::run(agent, if all { pki::Scope::All } else { pki::Scope::Unfit }).await
        }
        Command::Etcd(Etcd::Remove { name }) => ops::leave::remove(agent, &name).await,
        Command::Etcd(Etcd::Defrag) => ops::defrag::run(agent).await,
        Command::Etcd(Etcd::Recover) => ops::recover::run(agent).await,
        Command::Leave(quorum) => ops::leave::leave(agent, accepting(quorum, false)).await,
        Command::Stop(quorum) => ops::leave::stop(agent, accepting(quorum, false)).await,
        Command::Reset { quorum, lose_data } => ops::leave::reset(agent, accepting(quorum, lose_data)).await,

        Command::Backup { command: Some(Backup::List(of)) } => {
            return show::backups(&ops::backup::list(agent, of.cluster.as_deref()).await?);
        }
        Command::Backup { command: Some(Backup::Verify(which)) } => {
            return show::drill(&ops::backup::verify(agent, which.of.cluster.as_deref(), choice(&which)).await?);
        }
        Command::Render { out, .. } => {
            return show::lines(&ops::render::run(agent, &out).await?, |path| path.display().to_string());
        }
        Command::Config(Config::Check) => {
            let config = agent.config()?;
            config.kubernetes_version().and_then(minor::warning).into_iter().for_each(engine::events::warn);
            return show::report(&ops::Report::idle(
                "config check",
                format!("The config of {} is valid.", config.cluster_name()),
            ));
        }
        Command::Config(Config::Import { file }) => {
            let import = agent.import(&file)?;
            import.notes.into_iter().for_each(engine::events::warn);
            return show::document(String::from_utf8_lossy(import.config.text()).into());
        }
        Command::Config(Config::Schema) => return Shown::new(&config::schema(), format!("{:#}", config::schema())),
        Command::Certs(Certs::Check) => return show::certificates(&ops::credentials::check(agent)?),
        Command::Certs(Certs::Approve { watch: false }) => {
            return show::lines(&ops::approve::once(agent).await?, ToString::to_string);
        }
        Command::Certs(Certs::Approve { watch: true }) => match ops::approve::watch(agent).await? {},
        Command::Kubeconfig { user, group, ttl } => {
            return show::document(ops::credentials::kubeconfig(agent, user, group, ttl)?);
        }
        Command::Ticket { role, ttl, secret } => {
            let ticket = ops::credentials::ticket(agent, role, ttl, secret.clone()).await?;
            let Some((namespace, name)) = secret else { return show::document(config::yaml::to_string(&ticket)?) };
            Ok(ops::Report {
                changed: true,
                ..ops::Report::idle("ticket", format!("The ticket is in the Secret {namespace}/{name}."))
            })
        }
        Command::Status { wait: false } => return status::show(&ops::status::look(agent).await?),
        Command::Status { wait: true } => return status::show(&ops::status::wait(agent).await?),
        Command::Metrics { textfile: Some(path), .. } => ops::metrics::write(agent, &path).await,
        Command::Metrics { listen: Some(address), .. } => match ops::metrics::serve(agent, address).await? {},
        Command::Metrics { .. } => return ops::metrics::text(agent).await.and_then(|it| Shown::new(&it, it.clone())),
        Command::SupportBundle { out } => ops::support_bundle::run(agent, out).await,
        Command::DebugShell { .. } => unreachable!("it runs outside the signal handling"),
        Command::Etcd(Etcd::Members) => return show::members(&ops::leave::members(agent).await?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "agent", &mut script);
            let script = String::from_utf8(script)?;
            return Shown::new(&script, script.clone());
        }
    };
    show::report(&report?)
}

fn choice(which: &WhichBackup) -> Choice {
    which.snapshot.clone().map(Choice::Id).or(which.before.map(Choice::Before)).unwrap_or(Choice::Newest)
}

fn read_ticket(path: Option<&Path>) -> Result<Option<Ticket>> {
    let Some(path) = path else { return Ok(None) };
    let read = || {
        let source: Box<dyn Read> =
            if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(ticket::MAX_BYTES + 1).read_to_end(&mut bytes)?;
        anyhow::ensure!(
            bytes.len() as u64 <= ticket::MAX_BYTES,
            "it is larger than {} KiB, so it is no ticket",
            ticket::MAX_BYTES >> 10
        );
        Ticket::parse(&bytes)
    };
    // Without its name: somebody may have pasted the ticket itself in place of one.
    read().map(Some).context(Usage("cannot use the file given as --ticket".into()))
}
