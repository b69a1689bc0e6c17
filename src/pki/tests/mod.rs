mod authorities;
mod credentials;
mod formats;
#[cfg(feature = "real-programs")]
mod real_programs;
mod renewal;
mod requests;
mod rotation;

use std::{path::Path, time::Duration};

use jiff::Timestamp;

use super::{fitness::Held, sign::DAY, x509::Cert, *};
use crate::{
    config::{Endpoint, KeyAlgorithm, Role, Settings, paths},
    host::{File, FileSet},
};

const CONFIG: &str = "
clusterName: demo
kubernetesVersion: v1.33.4
endpoint: api.demo.test:6443
nodes:
  cp1: {address: 192.0.2.11}
  cp2: {address: 192.0.2.12}
  w1: {role: worker}
  w3: {role: worker, address: 192.0.2.23}
";

/// With Konnectivity, extra SANs, and the keys that are quickest to make.
fn settings() -> Settings {
    let konnectivity = "konnectivity: {enabled: true, host: tunnel.demo.test}";
    let mut settings = Settings::for_tests(&format!("{CONFIG}{konnectivity}"), "cp1");
    settings.certificates.key_algorithm = KeyAlgorithm::EcdsaP256;
    settings.api_server.extra_sans = vec!["lb.demo.test".into(), "198.51.100.1".into(), "*.api.demo.test".into()];
    settings
}

fn with_aws_iam() -> Settings {
    let aws_iam = "apiServer: {awsIam: {image: registry.test/authenticator:v1}}";
    Settings::for_tests(&format!("{CONFIG}{aws_iam}\ncertificates: {{keyAlgorithm: ECDSA-P256}}"), "cp1")
}

fn day(number: u32) -> Timestamp {
    "2030-01-01T00:00:00Z".parse::<Timestamp>().unwrap() + DAY * number
}

/// What bootstrap makes of `files`.
fn complete(settings: &Settings, mut files: FileSet, now: Timestamp) -> FileSet {
    files.extend(found(settings, &files, now).unwrap());
    files.extend(issue(settings, &files, Scope::Unfit, now).unwrap());
    files
}

fn cluster(settings: &Settings) -> FileSet {
    complete(settings, FileSet::new(), day(0))
}

fn at(name: &str) -> std::path::PathBuf {
    Path::new(paths::KUBERNETES).join(name)
}

fn without(files: &FileSet, names: &[&str]) -> FileSet {
    files.clone().into_iter().filter(|(path, _)| names.iter().all(|name| at(name) != *path)).collect()
}

fn cert(files: &FileSet, name: &str) -> Cert {
    let load = if name.ends_with(".conf") { Held::kubeconfig } else { Held::pair };
    load(files, &at(name)).unwrap().chain.first().clone()
}

fn file_names(files: &FileSet) -> Vec<&str> {
    files.keys().map(|path| path.file_name().unwrap().to_str().unwrap()).collect()
}

fn faults(settings: &Settings, files: &FileSet, now: Timestamp) -> Vec<String> {
    let reports = inspect(settings, files, now).into_iter().filter(|report| report.state.needs_action());
    reports.map(|report| format!("{}: {}", report.path.display(), report.state)).collect()
}

#[track_caller]
fn assert_settled(settings: &Settings, files: &FileSet, now: Timestamp) {
    assert_eq!(faults(settings, files, now), [""; 0]);
    assert_eq!(issue(settings, files, Scope::Unfit, now).unwrap(), FileSet::new());
}

#[track_caller]
fn problem<T: std::fmt::Debug>(result: anyhow::Result<T>) -> String {
    result.unwrap_err().downcast::<Problem>().unwrap().to_string()
}
