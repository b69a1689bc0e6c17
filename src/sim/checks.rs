//! The safety rules, checked while a history runs.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::Value;

use super::{
    events::{OTHER_DATA_DIR, OTHER_ENDPOINT},
    kubelet::BAD_FLAG,
    world::{Machine, Run, World},
};
use crate::{
    config::paths,
    etcd::{
        data::{self, Data, Owner},
        members::quorum,
        snapshot,
    },
    kubeadm::static_pod::{ETCD, StaticPod},
    node::{Intent, Lifecycle},
};

/// The agent cannot know of what has happened just after its last look.
const BLIND_SECONDS: f64 = 2.0;

/// What the rules compare with afterwards.
pub struct Before {
    /// The cluster whose running voters were a majority, however slow or cut off.
    quorate: Option<u64>,
    manifests: Vec<Vec<u8>>,
    backups: Vec<Value>,
    /// The cluster of the host's own member.
    cluster: Option<u64>,
    is_upgrading: bool,
    is_resetting: bool,
    /// The host's own data.
    is_damaged: bool,
    time: Timestamp,
}

impl Run {
    fn is(&self, commands: &[&str]) -> bool {
        commands.iter().any(|command| self.line.starts_with(command))
    }

    pub fn is_rehearsal(&self) -> bool {
        self.line.contains("--rehearse")
    }

    /// Whether the operator has agreed that the cluster's quorum ends.
    pub fn may_cost_quorum(&self) -> bool {
        self.line.contains("--lose-quorum") || self.is(&["restore", "etcd recover"])
    }
}

impl Machine {
    /// Whose whole data is in that folder.
    pub fn owner(&self, dir: &Path) -> Option<Owner> {
        let Data::Of(owner) = data::inspect(&self.host, dir).unwrap() else { return None };
        snapshot::revision(self.path(data::database(dir))).ok().map(|_| owner)
    }

    fn data_dirs(&self) -> Vec<PathBuf> {
        let dirs = ["/var/lib/etcd", OTHER_DATA_DIR].map(PathBuf::from);
        dirs.iter()
            .flat_map(|dir| self.host.list(dir).unwrap())
            .chain(dirs.clone())
            .filter(|dir| !dir.ends_with("member"))
            .collect()
    }

    /// The member that starts here when the host does.
    fn configured_member(&self) -> Option<Owner> {
        self.owner(StaticPod::on_host(&self.host, ETCD).unwrap()?.flag("data-dir")?.as_ref())
    }

    fn manifests(&self) -> Vec<Vec<u8>> {
        let files = [paths::MANIFESTS, paths::PARKED].into_iter().flat_map(|dir| self.host.read_tree(dir).unwrap());
        files.map(|(_, file)| file.content).collect()
    }
}

impl World {
    /// A client writes to each cluster that takes it.
    pub fn write(&mut self) {
        self.advance();
        for cluster in Vec::from_iter(self.clusters.keys().copied()) {
            let raft = self.clusters.get_mut(&cluster).unwrap();
            if raft.leader.is_some() && raft.admit_write().is_ok() {
                let write = self.acknowledge_write(cluster);
                if self.current == Some(cluster) {
                    self.acknowledged = Some(write);
                }
            }
        }
        for machine in (0..self.machines.len()).filter(|_| self.has_secrets).collect::<Vec<_>>() {
            self.store_secret(machine, &format!("of-host-{machine}"));
        }
        self.replicate();
    }

    fn has_a_copy(&self) -> bool {
        let Some(acknowledged) = self.acknowledged else { return true };
        let has_writes = |owner| self.ledger.includes(self.copy_of(owner).last_write(), acknowledged);
        let has_data =
            |machine: &Machine| machine.data_dirs().iter().filter_map(|dir| machine.owner(dir)).any(has_writes);
        self.machines.iter().any(|it| it.path(paths::CA_KEY).exists() && has_data(it))
    }

    /// After a loss that is not the agent's doing, or that the operator has accepted.
    pub fn forget_lost_writes(&mut self) {
        if !self.has_a_copy() {
            self.acknowledged = None;
        }
    }

