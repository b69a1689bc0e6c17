//! What a host remembers of the edits that `adopt` put into its own layer.
//!
//! The config is one file for all hosts, and a copy from another host may lack that layer. Without this record, an
//! upgrade would take the edited files for its own and overwrite them unasked.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::changes::Changes;
use crate::{
    base::versioned,
    config::{Args, PatchTarget, Settings, Tuning, paths, sha256},
    host::{File, Host},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER},
};

const PATH: &str = "/var/lib/controlplane-agent/adopted.json";
const FORMAT: u32 = 1;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Edits {
    version: u32,
    files: BTreeMap<PathBuf, Edited>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Edited {
    /// Of the file as it was adopted. Once it has been rewritten, the record no longer applies.
    sha256: String,
    marks: BTreeSet<String>,
}

/// For each file, a hash of each flag, volume, setting and patch that goes into it.
fn marks(tuning: &Tuning) -> BTreeMap<PathBuf, BTreeSet<String>> {
    let flags = |args: &Args| Vec::from_iter(args.iter().map(|flag| json!(flag)));
    let patches = |target| tuning.patches.iter().filter(move |patch| patch.target == target).map(|patch| json!(patch));
    let mut parts: Vec<(String, Vec<Value>)> = Vec::new();
    for (pod, process, target) in [
        (API_SERVER, &tuning.api_server, PatchTarget::KubeApiserver),
        (CONTROLLER_MANAGER, &tuning.controller_manager, PatchTarget::KubeControllerManager),
        (SCHEDULER, &tuning.scheduler, PatchTarget::KubeScheduler),
        (ETCD, &tuning.etcd, PatchTarget::Etcd),
    ] {
        let volumes = process.extra_volumes.iter().map(|volume| json!(volume));
        parts.push((paths::manifest(pod), volumes.chain(flags(&process.extra_args)).chain(patches(target)).collect()));
    }
    let kubelet = tuning.kubelet_config.iter().map(|setting| json!(setting));
    parts.push((paths::KUBELET_CONFIG.into(), kubelet.chain(patches(PatchTarget::Kubelet)).collect()));
    parts.push((paths::KUBELET_FLAGS.into(), flags(&tuning.kubelet_args)));
    let hashed = |parts: Vec<Value>| parts.iter().map(|part| sha256(part.to_string().as_bytes())).collect();
    parts.into_iter().map(|(path, parts)| (path.into(), hashed(parts))).collect()
}

impl Edits {
    /// `hashes` are those of the host's files.
    pub fn of(settings: &Settings, hashes: &BTreeMap<PathBuf, String>) -> Self {
        let shared = marks(&settings.shared_tuning);
        let files = marks(&settings.tuning).into_iter().filter_map(|(path, marks)| {
            let edited = Edited { sha256: hashes.get(&path)?.clone(), marks: &marks - shared.get(&path)? };
            (!edited.marks.is_empty()).then_some((path, edited))
        });
        Self { version: FORMAT, files: files.collect() }
    }

    pub fn load(host: &Host) -> Result<Self> {
        let none = Self { version: FORMAT, ..Self::default() };
        let read = host.read(PATH)?.map_or(Ok(none), |file| versioned::read(PATH, &file.content, FORMAT));
        Ok(read.map_err(|error| error.with_remedy("delete that file, then run `agent adopt` again"))?)
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        host.write(PATH, &File::private(serde_json::to_vec_pretty(self)?)).map(drop)
    }

    /// Whether the file still has edits that these settings lack.
    pub fn are_lost(&self, path: &Path, file: &File, settings: &Settings) -> bool {
        let edited = self.files.get(path).filter(|edited| edited.sha256 == sha256(&file.content));
        edited.zip(marks(&settings.tuning).get(path)).is_some_and(|(edited, has)| !edited.marks.is_subset(has))
    }
}

/// Counts a file as edited by hand again if the config has lost what `adopt` put into it for that file.
pub fn guard(host: &Host, settings: &Settings, changes: &mut Changes) -> Result<()> {
    let edits = Edits::load(host)?;
    let lost = changes.previous.iter().filter(|(path, file)| edits.are_lost(path, file, settings));
    changes.edited.extend(lost.map(|(path, _)| path.clone()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_is_lost_only_if_no_layer_has_it_and_the_file_still_does() {
        let settings = |more: &str| Settings::for_tests(&format!("clusterName: a\nendpoint: a\n{more}"), "cp1");
        let (path, file) = (PathBuf::from(paths::manifest(ETCD)), File::private("edited"));
        let own = "nodes: {cp1: {etcd: {extraArgs: {a: 1}}}}";
        let edits = Edits::of(&settings(own), &[(path.clone(), sha256(&file.content))].into());
        for (config, lost) in [(own, false), ("etcd: {extraArgs: {a: 1, b: 2}}", false), ("", true)] {
            assert_eq!(edits.are_lost(&path, &file, &settings(config)), lost, "{config}");
        }
        assert!(!edits.are_lost(&path, &File::private("rewritten"), &settings("")));
    }
}
