//! Which operation each command runs.

use std::{collections::BTreeSet, io::Read, path::Path};

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::{
    args::{self, Backup, Certs, Cli, Command, Config, Etcd, Global, OneBackup, WhichBackup},
    fleet_status, jobs, keys, maintenance,
    progress::Output,
    rehearsal,
    show::{self, Shown},
    status, time, two_clusters,
};
use crate::{
    backup::{Choice, stream::Goal},
    base::{Refusal, Usage, events},
    cluster::ticket::{self, Ticket},
    config::{self, Role},
    driver::Report,
    fleet::{Diagnosis, rotation},
    host::process::WrongVersion,
    kubeadm::{minor, unknown_keys},
    node::{Agent, Intent, Lifecycle, Options, Wanted, running},
    ops::{self, leave::Accepting, up::Decision},
    pki,
    services::{self, approver},
};

/// 3 says that nothing has changed, so after a change every error gives 1.
pub fn exit_code(error: &anyhow::Error, has_changed: bool) -> u8 {
    let is_refusal = error.is::<Refusal>()
        || error.is::<WrongVersion>()
        || error.is::<pki::Problem>()
        || error.is::<ticket::Invalid>();
    if error.is::<Usage>() || error.is::<config::ConfigError>() {
        2
    } else if is_refusal && !has_changed {
        3
    } else {
        1
    }
}

pub fn options(global: &Global, command: &Command) -> Options {
    let (role, skip_addons) = match command {
        Command::Up(joining) | Command::Join(joining) => (joining.role, joining.addons.skip_addons),
        Command::Bootstrap(addons) | Command::Upgrade { addons, .. } => (None, addons.skip_addons),
        Command::Render { role, .. } => (*role, false),
        _ => (None, false),
    };
    let accepted_risks = match command {
        Command::Upgrade { accept, .. } => accept.clone(),
        Command::Apply(arguments) => arguments.accept.clone(),
        _ => Vec::new(),
    };
    let Global { config, kubeadm, node, dry_run, yes, .. } = global;
    Options {
        config: config.clone(),
        ssh_config: global.ssh_config.clone(),
        kubeadm: kubeadm.clone(),
        node: node.clone(),
        role,
        dry_run: *dry_run,
        yes: *yes,
        skip_addons,
        accepted_risks,
        prints_json: global.output == Output::Json,
        is_chosen_by_up: false,
    }
}

