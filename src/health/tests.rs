use jiff::{SignedDuration, Timestamp};

use super::{facts::*, *};
use crate::{
    cluster::nodes::NodeFacts,
    config::{Settings, Version, paths},
    etcd::{
        Cluster, Survey,
        records::{BackupRecord, Failure, HostRecord, RolloutRecord},
        streams::Progress,
    },
    fleet::Diagnosis,
    host::{Disk, File, Host},
    node::{Agent, Intent},
    pki::{self, State},
};

impl Facts {
    /// `cp1` of three hosts and a worker, with nothing wrong.
    pub fn healthy() -> Self {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let node = |name: &str| NodeFacts {
            turn: None,
            is_silent: false,
            name: name.into(),
            control_plane: name.starts_with("cp"),
            ready: true,
            cordoned: false,
            kubelet_version: None,
            addresses: Vec::new(),
            provider_id: None,
            ready_since: None,
        };
        let host = |name: &str| {
            let kubernetes_version = Version::new(1, 33, 4);
            (name.into(), HostRecord { node: name.into(), kubernetes_version, config_digest: "a".into() })
        };
        let certificate = |path: &str, is_ca, days: i64| pki::Report {
            path: path.into(),
            subject: String::new(),
            issuer: String::new(),
            expires: Some(now + SignedDuration::from_hours(24 * days)),
            is_ca,
            state: State::Ok,
        };
        let backup =
            Some(BackupRecord { id: "4f2a9c1e".into(), time: now, repository: "/repo".into(), revision: None });
        Self {
            now,
            standing: Standing::ControlPlane,
            node: "cp1".into(),
            digest: Some("a".into()),
            repository: RepositoryState::Opens,
            restorable: Some(Restorable::default()),
            certificates: vec![certificate(paths::CA_CERT, true, 3000), certificate(paths::ADMIN_CONF, false, 300)],
            components: vec![Component::new("kubelet", Health::Healthy)],
            endpoint: Health::Healthy,
            nodes: Some(["cp1", "cp2", "cp3", "w6"].map(node).into()),
            survey: Some(Survey { clusters: vec![Cluster::sketch("Lss")], ..Survey::default() }),
            cluster_id: Some(1),
            member: ("cp1".into(), "https://10.0.0.1:2380".into()),
            quota: Some(1000),
            records: Some(Records { backup, hosts: ["cp1", "cp2", "cp3"].map(host).into(), ..Records::default() }),
            ..Self::default()
        }
    }

    /// The latest first, with IDs from 1.
    fn see(&mut self, clusters: &[&str]) {
        let clusters = clusters.iter().zip(1..).map(|(states, id)| Cluster { id, ..Cluster::sketch(states) }).collect();
        self.survey = Some(Survey { clusters, ..Survey::default() });
    }

    fn status(&mut self) -> &mut crate::etcd::MemberStatus {
        self.survey.as_mut().unwrap().clusters[0].members[0].status.as_mut().unwrap()
    }

    fn record(&mut self) -> &mut Records {
        self.records.as_mut().unwrap()
    }

    fn unfinished(&mut self, running: bool) {
        self.operation = Some(Operation {
            command: "upgrade".into(),
            remedy: Intent::Upgrade { is_swapping: true }.remedy(),
            started: self.now,
            step: None,
            running,
        });
        self.edited.push(paths::KUBELET_CONFIG.into());
    }

    fn list(&mut self, count: usize) {
        let nodes = Vec::from_iter((1..=count).map(|n| format!("cp{n}: {{address: 10.0.0.{n}}}"))).join(", ");
        self.listed = Settings::for_tests(&format!("{{clusterName: a, endpoint: a, nodes: {{{nodes}}}}}"), "cp1").nodes;
    }

    /// A letter for each key of a host, the one that it writes with first.
    fn encrypt_with(&mut self, hosts: [&str; 3]) {
        let [own, others @ ..] = hosts.map(|letters| {
            let reads = Vec::from_iter(letters.chars().map(String::from));
            Keys { encryption: Some(("/key".into(), reads.clone(), reads[..1].into())), ..Keys::default() }
        });
        let peer = |(keys, name): (Keys, &str)| Peer {
            name: name.into(),
            report: Ok(HostReport { keys, ..HostReport::default() }),
            components: Vec::new(),
            clock_skew: SignedDuration::ZERO,
        };
        (self.keys, self.peers) = (own, others.into_iter().zip(["cp2", "cp3"]).map(peer).collect());
    }

