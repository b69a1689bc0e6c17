//! The state of the simulated hosts, their etcd clusters and their repository.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    rc::Rc,
};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    burial::{Beginning, Moment},
    ledger::{Ledger, WriteId},
    losses::Loss,
    restorable::Promise,
};
use crate::{
    base::events::State,
    etcd::{data::Owner, members::Alarm, request::Stored},
    host::{File, FileSet, Host},
    kubeadm::static_pod::StaticPod,
};

pub const ENDPOINT: &str = "api.test";

#[derive(Clone)]
pub struct World {
    dir: Rc<tempfile::TempDir>,
    /// The time of day at that instant of tokio's clock.
    origin: (Timestamp, Instant),
    last_id: u64,
    pub machines: Vec<Machine>,
    pub clusters: BTreeMap<u64, Raft>,
    /// `None` until `restic init`.
    pub backups: Option<Vec<Rc<StoredBackup>>>,
    /// The segments, by their path.
    pub segments: BTreeMap<String, Rc<Vec<u8>>>,
    pub is_repository_down: bool,
    /// Clients also write Secrets, and the keys of all hosts are compared.
    pub has_secrets: bool,
    /// Those that ran when the keys were last compared.
    pub compared_pods: Vec<u64>,
    /// Whether a pod trusts a certificate, by the pod, the file of its CAs and the certificate.
    pub checked_clients: BTreeMap<(u64, String, Vec<u8>), bool>,
    pub runs: Vec<Run>,
    pub edits: BTreeSet<Edit>,
    /// The cluster that clients use, and the last write that it has acknowledged.
    pub current: Option<u64>,
    pub acknowledged: Option<WriteId>,
    /// Clients write all the time, and not only before each command and each step.
    pub has_clients: bool,
    /// What strikes the next command that a service starts.
    pub next_service_fault: Option<(When, Fault)>,
    pub ledger: Ledger,
    /// Those that are not checked yet.
    pub promises: Vec<Promise>,
    /// While a `restore --at` runs.
    pub asked_moment: Option<Moment>,
    /// The last time that something went down or came up by no choice of the agent.
    pub disturbed: Timestamp,
    pub violation: Option<String>,
}

#[derive(Clone)]
pub struct Machine {
    pub name: String,
    pub address: String,
    pub host: Host,
    pub is_on: bool,
    /// How often it has lost its power.
    pub power_cuts: usize,
    pub is_cut: bool,
    /// It reaches the repository and no other host, and the endpoint leads to itself.
    pub is_apart: bool,
    /// The operator leaves it alone while it is blank.
    pub is_spare: bool,
    /// How far its clock is ahead.
    pub clock_error: SignedDuration,
    /// Other hosts get no answer there.
    pub blocked_port: Option<u16>,
    pub is_disk_full: bool,
    /// Its etcd accepts connections and answers nothing until then.
    pub stalled_until: Timestamp,
    pub kubelet: Option<Kubelet>,
    /// A service waits for the agent's lock, and then starts the kubelet.
    pub has_guard: bool,
    pub heard: Timestamp,
    /// `None` when a file has changed since they were read.
    pub manifests: Option<Vec<Rc<StaticPod>>>,
    pub pods: BTreeMap<String, Pod>,
    /// Whose data its etcd serves, while that runs.
    pub member: Option<Owner>,
}

#[derive(Clone)]
pub struct Kubelet {
    pub has_registered: bool,
    pub certificate: Option<File>,
}

#[derive(Clone)]
pub struct Pod {
    pub id: u64,
    pub manifest: Rc<StaticPod>,
    pub phase: Phase,
    pub since: Timestamp,
    /// As they were when it started, by port.
    pub certificates: BTreeMap<u16, File>,
    /// The PKI as it was then, in a world that has Secrets.
    pub keys: Rc<FileSet>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Starting,
    Running,
    Exited,
}

#[derive(Clone, Default)]
pub struct Raft {
    pub committed: Rc<Log>,
    /// What each member had when it was last in touch with a quorum.
    pub copies: BTreeMap<u64, Rc<Log>>,
    /// `None` without a quorum.
    pub leader: Option<u64>,
    /// Each one's time to live and its end.
    pub leases: BTreeMap<i64, (i64, Timestamp)>,
    /// The last write in the snapshot that it was made from, if any.
    pub restored_write: Option<WriteId>,
    pub beginning: Beginning,
    /// The last write in the last backup that a command has reported as stored.
    pub last_backup: Option<WriteId>,
    /// The members whose database is over the quota, and the revision whose history has filled it.
    pub oversized: BTreeSet<u64>,
    pub filled_at: i64,
    /// The members in whose database a value has changed silently.
    pub altered: BTreeSet<u64>,
    pub roles: BTreeSet<String>,
    pub has_served: bool,
    /// Each revision, where the backup is continuous, and the oldest that can still be watched.
    pub history: BTreeMap<i64, Rc<Log>>,
    pub compacted: i64,
}

