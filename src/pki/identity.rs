//! Client credentials that are not kept on the host: the agent's own, and people's.

use std::{fmt, path::Path, time::Duration};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use secrecy::SecretString;

use super::{
    Problem,
    authority::Authority,
    fitness::Held,
    kubeconfig::{Credentials, Kubeconfig, render},
    layout::{Ca, content},
    leaves::{ADMIN, ETCD_CLIENT_OF_API_SERVER, ETCD_SERVER_CERT, MASTERS, NODE_PREFIX},
    sign::{DAY, Period, Profile, Usage, new_key},
    x509::{Chain, Name, key_block},
};
use crate::{
    config::{KeyAlgorithm, Settings, paths},
    host::FileSet,
};

const AGENT: &str = "controlplane-agent";

/// All three in PEM.
#[derive(Clone)]
pub struct Identity {
    pub ca: Vec<u8>,
    pub cert: Vec<u8>,
    pub key: SecretString,
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}

pub fn etcd_identity(files: &FileSet, now: Timestamp) -> Result<Identity> {
    let authority = Authority::load(Ca::Etcd, files)?;
    if !authority.is_external() {
        return fresh(&authority, &Profile::new(Usage::Client, AGENT), now);
    }
    let path = Path::new(ETCD_CLIENT_OF_API_SERVER);
    borrowed(&authority, &Held::pair(files, path).map_err(|error| Problem::unusable(path, error))?)
}

/// For the status port. It is of etcd's CA, whose certificates only control-plane hosts have.
pub fn status_identity(settings: &Settings, files: &FileSet, now: Timestamp) -> Result<Identity> {
    let authority = Authority::load(Ca::Etcd, files)?;
    if !authority.is_external() {
        let names = [Name::ip(settings.node.address), Name::new(&settings.node.etcd_host)];
        return fresh(&authority, &Profile::new(Usage::Server, AGENT).names(names), now);
    }
    let path = Path::new(ETCD_SERVER_CERT);
    borrowed(&authority, &Held::pair(files, path).map_err(|error| Problem::unusable(path, error))?)
}

/// The name of the Node in a kubelet's client certificate.
pub fn node_name(kubelet_client: &[u8]) -> Option<String> {
    Chain::parse(kubelet_client).ok()?.first().common_name.strip_prefix(NODE_PREFIX).map(String::from)
}

pub fn api_identity(files: &FileSet, now: Timestamp) -> Result<Identity> {
    let authority = Authority::load(Ca::Cluster, files)?;
    if !authority.is_external() {
        return fresh(&authority, &Profile::new(Usage::Client, AGENT).group(MASTERS), now);
    }
    let candidates = [paths::SUPER_ADMIN_CONF, paths::ADMIN_CONF, paths::KUBELET_CONF].map(Path::new);
    let usable = candidates.into_iter().filter_map(|path| Held::kubeconfig(files, path).ok());
    // The first that has not expired, or else the first.
    let held =
        usable.filter(|held| authority.issued(&held.chain)).min_by_key(|held| held.chain.first().not_after < now);
    let reason =
        "neither it, super-admin.conf nor kubelet.conf has a certificate of this cluster, and there is no ca.key";
    borrowed(&authority, &held.ok_or_else(|| Problem::unusable(paths::ADMIN_CONF, reason))?)
}

/// Valid for a week either way, so that a host with a wrong clock can still connect and be told so.
pub(super) fn fresh(authority: &Authority, profile: &Profile, now: Timestamp) -> Result<Identity> {
    authority.check_unexpired(now)?;
    let key = new_key(KeyAlgorithm::EcdsaP256)?;
    let cert = authority.sign(profile, &key, Period::around(now, DAY * 7, DAY * 7))?;
    Ok(Identity { ca: authority.bundle.pem().into(), cert: cert.pem().into(), key: key.serialize_pem().into() })
}

fn borrowed(authority: &Authority, held: &Held) -> Result<Identity> {
    let key = pem::encode(&key_block(&held.key)?).into();
    Ok(Identity { ca: authority.bundle.pem().into(), cert: held.chain.pem().into(), key })
}

/// A kubeconfig for a person, with the cluster's endpoint and a new key.
pub fn kubeconfig(
    settings: &Settings,
    files: &FileSet,
    user: &str,
    groups: &[String],
    ttl: Duration,
    now: Timestamp,
) -> Result<String> {
    ensure!(!user.trim().is_empty(), "the user's name is empty");
    ensure!(groups.iter().all(|group| !group.trim().is_empty()), "a group's name is empty");
    let authority = Authority::load_valid(Ca::Cluster, files, now)?;
    let key = new_key(settings.certificates.key_algorithm)?;
    let profile = Profile { groups: groups.to_vec(), ..Profile::new(Usage::Client, user) };
    let cert = authority.sign(&profile, &key, Period::new(now, ttl))?;
    let credentials = Credentials::Embedded { cert: &cert.pem(), key: &key.serialize_pem() };
    render(&settings.cluster_name, &settings.endpoint.url(), &authority.bundle.pem(), user, credentials)
}

/// Whether a kubeconfig is an `admin.conf` of this cluster, of any age, and nothing more: replacing it loses nothing.
pub fn is_issued_by(kubeconfig: &[u8], files: &FileSet) -> bool {
    let check = || {
        let kubeconfig = Kubeconfig::parse(kubeconfig).ok().filter(|it| it.is_plain() && it.embeds_cert())?;
        let chain = Chain::parse(&kubeconfig.cert(files).ok()?).ok()?;
        let bundle = Chain::parse(content(files, paths::CA_CERT)?).ok()?;
        Some(chain.first().common_name == ADMIN && bundle.all().iter().any(|ca| chain.first().is_signed_by(ca)))
    };
    check().unwrap_or(false)
}