    /// That many seconds after one that passed.
    fn fail_drill(&mut self, seconds: i64) {
        let time = self.now + SignedDuration::from_secs(seconds);
        self.record().drill = self.record().backup.clone();
        self.record().failed_drill = Some(Failure { node: "cp2".into(), time, reason: "damaged".into() });
    }

    /// `cp2` reported that many seconds ago.
    fn lack(&mut self, lack: Lack) {
        self.restorable = Some(Restorable::lacking(lack.shown_by("a cause")));
    }

    fn only_hear_of_the_stream(&mut self, edit: fn(&mut Progress)) {
        (self.restorable, self.repository) = (None, RepositoryState::Unchecked("no credentials".into()));
        self.stream(true, 0, edit);
    }

    fn stream(&mut self, has_lease: bool, age: i64, edit: fn(&mut Progress)) {
        let mut progress = Progress {
            node: "cp2".into(),
            time: self.now - SignedDuration::from_secs(age),
            stored_revision: Some(7),
            behind_since: None,
            bound_seconds: 1,
            trouble: None,
            has_base: true,
            shortfall: None,
            caveats: Vec::new(),
        };
        edit(&mut progress);
        let streamer = has_lease.then(|| "cp2".into());
        self.record().streaming = Some(streaming::Streaming { streamer, progress: Some(progress), failure: None });
    }

    fn fail_rollout(&mut self, digest: &str) {
        let failure = Some(Failure { node: "cp2".into(), time: self.now, reason: "no image".into() });
        self.record().rollout = Some(RolloutRecord { config_digest: digest.into(), failure, ..Default::default() });
    }
}

fn disk(free_mebibytes: u64, free_inodes: u64) -> Disk {
    Disk { bytes: 10 << 30, free_bytes: free_mebibytes << 20, inodes: 2000, free_inodes, ..Disk::default() }
}

