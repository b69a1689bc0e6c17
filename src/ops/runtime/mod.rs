//! Upgrading the container runtime, runc and the CNI plugins that `apply` has installed.
//!
//! After containerd has restarted, the kubelet may restart any static pod at a moment of its own. So the control plane
//! is stopped first, in the order that clients notice least.

mod programs;

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    base::{events, refuse_unless, wait_for, within},
    config::{Role, Version},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    fleet::{Disruption, Session, outage, refusals},
    host::{File, Host},
    node::{Agent, Command, changes::Changes, delivered},
    remote::parcel::{NewRuntime, Receipts},
    steps,
    supply::Package,
};

const OPERATION: &str = "upgrade-runtime";
const CONTAINERD: &str = "containerd";
const START: Duration = Duration::from_secs(60);

pub async fn upgrade(agent: &Agent) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| {
        let session = Session::open(agent)?;
        let new: Rc<NewRuntime> =
            Rc::new(serde_json::from_slice(&agent.host.require(NewRuntime::path(delivered::LIST))?)?);
        let is_worker = session.settings.node.role == Role::Worker;
        let plan = if is_worker { plan_for_worker(&new) } else { plan_for_control_plane(&session, &new).await? };
        let plan = plan.then([commit(new)]).then([steps::uncordon()]);
        Ok(Proposal::unjournalled(plan, Work::new(session)?).saying("The container runtime is upgraded.", ""))
    })
    .await
}

fn restarts_containerd(new: &NewRuntime) -> bool {
    new.packages.contains_key(&Package::Containerd)
}

fn plan_for_worker(new: &Rc<NewRuntime>) -> Plan {
    Plan::new(OPERATION).then(restarts_containerd(new).then(steps::drain)).then([replace(new.clone())])
}

async fn plan_for_control_plane(session: &Session, new: &Rc<NewRuntime>) -> Result<Plan> {
    let cluster = session.lock_if_held("upgrade").await?.held()?.clone();
    // A runtime that fails may take this host's member with it.
    refuse_unless!(cluster.unhealthy_members().is_empty(), refusals::not_serving(&cluster.unhealthy_members()));
    if !restarts_containerd(new) {
        return Ok(Plan::new(OPERATION).then([replace(new.clone())]));
    }
    outage(&cluster, true, true).into_iter().for_each(events::warn);
    let pods = steps::own_pods(session.host());
    Ok(Plan::new(OPERATION)
        .then(session.own_member(&cluster).map(|own| steps::hand_over(own.into())))
        .then([replace_while_stopped(new.clone(), pods.clone())])
        .then([steps::confirm_stable(pods, false)]))
}

fn replace(new: Rc<NewRuntime>) -> Step {
    Step::new("replace-runtime", "install the new programs, and try them", Recovery::Keep, async move |work| {
        start_new_or_old(&work.session, &new).await
    })
}

/// The pods start again with whichever runtime works.
fn replace_while_stopped(new: Rc<NewRuntime>, pods: BTreeSet<String>) -> Step {
    let description = "stop the control plane, install and try the new programs, and start it again";
    Step::new("replace-runtime", description, Recovery::Keep, async move |Work { session, .. }| {
        let mut replaced = Ok(());
        let install = async || {
            replaced = start_new_or_old(session, &new).await;
            Ok(())
        };
        let changes = Changes { restart: pods.clone(), ..Changes::default() };
        let swapped = steps::swap_files(session, &changes, Disruption::Restart, install).await;
        if swapped.is_err() {
            return replaced.and(swapped);
        }
        let started = steps::wait_for_pods(session, &Vec::from_iter(pods.clone())).await;
        replaced.and(started)
    })
}

async fn start_new_or_old(session: &Session, new: &NewRuntime) -> Result<()> {
    let Err(error) = start_new(session, new).await else { return Ok(()) };
    let log = session.host().services()?.log(CONTAINERD, 8).await.unwrap_or_default();
    match go_back(session).await {
        Ok(()) => bail!("the new container runtime does not work, and the old one runs again: {error:#}\n{log}"),
        Err(second) => bail!("neither the new container runtime ({error:#}) nor the old one works: {second:#}\n{log}"),
    }
}

async fn start_new(session: &Session, new: &NewRuntime) -> Result<()> {
    programs::replace(session.host(), new)?;
    if let Some(version) = new.packages.get(&Package::Containerd) {
        restart(session, version.parse().ok()).await?;
    }
    session.runtime().await?.try_sandbox().await.context("it cannot start a pod")
}

/// The version that runs counts, and not that of the file.
async fn restart(session: &Session, wanted: Option<Version>) -> Result<()> {
    session.host().services()?.restart(CONTAINERD).await?;
    wait_for("the container runtime", START, async || {
        let (_, running) = session.runtime().await?.identify().await?.context("it has no CRI")?;
        ensure!(
            wanted.is_none() || running == wanted,
            "it says that it is {}",
            running.map_or("unknown".into(), |it| it.to_string())
        );
        Ok(())
    })
    .await
}

async fn go_back(session: &Session) -> Result<()> {
    programs::put_back(session.host())?;
    restart(session, None).await?;
    programs::forget_old(session.host())
}

fn record(host: &Host, new: &NewRuntime) -> Result<()> {
    let mut packages = Receipts::parse(&host.require(Receipts::PATH)?)?.packages;
    packages.extend(new.packages.clone());
    host.write(Receipts::PATH, &File::private(Receipts::encode(packages)?)).map(drop)
}

fn commit(new: Rc<NewRuntime>) -> Step {
    Step::new("commit-runtime", "delete the old programs", Recovery::Keep, async move |Work { session, .. }| {
        record(session.host(), &new)?;
        programs::forget_old(session.host())
    })
}

/// For a host that has lost power in the middle of an upgrade.
pub async fn undo_if_broken(agent: &Agent) -> Result<()> {
    if agent.options.dry_run || !programs::has_old(&agent.host).unwrap_or(false) {
        return Ok(());
    }
    agent.claim_host()?;
    let session = Session::open(agent)?;
    let works = async || within(START, async { session.runtime().await?.try_sandbox().await }).await;
    if let Err(error) = wait_for("the container runtime", START / 2, works).await {
        events::warn(format!("going back to the container runtime from before an interrupted upgrade: {error:#}"));
        agent.note_change();
        go_back(&session).await?;
    }
    Ok(())
}
