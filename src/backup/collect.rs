//! The files that a blank host needs besides etcd's data: the PKI, and all that the static pods read.

use std::{
    collections::BTreeSet,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    config::{paths, yaml},
    host::{File, FileSet, Host},
    kubeadm::static_pod::StaticPod,
};

/// Their flags name only inputs, so a missing file is an error. Another pod's may name what it has yet to write.
const CONTROL_PLANE: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

/// Fields that name a further file: in admission, authorization, egress and scheduler configs, and in kubeconfigs.
const PATH_FIELDS: &[&str] = &[
    "path",
    "kubeConfigFile",
    "kubeconfig",
    "certificate-authority",
    "client-certificate",
    "client-key",
    "tokenFile",
    "caBundle",
    "clientCert",
    "clientKey",
];

/// What belongs to the host's system or to the moment.
const NOT_THE_CLUSTERS: &[&str] = &[
    "/dev",
    "/proc",
    "/sys",
    "/run",
    "/var/run",
    "/var/log",
    "/etc/hosts",
    "/etc/hostname",
    "/etc/localtime",
    "/etc/machine-id",
    "/etc/os-release",
    "/etc/resolv.conf",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs/ca-bundle.crt",
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/usr/share/ca-certificates",
];

/// Files are held in memory.
const LARGEST_FILE: u64 = 16 << 20;

pub fn collect(host: &Host, etcd_data_dir: &Path) -> Result<FileSet> {
    let mut files = host.read_tree(paths::PKI)?;
    ensure!(
        files.contains_key(Path::new(paths::CA_CERT)),
        "{} is missing; back up on a control-plane host",
        paths::CA_CERT
    );
    files.extend(host.read_tree(paths::KUBEADM_INPUT)?);
    for path in host.list(paths::KUBERNETES)? {
        if path.extension().is_some_and(|extension| extension == "conf") {
            files.extend(host.read_tree(path)?);
        }
    }
    let mut manifests = FileSet::new();
    for (path, file) in host.read_tree(paths::PARKED)? {
        manifests.insert(Path::new(paths::MANIFESTS).join(path.strip_prefix(paths::PARKED)?), file);
    }
    manifests.extend(host.read_tree(paths::MANIFESTS)?);
    for (path, file) in manifests {
        let required = CONTROL_PLANE.iter().any(|pod| path == Path::new(&paths::manifest(pod)));
        match yaml::parse::<Value>(&file.content) {
            Ok(pod) => {
                for mut container in containers(&pod) {
                    container.pki.retain(|(real, usual)| host.is_same(real, usual).unwrap_or(false));
                    let inputs = container.read_inputs(host, etcd_data_dir, required);
                    files.extend(inputs.with_context(|| format!("cannot back up what {} refers to", path.display()))?);
                }
            }
            Err(error) if required => {
                let remedy = "`agent upgrade` with the running version writes it again";
                return Err(error.context(format!("cannot parse {} ({remedy})", path.display())));
            }
            // The kubelet makes nothing of it either.
            Err(_) => {}
        }
        files.insert(path, file);
    }
    Ok(files)
}

/// The host paths of the files that a pod's flags name, sorted; not its logs, sockets and folders.
pub fn referenced(manifest: &Value) -> Vec<PathBuf> {
    let mut found = BTreeSet::new();
    for container in containers(manifest) {
        found.extend(container.flagged(is_input).filter_map(|path| container.on_host(&path)));
    }
    found.into_iter().filter(|path| is_the_clusters(path)).collect()
}

/// The host path of the file that one flag names.
pub fn named_by(manifest: &Value, flag: &str) -> Option<PathBuf> {
    containers(manifest).find_map(|container| container.on_host(&container.flagged(|name| name == flag).last()?))
}

impl StaticPod {
    /// The files that it would read once the host has `planned`, by their paths in the container.
    pub fn inputs(&self, host: &Host, planned: &FileSet) -> Result<FileSet> {
        let mut files = FileSet::new();
        for container in containers(&self.0) {
            container.visit_inputs(false, |input| {
                let file = match planned.get(input.on_host) {
                    _ if files.contains_key(input.inside) => None,
                    Some(file) => Some(file.clone()),
                    None => input.read(host)?,
                };
                files.extend(file.clone().map(|file| (input.inside.to_owned(), file)));
                Ok(file)
            })?;
        }
        Ok(files)
    }

