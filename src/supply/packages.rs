//! The programs that a host needs, and where their makers publish them.

use std::{fmt, io::Read, path::Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Blob, versions};
use crate::{
    base::{refuse, refuse_unless, secrets},
    config::{Role, Settings, Version, addons::Action, remote::Downloads, values::Url},
    host::download,
};

const LONGEST_CHECKSUM_FILE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Arch {
    #[value(alias = "x86_64", alias = "x86-64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Arch {
    pub const OWN: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::Amd64 { "amd64" } else { "arm64" })
    }
}

/// In the order of their installation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Package {
    Runc,
    CniPlugins,
    Containerd,
    Kubeadm,
    Kubelet,
    Kubectl,
    Restic,
    Etcd,
    Helm,
}

/// One package in one version.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    pub package: Package,
    /// Without a `v`.
    pub version: String,
    pub arch: Arch,
}

impl Package {
    /// The program by which a host is known to have it.
    pub fn program(self) -> &'static str {
        match self {
            Self::Runc => "runc",
            Self::CniPlugins => "host-local",
            Self::Containerd => "containerd",
            Self::Kubeadm => "kubeadm",
            Self::Kubelet => "kubelet",
            Self::Kubectl => "kubectl",
            Self::Restic => "restic",
            Self::Etcd => "etcdutl",
            Self::Helm => "helm",
        }
    }

    pub fn release(self, settings: &Settings, downloads: &Downloads, arch: Arch) -> Release {
        let supported = versions::programs_for(settings.kubernetes_version);
        let (given, default) = match self {
            Self::Runc => (&downloads.runc, supported.runc),
            Self::CniPlugins => (&downloads.cni_plugins, supported.cni_plugins),
            Self::Containerd => (&downloads.containerd, supported.containerd),
            Self::Kubeadm | Self::Kubelet | Self::Kubectl => (&None, settings.kubernetes_version),
            Self::Restic => (&downloads.restic, supported.restic),
            Self::Etcd => (&downloads.etcd, etcd_for(settings)),
            Self::Helm => (&downloads.helm, supported.helm),
        };
        let version = given.as_ref().map_or(default.to_string(), |tag| tag.0.clone());
        Release { package: self, version: version.trim_start_matches('v').into(), arch }
    }
}

/// All that a host with these settings needs, less what its `components` bring.
pub fn packages_of(settings: &Settings) -> Vec<Package> {
    use Package::*;
    let has_charts = settings.addons.iter().any(|addon| matches!(addon.action, Action::Helm(_) | Action::Kustomize(_)));
    let mut all = vec![Runc, CniPlugins, Containerd, Kubeadm, Kubelet];
    if settings.node.role == Role::ControlPlane {
        all.extend(
            [Some(Kubectl), settings.backup.as_ref().map(|_| Restic), Some(Etcd), has_charts.then_some(Helm)]
                .into_iter()
                .flatten(),
        );
    }
    all.retain(|package| !settings.tuning.components.iter().any(|own| own.path.ends_with(package.program())));
    all
}

/// The build of the agent for a host: this very one, or for another processor the one that was released beside it.
pub fn agent_for(arch: Arch) -> Result<Blob> {
    if arch == Arch::OWN {
        return Blob::open(Path::new("/proc/self/exe"));
    }
    let beside = std::env::current_exe()?.with_file_name(format!("agent-linux-{arch}"));
    refuse_unless!(
        beside.exists(),
        "a host needs the agent for {arch}; put that of the same release at {}",
        beside.display()
    );
    Blob::open(&beside)
}

/// `etcd recover` needs an etcd of the cluster's own minor.
pub(super) fn etcd_for(settings: &Settings) -> Version {
    let own = settings.etcd.image_tag.as_ref().and_then(|tag| Version::of_image(&format!("etcd:{tag}")));
    own.unwrap_or(usual_etcd(settings.kubernetes_version))
}

/// It has the minor of kubeadm's default.
pub(super) fn usual_etcd(kubernetes: Version) -> Version {
    match kubernetes.minor {
        ..=33 => Version::new(3, 5, 32),
        34..=36 => Version::new(3, 6, 11),
        _ => Version::new(3, 7, 0),
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", serde_json::json!(self.package).as_str().unwrap_or_default(), self.version)
    }
}

/// A mirror's URL may have a password.
pub fn masked(url: &str) -> String {
    secrets::scrub(url)
}