#[derive(Clone, Default)]
pub struct Log {
    pub revision: i64,
    pub keys: BTreeMap<String, Stored>,
    pub peers: Vec<Peer>,
    pub alarms: BTreeSet<Alarm>,
}

#[derive(Clone)]
pub struct Peer {
    pub id: u64,
    /// Empty until it has started.
    pub name: String,
    pub address: String,
    pub is_learner: bool,
}

pub struct StoredBackup {
    /// As `restic snapshots --json` lists it.
    pub listed: Value,
    pub files: BTreeMap<PathBuf, Vec<u8>>,
}

impl StoredBackup {
    pub fn id(&self) -> &str {
        self.listed["id"].as_str().unwrap()
    }

    pub fn tag(&self, name: &str) -> Option<&str> {
        self.listed["tags"].as_array()?.iter().find_map(|tag| tag.as_str()?.strip_prefix(name)?.strip_prefix('='))
    }
}

/// One process of the agent.
#[derive(Clone, Default)]
pub struct Run {
    pub machine: usize,
    pub line: String,
    pub fault: Option<(When, Fault)>,
    pub began: Timestamp,
    /// `None` while it runs, and after a kill.
    pub exit_code: Option<u8>,
    /// The cluster and the last write of the snapshot that it has saved, and then the ID of that backup.
    pub snapshot: Option<(u64, WriteId)>,
    pub stored_backup: Option<String>,
    pub watched_cluster: Option<u64>,
    /// How many effects it has had, and the steps that it has started.
    pub effects: usize,
    pub steps: Vec<&'static str>,
    pub has_changed: bool,
    pub is_suspended: bool,
    pub log: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum When {
    /// Just after that many of its effects: a file, a service, a pod, a request that writes.
    Effect(usize),
    NthStep(usize),
    Step(&'static str, State),
    /// While its question is open.
    Asking,
    /// Just after it has made a new cluster's data from a snapshot.
    Unpacked,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Happens(Happening),
    /// As by Ctrl-Z, while that host runs that command.
    SuspendFor(usize, &'static str),
}

/// A `usize` is a host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Happening {
    Off(usize),
    On(usize),
    Reboot(usize),
    Cut(usize),
    Apart(usize),
    /// To so many seconds ahead of the true time.
    SetClock(usize, i64),
    /// Every host is on, connected, and has the right time and room on its disk.
    Recovery,
    Stall(usize),
    FillDisk(usize),
    LoseLease,
    Compaction,
    /// etcd raises that alarm for that host's member.
    NoSpace(usize),
    Corruption(usize),
    RepositoryDown,
    Lose(Loss),
    LoseDisk(usize),
    DamageDatabase(usize),
    AlterValue(usize),
    Edit(Edit),
}

/// Of the config, on every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Edit {
    Flags,
    Version,
    NextMinor,
    Trial,
    Continuous,
    ShortRetention,
    /// These three can never be applied to a running cluster.
    BadFlag,
    DataDir,
    Endpoint,
}

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

pub fn with<T>(look: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| look(world.as_mut().expect("a world has been entered")))
}

/// In memory where the machine has such a folder: a history writes thousands of files.
fn scratch() -> Rc<tempfile::TempDir> {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap().into()
}

impl World {
    /// Blank hosts, and no repository.
    pub fn new(hosts: usize) -> Self {
        Self::at(Timestamp::from_second(1_800_000_000).unwrap(), hosts)
    }

    pub fn at(now: Timestamp, hosts: usize) -> Self {
        let dir = scratch();
        let machine = |number| {
            let root = dir.path().join(format!("cp{number}"));
            std::fs::create_dir(&root).unwrap();
            Machine::blank(format!("cp{number}"), format!("10.0.0.{number}"), Host::open(&root).unwrap())
        };
        Self {
            machines: (1..=hosts).map(machine).collect(),
            dir,
            origin: (now, Instant::now()),
            last_id: 0,
            clusters: BTreeMap::new(),
            backups: None,
            segments: BTreeMap::new(),
            is_repository_down: false,
            has_secrets: false,
            compared_pods: Vec::new(),
            checked_clients: BTreeMap::new(),
            runs: Vec::new(),
            edits: BTreeSet::new(),
            current: None,
            acknowledged: None,
            has_clients: false,
            next_service_fault: None,
            ledger: Ledger::default(),
            promises: Vec::new(),
            asked_moment: None,
            disturbed: Timestamp::UNIX_EPOCH,
            violation: None,
        }
    }