    /// What is mounted at that path in the container.
    pub fn host_path_of(&self, inside: &Path) -> Option<PathBuf> {
        containers(&self.0).find_map(|container| container.mounted_at(inside))
    }

    /// The files that its flags name, each with its path in the container and the one on the host that is mounted there.
    pub fn mounted_inputs(&self) -> Vec<(PathBuf, PathBuf)> {
        let of_container = |container: Container| {
            Vec::from_iter(
                container.flagged(is_input).filter_map(|path| Some((path.clone(), container.mounted_at(&path)?))),
            )
        };
        containers(&self.0).flat_map(of_container).collect()
    }
}

fn is_log(flag: &str) -> bool {
    flag.split(['-', '_']).any(|word| matches!(word, "log" | "logfile")) && !flag.contains("config")
}

fn is_input(flag: &str) -> bool {
    !is_log(flag) && !flag.ends_with("-dir") && flag != "uds-name"
}

fn is_the_clusters(path: &Path) -> bool {
    !NOT_THE_CLUSTERS.iter().any(|other| path.starts_with(other))
        && !path.extension().is_some_and(|extension| ["log", "sock", "socket"].iter().any(|other| extension == *other))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Resolves `.` and `..` by the text alone.
fn normalized(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::ParentDir => drop(plain.pop()),
            part => plain.push(part),
        }
        plain
    })
}

struct Container<'a> {
    spec: &'a Value,
    volumes: &'a Value,
    /// Folders of the PKI that kubeadm mounts from elsewhere, each with the usual path, by which the agent knows it.
    pki: Vec<(&'a Path, PathBuf)>,
}

fn host_path<'a>(pod: &'a Value, volume: &str) -> Option<&'a Path> {
    items(&pod["spec"]["volumes"]).find(|it| it["name"] == volume)?["hostPath"]["path"].as_str().map(Path::new)
}

/// kubeadm's `certificatesDir`, by the API server's manifest.
pub fn pki_dir(api_server: &Value) -> Option<&Path> {
    host_path(api_server, "k8s-certs").filter(|dir| !Path::new(paths::PKI).starts_with(dir))
}

fn containers(pod: &Value) -> impl Iterator<Item = Container<'_>> {
    let spec = &pod["spec"];
    let all = items(&spec["containers"]).chain(items(&spec["initContainers"]));
    let folders =
        [(pki_dir(pod), paths::PKI.into()), (host_path(pod, "etcd-certs"), Path::new(paths::PKI).join("etcd"))];
    let pki = Vec::from_iter(folders.into_iter().filter_map(|(real, usual)| Some((real?, usual))));
    all.map(move |container| Container { spec: container, volumes: &spec["volumes"], pki: pki.clone() })
}

