//! What the agent's calls to the outside reach under the simulator. `simulated!` marks each such call.

use std::{
    ffi::OsStr,
    io,
    net::IpAddr,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Output},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{Method, StatusCode};
use jiff::Timestamp;
use serde_json::Value;
use tokio::{task::JoinHandle, time::sleep};

use super::{
    clients::{Client, TOKEN_REVIEWS},
    disk,
    events::OTHER_ENDPOINT,
    world::{ENDPOINT, Fault, Happening, Phase, When, World, with},
};
use crate::{
    backup::restic,
    base::{
        events::{Event, State},
        within,
    },
    cluster::{Answer, Api, Credentials},
    config::{Endpoint, paths},
    etcd::{
        data::{self, Data},
        lock,
        request::{Reply, Request},
        snapshot,
        survey::Sighting,
    },
    host::{Container, Disk, Host, Runtime, network::Port},
    kubeadm::static_pod::API_SERVER,
};

const LATENCY: Duration = Duration::from_millis(1);
const REFUSED: &str = "Connection refused (os error 111)";

/// One process of the agent, by its place in `World::runs`.
#[derive(Clone, Copy)]
pub struct Edge(pub usize);

/// The payload of the unwinding that ends a process where it stands.
pub struct Killed;

tokio::task_local! {
    static EDGE: Edge;
}

/// What a connection to a port finds.
enum Reached {
    Listener(usize),
    Refused,
    Nothing,
}

impl Edge {
    pub fn current() -> Option<Self> {
        EDGE.try_with(|edge| *edge).ok()
    }

    pub async fn scope<F: Future>(self, process: F) -> F::Output {
        EDGE.scope(self, process).await
    }

    pub(super) fn with<T>(self, look: impl FnOnce(&mut World, usize) -> T) -> T {
        with(|world| look(world, world.runs[self.0].machine))
    }

    /// Every request takes a moment, in which the world goes on.
    pub(super) async fn request<T>(self, serve: impl FnOnce(&mut World, usize) -> T) -> T {
        sleep(LATENCY).await;
        while with(|world| world.runs[self.0].is_suspended) {
            sleep(Duration::from_secs(1)).await;
        }
        with(World::advance);
        self.with(serve)
    }

    /// Strikes if this is the moment of the run's fault.
    pub fn pass(self, moment: When) {
        let is_killed = self.with(|world, own| match world.runs[self.0].fault.take_if(|(when, _)| *when == moment) {
            None => false,
            Some((_, Fault::Kill)) => true,
            Some(suspension @ (_, Fault::SuspendFor(..))) => {
                (world.runs[self.0].is_suspended, world.runs[self.0].fault) = (true, Some(suspension));
                false
            }
            Some((_, Fault::Happens(happening))) => {
                world.happen(happening);
                [Happening::Off(own), Happening::Reboot(own), Happening::LoseDisk(own)].contains(&happening)
            }
        });
        if is_killed {
            std::panic::resume_unwind(Box::new(Killed));
        }
    }

    /// After each call that has had an effect. Taking the lock is one, and is no change that an operator would see.
    pub(super) fn effect(self, is_change: bool) {
        let count = with(|world| {
            let run = &mut world.runs[self.0];
            run.has_changed |= is_change;
            run.effects += 1;
            run.effects
        });
        self.pass(When::Effect(count));
    }

    // The process

    pub fn now(self) -> Timestamp {
        self.with(|world, own| world.clock(own))
    }

    pub fn spawn(self, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        tokio::spawn(EDGE.scope(self, work))
    }

