//! Processes of the control plane that the runtime has lost track of. They keep their ports, so no successor can start.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_cri::v1 as cri;

use super::{Runtime, failed};
use crate::base::simulated;

struct Process {
    pid: u32,
    words: Vec<String>,
    /// Its `cgroup` file.
    cgroups: String,
}

impl Process {
    /// runc holds a container's place with this until the container starts.
    fn is_placeholder(&self) -> bool {
        matches!(&self.words[..], [program, verb] if program.ends_with("runc") && verb == "init")
    }
}

/// Whether the runtime refuses to remove a container in which no program runs. containerd keeps the task of a container
/// whose start was cancelled, as by a stopping kubelet, until it restarts (containerd#11037).
fn is_unstarted_task(refusal: &str, processes: &[Process]) -> bool {
    let Some((_, rest)) = refusal.split_once("cannot delete running task ") else { return false };
    let id = rest.split(':').next().unwrap_or_default();
    // By the ID alone, since a cgroup namespace can hide the rest of the path.
    let is_in_it = |process: &&Process| process.cgroups.contains(id);
    let sees_host = processes.iter().any(|process| process.pid == 1);
    sees_host && processes.iter().filter(is_in_it).all(Process::is_placeholder)
}

/// The ID of the container that a process is in, from its `cgroup` file.
fn container_of(cgroups: &str) -> Option<&str> {
    let group = cgroups.lines().find(|line| line.contains("kubepods"))?;
    group.rsplit(|c: char| !c.is_ascii_hexdigit()).find(|word| word.len() == 64)
}

impl Runtime {
    /// Those in a pod of this host's kubelet and with one of these programs, whose container is not known to run.
    /// `is_ours` tells a static pod's command line from that of a workload with the same program.
    pub async fn lost_processes(&self, is_ours: impl Fn(&[String]) -> bool) -> Result<Vec<(String, u32)>> {
        simulated!(parts());
        let candidates = self.processes()?.into_iter().filter(|process| is_ours(&process.words));
        // Listed afterwards, so that one that has just started is not taken for lost.
        let list = self.client().list_containers(cri::ListContainersRequest::default()).await.map_err(failed)?;
        let is_known = |it: &cri::Container| {
            matches!(it.state(), cri::ContainerState::ContainerRunning | cri::ContainerState::ContainerCreated)
        };
        let known = BTreeSet::from_iter(list.into_inner().containers.into_iter().filter(is_known).map(|it| it.id));
        let lost = candidates.filter(|process| container_of(&process.cgroups).is_some_and(|id| !known.contains(id)));
        Ok(lost.map(|process| (process.words[0].clone(), process.pid)).collect())
    }

    pub(super) fn has_only_unstarted_task(&self, refusal: &anyhow::Error) -> bool {
        self.processes().is_ok_and(|processes| is_unstarted_task(&refusal.to_string(), &processes))
    }

    fn processes(&self) -> Result<Vec<Process>> {
        let process = |entry: std::fs::DirEntry| {
            let read = |name| std::fs::read_to_string(entry.path().join(name)).unwrap_or_default();
            Some(Process {
                pid: entry.file_name().to_str()?.parse().ok()?,
                words: read("cmdline").split_terminator('\0').map(String::from).collect(),
                cgroups: read("cgroup"),
            })
        };
        Ok(std::fs::read_dir(self.host.root().join("proc"))?.flatten().filter_map(process).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_is_left_behind_only_if_no_program_is_seen_to_run_in_it() {
        let process = |pid, line: &str, container: Option<&str>| Process {
            pid,
            words: line.split(' ').map(String::from).collect(),
            cgroups: format!("0::/../../pod1f/{}", container.unwrap_or_default()),
        };
        let refusal = "failed to remove container: cannot delete running task 4a: failed precondition";
        for (refusal, other, expected) in [
            (refusal, process(7, "runc init", Some("4a")), true),
            (refusal, process(7, "etcd --name=cp1", Some("5b")), true),
            (refusal, process(7, "etcd --name=cp1", Some("4a")), false),
            ("no space left on device", process(7, "runc init", Some("4a")), false),
        ] {
            assert_eq!(is_unstarted_task(refusal, &[process(1, "init", None), other]), expected, "{refusal}");
        }
        assert!(!is_unstarted_task(refusal, &[]));
    }

    #[test]
    fn a_container_is_found_under_either_cgroup_driver() {
        let id = "ab".repeat(32);
        for (cgroups, is_found) in [
            (format!("0::/kubepods.slice/kubepods-pod1f.slice/cri-containerd-{id}.scope\n"), true),
            (format!("5:cpu:/\n4:memory:/kubepods/burstable/pod1f/{id}\n"), true),
            (format!("0::/system.slice/docker-{id}.scope\n"), false),
        ] {
            assert_eq!(container_of(&cgroups), is_found.then_some(&*id), "{cgroups}");
        }
    }
}
