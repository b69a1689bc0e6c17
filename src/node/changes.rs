//! The difference between the files that a host has and those that it should have, and what it restarts.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde_json::Value;

use super::{
    running::{is_core, pod_name},
    state::HostState,
    target::Target,
};
use crate::{
    backup,
    base::secrets::Secrets,
    config::{paths, yaml},
    host::{File, FileSet, Host, Permissions, services::KUBELET},
    kubeadm::{
        spelling,
        static_pod::{API_SERVER, ETCD, StaticPod},
    },
    pki,
};

#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// `None` removes the file.
    pub files: BTreeMap<PathBuf, Option<File>>,
    /// What the host has at those paths now.
    pub previous: FileSet,
    /// Manifests' names, and `kubelet`.
    pub restart: BTreeSet<String>,
    /// The target's components are installed too, while the kubelet is stopped.
    pub components: bool,
    /// Those that somebody changed after the agent wrote them.
    pub edited: Vec<PathBuf>,
    /// The hashes to remember afterwards, where the changes come from the config.
    pub remember: Option<BTreeMap<PathBuf, String>>,
    /// Recorded with another hash, although they are as the config wants them. `None` is for one that is rightly gone.
    pub misrecorded: BTreeMap<PathBuf, Option<String>>,
    /// For the files and folders that are new on this host.
    pub permissions: BTreeMap<PathBuf, Permissions>,
}

/// A manifest or the kubelet's config as data, so that another spelling is no change.
fn as_data(path: &Path, file: &File) -> Option<Value> {
    let generated = pod_name(path).is_some() || path == Path::new(paths::KUBELET_CONFIG);
    let mut data: Value = generated.then(|| yaml::parse(&file.content).ok())??;
    // kubeadm's minors differ in whether they write this empty field.
    if let Some(metadata) = data.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("creationTimestamp");
    }
    spelling::normalize(&mut data);
    Some(data)
}

fn same(path: &Path, old: Option<&File>, new: Option<&File>) -> bool {
    let same_data = |(old, new)| as_data(path, old).is_some_and(|old| Some(old) == as_data(path, new));
    old == new || old.zip(new).is_some_and(same_data)
}

impl Changes {
    pub fn toward(host: &Host, target: &Target) -> Result<Self> {
        let written = HostState::load(host)?.files;
        let mut wanted: BTreeMap<_, _> = written.keys().map(|path| (path.clone(), None)).collect();
        wanted
            .extend(target.material.iter().chain(&target.files).map(|(path, file)| (path.clone(), Some(file.clone()))));
        let mut changes = Self::between(host, wanted)?;
        let is_ours = |path: &PathBuf, old: &File| written.get(path) == Some(&pki::sha256_hex(&old.content));
        let edited =
            changes.previous.iter().filter(|(path, old)| !target.material.contains_key(*path) && !is_ours(path, old));
        changes.edited = edited.map(|(path, _)| path.clone()).collect();
        for (path, recorded) in written.iter().filter(|(path, _)| !changes.files.contains_key(*path)) {
            let found = host.read(path)?.map(|file| pki::sha256_hex(&file.content));
            if found.as_ref() != Some(recorded) {
                changes.misrecorded.insert(path.clone(), found);
            }
        }
        let mut remember = BTreeMap::new();
        for (path, file) in &target.files {
            // One that only differs in spelling stays as it is.
            let staying = if changes.files.contains_key(path) { None } else { host.read(path)? };
            remember.insert(path.clone(), pki::sha256_hex(&staying.as_ref().unwrap_or(file).content));
        }
        (changes.remember, changes.permissions) = (Some(remember), target.permissions.clone());
        Ok(changes)
    }

    pub fn between(host: &Host, wanted: BTreeMap<PathBuf, Option<File>>) -> Result<Self> {
        let mut changes = Self::default();
        for (path, new) in wanted {
            let old = host.read(&path)?;
            if !same(&path, old.as_ref(), new.as_ref()) {
                changes.previous.extend(old.map(|old| (path.clone(), old)));
                changes.files.insert(path, new);
            }
        }
        let mut manifests = host.read_tree(paths::MANIFESTS)?;
        manifests.extend(changes.files.iter().filter_map(|(path, file)| Some((path.clone(), file.clone()?))));
        changes.restart = restarts(changes.files.keys(), &manifests);
        Ok(changes)
    }

    /// A kubelet of another version replaces every static pod, all at once. So they stop with the old one, in order.
    pub fn with_components(mut self, target: &Target) -> Self {
        self.components = !target.components.is_empty();
        if target.components.iter().any(|(component, _)| component.archive || component.path.ends_with(KUBELET)) {
            self.restart.extend(target.pod_names().into_iter().chain([KUBELET.into()]));
        }
        self
    }