pub async fn execute(agent: &Agent, command: Command) -> Result<Shown> {
    rehearsal::admit(agent, &command)?;
    Box::pin(two_clusters::admit(agent, &command)).await?;
    let accepting = |quorum: args::LoseQuorum, lost_data| Accepting { lost_quorum: quorum.lose_quorum, lost_data };
    let report = match command {
        Command::Up(joining) => up(&agent.chosen_by_up(), read_ticket(joining.ticket.as_deref())?.as_ref()).await,
        Command::Apply(arguments) => return Box::pin(arguments.run(agent)).await,
        Command::Bundle(arguments) => Box::pin(arguments.run(agent)).await,
        Command::Remote(command) => return Box::pin(command.run(agent)).await,
        Command::Destroy(arguments) => Box::pin(arguments.run(agent)).await,
        Command::Dismantle(command) => Box::pin(command.run(agent)).await,
        Command::Reboot(arguments) => Box::pin(arguments.run(agent)).await,
        Command::Maintenance(command) => {
            return Box::pin(command.run(agent, async || up(&agent.chosen_by_up(), None).await)).await;
        }
        Command::Repair => Box::pin(maintenance::repair(agent, async || restart(&agent.chosen_by_up()).await)).await,
        Command::Jobs { command } => return jobs::run(agent, command).await,
        Command::Config(Config::Fetch(arguments)) => Box::pin(arguments.run(agent)).await,
        Command::Bootstrap(_) => bootstrap(agent, false).await,
        Command::Join(joining) => {
            with_rotation(agent, join(agent, read_ticket(joining.ticket.as_deref())?.as_ref()).await?).await
        }
        Command::Restore { which, at, revision, keep, namespace, replace, take_over, rehearse, old_keys, .. } => {
            let (choice, at) = (choice(&which), at.map(|at| time::read(&agent.host, "--at", &at)).transpose()?);
            let goal = at.map(Goal::Time).or(revision.map(Goal::Revision)).unwrap_or(Goal::Latest);
            let goal = (choice == Choice::Newest).then_some(goal);
            let request = ops::restore::Request {
                choice,
                goal,
                cluster: which.history.of.cluster,
                timeline: which.history.timeline,
                keep: keep.into_iter().map(|it| it.within(namespace.as_deref())).collect(),
                replace,
                take_over,
                old_keys,
                others_will_stop: false,
            };
            match rehearse {
                true => Box::pin(ops::restore::rehearse(agent, request)).await,
                false => with_rotation(agent, ops::restore::run(agent, request).await?).await,
            }
        }
        Command::Upgrade { rehearse: true, .. } => return Box::pin(rehearse_upgrade(agent)).await,
        Command::Upgrade { drain, .. } => upgrade(agent, drain).await,
        Command::Backup { command: None, label } => ops::backup::run(agent, label).await,
        Command::Backup { label: Some(_), .. } => {
            Err(Usage("--label is for a new backup; drop the subcommand".into()).into())
        }
        Command::Backup { command: Some(Backup::Pin(OneBackup { id, of })), .. } => {
            ops::backup::set_pinned(agent, of.cluster.as_deref(), &id, true).await
        }
        Command::Backup { command: Some(Backup::Unpin(OneBackup { id, of })), .. } => {
            ops::backup::set_pinned(agent, of.cluster.as_deref(), &id, false).await
        }
        Command::Backup { command: Some(Backup::Settle), .. } => Box::pin(ops::backup::settle(agent)).await,
        Command::Backup { command: Some(Backup::Init), .. } => ops::backup::init(agent).await,
        Command::Backup { command: Some(Backup::RotatePassword { new_password_file }), .. } => {
            ops::backup::rotate_password(agent, &new_password_file).await
        }
        Command::Backup { command: Some(Backup::Move { old, stolen }), .. } => {
            Box::pin(ops::backup::move_repository(agent, &old.request(stolen)?)).await
        }
        Command::Certs(Certs::ExtendCa) => ops::renew::extend_ca(agent).await,
        Command::Adopt { self_hosted: false } => ops::adopt::run(agent).await,
        Command::Adopt { self_hosted: true } => ops::adopt::run_self_hosted(agent).await,
        Command::Addons => ops::addons::run(agent).await,
        Command::Certs(Certs::Renew { all }) => {
            ops::renew::run(agent, if all { pki::Scope::All } else { pki::Scope::Unfit }).await
        }
        Command::Etcd(Etcd::Remove { name }) => ops::leave::remove(agent, &name).await,
        Command::Etcd(Etcd::Defrag) => ops::defrag::run(agent).await,
        Command::Etcd(Etcd::Recover { lose_data }) => {
            with_rotation(agent, ops::recover::run(agent, lose_data).await?).await
        }
        Command::Leave(quorum) => ops::leave::leave(agent, accepting(quorum, false)).await,
        Command::Stop(quorum) => ops::leave::stop(agent, accepting(quorum, false)).await,
        Command::Reset { quorum, lose_data, keep_password } => {
            ops::leave::reset(agent, accepting(quorum, lose_data), keep_password).await
        }

        Command::Backup { command: Some(Backup::List { windows, timelines, of }), .. } => {
            let ops::backup::Listed { backups, streamed } = ops::backup::list(agent, of.cluster.as_deref()).await?;
            return match (windows, timelines) {
                (true, _) => show::windows(&streamed?.windows),
                (_, true) => show::timelines(&streamed?.timelines),
                _ => show::backups(
                    &backups,
                    &streamed.inspect_err(|it| events::warn(format!("{it:#}"))).unwrap_or_default(),
                ),
            };
        }
        Command::Backup { command: Some(Backup::Verify(which)), .. } => {
            let (cluster, timeline) = (which.history.of.cluster.as_deref(), which.history.timeline.as_deref());
            let request = ops::backup::Drilling { cluster, timeline, choice: choice(&which) };
            return show::drill(&Box::pin(ops::backup::verify(agent, request)).await?);
        }
        Command::Backup { command: Some(Backup::Mirror(arguments)), .. } => {
            return Box::pin(arguments.run(agent)).await;
        }
        Command::History(arguments) => return Box::pin(arguments.run(agent)).await,
        Command::Top(arguments) => return Box::pin(arguments.run(agent)).await,
        Command::Rotate(arguments) => return Box::pin(arguments.run(agent)).await,
        Command::Undelete(arguments) => return Box::pin(arguments.run(agent)).await,
        Command::Render { out, .. } => {
            return show::lines(&ops::render::run(agent, &out).await?, |path| path.display().to_string());
        }
        Command::Config(Config::Check) => {
            let config = Wanted::to_inspect(agent)?;
            config.check_usable()?;
            config.kubernetes_version().and_then(minor::warning).into_iter().for_each(events::warn);
            BTreeSet::from_iter(config.kubelet_configs().flat_map(unknown_keys::suspected))
                .iter()
                .for_each(events::warn);
            return show::report(&Report::idle(
                "config check",
                format!("The config of {} is valid.", config.cluster_name()),
            ));
        }
        Command::Config(Config::Import { file }) => {
            let import = Wanted::import(agent, &file)?;
            import.notes.into_iter().for_each(events::warn);
            return show::document(String::from_utf8_lossy(import.config.text()).into());
        }
        Command::Config(Config::Schema) => return Shown::new(&config::schema(), format!("{:#}", config::schema())),
        Command::Certs(Certs::Check) => return show::certificates(&ops::credentials::check(agent)?),
        Command::Certs(Certs::Approve { watch: false }) => {
            return show::lines(&approver::once(agent).await?, ToString::to_string);
        }
        Command::Certs(Certs::Approve { watch: true }) => match approver::watch(agent).await? {},
        Command::Kubeconfig { list: true, .. } => {
            return keys::kubeconfigs(&ops::credentials::issued_kubeconfigs(agent).await?);
        }
        Command::Kubeconfig { user, group, ttl, .. } => {
            return show::document(ops::credentials::kubeconfig(agent, user, group, ttl).await?);
        }
        Command::Ticket { role, ttl, secret } => {
            let ticket = ops::credentials::ticket(agent, role, ttl, secret.clone()).await?;
            let Some((namespace, name)) = secret else { return show::document(config::yaml::to_string(&ticket)?) };
            Ok(Report {
                changed: true,
                ..Report::idle("ticket", format!("The ticket is in the Secret {namespace}/{name}."))
            })
        }
        Command::Status { all: true, wait } => return Box::pin(fleet_status::run(agent, wait)).await,
        Command::Status { wait: false, .. } => return status::show(&ops::status::look(agent).await?),
        Command::Status { wait: true, .. } => return status::show(&ops::status::wait(agent).await?),
        Command::Log { limit } => return show::log(&ops::log::list(agent, limit).await?),
        Command::Serve { part } => match Box::pin(services::serve(agent, part)).await? {},
        Command::Metrics { textfile: Some(path), .. } => ops::metrics::write(agent, &path).await,
        Command::Metrics { listen: Some(address), .. } => match ops::metrics::serve(agent, address).await? {},
        Command::Metrics { .. } => return ops::metrics::text(agent).await.and_then(|it| Shown::new(&it, it.clone())),
        Command::SupportBundle { out } => ops::support_bundle::run(agent, out).await,
        Command::DebugShell { .. } | Command::Relay { .. } => unreachable!("it runs outside the signal handling"),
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

/// A host that has just come back may have missed a phase of a rotation.
async fn with_rotation(agent: &Agent, report: Report) -> Result<Report> {
    Ok(report.followed_by(Box::pin(ops::rotate::catch_up(agent)).await?))
}

async fn rehearse_upgrade(agent: &Agent) -> Result<Shown> {
    let (report, rehearsed) = ops::upgrade::rehearse(agent).await?;
    let Some(rehearsed) = rehearsed else { return show::report(&report) };
    let verdict = rehearsed.verdict();
    let standing = verdict.standing(&agent.options.accepted_risks);
    let text = verdict.summary + &String::from_iter(standing.iter().map(|finding| format!("\nFound: {finding}")));
    Ok(Shown::new(&rehearsed, text)?.failing_if(!standing.is_empty()))
}

async fn upgrade(agent: &Agent, drain: bool) -> Result<Report> {
    let mut report = ops::upgrade::run(agent, drain).await?;
    let rotation = Box::pin(ops::rotate::turn_on_encryption(agent)).await?;
    if rotation.changed {
        report.summary += " Secrets are encrypted at rest now.";
    }
    Ok(report.followed_by(rotation))
}

async fn up(agent: &Agent, ticket: Option<&Ticket>) -> Result<Report> {
    ops::runtime::undo_if_broken(agent).await?;
    with_rotation(agent, Box::pin(bring_up(agent, ticket)).await?).await
}

/// The part of `up` that neither joins a cluster nor makes one.
async fn restart(agent: &Agent) -> Result<Report> {
    match Diagnosis::find(agent)?.session.settings.node.role {
        Role::Worker => ops::join::run(agent, None).await,
        Role::ControlPlane if Lifecycle::read(&agent.host)?.intent() == Some(&Intent::Join) => {
            ops::join::again(agent).await
        }
        Role::ControlPlane => start(agent, "up").await,
    }
}

async fn bring_up(agent: &Agent, ticket: Option<&Ticket>) -> Result<Report> {
    ops::up::run(agent, ticket, async |decision| match decision {
        Decision::Start => start(agent, "up").await,
        Decision::Join => join(agent, ticket).await,
        Decision::Bootstrap => bootstrap(agent, true).await,
        Decision::Restore => ops::restore::run(agent, ops::restore::Request::default()).await,
        Decision::Recover => ops::recover::run(agent, false).await,
        Decision::Upgrade => upgrade(agent, false).await,
        Decision::Leave => ops::leave::leave(agent, Accepting::default()).await,
        Decision::StayOut | Decision::Wait => unreachable!("`up` does these itself"),
    })
    .await
}

fn has_only_addons_left(agent: &Agent, operation: &str) -> Result<bool> {
    let is_left = Lifecycle::read(&agent.host)?.intent() == Some(&Intent::Addons { after: operation.into() });
    Ok(is_left && !running::is_parked(&agent.host)?)
}

async fn bootstrap(agent: &Agent, back_up: bool) -> Result<Report> {
    match has_only_addons_left(agent, "bootstrap")? {
        true => ops::addons::finish(agent, "bootstrap", back_up).await,
        false => ops::bootstrap::run(agent, back_up).await,
    }
}

async fn join(agent: &Agent, ticket: Option<&Ticket>) -> Result<Report> {
    agent.claim_host()?;
    if ticket.is_some_and(|ticket| ticket.role == Role::Worker) || !ops::join::still_belongs(agent).await? {
        ops::join::run(agent, ticket).await
    } else if has_only_addons_left(agent, "join")? {
        ops::addons::finish(agent, "join", false).await
    } else {
        start(agent, "join").await
    }
}

/// Renews first, since a member whose certificates ran out while it was off cannot talk to its peers.
async fn start(agent: &Agent, operation: &'static str) -> Result<Report> {
    // Half of a rotation's files may be why a component does not start.
    let is_rotating = Lifecycle::read(&agent.host)?.intent() == Some(&Intent::Other(rotation::OPERATION.into()));
    let mut earlier = Report::idle(operation, "");
    if is_rotating && !running::is_parked(&agent.host)? {
        earlier = with_rotation(agent, earlier).await?;
    }
    let renewed = match ops::renew::run(agent, pki::Scope::Unfit).await {
        Err(error)
            if error.is::<Refusal>() || matches!(error.downcast_ref(), Some(pki::Problem::NeedsSigning { .. })) =>
        {
            events::warn(format!("no certificate was renewed: {error:#}"));
            Report::idle(operation, "")
        }
        other => other?,
    };
    let mut report = ops::start::run(agent, operation).await?;
    report.changed |= earlier.changed || renewed.changed;
    report.steps.splice(..0, earlier.steps.into_iter().chain(renewed.steps));
    Ok(report)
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
