//! Processes of the control plane that the runtime has lost track of. They keep their ports, so no successor can start.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use k8s_cri::v1 as cri;

use super::{Runtime, failed};
use crate::base::simulated;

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
        let read = |process: &Path, name| std::fs::read_to_string(process.join(name)).unwrap_or_default();
        let mut candidates = Vec::new();
        for entry in std::fs::read_dir(self.host.root().join("proc"))?.flatten() {
            let Ok(pid) = entry.file_name().to_string_lossy().parse::<u32>() else { continue };
            let words = Vec::from_iter(read(&entry.path(), "cmdline").split_terminator('\0').map(String::from));
            if is_ours(&words) {
                candidates.extend(
                    container_of(&read(&entry.path(), "cgroup")).map(|id| (id.to_owned(), words[0].clone(), pid)),
                );
            }
        }
        // Listed afterwards, so that one that has just started is not taken for lost.
        let list = self.client().list_containers(cri::ListContainersRequest::default()).await.map_err(failed)?;
        let is_known = |it: &cri::Container| {
            matches!(it.state(), cri::ContainerState::ContainerRunning | cri::ContainerState::ContainerCreated)
        };
        let known = BTreeSet::from_iter(list.into_inner().containers.into_iter().filter(is_known).map(|it| it.id));
        Ok(candidates
            .into_iter()
            .filter(|(id, ..)| !known.contains(id))
            .map(|(_, program, pid)| (program, pid))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
