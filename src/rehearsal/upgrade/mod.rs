//! The rehearsal of an upgrade: the target's etcd and control plane, with their real flags, on a copy of the data.

mod findings;
mod programs;
mod root;
mod stored;
mod writes;

use std::{cell::Cell, net::IpAddr, path::Path, time::Duration};

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;
use tokio::time::sleep;

pub use self::findings::{Concern, Finding};
use self::{
    findings::Findings,
    programs::Programs,
    root::{OWN, Root},
    stored::Stored,
    writes::Writes,
};
use super::{
    isolation::{add_addresses, without_network},
    objects::{self, Custom},
};
use crate::{
    base::{first_line, simulated, task},
    cluster::{Api, Credentials, kinds, kinds::Kind, probe},
    config::Endpoint,
    etcd::{
        data,
        snapshot::{self, Restore},
    },
    fleet::Session,
    host::{FileSet, Staging, memory},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, CORE, ETCD, SCHEDULER, StaticPod},
    node::target::Target,
    pki,
};

const DATA: &str = "/rehearsal/data";
/// With less available, the rehearsal stops, so that the living control plane keeps its memory.
const RESERVE: u64 = 256 << 20;
/// For the controllers' first writes.
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Seen {
    pub findings: Vec<Finding>,
    pub objects: usize,
    /// What the new programs have written or deleted.
    pub writes: Vec<String>,
    /// Custom resources that need their conversion webhook.
    pub unread: Vec<String>,
    /// Of the kinds that the cluster serves today, the versions that the target does not.
    pub going: Vec<Kind>,
    pub peak_memory: u64,
    /// Then the controller manager and the scheduler were not started.
    pub has_failed_lists: bool,
}

/// What the rehearsal of a database of that size needs to find available. docs/figures.md has the measurements.
pub fn memory_needed(database: u64) -> u64 {
    RESERVE + (512 << 20) + 5 * database
}

/// `today` are the kinds that the cluster serves, in every version.
pub async fn rehearse(
    session: &Session,
    target: &Target,
    staging: &Staging,
    etcd_url: &str,
    today: Vec<Kind>,
) -> Result<Seen> {
    simulated!(rehearse_upgrade());
    let (host, settings) = (session.host(), &session.settings);
    let planned = FileSet::from_iter(target.material.clone().into_iter().chain(target.files.clone()));
    let pods = CORE.iter().map(|name| target.pod(name)).collect::<Result<Vec<_>>>()?;
    let root = Root::make(staging.path().join("rehearsal"), host, settings, &pods, &planned)?;
    let own = root.path(OWN);
    let copy_program = async |(name, pod): (&'static str, &StaticPod)| {
        let image = pod.images().next().unwrap_or_default();
        host.program_of_image(&settings.node.cri_socket, image, name, staging, &own).await
    };
    let prefix = target.pod(API_SERVER)?.etcd_prefix();
    let (stored, _) = tokio::try_join!(
        copy_data(session, etcd_url, &root, prefix),
        try_join_all(CORE.into_iter().zip(&pods).map(copy_program))
    )?;
    let node = &settings.node;
    let stage = Stage {
        etcd: lone_etcd(session, target.pod(ETCD)?),
        api_server: audited_api_server(session, target.pod(API_SERVER)?, &root)?,
        controller_manager: without_nodes(unelected(target.pod(CONTROLLER_MANAGER)?)),
        scheduler: unelected(target.pod(SCHEDULER)?),
        addresses: [Some(node.address), node.second_address, settings.virtual_ip].into_iter().flatten().collect(),
        endpoint: settings.local_api(),
        identity: session.api_identity()?.clone(),
        root,
        stored,
        today,
    };
    without_network(async move || stage.play().await).await
}

async fn copy_data(session: &Session, etcd_url: &str, root: &Root, prefix: String) -> Result<Stored> {
    let (settings, file) = (&session.settings, root.path(Path::new(OWN).join("snapshot.db")));
    session.etcd()?.save_snapshot(etcd_url, &file).await?;
    let restore = Restore {
        snapshot: &file,
        data_dir: &root.path(DATA),
        name: &settings.node.etcd_name,
        peer_url: &settings.etcd_peer_url(),
        bump: 0,
        may_move: false,
    };
    let same = file.clone();
    let (restored, stored) =
        tokio::join!(snapshot::restore(&restore), task::blocking(move || Stored::read(&same, &prefix)));
    std::fs::remove_file(&file)?;
    restored.and(stored?)
}

fn lone_etcd(session: &Session, mut pod: StaticPod) -> StaticPod {
    let member = format!("{}={}", session.settings.node.etcd_name, session.settings.etcd_peer_url());
    pod.set_flag("data-dir", Some(DATA));
    pod.set_flag("wal-dir", None);
    pod.set_flag("initial-cluster", Some(&member));
    // The living etcd may need the same disk.
    pod.set_flag("unsafe-no-fsync", Some("true"));
    pod
}

fn audited_api_server(session: &Session, mut pod: StaticPod, root: &Root) -> Result<StaticPod> {
    if pod.flag("etcd-servers").is_some_and(|servers| servers.contains(',')) {
        pod.set_flag("etcd-servers", Some(&session.settings.etcd_client_url()));
    }
    writes::audit(&mut pod, root)?;
    Ok(pod)
}

/// The copy has the lease of the living leader.
fn unelected(mut pod: StaticPod) -> StaticPod {
    pod.set_flag("leader-elect", Some("false"));
    pod
}

