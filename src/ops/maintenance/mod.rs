//! `maintenance`: taking one host out of service and back, with a permit that outlasts the host.

mod own_steps;
mod shutdown;

use std::time::Duration;

use anyhow::{Context, Result};

pub use self::shutdown::hand_over;
use crate::{
    base::{Refusal, events, refuse, refuse_unless, wait_for},
    config::{Role, paths},
    driver::{Plan, Proposal, Report, Work, drive, report_step},
    etcd::Cluster,
    fleet::{Diagnosis, Disruption, Session, refusals},
    host::{
        Host,
        process::{self, Run},
    },
    node::{
        Agent, Command,
        maintenance::{self, End, Maintenance},
        running,
    },
    remote::questions::Readiness,
    steps,
};

const OPERATION: &str = "maintenance";
const OWNERS_COMMAND: Duration = Duration::from_hours(2);

/// A worker that has joined by ticket has no config.
fn open(agent: &Agent) -> Result<Session> {
    refuse_unless!(agent.host.exists(paths::KUBELET_CONF)?, refusals::not_installed());
    let session = Diagnosis::find(agent)?.session;
    if session.settings.node.role == Role::Worker { Ok(session) } else { Session::on_control_plane(agent, OPERATION) }
}

/// The host's service, or a timer's command, may be at work.
pub async fn await_host(agent: &Agent) -> Result<()> {
    match agent.claim_host() {
        Err(error) if error.is::<Refusal>() => {
            wait_for("the other agent on this host", Duration::from_mins(15), async || agent.claim_host()).await
        }
        claimed => claimed,
    }
}

pub async fn begin(agent: &Agent, accepts_lost_quorum: bool) -> Result<Report> {
    await_host(agent).await?;
    drive(agent, Command::Unjournalled, async |_| {
        let session = open(agent)?;
        let (local, name) = (session.local()?, session.settings.node.name.clone());
        if let Some(intent) = local.intent() {
            refuse!("`agent {}` was interrupted here; first {}", intent.command(), intent.remedy());
        }
        let done = format!("{name} is in maintenance until `agent maintenance end`.");
        let has_begun = Maintenance::load(&agent.host)?.is_some();
        if has_begun && local.parked && !local.started {
            return Ok(Proposal::idle(OPERATION, done));
        }
        let mut plan = Plan::new(OPERATION).then((!has_begun).then(own_steps::mark_host));
        if session.settings.node.role == Role::Worker {
            plan = plan.then([own_steps::mark_node()]).then([steps::drain()]);
        } else {
            let cluster = session.lock_if_held(OPERATION).await?.held()?.clone();
            let own =
                session.own_member(&cluster).context("this host is no longer a member of etcd; run `agent join`")?;
            let disruption = check_others(&session, &cluster, own.id, accepts_lost_quorum).await?;
            // A drain can take minutes, in which backups need the lock. The permit keeps the other members up.
            plan = plan
                .then([own_steps::take_permit()])
                .then([steps::unlock()])
                .then([own_steps::mark_node()])
                .then([steps::drain()])
                .then([own_steps::lock()])
                .then([steps::hand_over(own.into())])
                .then([steps::confirm_safe(own, disruption)])
                .then([own_steps::stop(disruption)]);
        }
        Ok(Proposal::unjournalled(plan, Work::new(session)?).saying(done, ""))
    })
    .await
}

async fn check_others(session: &Session, cluster: &Cluster, own: u64, accepts_lost_quorum: bool) -> Result<Disruption> {
    for other in cluster.members.iter().filter(|member| member.id != own) {
        refuse_unless!(other.is_serving(), refusals::not_serving(&[other.label().into()]));
        let is_ready = session.api_of([other].into_iter()).await.is_ok();
        let problem = format!("the API server of {} is not ready; see `agent status`", other.label());
        refuse_unless!(is_ready, Refusal::temporary(problem));
    }
    if cluster.survives_stopping(own) {
        return Ok(Disruption::Stop);
    }
    refuse_unless!(
        accepts_lost_quorum,
        "with fewer than three control-plane hosts, the API is down for as long as this one is; pass --lose-quorum"
    );
    Ok(Disruption::Restart)
}

/// After the host has been started.
pub async fn end(agent: &Agent) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| {
        let session = open(agent)?;
        let was_ready = Maintenance::load(&agent.host)?.is_some_and(|it| it.was_ready);
        let is_member = session.settings.node.role == Role::ControlPlane;
        let plan = Plan::new(OPERATION)
            .then([own_steps::await_node(was_ready)])
            .then([steps::uncordon()])
            .then(is_member.then(own_steps::return_permit))
            .then([own_steps::unmark_node()])
            .then([own_steps::unmark_host()]);
        let done = format!("{} is back in service.", session.settings.node.name);
        Ok(Proposal::unjournalled(plan, Work::new(session)?).saying(done, ""))
    })
    .await
}

/// Also if only the cluster knows of it, as after the host's disk was lost.
pub async fn has_begun(agent: &Agent) -> Result<bool> {
    let session = open(agent)?;
    let own = &session.settings.node;
    if Maintenance::load(&agent.host)?.is_some() {
        return Ok(true);
    }
    let is_marked = session.any_api().await?.node(&own.name).await?.is_some_and(|node| node.turn.is_some());
    if is_marked || own.role == Role::Worker {
        return Ok(is_marked);
    }
    Ok(session.permits(&session.held_cluster().await?).await?.iter().any(|permit| permit.member == own.etcd_name))
}

pub async fn run_owners_command(host: &Host, command: &str) -> Result<()> {
    report_step("run", "run the command of --run", async {
        let mut shell = host.command("sh")?;
        shell
            .args(["-c", &format!("exec 2>&1\n{command}")])
            .env("HOME", "/root")
            .env("DEBIAN_FRONTEND", "noninteractive");
        let output = shell.capture(OWNERS_COMMAND).await?;
        let said = process::tail(&output.stdout, 15);
        anyhow::ensure!(output.status.success(), "the command of --run has failed ({}):\n{said}", output.status);
        said.lines().last().into_iter().for_each(events::note);
        Ok(())
    })
    .await
}

/// It returns first, so that the caller hears of it. From now on the host's service ends the maintenance.
pub async fn reboot(host: &Host) -> Result<()> {
    let mut own = Maintenance::load(host)?.context("this host is not in maintenance")?;
    own.end = End::AfterReboot;
    own.save(host)?;
    report_step("reboot", "reboot", async { host.services()?.reboot_soon().await }).await
}

pub async fn readiness(agent: &Agent) -> Result<Readiness> {
    let (host, session) = (&agent.host, open(agent)?);
    let own = Maintenance::load(host)?;
    let cluster = if running::is_started(host)? { session.cluster().await.ok() } else { None };
    Ok(Readiness {
        leads_etcd: cluster.is_some_and(|cluster| session.own_member(&cluster).is_some_and(|own| own.is_leader())),
        cluster: Diagnosis::find(agent)?.has_config.then(|| session.settings.cluster_name.clone()),
        node: session.settings.node.name.clone(),
        end: own.as_ref().map(|it| it.end),
        has_rebooted: own.map_or(Ok(false), |it| it.has_rebooted(host))?,
        is_reboot_required: maintenance::is_reboot_required(host).await?,
        due_for: host.read(maintenance::DUE)?.map(|file| String::from_utf8_lossy(&file.content).trim().into()),
    })
}
