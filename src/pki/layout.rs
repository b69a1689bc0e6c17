//! Which file is where, who shares it and who reads it.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::{
    config::paths,
    host::{FileSet, Host},
};

pub const SA_KEY: &str = "/etc/kubernetes/pki/sa.key";
pub const SA_PUB: &str = "/etc/kubernetes/pki/sa.pub";
/// The serving certificate, with its key, of a kubelet that gets it by CSR.
pub const KUBELET_SERVER: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ca {
    Cluster,
    FrontProxy,
    Etcd,
}

impl Ca {
    pub const ALL: [Self; 3] = [Self::Cluster, Self::FrontProxy, Self::Etcd];

    pub fn cert(self) -> &'static Path {
        Path::new(match self {
            Self::Cluster => paths::CA_CERT,
            Self::FrontProxy => paths::FRONT_PROXY_CA_CERT,
            Self::Etcd => paths::ETCD_CA_CERT,
        })
    }

    pub fn key(self) -> PathBuf {
        key_of(self.cert())
    }

    pub fn common_name(self) -> &'static str {
        match self {
            Self::Cluster => "kubernetes",
            Self::FrontProxy => "front-proxy-ca",
            Self::Etcd => "etcd-ca",
        }
    }
}

pub fn key_of(cert: &Path) -> PathBuf {
    cert.with_extension("key")
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

pub fn content(files: &FileSet, path: impl AsRef<Path>) -> Option<&[u8]> {
    files.get(path.as_ref()).map(|file| file.content.as_slice())
}

/// The PKI folder, the kubeconfigs beside it and the kubelet's certificates.
pub fn read(host: &Host) -> Result<FileSet> {
    let mut files = host.read_tree(paths::PKI)?;
    let kubeconfigs = host.list(paths::KUBERNETES)?.into_iter().filter(|path| has_extension(path, "conf"));
    let kubelet = [paths::KUBELET_CLIENT, paths::KUBELET_SERVING_CERT, paths::KUBELET_SERVING_KEY, KUBELET_SERVER];
    for path in kubeconfigs.chain(kubelet.map(PathBuf::from)) {
        files.extend(host.read_tree(path)?);
    }
    Ok(files)
}

/// Whether every control-plane host has the same file here.
pub fn is_shared(path: &Path) -> bool {
    let others = [SA_KEY, SA_PUB, paths::LINEAGE, paths::ENCRYPTION_CONFIG, paths::AWS_IAM_CERT, paths::AWS_IAM_KEY];
    Ca::ALL.iter().any(|ca| path == ca.cert() || path == ca.key()) || others.map(Path::new).contains(&path)
}

/// Whether it is a certificate, key or kubeconfig that is issued for one host.
pub fn is_leaf(path: &Path) -> bool {
    let unread = [paths::ADMIN_CONF, paths::SUPER_ADMIN_CONF, "/etc/kubernetes/pki/etcd/healthcheck-client"];
    let is_unread = unread.iter().any(|name| Path::new(name).with_extension("") == path.with_extension(""));
    let is_kubelets_own = path.parent() == Some(Path::new(paths::KUBELET_DIR));
    is_unread || !(consumers(path).is_empty() || is_shared(path) || is_kubelets_own)
}

pub const ETCD: &str = "etcd";
pub const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const SCHEDULER: &str = "kube-scheduler";
pub const KONNECTIVITY: &str = "konnectivity-server";
pub const KUBELET: &str = "kubelet";

/// What must restart when the file changes.
pub fn consumers(path: &Path) -> &'static [&'static str] {
    if path.starts_with(paths::KUBELET_DIR) {
        return &[KUBELET];
    }
    match path.strip_prefix(paths::KUBERNETES).ok().and_then(Path::to_str).unwrap_or_default() {
        "pki/ca.crt" => &[API_SERVER, CONTROLLER_MANAGER, SCHEDULER, KONNECTIVITY, KUBELET],
        "pki/ca.key" | "controller-manager.conf" => &[CONTROLLER_MANAGER],
        "pki/front-proxy-ca.crt" | "pki/sa.key" => &[API_SERVER, CONTROLLER_MANAGER],
        "pki/etcd/ca.crt" => &[ETCD, API_SERVER],
        "pki/etcd/server.crt" | "pki/etcd/server.key" | "pki/etcd/peer.crt" | "pki/etcd/peer.key" => &[ETCD],
        "pki/apiserver.crt"
        | "pki/apiserver.key"
        | "pki/apiserver-kubelet-client.crt"
        | "pki/apiserver-kubelet-client.key"
        | "pki/apiserver-etcd-client.crt"
        | "pki/apiserver-etcd-client.key"
        | "pki/front-proxy-client.crt"
        | "pki/front-proxy-client.key"
        | "pki/sa.pub"
        | "pki/encryption-config.yaml"
        | "pki/aws-iam-authenticator.crt" => &[API_SERVER],
        "scheduler.conf" => &[SCHEDULER],
        "kubelet.conf" => &[KUBELET],
        "konnectivity-server.conf" | "pki/konnectivity-server.crt" | "pki/konnectivity-server.key" => &[KONNECTIVITY],
        _ => &[],
    }
}
