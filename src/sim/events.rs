//! What happens to the hosts by no choice of the agent.

use std::time::Duration;

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::{
    kubelet::BAD_FLAG,
    world::{ENDPOINT, Edit, Happening, Machine, World},
};
use crate::{config::paths, etcd::data, kubeadm::static_pod::ETCD};

pub const OTHER_ENDPOINT: &str = "other.test";
pub const OTHER_DATA_DIR: &str = "/var/lib/etcd-new";
const STALL: Duration = Duration::from_secs(15);

impl World {
    /// Whether the applied config of some host has this text.
    pub fn has_applied(&self, text: &str) -> bool {
        let mut configs = self.machines.iter().filter_map(|machine| machine.host.read(paths::APPLIED_CONFIG).unwrap());
        configs.any(|file| String::from_utf8_lossy(&file.content).contains(text))
    }

    pub fn happen(&mut self, happening: Happening) {
        self.advance();
        let now = self.now();
        if !matches!(happening, Happening::Edit(_)) {
            self.disturbed = now;
        }
        match happening {
            Happening::Off(index) => self.power_off(index),
            Happening::On(index) => self.power_on(index),
            Happening::Reboot(index) => {
                self.power_off(index);
                self.power_on(index);
            }
            Happening::Cut(index) => self.machines[index].is_cut = true,
            Happening::Apart(index) => self.machines[index].is_apart = true,
            Happening::SetClock(index, ahead) => self.machines[index].clock_error = SignedDuration::from_secs(ahead),
            Happening::NoSpace(index) => self.exceed_quota(index),
            Happening::Corruption(index) => self.report_corruption(index),
            Happening::Lose(loss) => self.lose(loss),
            Happening::Compaction => {
                self.clusters.values_mut().for_each(|raft| raft.compacted = raft.committed.revision)
            }
            Happening::RepositoryDown => self.is_repository_down = true,
            Happening::Recovery => (0..self.machines.len()).for_each(|index| {
                self.is_repository_down = false;
                let machine = &mut self.machines[index];
                (machine.is_cut, machine.is_disk_full, machine.stalled_until) = (false, false, now);
                (machine.is_apart, machine.clock_error) = (false, SignedDuration::ZERO);
                if !machine.is_on {
                    self.power_on(index);
                }
            }),
            Happening::Stall(index) => self.machines[index].stalled_until = now + STALL,
            Happening::FillDisk(index) => self.machines[index].is_disk_full = true,
            Happening::LoseLease => {
                for raft in
                    self.clusters.values_mut().filter(|raft| raft.leader.is_some() && !raft.committed.is_corrupt())
                {
                    raft.lock_lease().map(|lease| raft.end_lease(lease));
                }
            }
            Happening::LoseDisk(index) => {
                self.power_off(index);
                let Machine { name, address, host, power_cuts, is_spare, .. } = self.machines[index].clone();
                std::fs::remove_dir_all(host.root()).unwrap();
                self.machines[index] = Machine { power_cuts, is_spare, ..Machine::blank(name, address, host) };
                self.write_configs();
                self.forget_lost_writes();
            }
            Happening::DamageDatabase(index) => {
                self.remove_pod(index, ETCD);
                let (machine, database) = (&self.machines[index], data::database("/var/lib/etcd".as_ref()));
                if machine.path(&database).exists() {
                    machine.put(database, "damaged");
                }
                self.forget_lost_writes();
            }
            Happening::AlterValue(index) => {
                if let Some(own) = self.machines[index].member {
                    self.clusters.get_mut(&own.cluster).unwrap().altered.insert(own.member);
                }
            }
            Happening::Edit(edit) => {
                self.edits.insert(edit);
                self.keep_history();
                self.write_configs();
            }
        }
        self.advance();
    }

    fn power_off(&mut self, index: usize) {
        self.remove_all_pods(index);
        let machine = &mut self.machines[index];
        machine.power_cuts += 1;
        machine.blocked_port = None;
        (machine.is_on, machine.kubelet, machine.has_guard) = (false, None, false);
    }

    fn power_on(&mut self, index: usize) {
        self.machines[index].is_on = true;
        self.start_kubelet(index);
    }

    pub fn config(&self) -> Value {
        let has = |edit| self.edits.contains(&edit);
        let nodes = self.machines.iter().map(|machine| (machine.name.clone(), json!({"address": machine.address})));
        let mut config = json!({
            "clusterName": "sim",
            "endpoint": if has(Edit::Endpoint) { OTHER_ENDPOINT } else { ENDPOINT },
            "kubernetesVersion": if has(Edit::Version) { "v1.33.5" } else { "v1.33.4" },
            "nodes": serde_json::Map::from_iter(nodes),
            "etcd": {"imageTag": "3.5.16-0", "dataDir": if has(Edit::DataDir) { OTHER_DATA_DIR } else { "/var/lib/etcd" }},
            "coreDNS": {"enabled": false},
            "certificates": {"keyAlgorithm": "ECDSA-P256", "approver": false},
            "backup": {"repository": "rest:http://repository.test/", "passwordFile": "/password"},
            "statusPort": "off",
            "recovery": {"patience": "5s"},
        });
        if has(Edit::NextMinor) {
            (config["kubernetesVersion"], config["trial"]) = ("v1.34.3".into(), has(Edit::Trial).into());
        }
        if has(Edit::Flags) {
            config["etcd"]["extraArgs"] = json!({"max-wals": "9"});
        }
        if has(Edit::Continuous) {
            config["backup"]["continuous"] = true.into();
        }
        if has(Edit::ShortRetention) {
            config["backup"]["keep"] = json!({"last": 2, "hourly": 0, "daily": 0, "weekly": 0, "monthly": 0});
        }
        if has(Edit::ShortRetention) && has(Edit::Continuous) {
            config["backup"]["keepStream"] = "20s".into();
        }
        if has(Edit::BadFlag) {
            config["apiServer"]["extraArgs"] = json!({BAD_FLAG: "1"});
        }
        config
    }

    pub fn write_configs(&self) {
        let text = self.config().to_string();
        self.machines.iter().for_each(|machine| machine.put(paths::CONFIG, &text));
    }
}