    /// On this thread, so that the order of events follows from the seed alone.
    pub fn blocking<T: Send + 'static>(self, work: impl FnOnce() -> T) -> JoinHandle<T> {
        tokio::spawn(std::future::ready(work()))
    }

    pub fn event(self, event: Event) {
        with(|world| world.runs[self.0].log.push(serde_json::to_string(&event).unwrap()));
        let Event::Step { step, state, .. } = event else { return };
        if state == State::Started {
            let count = with(|world| {
                world.write();
                world.check_step(self.0, step);
                world.runs[self.0].steps.push(step);
                world.runs[self.0].steps.len()
            });
            self.pass(When::NthStep(count));
        }
        self.pass(When::Step(step, state));
    }

    // The disk

    /// Only the kubelet's folder has links, and looking for others would take a third of the time.
    pub fn locate(self, host: &Host, path: &Path) -> Result<PathBuf> {
        if path.starts_with("/var/lib/kubelet/pki") {
            return Ok(safe_path::scoped_join(host.root(), path)?);
        }
        Ok(host.root().join(path.strip_prefix("/").unwrap_or(path)).components().collect())
    }

    pub fn sync_content(self) -> io::Result<()> {
        self.with(
            |world, own| if world.machines[own].is_disk_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) },
        )
    }

    pub fn sync_parent(self, path: &Path) -> io::Result<()> {
        let is_scratch = self.with(|world, own| {
            let (machine, state) = (&mut world.machines[own], Path::new(paths::STATE));
            // A kill can come between the two syncs of a move.
            if [paths::MANIFESTS, paths::PARKED, paths::PARKED_OTHERS]
                .iter()
                .any(|dir| path.starts_with(machine.path(dir)))
            {
                machine.manifests = None;
            }
            path == machine.path(state)
                || ["staging", "kubelet-guard"].iter().any(|dir| path.starts_with(machine.path(state.join(dir))))
        });
        if !is_scratch {
            self.effect(true);
        }
        Ok(())
    }

    pub fn disk(self) -> Result<Disk> {
        let free_bytes = self.with(|world, own| if world.machines[own].is_disk_full { 0 } else { 1 << 40 });
        Ok(Disk { bytes: 1 << 40, free_bytes, ..Disk::default() })
    }

    pub fn adjust_reserve(self) -> Result<()> {
        Ok(())
    }

    // The network

    pub fn default_addresses(self) -> (Option<IpAddr>, Option<IpAddr>) {
        (self.with(|world, own| world.machines[own].address.parse().ok()), None)
    }

    pub fn is_own_address(self, address: IpAddr) -> bool {
        self.default_addresses().0 == Some(address)
    }

    pub fn has_visitor(self) -> Result<bool> {
        Ok(self.with(|world, own| !world.machines[own].is_cut))
    }

    pub fn block_port(self, port: Option<u16>) -> Result<()> {
        self.with(|world, own| world.machines[own].blocked_port = port);
        Ok(())
    }

    /// No simulated host holds a virtual IP.
    pub fn give_up_address(self, _address: IpAddr) -> Result<()> {
        Ok(())
    }

    /// The endpoint leads to any API server that is ready.
    async fn connect(self, server: &Endpoint) -> Reached {
        self.request(|world, own| {
            if world.runs[self.0].is_rehearsal() && server.host != world.machines[own].address {
                world.violate(format!("a rehearsal has contacted {}", server.host));
            }
            // Whoever restores to a new endpoint also moves the load balancer there.
            let is_moved = server.host == OTHER_ENDPOINT && world.has_applied(OTHER_ENDPOINT);
            if (server.host == ENDPOINT || is_moved) && !world.machines[own].is_cut {
                let is_behind_it = |index: &usize| {
                    let machine = &world.machines[*index];
                    machine.blocked_port.is_none() && world.reach(own, &machine.address).is_some()
                };
                let ready =
                    (0..world.machines.len()).filter(is_behind_it).find(|index| world.ready_api(*index).is_some());
                return ready.map_or(Reached::Refused, Reached::Listener);
            }
            match world.reach(own, &server.host) {
                Some(machine) if machine != own && world.machines[machine].blocked_port == Some(server.port) => {
                    Reached::Nothing
                }
                Some(machine) if world.listens(machine, server.port) => Reached::Listener(machine),
                Some(_) => Reached::Refused,
                None => Reached::Nothing,
            }
        })
        .await
    }

    /// The host that has accepted the connection.
    pub(super) async fn dial(self, url: &str) -> Result<(usize, u16)> {
        let server: Endpoint = url.split("//").last().unwrap_or(url).parse().map_err(anyhow::Error::msg)?;
        match self.connect(&server).await {
            Reached::Listener(machine) => Ok((machine, server.port)),
            Reached::Refused => bail!(REFUSED),
            Reached::Nothing => {
                sleep(Duration::from_secs(2)).await;
                bail!("the connection timed out")
            }
        }
    }

    pub async fn probe(self, server: &Endpoint, limit: Duration) -> Port {
        match self.connect(server).await {
            Reached::Listener(_) => Port::Open,
            Reached::Refused => Port::Closed,
            Reached::Nothing => {
                sleep(limit).await;
                Port::Silent
            }
        }
    }

    pub async fn presented(self, server: &Endpoint) -> Result<Vec<u8>> {
        let (index, port) = self.dial(&server.url()).await?;
        let certificate = with(|world| {
            let machine = &world.machines[index];
            let of_pod = machine.pods.values().find_map(|pod| pod.certificates.get(&port).cloned());
            of_pod.or_else(|| machine.kubelet.as_ref()?.certificate.clone())
        });
        Ok(pem::parse(certificate.context("it has no certificate")?.content)?.into_contents())
    }

    pub async fn accepts_client(self, server: &Endpoint, chain: &[u8]) -> Result<bool> {
        let (machine, _) = self.dial(&server.url()).await?;
        Ok(with(|world| world.etcd_accepts(machine, chain)))
    }

    // etcd

    /// Waits for the member to be able to answer, as a request does.
    pub(super) async fn await_member<T>(
        self,
        url: &str,
        limit: Duration,
        answer: impl Fn(&World, usize) -> Option<T>,
    ) -> Result<T> {
        let waiting = async {
            loop {
                let (machine, _) = self.dial(url).await?;
                if let Some(found) = with(|world| answer(world, machine).filter(|_| !world.is_stalled(machine))) {
                    return anyhow::Ok(found);
                }
                sleep(Duration::from_millis(500)).await;
            }
        };
        within(limit, waiting).await
    }

    pub async fn sight(self, url: &str, patience: Duration) -> Result<Sighting> {
        let at_once = |world: &World, machine| {
            world.sighting(machine, url).filter(|it| it.member.learner || it.member.is_serving())
        };
        match self.await_member(url, patience, at_once).await {
            Err(error) if error.to_string() != REFUSED => {
                self.await_member(url, Duration::from_millis(700), |world, machine| world.sighting(machine, url)).await
            }
            answered => answered,
        }
    }

    pub async fn etcd_call(self, url: &str, certificate: &[u8], request: &Request) -> Result<Reply> {
        let serving =
            |world: &World, machine| Some((machine, world.serving(machine).and(world.machines[machine].member)?));
        let (machine, member) = self.await_member(url, request.limit().min(Duration::from_secs(10)), serving).await?;
        ensure!(with(|world| world.etcd_accepts(machine, certificate)), "tls: unknown certificate authority");
        let reply = with(|world| world.serve(member, request))?;
        match request {
            Request::Hash(_)
            | Request::Get(_)
            | Request::List(_)
            | Request::Page { .. }
            | Request::RenewLease(_)
            | Request::ListRoles => {}
            Request::GrantLease { .. } | Request::RevokeLease(_) | Request::AddRole(_) | Request::DeleteRole(_) => {
                self.effect(false)
            }
            Request::Put { key, .. } => self.effect(key != lock::KEY && reply == Reply::Done),
            _ => self.effect(true),
        }
        Ok(reply)
    }

    pub async fn save_snapshot(self, url: &str, path: &Path) -> Result<snapshot::Digest> {
        let member = |world: &World, machine: usize| world.machines[machine].member;
        let member = self.await_member(url, Duration::from_secs(5), member).await?;
        let log = with(|world| world.copy_of(member));
        with(|world| world.runs[self.0].snapshot = Some((member.cluster, log.last_write())));
        self.sync_content()?;
        disk::write_snapshot(path, &log)
    }

    pub fn replay(self, data_dir: &Path, snapshot: &Path) -> Result<()> {
        let Data::Of(owner) = data::inspect(&Host::open(data_dir)?, Path::new("/"))? else { bail!("there is no log") };
        snapshot::revision(data::database(data_dir))?;
        disk::write_snapshot(snapshot, &with(|world| world.copy_of(owner))).map(drop)
    }

    // Kubernetes

    pub fn api(self, url: &str, credentials: &Credentials) -> Result<Api> {
        let certificate = match credentials {
            Credentials::Certificate(own) | Credentials::Probe(own) => Some(own.cert.clone()),
            _ => None,
        };
        Ok(Api::detached(url, certificate))
    }

    pub async fn api_request(
        self,
        url: &str,
        client: Client<'_>,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Answer> {
        let (machine, port) = self.dial(url).await.map_err(|error| anyhow!("{url}: {error}"))?;
        let (status, answer) = with(|world| match world.api_server_accepts(machine, client) {
            true => world.answer(machine, port, method, path, body),
            false => (StatusCode::UNAUTHORIZED, Value::Null),
        });
        if method != Method::GET
            && status.is_success()
            && !path.ends_with("/events")
            && !path.ends_with("dryRun=All")
            && !path.ends_with("/token")
            && path != TOKEN_REVIEWS
        {
            self.effect(true);
        }
        let time = with(|world| world.clock(machine));
        let date = jiff::fmt::rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&time).ok();
        Ok(Answer { status, date, body: answer.to_string().into() })
    }

    // The container runtime

    pub fn runtime(self, host: &Host, node: &str) -> Result<Runtime> {
        Ok(Runtime::detached(host, node))
    }

    pub async fn container(self, pod: &str) -> Result<Option<Container>> {
        let pod = self.request(|world, own| world.machines[own].pods.get(pod).cloned()).await;
        let clock_error = self.with(|world, own| world.machines[own].clock_error);
        Ok(pod.map(|pod| Container {
            id: pod.id.to_string(),
            running: pod.phase == Phase::Running,
            exited: pod.phase == Phase::Exited,
            image: pod.manifest.images().collect(),
            created: pod.since + clock_error,
            restarts: 0,
            follows_crash: false,
        }))
    }

    pub fn container_log(self, pod: &str) -> Result<String> {
        Ok(format!("{pod} has no log in the simulator"))
    }

    async fn change_pods(self, change: impl FnOnce(&mut World, usize)) -> Result<()> {
        self.request(|world, own| world.guarding_quorum(self.0, |world| change(world, own))).await;
        self.effect(true);
        Ok(())
    }

    pub async fn stop_pod(self, pod: &str) -> Result<()> {
        if pod == API_SERVER {
            sleep(Duration::from_secs(3)).await;
        }
        self.change_pods(|world, own| world.end_pod(own, pod)).await
    }

    pub async fn remove_pod(self, pod: &str) -> Result<()> {
        self.change_pods(|world, own| world.remove_pod(own, pod)).await
    }

    pub async fn remove_all_pods(self) -> Result<()> {
        self.change_pods(World::remove_all_pods).await
    }

    pub fn own_pod(self) -> Result<Option<String>> {
        Ok(None)
    }

    pub fn identify_runtime(self) -> Result<Option<(String, Option<crate::config::Version>)>> {
        Ok(Some(("simulated".into(), None)))
    }

    pub fn tells_its_config(self) -> Result<bool> {
        Ok(true)
    }

    pub fn has_image(self, _image: &str) -> Result<bool> {
        Ok(true)
    }

    pub fn pull(self, _image: &str) -> Result<()> {
        Ok(())
    }

    // Other programs

    pub fn find(self, program: &OsStr) -> Option<PathBuf> {
        Some(program.into())
    }

    pub async fn run(self, command: &Command) -> Result<Output> {
        let program = Path::new(command.get_program()).file_name().unwrap_or_default().to_string_lossy();
        let words = Vec::from_iter(command.get_args().map(|word| word.to_string_lossy().into_owned()));
        let out = command
            .get_envs()
            .find(|(name, _)| *name == "KUBEADM_INIT_DRYRUN_DIR")
            .and_then(|(_, dir)| dir.map(Path::new));
        let verb = words.first().map_or("", String::as_str);
        let serve = |world: &mut World, own| match (&*program, verb) {
            ("kubeadm", _) => world.kubeadm(own, &words, out),
            ("kubelet", _) => Ok("Kubernetes v1.33.4".into()),
            ("restic", "version") => Ok("restic 0.18.0".into()),
            (_, "version" | "--version") => Ok("etcd 3.5.16".into()),
            ("systemctl", verb) => world.systemctl(own, verb).then(String::new).context("inactive"),
            ("systemd-run", _) => {
                world.machines[own].has_guard = true;
                Ok(String::new())
            }
            ("journalctl", _) => Ok(String::new()),
            (_, "snapshot") if world.machines[own].is_disk_full => bail!("no space left on device"),
            (_, "snapshot") => world.unpack(self.0, &words).map(|()| String::new()),
            _ => panic!("{program} is not simulated"),
        };
        let result = self.request(serve).await;
        if matches!(verb, "start" | "stop" | "restart" | "snapshot") || words.iter().any(|word| word == "--kubeconfig")
        {
            self.effect(true);
        }
        if verb == "snapshot" && result.is_ok() {
            self.pass(When::Unpacked);
        }
        Ok(match result {
            Ok(stdout) => Output { status: ExitStatus::default(), stdout: stdout.into(), stderr: Vec::new() },
            Err(error) => {
                Output { status: ExitStatus::from_raw(1 << 8), stdout: Vec::new(), stderr: error.to_string().into() }
            }
        })
    }

    pub(super) fn changed_repository(self) {
        with(|world| {
            if world.runs[self.0].is_rehearsal() {
                world.violate("a rehearsal has changed the repository".into());
            }
        });
        self.effect(true);
    }

    pub async fn restic(self, words: &[&str], work: restic::Work<'_>) -> Result<restic::Output> {
        let dir = if let restic::Work::Background(dir) = work { dir } else { None };
        let serve = |world: &mut World, own: usize| {
            world.reach_repository(own)?;
            world.restic(words, dir)
        };
        let stdout = self.request(serve).await?.into();
        if words[0] == "backup" {
            with(|world| world.note_backup(self.0));
        }
        if matches!(words[0], "init" | "backup" | "forget") {
            self.changed_repository();
        }
        Ok(restic::Output { stdout, incomplete: None, warned: false })
    }
}