    /// Before a step of a run.
    pub fn check_step(&mut self, run: usize, step: &str) {
        let own = self.runs[run].machine;
        if let Err(error) = self.check_keys() {
            self.violate(format!("{error:#}"));
        }
        let was_in_sight = |(index, machine): (usize, &Machine)| {
            let runs_long = machine.runs(ETCD) && self.is_older(machine.pods[ETCD].since, 10.0);
            index != own && runs_long && self.reach(own, &machine.address).is_some()
        };
        if step == "place-data"
            && self.is_older(self.disturbed, 10.0)
            && self.machines.iter().enumerate().any(was_in_sight)
        {
            self.violate("a second cluster is made while a member of the first runs in plain sight".into());
        }
    }

    /// Around each stop of a pod. A cluster of one or two cannot restart a member without a pause.
    pub fn guarding_quorum(&mut self, run: usize, stop: impl FnOnce(&mut Self)) {
        let is_large =
            |cluster: &u64| self.clusters[cluster].leader.is_some() && self.clusters[cluster].voters().count() > 2;
        let guarded = self.current.filter(is_large);
        stop(self);
        self.replicate();
        let is_excused = self.runs[run].may_cost_quorum() || !self.is_older(self.disturbed, BLIND_SECONDS);
        if guarded.is_some_and(|cluster| self.clusters[&cluster].leader.is_none()) && !is_excused {
            self.violate("a member was stopped although the quorum needed it".into());
        }
    }

    fn is_majority(&self, cluster: u64, member_of: impl Fn(&Machine) -> Option<Owner>) -> bool {
        let (raft, members) = (&self.clusters[&cluster], Vec::from_iter(self.machines.iter().filter_map(member_of)));
        raft.voters().filter(|voter| members.iter().any(|it| it.member == voter.id)).count()
            >= quorum(raft.voters().count())
    }

    pub fn before(&self, machine: usize) -> Before {
        let lifecycle = Lifecycle::read(&self.machines[machine].host).unwrap();
        Before {
            quorate: self.current.filter(|cluster| self.is_majority(*cluster, |machine| machine.member)),
            manifests: self.machines[machine].manifests(),
            backups: self.backups.iter().flatten().map(|backup| backup.listed["id"].clone()).collect(),
            cluster: self.machines[machine].member.map(|own| own.cluster).or(self.current),
            is_upgrading: matches!(lifecycle.intent(), Some(Intent::Upgrade { .. })),
            is_resetting: matches!(lifecycle.intent(), Some(Intent::Reset)),
            is_damaged: (self.machines[machine].owner("/var/lib/etcd".as_ref()))
                .is_none_or(|own| self.clusters[&own.cluster].altered.contains(&own.member)),
            time: self.now(),
        }
    }

    /// `code` is `None` for a run that was killed.
    pub fn check_run(&mut self, run: usize, before: &Before, code: Option<u8>) -> Result<()> {
        self.advance();
        self.runs[run].exit_code = code;
        let (earlier, run) = (&self.runs[..run], self.runs[run].clone());
        let has_accepted = earlier.iter().any(|it| it.machine == run.machine && it.line.contains("--lose-data"));
        let finishes_reset = before.is_resetting && run.is(&["reset"]);
        if run.line.contains("--lose-data") || (has_accepted && finishes_reset) {
            self.forget_lost_writes();
        }
        ensure!(self.has_a_copy(), "an acknowledged write is gone, or the keys that it needs");
        ensure!(
            !matches!(code, Some(2 | 3)) || !run.has_changed,
            "it has changed something, and its exit code says that it has not"
        );

        if run.is(&["repair"]) && run.steps.contains(&"note-replacement") {
            ensure!(before.is_damaged || self.disturbed > before.time, "it has replaced a member whose data was sound");
        }

        let is_undisturbed = self.disturbed <= before.time;
        let was_last = |cluster: &u64| run.line.contains("--lose-data") && self.clusters[cluster].voters().count() == 1;
        if let Some(cluster) = before
            .quorate
            .filter(|cluster| !run.may_cost_quorum() && !was_last(cluster) && self.current == Some(*cluster))
        {
            ensure!(!is_undisturbed || self.is_majority(cluster, Machine::configured_member), "it has cost the quorum");
        }
        if code == Some(0) {
            self.note_success(&run);
        }
        self.check_keys()?;
        self.check_no_edit_leaked(&run, before)?;
        let machine = &self.machines[run.machine];
        if code == Some(0)
            && is_undisturbed
            && !machine.is_cut
            && !self.machines.iter().any(|it| it.stalled_until > before.time)
        {
            self.check_success(&run, before)?;
        }
        Ok(())
    }

