//! Certificates of the CAs that a rotation drops, by which anybody can check later that they are refused.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Identity,
    authority::Authority,
    layout::{Ca, content},
    lineage::{Key, Lineage},
    new_keys::CROSS,
    sign::{DAY, Period, Profile, Usage, new_key},
    x509::{Cert, Chain},
};
use crate::{config::KeyAlgorithm, host::FileSet};

/// A user with no rights.
pub const PROBE_USER: &str = "rotation-proof";

/// In PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Probe {
    chain: String,
    key: String,
}

impl Probe {
    /// It trusts no server.
    pub fn identity(&self) -> Identity {
        Identity { ca: Vec::new(), cert: self.chain.clone().into(), key: self.key.clone().into() }
    }
}

fn certificates(text: &[u8]) -> Vec<Cert> {
    Chain::parse(text).map(|chain| chain.all().to_vec()).unwrap_or_default()
}

impl Lineage {
    /// One for each CA of the unused side whose key is here. It lasts as long as that CA.
    pub fn probes(&self, now: Timestamp) -> Result<BTreeMap<Key, Probe>> {
        let mut probes = BTreeMap::new();
        let Some((_, _, unused)) = self.parts() else { return Ok(probes) };
        for (kind, ca) in Key::ALL.into_iter().filter_map(|kind| Some((kind, kind.ca()?))) {
            let Some(authority) = Authority::load(ca, &unused.files()).ok().filter(|it| !it.is_external()) else {
                continue;
            };
            let name = if ca == Ca::FrontProxy { "front-proxy-client" } else { PROBE_USER };
            let period = Period { until: authority.ends, ..Period::around(now, DAY * 7, DAY) };
            let key = new_key(KeyAlgorithm::EcdsaP256)?;
            let mut chain = authority.sign(&Profile::new(Usage::Client, name), &key, period)?.pem();
            // Its holder would send this along. One that admits clients is found by `admits_withdrawn_ca`.
            let cross = certificates(unused.get(CROSS).filter(|_| ca == Ca::Cluster).unwrap_or_default().as_bytes());
            chain.extend(cross.iter().filter(|it| !it.for_clients).map(Cert::pem));
            probes.insert(kind, Probe { chain, key: key.serialize_pem() });
        }
        Ok(probes)
    }

    /// Whether the cluster's CA has vouched for the clients of a CA that is gone. Version 0.1.0 made such cross certificates.
    pub fn admits_withdrawn_ca(&self, files: &FileSet, now: Timestamp) -> bool {
        let trusted = certificates(content(files, Ca::Cluster.cert()).unwrap_or_default());
        let admits = |cross: &Cert| {
            (cross.for_clients && now < cross.not_after)
                && trusted.iter().any(|ca| cross.is_signed_by(ca))
                && trusted.iter().all(|ca| ca.public_key != cross.public_key)
        };
        self.sides.is_none() && certificates(self.cross_certificates.as_bytes()).iter().any(admits)
    }
}