impl Release {
    /// The folder of its downloads without a scheme, its file, and the file with its checksum.
    fn source(&self) -> (String, String, String) {
        let Self { package, version, arch } = self;
        let github = |project| format!("github.com/{project}/releases/download/v{version}");
        let beside = |folder, file: String, ending| (folder, file.clone(), format!("{file}.{ending}"));
        match package {
            Package::Runc => (github("opencontainers/runc"), format!("runc.{arch}"), "runc.sha256sum".into()),
            Package::CniPlugins => beside(
                github("containernetworking/plugins"),
                format!("cni-plugins-linux-{arch}-v{version}.tgz"),
                "sha256",
            ),
            Package::Containerd => beside(
                github("containerd/containerd"),
                format!("containerd-static-{version}-linux-{arch}.tar.gz"),
                "sha256sum",
            ),
            Package::Kubeadm | Package::Kubelet | Package::Kubectl => {
                beside(format!("dl.k8s.io/release/v{version}/bin/linux/{arch}"), package.program().into(), "sha256")
            }
            Package::Restic => {
                (github("restic/restic"), format!("restic_{version}_linux_{arch}.bz2"), "SHA256SUMS".into())
            }
            Package::Etcd => {
                (github("etcd-io/etcd"), format!("etcd-v{version}-linux-{arch}.tar.gz"), "SHA256SUMS".into())
            }
            Package::Helm => beside("get.helm.sh".into(), format!("helm-v{version}-linux-{arch}.tar.gz"), "sha256sum"),
        }
    }

    /// The URL of its file, and the checksum that is published for it.
    pub fn locate(&self, mirror: Option<&Url>) -> Result<(String, String)> {
        let (folder, file, sums) = self.source();
        let origin = mirror.map_or("https:/", |mirror| mirror.0.trim_end_matches('/'));
        let (url, sums_url) = (format!("{origin}/{folder}/{file}"), format!("{origin}/{folder}/{sums}"));
        let mut listed = String::new();
        download::get(&sums_url)
            .and_then(|it| Ok(it.take(LONGEST_CHECKSUM_FILE).read_to_string(&mut listed)?))
            .with_context(|| cannot_download(&sums_url))?;
        let Some(expected) = checksum_of(&file, &listed) else {
            refuse!("{} has no checksum for {file}", masked(&sums_url))
        };
        Ok((url, expected))
    }

    /// Its programs by their names, checked and unpacked.
    pub fn download(&self, mirror: Option<&Url>) -> Result<Vec<(String, Blob)>> {
        let ((_, file, sums), (url, expected)) = (self.source(), self.locate(mirror)?);
        let blob = download::get(&url).and_then(Blob::store).with_context(|| cannot_download(&url))?;
        refuse_unless!(
            blob.sha256 == expected,
            "{} has the checksum {}, and {sums} says {expected}",
            masked(&url),
            blob.sha256
        );
        let programs = self.unpack(&file, blob).with_context(|| format!("cannot unpack {file}"))?;
        refuse_unless!(
            programs.iter().any(|(name, _)| name == self.package.program()),
            "{file} has no {}",
            self.package.program()
        );
        Ok(programs)
    }

    fn unpack(&self, file: &str, blob: Blob) -> Result<Vec<(String, Blob)>> {
        let own = self.package.program().to_owned();
        if file.ends_with(".bz2") {
            return Ok(vec![(own, Blob::store(bzip2::read::MultiBzDecoder::new(blob.reader()))?)]);
        }
        if !file.ends_with("gz") {
            return Ok(vec![(own, blob)]);
        }
        let mut programs = Vec::new();
        for entry in tar::Archive::new(flate2::read::MultiGzDecoder::new(blob.reader())).entries()? {
            let entry = entry?;
            let name = entry.path()?.file_name().map(|name| name.to_string_lossy().into_owned()).unwrap_or_default();
            let is_program = entry.header().entry_type().is_file() && entry.header().mode()? & 0o100 != 0;
            if is_program && Path::new(&name).extension().is_none() && name != "containerd-stress" {
                programs.push((name, Blob::store(entry)?));
            }
        }
        Ok(programs)
    }
}

fn cannot_download(url: &str) -> String {
    format!("cannot download {}; check the version, or set downloads.mirror", masked(url))
}

/// `listed` has a bare checksum, or lines as sha256sum prints them.
fn checksum_of(file: &str, listed: &str) -> Option<String> {
    listed.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let sum = words.next().filter(|sum| sum.len() == 64)?;
        words.next().is_none_or(|name| name.rsplit(['/', '*']).next() == Some(file)).then(|| sum.to_lowercase())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_is_found_in_each_makers_format() {
        let (own, other) = ("a".repeat(64), "b".repeat(64));
        for (listed, is_found) in [
            (own.clone(), true),
            (format!("{} *dist/runc.amd64\r\n", own.to_uppercase()), true),
            (format!("-----BEGIN PGP SIGNED MESSAGE-----\n\n{other}  runc.arm64\n{own}  runc.amd64\n"), true),
            (format!("{other}  runc.amd64.asc"), false),
            ("<html>".into(), false),
        ] {
            assert_eq!(checksum_of("runc.amd64", &listed), is_found.then(|| own.clone()), "{listed}");
        }
    }
}
