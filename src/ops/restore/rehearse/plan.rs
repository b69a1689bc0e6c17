//! The steps of a rehearsal. They write only into its folder, and into the runtime's store of images.

use std::{
    cell::{OnceCell, RefCell},
    rc::Rc,
};

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::{programs::copy_programs, summary};
use crate::{
    archive::undo::Undo,
    backup::{self, SNAPSHOT_FILE},
    base::clock,
    config::Settings,
    driver::{Plan, Proposal, Recovery, Report, Step, Work},
    etcd::{
        snapshot::{self, Restore},
        throwaway::Throwaway,
    },
    fleet::Session,
    host::{FileLock, FileSet},
    kubeadm::static_pod::API_SERVER,
    node::{
        Agent,
        rehearsal::{self, Measured, Read, Rehearsal},
        target::Target,
    },
    ops::restore::download::Download,
    rehearsal::{DATA_DIR, check, configure},
    steps,
};

pub struct Prepared {
    pub agent: Agent,
    pub settings: Settings,
    pub target: Target,
    pub download: Download,
    /// So far.
    pub measured: Measured,
    pub undo: Option<Box<Undo>>,
}

/// What the steps hand on to each other.
#[derive(Default)]
struct Progress {
    lock: OnceCell<FileLock>,
    measured: RefCell<Measured>,
    read: RefCell<Read>,
}

pub fn plan(Prepared { agent, settings, target, download, measured, undo }: Prepared) -> Result<Proposal> {
    let progress = Rc::new(Progress { measured: measured.into(), ..Progress::default() });
    let rehearsal = Rehearsal {
        cluster: settings.cluster_name.clone(),
        kubernetes_version: settings.kubernetes_version,
        backup: download.entry.id.clone(),
        revision: snapshot::revision(download.snapshot())?,
        time: download.time().unwrap_or(download.entry.time),
        rehearsed: clock::now(),
        read: Read::default(),
        restore_time: summary::restore_time(measured),
    };
    let plan = Plan::new("rehearse")
        .then([begin(progress.clone())])
        .then([
            timed(steps::pull_images(), progress.clone(), |it| &mut it.pull_images),
            timed(unpack(), progress.clone(), |it| &mut it.unpack),
        ])
        .then([copy_programs()])
        .then([start_and_check(progress.clone(), rehearsal.revision)])
        .then([record(progress, rehearsal)]);
    // With no keys, nothing that uses this session can reach the cluster. The driver would tell it of each operation.
    let session = Session::new(&agent, settings, FileSet::new())?;
    let (backup, moment) = (Some(download.entry.id), download.moment);
    Ok(Proposal::unjournalled(plan, Work::toward(session, download.staging, target)).concluding(
        async move |work, result| {
            let report = Report { backup, moment, undo, ..result? };
            let rehearsal = if report.dry_run { None } else { Rehearsal::load(work.session.host())? };
            let done = rehearsal.as_ref().map(summary::text).unwrap_or_default();
            Ok(Report { rehearsal: rehearsal.map(Box::new), ..report.saying(done, "") })
        },
    ))
}

fn timed(step: Step, progress: Rc<Progress>, seconds: fn(&mut Measured) -> &mut f64) -> Step {
    Step::new(step.name, step.description.clone(), step.recovery.clone(), async move |work| {
        let began = Instant::now();
        step.perform(work).await?;
        *seconds(&mut progress.measured.borrow_mut()) = began.elapsed().as_secs_f64();
        Ok(())
    })
}

fn begin(progress: Rc<Progress>) -> Step {
    let description = "make the rehearsal's folder, and remove any earlier rehearsal";
    Step::new("begin-rehearsal", description, Recovery::Keep, async move |Work { session, .. }| {
        let lock = rehearsal::lock(session.host())?;
        rehearsal::clear(session.host(), progress.lock.get_or_init(|| lock))
    })
}

/// No client has seen this cluster, so the revision need not jump, and etcdctl can still read earlier ones.
fn unpack() -> Step {
    Step::new("unpack-snapshot", "turn the snapshot into the rehearsal's data", Recovery::Keep, async |work| {
        let restore = Restore {
            snapshot: &work.staging.path().join(SNAPSHOT_FILE),
            data_dir: &work.session.host().make_private_dir(DATA_DIR)?,
            name: Throwaway::NAME,
            peer_url: "https://127.0.0.1:2380",
            bump: 0,
            may_move: false,
        };
        snapshot::restore(&restore).await
    })
}

fn start_and_check(progress: Rc<Progress>, revision: i64) -> Step {
    let description = "start etcd and the API server with no network, and read every object";
    Step::new("check-rehearsal", description, Recovery::Keep, async move |work| {
        let host = work.session.host();
        configure(host, &work.target()?.pod(API_SERVER)?, encryption_config(work)?)?;
        let logs = format!("the rehearsal has failed, and the logs of its servers are in {}", rehearsal::DIR);
        let checked = check(host, revision).await.context(logs)?;
        let mut measured = progress.measured.borrow_mut();
        measured.start_etcd = checked.start_etcd.as_secs_f64();
        measured.start_api_server = checked.start_api_server.as_secs_f64();
        progress.read.replace(checked.read);
        Ok(())
    })
}

/// The one that a real restore would give the API server.
fn encryption_config(work: &Work) -> Result<Option<Vec<u8>>> {
    let target = work.target()?;
    let Some(path) = backup::named_by(&target.pod(API_SERVER)?.0, "encryption-provider-config") else {
        return Ok(None);
    };
    match target.files.get(&path).or(target.material.get(&path)) {
        Some(file) => Ok(Some(file.content.clone())),
        None => work.session.host().require(path).map(Some),
    }
}

fn record(progress: Rc<Progress>, rehearsal: Rehearsal) -> Step {
    Step::new("record-rehearsal", "record the result", Recovery::Keep, async move |Work { session, .. }| {
        let (read, restore_time) = (progress.read.take(), summary::restore_time(progress.measured.take()));
        Rehearsal { read, restore_time, rehearsed: clock::now(), ..rehearsal.clone() }.save(session.host())
    })
}
