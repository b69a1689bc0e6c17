//! A CA as the host has it: one certificate or a bundle, with or without its key.

use anyhow::Result;
use jiff::Timestamp;
use rcgen::KeyPair;

use super::{
    Problem,
    crypto::sha256_hex,
    layout::{Ca, content},
    sign::{Period, Profile, Usage, new_key, sign, sign_as, with_end},
    x509::{CROSS_MARK, Cert, Chain, Name, parse_key},
};
use crate::{config::KeyAlgorithm, host::FileSet};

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
        chain.own_path().iter().any(|cert| anchors.iter().any(|anchor| cert.is_signed_by(anchor)))
    }

    /// Also by the other side of a rotation.
    pub fn knows(&self, chain: &Chain) -> bool {
        chain.own_path().iter().any(|cert| self.bundle.all().iter().any(|anchor| cert.is_signed_by(anchor)))
    }

    pub fn has_key_of(&self, cert: &Cert) -> bool {
        self.cert.public_key == cert.public_key
    }

    /// `None` also if this CA may have no other below it.
    fn key_for_intermediates(&self) -> Option<&KeyPair> {
        let has_room = self.cert.path(self.bundle.all()).iter().zip(1..).all(|(cert, depth)| cert.most_below >= depth);
        self.key.as_ref().filter(|_| has_room)
    }

    /// The other CA as an intermediate of this one, or `None` if this one cannot sign that. It is only for servers: every
    /// client sees it, and after an abort it would let in the clients of the withdrawn CA.
    pub fn cross_sign(&self, other: &Self, now: Timestamp) -> Result<Option<Cert>> {
        let Some((own_key, its_key)) = self.key_for_intermediates().zip(other.key.as_ref()) else { return Ok(None) };
        let profile = Profile::new(Usage::ServersAuthority, "").names([Name::new(CROSS_MARK)]);
        let period = Period { until: self.ends.min(other.ends), ..Period::new(now, std::time::Duration::ZERO) };
        sign_as(&profile, Some(&other.cert), its_key, period, Some((&self.cert, own_key))).map(Some)
    }

    /// A chain that is valid under either CA, through an intermediate that both have signed. The intermediate's key is
    /// dropped here, so it vouches for no other certificate.
    pub fn sign_together(
        &self,
        other: &Self,
        profile: &Profile,
        key: &KeyPair,
        period: Period,
    ) -> Result<Option<String>> {
        let Some(its_key) = self.key_for_intermediates().and(other.key_for_intermediates()) else { return Ok(None) };
        let (link, link_key) = (Profile::new(Usage::Authority, "rotation"), new_key(KeyAlgorithm::EcdsaP256)?);
        let own = self.sign(&link, &link_key, period)?;
        let period = Period { until: own.not_after, ..period };
        let marked = link.names([Name::new(CROSS_MARK)]);
        // Of two ways up, the one that ends later counts as the certificate's own.
        let shorter = Period { until: period.until - std::time::Duration::from_secs(1), ..period };
        let theirs = sign_as(&marked, Some(&own), &link_key, shorter, Some((&other.cert, its_key)))?;
        let leaf = sign(profile, key, period, Some((&own, &link_key)))?;
        Ok(Some([leaf, own, theirs].iter().map(Cert::pem).collect()))
    }

    /// The bundle with that end for this CA. `None` unless it has signed itself and its key is here.
    pub fn extended(&self, until: Timestamp) -> Result<Option<String>> {
        let Some(key) = self.key.as_ref().filter(|_| self.cert.is_signed_by(&self.cert)) else { return Ok(None) };
        let later = with_end(&self.cert, key, until)?;
        Ok(Some(
            self.bundle.all().iter().map(|cert| if *cert == self.cert { later.pem() } else { cert.pem() }).collect(),
        ))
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
    Ok(ca_pins(ca_pem)?.swap_remove(0))
}

/// One for each certificate in the bundle.
pub fn ca_pins(ca_pem: &[u8]) -> Result<Vec<String>> {
    let bundle = Chain::parse(ca_pem).map_err(|error| Problem::unusable(Ca::Cluster.cert(), error))?;
    Ok(bundle.all().iter().map(|cert| format!("sha256:{}", sha256_hex(&cert.public_key))).collect())
}

/// Whether two bundles have a CA in common, as those of one cluster do in every phase of a rotation.
pub fn share_a_ca(one: &[u8], other: &[u8]) -> bool {
    let [one, other] = [one, other].map(|bundle| ca_pins(bundle).unwrap_or_default());
    one.iter().any(|pin| other.contains(pin))
}
