//! Which key files the static pods read, and the two flags that a rotation changes.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    backup::named_by,
    base::{refuse, refuse_unless},
    config::{paths, sha256},
    fleet::Session,
    host::{File, FileSet},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, ETCD, StaticPod},
    node::{
        running,
        state::{self, HostState},
    },
    pki::{self, Edits, Key, KeySet, Lineage},
};

const ENCRYPTION: &str = "encryption-provider-config";
const SIGNING_CERT: &str = "cluster-signing-cert-file";
const SIGNING_KEY: &str = "cluster-signing-key-file";

/// Each flag, and the file in the PKI that it must name.
const READERS: [(Key, &str, &str, &str); 11] = [
    (Key::Ca, API_SERVER, "client-ca-file", "ca.crt"),
    (Key::Ca, API_SERVER, "kubelet-certificate-authority", "ca.crt"),
    (Key::Ca, CONTROLLER_MANAGER, "root-ca-file", "ca.crt"),
    (Key::Ca, CONTROLLER_MANAGER, SIGNING_KEY, "ca.key"),
    (Key::EtcdCa, API_SERVER, "etcd-cafile", "etcd/ca.crt"),
    (Key::EtcdCa, ETCD, "trusted-ca-file", "etcd/ca.crt"),
    (Key::EtcdCa, ETCD, "peer-trusted-ca-file", "etcd/ca.crt"),
    (Key::FrontProxyCa, API_SERVER, "requestheader-client-ca-file", "front-proxy-ca.crt"),
    (Key::ServiceAccount, API_SERVER, "service-account-key-file", "sa.pub"),
    (Key::ServiceAccount, API_SERVER, "service-account-signing-key-file", "sa.key"),
    (Key::ServiceAccount, CONTROLLER_MANAGER, "service-account-private-key-file", "sa.key"),
];

pub fn pod(session: &Session, name: &str) -> Result<StaticPod> {
    let missing = || format!("{} is missing or not valid; `agent upgrade` writes it again", paths::manifest(name));
    running::pod(session.host(), name)?.with_context(missing)
}

/// A component that reads another copy of a key would be left behind.
pub fn require_usual_files(session: &Session, keys: &BTreeSet<Key>) -> Result<()> {
    for (key, name, flag, file) in READERS.into_iter().filter(|(key, ..)| keys.contains(key)) {
        let (named, usual) = (named_by(&pod(session, name)?.0, flag), Path::new(paths::PKI).join(file));
        refuse_unless!(
            named.as_ref().is_none_or(|named| *named == usual),
            "--{flag} of {name} names {}, which a rotation of `{key}` would not change. Make it name {}, or leave `{key}` out",
            named.unwrap_or_default().display(),
            usual.display()
        );
    }
    let mut flags = session.settings.tuning.controller_manager.extra_args.keys();
    let own = flags.find(|flag| flag.0.starts_with("cluster-signing-") && flag.0.ends_with("-file"));
    if let Some(flag) = own.filter(|_| keys.contains(&Key::Ca)) {
        refuse!("a rotation of `ca` must set --{} itself; remove it from controllerManager.extraArgs", flag.0);
    }
    let mut api_server = pod(session, API_SERVER)?;
    if keys.contains(&Key::Encryption) && api_server.flag(ENCRYPTION).is_none() {
        api_server.set_flag(ENCRYPTION, Some(paths::ENCRYPTION_CONFIG));
    }
    refuse_unless!(
        !keys.contains(&Key::Encryption) || named_by(&api_server.0, ENCRYPTION).is_some(),
        "the API server's encryption config would be on no folder of the host; set `apiServer.encryptSecrets: true`, and run \
         `agent upgrade` on each control-plane host"
    );
    Ok(())
}

/// `None` if the API server has none.
pub fn encryption_path(session: &Session) -> Result<Option<PathBuf>> {
    Ok(named_by(&pod(session, API_SERVER)?.0, ENCRYPTION))
}

pub fn own_keys(session: &Session, keys: &BTreeSet<Key>) -> Result<KeySet> {
    let encryption = encryption_path(session)?.map(|path| session.host().require(path)).transpose()?;
    Ok(KeySet::of_host(keys, &session.credentials, encryption.as_deref()))
}

/// What goes with these credentials. The manifests are edited in place, so that nothing else in them changes.
pub fn edits(session: &Session, lineage: &Lineage, credentials: &FileSet) -> Result<Edits> {
    let (host, mut edits) = (session.host(), Edits::new());
    let mut edit = |name: &str, flags: &[(&str, Option<String>)]| {
        let mut manifest = pod(session, name)?;
        if flags.iter().any(|(flag, value)| manifest.flag(flag) != value.as_deref()) {
            flags.iter().for_each(|(flag, value)| manifest.set_flag(flag, value.as_deref()));
            edits.insert(paths::manifest(name).into(), Some(manifest.to_file()?));
        }
        anyhow::Ok(())
    };
    let has_flag = pod(session, API_SERVER)?.flag(ENCRYPTION).is_some();
    if let Some(is_on) = lineage.has_encryption().filter(|is_on| *is_on != has_flag) {
        edit(API_SERVER, &[(ENCRYPTION, is_on.then(|| paths::ENCRYPTION_CONFIG.into()))])?;
    }
    if lineage.signing_bundle().is_some() {
        let (signing, signs) =
            (pki::signing_certificate(credentials), credentials.contains_key(Path::new(paths::CA_KEY)));
        let in_pod = |name: &str| match signs {
            true => session.settings.certificates.directory.join(name).to_string_lossy().into_owned(),
            false => String::new(),
        };
        let cert = in_pod(if signing.is_some() { "ca-signing.crt" } else { "ca.crt" });
        edit(CONTROLLER_MANAGER, &[(SIGNING_CERT, Some(cert)), (SIGNING_KEY, Some(in_pod("ca.key")))])?;
        edits.insert(paths::SIGNING_CERT.into(), signing.map(File::public));
    }
    // Or they would pass for edits by hand. One that was edited by hand before stays so.
    let (before, mut state) = (HostState::load(host)?.files, HostState::load(host)?);
    for (path, new) in edits.iter().filter(|_| !before.is_empty()) {
        let is_as_written = host.read(path)?.is_some_and(|old| before.get(path) == Some(&sha256(&old.content)));
        match new {
            Some(new) if is_as_written || path == Path::new(paths::SIGNING_CERT) => {
                state = state.with_file(path.clone(), &new.content)
            }
            Some(_) => {}
            None => drop(state.files.remove(path)),
        }
    }
    if state.files != before {
        edits.insert(state::PATH.into(), Some(state.to_file()?));
    }
    Ok(edits)
}