    /// What to show and to ask before these files, which were edited by hand, are replaced.
    pub fn question(&self, edited: &[PathBuf]) -> Option<(String, String)> {
        let mut undone = self.clone();
        undone.files.retain(|path, _| edited.contains(path));
        let names = Vec::from_iter(edited.iter().map(|path| path.display().to_string())).join(", ");
        (!edited.is_empty()).then(|| {
            (
                format!("these files were edited by hand, and the config would make these changes:\n{}", undone.diff()),
                format!("Edits by hand in {names} would be set aside; to keep them, put them in the config."),
            )
        })
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && !self.components
    }

    pub fn restarts(&self, name: &str) -> bool {
        self.restart.contains(name)
    }

    /// What would otherwise be lost: edits by hand, keys, and files that the agent did not make.
    pub fn to_set_aside(&self) -> FileSet {
        let managed = |path: &Path| self.remember.as_ref().is_some_and(|managed| managed.contains_key(path));
        let precious = |path: &PathBuf| {
            self.edited.contains(path)
                || !(managed(path) || pki::is_leaf(path) || path.starts_with(paths::KUBEADM_INPUT))
        };
        let replaced = self.previous.iter().filter(|(path, _)| self.remember.is_some() && precious(path));
        replaced.map(|(path, file)| (path.clone(), file.clone())).collect()
    }

    /// A unified diff.
    pub fn diff(&self) -> String {
        self.diffs().into_values().collect()
    }

    /// A file that may hold a secret anywhere is only named.
    pub fn diffs(&self) -> BTreeMap<PathBuf, String> {
        self.files.iter().map(|(path, new)| (path.clone(), diff(path, self.previous.get(path), new.as_ref()))).collect()
    }
}

fn diff(path: &Path, old: Option<&File>, new: Option<&File>) -> String {
    let name = path.display().to_string();
    let shown = |file: Option<&File>| file.map_or(Some(String::new()), |file| shown(path, file));
    if let Some((old, new)) = shown(old).zip(shown(new)).filter(|(old, new)| old != new) {
        return similar::TextDiff::from_lines(&old, &new).unified_diff().header(&name, &name).to_string();
    }
    let verb = match (old, new) {
        (_, None) => "removed",
        (None, _) => "new",
        _ => "changed",
    };
    format!("{name}: {verb} (content hidden)\n")
}

/// A file as a diff may show it, if it is of a kind whose secrets can be told from the rest.
fn shown(path: &Path, file: &File) -> Option<String> {
    let mut secrets = Secrets::default();
    let is_plain = path == Path::new(paths::SYSCTLS) || path.parent() == Some(Path::new(paths::KUBELET_DIR));
    let text = match as_data(path, file) {
        Some(mut data) => {
            secrets.take_from(&mut data, pod_name(path).is_none_or(|name| is_core(&name)));
            yaml::to_string(&data).ok()?
        }
        None => is_plain.then(|| String::from_utf8_lossy(&file.content).into_owned())?,
    };
    Some(secrets.scrub(&text))
}

/// etcd reads its own certificates anew for each connection. Only one that keeps its key changes in one step, and a
/// file that is mounted by itself does not change in the pod at all.
fn is_reloaded_by_etcd(path: &Path, changed: &BTreeSet<&PathBuf>, manifests: &FileSet) -> bool {
    let is_reloaded = |etcd: StaticPod| {
        let is_own = ["cert-file", "peer-cert-file"].iter().any(|flag| etcd.flag(flag).map(Path::new) == Some(path));
        let mut mounts = etcd.0["spec"]["containers"][0]["volumeMounts"].as_array().into_iter().flatten();
        is_own && mounts.all(|mount| mount["mountPath"].as_str().map(Path::new) != Some(path))
    };
    pki::consumers(path) == [ETCD]
        && !changed.contains(&path.with_extension("key"))
        && StaticPod::among(manifests, ETCD).is_ok_and(is_reloaded)
}

