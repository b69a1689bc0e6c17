//! Client credentials that are not kept on the host: the agent's own, and people's.

use std::{fmt, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

use super::{
    Problem,
    authority::{Authority, ca_pin, ca_pins},
    crypto::sha256_hex,
    fitness::Held,
    kubeconfig::{Credentials, Kubeconfig, render},
    layout::{Ca, content},
    leaves::{ADMIN, ETCD_CLIENT_OF_API_SERVER, ETCD_SERVER_CERT, MASTERS, NODE_PREFIX},
    sign::{DAY, Period, Profile, Usage, new_key},
    x509::{Chain, Name, key_block, parse_key},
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
fn fresh(authority: &Authority, profile: &Profile, now: Timestamp) -> Result<Identity> {
    authority.check_unexpired(now)?;
    let key = new_key(KeyAlgorithm::EcdsaP256)?;
    let cert = authority.sign(profile, &key, Period::around(now, DAY * 7, DAY * 7))?;
    Ok(Identity { ca: authority.bundle.pem().into(), cert: cert.pem().into(), key: key.serialize_pem().into() })
}

fn borrowed(authority: &Authority, held: &Held) -> Result<Identity> {
    let key = pem::encode(&key_block(&held.key)?).into();
    Ok(Identity { ca: authority.bundle.pem().into(), cert: held.chain.pem().into(), key })
}

/// The public part of a person's kubeconfig.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Issued {
    /// The SHA-256 of its certificate. The API server's audit log has it as the credential's ID.
    pub fingerprint: String,
    pub user: String,
    pub groups: Vec<String>,
    pub issued: Timestamp,
    pub expires: Timestamp,
    pub ca_pin: String,
}

impl Issued {
    pub fn of(kubeconfig: &str, files: &FileSet, now: Timestamp) -> Result<Self> {
        let chain = Chain::parse(&Kubeconfig::parse(kubeconfig.as_bytes())?.cert(files)?)?;
        let (cert, bundle) = (chain.first(), Authority::load(Ca::Cluster, files)?.bundle);
        let signer =
            bundle.all().iter().find(|ca| cert.is_signed_by(ca)).context("the cluster's CA has not signed it")?;
        Ok(Self {
            fingerprint: sha256_hex(&cert.der),
            user: cert.common_name.clone(),
            groups: cert.groups.clone(),
            issued: now,
            expires: cert.not_after,
            ca_pin: ca_pin(signer.pem().as_bytes())?,
        })
    }

    pub fn works_under(&self, bundle: &[u8], now: Timestamp) -> bool {
        now < self.expires && ca_pins(bundle).is_ok_and(|pins| pins.contains(&self.ca_pin))
    }
}

/// Whether a kubeconfig is that user's, has this server and exactly these CAs, and has a third of its lifetime left.
pub fn is_current_kubeconfig(kubeconfig: &[u8], user: &str, server: &str, bundle: &[u8], now: Timestamp) -> bool {
    let check = || {
        let (kubeconfig, none, bundle) = (Kubeconfig::parse(kubeconfig)?, FileSet::new(), Chain::parse(bundle)?);
        let (chain, key) = (Chain::parse(&kubeconfig.cert(&none)?)?, parse_key(&kubeconfig.key(&none)?)?);
        let cert = chain.first();
        anyhow::Ok(
            (cert.common_name == user && kubeconfig.server() == server && cert.has_key(&key))
                && Chain::parse(&kubeconfig.ca(&none)?)?.all() == bundle.all()
                && bundle.all().iter().any(|ca| cert.is_signed_by(ca))
                && cert.not_after.duration_since(now) > cert.not_after.duration_since(cert.not_before) / 3,
        )
    };
    check().unwrap_or(false)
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
