//! A CA as the host has it: one certificate or a bundle, with or without its key.

use anyhow::Result;
use jiff::Timestamp;
use rcgen::KeyPair;

use super::{
    Problem,
    crypto::sha256_hex,
    layout::{Ca, content},
    sign::{Period, Profile, sign},
    x509::{Cert, Chain, parse_key},
};
use crate::host::FileSet;

pub struct Authority {
    pub ca: Ca,
    pub bundle: Chain,
    /// The one in the bundle that the key belongs to; without a key, the first.
    cert: Cert,
    key: Option<KeyPair>,
    /// When that certificate ends, or one above it in the bundle.
    pub ends: Timestamp,
}

impl Authority {
    /// Whatever the time is.
    pub fn load(ca: Ca, files: &FileSet) -> Result<Self, Problem> {
        let path = ca.cert();
        let text = content(files, path).ok_or_else(|| Problem::Missing(path.into()))?;
        let bundle = Chain::parse(text).map_err(|error| Problem::unusable(path, error))?;
        let key = content(files, ca.key()).map(parse_key).transpose();
        let key = key.map_err(|error| Problem::unusable(ca.key(), error))?;
        let cert = match &key {
            Some(key) => bundle.all().iter().filter(|cert| cert.has_key(key)).max_by_key(|cert| cert.not_after),
            None => Some(bundle.first()),
        };
        let cert = cert.ok_or_else(|| Problem::KeyMismatch { cert: path.into(), key: ca.key() })?.clone();
        if !cert.is_ca {
            return Err(Problem::unusable(path, "it is not a CA that may sign certificates"));
        }
        let ends = cert.path(bundle.all()).iter().map(|cert| cert.not_after).fold(cert.not_after, Ord::min);
        Ok(Self { ca, bundle, cert, key, ends })
    }

    pub fn load_valid(ca: Ca, files: &FileSet, now: Timestamp) -> Result<Self, Problem> {
        let authority = Self::load(ca, files)?;
        authority.check_unexpired(now)?;
        if now < authority.cert.not_before {
            return Err(Problem::NotYetValid { path: ca.cert().into(), from: authority.cert.not_before, now });
        }
        Ok(authority)
    }

    pub fn check_unexpired(&self, now: Timestamp) -> Result<(), Problem> {
        if now < self.ends { Ok(()) } else { Err(Problem::Expired { path: self.ca.cert().into(), at: self.ends }) }
    }

    pub fn is_external(&self) -> bool {
        self.key.is_none()
    }

    /// Whether the chain's first certificate comes from this CA. Any member of an external bundle may have signed.
    pub fn issued(&self, chain: &Chain) -> bool {
        let anchors = if self.is_external() { self.bundle.all() } else { std::slice::from_ref(&self.cert) };
        chain.first().path(chain.all()).iter().any(|cert| anchors.iter().any(|anchor| cert.is_signed_by(anchor)))
    }

    /// The certificate never outlives the CA.
    pub fn sign(&self, profile: &Profile, key: &KeyPair, period: Period) -> Result<Cert> {
        let own_key = self.key.as_ref().ok_or_else(|| Problem::NoKey(self.ca.key()))?;
        sign(profile, key, Period { until: period.until.min(self.ends), ..period }, Some((&self.cert, own_key)))
    }
}

/// Fails with a `Problem` unless each CA that the set has, or has the key of, is readable, valid and matches its key.
pub fn check_authorities(files: &FileSet, now: Timestamp) -> Result<()> {
    for ca in Ca::ALL {
        if files.contains_key(ca.cert()) || files.contains_key(&ca.key()) {
            Authority::load_valid(ca, files, now)?;
        }
    }
    Ok(())
}

/// If the cluster's CA is a bundle, the one certificate in it that signs. The controller manager takes no bundle.
pub fn signing_certificate(files: &FileSet) -> Option<String> {
    let authority = Authority::load(Ca::Cluster, files).ok()?;
    (authority.bundle.all().len() > 1 && !authority.is_external()).then(|| authority.cert.pem())
}

/// The hash of the CA's public key, as kubeadm's `--discovery-token-ca-cert-hash` takes it.
pub fn ca_pin(ca_pem: &[u8]) -> Result<String> {
    let bundle = Chain::parse(ca_pem).map_err(|error| Problem::unusable(Ca::Cluster.cert(), error))?;
    Ok(format!("sha256:{}", sha256_hex(&bundle.first().public_key)))
}