impl Container<'_> {
    /// The absolute paths in the values of some flags, as the container sees them.
    fn flagged(&self, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = PathBuf> {
        let words = items(&self.spec["command"]).chain(items(&self.spec["args"])).filter_map(Value::as_str);
        let mut found = Vec::new();
        let mut pending = None;
        for word in words {
            let flag = word.starts_with('-').then(|| word.trim_start_matches('-'));
            let pair = flag.map_or_else(|| pending.map(|name| (name, word)), |flag| flag.split_once('='));
            pending = flag.filter(|_| pair.is_none());
            if let Some((_, value)) = pair.filter(|(name, _)| wanted(name)) {
                // As in `--tls-sni-cert-key=a.crt,a.key:example.com`.
                let parts = value.split(',').filter_map(|part| part.split(':').next());
                found.extend(parts.filter(|part| part.starts_with('/')).map(|part| normalized(part.as_ref())));
            }
        }
        found.into_iter()
    }

    /// Each mount's path in the container, and its volume's `hostPath`, which is null for other volumes.
    fn mounts(&self) -> impl Iterator<Item = (&Path, &Value, &str)> {
        items(&self.spec["volumeMounts"]).filter_map(|mount| {
            let volume = items(self.volumes).find(|volume| volume["name"] == mount["name"])?;
            Some((
                Path::new(mount["mountPath"].as_str()?),
                &volume["hostPath"],
                mount["subPath"].as_str().unwrap_or(""),
            ))
        })
    }

    fn mounted_at(&self, path: &Path) -> Option<PathBuf> {
        let covering = self.mounts().filter(|(point, ..)| path.starts_with(point));
        let (point, volume, sub_path) = covering.max_by_key(|(point, ..)| point.components().count())?;
        Some(normalized(&Path::new(volume["path"].as_str()?).join(sub_path).join(path.strip_prefix(point).ok()?)))
    }

    /// The same, with a file of the PKI by its usual path.
    fn on_host(&self, path: &Path) -> Option<PathBuf> {
        let real = self.mounted_at(path)?;
        let usual = self.pki.iter().find_map(|(folder, usual)| Some(usual.join(real.strip_prefix(folder).ok()?)));
        Some(usual.unwrap_or(real))
    }

    /// Offers `read` each file that the container needs, and those that the files it returns name in turn.
    fn visit_inputs(&self, required: bool, mut read: impl FnMut(&Input) -> Result<Option<File>>) -> Result<()> {
        let single_files =
            self.mounts().filter(|(_, volume, _)| matches!(volume["type"].as_str(), Some("File" | "FileOrCreate")));
        let mut queue: Vec<_> = single_files.map(|(point, ..)| (point.to_owned(), false)).collect();
        queue.extend(self.flagged(is_input).map(|path| (path, required)));
        let logs: BTreeSet<_> = self.flagged(is_log).collect();

        while let Some((inside, required)) = queue.pop() {
            let Some(on_host) = self.on_host(&inside).filter(|_| !logs.contains(&inside)) else { continue };
            let Some(file) = read(&Input { inside: &inside, on_host: &on_host, required })? else { continue };
            let folder = inside.parent().unwrap_or(&inside);
            for document in yaml::parse_all::<Value>(&file.content).unwrap_or_default() {
                queue.extend(named_in(&document).into_iter().map(|name| (normalized(&folder.join(name)), required)));
            }
        }
        Ok(())
    }

    fn read_inputs(&self, host: &Host, etcd_data_dir: &Path, required: bool) -> Result<FileSet> {
        let mut files = FileSet::new();
        self.visit_inputs(required, |input| {
            let path = input.on_host;
            if !is_the_clusters(path) || path.starts_with(etcd_data_dir) || files.contains_key(path) {
                return Ok(None);
            }
            let file = input.read(host)?;
            files.extend(file.clone().map(|file| (path.to_owned(), file)));
            Ok(file)
        })?;
        Ok(files)
    }
}

struct Input<'a> {
    /// Its path in the container.
    inside: &'a Path,
    on_host: &'a Path,
    required: bool,
}

impl Input<'_> {
    /// `None` for a folder or a socket.
    fn read(&self, host: &Host) -> Result<Option<File>> {
        let (path, shown) = (self.on_host, self.on_host.display());
        if !host.exists(path)? {
            ensure!(!self.required, "{shown} does not exist; put it back, as the pod cannot start without it");
            return Ok(None);
        }
        let metadata = host.locate(path)?.metadata().with_context(|| format!("cannot read {shown}"))?;
        if !metadata.is_file() {
            return Ok(None);
        }
        ensure!(
            metadata.len() <= LARGEST_FILE,
            "{shown} is over 16 MiB, too large for a configuration file; mount its folder instead"
        );
        host.read(path)?.with_context(|| format!("{shown} was deleted while it was being read")).map(Some)
    }
}

fn named_in(config: &Value) -> Vec<&str> {
    match config {
        Value::Array(items) => items.iter().flat_map(named_in).collect(),
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(key, value)| match value.as_str() {
                Some(name) if !name.is_empty() && PATH_FIELDS.contains(&key.as_str()) => vec![name],
                _ => named_in(value),
            })
            .collect(),
        _ => Vec::new(),
    }
}

/// The encryption config among a backup's files.
pub fn encryption_config_path(files: &FileSet) -> Result<PathBuf> {
    let api_server = files.get(Path::new(&paths::manifest("kube-apiserver")));
    let pod = api_server.map(|manifest| yaml::parse(&manifest.content)).transpose()?;
    let path = pod.and_then(|pod| named_by(&pod, "encryption-provider-config"));
    Ok(path.unwrap_or_else(|| paths::ENCRYPTION_CONFIG.into()))
}