/// The pods that read those files, and the kubelet if it does.
pub fn restarts<'a>(changed: impl Iterator<Item = &'a PathBuf>, manifests: &FileSet) -> BTreeSet<String> {
    let pods = manifests.iter().filter_map(|(path, file)| Some((pod_name(path)?, StaticPod::parse(file).ok()?)));
    let reads: BTreeMap<_, _> = pods.map(|(name, pod)| (name, backup::referenced(&pod.0))).collect();
    let (changed, mut restart) = (BTreeSet::from_iter(changed), BTreeSet::new());
    for path in changed.iter().copied().filter(|path| !is_reloaded_by_etcd(path, &changed, manifests)) {
        restart.extend(pod_name(path));
        let consumers = pki::consumers(path).iter().filter(|name| **name == KUBELET || reads.contains_key(**name));
        restart.extend(consumers.map(|name| name.to_string()));
        restart.extend(reads.iter().filter(|(_, read)| read.contains(path)).map(|(name, _)| name.clone()));
        restart
            .extend(path.to_string_lossy().starts_with("/etc/systemd/system/kubelet.service").then(|| KUBELET.into()));
        restart.extend(path.starts_with(paths::API_SERVER_FILES).then(|| API_SERVER.into()));
    }
    // An API server talks only to its own etcd, so it must drain before that one stops.
    if restart.contains(ETCD) && reads.contains_key(API_SERVER) {
        restart.insert(API_SERVER.into());
    }
    restart
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubeadm::static_pod::CORE;

    fn manifest(flag: &str) -> File {
        let container = json!({
            "command": ["run", flag], "env": [{"name": "KEY", "value": "hunter2"}],
            "volumeMounts": [{"name": "own", "mountPath": "/etc/own"}],
        });
        let volume = json!({"name": "own", "hostPath": {"path": "/etc/own"}});
        StaticPod(json!({"spec": {"containers": [container], "volumes": [volume]}})).to_file().unwrap()
    }

    fn changes(path: &str, file: File) -> Changes {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        for pod in CORE {
            host.write(paths::manifest(pod), &manifest(&format!("--config=/etc/own/{pod}.yaml"))).unwrap();
        }
        Changes::between(&host, [(path.into(), Some(file))].into()).unwrap()
    }

    #[test]
    fn only_what_reads_a_changed_file_restarts() {
        for (path, restart) in [
            ("/etc/kubernetes/manifests/kube-scheduler.yaml", "kube-scheduler"),
            ("/etc/kubernetes/manifests/etcd.yaml", "etcd kube-apiserver"),
            ("/etc/kubernetes/pki/apiserver.crt", "kube-apiserver"),
            ("/etc/own/kube-scheduler.yaml", "kube-scheduler"),
            ("/var/lib/kubelet/config.yaml", "kubelet"),
            ("/etc/systemd/system/kubelet.service.d/10-own.conf", "kubelet"),
            ("/etc/kubernetes/admin.conf", ""),
        ] {
            assert_eq!(Vec::from_iter(changes(path, manifest("--v=2")).restart).join(" "), restart, "{path}");
        }
    }

    #[test]
    fn etcd_goes_on_running_only_with_a_certificate_that_it_can_reload() {
        let (folder, cert, key) = ["", "/peer.crt", "/peer.key"].map(|it| format!("{}/etcd{it}", paths::PKI)).into();
        let authority = paths::ETCD_CA_CERT.to_owned();
        for (changed, flag, mounted, restarts_etcd) in [
            (vec![&cert], &cert, &folder, false),
            (vec![&cert, &key], &cert, &folder, true),
            (vec![&cert, &authority], &cert, &folder, true),
            (vec![&cert], &cert, &cert, true),
            (vec![&cert], &authority, &folder, true),
        ] {
            let command = ["etcd".into(), format!("--peer-cert-file={flag}")];
            let container = json!({"command": command, "volumeMounts": [{"mountPath": mounted}]});
            let etcd = StaticPod(json!({"spec": {"containers": [container]}})).to_file().unwrap();
            let changed = Vec::from_iter(changed.into_iter().map(PathBuf::from));
            let restart = restarts(changed.iter(), &[(paths::manifest(ETCD).into(), etcd)].into());
            assert_eq!(restart.contains(ETCD), restarts_etcd, "{changed:?} with {flag} in {mounted}");
        }
    }

    #[test]
    fn another_spelling_of_a_manifest_is_no_change() {
        let as_json = StaticPod::parse(&manifest("--config=/etc/own/etcd.yaml")).unwrap().0.to_string();
        assert!(changes(&paths::manifest(ETCD), File::private(as_json)).is_empty());
    }

    #[test]
    fn a_diff_shows_flags_and_hides_secrets() {
        assert!(changes(&paths::manifest(ETCD), manifest("--v=2")).diff().contains("--v=2"));
        for (path, file) in
            [(paths::manifest(ETCD), manifest("--db-password=hunter2")), ("/key".into(), File::public("hunter2"))]
        {
            let diff = changes(&path, file).diff();
            assert!(diff.contains(&path) && !diff.contains("hunter2"), "{diff}");
        }
    }
}