    pub fn enter(mut self) {
        self.origin.1 = Instant::now();
        WORLD.set(Some(self));
    }

    /// The world of this thread, with its clock stopped.
    pub fn leave() -> Self {
        let mut world = WORLD.take().expect("a world has been entered");
        world.origin.0 = world.now();
        world
    }

    /// A copy of a world that was left. Files are replaced and never rewritten, so the two can share them.
    pub fn fork(&self) -> Self {
        let mut copy = Self { dir: scratch(), runs: Vec::new(), promises: Vec::new(), ..self.clone() };
        for entry in walkdir::WalkDir::new(self.dir.path()).min_depth(1) {
            let entry = entry.unwrap();
            let to = copy.dir.path().join(entry.path().strip_prefix(self.dir.path()).unwrap());
            if entry.file_type().is_dir() { std::fs::create_dir(to) } else { std::fs::hard_link(entry.path(), to) }
                .unwrap();
        }
        for machine in &mut copy.machines {
            machine.host = Host::open(&copy.dir.path().join(&machine.name)).unwrap();
        }
        copy
    }

    pub fn now(&self) -> Timestamp {
        self.origin.0 + self.origin.1.elapsed()
    }

    /// As that host's clock shows it.
    pub fn clock(&self, machine: usize) -> Timestamp {
        self.now() + self.machines[machine].clock_error
    }

    pub fn skip_days(&mut self, days: i64) {
        self.origin.0 += SignedDuration::from_hours(days * 24);
    }

    /// Returns its place in `runs`.
    pub fn begin_run(&mut self, machine: usize, line: &str, fault: Option<(When, Fault)>) -> usize {
        self.runs.push(Run { machine, line: line.into(), fault, began: self.now(), ..Run::default() });
        self.runs.len() - 1
    }

    pub fn is_older(&self, time: Timestamp, seconds: f64) -> bool {
        self.now().duration_since(time).as_secs_f64() >= seconds
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn violate(&mut self, what: String) {
        self.violation.get_or_insert(what);
    }

    /// The host at that address, if a packet from `from` gets there.
    pub fn reach(&self, from: usize, address: &str) -> Option<usize> {
        let to = self.machines.iter().position(|machine| machine.address == address)?;
        let (near, far) = (&self.machines[from], &self.machines[to]);
        (to == from || (far.is_on && !far.is_isolated() && !near.is_isolated())).then_some(to)
    }
}

impl Machine {
    pub fn blank(name: String, address: String, host: Host) -> Self {
        let never = Timestamp::UNIX_EPOCH;
        let machine = Self {
            name,
            address,
            host,
            is_on: true,
            power_cuts: 0,
            is_cut: false,
            is_apart: false,
            is_spare: false,
            clock_error: SignedDuration::ZERO,
            blocked_port: None,
            is_disk_full: false,
            stalled_until: never,
            kubelet: None,
            has_guard: false,
            heard: never,
            manifests: None,
            pods: BTreeMap::new(),
            member: None,
        };
        for program in ["systemctl", "systemd-run", "journalctl", "kubelet", "kubeadm"] {
            machine.put(format!("/usr/bin/{program}"), "");
        }
        for (path, text) in [
            ("/etc/hostname", machine.name.as_str()),
            ("/proc/sys/net/ipv4/ip_forward", "1"),
            ("/password", "simulated"),
        ] {
            machine.put(path, text);
        }
        machine
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.host.root().join(path.as_ref().strip_prefix("/").unwrap())
    }

    pub fn put(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        replace(&self.path(path), content.as_ref());
    }

    /// From the other hosts.
    pub fn is_isolated(&self) -> bool {
        self.is_cut || self.is_apart
    }

    pub fn runs(&self, pod: &str) -> bool {
        self.pods.get(pod).is_some_and(|pod| pod.phase == Phase::Running)
    }
}

/// Writes without counting as an effect of the agent.
pub fn replace(path: &Path, content: &[u8]) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let _ = std::fs::remove_file(path);
    std::fs::write(path, content).unwrap();
}