/// Changes when later data may no longer work with these files.
pub fn keys_digest(files: &FileSet) -> Result<String> {
    let shared = ["ca.crt", "etcd/ca.crt", "sa.pub"].map(|name| Path::new(paths::PKI).join(name));
    let paths = shared.into_iter().chain([encryption_config_path(files)?]);
    let contents = Vec::from_iter(paths.filter_map(|path| Some(files.get(&path)?.content.as_slice())));
    Ok(crate::config::sha256(&contents.concat())[..16].into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::File;

    const API_SERVER: &str = "
spec:
  containers:
  - command:
    - kube-apiserver
    - --encryption-provider-config=/keys/encryption.yaml
    - --admission-control-config-file
    - /keys/admission/../admission/config.yaml
    - --tls-sni-cert-key=/keys/sni.crt,/keys/sni.key:example.test
    - --audit-log-path=/audit
    - --oidc-ca-file=/etc/ssl/certs/ca-certificates.crt
    - --cert-dir=/keys
    - --in-the-image=/usr/share/file
    volumeMounts:
    - {name: keys, mountPath: /keys}
    - {name: admission, mountPath: /keys/admission, subPath: v1}
    - {name: audit, mountPath: /audit}
    - {name: single, mountPath: /single}
    - {name: roots, mountPath: /etc/ssl/certs}
  volumes:
  - {name: keys, hostPath: {path: /srv/keys}}
  - {name: admission, hostPath: {path: /srv/admission}}
  - {name: audit, hostPath: {path: /srv/audit, type: FileOrCreate}}
  - {name: single, hostPath: {path: /srv/single, type: File}}
  - {name: roots, hostPath: {path: /etc/ssl/certs}}
";
    const OTHER_POD: &str = "
spec:
  containers:
  - args: [--writes=/data/later, --database=/data/etcd/db]
    volumeMounts: [{name: data, mountPath: /data}]
  volumes: [{name: data, hostPath: {path: /var/lib}}]
";
    const WANTED: &[(&str, &str)] = &[
        ("/etc/kubernetes/admin.conf", ""),
        ("/etc/kubernetes/agent/kubeadm.yaml", ""),
        ("/etc/kubernetes/manifests/kube-apiserver.yaml", API_SERVER),
        ("/etc/kubernetes/manifests/notes", "{{"),
        ("/etc/kubernetes/manifests/other.yaml", OTHER_POD),
        ("/etc/kubernetes/pki/ca.crt", ""),
        ("/srv/admission/v1/config.yaml", "plugins: [{path: hook.yaml}, {path: config.yaml}]"),
        ("/srv/admission/v1/hook.yaml", "kubeConfigFile: /keys/hook.conf"),
        ("/srv/keys/encryption.yaml", ""),
        ("/srv/keys/hook.conf", "users: [{user: {client-key: hook.key}}]"),
        ("/srv/keys/hook.key", ""),
        ("/srv/keys/sni.crt", ""),
        ("/srv/keys/sni.key", ""),
        ("/srv/single", ""),
    ];
    const UNWANTED: &[&str] = &[
        "/srv/audit",
        "/srv/keys/unused",
        "/etc/ssl/certs/ca-certificates.crt",
        "/usr/share/file",
        "/var/lib/etcd/db",
    ];

    fn collected(change: impl Fn(&Host)) -> Result<FileSet> {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        for (path, content) in WANTED.iter().copied().chain(UNWANTED.iter().map(|path| (*path, ""))) {
            host.write(path, &File::private(content)).unwrap();
        }
        change(&host);
        collect(&host, Path::new("/var/lib/etcd"))
    }

    #[test]
    fn all_that_the_manifests_refer_to_is_collected() {
        let expected = WANTED.iter().map(|(path, content)| (path.into(), File::private(*content))).collect();
        assert_eq!(collected(|_| ()).unwrap(), expected);
    }

    #[test]
    fn a_missing_input_is_an_error_that_names_it() {
        for path in ["/srv/keys/encryption.yaml", "/srv/keys/hook.key", paths::CA_CERT] {
            let error = collected(|host| host.remove(path).unwrap()).unwrap_err();
            assert!(format!("{error:#}").contains(path), "{error:#}");
        }
    }

    #[test]
    fn flags_map_to_host_paths() {
        let pod = yaml::parse(API_SERVER.as_bytes()).unwrap();
        let expected =
            ["/srv/admission/v1/config.yaml", "/srv/keys/encryption.yaml", "/srv/keys/sni.crt", "/srv/keys/sni.key"];
        assert_eq!(referenced(&pod), expected.map(PathBuf::from));
        assert_eq!(named_by(&pod, "encryption-provider-config"), Some("/srv/keys/encryption.yaml".into()));
    }
}