fn kinds(findings: &[Finding]) -> String {
    findings.iter().map(|finding| finding.kind.as_str()).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_fault_is_named_with_its_remedy() {
    type Case = (fn(&mut Facts), &'static str, &'static str, &'static str);
    // What is wrong, the faults, the warnings, and a part of the first remedy.
    let cases: &[Case] = &[
        (|_| {}, "", "", ""),
        (|f| (f.nodes, f.records, f.components[0].health) = (None, None, Health::Unknown), "", "", ""),
        (|f| f.config_error = Some("line 3".into()), "config", "", "agent config check"),
        (|f| f.unreadable.push("the journal is damaged".into()), "unreadable", "", "that file"),
        (|f| f.missing_volume = Some("/data".into()), "volume", "", "mount it"),
        (|f| f.unfinished(false), "interrupted", "", "`agent upgrade` again"),
        (|f| f.unfinished(true), "", "running", "--wait"),
        (|f| *f = Facts::default(), "blank", "", "agent up"),
        (|f| (f.standing, ()) = (Standing::Stopped, f.see(&["dLs"])), "stopped", "", "agent up"),
        (|f| (f.standing, ()) = (Standing::Stopped, f.see(&[])), "stopped", "", "agent up"),
        (|f| f.certificates[1].state = State::Expired, "certificate", "", "agent certs renew"),
        (|f| f.certificates[1].state = State::Due, "", "certificate", "agent certs renew"),
        (|f| f.certificates.iter_mut().for_each(|it| it.state = State::Expired), "ca", "", "agent certs extend-ca"),
        (|f| f.certificates[0].state = State::Broken("it is missing".into()), "ca", "", "from a backup"),
        (|f| f.certificates[0].state = State::CaEndsSoon, "", "ca", "agent certs extend-ca"),
        (|f| f.see(&[]), "no-quorum", "", "agent restore"),
        (|f| f.see(&["add"]), "no-quorum", "", "agent etcd recover"),
        (|f| f.see(&["Lsd"]), "member", "", "agent etcd remove cp3"),
        (|f| f.see(&["dLs"]), "member", "", "agent up"),
        (|f| f.see(&["Lsy"]), "member", "", "agent join"),
        (|f| f.member = Default::default(), "not-a-member", "", "agent join"),
        (|f| f.see(&["L", "dLs"]), "two-clusters", "", "on cp2, cp3: run `agent stop --lose-quorum`"),
        (|f| (f.cluster_id, ()) = (Some(2), f.see(&["ddL", "add"])), "two-clusters", "", "agent stop --lose-quorum"),
        (|f| f.fence = Some(crate::fleet::Fence::new(1, "cp4".into(), vec![], f.now)), "fenced", "", "`agent join`"),
        (|f| f.cluster_id = Some(2), "two-clusters", "", "`agent join` here"),
        (|f| f.status().alarms.push("memberID:1 alarm:NOSPACE".into()), "alarm", "", "agent etcd defrag"),
        (|f| f.status().alarms.push("memberID:1 alarm:CORRUPT".into()), "alarm", "", "on cp1: run `agent leave`"),
        (|f| f.status().size = 801, "", "quota", "agent etcd defrag"),
        (|f| f.components[0].health = Health::Unhealthy("down".into()), "component", "", "agent up"),
        (|f| f.endpoint = Health::Unhealthy("refused".into()), "endpoint", "", "load balancer"),
        (|f| f.nodes = Some(Vec::new()), "node", "", "agent up"),
        (|f| f.nodes.as_mut().unwrap()[1].ready = false, "node", "", "describe node cp2"),
        (|f| f.nodes.as_mut().unwrap()[3].ready = false, "", "node", "agent status"),
        (|f| f.edited.push(paths::KUBELET_CONFIG.into()), "edited", "", "agent upgrade"),
        (|f| f.digest = Some("b".into()), "drift", "hosts-differ", "agent upgrade"),
        (|f| f.record().hosts.get_mut("cp3").unwrap().config_digest.clear(), "", "hosts-differ", "agent upgrade"),
        (|f| f.fail_rollout("a"), "upgrade", "", "on cp2"),
        (|f| f.fail_rollout("abandoned"), "", "", ""),
        (|f| f.now += SignedDuration::from_hours(25), "", "", ""),
        (|f| f.now += SignedDuration::from_hours(27), "backup", "", "agent backup"),
        (|f| f.workers_error = Some("too slow".into()), "", "node", "kubectl get nodes"),
        (|f| f.repository = RepositoryState::Fails("wrong password".into()), "repository", "", "agent backup"),
        (|f| f.repository = RepositoryState::Absent("none".into()), "repository", "", "agent backup"),
        (|f| f.repository = RepositoryState::Slow, "repository", "", "agent backup list"),
        (|f| f.disks = vec![disk(79, 1000)], "disk", "", "agent up"),
        (|f| f.disks = vec![disk(900, 1000)], "", "disk", "enlarge"),
        (|f| f.disks = vec![disk(5000, 9)], "disk", "", "delete files"),
        (|f| f.disks = vec![disk(5000, 1000)], "", "", ""),
        (|f| f.lost_address = "10.0.0.1".parse().ok(), "address", "", "agent join"),
        (|f| f.new_hostname = Some("other".into()), "", "name", "agent upgrade"),
        (|f| f.damaged_data = Some("damaged".into()), "data", "", "agent leave"),
        (|f| f.missing_records.push("kubeadm-config".into()), "object", "", "agent upgrade"),
        (|f| f.nodes.as_mut().unwrap()[0].control_plane = false, "node", "", "agent up"),
        (|f| f.list(4), "", "not-joined", "on cp4: run `agent join`"),
        (|f| ((), ()) = (f.list(4), f.record().former.push("cp4".into())), "member-gone", "", "on cp4"),
        (|f| f.list(2), "", "not-listed", "agent leave"),
        (|f| f.encrypt_with(["a", "a", "a"]), "", "", ""),
        (
            |f| f.encrypt_with(["a", "b", "a"]),
            "keys-differ",
            "",
            "on cp2: keep a copy of /key, replace it with that of cp1",
        ),
        (|f| f.encrypt_with(["b", "a", "a"]), "keys-differ", "", "on cp1: keep a copy"),
        (|f| f.encrypt_with(["a", "b", "c"]), "keys-differ", "", "find the host"),
        (|f| f.encrypt_with(["a", "ab", "a"]), "", "", ""),
        (|f| f.encrypt_with(["a", "ba", "ab"]), "keys-differ", "", "keep a copy"),
        (|f| f.stream(true, 0, |_| {}), "", "", ""),
        (|f| f.lack(Lack::OwnTimeline), "fork", "", "agent backup settle"),
        (|f| f.lack(Lack::Backup), "restorable", "", "agent backup"),
        (|f| f.lack(Lack::BackupData), "restorable", "", "restic repair index"),
        (|f| (f.record().backup, ()) = (None, f.lack(Lack::Backup)), "", "backup", "agent backup"),
        (|f| f.has_damaged_repository = true, "", "repository", "restic check"),
        (|f| f.only_hear_of_the_stream(|it| it.has_base = false), "restorable", "", "agent backup"),
        (|f| f.only_hear_of_the_stream(|it| it.shortfall = Some("a fork".into())), "restorable", "", "can open"),
        (
            |f| {
                f.stream(true, 0, |it| {
                    it.caveats
                        .push(crate::etcd::streams::Caveat { problem: "it grows".into(), remedy: "add a rule".into() })
                })
            },
            "",
            "storage",
            "add a rule",
        ),
        (|f| f.stream(false, 8, |_| {}), "", "stream", "if that lasts"),
        (|f| f.stream(false, 40, |_| {}), "stream", "", "agent up"),
        (|f| f.stream(true, 90, |_| {}), "stream", "", "on cp2: check the speed"),
        (|f| f.stream(true, 0, |it| it.trouble = Some("full".into())), "stream", "", "on cp2: correct that"),
        (|f| f.stream(false, 80, |it| it.bound_seconds = 60), "", "stream", "if that lasts"),
        (|f| f.fail_drill(1), "drill", "", "agent backup verify"),
        (|f| f.fail_drill(-1), "", "", ""),
        (|f| f.record().backup = None, "", "backup", "agent backup"),
        (
            |f| (f.repository, f.record().backup) = (RepositoryState::NotConfigured, None),
            "",
            "backup",
            "backup.repository",
        ),
    ];
    for (row, (damage, faults, warnings, remedy)) in cases.iter().enumerate() {
        let mut facts = Facts::healthy();
        damage(&mut facts);
        let status = Status::of(facts);
        assert_eq!((&*kinds(&status.faults), &*kinds(&status.warnings)), (*faults, *warnings), "row {row}");
        assert_eq!(status.json()["healthy"], faults.is_empty(), "row {row}");
        let first = status.faults.iter().chain(&status.warnings).next().map_or("", |finding| &finding.remedy);
        assert!(first.contains(remedy), "row {row}: {first}");
    }
}

#[test]
fn what_only_the_hosts_service_sees_is_reported_and_nothing_twice() {
    let failing = || {
        let mut facts = Facts::healthy();
        facts.components[0].health = Health::Unhealthy("down".into());
        facts
    };
    let parts = vec![PartState { part: crate::node::parts::Part::Control, runs: false, troubles: Vec::new() }];
    let whole = Facts { damaged_data: Some("damaged".into()), parts, ..failing() };
    let findings::Findings { faults, warnings, .. } = findings::judge_host(&whole);
    let own_report = Some(HostReport { faults, warnings, ..HostReport::default() });
    let status = Status::of(Facts { own_report, ..failing() });
    assert_eq!((&*kinds(&status.faults), &*kinds(&status.warnings)), ("component data", "service"));
}

#[tokio::test]
async fn a_blank_host_with_a_broken_config_and_an_unfinished_journal_is_described_and_left_alone() {
    let root = tempfile::tempdir().unwrap();
    let host = Host::open(root.path()).unwrap();
    let journal = r#"{"version": 1, "operation": "recover", "outcome": "unfinished",
        "started": "2026-01-01T00:00:00Z", "steps": []}"#;
    for (path, text) in [("/etc/hostname", "cp1"), (paths::CONFIG, "[:"), (crate::node::journal::PATH, journal)] {
        host.write(path, &File::private(text)).unwrap();
    }
    let before = host.read_tree("/").unwrap();
    let agent = Agent::unattended(host.clone());
    let status = Status::look(&Diagnosis::find(&agent).unwrap()).await;
    assert_eq!(kinds(&status.faults), "config interrupted blank");
    assert!(status.faults[1].remedy.starts_with("run `agent etcd recover` again"));

    let _held = host.try_lock(paths::STATE).unwrap().unwrap();
    assert_eq!(kinds(&Status::look(&Diagnosis::find(&agent).unwrap()).await.warnings), "running");
    assert!(before == host.read_tree("/").unwrap());
}
