//! The fake kubelet, container runtime and systemd.

use std::{collections::BTreeMap, path::PathBuf, rc::Rc};

use super::{
    disk,
    world::{Kubelet, Phase, Pod, World},
};
use crate::{
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, paths},
    etcd::data::{self, Data},
    kubeadm::static_pod::{self, API_SERVER, ETCD, StaticPod},
};

/// The API server exits on it, as on any flag that it does not know.
pub const BAD_FLAG: &str = "no-such-flag";
const START_SECONDS: f64 = 0.3;
const BACK_OFF_SECONDS: f64 = 1.0;

impl World {
    /// Lets all that runs by itself catch up with the clock.
    pub fn advance(&mut self) {
        for index in 0..self.machines.len() {
            let machine = &self.machines[index];
            if machine.has_guard && !machine.host.is_locked(format!("{}/kubelet-guard", paths::STATE)).unwrap() {
                self.machines[index].has_guard = false;
                self.start_kubelet(index);
            }
            if self.machines[index].kubelet.is_some() {
                self.run_manifests(index);
            }
        }
        self.replicate();
        (0..self.machines.len()).for_each(|index| self.report_node(index));
    }

    pub fn start_kubelet(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        if machine.kubelet.is_none() && machine.path(paths::KUBELET_CONFIG).exists() {
            let certificate = machine.host.read(paths::KUBELET_SERVING_CERT).unwrap();
            machine.kubelet = Some(Kubelet { has_registered: false, certificate });
        }
    }

    fn run_manifests(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        let read = || {
            machine
                .host
                .read_tree(paths::MANIFESTS)
                .unwrap()
                .values()
                .map(|file| StaticPod::parse(file).unwrap().into())
                .collect()
        };
        let manifests: Vec<Rc<StaticPod>> = machine.manifests.clone().unwrap_or_else(read);
        machine.manifests = Some(manifests.clone());
        let outdated = machine
            .pods
            .iter()
            .filter(|(_, pod)| !manifests.iter().any(|it| Rc::ptr_eq(it, &pod.manifest) || *it == pod.manifest));
        for name in Vec::from_iter(outdated.map(|(name, _)| name.clone())) {
            self.remove_pod(index, &name);
        }
        for manifest in manifests {
            let state = self.machines[index].pods.get_mut(manifest.name()).map(|pod| {
                pod.manifest = manifest.clone();
                (pod.phase, pod.since)
            });
            match state {
                Some((Phase::Starting, since)) if self.is_older(since, START_SECONDS) => {
                    self.start_container(index, &manifest)
                }
                Some((Phase::Exited, since)) if !self.is_older(since, BACK_OFF_SECONDS) => {}
                Some((Phase::Starting | Phase::Running, _)) => {}
                Some((Phase::Exited, _)) | None => {
                    let (id, since, name) = (self.new_id(), self.now(), manifest.name().into());
                    self.machines[index].pods.insert(
                        name,
                        Pod {
                            id,
                            manifest,
                            phase: Phase::Starting,
                            since,
                            certificates: BTreeMap::new(),
                            keys: Rc::default(),
                        },
                    );
                }
            }
        }
    }

    fn start_container(&mut self, index: usize, manifest: &StaticPod) {
        let host = self.machines[index].host.clone();
        let ports = [("tls-cert-file", 6443), ("cert-file", ETCD_CLIENT_PORT), ("peer-cert-file", ETCD_PEER_PORT)];
        let certificates = ports
            .into_iter()
            .filter_map(|(flag, port)| Some((port, host.read(manifest.flag(flag)?).unwrap()?)))
            .collect();
        let mut starts = manifest.flag(BAD_FLAG).is_none();
        if let Some(dir) = manifest.flag("data-dir") {
            // The data guard is a volume that must exist.
            if !host.exists(data::member_dir(dir.as_ref())).unwrap() {
                return;
            }
            self.machines[index].member = self.start_member(index, manifest);
            starts = self.machines[index].member.is_some();
        }
        let now = self.now();
        let pod = self.machines[index].pods.get_mut(manifest.name()).unwrap();
        pod.keys = if self.has_secrets { host.read_tree(paths::PKI).unwrap().into() } else { Rc::default() };
        (pod.phase, pod.since, pod.certificates) =
            (if starts { Phase::Running } else { Phase::Exited }, now, certificates);
    }

    pub fn end_pod(&mut self, index: usize, name: &str) {
        let now = self.now();
        let Some(pod) = self.machines[index].pods.get_mut(name) else { return };
        (pod.phase, pod.since) = (Phase::Exited, now);
        let Some(dir) = pod.manifest.flag("data-dir").map(PathBuf::from) else { return };
        let Some(owner) = self.machines[index].member.take() else { return };
        let machine = &self.machines[index];
        if data::inspect(&machine.host, &*dir).unwrap() == Data::Of(owner) {
            disk::write_member(&machine.path(dir), owner, self.copy_of(owner).revision);
        } else {
            self.violate(format!("the data of {} was moved while its etcd ran", machine.name));
        }
    }

    pub fn remove_pod(&mut self, index: usize, name: &str) {
        self.end_pod(index, name);
        self.machines[index].pods.remove(name);
    }

    pub fn remove_all_pods(&mut self, index: usize) {
        for name in Vec::from_iter(self.machines[index].pods.keys().cloned()) {
            self.remove_pod(index, &name);
        }
    }

    /// Returns whether it succeeds.
    pub fn systemctl(&mut self, index: usize, verb: &str) -> bool {
        if matches!(verb, "stop" | "restart") {
            self.machines[index].kubelet = None;
        }
        if matches!(verb, "start" | "restart") {
            self.start_kubelet(index);
        }
        verb != "is-active" || self.machines[index].kubelet.is_some()
    }

    /// Whether that port of a host has a listener.
    pub fn listens(&self, index: usize, port: u16) -> bool {
        self.machines[index].runs(match port {
            2379..=2381 => ETCD,
            6443 => API_SERVER,
            10257 => static_pod::CONTROLLER_MANAGER,
            10259 => static_pod::SCHEDULER,
            _ => return self.machines[index].kubelet.is_some(),
        })
    }
}