    fn note_success(&mut self, run: &Run) {
        self.note_promises(run);
        if let Some(own) = self.machines[run.machine].member.filter(|_| run.is(&["backup settle"])) {
            self.ledger.choose(self.clusters[&own.cluster].committed.last_write());
        }
    }

    fn check_no_edit_leaked(&self, run: &Run, before: &Before) -> Result<()> {
        let has_edit = |file: &Vec<u8>| {
            [BAD_FLAG, OTHER_DATA_DIR, OTHER_ENDPOINT].iter().any(|edit| String::from_utf8_lossy(file).contains(edit))
        };
        let machine = &self.machines[run.machine];
        if run.is(&["backup"]) {
            let applied = machine.host.read(paths::APPLIED_CONFIG)?.map(|file| file.content);
            let has_run =
                applied.is_some_and(|file| has_edit(&file) && !String::from_utf8_lossy(&file).contains(BAD_FLAG));
            let mut new = self.backups.iter().flatten().filter(|backup| !before.backups.contains(&backup.listed["id"]));
            let leaks =
                new.any(|backup| backup.files.get(Path::new("files/etc/kubernetes/agent.yaml")).is_some_and(has_edit));
            ensure!(has_run || !leaks, "the backup holds a config that has never run");
        }
        if run.is(&["certs renew", "stop", "leave", "backup", "addons"]) {
            ensure!(
                machine.manifests().iter().all(|file| before.manifests.contains(file)),
                "it has changed a manifest"
            );
            let names = |path| {
                machine
                    .host
                    .read(path)
                    .unwrap()
                    .is_some_and(|file| String::from_utf8_lossy(&file.content).contains(OTHER_ENDPOINT))
            };
            ensure!(
                !names(paths::ADMIN_CONF) || names(paths::APPLIED_CONFIG),
                "it has applied an endpoint that was only in the file"
            );
        }
        if run.steps.contains(&"roll-back") && !before.is_upgrading {
            let version =
                |files: &[Vec<u8>]| files.iter().any(|file| String::from_utf8_lossy(file).contains(":v1.33.5"));
            let went_back = version(&before.manifests) && !version(&machine.manifests());
            ensure!(!went_back, "a rollback has gone back further than its own upgrade");
        }
        Ok(())
    }

    fn check_success(&self, run: &Run, before: &Before) -> Result<()> {
        let machine = &self.machines[run.machine];
        let has_left = Lifecycle::read(&machine.host)? == Lifecycle::Left;
        let has_worked = !run.steps.is_empty();
        let holds = match run.line.split(' ').next().unwrap_or_default() {
            "restore" if run.is_rehearsal() => true,
            "bootstrap" | "join" | "restore" => self.ready_api(run.machine).is_some(),
            "up" => has_left || self.ready_api(run.machine).is_some(),
            "upgrade" => !run.steps.contains(&"swap") || self.ready_api(run.machine).is_some(),
            "stop" => !machine.runs(ETCD) && machine.configured_member().is_none(),
            "leave" => {
                !has_worked
                    || before
                        .cluster
                        .is_none_or(|it| self.clusters[&it].voters().all(|peer| peer.address != machine.address))
            }
            "reset" => !machine.path(paths::CA_KEY).exists() && machine.pods.is_empty(),
            _ if ["backup", "backup --yes"].contains(&run.line.as_str()) => {
                self.backups.iter().flatten().any(|backup| !before.backups.contains(&backup.listed["id"]))
            }
            _ => true,
        };
        ensure!(holds, "it has exited 0 without having done its work");
        Ok(())
    }
}