/// No kubelet reports to the copy, so every Node would be taken for dead.
fn without_nodes(mut pod: StaticPod) -> StaticPod {
    let others = pod.flag("controllers").unwrap_or("*").split(',');
    let others = Vec::from_iter(others.filter(|name| !name.replace('-', "").starts_with("nodelifecycle"))).join(",");
    pod.set_flag("controllers", Some(&format!("-node-lifecycle-controller,{others}")));
    pod
}

/// All that the isolated thread needs.
struct Stage {
    root: Root,
    etcd: StaticPod,
    api_server: StaticPod,
    controller_manager: StaticPod,
    scheduler: StaticPod,
    addresses: Vec<IpAddr>,
    endpoint: Endpoint,
    identity: pki::Identity,
    stored: Stored,
    today: Vec<Kind>,
}

impl Stage {
    async fn play(self) -> Result<Seen> {
        add_addresses(&self.addresses).await?;
        let api = Api::new(&self.endpoint, &Credentials::Certificate(&self.identity)).await?;
        let api = api.with_limit(objects::PAGE_LIMIT);
        self.root.enter()?;
        let database = std::fs::metadata(data::database(DATA.as_ref()))?.len();
        let (programs, found, peak, mut writes) =
            (Programs::for_database(database), Findings::default(), Cell::new(0), Writes::open()?);
        let seen = tokio::select! {
            seen = Box::pin(self.start_and_read(&programs, &api, &found)) => seen,
            stopped = guard_memory(&programs, &peak) => stopped,
            failed = follow(&mut writes, &api, &found) => failed,
        };
        programs.stop().await;
        writes.follow(&api, &found).await?;
        Ok(Seen { findings: found.take(), writes: writes.summary(), peak_memory: peak.get(), ..seen? })
    }

    async fn start_and_read(&self, programs: &Programs, api: &Api, found: &Findings) -> Result<Seen> {
        let serves = async || api.text("/livez/autoregister-completion").await.map(drop);
        if !programs.start(self.etcd.clone(), found, async || is_ready(&self.etcd).await).await?
            || !programs.start(self.api_server.clone(), found, serves).await?
        {
            return Ok(Seen::default());
        }
        // A server that cannot decode an object may never get ready, and would not say why.
        let seen = match self.read(api, found).await {
            Err(_) if programs.complaint(API_SERVER).is_some() => Seen::default(),
            seen => seen?,
        };
        // The controllers would wait for such objects too.
        if seen.has_failed_lists {
            return Ok(seen);
        }
        match programs.wait(API_SERVER, async || api.text("/readyz").await.map(drop)).await {
            Ok(()) => self.run_controllers(programs, found).await?,
            Err(_) if programs.complaint(API_SERVER).is_some() => {}
            Err(error) => found.add(Concern::Start, format!("{API_SERVER} does not get ready: {}", first_line(&error))),
        }
        for (name, complaint) in CORE.into_iter().filter_map(|name| Some((name, programs.complaint(name)?))) {
            found.add(Concern::Start, format!("{name} has ended: {complaint}"));
        }
        Ok(seen)
    }

    async fn read(&self, api: &Api, found: &Findings) -> Result<Seen> {
        let read = objects::read_all(api).await?;
        for (name, error) in &read.failures {
            found.add(Concern::UnreadObjects, format!("{name} cannot be read: {}", first_line(error)));
        }
        let ((served, aggregated), customs) = (kinds::in_every_version(&api.client()).await?, Custom::all(api).await?);
        self.stored.unserved(&served, &self.today).into_iter().for_each(|text| found.add(Concern::UnreadObjects, text));
        let stays = |kind: &Kind| {
            served.iter().any(|it| it.collection() == kind.collection())
                || aggregated.contains(&kind.resource.api_version)
                || customs.iter().any(|custom| custom.defines(kind))
        };
        Ok(Seen {
            objects: read.count,
            has_failed_lists: !read.failures.is_empty(),
            unread: read.need_webhook.into_iter().map(|(name, _)| name).collect(),
            going: self.today.iter().filter(|kind| !stays(kind)).cloned().collect(),
            ..Seen::default()
        })
    }

    async fn run_controllers(&self, programs: &Programs, found: &Findings) -> Result<()> {
        let has_controllers = async || {
            let Some((origin, _)) = self.controller_manager.probe() else { return Ok(()) };
            ensure!(probe(&origin, "/healthz?verbose").await?.contains("-controller"), "it has no controller yet");
            Ok(())
        };
        tokio::try_join!(
            programs.start(self.controller_manager.clone(), found, has_controllers),
            programs.start(self.scheduler.clone(), found, async || is_ready(&self.scheduler).await),
        )?;
        sleep(SETTLE).await;
        Ok(())
    }
}

async fn is_ready(pod: &StaticPod) -> Result<()> {
    let Some((origin, path)) = pod.probe() else { return Ok(()) };
    probe(&origin, &path).await.map(drop)
}

/// Returns only with an error.
async fn guard_memory(programs: &Programs, peak: &Cell<u64>) -> Result<Seen> {
    loop {
        peak.set(peak.get().max(programs.memory()));
        if memory::available().is_some_and(|available| available < RESERVE) {
            bail!("it was stopped at {} MiB, since this host's memory is running out", peak.get() >> 20);
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Returns only with an error.
async fn follow(writes: &mut Writes, api: &Api, found: &Findings) -> Result<Seen> {
    loop {
        writes.follow(api, found).await?;
        sleep(Duration::from_millis(200)).await;
    }
}
