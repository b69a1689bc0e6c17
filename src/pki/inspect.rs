//! The state of every certificate on a host.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Serialize;

use super::{
    Problem, State,
    authority::Authority,
    fitness::{Examiner, Held, Margin, by_time},
    kubeconfig::Kubeconfig,
    layout::{Ca, KUBELET_SERVER, content, has_extension},
    leaves::leaves,
    sign::DAY,
    x509::{Cert, Chain},
};
use crate::{
    config::{Role, Settings, paths},
    host::FileSet,
};

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub path: PathBuf,
    pub subject: String,
    pub issuer: String,
    pub expires: Option<Timestamp>,
    pub is_ca: bool,
    /// In JSON, `state` and, for a misfit or a broken one, `reason`.
    #[serde(flatten)]
    pub state: State,
}

impl Report {
    fn new(path: impl AsRef<Path>, cert: Option<&Cert>, state: State) -> Self {
        Self {
            path: path.as_ref().to_owned(),
            subject: cert.map(|cert| cert.subject.clone()).unwrap_or_default(),
            issuer: cert.map(|cert| cert.issuer.clone()).unwrap_or_default(),
            expires: cert.map(|cert| cert.not_after),
            is_ca: cert.is_some_and(|cert| cert.is_ca),
            state,
        }
    }

    fn broken(path: impl AsRef<Path>, reason: impl ToString) -> Self {
        Self::new(path, None, State::Broken(reason.to_string()))
    }
}

/// The CAs, then what the host should have, whether it does or not, then whatever else it has.
pub fn inspect(settings: &Settings, files: &FileSet, now: Timestamp) -> Vec<Report> {
    let examiner = Examiner { settings, files, now };
    let is_worker = settings.node.role == Role::Worker;
    let (mut reports, mut authorities) = (Vec::new(), Vec::new());
    for &ca in if is_worker { &[Ca::Cluster][..] } else { &Ca::ALL } {
        match Authority::load(ca, files) {
            Ok(authority) => {
                let certs = authority.bundle.all().iter();
                reports.extend(certs.map(|cert| Report::new(ca.cert(), Some(cert), ca_state(cert, now))));
                authorities.push(authority);
            }
            Err(Problem::Missing(path)) => {
                reports.push(Report { is_ca: true, ..Report::broken(path, "it is missing") })
            }
            Err(problem) => reports.push(Report { is_ca: true, ..Report::broken(ca.cert(), problem) }),
        }
    }
    for leaf in leaves(settings) {
        let authority = authorities.iter().find(|authority| authority.ca == leaf.ca);
        if !examiner.does_without(&leaf, authority) {
            let (cert, state) = examiner.examine(&leaf, authority);
            reports.push(Report::new(&leaf.path, cert.as_ref(), state));
        }
    }
    if is_worker {
        reports.extend(worker_faults(settings, files));
    }
    for (path, file) in files {
        if reports.iter().all(|report| report.path != *path) {
            reports.extend(other(examiner, &authorities, path, &file.content));
        }
    }
    reports
}

fn ca_state(cert: &Cert, now: Timestamp) -> State {
    match by_time(cert, Margin::Third, None, now) {
        State::Ok | State::Due if cert.not_after.duration_since(now).unsigned_abs() < DAY * 365 => State::CaEndsSoon,
        State::Due => State::Ok,
        state => state,
    }
}

fn worker_faults(settings: &Settings, files: &FileSet) -> Vec<Report> {
    let mut faults = Vec::new();
    if let Err(error) = Held::kubeconfig(files, Path::new(paths::KUBELET_CONF)) {
        faults.push(Report::broken(paths::KUBELET_CONF, format!("{error:#}")));
    }
    if settings.api_server.verify_kubelets && content(files, KUBELET_SERVER).is_none() {
        faults.push(Report::broken(KUBELET_SERVER, "it is missing; run `agent certs approve` on a control-plane host"));
    }
    faults
}

/// A file that the agent does not issue, if it holds a certificate.
fn other(examiner: Examiner, authorities: &[Authority], path: &Path, text: &[u8]) -> Option<Report> {
    let Examiner { settings, files, now } = examiner;
    let (pem, source) = if has_extension(path, "conf") {
        let kubeconfig = Kubeconfig::parse(text).ok()?;
        (kubeconfig.cert(files).ok()?, kubeconfig.cert_file().unwrap_or(path).to_owned())
    } else if has_extension(path, "crt") || (has_extension(path, "pem") && path.starts_with(paths::KUBELET_DIR)) {
        (text.to_vec(), path.to_owned())
    } else {
        return None;
    };
    let chain = match Chain::parse(&pem) {
        Ok(chain) => chain,
        Err(error) => return Some(Report::broken(path, error)),
    };
    let cert = chain.first();
    let issuer = authorities.iter().find(|authority| authority.issued(&chain));
    let rotates = [paths::KUBELET_CLIENT, KUBELET_SERVER].map(Path::new).contains(&source.as_path());
    let has_own_serving_pair = settings.node.role == Role::ControlPlane && settings.api_server.verify_kubelets;
    // Nobody verifies the one that a kubelet signed for itself, nor one that it has stopped using.
    let is_idle =
        path == Path::new(paths::KUBELET_SERVING_CERT) || (path == Path::new(KUBELET_SERVER) && has_own_serving_pair);
    let state = if is_idle {
        State::Ok
    } else if cert.is_ca {
        ca_state(cert, now)
    } else if rotates && issuer.is_none() && authorities.iter().any(|authority| authority.ca == Ca::Cluster) {
        State::Misfit(format!("it is not signed by {}", paths::CA_CERT))
    } else {
        by_time(cert, if rotates { Margin::Twelfth } else { Margin::Third }, issuer.map(|issuer| issuer.ends), now)
    };
    Some(Report::new(path, Some(cert), state))
}
